//! Tests of outbound connections, against a rustls server on a loopback port.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::TlsContext;
use crate::config::Config;
use crate::net::SocketStream;

const TEST_TIMEOUT: Duration = Duration::from_secs(60);

fn create_certificate_authority() -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

/// Returns a nonblocking connection to a thread that replies to one PING.
fn connect_to_server(server_config: Arc<ServerConfig>) -> io::Result<TcpStream> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let socket = TcpStream::connect(listener.local_addr()?)?;
    socket.set_nonblocking(true)?;
    thread::spawn(move || -> io::Result<()> {
        let mut stream = StreamOwned::new(ServerConnection::new(server_config).unwrap(), listener.accept()?.0);
        stream.read_exact(&mut [0; b"PING\r\n".len()])?;
        stream.write_all(b"+PONG\r\n")?;
        stream.read_to_end(&mut Vec::new()).map(drop)
    });
    Ok(socket)
}

#[test]
fn outbound_stream_verifies_the_ca_but_not_the_hostname() {
    let (authority, key) = (create_certificate_authority(), KeyPair::generate().unwrap());
    let certificate = CertificateParams::new(["server.test".into()]).unwrap().signed_by(&key, &authority).unwrap();
    let directory = tempfile::tempdir().unwrap();
    for (name, text) in [
        ("ca.pem", authority.pem()),
        ("other.pem", create_certificate_authority().pem()),
        ("cert.pem", certificate.pem()),
        ("key.pem", key.serialize_pem()),
    ] {
        fs::write(directory.path().join(name), text).unwrap();
    }
    #[allow(deprecated, reason = "ring has no post-quantum key exchange")]
    let builder = ServerConfig::builder().with_no_client_auth();
    let private_key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
    let server_config = Arc::new(builder.with_single_cert(vec![certificate.der().clone()], private_key).unwrap());

    let send_ping = |ca_file: &str| -> io::Result<Vec<u8>> {
        let mut config = Config::default();
        config.set("tls-replication", "yes").unwrap();
        for (name, file) in [("cert", "cert.pem"), ("key", "key.pem"), ("ca-cert", ca_file)] {
            config.set(&format!("tls-{name}-file"), directory.path().join(file).to_str().unwrap()).unwrap();
        }
        let socket = connect_to_server(Arc::clone(&server_config))?;
        let mut stream = SocketStream::new_outbound(socket.into(), TlsContext::load(&config).unwrap().as_ref())?;
        let (mut request, mut reply, started_at) = (&b"PING\r\n"[..], Vec::with_capacity(100), Instant::now());
        while reply.is_empty() {
            assert!(started_at.elapsed() < TEST_TIMEOUT, "timed out waiting until the server replies");
            request = &request[stream.write(&[IoSlice::new(request)])?..];
            stream.read_into(&mut reply, 100)?;
            thread::sleep(Duration::from_millis(1));
        }
        Ok(reply)
    };
    assert_eq!(send_ping("ca.pem").unwrap(), b"+PONG\r\n");
    assert_eq!(send_ping("other.pem").unwrap_err().kind(), ErrorKind::InvalidData);
}

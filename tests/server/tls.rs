//! TLS: client authentication, data integrity, and the effect of each setting.

use std::fs;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::version::{TLS12, TLS13};
use rustls::{CipherSuite, ClientConfig, ClientConnection, HandshakeKind, RootCertStore, StreamOwned};

use crate::deferred::{READ_HUGE_KEY, assert_huge_reply, create_huge_key, wait_for_stalled_jobs};
use crate::support::{
    Launcher, Server, TEST_TIMEOUT, Value, cluster, encode_args, encode_command, find_free_port, wait_for_value,
};

/// A certificate and its key, as PEM.
struct Identity(String, String);

struct CertificateAuthority(CertifiedIssuer<'static, KeyPair>);

impl CertificateAuthority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    fn issue_identity_expiring_in(&self, year: i32) -> Identity {
        let (mut params, key) = (CertificateParams::new(["server.test".into()]).unwrap(), KeyPair::generate().unwrap());
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        Identity(params.signed_by(&key, &self.0).unwrap().pem(), key.serialize_pem())
    }

    fn issue_identity(&self) -> Identity {
        self.issue_identity_expiring_in(3000)
    }

    /// Writes a server's CA certificate, certificate and key files, with CRLF line endings and a byte order mark.
    fn write_server_files(&self, launcher: &Launcher) {
        let Identity(certificate, key) = self.issue_identity();
        for (name, text) in [("ca.pem", self.0.pem()), ("cert.pem", certificate), ("key.pem", key)] {
            fs::write(launcher.get_path(name), format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
        }
    }

    fn build_client_config(
        &self,
        identity: Option<Identity>,
        version: &'static rustls::SupportedProtocolVersion,
    ) -> Arc<ClientConfig> {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        #[allow(deprecated, reason = "ring has no post-quantum key exchange")]
        let builder = ClientConfig::builder_with_protocol_versions(&[version]).with_root_certificates(roots);
        let Some(Identity(certificate, key)) = identity else { return Arc::new(builder.with_no_client_auth()) };
        let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()];
        Arc::new(builder.with_client_auth_cert(chain, PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap()).unwrap())
    }

    fn build_trusted_client_config(&self) -> Arc<ClientConfig> {
        self.build_client_config(Some(self.issue_identity()), &TLS13)
    }
}

const TLS_FILE_FLAGS: &str = "--tls-cert-file cert.pem --tls-key-file key.pem --tls-ca-cert-file ca.pem";

struct TlsServer {
    server: Server,
    authority: CertificateAuthority,
    port: u16,
}

impl TlsServer {
    fn start(flags: &str) -> Self {
        let (launcher, authority) =
            (Launcher::for_ternkv(&format!("{TLS_FILE_FLAGS} {flags}")), CertificateAuthority::new());
        authority.write_server_files(&launcher);
        let server = launcher.start();
        let port = wait_for_value("a port is free", || {
            Some(find_free_port()).filter(|port| server.connect().call(&format!("CONFIG SET tls-port {port}")) == "+OK")
        });
        Self { server, authority, port }
    }

    fn connect_tcp(&self) -> TcpStream {
        let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).unwrap();
        socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        socket.set_nodelay(true).unwrap();
        socket
    }

    fn connect(&self, config: Arc<ClientConfig>) -> TlsClient {
        let connection = ClientConnection::new(config, "server.test".try_into().unwrap()).unwrap();
        TlsClient(BufReader::new(StreamOwned::new(connection, self.connect_tcp())))
    }

    fn accepts_client(&self, config: Arc<ClientConfig>) -> bool {
        self.connect(config).try_call("PING").is_ok_and(|reply| reply == "+PONG")
    }

    fn set_config(&self, settings: &str) {
        self.server.connect().call_ok(&format!("CONFIG SET {settings}"));
    }
}

#[test]
fn replica_syncs_over_tls() {
    let primary = TlsServer::start("");
    primary.server.connect().run_commands(&["SETRANGE large 5000000 x", "CONFIG SET rdbcompression no"]);
    let launcher =
        Launcher::for_ternkv(&format!("{TLS_FILE_FLAGS} --tls-replication yes --replicaof 127.0.0.1 {}", primary.port));
    primary.authority.write_server_files(&launcher);
    let replica = launcher.start();
    replica.wait_for_sync_with(&primary.server);
    assert_eq!(primary.server.connect().call_pipeline(&["APPEND large y", "WAIT 1 0"]), "[:5000002, :1]");
    assert_eq!(replica.connect().call("GETRANGE large -2 -1"), "'xy'");
}

struct TlsClient(BufReader<StreamOwned<ClientConnection, TcpStream>>);

impl TlsClient {
    fn send_raw(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.get_mut().write_all(bytes)?;
        self.0.get_mut().flush()
    }

    fn read(&mut self) -> Value {
        Value::read(&mut self.0).unwrap()
    }

    fn try_call(&mut self, command: &str) -> io::Result<Value> {
        self.send_raw(&encode_command(command))?;
        Value::read(&mut self.0)
    }

    /// Completes a PING, and returns the established TLS session.
    fn establish_session(&mut self) -> &mut ClientConnection {
        assert_eq!(self.try_call("PING").unwrap(), "+PONG");
        &mut self.0.get_mut().conn
    }
}

#[test]
fn pipelined_values_of_every_size_round_trip() {
    let mut random_bytes = vec![0; 12 << 20];
    fastrand::Rng::with_seed(1).fill(&mut random_bytes);
    let lengths =
        Vec::from_iter((0..22).flat_map(|power| [(1 << power) - 1, 1 << power]).chain([random_bytes.len(), 5]));
    let request = Vec::from_iter(lengths.iter().map(|&len| encode_args(&[b"ECHO", &random_bytes[..len]]))).concat();
    for (flags, version) in [("--io-threads 1", &TLS12), ("--io-threads 3 --event-backend polling", &TLS13)] {
        let tls_server = TlsServer::start(flags);
        let mut client = tls_server
            .connect(tls_server.authority.build_client_config(Some(tls_server.authority.issue_identity()), version));
        client.send_raw(&[request.clone(), encode_command("QUIT")].concat()).unwrap();
        lengths.iter().for_each(|&len| assert!(client.read().as_bytes() == &random_bytes[..len], "{len} bytes"));
        assert_eq!(client.read(), "+OK");
        assert_eq!(client.0.read(&mut [0]).unwrap(), 0, "the server must send close_notify");
    }
}

#[test]
fn deferred_reply_is_produced_as_the_client_reads_it() {
    for flags in ["--io-threads 1", "--io-threads 3"] {
        let tls_server = TlsServer::start(flags);
        let mut admin = tls_server.server.connect();
        create_huge_key(&mut admin);
        let initial_bytes = admin.get_stat("used_memory");
        let [mut reader, closing_reader] = [(); 2].map(|()| {
            let mut client = tls_server.connect(tls_server.authority.build_trusted_client_config());
            client.send_raw(&[encode_command(READ_HUGE_KEY), encode_command("PING")].concat()).unwrap();
            client
        });
        wait_for_stalled_jobs(&mut admin, 2);
        drop(closing_reader);
        wait_for_stalled_jobs(&mut admin, 1);
        let added_bytes = admin.get_stat("used_memory").saturating_sub(initial_bytes);
        assert!(added_bytes < 4 << 20, "the stalled reply uses {added_bytes} bytes");
        assert_huge_reply(&reader.read());
        assert_eq!(reader.read(), "+PONG");
    }
}

#[test]
fn fragmented_records_key_updates_and_coalesced_close_notify_are_handled() {
    let tls_server = TlsServer::start("");
    let mut client = tls_server.connect(tls_server.authority.build_trusted_client_config());
    let mut records = [Vec::new(), Vec::new()];
    let session = client.establish_session();
    session.refresh_traffic_keys().unwrap();
    for (index, records) in records.iter_mut().enumerate() {
        session.writer().write_all(&encode_command("INCR n")).unwrap();
        (index == 1).then(|| session.send_close_notify());
        while session.write_tls(records).unwrap() > 0 {}
    }
    for byte in records[0].chunks(1) {
        client.0.get_mut().sock.write_all(byte).unwrap();
        tls_server.server.connect().call("PING");
    }
    client.0.get_mut().sock.write_all(&records[1]).unwrap();
    let mut replies = String::new();
    client.0.read_to_string(&mut replies).unwrap();
    assert_eq!(replies, ":1\r\n:2\r\n");
}

#[test]
fn tls_auth_clients_determines_the_required_certificate() {
    let (tls_server, untrusted_ca) = (TlsServer::start(""), CertificateAuthority::new());
    let trusted_ca = &tls_server.authority;
    for (setting, expected) in [("yes", [1, 0, 0, 0]), ("optional", [1, 1, 0, 0]), ("no", [1, 1, 1, 1])] {
        tls_server.set_config(&format!("tls-auth-clients {setting}"));
        for version in [&TLS12, &TLS13] {
            let identities = [
                Some(trusted_ca.issue_identity()),
                None,
                Some(untrusted_ca.issue_identity()),
                Some(trusted_ca.issue_identity_expiring_in(2001)),
            ];
            assert_eq!(
                identities.map(|it| u8::from(tls_server.accepts_client(trusted_ca.build_client_config(it, version)))),
                expected,
                "{setting}"
            );
        }
    }
    tls_server.server.wait_for_log("TLS connection error");
}

#[test]
fn plaintext_and_unbounded_handshakes_execute_nothing_and_are_closed() {
    let tls_server = TlsServer::start("");
    // A handshake message that declares 65,000 bytes and is sent one byte per record.
    let fragmented_handshake = [&[22, 3, 1, 0, 4, 1, 0, 0xfd, 0xe8][..], &[22, 3, 1, 0, 1, 0].repeat(40_000)].concat();
    for input in [encode_command("SET k v"), fragmented_handshake] {
        let mut socket = tls_server.connect_tcp();
        let _ = socket.write_all(&input);
        let read_result = socket.read_to_end(&mut Vec::new());
        assert!(!read_result.is_err_and(|error| error.kind() == ErrorKind::WouldBlock), "the connection is still open");
    }
    assert_eq!(tls_server.server.connect().call("DBSIZE"), ":0");
    tls_server.server.connect().wait_for_stat("connected_clients", 1);
}

#[test]
fn config_set_reloads_certificates_and_an_invalid_file_changes_nothing() {
    let (tls_server, new_ca) = (TlsServer::start(""), CertificateAuthority::new());
    let (old_config, mut connected_client) = (
        tls_server.authority.build_trusted_client_config(),
        tls_server.connect(tls_server.authority.build_trusted_client_config()),
    );
    connected_client.establish_session();
    new_ca.write_server_files(&tls_server.server);
    assert!(
        tls_server.accepts_client(old_config.clone())
            && !tls_server.accepts_client(new_ca.build_trusted_client_config())
    );
    tls_server.set_config("tls-cert-file cert.pem");
    assert!(!tls_server.accepts_client(old_config) && tls_server.accepts_client(new_ca.build_trusted_client_config()));
    connected_client.establish_session();

    fs::write(tls_server.server.get_path("other.pem"), new_ca.issue_identity().1).unwrap();
    fs::write(
        tls_server.server.get_path("locked.pem"),
        new_ca.issue_identity().1.replace("PRIVATE", "ENCRYPTED PRIVATE"),
    )
    .unwrap();
    fs::write(tls_server.server.get_path("huge.pem"), vec![b'\n'; (4 << 20) + 1]).unwrap();
    for (setting, cause) in [
        ("tls-key-file other.pem", "does not match the first certificate"),
        ("tls-key-file locked.pem", "is encrypted"),
        ("tls-key-file cert.pem", "contains no PEM private key"),
        ("tls-cert-file key.pem", "contains no PEM certificate"),
        ("tls-cert-file missing.pem", "cannot read"),
        ("tls-cert-file huge.pem", "is not a regular file of at most 4 MB"),
        ("tls-ca-cert-file ''", "is needed for tls-auth-clients"),
        ("tls-client-cert-file cert.pem", "tls-client-key-file: a value is required"),
        ("tls-protocols TLSv1.1", "must include TLSv1.2"),
        ("tls-ciphers AES128-SHA", "must include one of"),
    ] {
        let reply = tls_server.server.connect().call(&format!("CONFIG SET {setting}")).to_string();
        assert!(reply.contains("Unable to update TLS configuration"), "{setting}: {reply}");
        tls_server.server.wait_for_log(cause);
        assert!(tls_server.accepts_client(new_ca.build_trusted_client_config()));
    }
}

#[test]
fn ca_cert_dir_loads_only_files_with_hashed_names() {
    let (tls_server, hashed_name_ca, unhashed_name_ca) =
        (TlsServer::start(""), CertificateAuthority::new(), CertificateAuthority::new());
    fs::write(tls_server.server.get_path("0a1b2c3d.0"), hashed_name_ca.0.pem()).unwrap();
    fs::write(tls_server.server.get_path("stray.pem"), unhashed_name_ca.0.pem()).unwrap();
    tls_server.set_config("tls-ca-cert-dir .");
    assert_eq!(
        [hashed_name_ca, unhashed_name_ca]
            .map(|it| tls_server
                .accepts_client(tls_server.authority.build_client_config(Some(it.issue_identity()), &TLS13))),
        [true, false]
    );
}

#[test]
fn settings_select_versions_cipher_suites_and_resumption() {
    let tls_server = TlsServer::start("--tls-auth-clients no");
    for version in [&TLS12, &TLS13] {
        for (caching, second_handshake) in [("yes", HandshakeKind::Resumed), ("no", HandshakeKind::Full)] {
            tls_server.set_config(&format!("tls-session-caching {caching}"));
            let config = tls_server.authority.build_client_config(None, version);
            let handshake_kinds =
                [(); 2].map(|()| tls_server.connect(config.clone()).establish_session().handshake_kind().unwrap());
            assert_eq!(handshake_kinds, [HandshakeKind::Full, second_handshake]);
        }
    }
    tls_server.set_config("tls-protocols tlsv1.3 tls-ciphersuites TLS_CHACHA20_POLY1305_SHA256:TLS_AES_128_GCM_SHA256");
    assert!(!tls_server.accepts_client(tls_server.authority.build_client_config(None, &TLS12)));
    let negotiate_cipher_suite = || {
        tls_server
            .connect(tls_server.authority.build_trusted_client_config())
            .establish_session()
            .negotiated_cipher_suite()
            .unwrap()
            .suite()
    };
    assert_eq!(negotiate_cipher_suite(), CipherSuite::TLS13_AES_128_GCM_SHA256);
    tls_server.set_config("tls-prefer-server-ciphers yes");
    assert_eq!(negotiate_cipher_suite(), CipherSuite::TLS13_CHACHA20_POLY1305_SHA256);
}

#[test]
fn missing_certificate_aborts_startup() {
    let mut launcher =
        Launcher::for_ternkv(&format!("{TLS_FILE_FLAGS} --tls-auth-clients no --tls-ca-cert-file '' --tls-port 1"));
    assert!(!launcher.run_to_exit().success());
    assert!(launcher.read_output().contains("'tls-cert-file': cannot read \"cert.pem\""), "{}", launcher.read_output());
}

#[test]
fn idle_connection_holds_no_buffer() {
    let tls_server = TlsServer::start("--io-threads 1");
    let (config, mut observer) = (tls_server.authority.build_trusted_client_config(), tls_server.server.connect());
    let connect_and_echo = |_| {
        let mut client = tls_server.connect(config.clone());
        client.try_call(&format!("ECHO {}", "x".repeat(20_000))).unwrap();
        client
    };
    let _warmup_clients = Vec::from_iter((0..50).map(connect_and_echo));
    let initial_bytes = observer.get_stat("used_memory");
    let _idle_clients = Vec::from_iter((0..300).map(connect_and_echo));
    let bytes_per_connection = observer.get_stat("used_memory").saturating_sub(initial_bytes) / 300;
    assert!(bytes_per_connection < 7000, "{bytes_per_connection} bytes for each connection");
}

#[test]
fn migrate_uses_tls_under_tls_cluster() {
    let (target, source) = (TlsServer::start(""), Launcher::for_ternkv(TLS_FILE_FLAGS));
    target.authority.write_server_files(&source);
    let source = source.start();
    let (mut client, migrate_command) = (source.connect(), format!("MIGRATE 127.0.0.1 {} k 0 60000", target.port));
    client.call("SETRANGE k 999999 x");
    assert!(client.call(&migrate_command).to_string().starts_with("-IOERR"));
    client.call_ok("CONFIG SET tls-cluster yes");
    client.call_ok(&migrate_command);
    assert_eq!(target.server.connect().call("STRLEN k"), ":1000000");
}

#[test]
fn cluster_over_tls_redirects_each_client_to_the_port_of_its_transport() {
    let authority = CertificateAuthority::new();
    let [(primary, port), (replica, _)] = [(); 2].map(|()| {
        let port = find_free_port();
        let flags =
            format!("{TLS_FILE_FLAGS} --tls-port {port} --tls-cluster yes --tls-replication yes --tls-auth-clients no");
        (cluster::start_node(&flags, |launcher| authority.write_server_files(launcher)), port)
    });
    primary.connect().call_ok("CLUSTER ADDSLOTSRANGE 0 16383");
    cluster::form_cluster(&[&primary, &replica]);
    cluster::attach_replica(&replica, &primary);
    assert_eq!(replica.connect().call("GET a"), &*format!("-MOVED 15495 127.0.0.1:{}", primary.port()));
    let replica =
        TlsServer { port: replica.connect().get_config("tls-port").parse().unwrap(), server: replica, authority };
    let reply = replica.connect(replica.authority.build_trusted_client_config()).try_call("GET a").unwrap();
    assert_eq!(reply, &*format!("-MOVED 15495 127.0.0.1:{port}"));

    // The cluster bus requires a certificate, even though clients need none.
    let bus_endpoint =
        TlsServer { port: replica.server.connect().get_config("cluster-port").parse().unwrap(), ..replica };
    assert!(
        !bus_endpoint.accepts_client(bus_endpoint.authority.build_client_config(None, &TLS13))
            && !bus_endpoint.server.read_output().contains("invalid packet")
    );
    assert!(!bus_endpoint.accepts_client(bus_endpoint.authority.build_trusted_client_config()));
    bus_endpoint.server.wait_for_log("invalid packet");
}

#[test]
fn protected_cluster_bus_requires_tls_and_closes_plaintext_links() {
    for thread_count in [1, 3] {
        let authority = CertificateAuthority::new();
        let flags = format!("{TLS_FILE_FLAGS} --io-threads {thread_count} --tls-port {}", find_free_port());
        let node = cluster::start_node(&flags, |launcher| authority.write_server_files(launcher));
        let mut client = node.connect();
        let bus_port: u16 = client.get_config("cluster-port").parse().unwrap();
        let mut plaintext_link = TcpStream::connect((Ipv4Addr::LOCALHOST, bus_port)).unwrap();
        client.wait_for_stat("cluster_connections", 1);
        client.call("CONFIG SET cluster-bus-port-protected-mode yes").assert_starts_with("-ERR CONFIG SET failed");
        client.call_ok("CONFIG SET cluster-bus-port-protected-mode yes tls-cluster yes");
        plaintext_link.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        client.wait_for_stat("cluster_connections", 0);
        assert_eq!(plaintext_link.read(&mut [0]).unwrap(), 0);
        client.call("CONFIG SET tls-cluster no").assert_starts_with("-ERR CONFIG SET failed");
        client.call_ok("CONFIG SET tls-cluster no cluster-bus-port-protected-mode no");
    }
}

#[test]
fn tls_expected_peer_name_is_checked_in_both_directions() {
    let target = TlsServer::start("");
    let flags = format!("{TLS_FILE_FLAGS} --tls-cluster yes --tls-port {} --loglevel verbose", find_free_port());
    let node = cluster::start_node(&flags, |launcher| target.authority.write_server_files(launcher));
    node.connect().call_ok("CLUSTER ADDSLOTSRANGE 0 16383");
    cluster::wait_for_cluster_ok(&node);
    let (migrate_command, port) =
        (format!("MIGRATE 127.0.0.1 {} k 0 60000 COPY", target.port), node.connect().get_config("cluster-port"));
    node.connect().call_ok("SET k v");
    let bus_endpoint = TlsServer { port: port.parse().unwrap(), server: node, authority: target.authority };
    for names in ["other.test", "'.server.test .est'"] {
        bus_endpoint.set_config(&format!("tls-expected-peer-name {names}"));
        bus_endpoint.server.connect().call(&migrate_command).assert_starts_with("-IOERR");
        assert!(!bus_endpoint.accepts_client(bus_endpoint.authority.build_trusted_client_config()));
    }
    bus_endpoint.server.wait_for_log("NotValidForName");
    assert!(!bus_endpoint.server.read_output().contains("invalid packet"));
    bus_endpoint.server.connect().call("CONFIG SET tls-expected-peer-name 127.0.0.1").assert_starts_with("-ERR");

    bus_endpoint.set_config("tls-expected-peer-name 'other.test SERVER.test'");
    bus_endpoint.server.connect().call_ok(&migrate_command);
    bus_endpoint.set_config("tls-expected-peer-name .test");
    // A RESP PING is not a cluster bus packet, so the "invalid packet" log line shows that the handshake succeeded.
    assert!(!bus_endpoint.accepts_client(bus_endpoint.authority.build_trusted_client_config()));
    bus_endpoint.server.wait_for_log("invalid packet");
}

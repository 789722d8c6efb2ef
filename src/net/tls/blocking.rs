//! A blocking connection to another server, in plaintext or with TLS.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use rustls::{ClientConnection, Stream};

use super::{TlsContext, get_placeholder_server_name};

/// A connection for MIGRATE, which blocks the server during network IO. The socket's timeouts apply.
pub struct BlockingStream {
    socket: TcpStream,
    session: Option<Box<ClientConnection>>,
}

impl BlockingStream {
    /// With `tls`, the first write performs the handshake.
    pub fn new(socket: TcpStream, tls: Option<&TlsContext>) -> io::Result<Self> {
        let session = tls
            .map(|tls| ClientConnection::new(Arc::clone(&tls.client_config), get_placeholder_server_name()))
            .transpose();
        Ok(Self { socket, session: session.map_err(io::Error::other)?.map(Box::new) })
    }

    /// Returns the socket, for setting its options.
    pub fn socket(&self) -> &TcpStream {
        &self.socket
    }

    /// Returns true if the connection uses TLS.
    pub fn is_tls(&self) -> bool {
        self.session.is_some()
    }

    pub fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        let Some(session) = &mut self.session else { return self.socket.write_all(bytes) };
        let mut stream = Stream::new(&mut **session, &mut self.socket);
        stream.write_all(bytes).and_then(|()| stream.flush())
    }
}

impl Read for BlockingStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.session {
            Some(session) => Stream::new(&mut **session, &mut self.socket).read(buffer),
            None => self.socket.read(buffer),
        }
    }
}

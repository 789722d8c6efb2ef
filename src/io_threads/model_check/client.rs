//! The client end of a connection in the model check.

use std::io::{ErrorKind, IoSlice};
use std::os::fd::{AsRawFd, RawFd};

use socket2::{Domain, Socket, Type};

use crate::event_loop::Interest;
use crate::net::{READ_BUFFER_BYTES, SocketStream, TlsContext};

/// Returns true if polling `fd` for `interest` would report an event.
pub fn is_ready(fd: RawFd, interest: Interest) -> bool {
    let get_flag = |direction, flag| if interest.contains(direction) { flag } else { 0 };
    let events = get_flag(Interest::READABLE, libc::POLLIN) | get_flag(Interest::WRITABLE, libc::POLLOUT);
    // SAFETY: the entry count of 1 matches the argument, which outlives the call.
    events != 0 && unsafe { libc::poll(&mut libc::pollfd { fd, events, revents: 0 }, 1, 0) } > 0
}

#[derive(Default)]
pub struct TestClient {
    /// `None` once the server has closed the connection.
    stream: Option<SocketStream>,
    pub unsent_bytes: Vec<u8>,
    pub received_bytes: Vec<u8>,
}

impl TestClient {
    /// Opens a connection with a small buffer, and returns the server's end.
    pub fn connect(&mut self, tls: Option<&TlsContext>) -> SocketStream {
        let (server_socket, client_socket) = Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap();
        server_socket.set_send_buffer_size(8 * 1024).unwrap();
        [&server_socket, &client_socket].iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
        self.stream = Some(SocketStream::new_outbound(client_socket, tls).unwrap());
        SocketStream::new_inbound(server_socket, tls).unwrap()
    }

    pub fn is_connected(&self) -> bool {
        self.stream.is_some()
    }

    pub fn can_transfer(&self) -> bool {
        let has_output = !self.unsent_bytes.is_empty();
        self.stream.as_ref().is_some_and(|stream| is_ready(stream.as_raw_fd(), stream.get_interest(true, has_output)))
    }

    /// Writes and reads once.
    pub fn transfer_bytes(&mut self) {
        let stream = self.stream.as_mut().unwrap();
        let slices = [IoSlice::new(&self.unsent_bytes)];
        let written_bytes = stream.write(&slices[..self.unsent_bytes.len().min(1)]).unwrap();
        self.unsent_bytes.drain(..written_bytes);
        self.received_bytes.reserve(READ_BUFFER_BYTES);
        if let Err(error) = stream.read_into(&mut self.received_bytes, READ_BUFFER_BYTES) {
            assert_eq!(error.kind(), ErrorKind::UnexpectedEof);
            self.received_bytes.extend(b"<EOF>");
            self.stream = None;
        }
    }

    pub fn half_close(&self) {
        // SAFETY: the call takes only integers.
        assert_eq!(unsafe { libc::shutdown(self.stream.as_ref().unwrap().as_raw_fd(), libc::SHUT_WR) }, 0);
    }
}

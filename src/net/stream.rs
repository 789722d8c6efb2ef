//! A non-blocking connection with the same interface for plaintext and TLS.
//!
//! Register its descriptor for [`SocketStream::get_interest`]. Call [`SocketStream::read_into`] when it is readable,
//! and [`SocketStream::write`] when it is writable, even with no output. Either may transfer zero bytes, for example
//! during a handshake. The stream never buffers decrypted input, so descriptor readiness is the only event to wait for.
//!
//! After the peer has closed the connection, writes discard their bytes. A read reports the close after all input that
//! preceded it, so a client that sends commands and exits without reading loses none of them.

use std::cell::Cell;
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::{AsRawFd, RawFd};

use socket2::Socket;

use super::tls::{TlsContext, TlsSession};
use crate::event_loop::Interest;

/// The maximum size of one read, unless a large argument is expected.
pub const READ_BUFFER_BYTES: usize = 64 * 1024;

/// A connected, non-blocking socket.
pub struct SocketStream {
    socket: RawSocket,
    tls: Option<Box<TlsSession>>,
}

impl AsRawFd for SocketStream {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.socket.as_raw_fd()
    }
}

impl SocketStream {
    /// Wraps an accepted non-blocking socket. With `tls`, reads and writes drive the handshake.
    pub fn new_inbound(socket: Socket, tls: Option<&TlsContext>) -> io::Result<Self> {
        Ok(Self { socket: RawSocket::new(socket), tls: tls.map(TlsSession::accept).transpose()?.map(Box::new) })
    }

    /// Wraps a non-blocking socket that is connected or connecting to another server.
    pub fn new_outbound(socket: Socket, tls: Option<&TlsContext>) -> io::Result<Self> {
        Ok(Self { socket: RawSocket::new(socket), tls: tls.map(TlsSession::connect).transpose()?.map(Box::new) })
    }

    /// Returns the events to register for, given whether the caller accepts input and has pending output.
    #[inline]
    pub fn get_interest(&self, should_read: bool, has_output: bool) -> Interest {
        let mut interest = Interest::empty();
        interest.set(Interest::READABLE, should_read);
        interest.set(Interest::WRITABLE, self.tls.as_ref().map_or(has_output, |tls| tls.wants_write(has_output)));
        interest
    }

    /// Returns true if all bytes accepted by [`SocketStream::write`] were passed to the kernel, so that a drop loses no
    /// output.
    #[inline]
    pub fn is_flushed(&self) -> bool {
        self.tls.as_ref().is_none_or(|tls| !tls.wants_write(false))
    }

    /// Returns true if a read or a write has found that the peer no longer reads. End of input alone does not show
    /// that.
    #[inline]
    pub fn is_closed_by_peer(&self) -> bool {
        self.socket.is_closed_by_peer.get()
    }

    /// Returns the allocated bytes of the TLS buffers.
    #[inline]
    pub fn memory_usage(&self) -> usize {
        self.tls.as_ref().map_or(0, |tls| tls.memory_usage())
    }

    /// Appends up to approximately `max_bytes` to `buffer`, which must have spare capacity, and returns the number of
    /// bytes read. End of input is reported as [`ErrorKind::UnexpectedEof`].
    #[inline]
    pub fn read_into(&mut self, buffer: &mut Vec<u8>, max_bytes: usize) -> io::Result<usize> {
        match &mut self.tls {
            None => self.socket.read_into(buffer, max_bytes),
            Some(tls) => tls.read_into(&self.socket, buffer, max_bytes),
        }
    }

    /// Writes as much of `slices` as possible without blocking, and returns the number of bytes accepted.
    #[inline]
    pub fn write(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        match &mut self.tls {
            None if slices.is_empty() => Ok(0),
            None => self.socket.write(slices),
            Some(tls) => tls.write(&self.socket, slices),
        }
    }
}

impl Drop for SocketStream {
    fn drop(&mut self) {
        if let Some(tls) = &mut self.tls {
            tls.close(&self.socket);
        }
    }
}

/// The socket below the TLS layer.
pub(super) struct RawSocket {
    socket: Socket,
    /// See [`SocketStream::is_closed_by_peer`].
    is_closed_by_peer: Cell<bool>,
}

/// Converts `WouldBlock` and `Interrupted` to a transfer of zero bytes.
#[inline]
fn map_would_block_to_zero(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
        other => other,
    }
}

impl RawSocket {
    fn new(socket: Socket) -> Self {
        Self { socket, is_closed_by_peer: Cell::new(false) }
    }

    /// Returns true, and records it, if `error` means that the peer has closed the connection.
    fn check_closed_by_peer(&self, error: &io::Error) -> bool {
        let is_closed = matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset);
        self.is_closed_by_peer.update(|was_closed| was_closed || is_closed);
        is_closed
    }

    #[inline]
    pub fn read_into(&self, buffer: &mut Vec<u8>, max_bytes: usize) -> io::Result<usize> {
        let spare_capacity = buffer.spare_capacity_mut();
        let read_len = spare_capacity.len().min(max_bytes);
        let bytes_read = match self.socket.recv(&mut spare_capacity[..read_len]) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Err(error) if self.check_closed_by_peer(&error) => {
                return Err(io::Error::new(ErrorKind::UnexpectedEof, error));
            }
            other => map_would_block_to_zero(other)?,
        };
        // SAFETY: `recv` has initialised `bytes_read` bytes of the spare capacity.
        unsafe { buffer.set_len(buffer.len() + bytes_read) };
        Ok(bytes_read)
    }

    #[inline]
    pub fn write(&self, slices: &[IoSlice]) -> io::Result<usize> {
        match if let [slice] = slices { self.socket.send(slice) } else { self.socket.send_vectored(slices) } {
            Err(error) if self.check_closed_by_peer(&error) => Ok(slices.iter().map(|slice| slice.len()).sum()),
            other => map_would_block_to_zero(other),
        }
    }

    /// Makes the socket readable at end of input, as if the peer had shut down its write side.
    pub fn shutdown_read(&self) {
        // This fails only for a socket that was reset, which is also readable.
        let _ = self.socket.shutdown(std::net::Shutdown::Read);
    }
}

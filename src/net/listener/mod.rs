//! Listening sockets, for TCP addresses and the Unix socket.

mod bindings;
mod unix_socket;

use std::fs;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;

use socket2::{Domain, SockAddr, Socket, Type};

use super::Address;
use crate::config::Config;
use bindings::TcpBinding;
pub use bindings::resolve_bindings;

/// The protocol that a listener serves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ListenerType {
    Plain,
    Tls,
    ClusterBus,
    Metrics,
}

/// An accepted connection that has not been registered or rejected yet.
pub struct AcceptedConnection {
    pub socket: Socket,
    pub address: Address,
    pub local_address: Address,
    pub listener_type: ListenerType,
}

/// A non-blocking listening socket. Dropping it removes the file of a Unix socket.
pub struct Listener {
    socket: Socket,
    address: Address,
    listener_type: ListenerType,
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Address::Unix(path) = &self.address {
            let _ = fs::remove_file(path);
        }
    }
}

impl AsRawFd for Listener {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

impl Listener {
    /// Listens on `binding`. Returns `None` if its address is optional and unavailable, or its address family is
    /// unsupported.
    pub fn open_tcp(binding: &TcpBinding, config: &Config) -> io::Result<Option<Self>> {
        bind_tcp_if_available(binding, config)
            .map(|socket| Self::start_listening(socket, Address::Tcp(binding.address), binding.listener_type, config))
            .transpose()
    }

    /// Listens on the Unix socket at `path`.
    pub fn open_unix(path: &Path, config: &Config) -> io::Result<Self> {
        // Absolute, so that it is still found for removal after `dir` has changed.
        let path = std::path::absolute(path)?;
        let socket = unix_socket::bind_socket(&path, config);
        Self::start_listening(socket, Address::Unix(path.into()), ListenerType::Plain, config)
    }

    fn start_listening(
        bind_result: io::Result<Socket>,
        address: Address,
        listener_type: ListenerType,
        config: &Config,
    ) -> io::Result<Self> {
        let socket = bind_result.map_err(|error| add_listen_context(&address, error))?;
        // Created before `listen`, so that a failure removes the socket file.
        let listener = Self { socket, address, listener_type };
        listener
            .socket
            .listen(config.tcp_backlog as i32)
            .map_err(|error| add_listen_context(&listener.address, error))?;
        listener.socket.set_nonblocking(true)?;
        Ok(listener)
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn listener_type(&self) -> ListenerType {
        self.listener_type
    }

    /// Returns the IP address if this is a listener of the cluster bus.
    pub fn get_bus_ip(&self) -> Option<IpAddr> {
        match self.address {
            Address::Tcp(address) if self.listener_type == ListenerType::ClusterBus => Some(address.ip()),
            _ => None,
        }
    }

    /// Accepts one connection, and makes its socket non-blocking.
    pub fn accept(&self) -> io::Result<AcceptedConnection> {
        let (socket, peer_address) = self.socket.accept()?;
        socket.set_nonblocking(true)?;
        let to_address = |address: SockAddr| address.as_socket().map_or_else(|| self.address.clone(), Address::Tcp);
        Ok(AcceptedConnection {
            address: to_address(peer_address),
            local_address: to_address(socket.local_addr()?),
            listener_type: self.listener_type,
            socket,
        })
    }
}

/// Returns the errors that opening the listeners of `config` would, without listening. An address in use causes only a
/// warning, because the server that `config` is for may be running.
pub fn check_listeners(config: &Config) -> io::Result<()> {
    let mut listener_types = Vec::new();
    let mut record_bind_result = |address: &Address, listener_type, result: io::Result<()>| {
        match result.map_err(|error| add_listen_context(address, error)) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {
                tracing::warn!("Startup would currently fail: {error}")
            }
            result => result?,
        }
        listener_types.push(listener_type);
        io::Result::Ok(())
    };
    for binding in resolve_bindings(config)? {
        if let Some(result) = bind_tcp_if_available(&binding, config) {
            record_bind_result(&Address::Tcp(binding.address), binding.listener_type, result.map(drop))?;
        }
    }
    if let Some(path) = config.unixsocket.as_ref().map(std::path::absolute).transpose()? {
        record_bind_result(
            &Address::Unix(path.as_path().into()),
            ListenerType::Plain,
            unix_socket::check_bind(&path, config),
        )?;
    }
    require_listener(listener_types.into_iter())
}

fn add_listen_context(address: &Address, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot listen on {address}: {error}"))
}

/// Fails if no listener of `listener_types` accepts clients or cluster nodes.
pub fn require_listener(mut listener_types: impl Iterator<Item = ListenerType>) -> io::Result<()> {
    match listener_types.any(|listener_type| listener_type != ListenerType::Metrics) {
        true => Ok(()),
        false => Err(io::Error::other("no listener is configured: set port or tls-port and bind, or unixsocket")),
    }
}

/// Returns `None` if the address is unavailable and optional, or if its address family is unsupported.
fn bind_tcp_if_available(binding: &TcpBinding, config: &Config) -> Option<io::Result<Socket>> {
    let is_skipped = |error: &io::Error| match error.raw_os_error() {
        Some(libc::EADDRNOTAVAIL) => binding.is_optional,
        code => matches!(code, Some(libc::EAFNOSUPPORT | libc::EPROTONOSUPPORT)),
    };
    match bind_tcp(binding.address, config.socket_mark_id) {
        Err(error) if is_skipped(&error) => {
            tracing::info!("Skipped bind address {}: {error}", binding.address);
            None
        }
        result => Some(result),
    }
}

fn bind_tcp(address: SocketAddr, mark: u32) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    if mark != 0 {
        set_mark(&socket, mark).map_err(|error| io::Error::other(format!("cannot apply socket-mark-id: {error}")))?;
    }
    socket.bind(&address.into())?;
    Ok(socket)
}

#[cfg(target_os = "linux")]
fn set_mark(socket: &Socket, mark: u32) -> io::Result<()> {
    socket.set_mark(mark)
}

#[cfg(not(target_os = "linux"))]
fn set_mark(_socket: &Socket, _mark: u32) -> io::Result<()> {
    Err(ErrorKind::Unsupported.into())
}

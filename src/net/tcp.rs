//! Opens and configures TCP connections.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use socket2::{Domain, Socket, TcpKeepalive, Type};

/// Tries each resolved address of `host` and returns the first successful connection.
pub fn connect_tcp(host: impl ToSocketAddrs, timeout: Duration) -> io::Result<TcpStream> {
    let mut result = Err(ErrorKind::NotFound.into());
    for address in host.to_socket_addrs()? {
        result = result.or_else(|_| TcpStream::connect_timeout(&address, timeout));
    }
    result.and_then(|stream| stream.set_nodelay(true).map(|()| stream))
}

/// Starts a non-blocking connect to `address`. The connection comes from `source_ip` if that address can be bound.
pub fn connect_nonblocking(address: SocketAddr, source_ip: Option<IpAddr>) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    socket.set_tcp_nodelay(true)?;
    if let Some(ip) = source_ip {
        let _ = socket.bind(&SocketAddr::new(ip, 0).into());
    }
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

/// Sets TCP_NODELAY on a client's socket and, unless `keepalive_seconds` is zero, enables TCP keepalive.
pub fn set_tcp_options(socket: &Socket, keepalive_seconds: u32) -> io::Result<()> {
    /// The maximum that Linux accepts.
    const MAX_KEEPALIVE_SECONDS: u32 = 32767;
    socket.set_tcp_nodelay(true)?;
    if keepalive_seconds == 0 {
        return Ok(());
    }
    // Three probes, so that a dead peer is detected after twice `keepalive_seconds`.
    let seconds = u64::from(keepalive_seconds.min(MAX_KEEPALIVE_SECONDS));
    let (idle_time, probe_interval) = (Duration::from_secs(seconds), Duration::from_secs((seconds / 3).max(1)));
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(idle_time).with_interval(probe_interval).with_retries(3))
}

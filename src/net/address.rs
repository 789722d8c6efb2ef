//! Socket addresses of TCP and Unix connections.

use std::fmt;
use std::net::SocketAddr;
use std::path::Path;
use std::rc::Rc;

/// The address of one endpoint of a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(Rc<Path>),
}

impl Address {
    /// Returns true for a loopback address or a Unix socket.
    pub fn is_local(&self) -> bool {
        match self {
            Self::Tcp(address) => address.ip().to_canonical().is_loopback(),
            Self::Unix(_) => true,
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(formatter),
            Self::Unix(path) => write!(formatter, "{}:0", path.display()),
        }
    }
}

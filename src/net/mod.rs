//! Sockets and TLS, for every kind of connection: clients, replication, the cluster bus and MIGRATE.
//!
//! This layer has no thread and no event loop. The owner of a socket registers it with its own loop.

mod address;
mod listener;
mod migrate_sockets;
mod stream;
mod tcp;
mod tls;

pub use address::Address;
pub use listener::{AcceptedConnection, Listener, ListenerType, check_listeners, require_listener, resolve_bindings};
pub use migrate_sockets::{MigrateSocketCache, PeerEndpoint, PeerError, PeerSession};
pub use stream::{READ_BUFFER_BYTES, SocketStream};
pub use tcp::{connect_nonblocking, connect_tcp, set_tcp_options};
pub use tls::TlsContext;

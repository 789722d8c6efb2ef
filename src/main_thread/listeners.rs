//! Accepts connections on the listening sockets, and queues them until `before_sleep` registers or rejects them.

use std::io::{self, ErrorKind};
use std::mem;
use std::os::fd::{AsRawFd, RawFd};
use std::rc::Rc;
use std::time::Duration;

use super::{MainLoop, MainLoopState};
use crate::config::Config;
use crate::engine::InfoBuilder;
use crate::event_loop::Interest;
use crate::net::{self, AcceptedConnection, Address, Listener, ListenerType};

/// Bounds the time that a burst of new connections can take in one tick.
const MAX_ACCEPTS_PER_TICK: usize = 128;
/// The time that new connections stay in the kernel's backlog after descriptors or memory are exhausted.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Listeners {
    open_listeners: Vec<Listener>,
    accepted_connections: Vec<AcceptedConnection>,
    /// True if the last accept failed for lack of resources, so that the condition is logged only once.
    is_accept_failing: bool,
}

impl Listeners {
    /// Iterates over the transports that accept clients, each with its addresses.
    fn iter_transports(&self) -> impl Iterator<Item = (&'static str, Vec<&Address>)> {
        let get_transport = |listener: &Listener| match (listener.listener_type(), listener.address()) {
            (ListenerType::Plain, Address::Tcp(_)) => Some("tcp"),
            (ListenerType::Plain, Address::Unix(_)) => Some("unix"),
            (ListenerType::Tls, _) => Some("tls"),
            (ListenerType::ClusterBus | ListenerType::Metrics, _) => None,
        };
        ["tcp", "unix", "tls"].into_iter().filter_map(move |transport| {
            let listeners = self.open_listeners.iter().filter(|listener| get_transport(listener) == Some(transport));
            let addresses = Vec::from_iter(listeners.map(Listener::address));
            (!addresses.is_empty()).then_some((transport, addresses))
        })
    }

    /// Writes one `listener` field of INFO server for each transport that accepts clients.
    pub fn write_info_fields(&self, info: &mut InfoBuilder) {
        for (index, (transport, addresses)) in self.iter_transports().enumerate() {
            let mut value = format!("name={transport}");
            value.extend(addresses.iter().map(|address| match address {
                Address::Tcp(address) => format!(",bind={}", address.ip()),
                Address::Unix(path) => format!(",bind={}", path.display()),
            }));
            if let Address::Tcp(address) = addresses[0] {
                value += &format!(",port={}", address.port());
            }
            info.write_field(format_args!("listener{index}"), value);
        }
    }

    /// Logs one line for each transport that accepts clients.
    pub fn log_ready_transports(&self) {
        for (transport, _) in self.iter_transports() {
            tracing::info!("Ready to accept connections {transport}");
        }
    }

    /// Opens the TCP and Unix listeners that `config` specifies.
    pub fn open(event_loop: &mut MainLoop, config: &Config) -> io::Result<Self> {
        let mut listeners = Self::default();
        listeners.listen_on_tcp(event_loop, config)?;
        if let Some(path) = &config.unixsocket {
            listeners.add_listener(event_loop, Listener::open_unix(path, config)?)?;
        }
        net::require_listener(listeners.open_listeners.iter().map(Listener::listener_type)).map(|()| listeners)
    }

    pub fn as_slice(&self) -> &[Listener] {
        &self.open_listeners
    }

    /// Closes the TCP listeners, and opens those that `config` specifies.
    pub fn listen_on_tcp(&mut self, event_loop: &mut MainLoop, config: &Config) -> io::Result<()> {
        let bindings = net::resolve_bindings(config)?;
        self.close_matching_listeners(event_loop, |address| matches!(address, Address::Tcp(_)));
        for binding in bindings {
            if let Some(listener) = Listener::open_tcp(&binding, config)? {
                self.add_listener(event_loop, listener)?;
            }
        }
        if !config.tls_cluster
            && self.open_listeners.iter().filter_map(Listener::get_bus_ip).any(|ip| !ip.is_loopback())
        {
            tracing::warn!(
                "The cluster bus is not authenticated: set tls-cluster, or restrict the bus port to trusted hosts"
            );
        }
        Ok(())
    }

    /// Closes the listeners whose address satisfies `should_close`.
    pub fn close_matching_listeners(&mut self, event_loop: &mut MainLoop, should_close: fn(&Address) -> bool) {
        for closed_listener in self.open_listeners.extract_if(.., |listener| should_close(listener.address())) {
            event_loop.remove(closed_listener.as_raw_fd(), Interest::all());
        }
    }

    fn add_listener(&mut self, event_loop: &mut MainLoop, listener: Listener) -> io::Result<()> {
        register_accept_handler(event_loop, listener.as_raw_fd())?;
        match listener.address() {
            Address::Tcp(address) => tracing::info!("Listening on {address}"),
            Address::Unix(path) => tracing::info!("Listening on {path:?}"),
        }
        self.open_listeners.push(listener);
        Ok(())
    }

    pub fn take_accepted_connections(&mut self) -> Vec<AcceptedConnection> {
        mem::take(&mut self.accepted_connections)
    }

    fn accept_connections(&mut self, event_loop: &mut MainLoop, fd: RawFd) {
        let Some(listener) = self.open_listeners.iter().find(|listener| listener.as_raw_fd() == fd) else {
            return;
        };
        for _ in 0..MAX_ACCEPTS_PER_TICK {
            match listener.accept() {
                Ok(connection) => self.accepted_connections.push(connection),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if is_resource_exhausted(&error) => {
                    if !mem::replace(&mut self.is_accept_failing, true) {
                        tracing::warn!("Accepting connections is paused: {error}");
                    }
                    return pause_accepting(event_loop, fd);
                }
                Err(error) => tracing::debug!("Error accepting a client connection: {error}"),
            }
        }
        self.is_accept_failing = false;
    }
}

fn register_accept_handler(event_loop: &mut MainLoop, fd: RawFd) -> io::Result<()> {
    event_loop.on_readable(
        fd,
        Rc::new(|event_loop, state: &mut MainLoopState, fd| state.listeners.accept_connections(event_loop, fd)),
    )
}

/// Unregisters `fd` for `ACCEPT_RETRY_DELAY`. A listener stays readable while a connection is pending, so the loop
/// would otherwise spin.
fn pause_accepting(event_loop: &mut MainLoop, fd: RawFd) {
    event_loop.remove(fd, Interest::all());
    event_loop.add_timer(ACCEPT_RETRY_DELAY, move |event_loop, state| {
        let is_open = state.listeners.open_listeners.iter().any(|listener| listener.as_raw_fd() == fd);
        (is_open && register_accept_handler(event_loop, fd).is_err()).then_some(ACCEPT_RETRY_DELAY)
    });
}

fn is_resource_exhausted(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM))
}

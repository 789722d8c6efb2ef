//! Admission control for new connections.

use std::os::fd::AsRawFd;

use super::MainLoopContext;
use crate::config::Config;
use crate::engine::{Client, ConnectionHandle, Engine};
use crate::net::{AcceptedConnection, Address, ListenerType, SocketStream, set_tcp_options};

const MAX_CLIENTS_ERROR: &str = "-ERR max number of clients reached\r\n";
const PROTECTED_MODE_ERROR: &str = "-DENIED Redis is running in protected mode: no password is set, so only \
     loopback connections are accepted. Set requirepass, or, if the network is trusted, set protected-mode \
     to no.\r\n";

impl MainLoopContext<'_> {
    /// Rejects each accepted connection or assigns it to a thread.
    pub(super) fn register_accepted_connections(&mut self, engine: &mut Engine) {
        for connection in self.state.listeners.take_accepted_connections() {
            match connection.listener_type {
                ListenerType::Plain | ListenerType::Tls => self.register_client(engine, connection),
                ListenerType::ClusterBus => self.register_cluster_link(connection),
                ListenerType::Metrics if is_denied_by_protected_mode(engine, &connection.address) => {}
                ListenerType::Metrics => self.state.metrics.add_connection(connection.socket),
            }
        }
    }

    fn register_client(
        &mut self,
        engine: &mut Engine,
        AcceptedConnection { socket, address, local_address, listener_type }: AcceptedConnection,
    ) {
        let is_tls = listener_type == ListenerType::Tls;
        if let Some(error_reply) = get_rejection_error(engine, &address) {
            engine.diagnostics.count_rejected_connection();
            self.state.statistics.rejected_priority_connection_count +=
                u64::from(has_priority(engine.config(), &address));
            match is_tls {
                true => tracing::info!(
                    "Rejected connection from {address} before the TLS handshake: {}",
                    error_reply.trim_end()
                ),
                false => drop(socket.send(error_reply.as_bytes())),
            }
            return;
        }
        if let Address::Tcp(_) = address
            && let Err(error) = set_tcp_options(&socket, engine.config().tcp_keepalive)
        {
            tracing::debug!("Cannot set the socket options of {address}: {error}");
        }
        tracing::debug!("Accepted {address}");
        let handle = ConnectionHandle { thread_index: 0, socket_fd: socket.as_raw_fd() };
        let stream = match (is_tls, &self.state.tls) {
            // TLS was disabled after this connection was accepted.
            (true, None) => return,
            (_, tls) => SocketStream::new_inbound(socket, tls.as_ref().filter(|_| is_tls)),
        };
        let Ok(stream) = stream.inspect_err(|error| tracing::warn!("Cannot create a TLS session: {error}")) else {
            return;
        };
        let client_id = engine.add_client(Client::new(handle, address, local_address));
        let client = &mut engine.clients[client_id];
        client.is_tls = is_tls;
        client.connection.thread_index =
            self.state.io_pool.add_connection(self.event_loop, stream, client_id, client.parser_context());
    }
}

fn get_rejection_error(engine: &Engine, address: &Address) -> Option<&'static str> {
    if engine.clients.len() >= engine.config().maxclients as usize || needs_reserved_slot(engine, address) {
        return Some(MAX_CLIENTS_ERROR);
    }
    is_denied_by_protected_mode(engine, address).then_some(PROTECTED_MODE_ERROR)
}

fn has_priority(config: &Config, address: &Address) -> bool {
    match address {
        Address::Tcp(address) => config.priority_subnets.iter().any(|subnet| subnet.contains(address.ip())),
        Address::Unix(_) => false,
    }
}

/// Returns the number of clients in `priority-subnets`.
pub(super) fn count_priority_clients(engine: &Engine) -> usize {
    engine.clients.iter().filter(|(_, client)| has_priority(engine.config(), &client.address)).count()
}

/// Returns true if `address` is outside `priority-subnets`, and such clients already use all unreserved slots.
fn needs_reserved_slot(engine: &Engine, address: &Address) -> bool {
    let Config { priority_subnets, maxclients, maxclients_reserved, .. } = engine.config();
    let unreserved_slot_count = maxclients.saturating_sub(*maxclients_reserved) as usize;
    !priority_subnets.is_empty()
        && engine.clients.len() >= unreserved_slot_count
        && !has_priority(engine.config(), address)
        && engine.clients.len() - count_priority_clients(engine) >= unreserved_slot_count
}

/// Returns true if protected mode rejects connections from `address`.
fn is_denied_by_protected_mode(engine: &Engine, address: &Address) -> bool {
    engine.config().protected_mode && !engine.admission.requires_auth() && !address.is_local()
}

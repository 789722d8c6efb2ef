//! The sockets of the cluster bus: one for each `ClusterLink`.
//!
//! File handlers only transfer bytes. [`ClusterBus::receive_packets`] passes the received packets to the protocol, and
//! [`ClusterBus::send_packets`] performs the protocol's [`BusAction`]s.

mod connection;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::{io, mem, thread};

use super::packet::Packet;
use super::{BusAction, Cluster, LinkId};
use crate::config::Config;
use crate::engine::InfoBuilder;
use crate::event_loop::EventLoop;
use crate::net::{self, AcceptedConnection, Address, Listener, SocketStream, TlsContext};
use crate::notifier::{self, Notifier, Receiver, Sender};
use connection::BusConnection;

/// Inbound links are rejected while this many links are not associated with a known node.
const MAX_UNIDENTIFIED_LINKS: usize = 1024;

/// The event loop state that contains the [`ClusterBus`], which gives the bus's file handlers access to it.
pub trait BusOwner: Sized + 'static {
    /// Called only by the file handlers of the bus, so only in cluster mode.
    fn cluster_bus_mut(&mut self) -> &mut ClusterBus;
}

/// The resources that the bus borrows to open, write and close its sockets.
pub struct BusNetwork<'a, S> {
    pub event_loop: &'a mut EventLoop<S>,
    /// `Some` with `tls-cluster`.
    pub tls: Option<&'a TlsContext>,
    pub listeners: &'a [Listener],
}

impl<S> BusNetwork<'_, S> {
    fn connect_stream(&self, address: SocketAddr) -> io::Result<SocketStream> {
        // Other nodes assume that the source address of this connection is this node's listening address.
        let bound_ips = self.listeners.iter().filter_map(Listener::get_bus_ip);
        let source_ips =
            bound_ips.filter(|ip| ip.is_ipv4() == address.is_ipv4() && ip.is_loopback() == address.ip().is_loopback());
        let source_ip = if let [ip] = Vec::from_iter(source_ips)[..] { Some(ip) } else { None };
        SocketStream::new_outbound(net::connect_nonblocking(address, source_ip)?, self.tls)
    }
}

/// The result of resolving the host name of a link on another thread.
type DnsResult = (LinkId, io::Result<SocketAddr>);

/// The connections of this node to other nodes.
pub struct ClusterBus {
    connections: BTreeMap<LinkId, BusConnection>,
    /// The links with unprocessed input, output or errors.
    dirty_links: BTreeSet<LinkId>,
    dns_sender: Sender<DnsResult>,
    dns_receiver: Receiver<DnsResult>,
    /// The value of `tls-cluster` when the current links were opened.
    is_tls: bool,
}

impl ClusterBus {
    pub(super) fn new(config: &Config, notifier: Arc<Notifier>) -> Self {
        let (dns_sender, dns_receiver) = notifier::channel(notifier);
        Self {
            connections: BTreeMap::new(),
            dirty_links: BTreeSet::new(),
            dns_sender,
            dns_receiver,
            is_tls: config.tls_cluster,
        }
    }

    pub(super) fn has_work(&self) -> bool {
        !self.dns_receiver.is_empty() || !self.dirty_links.is_empty()
    }

    /// Writes the cluster bus fields of INFO `section`. They are zero without a `bus`.
    pub(super) fn write_info_fields(bus: Option<&Self>, section: &str, info: &mut InfoBuilder) {
        let connections = bus.into_iter().flat_map(|bus| bus.connections.values());
        match section {
            "clients" => info.write_field("cluster_connections", connections.count()),
            "memory" => info
                .write_field("mem_cluster_links", connections.map(|connection| connection.output_bytes).sum::<usize>()),
            _ => {}
        }
    }

    pub(super) fn accept_link(
        &mut self,
        network: &mut BusNetwork<impl BusOwner>,
        cluster: &mut Cluster,
        AcceptedConnection { socket, address, local_address, .. }: AcceptedConnection,
    ) {
        let (Address::Tcp(peer_address), Address::Tcp(local_address)) = (address, local_address) else { return };
        if cluster.links().filter(|link| link.peer.is_none()).count() < MAX_UNIDENTIFIED_LINKS {
            let link = cluster.accept_link(
                local_address.ip().to_canonical().to_string(),
                peer_address.ip().to_canonical().to_string(),
            );
            let stream = socket.set_tcp_nodelay(true).and_then(|()| SocketStream::new_inbound(socket, network.tls));
            self.connections.entry(link).or_default().open(network.event_loop, link, stream);
            self.dirty_links.insert(link);
        }
    }

    /// Closes all links if `tls-cluster` has changed: a link opened without TLS must not stay open under `tls-cluster
    /// yes`.
    pub(super) fn close_links_on_tls_change(&mut self, cluster: &mut Cluster, config: &Config) {
        if mem::replace(&mut self.is_tls, config.tls_cluster) != self.is_tls {
            self.connections.keys().for_each(|&link| cluster.close_link(link));
            self.dirty_links.clear();
        }
    }

    /// Connects the links whose host name has been resolved.
    pub(super) fn connect_resolved_links(&mut self, network: &mut BusNetwork<impl BusOwner>) {
        while let Some((link, address)) = self.dns_receiver.try_recv() {
            if let Some(connection) = self.connections.get_mut(&link) {
                let stream = address.and_then(|address| network.connect_stream(address));
                connection.open(network.event_loop, link, stream);
                self.dirty_links.insert(link);
            }
        }
    }

    /// Passes each complete packet to `cluster`. A malformed packet closes its link.
    pub(super) fn receive_packets(&mut self, cluster: &mut Cluster, config: &Config) {
        for &link in &self.dirty_links {
            let Some(connection) = self.connections.get_mut(&link) else { continue };
            for bytes in connection.take_packets(config.client_query_buffer_limit as usize) {
                match bytes.and_then(|bytes| Packet::decode(bytes, config.tls_cluster)) {
                    Ok(packet) => packet.into_iter().for_each(|packet| cluster.process_packet(link, packet)),
                    Err(error) => {
                        tracing::warn!("Closing cluster bus link after an invalid packet: {}", error.0);
                        cluster.close_link(link);
                    }
                }
            }
        }
    }

    /// Performs the pending actions of `cluster`, writes the queued packets, and closes the failed links.
    pub(super) fn send_packets(&mut self, network: &mut BusNetwork<impl BusOwner>, cluster: &mut Cluster) {
        loop {
            while let Some(action) = cluster.pop_bus_action() {
                match action {
                    BusAction::Connect(link, host, port) => {
                        self.connect_link(network, link, (host, port));
                        self.dirty_links.insert(link);
                    }
                    BusAction::Send(link, packet) => {
                        self.connections.entry(link).and_modify(|connection| connection.queue_packet(packet));
                        self.dirty_links.insert(link);
                    }
                    BusAction::Close(link) => self
                        .connections
                        .remove(&link)
                        .into_iter()
                        .for_each(|connection| connection.close(network.event_loop)),
                }
            }
            let Some(link) = self.dirty_links.pop_first() else { return };
            let Some(connection) = self.connections.get_mut(&link) else { continue };
            connection.flush(network.event_loop, link);
            cluster.set_send_buffer_bytes(link, connection.output_bytes);
            if let Some(error) = &connection.error {
                tracing::debug!("Cluster bus link error: {error}");
                cluster.close_link(link);
            }
        }
    }

    fn connect_link(&mut self, network: &mut BusNetwork<impl BusOwner>, link: LinkId, (host, port): (String, u16)) {
        let connection = self.connections.entry(link).or_default();
        if let Ok(ip) = host.parse::<IpAddr>() {
            let stream = network.connect_stream((ip, port).into());
            return connection.open(network.event_loop, link, stream);
        }
        let dns_sender = self.dns_sender.clone();
        let resolve_host = move || {
            let resolved_addresses = (host, port)
                .to_socket_addrs()
                .map(|resolved_addresses| resolved_addresses.min_by_key(SocketAddr::is_ipv6));
            dns_sender.send((link, resolved_addresses.and_then(|it| it.ok_or(io::ErrorKind::NotFound.into()))));
        };
        connection.error = thread::Builder::new().name("dns_resolver".to_owned()).spawn(resolve_host).err();
    }
}

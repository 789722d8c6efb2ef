//! Computes the TCP listening addresses from the configuration.

use std::io;
use std::net::SocketAddr;

use super::ListenerType;
use crate::config::Config;

/// One address to listen on.
pub struct TcpBinding {
    pub address: SocketAddr,
    pub listener_type: ListenerType,
    /// True if the binding is skipped when the address is unavailable on this host.
    pub is_optional: bool,
}

/// Returns a binding for each enabled port on each address of the `bind` setting.
pub fn resolve_bindings(config: &Config) -> io::Result<Vec<TcpBinding>> {
    let bus_port = if config.cluster_enabled { config.get_bus_port().map_err(io::Error::other)? } else { 0 };
    let mut ports = vec![
        ("port", config.port, ListenerType::Plain),
        ("tls-port", config.tls_port, ListenerType::Tls),
        ("cluster-port", bus_port, ListenerType::ClusterBus),
        ("metrics-port", config.metrics_port, ListenerType::Metrics),
    ];
    ports.retain(|&(_, port, _)| port != 0);
    let addresses = if ports.is_empty() { Vec::new() } else { resolve_addresses(config)? };
    let mut bindings = Vec::new();
    for (index, &(name, port, listener_type)) in ports.iter().enumerate() {
        if let Some((other_name, ..)) = ports[..index].iter().find(|other| other.1 == port && !addresses.is_empty()) {
            return Err(io::Error::other(format!("'{other_name}' and '{name}' are both set to {port}")));
        }
        for &(mut address, is_optional) in &addresses {
            address.set_port(port);
            bindings.push(TcpBinding { address, listener_type, is_optional });
        }
    }
    Ok(bindings)
}

/// Resolves the `bind` setting to (address, is_optional) pairs. Omits duplicates and addresses covered by a wildcard
/// address.
fn resolve_addresses(config: &Config) -> io::Result<Vec<(SocketAddr, bool)>> {
    let mut addresses = Vec::<(SocketAddr, bool)>::new();
    let covers_address = |outer: SocketAddr, inner: SocketAddr| {
        outer == inner || (outer.ip().is_unspecified() && outer.is_ipv4() == inner.is_ipv4())
    };
    for bind_address in &config.bind {
        match bind_address.resolve() {
            Ok(address) if addresses.iter().any(|&(earlier_address, _)| covers_address(earlier_address, address)) => {}
            Ok(address) => {
                addresses.retain(|&(earlier_address, _)| !covers_address(address, earlier_address));
                addresses.push((address, bind_address.is_optional));
            }
            Err(error) if bind_address.is_optional => {
                tracing::info!("Skipped bind address {}: {error}", bind_address.host)
            }
            Err(error) => {
                return Err(io::Error::other(format!("cannot resolve bind address '{}': {error}", bind_address.host)));
            }
        }
    }
    Ok(addresses)
}

//! The values and constraints that depend on several settings.

use super::BusProtection;
use super::settings::Config;

/// The default cluster bus port is the client port plus this offset.
pub const BUS_PORT_OFFSET: u16 = 10_000;

impl Config {
    /// Validates the constraints between settings. An error contains the name of one setting, and the message.
    pub fn check_consistency(&self) -> Result<(), (&'static str, &'static str)> {
        if self.cluster_enabled && self.cluster_bus_port_protected_mode == BusProtection::Yes && !self.tls_cluster {
            let reason = "cluster-bus-port-protected-mode needs 'tls-cluster yes', which authenticates the cluster \
                bus. Set it to no only if untrusted hosts cannot reach the bus port";
            return Err(("cluster-bus-port-protected-mode", reason));
        }
        Ok(())
    }

    /// Returns the server mode that INFO and HELLO report.
    pub fn server_mode(&self) -> &'static str {
        if self.cluster_enabled { "cluster" } else { "standalone" }
    }

    /// Returns the port on which the cluster bus listens.
    pub fn get_bus_port(&self) -> Result<u16, &'static str> {
        match (self.cluster_port, if self.tls_cluster { self.tls_port } else { self.port }) {
            (_, 0) => Err("cluster mode requires port, or tls-port with tls-cluster"),
            (0, port) => port
                .checked_add(BUS_PORT_OFFSET)
                .ok_or("cluster mode requires cluster-port if the client port is above 55535"),
            (port, _) => Ok(port),
        }
    }
}

//! CLIENT CAPA redirect: a replica answers the client's data commands with the address of its primary.

use crate::engine::{ClientFlags, ClientId, CommandFlags, Context, Engine, Error, Result};

impl Engine {
    /// Returns the REDIRECT error if this server is a replica that must not execute a command with `flags` for client
    /// `id`. In cluster mode, the caller must have checked the routing of the command's keys.
    pub(in crate::engine) fn find_primary_redirect(&self, id: ClientId, flags: CommandFlags) -> Option<Error> {
        let client = &self.clients[id];
        if !client.flags.contains(ClientFlags::FOLLOWS_REDIRECTS) || !self.admission.is_replica() {
            return None;
        }
        let redirected_flags = match client.flags.contains(ClientFlags::READONLY) {
            false => CommandFlags::WRITE | CommandFlags::READONLY,
            true if self.config.cluster_enabled => CommandFlags::empty(),
            true => CommandFlags::WRITE,
        };
        if !flags.intersects(redirected_flags) {
            return None;
        }
        let (host, port) = match self.config.cluster_enabled {
            true => self.admission.routing().find_shard_primary().map(|it| (&it.host, it.get_port(client.is_tls)))?,
            false => self.config.replicaof.as_ref().map(|primary| (&primary.host, primary.port))?,
        };
        Some(format!("REDIRECT {host}:{port}").into())
    }
}

impl Context<'_> {
    /// Returns the REDIRECT error if a script that declares `flags` must run on this server's primary.
    #[inline]
    pub fn check_primary_redirect(&self, flags: CommandFlags) -> Result {
        self.engine.find_primary_redirect(self.client_id, flags).map_or(Ok(()), Err)
    }
}

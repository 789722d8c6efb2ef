//! MONITOR: clients that receive a line for each executed command.

use crate::engine::clock::Clock;
use crate::engine::{ClientFlags, ClientId, Clients, Diagnostics};
use crate::net::Address;
use crate::protocol::quoting;

impl Diagnostics {
    #[inline]
    pub(in crate::engine) fn has_monitors(&self) -> bool {
        !self.monitors.is_empty()
    }

    /// Registers client `id` as a monitor. Returns false if it already is one.
    pub fn add_monitor(&mut self, clients: &mut Clients, id: ClientId) -> bool {
        let is_new = !clients[id].flags.contains(ClientFlags::MONITOR);
        if is_new {
            clients[id].flags |= ClientFlags::MONITOR;
            self.monitors.push(id);
            self.reset_sampling();
        }
        is_new
    }

    pub(in crate::engine) fn remove_monitor(&mut self, clients: &mut Clients, id: ClientId) {
        if clients[id].flags.contains(ClientFlags::MONITOR) {
            clients[id].flags -= ClientFlags::MONITOR;
            self.monitors.retain(|&monitor| monitor != id);
        }
    }

    /// Sends `args`, a command of client `sender`, to all monitors.
    pub(in crate::engine) fn send_monitor_line<'a>(
        &self,
        clients: &mut Clients,
        clock: &Clock,
        sender: ClientId,
        is_in_script: bool,
        args: impl Iterator<Item = &'a [u8]>,
    ) {
        let client = &clients[sender];
        let origin = match &client.address {
            _ if is_in_script => "lua".to_owned(),
            Address::Tcp(address) => address.to_string(),
            Address::Unix(path) => format!("unix:{}", path.display()),
        };
        let unix_us = clock.unix_us();
        let mut line = format!("{}.{:06} [{} {origin}]", unix_us / 1_000_000, unix_us % 1_000_000, client.db);
        for arg in args {
            line.push(' ');
            quoting::append_quoted(arg, &mut line);
        }
        for &monitor in &self.monitors {
            clients.get_push_buffer(monitor).write_status(&line);
        }
    }
}

//! CLIENT PAUSE. A paused command is returned to its connection, which resends it when the pause ends.

use std::mem;

use crate::engine::{
    Admission, Args, Client, ClientFlags, ClientId, Clients, CommandFlags, CommandId, CommandTable, HostSubsystems,
};
use crate::store::{Millis, NEVER};

/// A period during which commands are postponed.
#[derive(Clone, Copy, Debug)]
pub struct Pause {
    /// The monotonic time at which the pause ends.
    pub deadline: Millis,
    /// True if all commands are postponed; false if only those that may write are.
    pub pauses_all_commands: bool,
}

bitflags::bitflags! {
    /// The reasons for which the server pauses writes by itself. Writes resume when none is left.
    #[derive(Clone, Copy, Default)]
    pub struct WritePauseCauses: u8 {
        /// CLUSTER FAILOVER on one of this node's replicas.
        const MANUAL_FAILOVER = 1;
        /// FAILOVER or SHUTDOWN is waiting for replicas to catch up.
        const REPLICA_CATCH_UP = 1 << 1;
        /// The handoff of an atomic slot migration.
        const SLOT_HANDOFF = 1 << 2;
    }
}

/// The sources of a pause: CLIENT PAUSE, and the server's own write pause.
#[derive(Default)]
pub(super) struct PauseState {
    client_pause: Option<Pause>,
    write_pause_causes: WritePauseCauses,
}

impl PauseState {
    #[inline]
    pub fn is_active(&self) -> bool {
        self.client_pause.is_some() | !self.write_pause_causes.is_empty()
    }
}

impl Admission {
    /// Returns the effective pause: that of CLIENT PAUSE, or else the internal write pause.
    pub fn current_pause(&self) -> Option<Pause> {
        let internal_pause = Pause { deadline: NEVER, pauses_all_commands: false };
        self.pause.client_pause.or(self.is_paused().then_some(internal_pause))
    }

    /// Returns the cause of [`Admission::current_pause`], as Valkey names it in INFO.
    pub fn get_pause_reason(&self) -> &'static str {
        match self.pause.client_pause {
            Some(_) => "client_pause",
            None if self.is_paused() => "failover_in_progress",
            None => "none",
        }
    }

    pub fn is_paused(&self) -> bool {
        self.pause.is_active()
    }

    /// Returns true if FAILOVER or SHUTDOWN has paused writes.
    pub(in crate::engine) fn is_waiting_for_replica(&self) -> bool {
        self.pause.write_pause_causes.contains(WritePauseCauses::REPLICA_CATCH_UP)
    }

    /// Describes the cause of the current pause, if it has one other than `ignored_causes`.
    pub fn find_pause_cause(&self, ignored_causes: WritePauseCauses) -> Option<&'static str> {
        match self.pause.write_pause_causes - ignored_causes {
            _ if self.pause.client_pause.is_some() => Some("client pause requested"),
            causes if causes.contains(WritePauseCauses::MANUAL_FAILOVER) => Some("manual failover"),
            causes => (!causes.is_empty()).then_some("server shutdown"),
        }
    }

    /// Starts a CLIENT PAUSE, or extends the current one.
    pub(in crate::engine) fn start_pause(&mut self, new_pause: Pause) {
        let old_pause = self.pause.client_pause.unwrap_or(new_pause);
        self.pause.client_pause = Some(Pause {
            deadline: new_pause.deadline.max(old_pause.deadline),
            pauses_all_commands: new_pause.pauses_all_commands || old_pause.pauses_all_commands,
        });
    }

    /// Ends the CLIENT PAUSE. Returns false if there was none.
    pub(in crate::engine) fn end_pause(&mut self) -> bool {
        self.pause.client_pause.take().is_some()
    }

    pub(in crate::engine) fn set_internal_write_pause(&mut self, cause: WritePauseCauses, is_paused: bool) {
        self.pause.write_pause_causes.set(cause, is_paused);
    }

    pub(in crate::engine) fn resume_postponed_clients(&mut self, clients: &mut Clients, now: Millis) {
        for id in mem::take(&mut self.postponed_clients) {
            if clients.get(id).is_some_and(|client| client.flags.contains(ClientFlags::POSTPONED)) {
                clients.resume_client(id, now);
            }
        }
    }

    /// Returns the number of postponed clients.
    pub fn count_postponed_clients(&self, clients: &Clients) -> usize {
        self.postponed_clients.iter().filter(|&&id| clients.get(id).is_some()).count()
    }

    /// Returns true if the current pause postpones command `id` for `client`. EXEC is checked by its queued commands.
    pub(in crate::engine) fn is_command_paused(
        &self,
        host: &dyn HostSubsystems,
        commands: &CommandTable,
        client: &Client,
        id: CommandId,
        args: &Args,
    ) -> bool {
        let Some(pause) = self.current_pause() else { return false };
        let may_write = |id: CommandId, args: &Args| {
            commands[id].flags.intersects(CommandFlags::WRITE | CommandFlags::MAY_REPLICATE)
                && !host.get_subsystem_dispatcher().is_read_only_call(id, args)
        };
        match client.get_transaction_executed_by(&commands[id]) {
            // Replica acknowledgements must still be processed, because other operations wait for them.
            _ if client.flags.contains(ClientFlags::REPLICA) => false,
            _ if pause.pauses_all_commands => true,
            Some(transaction) => transaction.iter().any(|(id, args)| may_write(id, &args)),
            None => may_write(id, args),
        }
    }

    /// Postpones client `id`. Its connection resends the current command when the client resumes.
    pub(in crate::engine) fn postpone_client(&mut self, clients: &mut Clients, id: ClientId) {
        let client = &mut clients[id];
        client.command_count -= 1;
        client.flags |= ClientFlags::POSTPONED;
        self.postponed_clients.push(id);
    }
}

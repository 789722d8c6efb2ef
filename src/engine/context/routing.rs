//! Redirects the commands whose keys this cluster node does not serve.

use crate::engine::admission::{ClusterRedirect, NO_SLOT, merge_slots};
use crate::engine::{Args, ClientFlags, CommandFlags, CommandId, Context, Engine, Error, Result};
use crate::protocol::Reply;
use crate::store::Slot;

impl Context<'_> {
    /// Writes a redirect or cluster error and returns true if this node cannot execute the command, whose keys are in
    /// `slot`. EXEC is checked together with its queued commands.
    pub(in crate::engine) fn redirect_client(
        &mut self,
        id: CommandId,
        args: &Args,
        slot: Slot,
        reply: &mut Reply,
    ) -> bool {
        let (engine, command) = (&*self.engine, &self.engine.commands[id]);
        let client = &engine.clients[self.client_id];
        let transaction = client.get_transaction_executed_by(command);
        let redirect = match transaction {
            Some(transaction) => {
                let calls = transaction.iter().chain([(id, *args)]);
                self.find_redirect(merge_slots(transaction.slot(), slot), calls, transaction.flags())
            }
            None => self.find_redirect(slot, [(id, *args)].into_iter(), command.flags),
        };
        let Some(error) = redirect.map(|redirect| redirect.into_error(client.is_tls)) else { return false };
        self.reply_with_redirect(id, error, reply);
        true
    }

    /// Rejects command `id` with `error`, which tells the client where or when to repeat it.
    pub(in crate::engine) fn reply_with_redirect(&mut self, id: CommandId, error: Error, reply: &mut Reply) {
        if self.engine.commands[id].executes_transaction() {
            self.engine.discard_transaction(self.client_id);
        }
        // EXEC also receives the error without an EXECABORT prefix, so that clients can follow the redirect.
        let error = self.fail_transaction(false, error);
        self.engine.diagnostics.count_rejected_call(id);
        self.reply_error(&error, reply);
    }

    /// Checks the routing of a script that has `flags`, or of a command that it calls. In cluster mode, returns the
    /// hash slot of the keys, if there are any.
    #[inline]
    pub fn check_nested_routing(&mut self, id: CommandId, args: &Args, flags: CommandFlags) -> Result<Option<Slot>> {
        let client = &self.engine.clients[self.client_id];
        if !client.flags.contains(ClientFlags::CLUSTER_ROUTED) {
            return Ok(None);
        }
        let command = &self.engine.commands[id];
        let slot = command.compute_hash_slot(args);
        match self.find_redirect(slot, [(id, *args)].into_iter(), flags) {
            Some(redirect) if self.is_in_script() => Err(redirect.into_script_error(command.name)),
            Some(redirect) => Err(redirect.into_error(client.is_tls)),
            None => Ok(Some(slot).filter(|&slot| slot != NO_SLOT)),
        }
    }

    fn find_redirect<'a>(
        &self,
        slot: Slot,
        calls: impl Iterator<Item = (CommandId, Args<'a>)>,
        flags: CommandFlags,
    ) -> Option<ClusterRedirect> {
        let Engine { admission, clients, commands, keyspace, config, .. } = &*self.engine;
        let calls = calls.map(|(id, args)| (&commands[id], args));
        admission.routing().find_redirect(slot, calls, flags, clients[self.client_id].flags, keyspace, config)
    }

    /// Returns an error that names `operation` if cluster mode is enabled.
    pub fn reject_in_cluster_mode(&self, operation: &str) -> Result {
        if self.config().cluster_enabled {
            Err(format!("ERR {operation} is not allowed in cluster mode").into())
        } else {
            Ok(())
        }
    }
}

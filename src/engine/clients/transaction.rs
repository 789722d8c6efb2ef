//! Transactions: the commands that a client has queued between MULTI and EXEC.

use crate::engine::admission::{NO_SLOT, merge_slots};
use crate::engine::requests::{CommandList, Request};
use crate::engine::{Args, Client, ClientFlags, ClientId, Clients, Command, CommandFlags, CommandId};
use crate::store::Slot;

/// The queued commands of an open transaction.
#[derive(Default)]
pub struct Transaction {
    command_list: CommandList,
    /// True if a command was rejected, so that EXEC must fail.
    has_error: bool,
    /// The union of the queued commands' flags.
    flags: CommandFlags,
    /// The hash slot of the queued commands' keys.
    slot: Slot,
    /// The database that the last queued SELECT selects.
    selected_db: Option<usize>,
}

impl Transaction {
    /// Returns the number of queued commands.
    pub fn command_count(&self) -> usize {
        self.command_list.requests.len()
    }

    /// Returns the size of the queued commands, including their metadata.
    pub fn used_bytes(&self) -> usize {
        self.command_list.used_bytes()
    }

    pub(super) fn memory_usage(&self) -> usize {
        self.command_list.memory_usage()
    }

    pub(in crate::engine) fn iter(&self) -> impl Iterator<Item = (CommandId, Args<'_>)> {
        let get_command_id = |request: &Request| request.command.expect("only known commands are queued");
        self.command_list
            .requests
            .iter()
            .map(move |request| (get_command_id(request), self.command_list.get_args(request, None)))
    }

    pub(in crate::engine) fn has_error(&self) -> bool {
        self.has_error
    }

    pub(in crate::engine) fn slot(&self) -> Slot {
        self.slot
    }

    /// Returns the union of the queued commands' flags.
    pub fn flags(&self) -> CommandFlags {
        self.flags
    }
}

impl Client {
    /// Returns the client's open transaction.
    pub fn transaction(&self) -> Option<&Transaction> {
        self.transaction.as_deref()
    }

    /// Returns the open transaction if `command` executes it.
    pub(in crate::engine) fn get_transaction_executed_by(&self, command: &Command) -> Option<&Transaction> {
        self.transaction().filter(|_| command.executes_transaction())
    }

    /// Returns the database in which a command that is queued now would execute, if a queued SELECT determines it.
    pub(in crate::engine) fn get_transaction_db(&self) -> Option<usize> {
        self.transaction()?.selected_db
    }

    /// Records that a SELECT of `db` was queued.
    pub(in crate::engine) fn set_transaction_db(&mut self, db: usize) {
        if let Some(transaction) = &mut self.transaction {
            transaction.selected_db = Some(db);
        }
    }

    /// Makes the EXEC of the open transaction fail, if there is one.
    pub(in crate::engine) fn fail_transaction(&mut self) {
        if let Some(transaction) = &mut self.transaction {
            transaction.has_error = true;
        }
    }
}

impl Clients {
    /// Starts queuing the commands of client `id`.
    pub fn begin_transaction(&mut self, id: ClientId) {
        let mut transaction = self.reusable_transaction.take().unwrap_or_default();
        (transaction.slot, transaction.selected_db) = (NO_SLOT, None);
        let client = &mut self.slots[id];
        client.flags |= ClientFlags::MULTI;
        client.transaction = Some(transaction);
    }

    /// Appends a call of `command`, which has `flags` and whose keys are in `slot`, to the transaction of client `id`.
    /// Returns false instead if the transaction would exceed `max_bytes`.
    #[inline]
    pub(in crate::engine) fn queue_command(
        &mut self,
        id: ClientId,
        command: CommandId,
        flags: CommandFlags,
        slot: Slot,
        args: &Args,
        max_bytes: usize,
    ) -> bool {
        let client = &mut self.slots[id];
        let transaction = client.transaction.as_mut().expect("the client is in MULTI");
        if transaction.used_bytes() + args.frame.len() > max_bytes {
            return false;
        }
        if !transaction.has_error {
            transaction.command_list.push(command, args);
            transaction.flags |= flags;
            transaction.slot = merge_slots(transaction.slot, slot);
        }
        // Update the accounting now, or the next command of this client batch would evict keys to offset the queue's
        // memory.
        self.memory_totals.update_client_usage(client);
        true
    }

    /// Ends the MULTI state of client `id`, and returns its transaction.
    pub(in crate::engine) fn take_transaction(&mut self, id: ClientId) -> Option<Box<Transaction>> {
        let client = &mut self.slots[id];
        client.flags -= ClientFlags::MULTI;
        client.transaction.take()
    }

    /// Keeps `transaction` for reuse. Most transactions start and end in one client batch, so one instance avoids most
    /// allocations.
    pub(in crate::engine) fn recycle_transaction(&mut self, mut transaction: Box<Transaction>) {
        transaction.command_list.clear();
        (transaction.has_error, transaction.flags) = (false, CommandFlags::empty());
        self.reusable_transaction = Some(transaction);
    }
}

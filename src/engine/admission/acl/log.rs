//! The recent denials, for ACL LOG. A repeated denial updates its existing entry, so one retrying client cannot evict
//! all other entries.

use std::collections::VecDeque;

use crate::store::Millis;

/// The number of recent entries that are searched for an identical denial.
const GROUPING_SCAN_ENTRIES: usize = 10;
/// A denial is grouped with an entry only if that entry was updated within this interval.
const GROUPING_WINDOW_MS: Millis = 60_000;
/// Object and user names are truncated to this length.
const MAX_NAME_BYTES: usize = 1024;

/// The details of an ACL denial.
#[derive(PartialEq, Eq)]
pub struct DenialEvent {
    /// `auth`, `command`, `database`, `key` or `channel`.
    pub reason: &'static str,
    /// `toplevel`, `multi` or `lua`.
    pub context: &'static str,
    /// The name of the command, database, key or channel.
    pub object: Vec<u8>,
    pub user_name: Vec<u8>,
}

impl DenialEvent {
    pub(in crate::engine) fn new(reason: &'static str, context: &'static str, object: &[u8], user_name: &[u8]) -> Self {
        let [object, user_name] = [object, user_name].map(|name| name[..name.len().min(MAX_NAME_BYTES)].to_vec());
        Self { reason, context, object, user_name }
    }
}

/// A group of identical denials.
pub struct AclLogEntry {
    /// The entry ID, which is never reused.
    pub id: u64,
    /// The details that the denials share.
    pub event: DenialEvent,
    /// The number of denials.
    pub count: u64,
    /// The Unix time of the first denial.
    pub created_at: Millis,
    /// The Unix time of the latest denial.
    pub updated_at: Millis,
    /// The CLIENT INFO line of the most recently denied client.
    pub client_info: Vec<u8>,
}

/// The entries of ACL LOG.
#[derive(Default)]
pub struct AclLog {
    entries: VecDeque<AclLogEntry>,
    next_id: u64,
}

impl AclLog {
    /// Returns the entries, newest first.
    pub fn entries(&self) -> &VecDeque<AclLogEntry> {
        &self.entries
    }

    pub fn clear(&mut self) {
        self.entries.clear();
    }

    pub(in crate::engine) fn record_event(
        &mut self,
        event: DenialEvent,
        client_info: Vec<u8>,
        now: Millis,
        max_len: usize,
    ) {
        let is_same_denial = |entry: &AclLogEntry| entry.event == event && now - entry.updated_at <= GROUPING_WINDOW_MS;
        let existing_entry = self
            .entries
            .iter()
            .take(GROUPING_SCAN_ENTRIES)
            .position(is_same_denial)
            .and_then(|index| self.entries.remove(index));
        let (id, count, created_at) =
            existing_entry.map_or((self.next_id, 0, now), |it| (it.id, it.count, it.created_at));
        self.next_id += u64::from(count == 0);
        self.entries.push_front(AclLogEntry { id, event, count: count + 1, created_at, updated_at: now, client_info });
        self.entries.truncate(max_len);
    }
}

//! A scan of the keyspace in slices, whose result is exact at the instant that it ends.
//!
//! The main thread copies the matching keys of each slice. It also reports the new state of every matching key that
//! changes during the scan, and that state replaces whatever the scan has found for the key.

use std::ops::Range;

use super::channel::{JobEvent, KeyBatch};
use crate::engine::{Context, DbKey, KeyMap, Result};
use crate::protocol::glob;
use crate::store::{Entry, Key, Keyspace, Millis, NEVER, ValueType};

/// The work of one slice, about 0.1 ms. It is low in tests, so that small keyspaces need several slices.
const SLICE_WORK: usize = if cfg!(test) { 16 } else { 4096 };
/// The number of keys that are prefetched together.
const PREFETCH_BATCH_SIZE: usize = if cfg!(test) { 8 } else { 64 };

/// The keys that a scan selects.
pub struct ScanScope {
    pub dbs: Range<usize>,
    /// A glob pattern.
    pub pattern: Vec<u8>,
    /// If false, the copies have only a key and an expiry time.
    pub includes_values: bool,
    /// For SCAN: the cursor to start at and the number of keys to visit. Such a scan reports no changes.
    pub cursor_and_count: Option<(u64, usize)>,
}

impl ScanScope {
    /// Selects the keys of database `db` that match `pattern`, without their values.
    pub fn for_keys(db: usize, pattern: &[u8]) -> Self {
        Self { dbs: db..db + 1, pattern: pattern.into(), includes_values: false, cursor_and_count: None }
    }

    fn copy_entry(&self, db: usize, entry: &Entry) -> Entry {
        match self.includes_values {
            true => entry.to_serializable(db).clone_shallow(),
            false => Entry::new(entry.key(), ValueType::String, b"", entry.expires_at()),
        }
    }
}

pub(super) struct KeyScan {
    pub scope: ScanScope,
    db: usize,
    cursor: u64,
    remaining_count: usize,
    /// The keys that have changed since the last slice. They may repeat.
    changed_keys: Vec<DbKey>,
}

impl KeyScan {
    pub fn new(scope: ScanScope) -> Self {
        let (cursor, remaining_count) = scope.cursor_and_count.unwrap_or((0, usize::MAX));
        Self { db: scope.dbs.start, cursor, remaining_count, changed_keys: Vec::new(), scope }
    }

    pub fn record_key_change(&mut self, db: usize, key: Key) {
        if self.scope.cursor_and_count.is_none()
            && self.scope.dbs.contains(&db)
            && glob::matches(&self.scope.pattern, key.bytes)
        {
            self.changed_keys.push(DbKey::new(db, key));
        }
    }

    /// Scans the next slice. All key events must have been dispatched.
    pub fn scan_slice(&mut self, keyspace: &Keyspace) -> KeyBatch {
        let (mut batch, mut entries, mut work) = (KeyBatch::default(), Vec::new(), 0);
        while work < SLICE_WORK && self.db < self.scope.dbs.end {
            self.cursor =
                keyspace.scan_visible_keys(self.db, self.cursor, PREFETCH_BATCH_SIZE, |_, entry| entries.push(entry));
            self.remaining_count = self.remaining_count.saturating_sub(entries.len());
            for entry in entries.drain(..) {
                work += 1 + entry.key().len() / 64;
                if keyspace.is_live(entry) && glob::matches(&self.scope.pattern, entry.key()) {
                    let (_, copy) = batch.entries.push_mut((self.db, self.scope.copy_entry(self.db, entry)));
                    work += 1 + copy.allocated_bytes() / 128;
                }
            }
            (work, self.db) = (work + 1, self.db + usize::from(self.cursor == 0 || self.remaining_count == 0));
        }
        batch.changed_keys.extend(self.changed_keys.drain(..).map(|db_key| {
            let entry = keyspace.databases()[db_key.db]
                .table()
                .get(db_key.key())
                .filter(|entry| !keyspace.is_key_hidden(entry.key()));
            let copy = entry.map(|entry| self.scope.copy_entry(db_key.db, entry));
            (db_key, copy)
        }));
        batch.scan_end = (self.db == self.scope.dbs.end).then(|| (self.cursor, keyspace.get_expiry_cutoff()));
        batch
    }
}

impl Context<'_> {
    /// Returns the final cursor, and each live key of `scope`, as an entry without a value, with the result of
    /// `summarize` for its database, its entry and the time before which its members have expired. In a job, it must be
    /// the command's only access to the keyspace.
    pub fn scan_keyspace<T>(
        &mut self,
        scope: ScanScope,
        summarize: impl Fn(usize, &Entry, Millis) -> T,
    ) -> Result<(u64, Vec<(Entry, T)>)> {
        let mut receive_batch: Box<dyn FnMut() -> Result<KeyBatch>> = match self.task_channel {
            Some(channel) => {
                channel.send_event(JobEvent::ScanKeys(scope));
                Box::new(|| channel.receive_key_batch())
            }
            None => {
                let (mut scan, keyspace) = (KeyScan::new(scope), &self.engine.keyspace);
                Box::new(move || Ok(scan.scan_slice(keyspace)))
            }
        };
        let to_result = |db, mut entry: Entry, cutoff| {
            let summary = summarize(db, &entry, cutoff);
            entry.set_packed(b"");
            (db, entry, summary)
        };
        let (mut results, mut changed_keys) = (Vec::new(), KeyMap::<Option<Entry>>::default());
        let (cursor, cutoff) = loop {
            let batch = receive_batch()?;
            for (db, entry) in batch.entries {
                if entry.min_member_expires_at() == NEVER {
                    results.push(to_result(db, entry, Millis::MIN));
                } else {
                    // Its members can expire until the scan ends.
                    let slot = changed_keys.get_or_default(db, Key::new(entry.key()));
                    *slot = Some(entry);
                }
            }
            for (db_key, entry) in batch.changed_keys {
                *changed_keys.get_or_default(db_key.db, db_key.key()) = entry;
            }
            if let Some(scan_end) = batch.scan_end {
                break scan_end;
            }
        };
        if changed_keys.len() > 0 {
            results.retain(|(db, entry, _)| changed_keys.get(*db, Key::new(entry.key())).is_none());
            results.extend(
                changed_keys.iter_mut().filter_map(|(key, entry)| Some(to_result(key.db, entry.take()?, cutoff))),
            );
        }
        let live_results = results.into_iter().filter(|(_, entry, _)| !entry.is_expired(cutoff));
        Ok((cursor, live_results.map(|(_, entry, summary)| (entry, summary)).collect()))
    }
}

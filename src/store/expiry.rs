//! Key expiry: lazy (on lookup) and active (in the background).

use super::table::{EntryPosition, ExpiryScanStep};
use super::{Database, Entry, Event, Key, KeyEvent, Keyspace, Millis, NEVER};

/// How a key whose expiry time has passed is treated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpiryMode {
    /// The key is deleted.
    Remove,
    /// The key is hidden from reads but not deleted, because the dataset must not be modified.
    Hide,
    /// The key is treated as live, because the commands being replayed originally ran before its expiry time.
    Ignore,
}

impl Keyspace {
    /// Returns true if `entry` is visible to commands.
    #[inline]
    pub fn is_live(&self, entry: &Entry) -> bool {
        !entry.is_expired(self.now) || self.expiry_mode == ExpiryMode::Ignore
    }

    /// Returns the time before which an expiry time counts as passed.
    #[inline]
    pub fn get_expiry_cutoff(&self) -> Millis {
        if self.expiry_mode == ExpiryMode::Ignore { Millis::MIN } else { self.now }
    }

    /// Returns true if a command that sets the expiry time to `expires_at` must delete the key instead.
    #[inline]
    pub fn is_already_expired(&self, expires_at: Millis) -> bool {
        expires_at <= self.now && self.expiry_mode == ExpiryMode::Remove
    }

    /// Returns the position of `key` if it is live. With `is_write`, an expired key is deleted even in
    /// `ExpiryMode::Hide`, because the caller is about to reuse its name.
    #[inline(always)]
    pub(super) fn find_live_key(&mut self, db: usize, key: Key, is_write: bool) -> Option<EntryPosition> {
        self.commit_tracker.record_key_read(key.hash);
        let (position, entry) = self.find_entry(db, key)?;
        if self.is_live(entry) {
            return Some(position);
        }
        if is_write || self.expiry_mode == ExpiryMode::Remove {
            self.delete_expired_key(db, position);
        }
        None
    }

    /// Applies lazy expiry and returns true if `key` is live. Updates neither the LRU bits nor the hit and miss
    /// counters.
    pub fn check_key_exists(&mut self, db: usize, key: Key) -> bool {
        self.find_live_key(db, key, false).is_some()
    }

    #[cold]
    fn delete_expired_key(&mut self, db: usize, position: EntryPosition) {
        self.stats.expired_keys += 1;
        self.delete_and_propagate(db, position, Event::EXPIRED, self.lazy_free_options.on_expire);
    }

    /// Deletes an expired or evicted key and propagates a DEL or UNLINK, since no command does so.
    pub(super) fn delete_and_propagate(&mut self, db: usize, position: EntryPosition, event: Event, lazy: bool) {
        let entry = self.unlink_entry(db, position);
        self.key_events.record_event(entry.key(), KeyEvent { db, event, is_new_key: false, old_and_new_type: None });
        let may_be_large = lazy && entry.as_dyn_object().is_some();
        self.change_log.append(db, |effect| effect.arg(if may_be_large { "UNLINK" } else { "DEL" }).arg(entry.key()));
        self.free_entry(db, entry, lazy);
    }

    /// Runs up to `max_steps` steps, each well under a microsecond, of active expiry of keys and members, then as many
    /// for the idempotent IDs of streams. Returns true if expired items may remain.
    pub fn run_active_expiry(&mut self, max_steps: usize) -> bool {
        // The search for idempotent IDs visits every database, so it must not repeat while keys remain.
        self.expire_keys_and_members(max_steps) || self.expire_idempotent_ids(max_steps)
    }

    fn expire_keys_and_members(&mut self, mut remaining_steps: usize) -> bool {
        if self.expiry_mode != ExpiryMode::Remove {
            return false;
        }
        for _ in 0..self.databases.len() {
            // The next call starts at the next database, so that one with many expired keys cannot starve the others.
            let db = self.active_expiry_db;
            self.active_expiry_db = (db + 1) % self.databases.len();
            loop {
                match self.databases[db].table.find_next_expired_in_slots(self.now, self.visible_slots.as_ref()) {
                    ExpiryScanStep::Done => break,
                    ExpiryScanStep::InProgress => {}
                    ExpiryScanStep::Expired(position) => {
                        if self.databases[db].table[position].is_expired(self.now) {
                            self.stats.actively_expired_keys += 1;
                            self.delete_expired_key(db, position);
                        } else {
                            remaining_steps =
                                remaining_steps.saturating_sub(self.run_active_member_expiry(db, position));
                        }
                        self.change_log.end_command();
                    }
                }
                remaining_steps = remaining_steps.saturating_sub(1);
                if remaining_steps == 0 {
                    return true;
                }
            }
        }
        false
    }

    /// Returns a lower bound on the expiry times of all keys, members and idempotent IDs.
    pub fn get_min_expires_at(&self) -> Millis {
        let get_bound = |it: &Database| it.table.min_expires_at().min(it.producer_expiry_schedule.get_min_visit_time());
        self.databases.iter().map(get_bound).fold(NEVER, Millis::min)
    }
}

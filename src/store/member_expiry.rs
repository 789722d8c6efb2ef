//! Expiry of a collection's members, such as hash fields and set members: lazy (when a command accesses the
//! collection) and active (in the background).
//!
//! An entry is indexed by the earliest expiry time of its key and members. The database's expiry index therefore
//! locates the collection, and the collection's own index locates the member.

use super::table::EntryPosition;
use super::{Database, Entry, Event, KeyEvent, Keyspace, Millis, NEVER, retention};

/// A callback that receives the key and the name of a removed member.
pub type MemberRemovedCallback<'a> = &'a mut dyn FnMut(&[u8], &[u8]);
/// A callback that receives the name and the expiry time of a member.
pub type ExpiryTimeVisitor<'a> = &'a mut dyn FnMut(&[u8], Millis);

/// The part of a [`TypeDescriptor`](super::TypeDescriptor) for a type whose members can have TTLs.
///
/// The type must set [`Entry::encoding_flag`] on every value that has such a member: `get_min_expires_at` is not called
/// if the flag is clear. It must change members' expiry times only inside [`Database::edit_collection`].
pub struct MemberExpiry {
    /// Returns a lower bound on the members' expiry times. It is `NEVER` if and only if no member has a TTL.
    pub get_min_expires_at: fn(&Entry) -> Millis,
    /// Removes at most one member whose expiry time is before `now`, in bounded time.
    pub remove_next_expired: fn(&mut Entry, now: Millis, MemberRemovedCallback),
    /// Visits each member that has a TTL, even if it has expired.
    pub visit_expiry_times: fn(&Entry, ExpiryTimeVisitor),
    /// The name of the event for expired members.
    pub event_name: &'static str,
    /// An expired member is propagated as `delete_command key member`.
    pub delete_command: &'static str,
    /// An expiry time is propagated as `expire_command key expires_at members_keyword 1 member`.
    pub expire_command: &'static str,
    /// See `expire_command`.
    pub members_keyword: &'static str,
}

fn get_member_expiry(entry: &Entry) -> &'static MemberExpiry {
    entry.descriptor().member_expiry.as_ref().expect("the entry has a member with a TTL")
}

/// What caused expired members to be deleted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ExpiryTrigger {
    /// Each deletion is propagated as a separate command.
    ActiveExpiry,
    /// The deletions are propagated as part of the command's effects.
    Command,
    /// Like `Command`, for a command whose result would depend on any expired member that remained.
    ExhaustiveCommand,
    /// Like `Command`, for the read of one member. As in Redis, `del` is the only event if it was the last member.
    MemberLookup,
    /// Like `Command`, for members that are about to be set again, so the key is kept if it becomes empty. A key with a
    /// TTL is still deleted, because a replay of the deletions loses that TTL.
    Overwrite,
}

impl ExpiryTrigger {
    /// Returns the step limit for one collection. Active expiry checks the clock after this many steps; a command has a
    /// higher limit, so that it normally sees no expired member.
    fn max_steps(self) -> usize {
        match self {
            Self::ActiveExpiry => 64,
            Self::Command | Self::MemberLookup | Self::Overwrite => 2048,
            Self::ExhaustiveCommand => usize::MAX,
        }
    }
}

impl Database {
    /// Calls `edit` on the collection at `position`, then updates the database's counters and expiry index. Call it
    /// inside a value edit: see `size_histograms.rs`.
    #[inline]
    pub(super) fn edit_collection<R>(&mut self, position: EntryPosition, edit: impl FnOnce(&mut Entry) -> R) -> R {
        let entry = &mut self.table[position];
        // A member TTL is an RDB feature, so a value without features needs only one check before and after the edit.
        let old_features = entry.get_rdb_features();
        let old_min_expires_at = if old_features.is_empty() { NEVER } else { entry.min_member_expires_at() };
        let result = edit(entry);
        let new_features = entry.get_rdb_features();
        self.feature_counts.update(old_features, new_features);
        if !new_features.is_empty() && entry.min_member_expires_at() < old_min_expires_at {
            self.table.update_expiry_index(position);
        }
        result
    }
}

impl Keyspace {
    /// Runs a bounded number of member expiry steps on the collection at `position`, and returns the step count.
    pub(super) fn run_active_member_expiry(&mut self, db: usize, position: EntryPosition) -> usize {
        self.run_member_expiry_steps(db, position, ExpiryTrigger::ActiveExpiry).1
    }

    /// Returns the position of the collection, unless it was deleted, and the number of steps run.
    pub(super) fn run_member_expiry_steps(
        &mut self,
        db: usize,
        position: EntryPosition,
        trigger: ExpiryTrigger,
    ) -> (Option<EntryPosition>, usize) {
        let (now, mut step_count) = (self.now, 0);
        let position = self.delete_members_and_propagate(db, position, trigger, |entry, on_removed| {
            while step_count < trigger.max_steps() && entry.min_member_expires_at() < now {
                (get_member_expiry(entry).remove_next_expired)(entry, now, on_removed);
                step_count += 1;
            }
        });
        (position, step_count)
    }

    /// Calls `remove_expired`, which must pass the key and name of each removed member to its callback. Propagates one
    /// command per member, records the key events, and deletes the key if the collection is empty.
    pub(super) fn delete_members_and_propagate(
        &mut self,
        db: usize,
        position: EntryPosition,
        trigger: ExpiryTrigger,
        remove_expired: impl FnOnce(&mut Entry, MemberRemovedCallback),
    ) -> Option<EntryPosition> {
        self.capture_before_write(db, position);
        let entry = &self.databases[db].table[position];
        let member_expiry = get_member_expiry(entry);
        let expired_event = entry.value_type().create_event(member_expiry.event_name);
        let has_expired_event = trigger != ExpiryTrigger::MemberLookup || entry.get_value_length() > 1;
        let initial_expired_count = self.stats.expired_members;
        self.begin_value_edit(db, position, entry.value_type());
        self.databases[db].edit_collection(position, |entry| {
            retention::track_write(entry, |entry| {
                remove_expired(entry, &mut |key, name| {
                    self.stats.expired_members += 1;
                    self.key_events.record_subkeys(expired_event.class, has_expired_event.then_some(name));
                    self.change_log.append(db, |effect| effect.arg(member_expiry.delete_command).arg(key).arg(name));
                    if trigger == ExpiryTrigger::ActiveExpiry {
                        self.stats.actively_expired_members += 1;
                        self.change_log.end_command();
                    }
                })
            })
        });
        self.end_value_edit();
        let create_key_event = |event| KeyEvent { db, event, is_new_key: false, old_and_new_type: None };
        let entry = &self.databases[db].table[position];
        if has_expired_event && self.stats.expired_members != initial_expired_count {
            self.key_events.record_event(entry.key(), create_key_event(expired_event));
        }
        if !entry.is_empty_collection() || trigger == ExpiryTrigger::Overwrite && entry.expires_at().is_none() {
            return Some(position);
        }
        self.key_events.record_event(entry.key(), create_key_event(Event::DEL));
        self.unlink_entry(db, position);
        None
    }
}

//! Set values. [`SetRef`] reads a set and [`SetMut`] modifies one, in any encoding. Commands write through a
//! [`SetWriter`], which keeps the database's expiry index consistent.
//!
//! A small set is packed in its entry: as sorted integers if all its members are integers, and otherwise as strings. A
//! large set is a table of records without payloads. Once a member has had a TTL, the set is *volatile*: it has the
//! [`Entry::encoding_flag`] and consists of [fields](super::fields) with empty values, in the same table if it is
//! large. As in Redis, a set is never converted back to a smaller encoding.

pub mod algebra;
pub(super) mod batch;
mod codec;
mod descriptor;
mod integers;
mod member;
mod member_table;
pub(super) mod selection;
mod strings;
#[cfg(test)]
mod tests;
mod volatile;

pub(super) use descriptor::DESCRIPTOR;
use fastrand::Rng;
use integers::PackedIntegers;
pub use member::Member;
pub(super) use member_table::MemberTable;
use strings::PackedStrings;
pub use volatile::{SetType, SetWriter};

use super::fields::{self, FieldLimits, FieldTable, FieldType, FieldsRef};
use super::{Entry, ExpiryUpdate, Key, Millis, NEVER, Object, PREFETCH_WINDOW_SIZE};
use crate::config::Config;
use crate::protocol::number::parse_i64;

/// The maximum size of a packed set.
#[derive(Clone, Copy, Debug)]
pub struct SetLimits {
    max_intset_entries: usize,
    max_listpack_entries: usize,
    max_member_len: usize,
}

impl SetLimits {
    /// Reads the `set-max-*` settings, capped so that a packed set fits in an entry.
    #[inline]
    pub fn from_config(config: &Config) -> Self {
        Self {
            max_intset_entries: config.set_max_intset_entries.min(1 << 24),
            max_listpack_entries: config.set_max_listpack_entries.min(strings::MAX_MEMBER_COUNT),
            max_member_len: config.set_max_listpack_value.min(1 << 15),
        }
    }

    /// Returns the number of members above which no set is packed.
    fn get_max_packed_len(self) -> usize {
        self.max_intset_entries.max(self.max_listpack_entries)
    }

    fn to_field_limits(self) -> FieldLimits {
        FieldLimits { max_field_count: self.max_listpack_entries, max_value_len: self.max_member_len }
    }
}

type LargeSet = FieldTable<SetType>;

impl LargeSet {
    #[inline]
    fn insert_member(&mut self, member: Key) -> bool {
        let is_new = self.table().find(member).is_none();
        if is_new {
            self.insert(member, b"", None);
        }
        is_new
    }
}

#[derive(Clone, Copy)]
enum SetEncoding<'a> {
    Integers(PackedIntegers<'a>),
    Strings(PackedStrings<'a>),
    LargeSet(&'a LargeSet),
    /// A volatile set, packed or large, with the expiry cutoff.
    Volatile(&'a Entry, Millis),
}

/// A read-only view of a set that hides expired members. The default is the empty set.
#[derive(Clone, Copy)]
pub struct SetRef<'a>(SetEncoding<'a>);

impl Default for SetRef<'_> {
    fn default() -> Self {
        Self(SetEncoding::Strings(PackedStrings::from_packed(b"")))
    }
}

impl<'a> SetRef<'a> {
    /// Creates a view of the set in `entry`, hiding the members whose expiry time is before `expiry_cutoff`.
    #[inline]
    pub fn new(entry: &'a Entry, expiry_cutoff: Millis) -> Self {
        if entry.encoding_flag() {
            return Self(SetEncoding::Volatile(entry, expiry_cutoff));
        }
        Self(match entry.as_object() {
            Some(large_set) => SetEncoding::LargeSet(large_set),
            None if integers::is_intset(entry.packed()) => {
                SetEncoding::Integers(PackedIntegers::from_packed(entry.packed()))
            }
            None => SetEncoding::Strings(PackedStrings::from_packed(entry.packed())),
        })
    }

    /// Creates a view of the set in `entry` that hides no member.
    #[inline]
    pub fn from_entry(entry: &'a Entry) -> Self {
        Self::new(entry, Millis::MIN)
    }

    /// Returns the members with their expiry times, if the set is volatile.
    #[inline]
    pub fn as_fields(self) -> Option<FieldsRef<'a, SetType>> {
        let SetEncoding::Volatile(entry, expiry_cutoff) = self.0 else { return None };
        Some(FieldsRef::new(entry, expiry_cutoff))
    }

    /// Returns true if a member has a TTL.
    #[inline]
    pub fn has_member_ttls(self) -> bool {
        matches!(self.0, SetEncoding::Volatile(entry, _) if entry.min_member_expires_at() != NEVER)
    }

    /// Returns true if [`SetRef::len`] may include expired members.
    #[inline]
    pub fn may_have_expired_members(self) -> bool {
        matches!(self.0, SetEncoding::Volatile(entry, cutoff) if entry.min_member_expires_at() < cutoff)
    }

    /// Returns the number of members that have not expired. Takes linear time if [`SetRef::may_have_expired_members`].
    #[inline]
    pub fn count_live_members(self) -> usize {
        self.as_fields().map_or_else(|| self.len(), FieldsRef::count_live_fields)
    }

    /// Returns the expiry time of `member`, if it is live and has a TTL.
    #[inline]
    pub fn get_expires_at(self, member: Key) -> Option<Millis> {
        self.as_fields()?.get(member)?.expires_at
    }

    #[inline]
    fn as_large(self) -> Option<&'a LargeSet> {
        match self.0 {
            SetEncoding::LargeSet(large_set) => Some(large_set),
            SetEncoding::Volatile(entry, _) => entry.as_object(),
            _ => None,
        }
    }

    /// Returns the number of members, including expired members that have not been deleted yet.
    #[inline]
    pub fn len(self) -> usize {
        match self.0 {
            SetEncoding::Integers(integers) => integers.len(),
            SetEncoding::Strings(strings) => strings.len,
            SetEncoding::LargeSet(large_set) => large_set.table().len(),
            SetEncoding::Volatile(entry, _) => volatile::count_members(entry),
        }
    }

    /// Returns true if the set has no members.
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// Returns true if the set is stored inline in its entry.
    pub fn is_packed(self) -> bool {
        self.as_large().is_none()
    }

    /// See [`Entry::estimate_work`].
    #[inline]
    pub fn estimate_work(self, member_count: usize) -> usize {
        self.as_large().map_or(member_count, |large_set| large_set.estimate_work(member_count))
    }

    /// Returns true if the set contains `member`.
    #[inline]
    pub fn contains(self, member: Key) -> bool {
        match self.0 {
            SetEncoding::Integers(integers) => {
                parse_i64(member.bytes).is_some_and(|number| integers.binary_search(number).is_ok())
            }
            SetEncoding::Strings(strings) => strings.find_range(member).is_some(),
            SetEncoding::LargeSet(large_set) => large_set.table().find(member).is_some(),
            SetEncoding::Volatile(entry, expiry_cutoff) => volatile::contains_member(entry, expiry_cutoff, member),
        }
    }

    /// Prefetches the members with `hashes`, which are about to be looked up.
    #[inline]
    pub fn prefetch(self, hashes: impl Iterator<Item = u64> + Clone) {
        if let Some(large_set) = self.as_large() {
            large_set.table().prefetch_records(hashes);
        }
    }

    /// Calls `visit` with the result of `contains` for each of `members`, prefetching in batches.
    pub fn test_membership<'k>(
        self,
        mut members: impl ExactSizeIterator<Item = Key<'k>> + Clone,
        mut visit: impl FnMut(bool),
    ) {
        while members.len() > 0 {
            self.prefetch_next_batch(&members);
            members.by_ref().take(PREFETCH_WINDOW_SIZE).for_each(|member| visit(self.contains(member)));
        }
    }

    #[inline]
    fn prefetch_next_batch<'k>(self, members: &(impl Iterator<Item = Key<'k>> + Clone)) {
        self.prefetch(members.clone().take(PREFETCH_WINDOW_SIZE).map(|member| member.hash));
    }

    /// Iterates over the members. Packed integers are in ascending order.
    pub fn iter(self) -> impl Iterator<Item = Member<'a>> {
        let (mut numbers, mut packed, mut records, mut field_names) = (None, None, None, None);
        match self.0 {
            SetEncoding::Integers(integers) => {
                numbers = Some((0..integers.len()).map(move |index| integers.get(index)))
            }
            SetEncoding::Strings(strings) => packed = Some(strings.iter()),
            SetEncoding::LargeSet(large_set) => records = Some(large_set.table().iter().map(|record| record.key())),
            SetEncoding::Volatile(entry, cutoff) => field_names = Some(volatile::iter_members(entry, cutoff)),
        }
        let string_members = packed.into_iter().flatten().chain(records.into_iter().flatten());
        let string_members = string_members.chain(field_names.into_iter().flatten());
        numbers.into_iter().flatten().map(Member::from).chain(string_members.map(Member::from))
    }

    /// Returns the next cursor and about `count` members, like [`super::Table::scan`]. A packed set is returned in one
    /// call.
    pub fn scan(self, cursor: u64, count: usize) -> (u64, Vec<Member<'a>>) {
        if let Some(fields) = self.as_fields() {
            let (next_cursor, fields) = fields.scan(cursor, count);
            return (next_cursor, fields.into_iter().map(|field| field.name.into()).collect());
        }
        let SetEncoding::LargeSet(large_set) = self.0 else { return (0, self.iter().collect()) };
        let mut records = Vec::new();
        let next_cursor = large_set.table().scan(cursor, count, |_, record| records.push(record));
        (next_cursor, records.into_iter().map(|record| record.key().into()).collect())
    }

    /// Returns a uniformly random member, which may have expired. The set must not be empty.
    pub fn pick_random_member(self, rng: &mut Rng) -> Member<'a> {
        match self.0 {
            SetEncoding::Integers(integers) => integers.get(rng.usize(..integers.len())).into(),
            SetEncoding::Strings(strings) => {
                strings.iter().nth(rng.usize(..strings.len)).expect("the index is below the member count").into()
            }
            SetEncoding::LargeSet(large_set) => {
                let position = large_set.table().pick_random_position(rng).expect("the set must not be empty");
                large_set.table()[position].key().into()
            }
            SetEncoding::Volatile(entry, _) => {
                FieldsRef::<SetType>::new(entry, Millis::MIN).pick_random_field(rng).name.into()
            }
        }
    }
}

/// A mutable view of a set, in which expired members count as live. An entry with an empty packed value is an empty
/// set.
pub struct SetMut<'a> {
    entry: &'a mut Entry,
    limits: SetLimits,
}

impl<'a> SetMut<'a> {
    /// Creates a mutable view of the set in `entry`.
    #[inline]
    pub fn from_entry(entry: &'a mut Entry, limits: SetLimits) -> Self {
        Self { entry, limits }
    }

    /// Returns a read-only view.
    #[inline]
    pub fn as_view(&self) -> SetRef<'_> {
        SetRef::from_entry(self.entry)
    }

    /// Selects the encoding for `count` members that are about to be added.
    #[inline]
    pub fn reserve(&mut self, count: usize) {
        let SetLimits { max_intset_entries, max_listpack_entries, .. } = self.limits;
        if count <= max_intset_entries.min(max_listpack_entries) {
            return;
        }
        match self.as_view().0 {
            SetEncoding::LargeSet(_) => {}
            SetEncoding::Volatile(..) if count <= max_listpack_entries => {}
            SetEncoding::Volatile(..) => _ = fields::convert_to_table::<SetType>(self.entry),
            _ if self.as_view().is_empty() && count <= max_intset_entries => {}
            _ if self.as_view().is_empty() && count <= max_listpack_entries => self.limits.max_intset_entries = 0,
            SetEncoding::Integers(_) if count <= max_intset_entries => {}
            SetEncoding::Strings(_) if count <= max_listpack_entries => {}
            _ => _ = self.convert_to_large(),
        }
    }

    /// Inserts `member`, and returns true if it is new. An existing member keeps its TTL.
    #[inline]
    pub fn insert(&mut self, member: Key) -> bool {
        match self.entry.as_object_mut::<LargeSet>() {
            Some(large_set) => large_set.insert_member(member),
            None => self.insert_packed(member),
        }
    }

    fn insert_packed(&mut self, member: Key) -> bool {
        let (set, limits) = (self.as_view(), self.limits);
        let is_intset = match set.0 {
            SetEncoding::Volatile(..) => {
                return SetType::set_member(self.entry, member, b"", ExpiryUpdate::Keep, limits);
            }
            SetEncoding::Integers(_) => true,
            _ => set.is_empty() && limits.max_intset_entries > 0,
        };
        if is_intset && let Some(number) = parse_i64(member.bytes) {
            let Err(index) = PackedIntegers::from_packed(self.entry.packed()).binary_search(number) else {
                return false;
            };
            if set.len() >= limits.max_intset_entries {
                return self.convert_to_large().insert_member(member);
            }
            integers::insert_integer(self.entry, index, number);
            return true;
        }
        if set.contains(member) {
            return false;
        }
        let is_within_max_member_len = |member: &[u8]| member.len() <= limits.max_member_len;
        let is_within_limits = set.len() < limits.max_listpack_entries && is_within_max_member_len(member.bytes);
        if !is_within_limits || is_intset && !set.iter().all(|number| is_within_max_member_len(&number)) {
            return self.convert_to_large().insert_member(member);
        }
        if is_intset {
            let integer_bytes = self.entry.packed().to_vec();
            let numbers = PackedIntegers::from_packed(&integer_bytes);
            self.entry.set_packed(b"");
            (0..numbers.len()).for_each(|index| strings::push_member(self.entry, &Member::from(numbers.get(index))));
        }
        strings::push_member(self.entry, member.bytes);
        true
    }

    /// Calls `operation` on each of `members`, prefetching in batches. Returns the number of calls that returned true.
    #[inline]
    pub fn apply_to_members<'k>(
        &mut self,
        mut members: impl ExactSizeIterator<Item = Key<'k>> + Clone,
        mut operation: impl FnMut(&mut Self, Key) -> bool,
    ) -> usize {
        let mut success_count = 0;
        while members.len() > 0 {
            if members.len() > 1 {
                self.as_view().prefetch_next_batch(&members);
            }
            success_count +=
                members.by_ref().take(PREFETCH_WINDOW_SIZE).filter(|&member| operation(self, member)).count();
        }
        success_count
    }

    /// Inserts `members`.
    #[cfg(test)]
    fn extend<'m>(&mut self, members: impl Iterator<Item = Member<'m>>) {
        members.for_each(|member| _ = self.insert(Key::new(&member)));
    }

    /// Removes `member`, and returns true if it was in the set.
    #[inline]
    pub fn remove(&mut self, member: Key) -> bool {
        SetType::remove_member(self.entry, member)
    }

    /// Removes a uniformly random member and calls `visit` on it. The set must not be empty.
    pub fn pop_random_member(&mut self, rng: &mut Rng, visit: impl FnOnce(&[u8])) {
        match SetRef::from_entry(self.entry).0 {
            SetEncoding::Integers(numbers) => {
                let index = rng.usize(..numbers.len());
                visit(&Member::from(numbers.get(index)));
                integers::remove_integer(self.entry, index);
            }
            SetEncoding::Strings(members) => {
                let (byte_range, member) = members
                    .iter_with_ranges()
                    .nth(rng.usize(..members.len))
                    .expect("the index is below the member count");
                visit(member);
                strings::remove_member(self.entry, byte_range);
            }
            SetEncoding::Volatile(entry, _) if entry.as_dyn_object().is_none() => {
                let member = self.as_view().pick_random_member(rng).to_vec();
                visit(&member);
                self.remove(Key::new(&member));
            }
            SetEncoding::LargeSet(_) | SetEncoding::Volatile(..) => {
                let large_set = self.as_large_mut();
                let position = large_set.table().pick_random_position(rng).expect("the set must not be empty");
                visit(large_set.remove_at(position).key());
            }
        }
    }

    #[inline]
    fn as_large_mut(&mut self) -> &mut LargeSet {
        self.entry.as_object_mut().expect("the set must have the large encoding")
    }

    /// The set must not be volatile.
    #[cold]
    fn convert_to_large(&mut self) -> &mut LargeSet {
        let mut large_set = LargeSet::default();
        self.as_view().iter().for_each(|member| large_set.insert(Key::new(&member), b"", None));
        self.entry.set_object(Box::new(large_set));
        self.as_large_mut()
    }
}

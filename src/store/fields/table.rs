//! The large encoding of hashes and sets: a table with one record per field. The table indexes the records' expiry
//! times.

use std::marker::PhantomData;

use super::{Field, FieldType};
use crate::store::set::MemberTable;
use crate::store::table::{EntryPosition, ExpiryScanStep, MemberRecord, TableStats};
use crate::store::{ExpiryUpdate, Key, Millis, NEVER, Object, PrefetchStage, ValueType, defrag};

#[derive(Clone, Default)]
pub struct FieldTable<T> {
    table: MemberTable,
    /// The number of fields with a TTL.
    volatile_field_count: usize,
    field_type: PhantomData<T>,
}

#[inline]
pub fn record_to_field(record: &MemberRecord) -> Field<'_> {
    Field { name: record.key(), value: record.payload(), expires_at: record.expires_at() }
}

impl<T: FieldType> FieldTable<T> {
    #[cold]
    pub fn from_fields<'a>(fields: impl Iterator<Item = Field<'a>>) -> Box<Self> {
        let mut field_table = Box::<Self>::default();
        fields.for_each(|field| field_table.insert(Key::new(field.name), field.value, field.expires_at));
        field_table
    }

    /// Returns `None` if two of `records` have the same field name.
    pub fn from_records(records: Vec<MemberRecord>) -> Option<Self> {
        let volatile_field_count = records.iter().filter(|record| record.expires_at().is_some()).count();
        Some(Self { table: MemberTable::from_records(records)?, volatile_field_count, field_type: PhantomData })
    }

    #[inline]
    pub fn table(&self) -> &MemberTable {
        &self.table
    }

    #[inline]
    pub fn min_expires_at(&self) -> Millis {
        if self.volatile_field_count == 0 { NEVER } else { self.table.min_expires_at() }
    }

    /// Sets the field `name`, and returns true if it is new.
    #[inline]
    pub fn set(&mut self, name: Key, value: &[u8], expiry: ExpiryUpdate) -> bool {
        let Some((position, record)) = self.table.find(name) else {
            self.insert(name, value, expiry.apply_to(None));
            return true;
        };
        let old_expires_at = record.expires_at();
        self.table.modify_record(position, |record| record.overwrite(value, expiry.apply_to(old_expires_at)));
        self.record_expiry_change(position, old_expires_at, expiry.apply_to(old_expires_at));
        false
    }

    /// Inserts the field `name`, which must not exist.
    #[inline]
    pub fn insert(&mut self, name: Key, value: &[u8], expires_at: Option<Millis>) {
        self.volatile_field_count += usize::from(expires_at.is_some());
        self.table.insert(name.hash, MemberRecord::new(name.bytes, value, expires_at));
    }

    pub fn set_expires_at(&mut self, name: Key, expires_at: Option<Millis>) {
        if let Some((position, record)) = self.table.find(name) {
            let old_expires_at = record.expires_at();
            self.table.modify_record(position, |record| record.make_mut().set_expires_at(expires_at));
            self.record_expiry_change(position, old_expires_at, expires_at);
        }
    }

    #[inline]
    fn record_expiry_change(
        &mut self,
        position: EntryPosition,
        old_expires_at: Option<Millis>,
        new_expires_at: Option<Millis>,
    ) {
        if old_expires_at != new_expires_at {
            self.volatile_field_count = self.volatile_field_count + usize::from(new_expires_at.is_some())
                - usize::from(old_expires_at.is_some());
            self.table.update_expiry_index(position);
        }
    }

    #[inline]
    pub fn remove(&mut self, name: Key) -> bool {
        self.table.find(name).map(|(position, _)| position).map(|position| self.remove_at(position)).is_some()
    }

    #[inline]
    pub fn remove_at(&mut self, position: EntryPosition) -> MemberRecord {
        let record = self.table.remove(position);
        self.volatile_field_count -= usize::from(record.expires_at().is_some());
        record
    }

    /// Runs one step of the search for fields that expired before `now`. Removes and returns the field that it finds,
    /// if any.
    pub fn remove_next_expired(&mut self, now: Millis) -> Option<MemberRecord> {
        let ExpiryScanStep::Expired(position) = self.table.find_next_expired(now) else { return None };
        Some(self.remove_at(position))
    }
}

impl<T: FieldType> Object for FieldTable<T> {
    fn value_type(&self) -> ValueType {
        T::VALUE_TYPE
    }

    fn encoding(&self) -> &'static str {
        "hashtable"
    }

    fn is_empty_collection(&self) -> bool {
        self.table.is_empty()
    }

    fn estimate_free_effort(&self) -> usize {
        self.table.len()
    }

    fn estimate_memory_usage(&self, sample_count: usize) -> usize {
        size_of::<Self>() + self.table.estimate_memory_usage(sample_count)
    }

    fn estimate_element_bytes(&self) -> usize {
        self.table.get_average_record_bytes()
    }

    fn get_table_stats(&self) -> Option<TableStats> {
        Some(self.table.get_stats())
    }

    fn clone_boxed(&self) -> Box<dyn Object> {
        Box::new(self.clone())
    }

    fn defragment_allocations(&mut self, cursor: u64) -> u64 {
        self.table.run_defrag_step(cursor, MemberRecord::relocate)
    }

    fn move_to_new_box(&mut self) -> Option<Box<dyn Object>> {
        defrag::move_into_box(self)
    }

    #[inline]
    fn prefetch(&self, member_hash: u64, stage: PrefetchStage) {
        self.table.prefetch(member_hash, stage);
    }
}

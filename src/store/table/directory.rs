//! The directory of the extendible hash table: maps each table hash to a segment.
//!
//! Most tables have one [`Subdirectory`], indexed by the leading bits. In cluster mode the table hash starts with the
//! key's hash slot, and each hash slot has its own subdirectory for the remaining bits. A slot's keys are therefore
//! contiguous, and a slot with millions of keys increases only its own depth. A slot without keys has no segment, and
//! maps to [`EMPTY_SEGMENT_INDEX`].

use super::table_hash_to_slot;
use crate::store::{SLOT_BITS, SLOT_COUNT, SlotSet, defrag};

/// In a slot-partitioned table, the index of a segment that is always empty.
pub const EMPTY_SEGMENT_INDEX: usize = 0;

/// The directory of a whole table, or of one hash slot.
#[derive(Clone, Default)]
pub struct Subdirectory {
    /// The segment index for each value of the leading `depth` bits.
    entries: Vec<u32>,
    depth: u32,
    /// The number of segments that use all `depth` bits. When it reaches zero, the subdirectory is halved.
    full_depth_segment_count: u32,
}

impl Subdirectory {
    /// Creates a subdirectory that maps every hash to `segment`.
    pub fn from_segment(segment: usize) -> Self {
        Self { entries: vec![segment as u32], depth: 0, full_depth_segment_count: 1 }
    }

    #[inline]
    fn get_entry_index(&self, bits: u64) -> usize {
        (bits >> 1 >> (63 - self.depth)) as usize
    }

    #[inline]
    fn get_segment_index(&self, bits: u64) -> usize {
        self.entries.get(self.get_entry_index(bits)).map_or(EMPTY_SEGMENT_INDEX, |&segment| segment as usize)
    }
}

pub enum Directory {
    Single(Subdirectory),
    /// Also holds the set of the slots that have a segment.
    PerSlot(Box<[Subdirectory; SLOT_COUNT]>, SlotSet),
}

/// A derived implementation would copy the array on the stack, and every function into which it is inlined would then
/// probe 512 KB of stack.
impl Clone for Directory {
    fn clone(&self) -> Self {
        match self {
            Self::Single(subdirectory) => Self::Single(subdirectory.clone()),
            Self::PerSlot(subdirectories, slots) => {
                Self::from_slot_subdirectories(subdirectories.to_vec(), slots.clone())
            }
        }
    }
}

impl Directory {
    pub fn new_per_slot() -> Self {
        Self::from_slot_subdirectories(vec![Subdirectory::default(); SLOT_COUNT], SlotSet::default())
    }

    fn from_slot_subdirectories(subdirectories: Vec<Subdirectory>, mapped_slots: SlotSet) -> Self {
        let subdirectories = subdirectories.try_into();
        Self::PerSlot(
            subdirectories.unwrap_or_else(|_| unreachable!("there is one element per hash slot")),
            mapped_slots,
        )
    }

    /// Returns the hash slots that have a segment, if the table is slot-partitioned.
    pub fn get_mapped_slots(&self) -> Option<&SlotSet> {
        if let Self::PerSlot(_, mapped_slots) = self { Some(mapped_slots) } else { None }
    }

    /// Makes `segment` the only segment of the hash slot of `table_hash`, or leaves that slot without a segment.
    pub fn set_slot_segment(&mut self, table_hash: u64, segment: Option<usize>) {
        *self.get_subdirectory_mut(table_hash) = segment.map(Subdirectory::from_segment).unwrap_or_default();
        match (self, segment) {
            (Self::PerSlot(_, mapped_slots), Some(_)) => _ = mapped_slots.insert(table_hash_to_slot(table_hash)),
            (Self::PerSlot(_, mapped_slots), None) => mapped_slots.remove(table_hash_to_slot(table_hash)),
            (Self::Single(_), _) => unreachable!("the table is slot-partitioned"),
        }
    }

    /// Returns the number of leading hash bits that select the subdirectory. This is the minimum segment depth.
    #[inline]
    pub fn base_depth(&self) -> u32 {
        if matches!(self, Self::Single(_)) { 0 } else { SLOT_BITS }
    }

    pub fn allocated_bytes(&self) -> usize {
        match self {
            Self::Single(subdirectory) => size_of_val(&*subdirectory.entries),
            Self::PerSlot(subdirectories, _) => subdirectories
                .iter()
                .map(|subdirectory| size_of::<Subdirectory>() + size_of_val(&*subdirectory.entries))
                .sum(),
        }
    }

    #[inline]
    pub fn get_segment_index(&self, table_hash: u64) -> usize {
        match self {
            Self::Single(subdirectory) => subdirectory.get_segment_index(table_hash),
            Self::PerSlot(subdirectories, _) => {
                subdirectories[(table_hash >> (64 - SLOT_BITS)) as usize].get_segment_index(table_hash << SLOT_BITS)
            }
        }
    }

    fn get_subdirectory_mut(&mut self, table_hash: u64) -> &mut Subdirectory {
        match self {
            Self::Single(subdirectory) => subdirectory,
            Self::PerSlot(subdirectories, _) => &mut subdirectories[(table_hash >> (64 - SLOT_BITS)) as usize],
        }
    }

    /// Relocates the subdirectory that contains `table_hash`.
    pub fn relocate(&mut self, table_hash: u64) {
        defrag::relocate_vec(&mut self.get_subdirectory_mut(table_hash).entries);
    }

    /// Maps every table hash that starts with the first `depth` bits of `prefix` to `segment`.
    pub fn set_segment_index(&mut self, prefix: u64, depth: u32, segment: usize) {
        let (base_depth, subdirectory) = (self.base_depth(), self.get_subdirectory_mut(prefix));
        let first_index = subdirectory.get_entry_index(prefix << base_depth);
        subdirectory.entries[first_index..][..1 << (base_depth + subdirectory.depth - depth)].fill(segment as u32);
    }

    /// Prepares for the split of a segment with `prefix` and `depth`, doubling the subdirectory if required.
    pub fn prepare_split(&mut self, prefix: u64, depth: u32) {
        let (base_depth, subdirectory) = (self.base_depth(), self.get_subdirectory_mut(prefix));
        if depth == base_depth + subdirectory.depth {
            subdirectory.entries = subdirectory.entries.iter().flat_map(|&segment| [segment; 2]).collect();
            (subdirectory.depth, subdirectory.full_depth_segment_count) = (subdirectory.depth + 1, 0);
        }
        subdirectory.full_depth_segment_count += 2 * u32::from(depth + 1 == base_depth + subdirectory.depth);
    }

    /// Records that two segments were merged into one of `depth`. Returns true if the subdirectory was halved.
    pub fn record_merge(&mut self, prefix: u64, depth: u32) -> bool {
        let (base_depth, subdirectory) = (self.base_depth(), self.get_subdirectory_mut(prefix));
        subdirectory.full_depth_segment_count -= 2 * u32::from(depth + 1 == base_depth + subdirectory.depth);
        if subdirectory.full_depth_segment_count > 0 {
            return false;
        }
        subdirectory.entries = subdirectory.entries.iter().copied().step_by(2).collect();
        subdirectory.depth -= 1;
        subdirectory.full_depth_segment_count =
            subdirectory.entries.chunk_by(|a, b| a == b).filter(|run| run.len() == 1).count() as u32;
        true
    }
}

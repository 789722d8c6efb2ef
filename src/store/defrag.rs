//! Active defragmentation: compacts allocations so that sparsely used pages can be returned to the operating system.
//!
//! jemalloc serves each size class from its oldest page with a free slot. *Relocating* an allocation, which means
//! copying it to a new one, therefore fills a free slot in an old page. After one full pass the newer pages are empty
//! and contiguous. This holds only inside
//! [`allocator::run_without_thread_cache`](super::allocator::run_without_thread_cache): the thread cache would return
//! the most recently freed address.

use std::mem;

use super::{Key, Keyspace, Object};

/// Larger allocations have dedicated pages and are not relocated.
pub const MAX_RELOCATED_BYTES: usize = 14 * 1024;

/// Relocates a vector's buffer.
pub(super) fn relocate_vec<T>(vec: &mut Vec<T>) {
    if vec.capacity() * size_of::<T>() <= MAX_RELOCATED_BYTES {
        let mut new_vec = Vec::with_capacity(vec.capacity());
        new_vec.append(vec);
        *vec = new_vec;
    }
}

/// Relocates a boxed slice.
pub(super) fn relocate_slice<T>(slice: &mut Box<[T]>) {
    let mut vec = mem::take(slice).into_vec();
    relocate_vec(&mut vec);
    *slice = vec.into();
}

/// Implements [`Object::move_to_new_box`] for any type with a default.
pub(super) fn move_into_box<T: Object + Default>(object: &mut T) -> Option<Box<dyn Object>> {
    Some(Box::new(mem::take(object)))
}

/// Progress of one defragmentation pass over the keyspace. The data may be modified arbitrarily between steps.
#[derive(Default)]
pub struct DefragState {
    db: usize,
    /// `None` once all keys of the database have been visited.
    cursor: Option<u64>,
    /// Like `cursor`, for the index of blessed keys.
    blessed_keys_cursor: Option<u64>,
    started_db_count: usize,
    /// Visited keys whose values still have parts to relocate, each with its cursor.
    pending_values: Vec<(Box<[u8]>, u64)>,
}

impl Keyspace {
    /// Runs one step of a few microseconds, with no effect visible to commands. Returns false if the pass that `state`
    /// tracks is complete.
    pub fn run_defrag_step(&mut self, state: &mut DefragState) -> bool {
        if let Some((key, cursor)) = state.pending_values.last_mut() {
            let table = &mut self.databases[state.db].table;
            let position = table.find(Key::new(key)).map(|(position, _)| position);
            *cursor = position.map_or(0, |position| table[position].relocate_object(*cursor));
            state.pending_values.pop_if(|(_, cursor)| *cursor == 0);
        } else if let Some(cursor) = state.cursor {
            let next_cursor = self.databases[state.db].table.run_defrag_step(cursor, |entry| {
                entry.relocate();
                self.stats.relocated_keys += 1;
                if entry.as_dyn_object().is_some() && entry.key().len() <= MAX_RELOCATED_BYTES {
                    state.pending_values.push((entry.key().into(), 0));
                }
            });
            state.cursor = Some(next_cursor).filter(|&next_cursor| next_cursor != 0);
        } else if let Some(cursor) = state.blessed_keys_cursor {
            let next_cursor = self.databases[state.db].blessed_keys.run_defrag_step(cursor);
            state.blessed_keys_cursor = Some(next_cursor).filter(|&next_cursor| next_cursor != 0);
        } else if state.started_db_count < self.databases.len() {
            (state.db, state.cursor, state.blessed_keys_cursor) = (state.started_db_count, Some(0), Some(0));
            state.started_db_count += 1;
        } else {
            return false;
        }
        true
    }
}

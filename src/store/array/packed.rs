//! An array of one block that is stored in its entry: `| next insert index | block header | block |`.
//!
//! An empty array has no bytes.

use super::block::{BlockHeader, BlockRef, Item, Patch};
use crate::protocol::MIN_SHARED_BYTES;
use crate::store::Entry;

const INSERT_INDEX_BYTES: usize = size_of::<u64>();
const BLOCK_OFFSET: usize = INSERT_INDEX_BYTES + BlockHeader::ENCODED_BYTES;

/// Returns the block in `entry`, which is empty if the array is large.
#[inline]
pub fn get_block(entry: &Entry) -> BlockRef<'_> {
    match entry.packed().split_first_chunk::<BLOCK_OFFSET>() {
        Some(([_, _, _, _, _, _, _, _, header @ ..], bytes)) => {
            BlockRef { header: BlockHeader::from_bytes(*header), bytes: bytes.into() }
        }
        None => BlockRef::default(),
    }
}

#[inline]
pub fn get_next_insert_index(entry: &Entry) -> u64 {
    entry.packed().first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes))
}

/// Has no effect on an empty array.
#[inline]
pub fn set_next_insert_index(entry: &mut Entry, index: u64) {
    if let Some(bytes) = entry.packed_mut().first_chunk_mut() {
        *bytes = index.to_le_bytes();
    }
}

/// Returns the packed form of `items`, or `None` if they must be a large array.
pub fn encode_items(items: &[Item], next_insert_index: u64, max_block_bytes: usize) -> Option<Vec<u8>> {
    if items.is_empty() {
        return Some(Vec::new());
    }
    let header =
        BlockHeader::select_layout(items, max_block_bytes).filter(|header| header.size() < MIN_SHARED_BYTES)?;
    let mut bytes = vec![0; BLOCK_OFFSET + header.size()];
    bytes[..INSERT_INDEX_BYTES].copy_from_slice(&next_insert_index.to_le_bytes());
    bytes[INSERT_INDEX_BYTES..BLOCK_OFFSET].copy_from_slice(&header.to_bytes());
    header.write_items(items, &mut bytes[BLOCK_OFFSET..]);
    Some(bytes)
}

/// Applies `patch`, which was planned for the block in `entry`.
#[inline]
pub fn apply_patch(entry: &mut Entry, patch: &Patch) {
    static PADDING: [u8; MIN_SHARED_BYTES] = [0; _];
    let [old_end, new_end] = [patch.old_header, patch.new_header].map(|header| BLOCK_OFFSET + header.size());
    if new_end > old_end {
        entry.splice(old_end..old_end, &[&PADDING[..new_end - old_end]]);
    }
    let bytes = entry.packed_mut();
    bytes[INSERT_INDEX_BYTES..BLOCK_OFFSET].copy_from_slice(&patch.new_header.to_bytes());
    patch.apply(&mut bytes[BLOCK_OFFSET..]);
    if new_end < old_end {
        entry.splice(new_end..old_end, &[]);
    }
}

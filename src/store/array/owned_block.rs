//! A block of a large array, with its own buffer.

use std::mem;

use bytes::Bytes;

use super::block::{BlockHeader, BlockRef, Item, MAX_BLOCK_LEN, Patch};
use super::{ArrayLimits, Element};
use crate::protocol::MIN_SHARED_BYTES;
use crate::store::allocator::round_to_size_class;
use crate::store::copy_on_write::{CopyOnWrite, Piece};
use crate::store::defrag;

/// A smaller block is not sealed because of its size class: its directory entry would be too large a share of it.
const MIN_SEALED_BYTES: usize = 1000;
const MIN_SEALED_LEN: usize = 4;
/// A block is sealed early if less than this fraction of its size class is unused.
const SEALED_WASTE_DIVISOR: usize = 28;
/// A buffer keeps this fraction of spare capacity when its block shrinks, so that it is not reallocated repeatedly.
const SPARE_CAPACITY_DIVISOR: usize = 16;

#[derive(Clone)]
enum Buffer {
    /// The block's bytes, followed by the rest of their size class.
    Editable(Box<[u8]>),
    /// A single large element, which is shared with its request and with replies.
    Shared(Box<Bytes>),
}

// SAFETY: the buffer's own bytes are a pointer and a length.
unsafe impl Piece for Buffer {
    #[inline]
    fn allocated_bytes(&self) -> usize {
        match self {
            Self::Editable(bytes) => bytes.len(),
            Self::Shared(bytes) => size_of::<Bytes>() + bytes.len(),
        }
    }
}

/// A non-empty block. Clones share the buffer until one of them is modified.
#[derive(Clone)]
pub struct OwnedBlock {
    pub header: BlockHeader,
    buffer: CopyOnWrite<Buffer>,
}

impl OwnedBlock {
    /// Appends the blocks that hold `items` to `blocks`.
    pub fn build_blocks(items: &[Item], max_bytes: usize, blocks: &mut Vec<Self>) {
        if items.is_empty() {
            return;
        }
        if let Some(header) = BlockHeader::select_layout(items, max_bytes) {
            return blocks.push(Self::new(header, items, 0));
        }
        // A large element is isolated, so that the small ones on each side of it stay together.
        let oversized_position = items.iter().position(|(_, element)| element.min_bytes() > max_bytes);
        let (front, back) = items.split_at(oversized_position.map_or(items.len() / 2, |position| position.max(1)));
        Self::build_blocks(front, max_bytes, blocks);
        Self::build_blocks(back, max_bytes, blocks);
    }

    /// Creates a block of `items`, for which `header` was selected, with a capacity of at least `min_capacity` bytes.
    pub fn new(header: BlockHeader, items: &[Item], min_capacity: usize) -> Self {
        let buffer = match items {
            [(_, Element::Text(text))] if text.len() >= MIN_SHARED_BYTES => Buffer::Shared(Box::new(text.to_bytes())),
            _ => {
                let mut bytes = vec![0; round_to_size_class(header.size().max(min_capacity))];
                header.write_items(items, &mut bytes);
                Buffer::Editable(bytes.into())
            }
        };
        Self { header, buffer: CopyOnWrite::new(buffer) }
    }

    #[inline]
    pub fn as_view(&self) -> BlockRef<'_> {
        let bytes = match &*self.buffer {
            Buffer::Editable(bytes) => (&**bytes).into(),
            Buffer::Shared(bytes) => (&**bytes).into(),
        };
        BlockRef { header: self.header, bytes }
    }

    #[inline]
    pub fn allocated_bytes(&self) -> usize {
        self.buffer.allocated_bytes()
    }

    /// Returns true if `element` should start a new block instead of being appended to this one. A block is *sealed*
    /// below the limits if it nearly fills its size class, which minimizes unused memory.
    #[inline]
    pub fn should_seal(&self, element: Element, limits: ArrayLimits) -> bool {
        let (len, size) = (self.header.len(), self.header.size());
        if len == MAX_BLOCK_LEN || size + element.min_bytes() > limits.max_block_bytes {
            return true;
        }
        size >= MIN_SEALED_BYTES
            && (len >= MIN_SEALED_LEN || size > limits.max_block_bytes / 2)
            && round_to_size_class(size) - size < (size / SEALED_WASTE_DIVISOR).min(size / len)
    }

    /// Applies `patch`, which was planned for this block.
    #[inline]
    pub fn apply_patch(&mut self, patch: &Patch) {
        let Buffer::Editable(bytes) = self.buffer.make_mut() else { unreachable!("a large element is never patched") };
        let size = patch.new_header.size();
        if size > bytes.len() {
            resize_buffer(bytes, size);
        }
        patch.apply(bytes);
        self.header = patch.new_header;
        if size < patch.old_header.size() {
            self.shrink_buffer(size + size / SPARE_CAPACITY_DIVISOR);
        }
    }

    /// Frees the capacity that the size class of `min_capacity`, which must hold the block, does not include.
    #[inline]
    pub fn shrink_buffer(&mut self, min_capacity: usize) {
        if matches!(&*self.buffer, Buffer::Editable(bytes) if bytes.len() > round_to_size_class(min_capacity))
            && let Buffer::Editable(bytes) = self.buffer.make_mut()
        {
            resize_buffer(bytes, min_capacity);
        }
    }

    pub fn relocate(&mut self) {
        if !self.buffer.is_shared()
            && let Buffer::Editable(bytes) = self.buffer.make_mut()
        {
            defrag::relocate_slice(bytes);
        }
    }
}

/// Reallocates `bytes` to the size class of `min_capacity`.
fn resize_buffer(bytes: &mut Box<[u8]>, min_capacity: usize) {
    let (capacity, old_bytes) = (round_to_size_class(min_capacity), mem::take(bytes));
    let mut new_bytes = Vec::with_capacity(capacity);
    new_bytes.extend_from_slice(&old_bytes[..old_bytes.len().min(capacity)]);
    new_bytes.resize(capacity, 0);
    *bytes = new_bytes.into();
}

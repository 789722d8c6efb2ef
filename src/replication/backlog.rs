//! The replication backlog: the latest bytes of the stream, for partial resyncs. Large chunks are shared with the AOF
//! and with connections.

use std::collections::VecDeque;
use std::mem;

use bytes::Bytes;

use crate::protocol::MIN_SHARED_BYTES;
use crate::store::allocator::MaxmemoryExemption;

#[derive(Default)]
pub struct Backlog {
    blocks: VecDeque<Bytes>,
    /// The bytes after `blocks`. Chunks shorter than `MIN_SHARED_BYTES` are coalesced here.
    tail: Vec<u8>,
    len: usize,
    /// Excludes the memory allocated beyond `repl-backlog-size` from `maxmemory`, so that it causes no evictions.
    maxmemory_exemption: MaxmemoryExemption,
}

impl Backlog {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Appends `bytes`, and drops the oldest blocks that are not needed to retain `backlog_size` bytes.
    pub fn push(&mut self, bytes: &Bytes, backlog_size: usize) {
        self.len += bytes.len();
        if bytes.len() < MIN_SHARED_BYTES {
            self.tail.extend_from_slice(bytes);
        }
        if bytes.len().max(self.tail.len()) >= MIN_SHARED_BYTES && !self.tail.is_empty() {
            self.blocks.push_back(mem::take(&mut self.tail).into_boxed_slice().into());
        }
        if bytes.len() >= MIN_SHARED_BYTES {
            self.blocks.push_back(bytes.clone());
        }
        while let Some(first_block) =
            self.blocks.pop_front_if(|first_block| self.len - first_block.len() >= backlog_size)
        {
            self.len -= first_block.len();
        }
        // Counts the capacity of `tail`, so that most small writes do not update the shared counter.
        self.maxmemory_exemption
            .set_bytes((self.len - self.tail.len() + self.tail.capacity()).saturating_sub(backlog_size));
    }

    /// Returns the last `byte_count` bytes, or `None` if the backlog is shorter.
    pub fn get_last_bytes(&self, byte_count: usize) -> Option<Vec<Bytes>> {
        let mut bytes_to_skip = self.len.checked_sub(byte_count)?;
        let chunks = self.blocks.iter().cloned().chain([Bytes::copy_from_slice(&self.tail)]);
        let trim_chunk = |chunk: Bytes| {
            let start = bytes_to_skip.min(chunk.len());
            bytes_to_skip -= start;
            (start < chunk.len()).then(|| chunk.slice(start..))
        };
        Some(chunks.filter_map(trim_chunk).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retains_stream_suffix_with_bounded_excess() {
        let (mut rng, mut backlog, mut stream) = (fastrand::Rng::with_seed(1), Backlog::default(), Vec::new());
        for _ in 0..300 {
            let mut chunk = vec![0; rng.usize(..2 * MIN_SHARED_BYTES) >> rng.u8(..4)];
            rng.fill(&mut chunk);
            stream.extend_from_slice(&chunk);
            backlog.push(&chunk.into(), 100_000);
            assert!((stream.len().min(100_000)..100_000 + 2 * MIN_SHARED_BYTES).contains(&backlog.len()));
            let byte_count = rng.usize(..=backlog.len());
            assert_eq!(backlog.get_last_bytes(byte_count).unwrap().concat(), stream[stream.len() - byte_count..]);
            assert_eq!(backlog.get_last_bytes(backlog.len() + 1), None);
        }
    }
}

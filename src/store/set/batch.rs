//! Processes members in batches, so that each is hashed once for all sets and the cache misses of its lookups overlap.

use super::Member;
use crate::store::{Key, hash_bytes};

/// The number of members whose lookups are prefetched together.
pub const MAX_BATCH_LEN: usize = 128;

/// A member with its hash and an associated value.
pub struct HashedMember<'a, T> {
    pub member: Member<'a>,
    pub hash: u64,
    pub value: T,
}

impl<T> HashedMember<'_, T> {
    #[inline]
    pub fn as_key(&self) -> Key<'_> {
        Key { bytes: &self.member, hash: self.hash }
    }
}

/// Calls `process_batch` on batches of `members` until it returns false. The first batch has `expected_count` members,
/// which is the number that the caller expects to process, and the length then doubles up to [`MAX_BATCH_LEN`].
#[inline]
pub fn for_each_batch<'a, T>(
    members: impl Iterator<Item = (Member<'a>, T)>,
    expected_count: usize,
    mut process_batch: impl FnMut(&mut Vec<HashedMember<'a, T>>) -> bool,
) {
    let mut batch_len = expected_count.clamp(1, MAX_BATCH_LEN);
    let mut batch = Vec::with_capacity(batch_len);
    let mut hashed_members = members.map(|(member, value)| HashedMember { hash: hash_bytes(&member), member, value });
    let should_continue = hashed_members.all(|hashed_member| {
        batch.push(hashed_member);
        batch.len() < batch_len || {
            let should_continue = process_batch(&mut batch);
            batch.clear();
            batch_len = MAX_BATCH_LEN.min(2 * batch_len);
            should_continue
        }
    });
    if should_continue && !batch.is_empty() {
        process_batch(&mut batch);
    }
}

/// Counts up to `max_count` members of a result that has `candidate_count` candidates, at `candidate_work` each.
///
/// `count_members` does so, and calls its argument after each batch to ask whether to stop. The count may reach
/// `max_count` at any time, so `check_work` receives the minimum work first, and then the work so far after each batch.
/// Its error ends the count.
#[inline]
pub fn count_with_work_checks<E>(
    max_count: usize,
    candidate_count: usize,
    candidate_work: usize,
    check_work: impl Fn(usize) -> Result<(), E>,
    count_members: impl FnOnce(&mut dyn FnMut() -> bool) -> usize,
) -> Result<usize, E> {
    check_work(max_count.min(candidate_count) * candidate_work)?;
    let (mut visited_count, mut result) = (0, Ok(()));
    let count = count_members(&mut || {
        visited_count = candidate_count.min(visited_count + MAX_BATCH_LEN);
        result = check_work(visited_count * candidate_work);
        result.is_err()
    });
    result.map(|()| count)
}

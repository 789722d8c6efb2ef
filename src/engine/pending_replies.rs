//! Withholds replies until the changes that they depend on are committed (written, synced or replicated, as
//! configured). The unit of a commit is a *segment* of the change log: see [`CommitTracker`].
//!
//! The output of a whole client batch is withheld, so the connection sends no further batch until it is released. This
//! backpressure limits writers to the speed of the disk and bounds the uncommitted change log. A client batch that
//! depends on no uncommitted change is not delayed.

use std::collections::VecDeque;
use std::mem;

use super::{Client, ClientFlags, ClientId, Clients, ConnectionAction, Error, ReplyBatch, ReplyChunk};
use crate::protocol::Reply;
use crate::store::CommitTracker;

/// The limit on the initial capacity of a segment's reply buffer.
const MAX_PREALLOCATED_BYTES: usize = 256 * 1024;

/// The replies that wait for a change log segment to be committed.
#[derive(Default)]
pub struct PendingReplyQueue {
    /// The replies for each awaited change log segment.
    batches_by_segment: VecDeque<(u64, ReplyBatch)>,
    /// All replies that waited for this segment or an earlier one have been released.
    released_segment: u64,
    /// The recent maximum size of one segment's replies. Preallocating it avoids copies while a buffer grows.
    expected_output_bytes: usize,
    /// True if a command has depended on an uncommitted change since the push buffers were last flushed. Any push
    /// message may then depend on that change.
    pushes_depend_on_uncommitted: bool,
}

impl PendingReplyQueue {
    /// Enqueues `chunk`, whose output is at the end of `replies`, if `required_segment` is not released yet or `client`
    /// has earlier pending replies. Otherwise adds `chunk` to `replies`.
    #[inline]
    pub(super) fn send_or_enqueue(
        &mut self,
        client: &mut Client,
        required_segment: Option<u64>,
        chunk: ReplyChunk,
        replies: &mut ReplyBatch,
    ) {
        match required_segment.unwrap_or(0).max(client.pending_segment) {
            segment if segment > self.released_segment => self.enqueue_chunk(client, segment, chunk, replies),
            _ => replies.chunks.push(chunk),
        }
    }

    /// Returns the memory of the pending replies in bytes.
    pub(super) fn memory_usage(&self) -> usize {
        self.batches_by_segment.iter().map(|(_, batch)| batch.memory_usage()).sum()
    }

    fn enqueue_chunk(&mut self, client: &mut Client, segment: u64, mut chunk: ReplyChunk, replies: &mut ReplyBatch) {
        if self.batches_by_segment.back().is_none_or(|(last_segment, _)| *last_segment < segment) {
            // While commits are stalled, there can be one small segment for each client.
            let capacity = if self.batches_by_segment.len() < 2 { self.expected_output_bytes } else { 0 };
            let output = Reply::with_capacity(capacity);
            self.batches_by_segment.push_back((segment, ReplyBatch { output, chunks: Vec::new() }));
        }
        let (segment, ReplyBatch { output, chunks }) =
            self.batches_by_segment.back_mut().expect("batches_by_segment is not empty");
        client.pending_segment = *segment;
        let start = output.position();
        output.append(&replies.output, chunk.output.start);
        replies.output.truncate(chunk.output.start);
        chunk.output = start..output.position();
        chunks.push(chunk);
    }

    /// Removes and returns the oldest pending replies if their segment is committed.
    pub fn take_committed(&mut self, commit_tracker: &CommitTracker) -> Option<ReplyBatch> {
        let committed_segment = commit_tracker.committed_segment();
        let oldest_entry = self.batches_by_segment.pop_front_if(|(segment, _)| *segment <= committed_segment);
        self.released_segment = oldest_entry.as_ref().map_or(committed_segment, |(segment, _)| *segment);
        let (_, batch) = oldest_entry?;
        self.expected_output_bytes =
            batch.output.len().clamp(self.expected_output_bytes / 8 * 7, MAX_PREALLOCATED_BYTES);
        Some(batch)
    }

    /// Returns true if no reply waits for a commit.
    pub fn is_empty(&self) -> bool {
        self.batches_by_segment.is_empty()
    }

    /// Returns true if a reply to `client` waits for a commit.
    pub fn has_replies_for(&self, client: &Client) -> bool {
        client.pending_segment > self.released_segment
    }

    /// Discards all pending replies, and marks their clients as closing. Returns those clients, and adds `error` for
    /// each to the given batch.
    pub(super) fn fail_all_replies(
        &mut self,
        clients: &mut Clients,
        error: &Error,
        ReplyBatch { output, chunks }: &mut ReplyBatch,
    ) -> Vec<ClientId> {
        let mut failed_clients = Vec::new();
        let pending_chunks = mem::take(&mut self.batches_by_segment).into_iter().flat_map(|(_, batch)| batch.chunks);
        for ReplyChunk { socket_fd, client: id, .. } in pending_chunks {
            let Some(client) = clients.get_mut(id).filter(|client| client.pending_segment > 0) else { continue };
            client.pending_segment = 0;
            client.flags = (client.flags | ClientFlags::CLOSING) - ClientFlags::PENDING_PUSH - ClientFlags::POSTPONED;
            let start = output.position();
            output.write_error(error.text());
            let output = start..output.position();
            chunks.push(ReplyChunk::new(socket_fd, id, output, ConnectionAction::CloseAfterReply));
            failed_clients.push(id);
        }
        failed_clients
    }

    /// Returns the segment to commit before sending the current push output, if it may depend on an uncommitted change.
    pub(super) fn get_push_segment(&self, commit_tracker: &CommitTracker) -> Option<u64> {
        self.pushes_depend_on_uncommitted.then(|| commit_tracker.last_changed_segment())
    }

    /// Like [`PendingReplyQueue::get_push_segment`], but also clears the dependency. Call it when all push buffers are
    /// flushed.
    pub(super) fn take_push_segment(&mut self, commit_tracker: &mut CommitTracker) -> Option<u64> {
        self.take_required_segment(commit_tracker);
        mem::take(&mut self.pushes_depend_on_uncommitted).then(|| commit_tracker.last_changed_segment())
    }

    /// Records that the output of the current client batch includes push output, and so shares its dependencies.
    pub(super) fn record_push_output(&self, commit_tracker: &mut CommitTracker) {
        commit_tracker.depends_on_uncommitted |= self.pushes_depend_on_uncommitted;
    }

    /// Returns the segment to commit before replying, if a command has depended on an uncommitted change since the last
    /// call.
    #[inline]
    pub(super) fn take_required_segment(&mut self, commit_tracker: &mut CommitTracker) -> Option<u64> {
        self.pushes_depend_on_uncommitted |= commit_tracker.depends_on_uncommitted;
        mem::take(&mut commit_tracker.depends_on_uncommitted).then(|| commit_tracker.last_changed_segment())
    }
}

#[cfg(test)]
mod tests {
    use crate::commands::testing::Harness;
    use crate::engine::Error;
    use crate::store::hash_bytes;

    fn create_server_with_commit_tracking() -> Harness {
        let mut server = Harness::new();
        server.assert_replies(&[("MSET a 0 b 0", "+OK")]);
        server.engine.keyspace.commit_tracker.set_enabled(true);
        (0..3).for_each(|_| _ = server.connect_client());
        server
    }

    fn commit_segment(server: &mut Harness, segment: u64) {
        server.engine.keyspace.commit_tracker.mark_committed(segment);
        server.advance_clock(0);
    }

    #[test]
    fn write_and_dependent_reads_wait_for_commit_but_other_reads_do_not() {
        let mut server = create_server_with_commit_tracking();
        assert_eq!(
            [server.run_command("SET a 1"), server.run_command_as(1, "GET a"), server.run_command_as(2, "DBSIZE")],
            ["", "", ""]
        );
        // The commit tracker indexes keys by the low bits of their hashes, so choose a key that does not collide with
        // "a".
        let unrelated_key = (0..)
            .map(|number| format!("k{number}"))
            .find(|key| hash_bytes(key.as_bytes()) as u8 != hash_bytes(b"a") as u8);
        assert_eq!(server.run_command_as(3, &format!("GET {}", unrelated_key.unwrap())), "nil");
        let (segment, _) = server.engine.keyspace.seal_log_segment().unwrap();
        commit_segment(&mut server, segment);
        assert_eq!([0, 1, 2].map(|client| server.take_output(client)), ["+OK", "1", ":2"]);
        server.assert_replies(&[("GET a", "1")]);
    }

    #[test]
    fn push_messages_are_sent_in_order_as_segments_commit() {
        let mut server = create_server_with_commit_tracking();
        server.run_command("CONFIG SET notify-keyspace-events K$");
        server.run_command_as(1, "SUBSCRIBE __keyspace@0__:a news");
        server.run_command("SET a 1");
        let (first_segment, _) = server.engine.keyspace.seal_log_segment().unwrap();
        assert_eq!(server.run_command_as(2, "PUBLISH news hello"), ":1");
        server.run_command_as(3, "INCR a");
        assert_eq!(server.take_output(1), "");
        commit_segment(&mut server, first_segment);
        assert_eq!(server.take_output(1), "[message, __keyspace@0__:a, set] | [message, news, hello]");
        assert_eq!(server.take_output(3), "");
    }

    #[test]
    fn write_error_rejects_writes_and_uncommitted_reads_but_not_ping() {
        let mut server = create_server_with_commit_tracking();
        server.run_command("SET a 1");
        let error = Error::new("MISCONF full");
        server.engine.admission.set_disk_error(Some(error.clone()));
        assert_eq!(server.engine.fail_pending_replies(&error).output.to_vec(), b"-MISCONF full\r\n");
        assert_eq!(
            ["SET b 1", "GET a", "PING"].map(|line| server.run_command_as(1, line)),
            ["-MISCONF full", "-MISCONF full", "+PONG"]
        );
    }
}

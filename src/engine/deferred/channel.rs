//! The messages between a job's compute thread and the main thread, and the flow control of its reply.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bytes::Bytes;
use crossbeam::channel::{self, Receiver, Sender};

use super::ScanScope;
use super::key_locks::KeyPattern;
use crate::engine::{DbKey, Error, OwnedArgs, Result};
use crate::notifier::Notifier;
use crate::protocol::{Reply, ReplyStream};
use crate::store::allocator::{MaxmemoryExemption, ThreadExemption};
use crate::store::{Entry, KeyspaceChanges, Millis};

/// The number of reply chunks that a job may have produced but its connection has not written.
const MAX_UNWRITTEN_CHUNKS: usize = 8;
/// The number of key batches by which the main thread may lead the job.
const MAX_QUEUED_BATCHES: usize = 8;

/// A message from the compute thread.
pub(super) enum JobEvent {
    /// The next part of the reply, and the memory that the job has allocated for the rest.
    Output {
        parts: Vec<Bytes>,
        job_bytes: usize,
    },
    LockPattern(KeyPattern),
    /// Requests one [`KeyBatch`] with copies of the keys that exist.
    FetchKeys(Vec<DbKey>),
    /// Requests key batches until one has [`KeyBatch::scan_end`].
    ScanKeys(ScanScope),
    Finished(Box<JobOutcome>),
}

/// The result of a job's handler.
pub(super) struct JobOutcome {
    /// `None` if the handler has blocked, which only the main thread can do.
    pub result: Option<Result>,
    /// The rest of the reply.
    pub output: Vec<Bytes>,
    pub changes: KeyspaceChanges,
    /// See [`Context::set_retry_args`](crate::engine::Context::set_retry_args).
    pub retry_args: Option<OwnedArgs>,
    /// The job's results count towards `maxmemory` only once they are applied.
    pub exemption: MaxmemoryExemption,
}

/// Copies of entries for the compute thread.
#[derive(Default)]
pub(super) struct KeyBatch {
    /// Each entry with its database index.
    pub entries: Vec<(usize, Entry)>,
    /// For fetched keys, the time at which they were copied.
    pub now: Millis,
    /// The current state of the keys that have changed during a scan.
    pub changed_keys: Vec<(DbKey, Option<Entry>)>,
    /// In the last batch of a scan, the final cursor and the time before which keys have expired.
    pub scan_end: Option<(u64, Millis)>,
    /// Dropping it on the compute thread transfers the copies to that thread's exemption.
    pub exemption: MaxmemoryExemption,
}

/// The main thread's end of the channel.
pub(super) struct JobChannel {
    pub events: Receiver<JobEvent>,
    /// Dropping it ends the compute thread's wait for a batch.
    pub key_batches: Option<Sender<KeyBatch>>,
    /// Holds one element for each unwritten reply chunk.
    unwritten_chunks: Receiver<()>,
    pub is_cancelled: Arc<AtomicBool>,
}

/// The compute thread's end of the channel.
#[derive(Clone)]
pub(in crate::engine) struct TaskChannel {
    events: Sender<JobEvent>,
    key_batches: Receiver<KeyBatch>,
    unwritten_chunks: (Sender<()>, Receiver<()>),
    is_cancelled: Arc<AtomicBool>,
    main_notifier: Arc<Notifier>,
}

/// Lets the job produce another reply chunk when it is dropped, which happens once the chunk is written.
struct ChunkPermit(Receiver<()>);

impl Drop for ChunkPermit {
    fn drop(&mut self) {
        _ = self.0.try_recv();
    }
}

pub(super) fn create_channel(main_notifier: Arc<Notifier>) -> (JobChannel, TaskChannel) {
    let (event_sender, events) = channel::unbounded();
    let (batch_sender, key_batches) = channel::bounded(MAX_QUEUED_BATCHES);
    let (unwritten_chunks, is_cancelled) = (channel::bounded(MAX_UNWRITTEN_CHUNKS), Arc::<AtomicBool>::default());
    let job_channel = JobChannel {
        events,
        key_batches: Some(batch_sender),
        unwritten_chunks: unwritten_chunks.1.clone(),
        is_cancelled: Arc::clone(&is_cancelled),
    };
    (job_channel, TaskChannel { events: event_sender, key_batches, unwritten_chunks, is_cancelled, main_notifier })
}

impl JobChannel {
    /// Returns true if the job cannot send more output until its client reads.
    pub fn is_output_full(&self) -> bool {
        self.unwritten_chunks.is_full()
    }

    /// Returns true if a key batch can be sent without blocking.
    pub fn accepts_key_batch(&self) -> bool {
        self.key_batches.as_ref().is_some_and(|sender| !sender.is_full())
    }

    pub fn send_key_batch(&self, mut batch: KeyBatch) {
        let changed_entries = batch.changed_keys.iter().filter_map(|(_, entry)| entry.as_ref());
        let entries = batch.entries.iter().map(|(_, entry)| entry).chain(changed_entries);
        batch.exemption.set_bytes(entries.map(Entry::allocated_bytes).sum::<usize>() + size_of_val(&*batch.entries));
        self.key_batches.as_ref().inspect(|sender| _ = sender.send(batch));
    }
}

impl TaskChannel {
    pub(super) fn send_event(&self, event: JobEvent) {
        // The main thread drops its end only at exit.
        _ = self.events.send(event);
        self.main_notifier.notify();
    }

    /// Waits for the next batch. Returns an error if the job is cancelled.
    pub(super) fn receive_key_batch(&self) -> Result<KeyBatch> {
        let batch = self.key_batches.recv().or(Err(Error::CANCELLED));
        self.main_notifier.notify();
        batch
    }

    /// Returns a stream that sends reply chunks to the main thread. With `has_flow_control`, it blocks while
    /// `MAX_UNWRITTEN_CHUNKS` are unwritten.
    pub(super) fn create_reply_stream(&self, has_flow_control: bool) -> ReplyStream {
        let channel = self.clone();
        ReplyStream::new(Arc::clone(&self.is_cancelled), move |chunk| {
            let (sender, receiver) = &channel.unwritten_chunks;
            let permit = (has_flow_control && sender.send(()).is_ok()).then(|| ChunkPermit(receiver.clone()));
            channel.send_event(JobEvent::Output {
                parts: to_output(chunk, permit),
                job_bytes: ThreadExemption::get_current_bytes(),
            });
        })
    }
}

/// Converts `reply` to buffers that do not count towards `maxmemory`. `guard` is dropped with the last of them.
pub(super) fn to_output(reply: Reply, guard: impl Send + 'static) -> Vec<Bytes> {
    let exemption = MaxmemoryExemption::new(reply.memory_usage());
    reply.into_shared_parts((guard, exemption))
}

//! One background thread and its queue. The thread blocks while the queue is empty.

use std::io;
use std::os::unix::thread::{JoinHandleExt, RawPthread};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, JoinHandle, Thread};

use crossbeam::channel;

use super::{Priority, WorkerPolicy};
use crate::notifier;

type Job<C> = Box<dyn FnOnce() -> Option<C> + Send>;

enum WorkerMessage<C> {
    Run(Job<C>),
    /// The worker drops the sender, which signals to the receiver that all earlier jobs have finished.
    Barrier(channel::Sender<()>),
    Exit,
}

pub(super) struct Worker<C> {
    queue: channel::Sender<WorkerMessage<C>>,
    /// Parked while the queue is empty.
    thread: Thread,
    pending_job_count: Arc<AtomicUsize>,
    /// Joined on drop. `None` if the thread is detached.
    join_handle: Option<JoinHandle<()>>,
}

impl<C: Send + 'static> Worker<C> {
    pub fn start(policy: WorkerPolicy, completions: notifier::Sender<C>) -> io::Result<Self> {
        let (queue, messages) = channel::unbounded();
        let pending_job_count = Arc::new(AtomicUsize::new(0));
        let join_handle = thread::Builder::new().name(policy.thread_name.to_owned()).spawn({
            let pending_job_count = Arc::clone(&pending_job_count);
            move || {
                if policy.priority != Priority::Normal {
                    set_batch_scheduling(policy.priority);
                }
                run_worker(policy, &messages, &pending_job_count, &completions);
            }
        })?;
        let thread = join_handle.thread().clone();
        Ok(Self { queue, thread, pending_job_count, join_handle: policy.finish_on_drop.then_some(join_handle) })
    }

    pub fn submit_job(&self, job: Job<C>) {
        self.pending_job_count.fetch_add(1, Ordering::Relaxed);
        self.send_message(WorkerMessage::Run(job));
    }

    /// The worker's policy must have `finish_on_drop`.
    pub fn get_pthread(&self) -> RawPthread {
        self.join_handle.as_ref().expect("the thread is not detached").as_pthread_t()
    }

    pub fn pending_job_count(&self) -> usize {
        self.pending_job_count.load(Ordering::Acquire)
    }

    pub fn wait_for_jobs(&self) {
        let (barrier, barrier_receiver) = channel::bounded(0);
        self.send_message(WorkerMessage::Barrier(barrier));
        let _ = barrier_receiver.recv();
    }

    fn send_message(&self, message: WorkerMessage<C>) {
        self.queue.send(message).expect("an earlier background job panicked");
        self.thread.unpark();
    }
}

impl<C> Drop for Worker<C> {
    fn drop(&mut self) {
        // Both calls fail only after a job has panicked, and that panic was already reported.
        let _ = self.queue.send(WorkerMessage::Exit);
        self.thread.unpark();
        if let Some(thread) = self.join_handle.take() {
            let _ = thread.join();
        }
    }
}

fn run_worker<C>(
    policy: WorkerPolicy,
    messages: &channel::Receiver<WorkerMessage<C>>,
    pending_job_count: &AtomicUsize,
    completions: &notifier::Sender<C>,
) {
    loop {
        // A blocking receive spins and yields first, and its sender wakes it with a lock held. Both would delay a
        // colocated main thread.
        let Ok(message) = messages.try_recv() else {
            thread::park();
            continue;
        };
        match message {
            WorkerMessage::Run(job) => {
                // Enqueue, decrement, then notify: a thread that observes the lower count finds the completion, and a
                // woken thread observes both.
                let has_completion = job().map(|completion| completions.send_without_notify(completion)).is_some();
                pending_job_count.fetch_sub(1, Ordering::Release);
                if has_completion {
                    completions.notify();
                }
                if policy.priority != Priority::Normal {
                    // Without the yield, a thread that was woken on this core would wait for milliseconds.
                    thread::yield_now();
                }
            }
            WorkerMessage::Barrier(barrier) => drop(barrier),
            WorkerMessage::Exit => return,
        }
    }
}

/// Prevents this thread from preempting the thread that wakes it. SCHED_BATCH still gets a fair share of CPU time;
/// under SCHED_IDLE the thread could be starved while it holds an allocator lock that the main thread needs.
#[cfg(target_os = "linux")]
fn set_batch_scheduling(priority: Priority) {
    /// Since Linux 6.12, a waking thread preempts one that has a longer time slice. With the default slice, the main
    /// thread could wait for the next timer tick instead. Earlier kernels ignore the value.
    const LONG_TIME_SLICE_NS: u64 = 10_000_000;
    // SAFETY: `sched_attr` contains only integers, and the call reads `size` bytes of it. ID zero is the calling
    // thread.
    let status = unsafe {
        let attributes = libc::sched_attr {
            size: size_of::<libc::sched_attr>() as u32,
            sched_policy: libc::SCHED_BATCH as u32,
            sched_nice: libc::getpriority(libc::PRIO_PROCESS, 0),
            sched_runtime: if priority == Priority::Lowest { LONG_TIME_SLICE_NS } else { 0 },
            ..std::mem::zeroed()
        };
        libc::syscall(libc::SYS_sched_setattr, 0, &attributes, 0)
    };
    if status != 0 {
        let error = io::Error::last_os_error();
        tracing::warn!("Cannot set SCHED_BATCH on a background thread, which keeps its normal priority: {error}");
    }
}

/// Other platforms have no equivalent scheduling class.
#[cfg(not(target_os = "linux"))]
fn set_batch_scheduling(_priority: Priority) {}

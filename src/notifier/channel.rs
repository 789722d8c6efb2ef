//! A lock-free channel whose receiver blocks in an event loop instead of on the queue.
//!
//! Several channels may share one notifier. The queue is unbounded, because an event loop must never block on a send;
//! senders limit their own in-flight messages.

use std::sync::Arc;

use crossbeam::queue::SegQueue;

use super::Notifier;

/// Creates a FIFO channel to the thread that `notifier` wakes.
pub fn channel<T>(notifier: Arc<Notifier>) -> (Sender<T>, Receiver<T>) {
    let queue = Arc::new(SegQueue::new());
    (Sender { queue: Arc::clone(&queue), notifier }, Receiver { queue })
}

/// The sending half of a [`channel`]. Unreceived messages are dropped with the last sender or receiver.
pub struct Sender<T> {
    queue: Arc<SegQueue<T>>,
    notifier: Arc<Notifier>,
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self { queue: Arc::clone(&self.queue), notifier: Arc::clone(&self.notifier) }
    }
}

impl<T> Sender<T> {
    /// Enqueues `message` and wakes the receiver if it is sleeping.
    pub fn send(&self, message: T) {
        self.send_without_notify(message);
        self.notify();
    }

    /// Enqueues `message` without waking the receiver.
    pub fn send_without_notify(&self, message: T) {
        self.queue.push(message);
    }

    /// Wakes the receiver if it is sleeping, for use after `send_without_notify`.
    pub fn notify(&self) {
        self.notifier.notify();
    }
}

/// The receiving half of a [`channel`].
pub struct Receiver<T> {
    queue: Arc<SegQueue<T>>,
}

impl<T> Receiver<T> {
    /// Dequeues the oldest message, if any.
    pub fn try_recv(&self) -> Option<T> {
        self.queue.pop()
    }

    /// Returns true if no message is queued.
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }
}

//! Each test runs with the platform's default notifier (an eventfd on Linux) and with a pipe.

use std::sync::Arc;
use std::thread;

use super::*;

/// Only a failing test reaches this timeout.
const TEST_TIMEOUT_MS: i32 = 60_000;

fn create_notifiers() -> [Arc<Notifier>; 2] {
    [Notifier::new(), Notifier::with_pipe()].map(|notifier| Arc::new(notifier.unwrap()))
}

fn is_readable(notifier: &Notifier, timeout_ms: i32) -> bool {
    let mut poll_fd = libc::pollfd { fd: notifier.fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: the entry count of 1 matches `poll_fd`, which outlives the call.
    unsafe { libc::poll(&mut poll_fd, 1, timeout_ms) == 1 }
}

impl Notifier {
    /// Runs the consumer protocol until `poll_work` returns `Some`. Panics if no wakeup arrives within the timeout.
    pub(crate) fn sleep_until<T>(&self, mut poll_work: impl FnMut() -> Option<T>) -> T {
        loop {
            self.prepare_to_sleep();
            if let Some(work) = poll_work() {
                self.mark_awake();
                return work;
            }
            assert!(is_readable(self, TEST_TIMEOUT_MS), "a wake-up was lost");
            self.mark_awake();
            self.drain();
        }
    }
}

#[test]
fn busy_consumer_is_not_signalled() {
    for notifier in create_notifiers() {
        notifier.notify();
        notifier.prepare_to_sleep();
        notifier.mark_awake();
        notifier.notify();
        assert!(!is_readable(&notifier, 0));
        assert_eq!(notifier.wakeup_count(), 0);
    }
}

#[test]
fn each_sleep_is_signalled_once() {
    for notifier in create_notifiers() {
        for sleep_count in 1..=3 {
            notifier.prepare_to_sleep();
            assert!(!is_readable(&notifier, 0));
            (0..10).for_each(|_| notifier.notify());
            assert!(is_readable(&notifier, 0));
            assert_eq!(notifier.wakeup_count(), sleep_count);
            notifier.mark_awake();
            notifier.drain();
        }
    }
}

#[test]
fn full_or_empty_descriptor_does_not_block() {
    for notifier in create_notifiers() {
        notifier.drain();
        // Writes more than the 64 KiB capacity of a pipe.
        for _ in 0..10_000 {
            notifier.prepare_to_sleep();
            notifier.notify();
        }
        assert!(is_readable(&notifier, 0));
        notifier.drain();
        assert!(!is_readable(&notifier, 0));
    }
}

#[test]
fn send_without_notify_does_not_wake_receiver() {
    for notifier in create_notifiers() {
        let (sender, receiver) = channel(Arc::clone(&notifier));
        notifier.prepare_to_sleep();
        sender.send_without_notify(1);
        assert!(!receiver.is_empty() && !is_readable(&notifier, 0));
        sender.notify();
        assert!(is_readable(&notifier, 0));
        assert_eq!([receiver.try_recv(), receiver.try_recv()], [Some(1), None]);
    }
}

#[test]
fn messages_from_each_producer_arrive_in_order() {
    const PRODUCER_COUNT: usize = 3;
    const MESSAGE_COUNT: usize = 2000;
    for notifier in create_notifiers() {
        let (sender, receiver) = channel(Arc::clone(&notifier));
        thread::scope(|scope| {
            for producer in 0..PRODUCER_COUNT {
                let sender = sender.clone();
                scope.spawn(move || (0..MESSAGE_COUNT).for_each(|number| sender.send((producer, number))));
            }
            let mut expected_numbers = [0; PRODUCER_COUNT];
            while expected_numbers != [MESSAGE_COUNT; PRODUCER_COUNT] {
                let (producer, number) = notifier.sleep_until(|| receiver.try_recv());
                assert_eq!(number, expected_numbers[producer]);
                expected_numbers[producer] += 1;
            }
        });
    }
}

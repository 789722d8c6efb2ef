//! Model-checks [`SleepFlag`] with loom, which explores the interleavings and stale reads that the memory model allows.
//! The queue is a relaxed counter, so it adds no ordering. The modelled wake descriptor makes a wakeup happen before
//! the drain that consumes it, as the kernel does.

#[expect(clippy::duplicate_mod, reason = "the same source, compiled against loom's atomics")]
#[path = "sleep_flag.rs"]
mod sleep_flag;

use loom::sync::Arc;
use loom::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use loom::sync::atomic::{self, AtomicUsize};
use loom::thread;
use sleep_flag::SleepFlag;

struct SharedState {
    sleep_flag: SleepFlag,
    queued_count: AtomicUsize,
    wakeup_count: AtomicUsize,
}

/// Runs `consumer` concurrently with `producer_count` producers that each enqueue one item and notify. Calls `check`
/// with the consumer's result and the number of wakeups.
fn check_model<T: 'static>(producer_count: usize, consumer: fn(&SharedState) -> T, check: fn(T, usize)) {
    let mut model = loom::model::Builder::new();
    // Without a bound, the two-tick test runs for minutes.
    model.preemption_bound = Some(2);
    model.check(move || {
        let shared = Arc::new(SharedState {
            sleep_flag: SleepFlag::new(),
            queued_count: AtomicUsize::new(0),
            wakeup_count: AtomicUsize::new(0),
        });
        let spawn_producer = |_| {
            let shared = Arc::clone(&shared);
            thread::spawn(move || {
                shared.queued_count.fetch_add(1, Relaxed);
                if shared.sleep_flag.claim_wakeup() {
                    shared.wakeup_count.fetch_add(1, Release);
                }
            })
        };
        let threads: Vec<_> = (0..producer_count).map(spawn_producer).collect();
        let result = consumer(&shared);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        check(result, shared.wakeup_count.load(Relaxed));
    });
}

fn set_flag_and_read_queue(shared: &SharedState) -> usize {
    shared.sleep_flag.set_sleeping();
    shared.queued_count.load(Relaxed)
}

#[test]
fn unobserved_work_causes_exactly_one_wakeup() {
    check_model(2, set_flag_and_read_queue, |observed_count, wakeup_count| {
        assert!(observed_count == 2 || wakeup_count > 0, "a wake-up was lost");
        assert!(wakeup_count <= 1, "wake-ups were not coalesced");
    });
}

#[test]
fn delayed_producer_does_not_lose_wakeup_of_next_tick() {
    let run_two_ticks = |shared: &SharedState| {
        set_flag_and_read_queue(shared);
        shared.sleep_flag.clear_sleeping();
        let drained_count = shared.wakeup_count.load(Acquire);
        (set_flag_and_read_queue(shared), drained_count)
    };
    check_model(2, run_two_ticks, |(observed_count, drained_count), wakeup_count| {
        assert!(observed_count == 2 || wakeup_count > drained_count, "a wake-up was lost")
    });
}

#[test]
#[should_panic(expected = "a wake-up was lost")]
fn model_detects_queue_check_before_setting_flag() {
    let read_queue_and_set_flag = |shared: &SharedState| {
        let observed_count = shared.queued_count.load(Relaxed);
        shared.sleep_flag.set_sleeping();
        observed_count
    };
    check_model(1, read_queue_and_set_flag, |observed_count, wakeup_count| {
        assert!(observed_count == 1 || wakeup_count > 0, "a wake-up was lost")
    });
}

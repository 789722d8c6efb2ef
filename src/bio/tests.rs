use std::sync::mpsc;
use std::{iter, thread};

use super::*;

fn start_bio<C: Send>() -> (Bio<C>, Arc<Notifier>) {
    let notifier = Arc::new(Notifier::new().unwrap());
    (Bio::start(Arc::clone(&notifier)).unwrap(), notifier)
}

/// Blocks the worker for `kind` until the returned sender is dropped.
fn block_worker<C: Send>(bio: &Bio<C>, kind: JobKind) -> mpsc::Sender<()> {
    let (unblock_sender, unblock_receiver) = mpsc::channel();
    bio.submit_job(kind, move || unblock_receiver.recv().ok().and(None));
    unblock_sender
}

#[test]
fn jobs_of_one_kind_complete_in_order() {
    let (bio, notifier) = start_bio();
    for kind in JobKind::ALL {
        (0..200).for_each(|number| bio.submit_job(kind, move || Some(number)));
        for number in 0..200 {
            assert_eq!(notifier.sleep_until(|| bio.pop_completion()), number);
        }
    }
}

#[test]
fn each_kind_has_its_own_thread() {
    let (bio, notifier) = start_bio();
    for kind in JobKind::ALL {
        bio.submit_job(kind, || thread::current().name().map(str::to_owned));
        assert_eq!(notifier.sleep_until(|| bio.pop_completion()), kind.worker_policy().thread_name);
    }
}

#[test]
fn slow_job_blocks_only_its_own_queue() {
    let (bio, notifier) = start_bio();
    let unblock_sender = block_worker(&bio, JobKind::Fsync);
    for kind in [JobKind::Fsync, JobKind::LazyFree] {
        bio.submit_job(kind, move || Some(kind));
    }
    assert_eq!(notifier.sleep_until(|| bio.pop_completion()), JobKind::LazyFree);
    assert_eq!(bio.pending_job_count(JobKind::Fsync), 2);
    drop(unblock_sender);
    assert_eq!(notifier.sleep_until(|| bio.pop_completion()), JobKind::Fsync);
}

#[test]
fn only_a_completion_wakes_the_main_thread() {
    let (bio, notifier) = start_bio();
    notifier.prepare_to_sleep();
    for (completion, expected_wakeups) in [(None, 0), (Some(()), 1)] {
        bio.submit_job(JobKind::Close, move || completion);
        bio.wait_for_jobs(JobKind::Close);
        assert_eq!(notifier.wakeup_count(), expected_wakeups);
        assert_eq!(bio.has_completions(), completion.is_some());
    }
}

#[test]
fn wait_for_jobs_waits_for_every_earlier_job() {
    let (bio, _) = start_bio();
    for kind in JobKind::ALL {
        let unblock_sender = block_worker(&bio, kind);
        (0..100).for_each(|number| bio.submit_job(kind, move || Some(number)));
        assert_eq!(bio.pending_job_count(kind), 101);
        drop(unblock_sender);
        bio.wait_for_jobs(kind);
        assert_eq!(bio.pending_job_count(kind), 0);
        assert!(iter::from_fn(|| bio.pop_completion()).eq(0..100));
    }
}

#[test]
fn dropping_finishes_file_jobs_but_does_not_wait_for_lazy_frees() {
    let (bio, _) = start_bio::<()>();
    let _unblock_sender = block_worker(&bio, JobKind::LazyFree);
    let (done_sender, done_receiver) = mpsc::channel();
    for kind in [JobKind::Fsync, JobKind::Close].repeat(100) {
        let done_sender = done_sender.clone();
        bio.submit_job(kind, move || done_sender.send(()).ok());
    }
    drop(bio);
    assert_eq!(done_receiver.try_iter().count(), 200);
}

//! Pending timers, ordered by deadline.
//!
//! B-trees are used instead of a heap: a cancelled timer is removed immediately, and there is no pause for cleanup or
//! rehashing. The earliest deadline is cached, so a tick with no expired timer does not access the trees.

use std::collections::BTreeMap;
use std::time::Instant;

/// Identifies a timer within one loop. IDs are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TimerId(u64);

/// Handlers of type `H`, ordered by deadline and then by creation order.
pub(super) struct TimerQueue<H> {
    queue: BTreeMap<(Instant, TimerId), H>,
    /// Every active timer, including one whose handler is running and is therefore not in `queue`.
    deadlines: BTreeMap<TimerId, Instant>,
    next_deadline: Option<Instant>,
    next_id: u64,
}

impl<H> TimerQueue<H> {
    pub fn new() -> Self {
        Self { queue: BTreeMap::new(), deadlines: BTreeMap::new(), next_deadline: None, next_id: 0 }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.next_deadline
    }

    pub fn add_timer(&mut self, deadline: Instant, handler: H) -> TimerId {
        let id = TimerId(self.next_id);
        self.next_id += 1;
        self.schedule_timer(id, deadline, handler);
        id
    }

    pub fn cancel_timer(&mut self, id: TimerId) -> bool {
        let Some(deadline) = self.deadlines.remove(&id) else { return false };
        self.queue.remove(&(deadline, id));
        self.refresh_next_deadline();
        true
    }

    /// Removes the earliest handler if its deadline is before `now`. The timer stays active, and the caller must
    /// reschedule or cancel it.
    pub fn pop_expired(&mut self, now: Instant) -> Option<(TimerId, H)> {
        if self.next_deadline? >= now {
            return None;
        }
        let ((_, id), handler) = self.queue.pop_first()?;
        self.refresh_next_deadline();
        Some((id, handler))
    }

    /// Requeues a handler returned by `pop_expired`, unless timer `id` was cancelled in the meantime.
    pub fn reschedule_timer(&mut self, id: TimerId, deadline: Instant, handler: H) {
        if self.deadlines.contains_key(&id) {
            self.schedule_timer(id, deadline, handler);
        }
    }

    fn schedule_timer(&mut self, id: TimerId, deadline: Instant, handler: H) {
        self.deadlines.insert(id, deadline);
        self.queue.insert((deadline, id), handler);
        self.refresh_next_deadline();
    }

    fn refresh_next_deadline(&mut self) {
        self.next_deadline = self.queue.first_key_value().map(|(&(deadline, _), _)| deadline);
    }
}

//! Decides whether the main thread polls without sleeping for the next request of a single synchronous client.
//!
//! Such a client waits for a wakeup of the main thread in every request, which on a virtual machine can take longer
//! than the rest of the round trip. Several clients or a pipeline share one wakeup, so they cause no busy polling. If
//! the request does not arrive in time, an exponentially growing number of requests is served without busy polling.

use std::time::{Duration, Instant};

const MAX_BACKOFF_REQUESTS: u32 = 128;

pub struct BusyPoll<Client> {
    /// The client of the last batch, if that batch had only one command.
    previous_client: Option<Client>,
    deadline: Option<Instant>,
    backoff_requests: u32,
    remaining_backoff_requests: u32,
}

impl<Client: Copy + PartialEq> BusyPoll<Client> {
    pub const IDLE: Self =
        Self { previous_client: None, deadline: None, backoff_requests: 0, remaining_backoff_requests: 0 };

    /// Records a batch that arrived at `now`. `client` is `Some` if the batch has only one command.
    pub fn record_batch(&mut self, client: Option<Client>, now: Instant, max_duration: Duration) {
        if let Some(deadline) = self.deadline.take() {
            self.backoff_requests =
                if now <= deadline { 0 } else { (self.backoff_requests * 2).clamp(1, MAX_BACKOFF_REQUESTS) };
            self.remaining_backoff_requests = self.backoff_requests;
        }
        if std::mem::replace(&mut self.previous_client, client) == client && client.is_some() {
            self.deadline = (self.remaining_backoff_requests == 0).then(|| now + max_duration);
            self.remaining_backoff_requests = self.remaining_backoff_requests.saturating_sub(1);
        }
    }

    /// Returns the time until which the main thread should not sleep. It may have passed.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns after how many of the batches from `clients`, which arrive `interval_us` apart, the thread busy-polls.
    fn count_busy_polls(poll: &mut BusyPoll<u8>, clients: &[Option<u8>], interval_us: u64) -> usize {
        let mut now = poll.deadline.unwrap_or_else(Instant::now);
        let record_batch = |&&client: &&Option<u8>| {
            now += Duration::from_micros(interval_us);
            poll.record_batch(client, now, Duration::from_micros(100));
            poll.deadline().is_some()
        };
        clients.iter().filter(record_batch).count()
    }

    #[test]
    fn only_a_single_synchronous_client_causes_busy_polling() {
        let count_from_idle = |clients: &[Option<u8>]| count_busy_polls(&mut { BusyPoll::IDLE }, clients, 50);
        assert_eq!(count_from_idle(&[Some(1); 10]), 9);
        assert_eq!(count_from_idle(&[Some(1), Some(2)].repeat(5)), 0);
        assert_eq!(count_from_idle(&[None; 10]), 0);
    }

    #[test]
    fn slow_client_rarely_causes_busy_polling_until_it_becomes_fast() {
        let mut poll = BusyPoll::IDLE;
        assert!(count_busy_polls(&mut poll, &[Some(1); 2000], 1000) < 25);
        assert!(count_busy_polls(&mut poll, &[Some(1); 2000], 50) >= 2000 - MAX_BACKOFF_REQUESTS as usize);
    }
}

//! Per-thread load statistics for the main thread. Each thread counts locally and publishes once per tick.

use std::ops::Add;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// A thread's push queue is full while at least this many push batches are queued for it.
const MAX_PENDING_PUSH_BATCHES: u64 = 16;

/// Counters of reads from and writes to clients.
#[derive(Clone, Copy, Debug, Default)]
pub struct TrafficStats {
    pub read_count: u64,
    pub bytes_read: u64,
    pub write_count: u64,
    pub bytes_written: u64,
}

impl TrafficStats {
    #[inline]
    pub(super) fn record_read(&mut self, bytes: usize) {
        self.read_count += u64::from(bytes > 0);
        self.bytes_read += bytes as u64;
    }

    #[inline]
    pub(super) fn record_write(&mut self, bytes: usize) {
        self.write_count += u64::from(bytes > 0);
        self.bytes_written += bytes as u64;
    }

    fn to_array(self) -> [u64; 4] {
        [self.read_count, self.bytes_read, self.write_count, self.bytes_written]
    }

    fn from_array([read_count, bytes_read, write_count, bytes_written]: [u64; 4]) -> Self {
        Self { read_count, bytes_read, write_count, bytes_written }
    }
}

impl Add for TrafficStats {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self::from_array(std::array::from_fn(|index| self.to_array()[index] + other.to_array()[index]))
    }
}

/// The published counters of one thread.
#[derive(Default)]
pub struct IoThreadStats {
    connection_count: AtomicU64,
    pending_push_batches: AtomicU64,
    busy_nanos: AtomicU64,
    wakeup_count: AtomicU64,
    traffic: [AtomicU64; 4],
}

impl IoThreadStats {
    /// Returns the number of connections assigned to the thread, including those still in its message queue.
    pub fn connection_count(&self) -> u64 {
        self.connection_count.load(Relaxed)
    }

    /// Returns the traffic since startup or the last reset.
    pub fn traffic(&self) -> TrafficStats {
        TrafficStats::from_array(self.traffic.each_ref().map(|counter| counter.load(Relaxed)))
    }

    /// Returns the time that an IO thread has spent outside its polls, or the main thread in writing to its sockets.
    pub fn busy_time(&self) -> Duration {
        Duration::from_nanos(self.busy_nanos.load(Relaxed))
    }

    /// Returns the number of times another thread has woken the IO thread.
    pub fn wakeup_count(&self) -> u64 {
        self.wakeup_count.load(Relaxed)
    }

    pub(super) fn add_busy_time(&self, busy_time: Duration) {
        self.busy_nanos.fetch_add(busy_time.as_nanos() as u64, Relaxed);
    }

    pub(super) fn record_tick(&self, busy_time: Duration, wakeup_count: u64) {
        self.add_busy_time(busy_time);
        self.wakeup_count.store(wakeup_count, Relaxed);
    }

    /// Resets the traffic counters and the busy time.
    pub(super) fn reset(&self) {
        self.traffic.iter().chain([&self.busy_nanos]).for_each(|counter| counter.store(0, Relaxed));
    }

    pub(super) fn add_traffic(&self, traffic: TrafficStats) {
        for (counter, increment) in self.traffic.iter().zip(traffic.to_array()).filter(|&(_, increment)| increment > 0)
        {
            counter.fetch_add(increment, Relaxed);
        }
    }

    pub(super) fn record_push_queued(&self) {
        self.pending_push_batches.fetch_add(1, Relaxed);
    }

    /// Returns true if this call changed the push queue from full to not full.
    pub(super) fn record_push_written(&self) -> bool {
        self.pending_push_batches.fetch_sub(1, Relaxed) == MAX_PENDING_PUSH_BATCHES
    }

    pub(super) fn is_push_queue_full(&self) -> bool {
        self.pending_push_batches.load(Relaxed) >= MAX_PENDING_PUSH_BATCHES
    }

    pub(super) fn record_connection_added(&self) {
        self.connection_count.fetch_add(1, Relaxed);
    }

    pub(super) fn record_connection_removed(&self) {
        self.connection_count.fetch_sub(1, Relaxed);
    }
}

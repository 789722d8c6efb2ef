//! A HOTKEYS session, which attributes the duration and the traffic of commands to their keys.
//!
//! Every call is timed while a session is active (see `sampling.rs`), so the fast path has no check for it.

use super::{CompletedCall, HeavyHitters};
use crate::engine::{Diagnostics, HostClock, ProcessCpuTime};
use crate::store::{Millis, SlotSet};

/// The options of HOTKEYS START.
pub struct HotKeysOptions {
    pub tracks_cpu: bool,
    pub tracks_network: bool,
    /// The number of keys to report for each metric.
    pub key_count: usize,
    /// One out of this many calls is attributed to its keys.
    pub sample_ratio: u32,
    /// `None` selects all hash slots.
    pub slots: Option<SlotSet>,
}

/// The total cost of some calls.
#[derive(Clone, Copy, Default)]
pub struct CallCosts {
    pub duration_us: u64,
    /// The size of the requests and the replies.
    pub network_bytes: u64,
}

impl CallCosts {
    fn add(&mut self, other: Self) {
        self.duration_us += other.duration_us;
        self.network_bytes += other.network_bytes;
    }
}

/// The measurements of a session. They cover only commands that have keys.
#[derive(Default)]
pub struct HotKeysResults {
    pub all_calls: CallCosts,
    /// The calls for the selected slots.
    pub selected_calls: CallCosts,
    /// The sampled calls for the selected slots.
    pub sampled_calls: CallCosts,
    /// In nanoseconds, because the duration of a call is divided among its keys.
    pub keys_by_duration: HeavyHitters,
    pub keys_by_network_bytes: HeavyHitters,
    /// The time spent on updating the two rankings.
    pub overhead_us: u64,
}

pub struct HotKeysSession {
    pub options: HotKeysOptions,
    pub results: HotKeysResults,
    pub start_unix_ms: Millis,
    pub start_cpu_time: ProcessCpuTime,
    /// The monotonic times between which the session is active.
    pub active_range_ms: std::ops::Range<Millis>,
}

impl HotKeysSession {
    pub fn is_active(&self, monotonic_ms: Millis) -> bool {
        monotonic_ms < self.active_range_ms.end
    }
}

impl Diagnostics {
    /// Returns the active or most recent session.
    pub fn hot_keys_session(&self) -> Option<&HotKeysSession> {
        self.hot_keys_session.as_deref()
    }

    pub fn set_hot_keys_session(&mut self, session: Option<HotKeysSession>) {
        self.is_tracking_hot_keys = session.is_some();
        self.hot_keys_session = session.map(Box::new);
        self.reset_sampling();
    }

    /// Ends the session at `monotonic_ms`, and keeps its results. Returns false if no session is active.
    pub fn stop_hot_keys_session(&mut self, monotonic_ms: Millis) -> bool {
        let active_session = self.hot_keys_session.as_mut().filter(|session| session.is_active(monotonic_ms));
        active_session.map(|session| session.active_range_ms.end = monotonic_ms).is_some()
    }

    /// Adds `call` to the active session, if there is one.
    pub(in crate::engine) fn record_hot_keys(
        &mut self,
        host: &mut dyn HostClock,
        call: &CompletedCall,
        duration_us: u64,
    ) {
        let Some(session) = self.hot_keys_session.as_deref_mut() else { return };
        self.is_tracking_hot_keys = session.is_active(call.clock.monotonic_ms());
        if !self.is_tracking_hot_keys {
            return;
        }
        let (HotKeysSession { options, results, .. }, mut key_count) = (session, 0);
        call.command.visit_keys(call.args, |_, _| key_count += 1);
        if key_count == 0 {
            return;
        }
        let costs = CallCosts { duration_us, network_bytes: (call.args.frame.len() + call.reply_bytes) as u64 };
        results.all_calls.add(costs);
        if let Some(slots) = &options.slots
            && !call.command.find_hash_slot(call.args).is_some_and(|slot| slots.contains(slot))
        {
            return;
        }
        results.selected_calls.add(costs);
        if self.sampling_rng.u32(..options.sample_ratio) != 0 {
            return;
        }
        results.sampled_calls.add(costs);
        call.command.visit_keys(call.args, |index, _| {
            let key = call.args.get_key(index);
            if options.tracks_cpu {
                results.keys_by_duration.add_weight(key, duration_us * 1000 / key_count);
            }
            if options.tracks_network {
                results.keys_by_network_bytes.add_weight(key, costs.network_bytes / key_count);
            }
        });
        results.overhead_us += (host.monotonic_us() - call.clock.monotonic_us) as u64;
    }
}

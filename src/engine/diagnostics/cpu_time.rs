//! Estimates the CPU time of slow commands and ticks, to detect that the main thread was blocked or preempted.
//!
//! Reading a thread's CPU time is a system call, so it is not read when a command starts. Instead a *checkpoint* is
//! renewed, at most once per millisecond, at the start of a tick and after a timed call. The CPU time since the last
//! checkpoint is an upper bound for a command, so the time that it spent off the CPU is never overestimated.

use super::CommandLogType;
use crate::config::Config;
use crate::engine::{Diagnostics, HostDiagnostics};

/// Shorter durations are not measured, and a shorter time off the CPU is normal scheduling.
const MIN_MEASURED_US: u64 = 10_000;
const CHECKPOINT_INTERVAL_US: i64 = 1000;

/// The nested intervals that are measured, outermost first. Each has its own checkpoint.
#[derive(Clone, Copy)]
pub(in crate::engine) enum CpuScope {
    Tick,
    Command,
    /// A command that a script or a module calls.
    NestedCall,
}

#[derive(Clone, Copy, Default)]
pub(super) struct CpuCheckpoint {
    monotonic_us: i64,
    cpu_us: u64,
}

/// Returns true if an interval of `duration_us` with the measured `cpu_us` was off the CPU for an abnormal time.
pub(super) fn is_off_cpu_event(duration_us: u64, cpu_us: Option<u64>) -> bool {
    cpu_us.is_some_and(|cpu_us| duration_us - cpu_us >= MIN_MEASURED_US)
}

impl Diagnostics {
    /// Renews the checkpoints of `scope` and of the scopes inside it, unless they are recent.
    pub(in crate::engine) fn renew_cpu_checkpoint(
        &mut self,
        host: &dyn HostDiagnostics,
        scope: CpuScope,
        monotonic_us: i64,
        config: &Config,
    ) {
        let checkpoints = &mut self.cpu_checkpoints[scope as usize..];
        if config.off_cpu_tracking && monotonic_us - checkpoints[0].monotonic_us >= CHECKPOINT_INTERVAL_US {
            checkpoints.fill(CpuCheckpoint { monotonic_us, cpu_us: host.get_thread_cpu_us() });
        }
    }

    /// Returns the CPU time of the interval of `scope` that has just ended after `duration_us`, if it is slow enough
    /// to be measured.
    pub(in crate::engine) fn measure_cpu_us(
        &self,
        host: &dyn HostDiagnostics,
        scope: CpuScope,
        duration_us: u64,
        config: &Config,
    ) -> Option<u64> {
        let is_measured =
            config.off_cpu_tracking && duration_us >= MIN_MEASURED_US.max(CommandLogType::Slow.get_threshold(config));
        let checkpoint = self.cpu_checkpoints[scope as usize];
        is_measured.then(|| host.get_thread_cpu_us().saturating_sub(checkpoint.cpu_us).min(duration_us))
    }

    /// Counts the tick that has just ended after `duration_us`, if it was off the CPU for an abnormal time.
    pub(in crate::engine) fn count_tick_if_off_cpu(
        &mut self,
        host: &dyn HostDiagnostics,
        duration_us: u64,
        config: &Config,
    ) {
        let cpu_us = self.measure_cpu_us(host, CpuScope::Tick, duration_us, config);
        self.stats.off_cpu_ticks += u64::from(is_off_cpu_event(duration_us, cpu_us));
    }
}

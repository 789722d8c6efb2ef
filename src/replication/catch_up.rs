//! Pauses writes until replicas have acknowledged the whole replication stream, for FAILOVER and SHUTDOWN.

use super::Replication;
use super::replicas::Replica;
use crate::config::{Endpoint, ShutdownOptions};
use crate::engine::{Engine, Error, Result, WritePauseCauses};
use crate::store::{Millis, NEVER};

/// The options of FAILOVER.
#[derive(Default)]
pub struct FailoverOptions {
    /// The replica to promote. If `None`, the first replica that catches up.
    pub target: Option<Endpoint>,
    /// The maximum time to wait for the replica to catch up.
    pub timeout_ms: Option<Millis>,
    /// If true, the failover proceeds after `timeout_ms` instead of aborting.
    pub force: bool,
}

enum WaitPurpose {
    Failover(FailoverOptions),
    /// This server replicates from the target and waits for it to accept `PSYNC FAILOVER`.
    TargetPromotion,
    Shutdown(ShutdownOptions),
}

pub(super) struct ReplicaCatchUpWait {
    purpose: WaitPurpose,
    deadline: Millis,
    has_sent_getack: bool,
}

impl Replication {
    fn start_catch_up_wait(&mut self, engine: &mut Engine, purpose: WaitPurpose, timeout_ms: Option<Millis>) {
        let deadline = timeout_ms.map_or(NEVER, |timeout_ms| engine.monotonic_ms().saturating_add(timeout_ms));
        self.catch_up_wait = Some(ReplicaCatchUpWait { purpose, deadline, has_sent_getack: false });
        engine.set_internal_write_pause(WritePauseCauses::REPLICA_CATCH_UP, true);
    }

    fn end_catch_up_wait(&mut self, engine: &mut Engine) {
        self.catch_up_wait = None;
        engine.set_internal_write_pause(WritePauseCauses::REPLICA_CATCH_UP, false);
    }

    /// Returns the `master_failover_state` field of INFO.
    pub(super) fn get_failover_state(&self) -> &'static str {
        match self.catch_up_wait.as_ref().map(|wait| &wait.purpose) {
            Some(WaitPurpose::Failover(_)) => "waiting-for-sync",
            Some(WaitPurpose::TargetPromotion) => "failover-in-progress",
            _ => "no-failover",
        }
    }

    /// Returns true if a FAILOVER is in progress.
    pub fn is_failing_over(&self) -> bool {
        self.catch_up_wait.is_some() && !self.is_shutdown_pending()
    }

    /// Returns true if a shutdown is waiting for replicas.
    pub fn is_shutdown_pending(&self) -> bool {
        matches!(self.catch_up_wait, Some(ReplicaCatchUpWait { purpose: WaitPurpose::Shutdown(_), .. }))
    }

    /// Validates `options` and starts a FAILOVER.
    pub fn start_failover(&mut self, engine: &mut Engine, options: FailoverOptions) -> Result {
        let target = options.target.as_ref().map(|target| self.replicas.iter().find(|it| it.address == *target));
        let error_message = match target {
            _ if self.catch_up_wait.is_some() => "ERR FAILOVER already in progress.",
            _ if self.primary_state.is_some() => "ERR FAILOVER is not valid when server is a replica.",
            _ if self.replicas.is_empty() => "ERR FAILOVER requires connected replicas.",
            _ if options.force && (target.is_none() || options.timeout_ms.is_none()) => {
                "ERR FAILOVER with force option requires both a timeout and target HOST and IP."
            }
            Some(None) => "ERR FAILOVER target HOST and PORT is not a replica.",
            Some(Some(replica)) if !replica.is_online() => "ERR FAILOVER target replica is not online.",
            _ => {
                let timeout_ms = options.timeout_ms;
                self.failover_error = None;
                self.start_catch_up_wait(engine, WaitPurpose::Failover(options), timeout_ms);
                return Ok(());
            }
        };
        Err(Error::new(error_message))
    }

    /// Aborts the FAILOVER in progress, if any, and restores this server as the primary.
    pub fn abort_failover(&mut self, engine: &mut Engine, reason: &str) {
        if self.is_failing_over() {
            tracing::warn!("FAILOVER aborted: {reason}");
            self.failover_error = Some(reason.to_owned());
            self.promote_to_primary(engine);
            self.update_replicaof_config(engine);
            self.end_catch_up_wait(engine);
        }
    }

    pub(super) fn end_failover(&mut self, engine: &mut Engine) {
        if self.is_failing_over() {
            self.end_catch_up_wait(engine);
        }
    }

    /// Logs, at most once a minute, that PSYNC was rejected before execution. A primary that fails over to this server
    /// without valid credentials aborts the failover, and its client receives no error.
    pub(super) fn log_rejected_psyncs(&mut self, engine: &Engine) {
        let Some(psync_id) = engine.commands.ids().find(|&id| engine.commands[id].name == "psync") else { return };
        let (rejected_count, now) = (engine.diagnostics.command_stats(psync_id).rejected_calls, engine.monotonic_ms());
        let (previous_count, last_logged_ms) = &mut self.rejected_psync_log_state;
        if rejected_count > std::mem::replace(previous_count, rejected_count)
            && !engine.admission.is_loading()
            && now - *last_logged_ms >= 60_000
        {
            *last_logged_ms = now;
            tracing::warn!(
                "PSYNC rejected. On a replica, or a primary that runs FAILOVER to this server, set `masterauth` (and \
                 `masteruser`) to the credentials of a user that may run PSYNC and REPLCONF on this server"
            );
        }
    }

    /// Returns true if `replication_id`, from `PSYNC FAILOVER`, is the current replication ID.
    pub fn has_replication_id(&self, replication_id: &[u8]) -> bool {
        self.history.id.0 == replication_id
    }

    /// Defers a shutdown if a replica lags, and returns true if it did. The change log must have just been sealed.
    pub fn defer_shutdown(&mut self, engine: &mut Engine, options: ShutdownOptions) -> bool {
        let timeout_ms = engine.config().shutdown_timeout * 1000;
        let must_wait = !options.now
            && timeout_ms > 0
            && engine.admission.busy_script().is_none()
            && !self.is_failing_over()
            && self.has_lagging_replica();
        if must_wait && !self.is_shutdown_pending() {
            tracing::warn!("Waiting for replicas before shutting down");
            self.start_catch_up_wait(engine, WaitPurpose::Shutdown(options), Some(timeout_ms));
        }
        must_wait
    }

    /// Cancels a deferred shutdown. Returns true if there was one.
    pub fn abort_shutdown(&mut self, engine: &mut Engine) -> bool {
        self.is_shutdown_pending().then(|| self.end_catch_up_wait(engine)).is_some()
    }

    /// Returns the addresses of the replicas that have acknowledged the whole replication stream.
    pub fn get_caught_up_replicas(&self) -> Vec<Endpoint> {
        let replicas = self.replicas.iter().filter(|replica| replica.ack_offset == Some(self.history.offset));
        replicas.map(|replica| replica.address.clone()).collect()
    }

    fn has_lagging_replica(&self) -> bool {
        self.replicas
            .iter()
            .any(|replica| replica.ack_offset.is_some_and(|ack_offset| ack_offset < self.history.offset))
    }

    /// Checks whether the wait has completed or timed out. Returns the options of a shutdown that must proceed. The
    /// change log must have just been sealed.
    pub fn poll_catch_up_wait(&mut self, engine: &mut Engine) -> Option<ShutdownOptions> {
        if !std::mem::replace(&mut self.catch_up_wait.as_mut()?.has_sent_getack, true) {
            self.send_getack(engine);
        }
        let ReplicaCatchUpWait { purpose, deadline, .. } = self.catch_up_wait.as_ref()?;
        let has_timed_out = engine.monotonic_ms() >= *deadline;
        match purpose {
            &WaitPurpose::Shutdown(options) if has_timed_out || !self.has_lagging_replica() => {
                self.end_catch_up_wait(engine);
                return Some(ShutdownOptions { now: true, ..options });
            }
            WaitPurpose::Failover(FailoverOptions { target, force, .. }) => {
                let is_caught_up = |replica: &&Replica| {
                    replica.ack_offset == Some(self.history.offset)
                        && target.as_ref().is_none_or(|it| *it == replica.address)
                };
                let caught_up_address = self.replicas.iter().find(is_caught_up).map(|replica| &replica.address);
                if let Some(address) =
                    caught_up_address.or(target.as_ref().filter(|_| has_timed_out && *force)).cloned()
                {
                    self.catch_up_wait = Some(ReplicaCatchUpWait {
                        purpose: WaitPurpose::TargetPromotion,
                        deadline: NEVER,
                        has_sent_getack: true,
                    });
                    self.replicate_from(engine, address);
                    self.update_replicaof_config(engine);
                } else if has_timed_out {
                    self.abort_failover(engine, "no replica caught up before the timeout");
                }
            }
            _ => {}
        }
        None
    }
}

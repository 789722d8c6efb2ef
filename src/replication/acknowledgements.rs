//! Replica acknowledgements: WAIT, WAITAOF, `sync-replicas` and `min-replicas-to-write`.

use super::Replication;
use super::replicas::Replica;
use crate::config::Config;
use crate::engine::{Engine, Error, ReplicationRestrictions};

const READ_ONLY_ERROR: Error = Error::new("READONLY You can't write against a read only replica.");
const TOO_FEW_REPLICAS_ERROR: Error = Error::new("NOREPLICAS Not enough good replicas to write.");
const UNACKNOWLEDGED_WRITES_ERROR: Error =
    Error::new("NOREPLICAS Not enough replicas have acknowledged the latest writes.");

impl Replication {
    /// Schedules a `REPLCONF GETACK` for the end of the tick.
    pub fn request_acks(&mut self) {
        self.must_request_acks = true;
    }

    /// Returns the replication offset at which change log segment `segment` ends, or `None` if it is not sealed yet.
    /// Segment numbers start at 1, so 0 means no segment.
    pub fn get_segment_end_offset(&self, engine: &Engine, segment: u64) -> Option<u64> {
        match segment {
            0 => Some(0),
            _ if segment > engine.keyspace.commit_tracker.last_sealed_segment() => None,
            _ => {
                Some(self.history.find_checkpoint(segment).map_or(self.history.offset, |checkpoint| checkpoint.offset))
            }
        }
    }

    /// Returns the number of replicas that have applied the stream up to `offset`, or fsynced it if `requires_fsync`.
    pub fn count_acks_at_offset(&self, offset: u64, requires_fsync: bool) -> usize {
        self.replicas
            .iter()
            .filter(|it| (if requires_fsync { it.aof_ack_offset } else { it.ack_offset }) >= Some(offset))
            .count()
    }

    /// Returns true if replies wait for replica acknowledgements (`sync-replicas`).
    pub fn requires_replica_acks(&self, config: &Config) -> bool {
        config.sync_replicas > 0 && self.is_stream_producer()
    }

    /// Returns the last segment that `sync-replicas` replicas have acknowledged, or `u64::MAX` if replies do not wait.
    pub fn get_committed_segment(&self, config: &Config) -> u64 {
        if !self.requires_replica_acks(config) {
            return u64::MAX;
        }
        let is_committed = |offset| self.count_acks_at_offset(offset, false) >= config.sync_replicas;
        self.history
            .find_last_checkpoint(|checkpoint| is_committed(checkpoint.offset))
            .map_or(0, |checkpoint| checkpoint.segment)
    }

    /// Returns the error for pending replies if the oldest uncommitted write is older than `sync-replicas-timeout`, or
    /// if there is one while this server is being demoted.
    pub fn get_commit_error(&self, engine: &Engine) -> Option<Error> {
        let (config, commit_tracker) = (engine.config(), &engine.keyspace.commit_tracker);
        let first_uncommitted_segment =
            self.get_committed_segment(config).max(commit_tracker.committed_segment()).checked_add(1)?;
        let checkpoint = self
            .history
            .find_checkpoint(first_uncommitted_segment)
            .filter(|_| first_uncommitted_segment <= commit_tracker.last_changed_segment())?;
        (self.is_being_demoted || engine.monotonic_ms() - checkpoint.sealed_at_ms > config.sync_replicas_timeout)
            .then_some(UNACKNOWLEDGED_WRITES_ERROR)
    }

    pub(super) fn count_good_replicas(&self, engine: &Engine) -> usize {
        let (now, max_lag_seconds) = (engine.monotonic_ms(), engine.config().min_replicas_max_lag);
        self.replicas
            .iter()
            .filter(|replica| replica.is_online() && (now - replica.last_activity_ms) / 1000 <= max_lag_seconds)
            .count()
    }

    /// Updates the replication restrictions that `engine` enforces, from the role and the state of the replicas.
    pub fn update_restrictions(&self, engine: &mut Engine) {
        let config = engine.config();
        let restrictions = match &self.primary_state {
            Some(primary_state) => ReplicationRestrictions {
                is_replica: true,
                is_stale: !primary_state.is_up() && !config.replica_serve_stale_data,
                write_rejection_error: config.replica_read_only.then_some(READ_ONLY_ERROR),
                commit_error: None,
            },
            None => {
                let has_acknowledged = |replica: &&Replica| replica.ack_offset.is_some();
                let has_too_few_replicas = self.replicas.iter().filter(has_acknowledged).count() < config.sync_replicas
                    || (config.min_replicas_max_lag > 0
                        && self.count_good_replicas(engine) < config.min_replicas_to_write);
                let write_rejection = has_too_few_replicas.then_some(TOO_FEW_REPLICAS_ERROR);
                ReplicationRestrictions {
                    is_replica: false,
                    is_stale: false,
                    write_rejection_error: write_rejection,
                    commit_error: self.get_commit_error(engine),
                }
            }
        };
        engine.set_replication_restrictions(restrictions);
    }
}

//! The state machines of the two sides of one migration attempt. They perform no IO and read no clock: each `now`
//! parameter is a monotonic time. An error is the reason that the attempt has failed.

use std::collections::VecDeque;

use super::task::{Progress, TaskState};
use crate::config::Config;
use crate::store::Millis;

/// The maximum time between two acknowledgements.
const ACK_INTERVAL_MS: Millis = 100;
/// The interval of the newlines that the source sends until the snapshot starts.
const KEEPALIVE_INTERVAL_MS: Millis = 1000;

/// The names of the two connections, in error messages.
pub const MAIN_CHANNEL: &str = "Main channel";
pub const SNAPSHOT_CHANNEL: &str = "RDB channel";

fn check_timeout(channel: &str, idle_ms: Millis, config: &Config) -> Result<(), String> {
    if idle_ms > config.repl_timeout * 1000 { Err(format!("{channel} - Connection timeout")) } else { Ok(()) }
}

#[derive(Debug, PartialEq, Eq)]
pub enum ImportAction {
    /// Acknowledge [`Progress::destination_offset`].
    SendAck,
    /// Claim the slots.
    TakeOver,
}

#[derive(Clone, Copy)]
struct SentAck {
    offset: u64,
    sent_at: Millis,
}

/// The destination's side, after the handshake has reached [`TaskState::AccumulateBuffer`].
pub struct ImportProtocol {
    last_activity_ms: Millis,
    /// The stream offset that had been received at the end of the snapshot.
    buffered_offset: u64,
    last_ack: Option<SentAck>,
    /// The acknowledgements that may have made the source pause writes, in order. The pause follows the first.
    handoff_acks: VecDeque<SentAck>,
}

impl ImportProtocol {
    pub fn new(now: Millis) -> Self {
        Self { last_activity_ms: now, buffered_offset: 0, last_ack: None, handoff_acks: VecDeque::new() }
    }

    /// Records that input has been received, or still waits to be applied.
    pub fn record_activity(&mut self, now: Millis) {
        self.last_activity_ms = now;
    }

    /// Handles `CLUSTER SYNCSLOTS SNAPSHOT-EOF`.
    pub fn end_snapshot(&mut self, progress: &mut Progress) -> Result<(), String> {
        if progress.state != TaskState::AccumulateBuffer {
            return Err("unexpected SNAPSHOT-EOF".to_owned());
        }
        progress.complete_snapshot(TaskState::StreamingBuffer);
        self.buffered_offset = progress.source_offset;
        Ok(())
    }

    /// Handles `CLUSTER SYNCSLOTS STREAM-EOF`.
    pub fn end_stream(&mut self, progress: &mut Progress) -> Result<(), String> {
        if self.handoff_acks.is_empty() {
            return Err("unexpected STREAM-EOF".to_owned());
        }
        progress.state = TaskState::Takeover;
        Ok(())
    }

    /// Returns the next action. `is_committed` is true if all the imported data is committed.
    pub fn poll(
        &mut self,
        progress: &mut Progress,
        is_committed: bool,
        config: &Config,
        now: Millis,
    ) -> Result<Option<ImportAction>, String> {
        let idle_ms = now - self.last_activity_ms;
        match progress.state {
            TaskState::InitSnapshotChannel | TaskState::AccumulateBuffer => {
                check_timeout(SNAPSHOT_CHANNEL, idle_ms, config).map(|()| None)
            }
            TaskState::StreamingBuffer | TaskState::WaitStreamEof => {
                if progress.destination_offset >= self.buffered_offset {
                    progress.state = TaskState::WaitStreamEof;
                }
                check_timeout(MAIN_CHANNEL, idle_ms, config)?;
                Ok(self.try_acknowledge(progress, config, now).then_some(ImportAction::SendAck))
            }
            // The source resumes writes at its timeout, and a later claim would lose them. The second half of that time
            // is reserved for saving the claim and sending it to the source.
            TaskState::Takeover => match now - self.handoff_acks[0].sent_at {
                pause_ms if pause_ms > config.cluster_slot_migration_write_pause_timeout / 2 => Err(format!(
                    "Takeover is too late: the source may have paused writes {pause_ms} ms ago, which is over half of \
                     cluster-slot-migration-write-pause-timeout"
                )),
                _ => Ok(is_committed.then_some(ImportAction::TakeOver)),
            },
            _ => check_timeout(MAIN_CHANNEL, idle_ms, config).map(|()| None),
        }
    }

    /// Returns true if an acknowledgement is due, and records it as sent.
    fn try_acknowledge(&mut self, progress: &Progress, config: &Config, now: Millis) -> bool {
        let ack = SentAck { offset: progress.destination_offset, sent_at: now };
        let has_advanced = self.last_ack.is_none_or(|last_ack| last_ack.offset != ack.offset);
        let min_interval_ms = if has_advanced { 1 } else { ACK_INTERVAL_MS };
        if self.last_ack.is_some_and(|last_ack| now - last_ack.sent_at < min_interval_ms) {
            return false;
        }
        self.last_ack = Some(ack);
        if has_advanced {
            // The source has not paused for an acknowledgement if it has since produced more than the maximum lag.
            let min_offset = progress.source_offset.saturating_sub(config.cluster_slot_migration_handoff_max_lag_bytes);
            while self.handoff_acks.pop_front_if(|earlier_ack| earlier_ack.offset < min_offset).is_some() {}
            self.handoff_acks.push_back(ack);
        }
        true
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum ExportAction {
    /// Send a newline on the snapshot channel.
    SendKeepalive,
    StartSnapshot,
    /// Append STREAM-EOF to the stream.
    EndStream,
}

/// The source's side, from [`TaskState::WaitSnapshotChannel`] on.
pub struct ExportProtocol {
    last_activity_ms: Millis,
    snapshot_started_ms: Millis,
    /// The time at which the destination reported that it had applied its buffered part of the stream.
    buffer_drained_ms: Option<Millis>,
    /// True if the last acknowledgement was within the maximum lag.
    has_caught_up: bool,
    paused_at_ms: Millis,
}

impl ExportProtocol {
    pub fn new(now: Millis) -> Self {
        Self {
            last_activity_ms: now,
            snapshot_started_ms: now,
            buffer_drained_ms: None,
            has_caught_up: false,
            paused_at_ms: 0,
        }
    }

    /// Records that the destination is reading the snapshot, or has read all of it that is encoded so far.
    pub fn record_activity(&mut self, now: Millis) {
        self.last_activity_ms = now;
    }

    /// Handles `CLUSTER SYNCSLOTS ACK`. `has_drained_buffer` is true if the reported state is `wait-stream-eof`.
    pub fn record_ack(
        &mut self,
        progress: &mut Progress,
        offset: u64,
        has_drained_buffer: bool,
        config: &Config,
        now: Millis,
    ) {
        progress.destination_offset = progress.destination_offset.max(offset);
        self.last_activity_ms = now;
        self.buffer_drained_ms = self.buffer_drained_ms.or(has_drained_buffer.then_some(now));
        self.has_caught_up = progress.is_snapshot_complete
            && progress.get_lag_bytes() <= config.cluster_slot_migration_handoff_max_lag_bytes;
    }

    pub fn get_pause_duration_ms(&self, now: Millis) -> Millis {
        now - self.paused_at_ms
    }

    /// Returns the next action. Writes must be paused in the states `Handoff` and `StreamEof`, and every write until
    /// the previous call must be in the stream.
    pub fn poll(
        &mut self,
        progress: &mut Progress,
        can_start_snapshot: bool,
        config: &Config,
        now: Millis,
    ) -> Result<Option<ExportAction>, String> {
        let (idle_ms, pause_timeout_ms) =
            (now - self.last_activity_ms, config.cluster_slot_migration_write_pause_timeout);
        match progress.state {
            TaskState::WaitSnapshotStart if can_start_snapshot => {
                (progress.state, self.snapshot_started_ms) = (TaskState::SendSnapshotAndStream, now);
                self.last_activity_ms = now;
                return Ok(Some(ExportAction::StartSnapshot));
            }
            TaskState::WaitSnapshotStart if idle_ms >= KEEPALIVE_INTERVAL_MS => {
                self.last_activity_ms = now;
                return Ok(Some(ExportAction::SendKeepalive));
            }
            TaskState::SendStream if self.has_caught_up => {
                (progress.state, self.paused_at_ms) = (TaskState::Handoff, now)
            }
            TaskState::SendStream => {
                check_timeout(MAIN_CHANNEL, idle_ms, config)?;
                self.check_drain_timeout(config, now)?;
            }
            TaskState::Handoff | TaskState::StreamEof if self.get_pause_duration_ms(now) >= pause_timeout_ms => {
                return Err(format!(
                    "Write pause timeout during slot handoff: destination did not take ownership within \
                     {pause_timeout_ms} ms."
                ));
            }
            TaskState::Handoff => {
                progress.state = TaskState::StreamEof;
                return Ok(Some(ExportAction::EndStream));
            }
            TaskState::StreamEof => {}
            _ => check_timeout(SNAPSHOT_CHANNEL, idle_ms, config)?,
        }
        Ok(None)
    }

    /// Fails if the destination applies the stream no faster than the source produces it.
    fn check_drain_timeout(&self, config: &Config, now: Millis) -> Result<(), String> {
        let Some(drained_ms) = self.buffer_drained_ms else { return Ok(()) };
        let timeout_ms =
            config.cluster_slot_migration_sync_buffer_drain_timeout.max(2 * (drained_ms - self.snapshot_started_ms));
        if now - drained_ms > timeout_ms { Err("Sync buffer drain timeout".to_owned()) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAX_LAG_BYTES: u64 = 1 << 20;

    /// Returns an import that has applied its snapshot at time 0, with `buffered_bytes` of the stream received.
    fn start_import(buffered_bytes: u64) -> (ImportProtocol, Progress) {
        let mut protocol = ImportProtocol::new(0);
        let mut progress =
            Progress { state: TaskState::AccumulateBuffer, source_offset: buffered_bytes, ..Progress::default() };
        assert!(protocol.end_stream(&mut progress).is_err());
        protocol.end_snapshot(&mut progress).unwrap();
        (protocol, progress)
    }

    /// Returns an export that has sent its snapshot at time 0, and `stream_bytes` of the stream.
    fn start_export(stream_bytes: u64) -> (ExportProtocol, Progress) {
        let mut progress = Progress { source_offset: stream_bytes, ..Progress::default() };
        progress.complete_snapshot(TaskState::SendStream);
        (ExportProtocol::new(0), progress)
    }

    #[test]
    fn import_acknowledges_progress_and_takes_over_once_committed() {
        let ((mut protocol, mut progress), config) = (start_import(10), Config::default());
        for (now, offset, is_ack_expected, expected_state) in [
            (0, 0, true, TaskState::StreamingBuffer),
            (0, 5, false, TaskState::StreamingBuffer),
            (1, 10, true, TaskState::WaitStreamEof),
            (100, 10, false, TaskState::WaitStreamEof),
            (101, 10, true, TaskState::WaitStreamEof),
        ] {
            progress.destination_offset = offset;
            let action = protocol.poll(&mut progress, true, &config, now).unwrap();
            assert_eq!((action.is_some(), progress.state), (is_ack_expected, expected_state), "at {now}");
        }
        protocol.end_stream(&mut progress).unwrap();
        assert_eq!(protocol.poll(&mut progress, false, &config, 102), Ok(None));
        assert_eq!(protocol.poll(&mut progress, true, &config, 103), Ok(Some(ImportAction::TakeOver)));
    }

    #[test]
    fn takeover_deadline_starts_at_the_first_ack_that_can_cause_the_pause() {
        let ((mut protocol, mut progress), config) = (start_import(3 * MAX_LAG_BYTES), Config::default());
        for (now, offset) in [(0, 0), (20_000, 2 * MAX_LAG_BYTES), (21_000, 3 * MAX_LAG_BYTES)] {
            progress.destination_offset = offset;
            assert_eq!(protocol.poll(&mut progress, true, &config, now), Ok(Some(ImportAction::SendAck)));
        }
        protocol.end_stream(&mut progress).unwrap();
        assert_eq!(protocol.poll(&mut progress, true, &config, 25_000), Ok(Some(ImportAction::TakeOver)));
        assert!(protocol.poll(&mut progress, true, &config, 25_001).unwrap_err().starts_with("Takeover is too late"));
    }

    #[test]
    fn both_sides_fail_after_repl_timeout_without_activity() {
        let (config, expected) = (Config::default(), "Main channel - Connection timeout");
        let ((mut import, mut import_progress), (mut export, mut export_progress)) = (start_import(0), start_export(0));
        import.record_activity(5);
        export.record_activity(5);
        assert!(import.poll(&mut import_progress, true, &config, 60_005).is_ok());
        assert!(export.poll(&mut export_progress, true, &config, 60_005).is_ok());
        assert_eq!(import.poll(&mut import_progress, true, &config, 60_006).unwrap_err(), expected);
        assert_eq!(export.poll(&mut export_progress, true, &config, 60_006).unwrap_err(), expected);
    }

    #[test]
    fn export_sends_keepalives_until_its_snapshot_can_start() {
        let (mut protocol, config) = (ExportProtocol::new(0), Config::default());
        let mut progress = Progress { state: TaskState::WaitSnapshotStart, ..Progress::default() };
        let actions = [(999, false), (70_000, false), (70_001, true)]
            .map(|(now, can_start)| protocol.poll(&mut progress, can_start, &config, now).unwrap());
        assert_eq!(actions, [None, Some(ExportAction::SendKeepalive), Some(ExportAction::StartSnapshot)]);
    }

    #[test]
    fn export_pauses_within_the_maximum_lag_and_for_at_most_the_timeout() {
        let ((mut protocol, mut progress), config) = (start_export(MAX_LAG_BYTES + 1), Config::default());
        for (offset, expected_state) in [(0, TaskState::SendStream), (1, TaskState::Handoff)] {
            protocol.record_ack(&mut progress, offset, false, &config, 7);
            assert_eq!((protocol.poll(&mut progress, true, &config, 7), progress.state), (Ok(None), expected_state));
        }
        assert_eq!(protocol.poll(&mut progress, true, &config, 8), Ok(Some(ExportAction::EndStream)));
        assert_eq!(protocol.poll(&mut progress, true, &config, 10_006), Ok(None));
        assert!(protocol.poll(&mut progress, true, &config, 10_007).unwrap_err().starts_with("Write pause timeout"));
    }

    #[test]
    fn export_fails_if_the_destination_never_catches_up() {
        let ((mut protocol, mut progress), config) = (start_export(2 * MAX_LAG_BYTES), Config::default());
        let results = [40_000, 120_000, 120_001].map(|now| {
            protocol.record_ack(&mut progress, 0, true, &config, now);
            protocol.poll(&mut progress, true, &config, now)
        });
        assert_eq!(results, [Ok(None), Ok(None), Err("Sync buffer drain timeout".to_owned())]);
    }
}

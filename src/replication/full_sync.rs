//! Full sync on the primary: all waiting replicas that need the same RDB format share one snapshot.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::Replication;
use super::history::generate_replication_id;
use super::replicas::{Replica, ReplicaState};
use super::spool::SpoolGuard;
use super::spool_io::{SPILL_DELAY, SpoolWriter};
use crate::engine::Engine;
use crate::persistence::rdb::{RdbWriter, WriteOptions};
use crate::persistence::{AuxFields, Persistence, ReplicationPosition, SnapshotDestination};
use crate::rdb::RdbVersion;
use crate::scripting::functions::Functions;

struct FullSyncDestination {
    writer: SpoolWriter,
    position: ReplicationPosition,
    uses_valkey_format: bool,
}

impl SnapshotDestination for FullSyncDestination {
    type Sink = SpoolWriter;
    type Output = ();

    fn is_for_valkey(&self) -> bool {
        self.uses_valkey_format
    }

    fn open_sink(&mut self, aux_fields: &mut AuxFields) -> io::Result<SpoolWriter> {
        aux_fields.extend(self.position.to_aux_fields());
        Ok(self.writer.clone())
    }

    fn close_sink(&mut self, sink: SpoolWriter) -> io::Result<()> {
        sink.close_spools(Ok(()));
        Ok(())
    }
}

impl Drop for FullSyncDestination {
    fn drop(&mut self) {
        self.writer.close_spools(Err("the full sync snapshot was cancelled".to_owned()));
    }
}

/// Encodes an RDB file with no keys, and with the function libraries if `with_functions` is set.
fn encode_keyless_snapshot(functions: &Functions, with_functions: bool) -> io::Result<Vec<u8>> {
    let mut writer = RdbWriter::new(
        Vec::new(),
        RdbVersion::PORTABLE,
        WriteOptions { is_compression_enabled: true, is_checksum_enabled: true },
    )?;
    functions
        .get_library_sources()
        .iter()
        .filter(|_| with_functions)
        .try_for_each(|source| writer.write_function(source))?;
    writer.finish()
}

impl Replication {
    /// Returns the replication position of a full sync that starts now. Creates the backlog if there is none.
    fn prepare_sync_position(&mut self) -> ReplicationPosition {
        if self.history.backlog.is_none() {
            self.history.reset_to(generate_replication_id(), self.history.offset);
        }
        self.get_position().expect("the backlog exists")
    }

    /// Serves the replicas that sent `REPLCONF rdb-filter-only`. Their RDB files have no keys, so no snapshot is
    /// needed.
    fn serve_filtered_replicas(&mut self, engine: &mut Engine) {
        let is_filtered_and_waiting = |replica: &Replica| {
            matches!(replica.state, ReplicaState::WaitingForSnapshot)
                && replica.options.filter_includes_functions.is_some()
        };
        while let Some(index) = self.replicas.iter().position(is_filtered_and_waiting) {
            let (position, replica) = (self.prepare_sync_position(), &mut self.replicas[index]);
            let snapshot =
                encode_keyless_snapshot(&self.functions, replica.options.filter_includes_functions == Some(true));
            replica.send_filtered_snapshot(position, snapshot.expect("writing to memory cannot fail"));
            // The stream must begin with a SELECT.
            engine.keyspace.change_log.reset_selected_db();
        }
    }

    /// Starts a snapshot for the waiting replicas once `repl-diskless-sync-delay` has elapsed. The change log must have
    /// just been sealed.
    pub fn start_full_sync(&mut self, engine: &mut Engine, persistence: &mut Persistence) {
        if !self.replicas.iter().any(|replica| matches!(replica.state, ReplicaState::SendingSnapshot { .. })) {
            self.full_sync_snapshot.take().inspect(|snapshot_job| snapshot_job.cancel());
        }
        self.serve_filtered_replicas(engine);
        let (config, now) = (engine.config(), engine.monotonic_ms());
        let is_waiting = |replica: &Replica| matches!(replica.state, ReplicaState::WaitingForSnapshot);
        let Some(first_waiting_replica) = self.replicas.iter().find(|replica| is_waiting(replica)) else { return };
        if persistence.is_snapshot_in_progress()
            || now - first_waiting_replica.last_activity_ms < config.repl_diskless_sync_delay * 1000
        {
            return;
        }
        let (uses_valkey_format, mut spools) = (first_waiting_replica.options.uses_valkey_format, Vec::new());
        let position = self.prepare_sync_position();
        for replica in
            self.replicas.iter_mut().filter(|it| is_waiting(it) && it.options.uses_valkey_format == uses_valkey_format)
        {
            tracing::info!("Starting BGSAVE for SYNC with replica {}", replica.address);
            let create_spool = || SpoolGuard::new(&self.disk_io, config);
            let (snapshot_spool, command_spool) = (create_spool(), create_spool());
            // Without an EOF marker, nothing can be sent until the snapshot length is known, so the spool spills
            // without delay.
            spools.push((
                Arc::clone(&snapshot_spool.0),
                if replica.options.supports_eof_marker { SPILL_DELAY } else { Duration::ZERO },
            ));
            replica.start_full_sync(position, snapshot_spool, command_spool, now);
        }
        let writer = SpoolWriter::new(spools, Duration::from_secs(config.repl_timeout as u64));
        self.full_sync_snapshot =
            Some(persistence.start_snapshot(engine, FullSyncDestination { writer, position, uses_valkey_format }));
    }
}

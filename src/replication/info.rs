//! The replication fields of INFO and the ROLE reply, in the format that Sentinel and other tools parse.

use std::sync::atomic::Ordering;

use super::Replication;
use super::primary_link::{LinkPhase, PrimaryState};
use super::replicas::{Replica, ReplicaState};
use crate::engine::{Engine, InfoBuilder};
use crate::persistence::ReplicationId;
use crate::protocol::Reply;

impl Replication {
    /// Writes the replication fields of INFO section `section` to `info`.
    pub fn write_info_section(&self, engine: &Engine, section: &str, info: &mut InfoBuilder) {
        let stats = &self.stats;
        match section {
            "replication" => self.write_info_replication(engine, info),
            "stats" => {
                info.write_field("total_net_repl_input_bytes", stats.input_bytes);
                info.write_field("total_net_repl_output_bytes", stats.output_bytes);
                info.write_field("sync_full", stats.full_sync_count);
                info.write_field("sync_partial_ok", stats.partial_resync_count);
                info.write_field("sync_partial_err", stats.rejected_partial_resync_count);
            }
            "memory" => {
                let get_output_bytes =
                    |replica: &Replica| engine.clients.get(replica.client).map_or(0, |it| it.buffer_sizes.output_bytes);
                let shared_output_bytes = self.replicas.iter().map(get_output_bytes).max().unwrap_or(0);
                let buffered_bytes =
                    shared_output_bytes + self.replicas.iter().map(Replica::get_spool_memory_bytes).max().unwrap_or(0);
                info.write_field("mem_replication_backlog", self.backlog_len());
                info.write_field("mem_clients_slaves", buffered_bytes);
                info.write_field("mem_total_replication_buffers", self.backlog_len() + buffered_bytes);
            }
            _ => {}
        }
    }

    /// Returns the bytes received from the primary and the bytes sent to replicas.
    pub fn get_network_bytes(&self) -> [u64; 2] {
        [self.stats.input_bytes, self.stats.output_bytes]
    }

    fn backlog_len(&self) -> usize {
        self.history.backlog.as_ref().map_or(0, |backlog| backlog.len())
    }

    fn write_info_replication(&self, engine: &Engine, info: &mut InfoBuilder) {
        let (config, history) = (engine.config(), &self.history);
        info.write_field("role", if self.primary_state.is_some() { "slave" } else { "master" });
        self.primary_state.iter().for_each(|primary_state| self.write_info_primary_link(engine, primary_state, info));
        info.write_field("connected_slaves", self.replicas.len());
        if config.min_replicas_to_write > 0 && config.min_replicas_max_lag > 0 {
            info.write_field("min_slaves_good_slaves", self.count_good_replicas(engine));
        }
        for (index, replica) in self.replicas.iter().enumerate() {
            let state = match replica.state {
                ReplicaState::WaitingForSnapshot | ReplicaState::SendingSnapshot { has_sent_header: false, .. } => {
                    "wait_bgsave"
                }
                ReplicaState::SendingSnapshot { .. } | ReplicaState::WaitingForAck(_) | ReplicaState::Closing => {
                    "send_bulk"
                }
                ReplicaState::CatchingUp(_) | ReplicaState::Streaming => "online",
            };
            let (address, offset) = (&replica.address, replica.ack_offset.unwrap_or(0));
            let lag_seconds = if replica.ack_offset.is_some() {
                (engine.monotonic_ms() - replica.last_activity_ms) / 1000
            } else {
                0
            };
            let thread_index = engine.clients.get(replica.client).map_or(0, |client| client.connection.thread_index);
            let value = format_args!(
                "ip={},port={},state={state},offset={offset},lag={lag_seconds},io-thread={thread_index}",
                address.host, address.port
            );
            info.write_field(format_args!("slave{index}"), value);
        }
        info.write_field("master_failover_state", self.get_failover_state());
        self.failover_error.iter().for_each(|reason| info.write_field("master_failover_error", reason));
        info.write_field("master_replid", history.id);
        info.write_field("master_replid2", history.previous_id.map_or(ReplicationId([b'0'; 40]), |(id, _)| id));
        info.write_field("master_repl_offset", history.offset);
        info.write_field("second_repl_offset", history.previous_id.map_or(-1, |(_, end_offset)| end_offset as i64 + 1));
        info.write_field("repl_backlog_active", u8::from(history.backlog.is_some()));
        info.write_field("repl_backlog_size", config.repl_backlog_size);
        let first_byte_offset = history.backlog.as_ref().map_or(0, |backlog| history.offset + 1 - backlog.len() as u64);
        info.write_field("repl_backlog_first_byte_offset", first_byte_offset);
        info.write_field("repl_backlog_histlen", self.backlog_len());
    }

    fn write_info_primary_link(&self, engine: &Engine, primary_state: &PrimaryState, info: &mut InfoBuilder) {
        let (config, get_seconds_since) = (engine.config(), |time_ms: i64| (engine.monotonic_ms() - time_ms) / 1000);
        info.write_field("master_host", &primary_state.address.host);
        info.write_field("master_port", primary_state.address.port);
        info.write_field("master_link_status", if primary_state.is_up() { "up" } else { "down" });
        info.write_field(
            "master_last_io_seconds_ago",
            if primary_state.is_up() { get_seconds_since(primary_state.last_io_ms) } else { -1 },
        );
        info.write_field(
            "master_sync_in_progress",
            u8::from(matches!(primary_state.phase(), Some(LinkPhase::ReceivingSnapshot(_)))),
        );
        info.write_field("slave_read_repl_offset", self.history.offset);
        info.write_field("slave_repl_offset", self.history.offset);
        let link_stats = &primary_state.link_stats;
        info.write_field("master_current_sync_attempts", link_stats.current_attempt_count);
        info.write_field("master_total_sync_attempts", link_stats.total_attempt_count);
        if let (Some(LinkPhase::ReceivingSnapshot(snapshot_len)), Some(link)) =
            (primary_state.phase(), &primary_state.link)
        {
            let loaded_bytes = link.shared_state.load_progress.loaded_bytes.load(Ordering::Relaxed);
            info.write_field("master_sync_total_bytes", snapshot_len.unwrap_or(0));
            info.write_field("master_sync_read_bytes", loaded_bytes);
            if let Some(total_bytes @ 1..) = snapshot_len {
                let percentage = 100.0 * loaded_bytes as f64 / total_bytes as f64;
                info.write_field("master_sync_left_bytes", total_bytes.saturating_sub(loaded_bytes));
                info.write_field("master_sync_perc", format_args!("{percentage:.2}"));
            }
            info.write_field("master_sync_last_io_seconds_ago", get_seconds_since(primary_state.last_io_ms));
        }
        let mut total_down_ms = link_stats.total_down_ms;
        if primary_state.is_up() {
            info.write_field("master_link_up_since_seconds", get_seconds_since(link_stats.synced_at_ms));
        } else {
            info.write_field("master_link_down_since_seconds", primary_state.last_up_ms.map_or(-1, get_seconds_since));
            total_down_ms += primary_state.last_up_ms.map_or(0, |last_up_ms| engine.monotonic_ms() - last_up_ms);
        }
        info.write_field("total_disconnect_time_sec", total_down_ms / 1000);
        info.write_field("last_successful_sync_duration_ms", link_stats.full_sync_duration_ms.unwrap_or(-1));
        // The stream follows the snapshot on the same connection, so none of it is buffered during a full sync.
        info.write_field("replica_full_sync_buffer_size", 0);
        info.write_field("replica_full_sync_buffer_peak", 0);
        primary_state.last_error.iter().for_each(|reason| info.write_field("master_link_error", reason));
        info.write_field("master_link_stopped", u8::from(primary_state.is_stopped));
        // Sentinel must not promote a replica whose replication has stopped.
        info.write_field("slave_priority", if primary_state.is_stopped { 0 } else { config.replica_priority });
        info.write_field("slave_read_only", u8::from(config.replica_read_only));
        info.write_field("replica_announced", u8::from(config.replica_announced));
    }

    /// Writes the reply to ROLE.
    pub fn write_role_reply(&self, reply: &mut Reply) {
        let Some(primary_state) = &self.primary_state else {
            reply.write_array_len(3);
            reply.write_bulk("master");
            reply.write_integer(self.history.offset as i64);
            let online_replicas = Vec::from_iter(self.replicas.iter().filter(|replica| replica.is_online()));
            reply.write_array_len(online_replicas.len());
            for Replica { address, ack_offset, .. } in online_replicas {
                reply.write_bulk_array([
                    address.host.as_str(),
                    &address.port.to_string(),
                    &ack_offset.unwrap_or(0).to_string(),
                ]);
            }
            return;
        };
        reply.write_array_len(5);
        reply.write_bulk("slave");
        reply.write_bulk(primary_state.address.host.as_str());
        reply.write_integer(primary_state.address.port.into());
        reply.write_bulk(match primary_state.phase() {
            None => "connect",
            Some(LinkPhase::Connecting) => "connecting",
            Some(LinkPhase::Handshake) => "handshake",
            Some(LinkPhase::ReceivingSnapshot(_)) => "sync",
            Some(LinkPhase::Up) => "connected",
        });
        reply.write_integer(if primary_state.is_up() { self.history.offset as i64 } else { -1 });
    }
}

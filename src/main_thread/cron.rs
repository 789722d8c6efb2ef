//! Periodic tasks that the main thread runs `hz` times per second (Redis's `serverCron`).

use std::time::Duration;

use super::MainLoopContext;
use crate::engine::{ClientFlags, Engine};
use crate::io_threads::MainThreadLoad;
use crate::statistics::{MainLoopStats, Phase};

const MAX_HZ: u32 = 500;
/// `dynamic-hz` raises the frequency until one run checks at most this many clients.
const MAX_CLIENTS_PER_RUN: usize = 200;

impl MainLoopContext<'_> {
    /// Returns the time until the next run.
    pub(super) fn run_cron(&mut self, engine: &mut Engine) -> Duration {
        if engine.debug_settings.is_cron_paused() {
            return Duration::from_secs(1) / self.state.hz;
        }
        engine.update_clock(self);
        // First, because the frequency determines how many clients this run checks.
        self.state.hz = compute_hz(engine);
        self.disconnect_idle_clients(engine);
        self.state.migrate_sockets.close_idle_connections();
        self.run_cluster(engine, true);
        // This only starts the expiry cycle; its slices run between commands.
        self.state.is_expire_cycle_active |= engine.keyspace.get_min_expires_at() < engine.keyspace.now;
        self.state.subsystems.persistence.borrow_mut().cron(engine);
        self.state.subsystems.replication.borrow_mut().run_cron(engine);
        let hz = self.state.hz;
        crate::modules::run_cron(engine, self, hz);
        self.sample_statistics(engine);
        self.rebalance_connections();
        Duration::from_secs(1) / self.state.hz
    }

    fn sample_statistics(&mut self, engine: &Engine) {
        let state = &mut *self.state;
        if state.statistics.should_sample() {
            state.statistics.update_peak_memory(engine.keyspace.now);
            state.statistics.record_sample(
                engine.diagnostics.stats().total_commands(),
                state.subsystems.replication.borrow().get_network_bytes(),
                state.io_pool.get_total_traffic(),
                state.io_pool.thread_stats(),
            );
        }
    }

    fn rebalance_connections(&mut self) {
        let MainLoopStats { phase_timer, batches, .. } = &self.state.statistics;
        let main_load = MainThreadLoad {
            busy_time: phase_timer.get_busy_time(),
            socket_read_time: phase_timer.get_phase_time(Phase::Sockets),
            command_count: batches.command_count,
            is_snapshot_in_progress: self.state.subsystems.persistence.borrow().is_snapshot_in_progress(),
        };
        self.state.io_pool.rebalance_connections(self.event_loop, main_load);
    }

    /// Checks each client against the `timeout` setting about once per second.
    fn disconnect_idle_clients(&mut self, engine: &mut Engine) {
        let (timeout_ms, slot_count) = (i64::from(engine.config().timeout) * 1000, engine.clients.slot_count());
        if timeout_ms == 0 {
            return;
        }
        for _ in 0..slot_count.div_ceil(self.state.hz as usize) {
            self.state.client_cursor = (self.state.client_cursor + 1) % slot_count;
            if let Some((client_id, client)) = engine.clients.get_by_slot(self.state.client_cursor)
                && !client.flags.intersects(ClientFlags::NO_IDLE_TIMEOUT)
                && engine.monotonic_ms() - client.last_active_at > timeout_ms
            {
                tracing::debug!("Closing idle client {}", client.address);
                engine.disconnect_client(client_id);
            }
        }
    }
}

fn compute_hz(engine: &Engine) -> u32 {
    let mut hz = engine.config().hz;
    while engine.config().dynamic_hz && hz < MAX_HZ && engine.clients.len() / hz as usize > MAX_CLIENTS_PER_RUN {
        hz = (hz * 2).min(MAX_HZ);
    }
    hz
}

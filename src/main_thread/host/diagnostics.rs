//! Collects the fields of INFO that the engine does not own.

use std::env;

use crate::bio::JobKind;
use crate::cluster::ClusterDriver;
use crate::engine::{Engine, HostDiagnostics, InfoBuilder, ProcessCpuTime};
use crate::io_threads::TrafficStats;
use crate::main_thread::{MainLoopContext, MainLoopState, admission};
use crate::process::{cpu, memory, supervisor};
use crate::statistics::{MainLoopStats, Phase};
use crate::store::allocator;

impl HostDiagnostics for MainLoopContext<'_> {
    fn write_info_section(&mut self, engine: &Engine, section: &str, info: &mut InfoBuilder) {
        self.state.subsystems.replication.borrow().write_info_section(engine, section, info);
        match section {
            "server" => self.write_info_server(engine, info),
            "memory" => self.write_info_memory(engine, info),
            "persistence" => self.state.subsystems.persistence.borrow().write_info(engine, info),
            "stats" => self.write_info_stats(info),
            "cpu" => {
                cpu::write_info_cpu(info);
                let busy_time = self.state.statistics.phase_timer.get_busy_time();
                info.write_seconds_field("used_active_time_main_thread", busy_time.as_micros() as u64);
            }
            "clients" => info.write_field("connected_priority_clients", admission::count_priority_clients(engine)),
            "debug" => self.write_info_debug(info),
            "threads" => self.write_info_threads(info),
            _ => {}
        }
        self.state.resident_memory.write_info_fields(engine, section, info);
        ClusterDriver::write_info_fields(self.state.cluster_driver.as_ref(), section, info);
    }

    fn connection_buffer_bytes(&self) -> usize {
        crate::io_threads::get_total_buffer_bytes()
    }

    fn get_process_cpu_time(&self) -> ProcessCpuTime {
        cpu::get_process_cpu_time()
    }

    fn get_thread_cpu_us(&self) -> u64 {
        cpu::get_thread_cpu_us()
    }

    fn reset_stats(&mut self) {
        self.state.statistics = Default::default();
        self.state.subsystems.replication.borrow_mut().reset_stats();
        self.state.subsystems.persistence.borrow_mut().reset_stats();
        self.state.io_pool.reset_stats();
    }
}

impl MainLoopContext<'_> {
    fn write_info_server(&self, engine: &Engine, info: &mut InfoBuilder) {
        let uptime_seconds = self.state.started_at.elapsed().as_secs();
        info.write_field("os", format_args!("{} {}", env::consts::OS, env::consts::ARCH));
        info.write_field("arch_bits", usize::BITS);
        info.write_field("monotonic_clock", "POSIX clock_gettime");
        info.write_field("multiplexing_api", self.event_loop.backend().name());
        info.write_field("process_id", std::process::id());
        info.write_field(
            "process_supervised",
            if supervisor::is_supervised(engine.config()) { "systemd" } else { "no" },
        );
        info.write_field("run_id", &self.state.run_id);
        info.write_field("uptime_in_seconds", uptime_seconds);
        info.write_field("uptime_in_days", uptime_seconds / (24 * 60 * 60));
        info.write_field("hz", self.state.hz);
        info.write_field("lru_clock", (engine.keyspace.now / 1000) & 0xff_ffff);
        info.write_field("executable", env::current_exe().unwrap_or_default().display());
        info.write_field("config_file", engine.config().file.clone().unwrap_or_default().display());
        info.write_field("io_threads_active", u8::from(self.state.io_pool.has_serving_io_threads()));
        self.state.listeners.write_info_fields(info);
    }

    fn write_info_memory(&mut self, engine: &Engine, info: &mut InfoBuilder) {
        let (usage, statistics) = (allocator::read_stats(), &mut self.state.statistics);
        let (used_bytes, startup_bytes) =
            (statistics.update_peak_memory(engine.keyspace.now), self.state.startup_memory_bytes);
        let table_bytes: usize = engine.keyspace.databases().iter().map(|db| db.table().allocated_bytes()).sum();
        let (overhead_bytes, (peak_bytes, peak_time_ms)) =
            (used_bytes.min(startup_bytes + table_bytes + allocator::get_exempt_bytes()), statistics.peak_memory);
        let format_ratio =
            |numerator: usize, denominator: usize| format!("{:.2}", numerator as f64 / denominator.max(1) as f64);
        let rss_bytes = memory::read_resident_size().map_or(usage.resident, |rss_bytes| rss_bytes.total_bytes);
        info.write_size_field("used_memory_rss", rss_bytes);
        info.write_size_field("used_memory_peak", peak_bytes);
        info.write_field("used_memory_peak_time", peak_time_ms / 1000);
        info.write_field("used_memory_peak_perc", format_ratio(100 * used_bytes, peak_bytes) + "%");
        info.write_field("used_memory_overhead", overhead_bytes);
        info.write_field("used_memory_startup", startup_bytes);
        info.write_field("used_memory_dataset", used_bytes - overhead_bytes);
        info.write_field(
            "used_memory_dataset_perc",
            format_ratio(100 * (used_bytes - overhead_bytes), used_bytes.saturating_sub(startup_bytes)) + "%",
        );
        info.write_size_field("total_system_memory", memory::get_system_memory_bytes());
        info.write_field("allocator_allocated", usage.allocated);
        info.write_field("allocator_active", usage.active);
        info.write_field("allocator_resident", usage.resident);
        info.write_field("allocator_muzzy", allocator::get_muzzy_bytes());
        info.write_field("allocator_frag_ratio", format_ratio(usage.active, usage.allocated));
        info.write_field("allocator_frag_bytes", usage.fragmentation_bytes());
        info.write_field("allocator_rss_ratio", format_ratio(usage.resident, usage.active));
        info.write_field("allocator_rss_bytes", usage.resident.saturating_sub(usage.active));
        info.write_field("rss_overhead_ratio", format_ratio(rss_bytes, usage.resident));
        info.write_field("rss_overhead_bytes", rss_bytes as i64 - usage.resident as i64);
        info.write_field("mem_fragmentation_ratio", format_ratio(rss_bytes, used_bytes));
        info.write_field("mem_fragmentation_bytes", rss_bytes as i64 - used_bytes as i64);
        info.write_field("mem_aof_buffer", self.state.subsystems.persistence.borrow().unwritten_bytes());
        info.write_field("mem_allocator", "jemalloc");
        let pending_lazy_free_count =
            engine.diagnostics.lazy_free_stats().submitted_count - engine.diagnostics.lazy_free_stats().completed_count;
        info.write_field(
            "lazyfree_pending_objects",
            pending_lazy_free_count + engine.keyspace.lazy_free_queue.value_count,
        );
        info.write_field("lazyfreed_objects", statistics.lazy_freed_count);
    }

    fn write_info_stats(&self, info: &mut InfoBuilder) {
        let (traffic, statistics) = (self.state.io_pool.get_total_traffic(), &self.state.statistics);
        let format_kilobytes = |rate: f64| format!("{:.2}", rate / 1024.0);
        info.write_field(
            "instantaneous_ops_per_sec",
            statistics.get_rate_per_second(|sample| sample.command_count).round(),
        );
        info.write_field(
            "instantaneous_input_kbps",
            format_kilobytes(statistics.get_rate_per_second(|sample| sample.traffic.bytes_read)),
        );
        info.write_field(
            "instantaneous_output_kbps",
            format_kilobytes(statistics.get_rate_per_second(|sample| sample.traffic.bytes_written)),
        );
        info.write_field(
            "instantaneous_input_repl_kbps",
            format_kilobytes(statistics.get_rate_per_second(|sample| sample.replication_bytes[0])),
        );
        info.write_field(
            "instantaneous_output_repl_kbps",
            format_kilobytes(statistics.get_rate_per_second(|sample| sample.replication_bytes[1])),
        );
        info.write_field("total_net_input_bytes", traffic.bytes_read);
        info.write_field("total_net_output_bytes", traffic.bytes_written);
        info.write_field("total_reads_processed", traffic.read_count);
        info.write_field("total_writes_processed", traffic.write_count);
        info.write_field("migrate_cached_sockets", self.state.migrate_sockets.connection_count());
        let (main_traffic, phase_timer) = (self.state.io_pool.thread_stats()[0].traffic(), &statistics.phase_timer);
        info.write_field("io_threaded_reads_processed", traffic.read_count - main_traffic.read_count);
        info.write_field("io_threaded_writes_processed", traffic.write_count - main_traffic.write_count);
        // The server does not fork for persistence.
        info.write_field("latest_fork_usec", 0);
        info.write_field("total_forks", 0);
        statistics.batches.write_info_stats(info);
        info.write_field("rejected_priority_connections", statistics.rejected_priority_connection_count);
        info.write_field("expired_time_cap_reached_count", statistics.exhausted_expiry_slice_count);
        info.write_field("expire_cycle_cpu_milliseconds", phase_timer.get_phase_time(Phase::Expiry).as_millis());
        info.write_field("total_active_defrag_time", phase_timer.get_phase_time(Phase::Defrag).as_millis());
        info.write_field("eventloop_cycles", phase_timer.tick_count);
        info.write_field("eventloop_duration_sum", phase_timer.get_busy_time().as_micros());
        info.write_field("eventloop_duration_cmd_sum", phase_timer.get_phase_time(Phase::Commands).as_micros());
        let ticks_per_second = statistics.get_rate_per_second(|sample| sample.tick_count);
        info.write_field("instantaneous_eventloop_cycles_per_sec", ticks_per_second.round());
        info.write_field(
            "instantaneous_eventloop_duration_usec",
            (statistics.get_rate_per_second(|it| it.busy_us[0]) / ticks_per_second.max(1.0)).round(),
        );
    }

    fn write_info_debug(&self, info: &mut InfoBuilder) {
        let MainLoopStats { phase_timer, batches, .. } = &self.state.statistics;
        let sum_phase_times =
            |phases: &[Phase]| phases.iter().map(|&phase| phase_timer.get_phase_time(phase).as_micros()).sum::<u128>();
        info.write_field("eventloop_duration_aof_sum", sum_phase_times(&[Phase::Propagation]));
        info.write_field("eventloop_duration_cron_sum", sum_phase_times(&[Phase::Cron, Phase::Expiry, Phase::Defrag]));
        info.write_field("eventloop_duration_max", phase_timer.get_max_tick_duration().as_micros());
        info.write_field("eventloop_cmd_per_cycle_max", batches.max_tick_command_count);
    }

    fn write_info_threads(&self, info: &mut InfoBuilder) {
        let MainLoopState { io_pool, statistics, notifier, bio, .. } = &*self.state;
        for (thread_index, (stats, busy_us)) in
            io_pool.thread_stats().iter().zip(statistics.get_busy_us(io_pool.thread_stats())).enumerate()
        {
            let (clients, TrafficStats { read_count: reads, write_count: writes, .. }) =
                (stats.connection_count(), stats.traffic());
            let busy_us_per_second =
                statistics.get_rate_per_second(|it| it.busy_us.get(thread_index).copied().unwrap_or(0));
            let busy_percent = (busy_us_per_second / 1e4).min(100.0);
            let wakeups = if thread_index == 0 { notifier.wakeup_count() } else { stats.wakeup_count() };
            let load_fields = format_args!("busy_perc={busy_percent:.1},busy_usec={busy_us},wakeups={wakeups}");
            info.write_field(
                format_args!("io_thread_{thread_index}"),
                format_args!("clients={clients},reads={reads},writes={writes},{load_fields}"),
            );
        }
        info.write_field("migrated_connections", io_pool.migrated_connection_count());
        let batch_stats = &statistics.batches;
        info.write_field("batches", batch_stats.batch_count);
        info.write_field("batch_commands", batch_stats.command_count);
        info.write_field(
            "batch_commands_avg",
            format_args!("{:.1}", batch_stats.command_count as f64 / batch_stats.batch_count.max(1) as f64),
        );
        info.write_field("batch_commands_max", batch_stats.max_command_count);
        statistics.phase_timer.write_info_fields(info);
        JobKind::ALL.iter().for_each(|&kind| {
            info.write_field(kind.thread_name(), format_args!("pending={}", bio.pending_job_count(kind)))
        });
    }
}

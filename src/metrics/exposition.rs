//! Converts INFO to the Prometheus text format, with the metric names of redis_exporter. Metrics that Redis lacks have
//! the prefix `ternkv_`.

use std::collections::BTreeMap;
use std::fmt::Write;

/// Maps INFO field names to their values.
pub type InfoFields<'a> = BTreeMap<&'a str, &'a str>;

/// Pairs of an INFO field name and its metric name.
type MetricMappings = &'static [(&'static str, &'static str)];

/// Fields exported as `redis_<field>`.
const SAME_NAME_FIELDS: &str = "uptime_in_seconds process_id io_threads_active connected_clients blocked_clients \
    tracking_clients pubsub_clients watching_clients clients_in_timeout_table total_watched_keys total_blocking_keys \
    allocator_frag_ratio allocator_frag_bytes allocator_rss_ratio allocator_rss_bytes \
    mem_fragmentation_ratio mem_fragmentation_bytes mem_clients_normal mem_clients_slaves number_of_cached_scripts \
    number_of_functions number_of_libraries active_defrag_running lazyfree_pending_objects rdb_changes_since_last_save \
    rdb_bgsave_in_progress rdb_last_bgsave_status aof_enabled aof_rewrite_in_progress aof_rewrite_scheduled \
    aof_last_bgrewrite_status aof_last_write_status aof_pending_rewrite aof_buffer_length aof_pending_bio_fsync \
    aof_delayed_fsync pubsub_channels pubsub_patterns pubsubshard_channels tracking_total_keys tracking_total_items \
    tracking_total_prefixes total_error_replies total_reads_processed total_writes_processed io_threaded_reads_processed \
    io_threaded_writes_processed connected_slaves master_repl_offset second_repl_offset repl_backlog_first_byte_offset \
    slave_priority slowlog_length slowlog_last_id module_fork_in_progress module_fork_last_cow_size \
    slave_expires_tracked_keys unexpected_error_replies";

/// Fields exported as `redis_<field>_total`.
const COUNTER_FIELDS: &str = "rejected_connections expired_keys expired_subkeys evicted_keys evicted_clients keyspace_hits \
    keyspace_misses rdb_saves acl_access_denied_auth acl_access_denied_cmd acl_access_denied_key \
    acl_access_denied_channel client_query_buffer_limit_disconnections client_output_buffer_limit_disconnections";

/// Fields exported as `redis_<field>_bytes`.
const SIZE_FIELDS: &str = "client_recent_max_input_buffer client_recent_max_output_buffer allocator_allocated allocator_active \
    allocator_resident total_system_memory aof_current_size aof_base_size mem_replication_backlog \
    mem_total_replication_buffers";

/// Fields whose metric name follows none of the patterns above.
const RENAMED_FIELDS: MetricMappings = &[
    ("maxclients", "redis_config_maxclients"),
    ("maxmemory", "redis_config_maxmemory"),
    ("io_threads", "redis_config_io_threads"),
    ("maxmemory", "redis_memory_max_bytes"),
    ("used_memory", "redis_memory_used_bytes"),
    ("used_memory_rss", "redis_memory_used_rss_bytes"),
    ("used_memory_peak", "redis_memory_used_peak_bytes"),
    ("used_memory_lua", "redis_memory_used_lua_bytes"),
    ("used_memory_scripts", "redis_memory_used_scripts_bytes"),
    ("used_memory_overhead", "redis_memory_used_overhead_bytes"),
    ("used_memory_startup", "redis_memory_used_startup_bytes"),
    ("used_memory_dataset", "redis_memory_used_dataset_bytes"),
    ("mem_not_counted_for_evict", "redis_mem_not_counted_for_eviction_bytes"),
    ("active_defrag_key_hits", "redis_defrag_key_hits"),
    ("expired_time_cap_reached_count", "redis_expired_time_cap_reached_total"),
    ("loading", "redis_loading_dump_file"),
    ("rdb_last_save_time", "redis_rdb_last_save_timestamp_seconds"),
    ("rdb_last_cow_size", "redis_rdb_last_cow_size_bytes"),
    ("aof_last_cow_size", "redis_aof_last_cow_size_bytes"),
    ("latest_fork_usec", "redis_latest_fork_seconds"),
    ("total_connections_received", "redis_connections_received_total"),
    ("total_commands_processed", "redis_commands_processed_total"),
    ("total_net_input_bytes", "redis_net_input_bytes_total"),
    ("total_net_output_bytes", "redis_net_output_bytes_total"),
    ("total_net_repl_input_bytes", "redis_net_repl_input_bytes_total"),
    ("total_net_repl_output_bytes", "redis_net_repl_output_bytes_total"),
    ("sync_full", "redis_replica_resyncs_full"),
    ("sync_partial_ok", "redis_replica_partial_resync_accepted"),
    ("sync_partial_err", "redis_replica_partial_resync_denied"),
    ("repl_backlog_active", "redis_repl_backlog_is_active"),
    ("repl_backlog_histlen", "redis_repl_backlog_history_bytes"),
    ("repl_backlog_size", "redis_replication_backlog_bytes"),
    ("used_cpu_sys", "redis_cpu_sys_seconds_total"),
    ("used_cpu_user", "redis_cpu_user_seconds_total"),
    ("used_cpu_sys_children", "redis_cpu_sys_children_seconds_total"),
    ("used_cpu_user_children", "redis_cpu_user_children_seconds_total"),
    ("used_cpu_sys_main_thread", "redis_cpu_sys_main_thread_seconds_total"),
    ("used_cpu_user_main_thread", "redis_cpu_user_main_thread_seconds_total"),
    ("cluster_stats_messages_sent", "redis_cluster_messages_sent_total"),
    ("cluster_stats_messages_received", "redis_cluster_messages_received_total"),
    ("slowlog_last_usec", "redis_last_slow_execution_duration_seconds"),
    ("rdb_last_bgsave_time_sec", "ternkv_last_save_duration_seconds"),
    ("aof_last_rewrite_time_sec", "ternkv_last_rewrite_duration_seconds"),
    ("eventloop_cycles", "ternkv_ticks_total"),
    ("batches", "ternkv_batches_total"),
    ("migrated_connections", "ternkv_migrated_connections_total"),
    ("batch_commands", "ternkv_batch_commands_total"),
    ("longest_stall_usec", "ternkv_longest_stall_seconds"),
    ("deferred_jobs", "ternkv_deferred_jobs"),
    ("deferred_clients_waiting_for_job", "ternkv_deferred_clients_waiting_for_job"),
    ("deferred_clients_waiting_for_key", "ternkv_deferred_clients_waiting_for_key"),
    ("total_deferred_jobs", "ternkv_deferred_jobs_started_total"),
    ("total_deferred_job_conflicts", "ternkv_deferred_job_conflicts_total"),
    ("master_link_stopped", "ternkv_replication_stopped"),
];

/// Replica fields, whose metrics are labelled with the primary's address.
const PRIMARY_LINK_FIELDS: MetricMappings = &[
    ("master_link_status", "redis_master_link_up"),
    ("master_last_io_seconds_ago", "redis_master_last_io_seconds_ago"),
    ("master_sync_in_progress", "redis_master_sync_in_progress"),
    ("slave_repl_offset", "redis_slave_repl_offset"),
];

/// Repeated fields, as (field name prefix, label that receives the rest of the name, metric for each `key=value`
/// subfield).
const LABELED_FIELDS: &[(&str, &str, MetricMappings)] = &[
    (
        "cmdstat_",
        "cmd",
        &[
            ("calls", "redis_commands_total"),
            ("usec", "redis_commands_duration_seconds_total"),
            ("rejected_calls", "redis_commands_rejected_calls_total"),
            ("failed_calls", "redis_commands_failed_calls_total"),
        ],
    ),
    ("errorstat_", "err", &[("count", "redis_errors_total")]),
    (
        "io_thread_",
        "thread",
        &[
            ("clients", "ternkv_thread_clients"),
            ("busy_usec", "ternkv_thread_busy_seconds_total"),
            ("wakeups", "ternkv_thread_wakeups_total"),
        ],
    ),
    ("phase_", "phase", &[("usec", "ternkv_phase_seconds_total")]),
    ("bio_", "queue", &[("pending", "ternkv_background_jobs")]),
];

const INSTANCE_LABEL_FIELDS: &str =
    "maxmemory_policy os process_id redis_build_id redis_mode redis_version role run_id tcp_port";

pub fn parse_info_fields(report: &str) -> InfoFields<'_> {
    report.lines().filter_map(|line| line.split_once(':')).collect()
}

/// Returns the reason why the server is not ready for clients, or `None` if it is ready.
pub fn get_not_ready_reason(fields: &InfoFields) -> Option<&'static str> {
    let field_equals = |name, value| fields.get(name) == Some(&value);
    if field_equals("loading", "1") {
        Some("loading\n")
    } else if field_equals("cluster_state", "fail") {
        Some("cluster is down\n")
    } else {
        (field_equals("master_link_down_since_seconds", "-1") || field_equals("master_link_stopped", "1"))
            .then_some("not in sync\n")
    }
}

/// Returns the value of `key` in `subfields`, a comma-separated list of `key=value` pairs.
fn find_subfield<'a>(subfields: &'a str, key: &str) -> Option<&'a str> {
    subfields.split(',').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
}

/// Maps each metric name to its output lines.
#[derive(Default)]
struct MetricsPage(BTreeMap<String, String>);

impl MetricsPage {
    /// Appends a sample of `metric`, unless `value` is missing or is neither a number nor a status. `info_field` is the
    /// name of the value in INFO, which determines its unit.
    fn add_sample(&mut self, metric: &str, labels: &[(&str, &str)], info_field: &str, value: Option<&str>) {
        let number = match value {
            Some("ok" | "up") => 1.0,
            Some("err" | "down" | "fail") => 0.0,
            _ => match value.and_then(|text| text.parse::<f64>().ok()) {
                Some(number) if metric.contains("_seconds") && info_field.ends_with("usec") => number / 1e6,
                Some(number) if info_field == "avg_ttl" => number / 1e3,
                Some(number) => number,
                None => return,
            },
        };
        let metric_type = if metric.ends_with("_total") { "counter" } else { "gauge" };
        let format_header = || format!("# HELP {metric} INFO field {info_field}.\n# TYPE {metric} {metric_type}\n");
        let escape_label_value = |text: &str| text.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
        let labels =
            Vec::from_iter(labels.iter().map(|(name, text)| format!("{name}=\"{}\"", escape_label_value(text))))
                .join(",");
        let labels = if labels.is_empty() { labels } else { format!("{{{labels}}}") };
        let _ = writeln!(self.0.entry(metric.to_owned()).or_insert_with(format_header), "{metric}{labels} {number}");
    }
}

pub fn render_metrics(fields: &InfoFields) -> String {
    let (mut page, get_field) = (MetricsPage::default(), |name: &str| fields.get(name).copied());
    for (names, suffix) in [(SAME_NAME_FIELDS, ""), (COUNTER_FIELDS, "_total"), (SIZE_FIELDS, "_bytes")] {
        names.split(' ').for_each(|name| page.add_sample(&format!("redis_{name}{suffix}"), &[], name, get_field(name)));
    }
    RENAMED_FIELDS.iter().for_each(|(name, metric)| page.add_sample(metric, &[], name, get_field(name)));
    let get_labels =
        |names: &'static str| Vec::from_iter(names.split(' ').filter_map(|name| Some((name, get_field(name)?))));
    page.add_sample("redis_up", &[], "presence", Some("1"));
    page.add_sample("redis_instance_info", &get_labels(INSTANCE_LABEL_FIELDS), "server section", Some("1"));
    page.add_sample("ternkv_build_info", &get_labels("ternkv_version"), "server section", Some("1"));
    PRIMARY_LINK_FIELDS.iter().for_each(|(name, metric)| {
        page.add_sample(metric, &get_labels("master_host master_port"), name, get_field(name))
    });
    let get_number = |name| get_field(name).and_then(|text| text.parse::<u64>().ok()).unwrap_or(0);
    let start_time_seconds =
        (get_number("server_time_usec") / 1_000_000).saturating_sub(get_number("uptime_in_seconds"));
    page.add_sample("redis_start_time_seconds", &[], "uptime_in_seconds", Some(&start_time_seconds.to_string()));

    // Databases 0 to 99 are exported even if they are empty, and the others only if INFO lists them.
    for db in
        (0..get_number("databases")).map(|db| format!("db{db}")).filter(|db| db.len() < 5 || get_field(db).is_some())
    {
        let subfields = get_field(&db).unwrap_or("keys=0,expires=0");
        for (key, metric) in [("keys", "keys"), ("expires", "keys_expiring"), ("avg_ttl", "avg_ttl_seconds")] {
            page.add_sample(&format!("redis_db_{metric}"), &[("db", &db)], key, find_subfield(subfields, key));
        }
    }
    for subfields in (0..get_number("connected_slaves")).filter_map(|index| get_field(&format!("slave{index}"))) {
        let names = [("slave_ip", "ip"), ("slave_port", "port"), ("slave_state", "state")];
        let labels = names.map(|(label, key)| (label, find_subfield(subfields, key).unwrap_or_default()));
        page.add_sample("redis_connected_slave_lag_seconds", &labels, "lag", find_subfield(subfields, "lag"));
        page.add_sample("redis_connected_slave_offset_bytes", &labels, "offset", find_subfield(subfields, "offset"));
    }
    for (name, subfields) in fields {
        if name.starts_with("cluster_") && RENAMED_FIELDS.iter().all(|(renamed_field, _)| renamed_field != name) {
            let metric = format!("redis_{name}").replace(|character: char| !character.is_ascii_alphanumeric(), "_");
            page.add_sample(&metric, &[], name, Some(subfields));
        }
        for (prefix, label, metrics) in LABELED_FIELDS {
            let Some(label_value) = name.strip_prefix(prefix) else { continue };
            metrics.iter().for_each(|(key, metric)| {
                page.add_sample(metric, &[(label, label_value)], key, find_subfield(subfields, key))
            });
        }
        if let Some(command) = name.strip_prefix("latency_percentiles_usec_") {
            for (percentile, micros) in subfields.split(',').filter_map(|pair| pair.strip_prefix('p')?.split_once('='))
            {
                page.add_sample(
                    LATENCY_PERCENTILES_METRIC,
                    &[("cmd", command), ("quantile", percentile)],
                    "latencystats",
                    Some(micros),
                );
            }
        }
    }
    // Only a summary may have quantiles.
    page.0
        .into_values()
        .collect::<String>()
        .replace(&format!("{LATENCY_PERCENTILES_METRIC} gauge"), &format!("{LATENCY_PERCENTILES_METRIC} summary"))
}

const LATENCY_PERCENTILES_METRIC: &str = "redis_latency_percentiles_usec";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metrics_convert_units_and_escape_labels() {
        let report = "used_memory:5\r\ncmdstat_client|id:calls=2,usec=1500\r\nerrorstat_A\"\\}:count=3\r\ndatabases:2\r\n\
                      db1:keys=4,expires=1,avg_ttl=2500\r\naof_last_write_status:err\r\n\
                      cluster_stats_messages_auth-req_sent:2\r\n";
        let page = render_metrics(&parse_info_fields(report));
        for line in [
            "redis_memory_used_bytes 5",
            "# TYPE redis_commands_total counter",
            r#"redis_commands_duration_seconds_total{cmd="client|id"} 0.0015"#,
            r#"redis_errors_total{err="A\"\\}"} 3"#,
            r#"redis_db_keys{db="db0"} 0"#,
            r#"redis_db_avg_ttl_seconds{db="db1"} 2.5"#,
            "redis_aof_last_write_status 0",
            "redis_cluster_stats_messages_auth_req_sent 2",
        ] {
            assert!(page.lines().any(|actual_line| actual_line == line), "{line} is not in\n{page}");
        }
    }
}

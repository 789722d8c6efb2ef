//! INFO. Each section has a function here that writes the engine's fields, after which `write_info_section` of the
//! `Host` appends the remaining fields. To add a field, extend the function of its section. To add a section, add an
//! entry to [`SECTIONS`].

use super::{REDIS_VERSION, hot_keys, size_histograms};
use crate::commands::subsystem_command::SubsystemCommand;
use crate::engine::{
    Args, Client, ClientFlags, Command, ConnectionHandle, Context, Engine, InfoBuilder, Result, SlowCallStats,
    SubscriptionType,
};
use crate::modules;
use crate::protocol::Reply;
use crate::store::{Millis, NEVER};
use crate::subsystems::Subsystems;

pub const COMMANDS: &[SubsystemCommand] = &[Command::with_subsystems("info", -1, execute_info)
    .flags("loading stale")
    .acl("dangerous")
    .tips("nondeterministic_output request_policy:all_shards response_policy:special")
    .doc("[section [section ...]]", "Returns server information and statistics.")];

/// The least inclusive form of INFO that reports a section.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum SectionLevel {
    /// INFO without arguments.
    Default,
    /// INFO ALL.
    All,
    /// INFO with the name of the section.
    Named,
}

type WriteFields = fn(&Subsystems, &mut Context, &mut InfoBuilder);

/// The title, level and fields of each section, in the same order as in Redis. The name of a section is its title in
/// lowercase, with underscores for spaces.
const SECTIONS: &[(&str, SectionLevel, WriteFields)] = &[
    ("Server", SectionLevel::Default, write_info_server),
    ("Clients", SectionLevel::Default, write_info_clients),
    ("Memory", SectionLevel::Default, write_info_memory),
    ("Persistence", SectionLevel::Default, |_, _, _| {}),
    ("Threads", SectionLevel::Default, |_, _, _| {}),
    ("Stats", SectionLevel::Default, write_info_stats),
    ("Replication", SectionLevel::Default, |_, _, _| {}),
    ("CPU", SectionLevel::Default, |_, _, _| {}),
    ("Hotkeys", SectionLevel::Default, |_, cx, info| hot_keys::write_info_hotkeys(cx, info)),
    ("Modules", SectionLevel::Default, |_, _, info| modules::write_info_modules(info)),
    ("Commandstats", SectionLevel::All, write_info_commandstats),
    ("Errorstats", SectionLevel::Default, write_info_errorstats),
    ("Latencystats", SectionLevel::All, write_info_latencystats),
    ("Cluster", SectionLevel::Default, write_info_cluster),
    ("Cluster Info", SectionLevel::Named, write_info_cluster_state),
    ("Keyspace", SectionLevel::Default, write_info_keyspace),
    ("Keysizes", SectionLevel::Default, |_, cx, info| size_histograms::write_info_keysizes(&cx.engine.keyspace, info)),
    ("Streams", SectionLevel::All, |_, cx, info| size_histograms::write_info_streams(&cx.engine.keyspace, info)),
    ("Debug", SectionLevel::Named, |_, _, _| {}),
];

/// The fields that count something that cannot occur in ternkv, by section name.
const ZERO_FIELDS: &[(&str, &[&str])] = &[
    ("memory", &["used_memory_hash_templates", "mem_replica_full_sync_buffer", "mem_overhead_db_hashtable_rehashing"]),
    ("persistence", &["module_fork_in_progress", "module_fork_last_cow_size"]),
    (
        "stats",
        &[
            "reply_buffer_shrinks",
            "reply_buffer_expands",
            "hash_templates",
            "hash_template_keys",
            "acl_access_denied_tls_cert",
        ],
    ),
];

/// A client counts in `active_clients` for this long after a command.
const ACTIVE_CLIENT_WINDOW_MS: Millis = 512;

fn execute_info(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let is_requested = |name: &str| (1..args.len()).any(|index| args.is_keyword(index, name));
    let max_level = if is_requested("all") || is_requested("everything") {
        Some(SectionLevel::All)
    } else {
        (args.len() == 1 || is_requested("default")).then_some(SectionLevel::Default)
    };
    let mut info = collect_sections(subsystems, cx, |name, level| Some(level) <= max_level || is_requested(name));
    modules::write_info_module_sections(
        cx,
        &|name| is_requested("everything") || is_requested("modules") || is_requested(name),
        &mut info,
    );
    reply.write_text(info.0);
    Ok(())
}

/// Builds all sections except those of modules.
pub fn collect_info(subsystems: &Subsystems, cx: &mut Context) -> InfoBuilder {
    collect_sections(subsystems, cx, |_, _| true)
}

/// Builds the sections for which `is_selected(name, level)` returns true.
fn collect_sections(
    subsystems: &Subsystems,
    cx: &mut Context,
    is_selected: impl Fn(&str, SectionLevel) -> bool,
) -> InfoBuilder {
    let mut info = InfoBuilder::default();
    for &(title, level, write_fields) in SECTIONS {
        let name = title.to_ascii_lowercase().replace(' ', "_");
        if is_selected(&name, level) {
            info.write_section_header(title);
            write_fields(subsystems, cx, &mut info);
            cx.host.write_info_section(cx.engine, &name, &mut info);
            let zero_fields =
                ZERO_FIELDS.iter().filter(|(section, _)| *section == name).flat_map(|(_, fields)| *fields);
            zero_fields.for_each(|field| info.write_field(field, 0));
        }
    }
    info
}

fn write_info_server(_: &Subsystems, cx: &mut Context, info: &mut InfoBuilder) {
    info.write_field("redis_version", REDIS_VERSION);
    info.write_field("redis_git_sha1", "00000000");
    info.write_field("redis_git_dirty", 0);
    info.write_field("redis_build_id", concat!("ternkv-", env!("CARGO_PKG_VERSION")));
    info.write_field("ternkv_version", env!("CARGO_PKG_VERSION"));
    info.write_field("redis_mode", cx.config().server_mode());
    info.write_field("tcp_port", if cx.config().port == 0 { cx.config().tls_port } else { cx.config().port });
    info.write_field("server_time_usec", cx.host.now_unix_us());
    info.write_field("configured_hz", cx.config().hz);
}

fn iter_clients(engine: &Engine) -> impl Iterator<Item = &Client> {
    engine.clients.iter().map(|(_, client)| client)
}

/// As in Redis, `connected_clients` includes the link to the primary and excludes replicas.
fn is_connected_client(client: &Client) -> bool {
    client.flags.contains(ClientFlags::PRIMARY)
        || (client.connection != ConnectionHandle::NONE && !client.flags.contains(ClientFlags::REPLICA))
}

fn write_info_clients(_: &Subsystems, cx: &mut Context, info: &mut InfoBuilder) {
    let engine = &*cx.engine;
    let count_clients =
        |predicate: fn(&Client) -> bool| iter_clients(engine).filter(|client| predicate(client)).count();
    let get_max_size = |get_size: fn(&Client) -> usize| iter_clients(engine).map(get_size).max().unwrap_or(0);
    info.write_field("connected_clients", count_clients(is_connected_client));
    info.write_field("maxclients", engine.config().maxclients);
    info.write_field("client_recent_max_input_buffer", get_max_size(|client| client.buffer_sizes.input_bytes));
    info.write_field("client_recent_max_output_buffer", get_max_size(|client| client.buffer_sizes.output_bytes));
    info.write_field(
        "blocked_clients",
        engine.clients.blocked().client_count() + engine.admission.count_postponed_clients(&engine.clients),
    );
    info.write_field("tracking_clients", engine.tracking.client_count());
    info.write_field("pubsub_clients", engine.pubsub.subscribed_client_count());
    info.write_field("watching_clients", count_clients(|client| client.watched_key_count() > 0));
    info.write_field("clients_in_timeout_table", engine.clients.blocked().timeout_client_count());
    info.write_field("total_watched_keys", engine.clients.watches().key_count());
    info.write_field("total_blocking_keys", engine.clients.blocked().key_count());
    info.write_field("total_blocking_keys_on_nokey", engine.clients.blocked().count_wake_on_delete_keys());
    let is_active = |client: &&Client| engine.monotonic_ms() - client.last_active_at < ACTIVE_CLIENT_WINDOW_MS;
    info.write_field(
        "active_clients",
        iter_clients(engine).filter(|it| it.command_count > 0).filter(is_active).count(),
    );
    let pause = engine.admission.current_pause();
    info.write_field("paused_reason", engine.admission.get_pause_reason());
    info.write_field("paused_actions", pause.map_or("none", |it| if it.pauses_all_commands { "all" } else { "write" }));
    let pause_deadline = pause.map(|pause| pause.deadline).filter(|&deadline| deadline != NEVER);
    info.write_field(
        "paused_timeout_milliseconds",
        pause_deadline.map_or(0, |deadline| (deadline - engine.monotonic_ms()).max(0)),
    );
}

fn write_info_memory(subsystems: &Subsystems, cx: &mut Context, info: &mut InfoBuilder) {
    // Must be first, since redis-cli reads the first field whose name starts with `used_memory`.
    info.write_size_field("used_memory", crate::store::allocator::get_used_bytes());
    subsystems.scripting.write_info_memory(info);
    cx.engine.write_info_memory_limit(info);
    info.write_field("mem_client_buffers", cx.engine.get_client_buffer_bytes(cx.host));
    let sum_over_clients = |get_bytes: fn(&Client) -> usize| {
        iter_clients(cx.engine).filter(|client| is_connected_client(client)).map(get_bytes).sum::<usize>()
    };
    info.write_field("mem_clients_normal", sum_over_clients(Client::memory_usage));
    info.write_field("mem_clients_normal_shared", sum_over_clients(|client| client.buffer_sizes.shared_output_bytes));
}

fn write_info_stats(_: &Subsystems, cx: &mut Context, info: &mut InfoBuilder) {
    let (stats, keyspace_stats) = (cx.engine.diagnostics.stats(), &cx.engine.keyspace.stats);
    info.write_field("total_connections_received", stats.accepted_connections);
    info.write_field("total_commands_processed", stats.total_commands());
    info.write_field("rejected_connections", stats.rejected_connections);
    info.write_field("expired_subkeys", keyspace_stats.expired_members);
    info.write_field("expired_subkeys_active", keyspace_stats.actively_expired_members);
    info.write_field("expired_keys", keyspace_stats.expired_keys);
    info.write_field("expired_keys_active", keyspace_stats.actively_expired_keys);
    info.write_field("slave_expires_tracked_keys", cx.engine.count_replica_expires());
    cx.engine.write_info_eviction(info);
    cx.engine.deferred.write_info(info);
    info.write_field("evicted_scripts", stats.evicted_scripts);
    info.write_field("keyspace_hits", keyspace_stats.hits);
    info.write_field("keyspace_misses", keyspace_stats.misses);
    info.write_field("pubsub_channels", cx.engine.pubsub.iter_names(SubscriptionType::Channel).len());
    info.write_field("pubsub_patterns", cx.engine.pubsub.iter_names(SubscriptionType::Pattern).len());
    info.write_field("pubsubshard_channels", cx.engine.pubsub.iter_names(SubscriptionType::Shard).len());
    info.write_field("tracking_total_keys", cx.engine.tracking.key_count());
    info.write_field("tracking_total_items", cx.engine.tracking.item_count());
    info.write_field("tracking_total_prefixes", cx.engine.tracking.count_prefixes());
    info.write_field("total_error_replies", stats.error_replies);
    info.write_field("unexpected_error_replies", stats.unexpected_error_replies);
    info.write_field("slowlog_commands_count", stats.slow_calls.call_count);
    info.write_field("slowlog_commands_time_ms_max", format_milliseconds(stats.slow_calls.max_us));
    info.write_field("slowlog_commands_time_ms_sum", format_milliseconds(stats.slow_calls.total_us));
    info.write_field("slow_command_off_cpu_events", stats.off_cpu_commands);
    info.write_field("eventloop_off_cpu_events", stats.off_cpu_ticks);
    info.write_field("acl_access_denied_auth", stats.acl_denials.auth);
    info.write_field("acl_access_denied_cmd", stats.acl_denials.commands);
    info.write_field("acl_access_denied_key", stats.acl_denials.keys);
    info.write_field("acl_access_denied_channel", stats.acl_denials.channels);
    info.write_field("acl_access_denied_db", stats.acl_denials.databases);
    info.write_field("client_query_buffer_limit_disconnections", stats.query_buffer_limit_disconnections);
    info.write_field("client_output_buffer_limit_disconnections", stats.output_buffer_limit_disconnections);
    info.write_field("evicted_clients", stats.evicted_clients);
}

fn format_milliseconds(duration_us: u64) -> String {
    format!("{:.2}", duration_us as f64 / 1000.0)
}

/// Returns the suffix of a `cmdstat_` field, which is empty for a command that was never slow.
fn format_slow_call_stats(SlowCallStats { call_count, total_us, max_us }: SlowCallStats) -> String {
    if call_count == 0 {
        return String::new();
    }
    let [total_ms, max_ms] = [total_us, max_us].map(format_milliseconds);
    format!(",slowlog_count={call_count},slowlog_time_ms_sum={total_ms},slowlog_time_ms_max={max_ms}")
}

fn write_info_commandstats(_: &Subsystems, cx: &mut Context, info: &mut InfoBuilder) {
    let table = cx.engine.commands;
    for (id, stats) in table.ids().zip(&cx.engine.diagnostics.stats().commands) {
        if stats.calls + stats.rejected_calls + stats.failed_calls > 0 {
            info.write_field(
                format_args!("cmdstat_{}", table[id].name),
                format_args!(
                    "calls={},usec={},usec_per_call={:.2},rejected_calls={},failed_calls={}{}",
                    stats.calls,
                    stats.total_us,
                    stats.total_us as f64 / stats.calls.max(1) as f64,
                    stats.rejected_calls,
                    stats.failed_calls,
                    format_slow_call_stats(stats.slow_calls)
                ),
            );
        }
    }
}

fn write_info_latencystats(_: &Subsystems, cx: &mut Context, info: &mut InfoBuilder) {
    let (table, percentiles) = (cx.engine.commands, &cx.config().latency_tracking_info_percentiles);
    for (id, stats) in table.ids().zip(&cx.engine.diagnostics.stats().commands) {
        if cx.config().latency_tracking && !percentiles.is_empty() && !stats.histogram.is_empty() {
            let percentile_fields = percentiles
                .iter()
                .map(|&percentile| format!("p{percentile}={}.000", stats.histogram.get_percentile_us(percentile)));
            info.write_field(
                format_args!("latency_percentiles_usec_{}", table[id].name),
                percentile_fields.collect::<Vec<_>>().join(","),
            );
        }
    }
}

fn write_info_errorstats(_: &Subsystems, cx: &mut Context, info: &mut InfoBuilder) {
    for (code, count) in &cx.engine.diagnostics.stats().errors_by_code {
        // Scripts can return arbitrary error codes, so replace the characters that delimit INFO fields.
        let code = code.replace(['#', ':', '\r', '\n'], "_");
        info.write_field(format_args!("errorstat_{code}"), format_args!("count={count}"));
    }
}

fn write_info_cluster(_: &Subsystems, cx: &mut Context, info: &mut InfoBuilder) {
    info.write_field("cluster_enabled", u8::from(cx.config().cluster_enabled));
}

/// Writes the fields of CLUSTER INFO, if this server is a cluster node.
fn write_info_cluster_state(_: &Subsystems, cx: &mut Context, info: &mut InfoBuilder) {
    let text = cx.get_subcommand_text_reply("cluster", "info");
    let text = String::from_utf8_lossy(&text);
    text.lines().filter_map(|line| line.split_once(':')).for_each(|(name, value)| info.write_field(name, value));
}

fn write_info_keyspace(_: &Subsystems, cx: &mut Context, info: &mut InfoBuilder) {
    for (db_index, db) in cx.engine.keyspace.databases().iter().enumerate().filter(|(_, db)| !db.table().is_empty()) {
        let (key_count, volatile_key_count, average_ttl_ms) =
            (db.table().len(), db.volatile_key_count(), db.get_average_ttl_ms(cx.now()));
        let line = format!(
            "keys={key_count},expires={volatile_key_count},avg_ttl={average_ttl_ms},subexpiry={}",
            db.volatile_collection_count()
        );
        info.write_field(format_args!("db{db_index}"), line);
    }
}

#[cfg(test)]
mod tests {
    use crate::commands::testing::Harness;

    #[test]
    fn requested_sections_appear_once_in_fixed_order() {
        let mut server = Harness::new();
        let mut get_titles =
            |line| server.run_command(line).lines().filter(|line| line.starts_with('#')).collect::<String>();
        assert_eq!(get_titles("INFO cpu SERVER cpu nothing"), "# Server# CPU");
        assert!(!get_titles("INFO").contains("Commandstats"));
        assert!(get_titles("INFO default commandstats").contains("# Modules# Commandstats# Errorstats"));
        assert_eq!(get_titles("INFO all"), get_titles("INFO everything"));
    }

    #[test]
    fn counters_track_commands_until_config_resetstat() {
        let mut server = Harness::new();
        for line in ["SET a 1", "GET a", "GET b", "GET", "PING a b"] {
            server.run_command(line);
        }
        let info = server.run_command("INFO all");
        for expected in
            ["keyspace_hits:1\r", "errorstat_ERR:count=2\r", "db0:keys=1,expires=0,", "cmdstat_get:calls=2,"]
        {
            assert!(info.contains(expected), "{expected} is not in {info}");
        }
        server.run_command("CONFIG RESETSTAT");
        let info = server.run_command("INFO all");
        assert!(info.contains("keyspace_hits:0\r") && !info.contains("errorstat_") && !info.contains("cmdstat_get"));
    }
}

//! The settings of Redis 8.12 and Valkey 9.2 that ternkv does not implement, grouped by feature. To implement a
//! feature, remove its group and declare its settings in `settings.rs`.
//!
//! Most are ignored: any value is accepted and logged, and CONFIG GET returns it, or else Redis's default. A setting is
//! rejected if ignoring it could lose data or weaken security, unless its value disables the feature. Only the setting
//! that enables a feature is rejected; its tuning settings are harmless on their own.

use super::byte_codec::ConfigArg;
use super::declaration::{SettingGroup, Support};
use super::settings::{Config, Setting};

type StrList = &'static [&'static str];

const fn declare_ignored(names: StrList, default: &'static str) -> Setting {
    Setting::new(names, default, Support::Ignored).mutable()
}

const fn declare_rejected(names: StrList, disabled_value: &'static str, other_allowed_values: StrList) -> Setting {
    Setting::new(names, disabled_value, Support::Rejected(other_allowed_values)).mutable()
}

/// Valkey-only values of implemented settings, as (setting name, Valkey value, substitute).
pub(super) const SUBSTITUTES: &[(&str, &str, &str)] =
    &[("rdbcompression", "lzf", "yes"), ("rdbcompression", "lz4", "yes"), ("rdbcompression", "zstd", "yes")];

/// Returns `args` with the [`SUBSTITUTES`] for the setting `name` applied, or `None` if none applies.
pub(super) fn substitute_args(name: &str, args: &[ConfigArg]) -> Option<Vec<ConfigArg>> {
    let find_substitute = |arg: &[u8]| {
        let entry = SUBSTITUTES.iter().find(|entry| entry.0 == name && arg.eq_ignore_ascii_case(entry.1.as_bytes()));
        entry.map(|(_, _, substitute)| substitute.as_bytes())
    };
    let args = args.iter().flat_map(|arg| arg.split(|&byte| byte == b' '));
    let has_substitute = args.clone().any(|arg| find_substitute(arg).is_some());
    has_substitute.then(|| args.map(|arg| find_substitute(arg).unwrap_or(arg).to_vec()).collect())
}

#[rustfmt::skip]
pub(super) static GROUPS: &[SettingGroup<Config>] = &[
    SettingGroup { title: "Collection encodings", settings: &[
        declare_ignored(&["array-sparse-kmax"], "10"),
        declare_ignored(&["array-sparse-kmin"], "5"),
        declare_ignored(&["hash-max-template-entries"], "0"),
        declare_ignored(&["hash-min-template-entries"], "0"),
        declare_ignored(&["hash-rdb-load-max-template-entries"], "0"),
        declare_ignored(&["hash-rdb-load-min-template-entries"], "0"),
        declare_ignored(&["hash-rdb-load-template-disassembly-threshold"], "0"),
        declare_ignored(&["list-compress-depth"], "0"),
        declare_ignored(&["list-max-ziplist-entries"], "").file_only(),
        declare_ignored(&["list-max-ziplist-value"], "").file_only(),
    ] },
    SettingGroup { title: "Persistence tuning", settings: &[
        declare_ignored(&["loading-process-events-interval-bytes"], "524288"),
        declare_ignored(&["rdb-save-incremental-fsync"], "yes"),
        declare_ignored(&["rdb-version-check"], "strict"),
        declare_ignored(&["sanitize-dump-payload"], "no"),
        declare_ignored(&["aof-disable-auto-gc"], "no"),
        declare_ignored(&["aof-load-corrupt-tail-max-size"], "0"),
        declare_ignored(&["aof-rewrite-incremental-fsync"], "yes"),
        declare_ignored(&["aof-use-rdb-preamble"], "yes"),
        declare_ignored(&["no-appendfsync-on-rewrite"], "no"),
        declare_ignored(&["forkless-infrastructure-enabled"], "no"),
        declare_ignored(&["forkless-policy"], "require-fork"),
    ] },
    SettingGroup { title: "Defragmentation", settings: &[
        declare_ignored(&["active-defrag-max-scan-fields"], "1000"),
    ] },
    SettingGroup { title: "TLS", settings: &[
        declare_rejected(&["tls-auth-clients-user"], "off", &[]),
        declare_ignored(&["max-new-tls-connections-per-cycle"], "1"),
        declare_ignored(&["tls-alt-cert-file"], ""),
        declare_ignored(&["tls-alt-key-file"], ""),
        declare_ignored(&["tls-alt-key-file-pass"], "").secret(),
        declare_ignored(&["tls-auto-reload-interval"], "0"),
        declare_ignored(&["tls-client-key-file-pass"], "").secret(),
        declare_ignored(&["tls-dh-params-file"], ""),
        declare_ignored(&["tls-key-file-pass"], "").secret(),
        declare_ignored(&["tls-session-cache-size"], "20480"),
    ] },
    SettingGroup { title: "Replication tuning", settings: &[
        declare_ignored(&["bind-source-addr"], ""),
        declare_ignored(&["dual-channel-replication-enabled"], "no"),
        declare_ignored(&["propagation-error-behavior"], "ignore"),
        declare_ignored(&["rdb-del-sync-files"], "no"),
        declare_ignored(&["repl-compression"], "0"),
        declare_ignored(&["repl-compression-max-latency"], "100"),
        declare_ignored(&["repl-disable-tcp-nodelay"], "no"),
        declare_ignored(&["repl-diskless-load"], "disabled"),
        declare_ignored(&["repl-diskless-sync"], "yes"),
        declare_ignored(&["repl-diskless-sync-max-replicas"], "0"),
        declare_ignored(&["repl-mptcp"], "no"),
        declare_ignored(&["repl-rdb-channel"], "yes"),
        declare_ignored(&["repl-throttling-enabled"], "no"),
        declare_ignored(&["replica-full-sync-buffer-limit"], "0"),
        declare_ignored(&["replica-ignore-disk-write-errors"], "no"),
        declare_ignored(&["replica-lazy-flush", "slave-lazy-flush"], "no"),
    ] },
    SettingGroup { title: "Cluster", settings: &[
        declare_ignored(&["cluster-announce-client-ipv4"], ""),
        declare_ignored(&["cluster-announce-client-ipv6"], ""),
        declare_ignored(&["cluster-announce-client-port"], "0"),
        declare_ignored(&["cluster-announce-client-tls-port"], "0"),
        declare_ignored(&["cluster-blacklist-ttl"], "60"),
        declare_ignored(&["cluster-compatibility-sample-ratio"], "0"),
        declare_ignored(&["cluster-config-save-behavior"], "sync"),
        declare_ignored(&["cluster-databases"], "1"),
        declare_ignored(&["cluster-manual-failover-timeout"], "5000"),
        declare_ignored(&["cluster-message-gossip-perc"], "10"),
        declare_ignored(&["cluster-ping-interval"], "0"),
        declare_ignored(&["cluster-replica-priority"], "0"),
        declare_ignored(&["cluster-slot-migration-log-max-len"], "1000"),
        declare_ignored(&["slot-migration-max-failover-repl-bytes"], "0"),
    ] },
    SettingGroup { title: "Scripting", settings: &[
        declare_ignored(&["lua-enable-deprecated-api"], "no"),
        declare_ignored(&["lua-enable-insecure-api"], "no"),
        declare_ignored(&["lua-replicate-commands"], "yes").file_only(),
        declare_ignored(&["maxmemory-scripts"], "0"),
    ] },
    SettingGroup { title: "Modules", settings: &[
        declare_ignored(&["vset-force-single-threaded-execution"], "no"),
    ] },
    SettingGroup { title: "Additional logs and statistics", settings: &[
        declare_ignored(&["hotkeys-sampling-percentage"], "1"),
        declare_ignored(&["hotkeys-top-k"], "0"),
        declare_ignored(&["hotkeys-window-seconds"], "1"),
        declare_ignored(&["req-res-logfile"], "").hidden(),
    ] },
    SettingGroup { title: "Process and logging", settings: &[
        declare_ignored(&["always-show-logo"], "no"),
        declare_ignored(&["crash-log-enabled"], "yes"),
        declare_ignored(&["crash-memcheck-enabled"], "yes"),
        declare_ignored(&["ignore-warnings"], ""),
        declare_ignored(&["log-timestamp-format"], "legacy"),
        declare_ignored(&["oom-score-adj"], "no"),
        declare_ignored(&["oom-score-adj-values"], "0 200 800").variadic(),
        declare_ignored(&["proc-title-template"], "{title} {listen-addr} {server-mode}"),
        declare_ignored(&["set-proc-title"], "yes"),
        declare_ignored(&["syslog-enabled"], "no"),
        declare_ignored(&["syslog-facility"], "local0"),
        declare_ignored(&["syslog-ident"], "redis"),
    ] },
    SettingGroup { title: "Other transports and socket options", settings: &[
        declare_ignored(&["mptcp"], "no"),
        declare_ignored(&["rdma-bind"], "").variadic(),
        declare_ignored(&["rdma-completion-vector"], "-1"),
        declare_ignored(&["rdma-port"], "0"),
        declare_ignored(&["rdma-rx-size"], "1048576"),
    ] },
    SettingGroup { title: "Redis and Valkey internals", settings: &[
        declare_ignored(&["activerehashing"], "yes"),
        declare_ignored(&["aof-rewrite-cpulist", "aof_rewrite_cpulist"], ""),
        declare_ignored(&["availability-zone"], ""),
        declare_ignored(&["bgsave-cpulist", "bgsave_cpulist"], ""),
        declare_ignored(&["bio-cpulist", "bio_cpulist"], ""),
        declare_rejected(&["client-default-resp"], "2", &[]).hidden(),
        declare_ignored(&["config-rewrite-source-aware"], "no").hidden(),
        declare_ignored(&["debug-context"], ""),
        declare_ignored(&["enable-debug-assert"], "no"),
        declare_ignored(&["events-per-io-thread"], "2").file_only(),
        declare_ignored(&["extended-redis-compatibility"], "no"),
        declare_ignored(&["hash-seed"], "").secret(),
        declare_ignored(&["io-threads-always-active"], "no"),
        declare_ignored(&["io-threads-client-types"], "all").variadic(),
        declare_ignored(&["io-threads-do-reads"], "no").file_only(),
        declare_ignored(&["jemalloc-bg-thread"], "yes"),
        declare_ignored(&["key-memory-histograms"], "no"),
        declare_ignored(&["locale-collate"], ""),
        declare_ignored(&["lookahead"], "16"),
        declare_ignored(&["max-new-connections-per-cycle"], "10"),
        declare_ignored(&["min-io-threads-avoid-copy-reply"], "7"),
        declare_ignored(&["min-string-size-avoid-copy-reply"], "16384"),
        declare_ignored(&["min-string-size-avoid-copy-reply-threaded"], "65536"),
        declare_ignored(&["prefetch-batch-max-size"], "16"),
        declare_ignored(&["priority-preemptive-poll-interval-us"], "2000"),
        declare_ignored(&["server-cpulist", "server_cpulist"], ""),
        declare_ignored(&["use-exit-on-panic"], "no"),
        declare_ignored(&["watchdog-period"], "0"),
    ] },
];

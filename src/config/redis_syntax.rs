//! Determines which redis.conf lines Redis 8.12 accepts, so that CONFIG REWRITE can write the others as comments.

use std::net::IpAddr;

use super::announced_field::AnnouncedField;
use super::codec::{Integer, TextCodec, YesNo, parse_memory};
use super::declaration::Support;
use super::settings::Setting;

/// The settings of ternkv and Valkey that do not exist in Redis, or not in its default build.
const NON_REDIS_SETTING_NAMES: &str = "\
    active-defrag-cycle-us auto-aof-rewrite-duty-cycle availability-zone busy-poll-us client-default-resp \
    cluster-announce-client-ipv4 cluster-announce-client-ipv6 cluster-announce-client-port \
    cluster-announce-client-tls-port cluster-blacklist-ttl cluster-config-save-behavior cluster-databases \
    cluster-manual-failover-timeout cluster-message-gossip-perc cluster-replica-priority \
    cluster-slot-migration-log-max-len commandlog-large-reply-max-len commandlog-large-request-max-len \
    commandlog-reply-larger-than commandlog-request-larger-than debug-context deferred-command-max-jobs \
    deferred-command-threads deferred-command-threshold dual-channel-replication-enabled \
    enable-debug-assert event-backend events-per-io-thread extended-redis-compatibility \
    forkless-infrastructure-enabled forkless-policy hash-seed hotkeys-sampling-percentage hotkeys-top-k \
    hotkeys-window-seconds import-mode io-threads-always-active io-threads-cpulist io-threads-pinning log-format \
    log-timestamp-format lua-enable-insecure-api lua-memory-limit maxclients-reserved maxmemory-scripts metrics-port \
    min-io-threads-avoid-copy-reply min-string-size-avoid-copy-reply min-string-size-avoid-copy-reply-threaded mptcp \
    priority-preemptive-poll-interval-us priority-subnets rdb-version-check rdma-bind rdma-completion-vector rdma-port \
    rdma-rx-size repl-compression repl-compression-max-latency repl-mptcp repl-throttling-enabled req-res-logfile role \
    slot-migration-max-failover-repl-bytes sync-replicas sync-replicas-timeout tls-alt-cert-file tls-alt-key-file \
    tls-alt-key-file-pass tls-auto-reload-interval unixsocketgroup";

const INT_MAX: i64 = i32::MAX as i64;

/// Redis's constraint on the value of a setting that ternkv ignores, and therefore does not validate.
enum ValueConstraint {
    Between(i64, i64),
    MemorySize,
    OneOf(&'static str),
    AnyText,
}

/// Space-separated setting names, and Redis's constraint on their values.
const IGNORED_SETTING_CONSTRAINTS: &[(&str, ValueConstraint)] = &[
    (
        "list-compress-depth watchdog-period repl-diskless-sync-max-replicas \
         tls-session-cache-size cluster-ping-interval backup-sealed-ttl \
         aof-load-corrupt-tail-max-size hash-min-template-entries \
         hash-max-template-entries hash-rdb-load-min-template-entries hash-rdb-load-max-template-entries \
         hash-rdb-load-template-disassembly-threshold",
        ValueConstraint::Between(0, INT_MAX),
    ),
    ("lookahead active-defrag-max-scan-fields", ValueConstraint::Between(1, INT_MAX)),
    ("max-new-connections-per-cycle max-new-tls-connections-per-cycle", ValueConstraint::Between(1, 1000)),
    ("cluster-compatibility-sample-ratio", ValueConstraint::Between(0, 100)),
    ("prefetch-batch-max-size", ValueConstraint::Between(0, 128)),
    ("replica-full-sync-buffer-limit", ValueConstraint::MemorySize),
    ("syslog-facility", ValueConstraint::OneOf("user local0 local1 local2 local3 local4 local5 local6 local7")),
    ("repl-diskless-load", ValueConstraint::OneOf("disabled on-empty-db swapdb flushdb")),
    ("oom-score-adj", ValueConstraint::OneOf("no yes relative absolute")),
    ("sanitize-dump-payload", ValueConstraint::OneOf("no yes clients")),
    ("propagation-error-behavior", ValueConstraint::OneOf("ignore panic panic-on-replicas")),
    (
        "syslog-ident server-cpulist bio-cpulist aof-rewrite-cpulist bgsave-cpulist ignore-warnings bind-source-addr \
         tls-key-file-pass tls-client-key-file-pass tls-dh-params-file",
        ValueConstraint::AnyText,
    ),
];

fn contains_token(list: &str, token: &str) -> bool {
    list.split(' ').any(|listed_token| listed_token.eq_ignore_ascii_case(token))
}

/// Returns true if Redis has no setting called `name`.
pub(super) fn is_unknown_to_redis(name: &str) -> bool {
    contains_token(NON_REDIS_SETTING_NAMES, name)
}

/// Returns true if Redis is known to accept `value`, formatted as by CONFIG GET, for `setting`.
pub(super) fn is_accepted_by_redis(setting: &Setting, value: &[u8]) -> bool {
    let value = &*String::from_utf8_lossy(value);
    match setting.name {
        name if is_unknown_to_redis(name) => false,
        "replicaof" | "user" | "loadmodule" | "rename-command" => !value.is_empty(),
        "io-threads" => value.parse().is_ok_and(|count: usize| count <= 128),
        "cluster-replica-no-failover" => value != "if-empty",
        "shutdown-on-sigterm" | "shutdown-on-sigint" => {
            !contains_token(value, "safe") && !contains_token(value, "failover")
        }
        "cluster-announce-ip" => {
            value.parse::<IpAddr>().is_ok() || AnnouncedField::Hostname.validate_value(value).is_ok()
        }
        "notify-keyspace-events" => !value.contains('p'),
        _ if matches!(setting.support, Support::Implemented(_)) || value == setting.default => true,
        name => match IGNORED_SETTING_CONSTRAINTS.iter().find(|(names, _)| contains_token(names, name)) {
            Some((_, ValueConstraint::Between(min, max))) => {
                TextCodec::<i64>::parse(&Integer(*min, *max), value).is_ok()
            }
            Some((_, ValueConstraint::MemorySize)) => {
                parse_memory(value).is_some_and(|size| i64::try_from(size).is_ok())
            }
            Some((_, ValueConstraint::OneOf(choices))) => contains_token(choices, value),
            Some((_, ValueConstraint::AnyText)) => true,
            None => YesNo.parse(setting.default).and(YesNo.parse(value)).is_ok(),
        },
    }
}

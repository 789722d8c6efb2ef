//! The implemented settings. To add one, add an entry here, and remove its name from `unsupported.rs` if it is listed
//! there:
//!
//! ```text
//! /// The description. It is also the setting's text in docs/configuration.md.
//! "name" | "alias" => field: Type = "default", Codec, properties;
//! ```
//!
//! The properties are builder methods of [`Declaration`], such as `mutable` (CONFIG SET can change the setting),
//! `secret` and `protected`. After a change, `UPDATE_DOCS=1 cargo test --lib config::` regenerates
//! docs/configuration.md.

use std::ffi::OsString;
use std::path::PathBuf;

use super::announced_field::AnnouncedField;
use super::byte_codec::{ByteCodec, ByteFileName, ConfigArg, ExistingDirectory};
use super::choices::*;
use super::client_limits::{MemoryAmount, MemoryOrPercent, OutputBufferLimits, OutputBufferLimitsCodec};
use super::codec::*;
use super::declaration::{Declaration, FieldAccessors, SettingGroup, Support, settings};
use super::endpoint::{Endpoint, HostAndPort};
use super::keyspace_events::{EventClass, KeyspaceEventsCodec};
use super::module_directives::LoadModuleCodec;
use super::network::{BindAddress, BindAddressesCodec};
use super::preload_file::{PreloadFile, PreloadFileCodec};
use super::rename_directives::{CommandRename, RenameCommandCodec};
use super::slot_metrics::{SlotMetrics, SlotMetricsCodec};
use super::storage::{FileName, SavePoint, SavePointsCodec, ShutdownOptions, ShutdownOptionsCodec};
use super::subnets::{Subnet, SubnetsCodec};
use super::user_directives::UserListCodec;

/// The metadata of one setting of [`Config`].
pub type Setting = Declaration<Config>;

const INT_MAX: i64 = i32::MAX as i64;
const MEGABYTE: i64 = 1 << 20;
const ANY_I32: Integer = Integer(-INT_MAX - 1, INT_MAX);
/// A duration that accepts any non-negative 64-bit integer, and is clamped so that adding it to a timestamp cannot
/// overflow.
const LONG_DURATION: ClampedInteger = ClampedInteger(Integer(0, i64::MAX), 0, INT_MAX);

settings! {
    "Network" {
        /// The TCP port to listen on. 0 disables the TCP listener.
        "port" => port: u16 = "6379", Integer(0, 65535), mutable;

        /// The addresses to listen on. `*` is every IPv4 address and `::*` every IPv6 address. An address with a
        /// leading `-` is skipped if it is not available on the host. A host name resolves to its first IPv4 address;
        /// CONFIG SET blocks the server during the lookup.
        "bind" => bind: Vec<BindAddress> = "127.0.0.1 -::1", BindAddressesCodec, mutable;

        /// The path of a Unix socket to listen on.
        "unixsocket" => unixsocket: Option<PathBuf> = "", Text;

        /// The permissions of the Unix socket. With 0, the umask determines them.
        "unixsocketperm" => unixsocketperm: u32 = "0", OctalPermissions;

        /// The name of the group that owns the Unix socket. Empty means the system's default.
        "unixsocketgroup" => unixsocketgroup: Vec<u8> = "", Text;

        /// The firewall mark (`SO_MARK`) of the TCP listeners, on Linux. 0 means no mark.
        "socket-mark-id" => socket_mark_id: u32 = "0", Integer(0, u32::MAX as i64);

        /// The listen backlog: the maximum number of connections waiting to be accepted. The kernel caps it at
        /// `somaxconn`.
        "tcp-backlog" => tcp_backlog: u32 = "511", Integer(0, INT_MAX);

        /// The idle time, in seconds, before TCP keepalive probes are sent to a client. 0 disables keepalive.
        "tcp-keepalive" => tcp_keepalive: u32 = "300", Integer(0, INT_MAX), mutable;
    }

    "Clients" {
        /// The idle time, in seconds, after which a client is disconnected. 0 disables the timeout.
        "timeout" => timeout: u32 = "0", Integer(0, INT_MAX), mutable;

        /// The maximum number of connected clients. The file descriptor limit is raised accordingly.
        "maxclients" => maxclients: u32 = "10000", Integer(1, u32::MAX as i64), mutable;

        /// The number of connections, out of `maxclients`, that are reserved for clients from `priority-subnets`.
        "maxclients-reserved" => maxclients_reserved: u32 = "0", Integer(0, u32::MAX as i64), mutable;

        /// The networks whose clients may use the `maxclients-reserved` connections. If empty, none are reserved.
        "priority-subnets" => priority_subnets: Vec<Subnet> = "", SubnetsCodec, mutable;

        /// The maximum size of a command argument, and of a string value.
        "proto-max-bulk-len" => proto_max_bulk_len: u64 = "512mb", MemorySize(MEGABYTE), mutable;

        /// The maximum size of a client's query buffer. A client that exceeds it is disconnected.
        "client-query-buffer-limit" => client_query_buffer_limit: u64 = "1gb", MemorySize(MEGABYTE), mutable;

        /// The output buffer limits of each client class (`normal`, `replica`, `pubsub`). A client is disconnected when
        /// its output buffer exceeds the hard limit, or stays above the soft limit for the given seconds. 0 means no
        /// limit. The `pubsub` limit also applies to the unread messages of MONITOR and CLIENT TRACKING clients.
        "client-output-buffer-limit" => client_output_buffer_limit: OutputBufferLimits =
            "normal 0 0 0 slave 268435456 67108864 60 pubsub 33554432 8388608 60", OutputBufferLimitsCodec, mutable;

        /// The maximum total memory of all clients, as a size or a percentage of `maxmemory`. Above it, the clients
        /// that use the most memory are disconnected, except those with CLIENT NO-EVICT. 0 means no limit, and any
        /// other value below 128 KB is treated as 128 KB.
        "maxmemory-clients" => maxmemory_clients: MemoryAmount = "0", MemoryOrPercent, mutable;
    }

    "Security" {
        /// While no password is set, serve only clients that connect through loopback or the Unix socket.
        "protected-mode" => protected_mode: bool = "yes", YesNo, mutable;

        /// The password of the default user, for AUTH or HELLO. Empty means no password.
        "requirepass" => requirepass: Vec<u8> = "", Text, mutable, secret;

        /// An [ACL user](security.md#users): a name followed by rules. Repeat the directive for each user; in TOML, use
        /// an array of strings.
        "user" => users: Vec<Vec<ConfigArg>> = "", UserListCodec, secret, file_only;

        /// An [ACL role](security.md#roles), with the same syntax as `user`: a set of permissions that users are
        /// assigned with `role=`.
        "role" => roles: Vec<Vec<ConfigArg>> = "", UserListCodec, file_only;

        /// [Renames a command](security.md#renaming-commands), or disables it if the new name is `""`. Repeat the
        /// directive for each command.
        "rename-command" => renames: Vec<CommandRename> = "", RenameCommandCodec, secret, file_only;

        /// An ACL file that defines the users, instead of `user` directives. It is read at startup and by ACL LOAD, and
        /// written by ACL SAVE.
        "aclfile" => aclfile: Option<PathBuf> = "", Text;

        /// The default Pub/Sub channel permissions of a new user or selector.
        "acl-pubsub-default" => acl_pubsub_default: DefaultChannelPermissions = "resetchannels", OneOf, mutable;

        /// The maximum number of entries in ACL LOG.
        "acllog-max-len" => acllog_max_len: usize = "128", Integer(0, i64::MAX), mutable;

        /// The clients that may run DEBUG. `local` means clients that connect through loopback or the Unix socket.
        "enable-debug-command" => enable_debug_command: ProtectedActionPolicy = "no", OneOf;

        /// The clients that may change protected settings, such as `dir`, with CONFIG SET.
        "enable-protected-configs" => enable_protected_configs: ProtectedActionPolicy = "no", OneOf;
    }

    "TLS" {
        /// The TCP port for [TLS](tls.md) connections, on the `bind` addresses. 0 disables the TLS listener.
        "tls-port" => tls_port: u16 = "0", Integer(0, 65535), mutable;

        /// A PEM file with the server certificate, followed by any intermediate certificates. CONFIG SET of any `tls-`
        /// setting reloads all TLS files.
        "tls-cert-file" => tls_cert_file: Option<PathBuf> = "", Text, mutable;

        /// A PEM file with the unencrypted private key for `tls-cert-file`.
        "tls-key-file" => tls_key_file: Option<PathBuf> = "", Text, mutable;

        /// The client certificate for outgoing connections to other servers. Empty means `tls-cert-file`.
        "tls-client-cert-file" => tls_client_cert_file: Option<PathBuf> = "", Text, mutable;

        /// The private key for `tls-client-cert-file`.
        "tls-client-key-file" => tls_client_key_file: Option<PathBuf> = "", Text, mutable;

        /// A PEM file with the CA certificates that are used to verify clients and other servers.
        "tls-ca-cert-file" => tls_ca_cert_file: Option<PathBuf> = "", Text, mutable;

        /// A directory of additional CA certificates, with the file names that `openssl rehash` creates.
        "tls-ca-cert-dir" => tls_ca_cert_dir: Option<PathBuf> = "", Text, mutable;

        /// Require clients to present a certificate. With `optional`, none is required, but a presented one must be
        /// valid.
        "tls-auth-clients" => tls_auth_clients: TlsClientAuth = "yes", OneOf, mutable;

        /// Use TLS for connections to a primary.
        "tls-replication" => tls_replication: bool = "no", YesNo, mutable;

        /// Use TLS for connections to other cluster nodes, and for MIGRATE.
        "tls-cluster" => tls_cluster: bool = "no", YesNo, mutable;

        /// The allowed TLS versions: `TLSv1.2`, `TLSv1.3`, or both, separated by a space. Empty means both.
        "tls-protocols" => tls_protocols: String = "", Text, mutable;

        /// The TLS 1.2 cipher suites, in OpenSSL's cipher list format. Empty means all six supported suites.
        "tls-ciphers" => tls_ciphers: String = "", Text, mutable;

        /// The TLS 1.3 cipher suites, separated by colons. Empty means all three supported suites.
        "tls-ciphersuites" => tls_ciphersuites: String = "", Text, mutable;

        /// The key exchange groups, separated by colons: `X25519`, `P-256`, `P-384`. Empty means all three.
        "tls-groups" => tls_groups: String = "", Text, mutable;

        /// Space-separated DNS names, one of which must be in the certificate of a primary or another cluster node. A
        /// name with a leading dot matches all its subdomains. Empty accepts any name.
        "tls-expected-peer-name" => tls_expected_peer_name: String = "", Text, mutable;

        /// Select the cipher suite in the server's order of preference instead of the client's.
        "tls-prefer-server-ciphers" => tls_prefer_server_ciphers: bool = "no", YesNo, mutable;

        /// Issue session tickets, so that clients can resume TLS sessions.
        "tls-session-caching" => tls_session_caching: bool = "yes", YesNo, mutable;

        /// The lifetime of a session ticket, in seconds. It is capped at 12 hours.
        "tls-session-cache-timeout" => tls_session_cache_timeout: u32 = "300", Integer(0, INT_MAX), mutable;
    }

    "Cluster" {
        /// Run as a [cluster](cluster.md) node. There is then only one database, regardless of `databases`.
        "cluster-enabled" => cluster_enabled: bool = "no", YesNo;

        /// The file in `dir` in which the node stores its node ID and its view of the cluster.
        "cluster-config-file" => cluster_config_file: Option<PathBuf> = "nodes.conf", Text;

        /// The cluster bus port, on the `bind` addresses. 0 means the client port plus 10000.
        "cluster-port" => cluster_port: u16 = "0", Integer(0, 65535);

        /// Require `tls-cluster` in cluster mode, since TLS is the only authentication on the cluster bus. With `auto`,
        /// only an atomic slot migration from a node with a password or ACLs requires it.
        "cluster-bus-port-protected-mode" => cluster_bus_port_protected_mode: BusProtection = "auto", OneOf, mutable;

        /// The time, in milliseconds, after which an unresponsive node is flagged as possibly failing (PFAIL).
        "cluster-node-timeout" => cluster_node_timeout: i64 = "15000", LONG_DURATION, mutable;

        /// Reject all commands with keys while any hash slot is not served by a working node.
        "cluster-require-full-coverage" => cluster_require_full_coverage: bool = "yes", YesNo, mutable;

        /// Serve reads for this node's slots while the cluster is down.
        "cluster-allow-reads-when-down" => cluster_allow_reads_when_down: bool = "no", YesNo, mutable;

        /// Serve this node's shard channels while the cluster is down.
        "cluster-allow-pubsubshard-when-down" => cluster_allow_pubsubshard_when_down: bool = "yes", YesNo, mutable;

        /// Disable automatic failover on this replica; CLUSTER FAILOVER still works. `if-empty` disables it until the
        /// first sync.
        "cluster-replica-no-failover" | "cluster-slave-no-failover" => cluster_replica_no_failover: NoFailoverMode
            = "no",
            OneOf, mutable;

        /// A replica does not start an automatic failover if it has been disconnected from its primary for longer than
        /// this multiple of `cluster-node-timeout`. 0 means no limit.
        "cluster-replica-validity-factor" | "cluster-slave-validity-factor" => cluster_replica_validity_factor: u32
            = "10", Integer(0, INT_MAX), mutable;

        /// Allow a surplus replica to migrate to a primary without replicas, and a primary that loses its last slot to
        /// become a replica.
        "cluster-allow-replica-migration" => cluster_allow_replica_migration: bool = "yes", YesNo, mutable;

        /// The number of working replicas that a primary must retain for one of its other replicas to migrate.
        "cluster-migration-barrier" => cluster_migration_barrier: u32 = "1", Integer(0, INT_MAX), mutable;

        /// The maximum size of a cluster bus link's send buffer. A link that exceeds it is closed. 0 means no limit.
        "cluster-link-sendbuf-limit" => cluster_link_sendbuf_limit: u64 = "0", MemorySize(0), mutable;

        /// The source of an [atomic slot migration](cluster.md#atomic-slot-migration) pauses writes for the handoff
        /// once the destination lags by at most this many bytes.
        "cluster-slot-migration-handoff-max-lag-bytes" => cluster_slot_migration_handoff_max_lag_bytes: u64 = "1mb",
            MemorySize(0), mutable;

        /// The maximum duration, in milliseconds, of the write pause for the handoff of an atomic slot migration.
        "cluster-slot-migration-write-pause-timeout" => cluster_slot_migration_write_pause_timeout: i64 = "10000",
            Integer(0, i64::MAX), mutable;

        /// The time, in milliseconds, within which the destination of an atomic slot migration must catch up after it
        /// has applied its buffered writes. The source allows twice the time until then if that is longer.
        "cluster-slot-migration-sync-buffer-drain-timeout" => cluster_slot_migration_sync_buffer_drain_timeout: i64 =
            "60000", Integer(0, i64::MAX), mutable, hidden;

        /// The number of finished tasks that CLUSTER MIGRATION STATUS reports.
        "cluster-slot-migration-max-archived-tasks" => cluster_slot_migration_max_archived_tasks: usize = "32",
            Integer(1, INT_MAX), mutable, hidden;

        /// The metrics that [CLUSTER SLOT-STATS](cluster.md#slot-statistics) reports in addition to the key count.
        "cluster-slot-stats-enabled" => cluster_slot_stats_enabled: SlotMetrics = "no", SlotMetricsCodec, mutable;

        /// The IP address that this node announces. If empty, other nodes use the address that they observe.
        "cluster-announce-ip" => cluster_announce_ip: String = "", AnnouncedField::Ip, mutable;

        /// The client port that this node announces. 0 means `port`.
        "cluster-announce-port" => cluster_announce_port: u16 = "0", Integer(0, 65535), mutable;

        /// The TLS client port that this node announces. 0 means `tls-port`.
        "cluster-announce-tls-port" => cluster_announce_tls_port: u16 = "0", Integer(0, 65535), mutable;

        /// The cluster bus port that this node announces. 0 means the port that the bus listens on.
        "cluster-announce-bus-port" => cluster_announce_bus_port: u16 = "0", Integer(0, 65535), mutable;

        /// The host name that this node announces to clients.
        "cluster-announce-hostname" => cluster_announce_hostname: String = "", AnnouncedField::Hostname, mutable;

        /// A human-readable name for this node, which other nodes use in their logs.
        "cluster-announce-human-nodename" => cluster_announce_human_nodename: String = "",
            AnnouncedField::HumanNodename, mutable;

        /// The type of endpoint that redirections and CLUSTER SLOTS report for a node.
        "cluster-preferred-endpoint-type" => cluster_preferred_endpoint_type: EndpointType = "ip", OneOf, mutable;
    }

    "Threads and the event loop" {
        /// The number of threads that handle sockets, including the main thread, so 1 means no IO threads. `auto`
        /// [uses IO threads](tuning.md#choosing-io-threads) only while the main thread is saturated and a core is free.
        "io-threads" => io_threads: IoThreads = "auto", OneOf, mutable;

        /// [Pin](tuning.md#pinning) each IO thread to one core.
        "io-threads-pinning" => io_threads_pinning: bool = "yes", YesNo, allow_noop_set;

        /// The cores to pin IO threads to. If empty, they are selected from the process's CPU affinity mask.
        "io-threads-cpulist" => io_threads_cpulist: Vec<usize> = "", CpuList, allow_noop_set;

        /// After a command from a single client that waits for each reply, the main thread
        /// [polls](tuning.md#a-single-client) for the next one for up to this many microseconds. 0 disables that.
        "busy-poll-us" => busy_poll_us: u64 = "150", Integer(0, 1000), mutable;

        /// A command with at least this much work is [deferred](large-commands.md) to a compute thread. A unit is one
        /// small element of a reply, or 128 bytes. 0 defers every command that can be deferred.
        "deferred-command-threshold" => deferred_command_threshold: usize = "16384", Integer(0, i64::MAX), mutable;

        /// The number of deferred commands that compute at once. Further ones wait.
        "deferred-command-threads" => deferred_command_threads: usize = "4", Integer(1, 1024), mutable;

        /// The number of deferred reads and MIGRATE commands that may be in progress, including those that wait for
        /// their client or target. Further ones wait.
        "deferred-command-max-jobs" => deferred_command_max_jobs: usize = "256", Integer(1, 16384), mutable;

        /// The readiness API that the event loops use. `auto` selects the best one for the platform; `polling` uses
        /// kqueue or event ports where available.
        "event-backend" => event_backend: EventBackend = "auto", OneOf, allow_noop_set;

        /// The frequency, in runs per second, of periodic tasks such as client timeouts and statistics.
        "hz" => hz: u32 = "10", ClampedInteger(Integer(0, INT_MAX), 1, 500), mutable;

        /// Increase the effective `hz`, up to 500, with the number of connected clients.
        "dynamic-hz" => dynamic_hz: bool = "yes", YesNo, mutable;
    }

    "Keys" {
        /// The number of databases available to SELECT.
        "databases" => databases: usize = "16", Integer(1, 1_000_000);

        /// The CPU effort spent on active expiry. A higher value frees the memory of expired keys sooner, but increases
        /// latency.
        "active-expire-effort" => active_expire_effort: u32 = "1", Integer(1, 10), mutable;

        /// Let SCAN and RANDOMKEY delete the expired keys that they find inside a transaction or a script. With `no`,
        /// the propagated transaction has no deletions of unrelated keys, which a proxy could reject as cross-slot.
        "lazyexpire-nested-arbitrary-keys" => lazyexpire_nested_arbitrary_keys: bool = "yes", YesNo, mutable, hidden;

        /// Free large expired values in the background.
        "lazyfree-lazy-expire" => lazyfree_lazy_expire: bool = "yes", YesNo, mutable;

        /// Free large overwritten values in the background.
        "lazyfree-lazy-server-del" => lazyfree_lazy_server_del: bool = "yes", YesNo, mutable;

        /// Make DEL free large values in the background, as UNLINK does.
        "lazyfree-lazy-user-del" => lazyfree_lazy_user_del: bool = "yes", YesNo, mutable;

        /// Make FLUSHDB and FLUSHALL reply before the memory is freed, unless SYNC is specified. Neither mode blocks
        /// other clients.
        "lazyfree-lazy-user-flush" => lazyfree_lazy_user_flush: bool = "yes", YesNo, mutable;
    }

    "Memory limit" {
        /// The memory limit. Client, persistence and replication buffers do not count toward it. 0 means no limit.
        "maxmemory" => maxmemory: usize = "0", MemorySize(0), mutable;

        /// The eviction policy at `maxmemory`. If no key can be evicted, commands that allocate memory are rejected.
        "maxmemory-policy" => maxmemory_policy: EvictionPolicy = "noeviction", OneOf, mutable;

        /// The number of keys sampled per eviction. A higher value is more accurate, but slower.
        "maxmemory-samples" => maxmemory_samples: usize = "5", Integer(1, 64), mutable;

        /// Limits how long one eviction cycle may block the server: 0.5 ms at 10, 15% more for each step above 10, and
        /// no limit at 100.
        "maxmemory-eviction-tenacity" => maxmemory_eviction_tenacity: u32 = "10", Integer(0, 100), mutable;

        /// The logarithmic factor of the LFU counter: a higher value makes it grow more slowly. At 10, it saturates
        /// after about a million accesses.
        "lfu-log-factor" => lfu_log_factor: u32 = "10", Integer(0, INT_MAX), mutable;

        /// The idle time, in minutes, for which a key's LFU counter is decremented by one. 0 disables decay.
        "lfu-decay-time" => lfu_decay_time: u32 = "1", Integer(0, INT_MAX), mutable;

        /// Free large evicted values in the background.
        "lazyfree-lazy-eviction" => lazyfree_lazy_eviction: bool = "yes", YesNo, mutable;
    }

    "Append-only file" {
        /// Write every change to the AOF before acknowledging it, and load the AOF at startup.
        "appendonly" => appendonly: bool = "yes", YesNo, mutable;

        /// The fsync policy of the AOF, which determines how many writes a power loss can lose. Killing the process
        /// loses no acknowledged write under any policy.
        "appendfsync" => appendfsync: FsyncPolicy = "everysec", OneOf, mutable;

        /// The subdirectory of `dir` that contains the AOF files.
        "appenddirname" => appenddirname: OsString = "appendonlydir",
            ByteFileName { setting: "appenddirname", may_be_empty: false };

        /// The prefix of the AOF file names.
        "appendfilename" => appendfilename: String = "appendonly.aof", FileName("appendfilename");

        /// Rewrite the AOF when it has grown by this percentage since the last rewrite or load. 0 disables automatic
        /// rewrites.
        "auto-aof-rewrite-percentage" => auto_aof_rewrite_percentage: u32 = "100", Integer(0, INT_MAX), mutable;

        /// The minimum AOF size for an automatic rewrite.
        "auto-aof-rewrite-min-size" => auto_aof_rewrite_min_size: u64 = "64mb", MemorySize(0), mutable;

        /// The percentage of time that automatic rewrites may take. Beyond it, a rewrite is
        /// [postponed](persistence.md#snapshots-and-rewrites). 100 never postpones one.
        "auto-aof-rewrite-duty-cycle" => auto_aof_rewrite_duty_cycle: u32 = "5", Integer(1, 100), mutable;

        /// At startup, truncate an incomplete command or transaction that a crash left at the end of the AOF. With
        /// `no`, startup fails instead.
        "aof-load-truncated" => aof_load_truncated: bool = "yes", YesNo, mutable;

        /// Write a timestamp annotation to the AOF once per second, so that it can be truncated for point-in-time
        /// recovery.
        "aof-timestamp-enabled" => aof_timestamp_enabled: bool = "no", YesNo, mutable;
    }

    "Snapshots" {
        /// The save points. An RDB snapshot is saved when both the seconds and the number of changes of any pair are
        /// reached, and at shutdown. If empty, snapshots are saved only on request.
        "save" => save: Vec<SavePoint> = "3600 1 300 100 60 10000", SavePointsCodec, mutable;

        /// The name of the RDB file in `dir`. If empty, no RDB file is loaded, and saving fails.
        "dbfilename" => dbfilename: OsString = "dump.rdb", ByteFileName { setting: "dbfilename", may_be_empty: true },
            mutable, protected;

        /// Reject writes while save points are configured and the last save has failed.
        "stop-writes-on-bgsave-error" => stop_writes_on_bgsave_error: bool = "yes", YesNo, mutable;

        /// Compress strings in RDB snapshots and DUMP payloads.
        "rdbcompression" => rdbcompression: bool = "yes", YesNo, mutable;

        /// Write a checksum in RDB snapshots, and verify it when loading.
        "rdbchecksum" => rdbchecksum: bool = "yes", YesNo;

        /// The SHUTDOWN options to use on SIGTERM. `safe` and `failover` concern
        /// [cluster primaries](cluster.md#shutting-down-a-primary).
        "shutdown-on-sigterm" => shutdown_on_sigterm: ShutdownOptions = "default", ShutdownOptionsCodec, mutable;

        /// The SHUTDOWN options to use on SIGINT.
        "shutdown-on-sigint" => shutdown_on_sigint: ShutdownOptions = "default", ShutdownOptionsCodec, mutable;

        /// For tests: the delay, in microseconds, after saving each key.
        "rdb-key-save-delay" => rdb_key_save_delay: u64 = "0", ClampedInteger(ANY_I32, 0, INT_MAX), mutable, hidden;

        /// For tests: the delay, in microseconds, after loading each key or batch of commands.
        "key-load-delay" => key_load_delay: u64 = "0", ClampedInteger(ANY_I32, 0, INT_MAX), mutable, hidden;
    }

    "Backups" {
        /// The subdirectory of `dir` in which BACKUP creates its files. BACKUP CLEANUP removes every file in it.
        "backupdirname" => backupdirname: OsString = "backupdir",
            ByteFileName { setting: "backupdirname", may_be_empty: false };

        /// Remove a sealed backup after this many seconds. 0 keeps it until BACKUP CLEANUP.
        "backup-sealed-ttl" => backup_sealed_ttl: i64 = "0", Integer(0, i64::MAX), mutable;

        /// An RDB file, AOF file or AOF manifest that every startup loads instead of the files in `dir`, to
        /// [restore a backup](persistence.md#backups).
        "preload-file" => preload_file: Option<PreloadFile> = "", PreloadFileCodec;
    }

    "Defragmentation and memory release" {
        /// Enable active defragmentation, which relocates data when [many pages are partly
        /// empty](memory.md#resident-memory).
        "activedefrag" => activedefrag: bool = "yes", YesNo, mutable;

        /// Defragmentation starts only if fragmentation wastes more than this amount of memory.
        "active-defrag-ignore-bytes" => active_defrag_ignore_bytes: usize = "8mb", MemorySize(1), mutable;

        /// Defragmentation starts only if fragmentation exceeds this percentage of the used memory.
        "active-defrag-threshold-lower" => active_defrag_threshold_lower: usize = "10", Integer(0, 1000), mutable;

        /// The fragmentation percentage at which defragmentation uses its maximum share of CPU time.
        "active-defrag-threshold-upper" => active_defrag_threshold_upper: usize = "100", Integer(0, 1000), mutable;

        /// The percentage of the main thread's time that defragmentation uses at the lower threshold.
        "active-defrag-cycle-min" => active_defrag_cycle_min: usize = "1", Integer(1, 99), mutable;

        /// The percentage of the main thread's time that defragmentation uses at the upper threshold.
        "active-defrag-cycle-max" => active_defrag_cycle_max: usize = "25", Integer(1, 99), mutable;

        /// The maximum time, in microseconds, for which one defragmentation cycle blocks the server.
        "active-defrag-cycle-us" => active_defrag_cycle_us: u64 = "500", Integer(0, 100_000), mutable;

        /// Disable transparent huge pages. Unlike in Redis, they are safe, since the server does not fork, and they
        /// make large datasets about 10% faster.
        "disable-thp" => disable_thp: bool = "no", YesNo;
    }

    "Replication" {
        /// The primary to replicate from. Use REPLICAOF to change it at runtime.
        "replicaof" | "slaveof" => replicaof: Option<Endpoint> = "", HostAndPort;

        /// The user name with which a replica authenticates to its primary.
        "masteruser" | "primaryuser" => masteruser: Vec<u8> = "", Text, mutable, secret;

        /// The password with which a replica authenticates to its primary.
        "masterauth" | "primaryauth" => masterauth: Vec<u8> = "", Text, mutable, secret;

        /// Reject write commands on a replica.
        "replica-read-only" | "slave-read-only" => replica_read_only: bool = "yes", YesNo, mutable;

        /// Serve possibly stale data on a replica while its link to the primary is down. With `no`, it replies
        /// `-MASTERDOWN`.
        "replica-serve-stale-data" | "slave-serve-stale-data" => replica_serve_stale_data: bool = "yes", YesNo, mutable;

        /// Ignore `maxmemory` on a replica, so that it evicts only the keys that its primary evicts.
        "replica-ignore-maxmemory" | "slave-ignore-maxmemory" => replica_ignore_maxmemory: bool = "yes", YesNo, mutable;

        /// The failover priority for Sentinel, which promotes the replica with the lowest value. A replica with 0 is
        /// never promoted.
        "replica-priority" | "slave-priority" => replica_priority: u32 = "100", Integer(0, INT_MAX), mutable;

        /// Include this replica in Sentinel's replies to clients.
        "replica-announced" => replica_announced: bool = "yes", YesNo, mutable;

        /// The address that this replica announces to its primary. Empty means the source address of its connection.
        "replica-announce-ip" | "slave-announce-ip" => replica_announce_ip: String = "", Text, mutable;

        /// The port that this replica announces to its primary. 0 means its listening port.
        "replica-announce-port" | "slave-announce-port" => replica_announce_port: u16 = "0", Integer(0, 65535), mutable;

        /// The number of replicas that must [acknowledge a write](replication.md#synchronous-replication) before the
        /// client receives the reply.
        "sync-replicas" => sync_replicas: usize = "0", Integer(0, INT_MAX), mutable;

        /// The time, in milliseconds, after which a write that is waiting for `sync-replicas` acknowledgements gets an
        /// error reply.
        "sync-replicas-timeout" => sync_replicas_timeout: i64 = "5000", Integer(1, INT_MAX), mutable;

        /// Reject writes unless at least this many replicas have responded within `min-replicas-max-lag`.
        "min-replicas-to-write" | "min-slaves-to-write" => min_replicas_to_write: usize = "0",
            Integer(0, INT_MAX), mutable;

        /// The maximum lag, in seconds, of a replica that counts toward `min-replicas-to-write`. 0 disables the check.
        "min-replicas-max-lag" | "min-slaves-max-lag" => min_replicas_max_lag: i64 = "10", Integer(0, INT_MAX), mutable;

        /// The size of the replication backlog, which lets a replica that reconnects use a partial resync instead of a
        /// full sync.
        "repl-backlog-size" => repl_backlog_size: u64 = "1mb", MemorySize(1), mutable;

        /// The time without replicas, in seconds, after which a primary frees the backlog. 0 means never.
        "repl-backlog-ttl" => repl_backlog_ttl: i64 = "3600", LONG_DURATION, mutable;

        /// The time, in seconds, that a full sync waits for more replicas, so that they can share one snapshot.
        "repl-diskless-sync-delay" => repl_diskless_sync_delay: i64 = "0", Integer(0, INT_MAX), mutable;

        /// The interval, in seconds, between a primary's heartbeats to its replicas.
        "repl-ping-replica-period" | "repl-ping-slave-period" =>
            repl_ping_replica_period: i64 = "10", Integer(1, INT_MAX), mutable;

        /// The time without received data, in seconds, after which either side closes the replication link.
        "repl-timeout" => repl_timeout: i64 = "60", Integer(1, INT_MAX), mutable;

        /// Makes a primary keep expired keys and evict nothing, while a migration tool copies another server into it.
        /// See [Import mode](replication.md#import-mode).
        "import-mode" => import_mode: bool = "no", YesNo, mutable;

        /// The maximum time, in seconds, that a shutdown waits for replicas to catch up.
        "shutdown-timeout" => shutdown_timeout: i64 = "10", Integer(0, INT_MAX), mutable;
    }

    "Hashes" {
        /// The maximum number of fields in a packed hash, which is stored in a single allocation.
        "hash-max-listpack-entries" | "hash-max-ziplist-entries" =>
            hash_max_listpack_entries: usize = "512", Integer(0, i64::MAX), mutable;

        /// The maximum size of a field name or value in a packed hash.
        "hash-max-listpack-value" | "hash-max-ziplist-value" =>
            hash_max_listpack_value: u64 = "64", MemorySize(0), mutable;
    }

    "Bitmaps" {
        /// Makes SETBIT, BITFIELD and BITOP write [compressed bitmaps](bitmaps.md) instead of strings. It has no effect
        /// on a replica.
        "bitmap-default-roaring" => bitmap_default_roaring: bool = "no", YesNo, mutable;
    }

    "HyperLogLog" {
        /// The maximum size of a sparse HyperLogLog. The dense encoding uses 12 KB, and is faster to update.
        "hll-sparse-max-bytes" => hll_sparse_max_bytes: usize = "3000", MemorySize(0), mutable;
    }

    "Streams" {
        /// The maximum number of entries in one stream node. Trimming with `~` removes only entire nodes. 0 means no
        /// limit.
        "stream-node-max-entries" => stream_node_max_entries: usize = "100", Integer(0, i64::MAX), mutable;

        /// The maximum size of one stream node, in bytes as Redis would count them. 0 means no limit.
        "stream-node-max-bytes" => stream_node_max_bytes: u64 = "4096", MemorySize(0), mutable;

        /// The maximum size in bytes of a block of array elements, which is never more than 16 KB. Smaller blocks are
        /// faster to modify, and larger ones use less memory. In Redis, the unit is elements.
        "array-slice-size" => array_slice_size: usize = "4096", PowerOfTwo(Integer(256, 65536)), mutable;

        /// The number of seconds for which a stream detects duplicates of an entry added with `XADD IDMP` or
        /// `IDMPAUTO`. A stream keeps the value from its first use of idempotent producers. XCFGSET changes it.
        "stream-idmp-duration" => stream_idmp_duration: u32 = "100", Integer(1, 86_400), mutable;

        /// The maximum number of idempotent IDs that a stream tracks for each producer. A stream keeps the value from
        /// its first use of idempotent producers. XCFGSET changes it.
        "stream-idmp-maxsize" => stream_idmp_maxsize: u32 = "100", Integer(1, 10_000), mutable;
    }

    "Notifications and tracking" {
        /// The keyspace notifications to publish. `K` publishes on `__keyspace@DB__:KEY` and `E` on
        /// `__keyevent@DB__:EVENT`. `S`, `T`, `I` and `V` publish the affected hash fields or set members. At least one
        /// of these six is required. The classes are `g` generic, `$` string, `l` list, `s` set, `h` hash, `z` sorted
        /// set, `t` stream, `x` expired, `e` evicted, `d` module and `a` array, or `A` for all of these; and `n` new
        /// key, `o` overwritten, `c` type changed and `m` key miss. `b` and `p` are accepted, but produce no events.
        "notify-keyspace-events" => notify_keyspace_events: EventClass = "", KeyspaceEventsCodec, mutable;

        /// The maximum number of keys in the CLIENT TRACKING invalidation table. Above it, random keys are invalidated.
        /// 0 means no limit.
        "tracking-table-max-keys" => tracking_table_max_keys: u64 = "1000000", Integer(0, i64::MAX), mutable;
    }

    "Lists and sets" {
        /// The maximum size of a packed list. A positive value is a number of elements, subject to a limit of 8 KB; -1
        /// to -5 select a size from 4 KB to 64 KB.
        "list-max-listpack-size" | "list-max-ziplist-size" => list_max_listpack_size: i32 = "-2",
            ANY_I32, mutable;

        /// The maximum number of members in a set that is packed as integers (intset).
        "set-max-intset-entries" => set_max_intset_entries: usize = "512", Integer(0, i64::MAX), mutable;

        /// The maximum number of members in any other packed set.
        "set-max-listpack-entries" => set_max_listpack_entries: usize = "128", Integer(0, i64::MAX), mutable;

        /// The maximum size, in bytes, of a member of a packed set.
        "set-max-listpack-value" => set_max_listpack_value: usize = "64", Integer(0, i64::MAX), mutable;
    }

    "Sorted sets" {
        /// The maximum number of members in a packed sorted set. The packed encoding uses less memory, but lookups are
        /// linear.
        "zset-max-listpack-entries" | "zset-max-ziplist-entries" =>
            zset_max_listpack_entries: usize = "128", Integer(0, i64::MAX), mutable;

        /// The maximum size, in bytes, of a member of a packed sorted set.
        "zset-max-listpack-value" | "zset-max-ziplist-value" =>
            zset_max_listpack_value: usize = "64", MemorySize(0), mutable;
    }

    "Scripting" {
        /// The execution time of a script, in milliseconds, after which other clients receive `-BUSY` replies and the
        /// script can be killed. 0 means never.
        "busy-reply-threshold" | "lua-time-limit" => busy_reply_threshold: u64 = "5000", Integer(0, i64::MAX), mutable;

        /// The memory limit for Lua, applied separately to scripts and to functions. It also limits the size of a
        /// command that a script calls, and of the script's reply.
        "lua-memory-limit" => lua_memory_limit: usize = "1gb", MemorySize(1 << 20), mutable;
    }

    "Monitoring" {
        /// The execution time, in microseconds, at which a command is added to the slow log. -1 disables the slow log.
        /// With a value below a few milliseconds, every command is timed precisely, which reduces throughput slightly.
        "slowlog-log-slower-than" | "commandlog-execution-slower-than" => slowlog_log_slower_than: i64 = "10000",
            Integer(-1, i64::MAX), mutable;

        /// The maximum number of entries in the slow log.
        "slowlog-max-len" | "commandlog-slow-execution-max-len" => slowlog_max_len: usize = "128",
            Integer(0, i64::MAX), mutable;

        /// The maximum number of arguments stored in an entry of SLOWLOG or COMMANDLOG.
        "slowlog-entry-max-argc" => slowlog_entry_max_argc: usize = "32", Integer(2, INT_MAX), mutable;

        /// The maximum number of bytes stored per argument in an entry of SLOWLOG or COMMANDLOG.
        "slowlog-entry-max-string-len" => slowlog_entry_max_string_len: usize = "128", Integer(1, i64::MAX), mutable;

        /// The size at which a command is added to the log of large requests (COMMANDLOG). -1 disables that log.
        "commandlog-request-larger-than" => commandlog_request_larger_than: i64 = "1048576", MemorySize(-1), mutable;

        /// The maximum number of entries in the log of large requests.
        "commandlog-large-request-max-len" => commandlog_large_request_max_len: usize = "128",
            Integer(0, i64::MAX), mutable;

        /// The reply size at which a command is added to the log of large replies (COMMANDLOG). -1 disables that log.
        "commandlog-reply-larger-than" => commandlog_reply_larger_than: i64 = "1048576", MemorySize(-1), mutable;

        /// The maximum number of entries in the log of large replies.
        "commandlog-large-reply-max-len" => commandlog_large_reply_max_len: usize = "128",
            Integer(0, i64::MAX), mutable;

        /// Measure the CPU time of slow commands and event loop iterations, to detect that the main thread was
        /// [blocked or preempted](monitoring.md#command-logs).
        "off-cpu-tracking" => off_cpu_tracking: bool = "yes", YesNo, mutable;

        /// Report the [histograms of consumer groups](monitoring.md#size-histograms) in `INFO streams`.
        "stream-stats" => stream_stats: bool = "no", YesNo, mutable;

        /// The duration, in milliseconds, at which the latency monitor (LATENCY) records an event. 0 disables it.
        "latency-monitor-threshold" => latency_monitor_threshold: u64 = "0", Integer(0, i64::MAX), mutable;

        /// Record a latency histogram for each command.
        "latency-tracking" => latency_tracking: bool = "yes", YesNo, mutable;

        /// The percentiles that `INFO latencystats` reports.
        "latency-tracking-info-percentiles" => latency_tracking_info_percentiles: Vec<f64> = "50 99 99.9",
            Percentiles, mutable;
    }

    "Modules" {
        /// A module to load at startup, with its arguments. Repeat the directive for each module; see
        /// [modules](modules.md).
        "loadmodule" => modules: Vec<Vec<ConfigArg>> = "", LoadModuleCodec, file_only;

        /// The clients that may load and unload modules with MODULE, which lets them run arbitrary code in the server
        /// process.
        "enable-module-command" => enable_module_command: ProtectedActionPolicy = "no", OneOf;
    }

    "Process and logging" {
        /// Run as a daemon. The command exits with status 0 once the server is listening; otherwise it prints the error
        /// and exits with status 1. Also set `logfile`, because a daemon's standard output is discarded.
        "daemonize" => daemonize: bool = "no", YesNo;

        /// A file that contains the process ID while the server runs. Startup fails if the file belongs to a running
        /// process.
        "pidfile" => pidfile: Option<PathBuf> = "", Text;

        /// The file to append the log to. Empty means standard output. The file can be rotated without signaling the
        /// server.
        "logfile" => logfile: Option<PathBuf> = "", Text;

        /// The log verbosity. Crash reports are logged at every level.
        "loglevel" => loglevel: LogLevel = "notice", OneOf, mutable;

        /// The log line format: plain text, or logfmt or JSON with the fields `pid`, `timestamp`, `level` and
        /// `message`.
        "log-format" => log_format: LogFormat = "legacy", OneOf, mutable;

        /// Omit keys and arguments from log messages about data that cannot be loaded or replayed.
        "hide-user-data-from-log" => hide_user_data_from_log: bool = "no", YesNo, mutable;

        /// The init system to notify of readiness, if it started the server; `daemonize` then has no effect. systemd is
        /// notified when the data is loaded. For Upstart, the process stops itself with SIGSTOP once it is listening.
        "supervised" => supervised: SupervisionMode = "systemd", OneOf;

        /// The TCP port that serves [`/metrics` and `/ready`](monitoring.md#prometheus) on the `bind` addresses. 0
        /// disables it.
        "metrics-port" => metrics_port: u16 = "0", Integer(0, 65535), mutable;

        /// The working directory. A relative `pidfile`, `logfile` or `unixsocket` path is resolved against it.
        "dir" => dir: PathBuf = ".", ExistingDirectory, mutable, protected;
    }
}

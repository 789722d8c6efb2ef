//! Settings whose value is an enumeration.

use super::codec::{Integer, TextCodec};
use super::value_domain::ValueDomain;

/// The codec for every enum in this file.
pub(super) struct OneOf;

/// Declares an enum with a configuration name for each variant, and implements its codec on [`OneOf`].
macro_rules! choices {
    ($(#[$doc:meta])+ $type:ident { $($(#[$variant_doc:meta])+ $variant:ident = $name:literal,)+ }) => {
        $(#[$doc])+
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $type {
            $($(#[$variant_doc])+ $variant,)+
        }

        impl $type {
            /// Returns the name of the variant in the configuration.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }
        }

        impl TextCodec<$type> for OneOf {
            fn parse(&self, text: &str) -> Result<$type, String> {
                match text.to_ascii_lowercase().as_str() {
                    $($name => Ok($type::$variant),)+
                    _ => Err(format!("argument(s) must be one of the following: {}", [$($name),+].join(", "))),
                }
            }

            fn format_text(&self, value: &$type) -> String {
                value.name().to_owned()
            }

            fn get_domain(&self) -> ValueDomain {
                ValueDomain::from_names([$($name),+], false)
            }

            fn document_syntax(&self) -> String {
                [$(concat!("`", $name, "`")),+].join(", ")
            }
        }
    };
}

choices! {
    /// The log verbosity.
    LogLevel {
        /// Everything, including `tracing::trace!`.
        Debug = "debug",
        /// `tracing::debug!` and above.
        Verbose = "verbose",
        /// `tracing::info!` and above.
        Notice = "notice",
        /// `tracing::warn!` and above.
        Warning = "warning",
        /// Only crash reports.
        Nothing = "nothing",
    }
}

choices! {
    /// The format of a log line.
    LogFormat {
        /// Plain text.
        Legacy = "legacy",
        /// `name=value` pairs.
        Logfmt = "logfmt",
        /// A JSON object.
        Json = "json",
    }
}

choices! {
    /// The init system that supervises the process.
    SupervisionMode {
        /// Upstart, if it has set `UPSTART_JOB`.
        Upstart = "upstart",
        /// systemd, if it has set `NOTIFY_SOCKET`.
        Systemd = "systemd",
        /// Upstart or systemd, detected from the environment.
        Auto = "auto",
        /// No supervision.
        No = "no",
    }
}

choices! {
    /// The clients that may perform a protected operation.
    ProtectedActionPolicy {
        /// No client.
        No = "no",
        /// All clients.
        Yes = "yes",
        /// Clients connected through loopback or a Unix socket.
        Local = "local",
    }
}

choices! {
    /// The default Pub/Sub channel permissions of a new user.
    DefaultChannelPermissions {
        /// All channels.
        All = "allchannels",
        /// No channels.
        None = "resetchannels",
    }
}

choices! {
    /// The client certificate policy for TLS connections.
    TlsClientAuth {
        /// No certificate is requested.
        No = "no",
        /// A valid certificate is required.
        Yes = "yes",
        /// A certificate is optional, but must be valid if presented.
        Optional = "optional",
    }
}

choices! {
    /// The readiness API that the event loops use.
    EventBackend {
        /// The best backend available on the platform.
        Auto = "auto",
        /// Linux's epoll.
        Epoll = "epoll",
        /// The `polling` crate: kqueue, event ports or epoll.
        Polling = "polling",
        /// select, which cannot watch descriptors past FD_SETSIZE.
        Select = "select",
    }
}

choices! {
    /// The keys to evict at `maxmemory`. The `Volatile` policies evict only keys with a TTL.
    EvictionPolicy {
        /// The least recently used keys with a TTL.
        VolatileLru = "volatile-lru",
        /// The least frequently used keys with a TTL.
        VolatileLfu = "volatile-lfu",
        /// Random keys with a TTL.
        VolatileRandom = "volatile-random",
        /// The keys with the earliest expiry time.
        VolatileTtl = "volatile-ttl",
        /// The least recently modified keys with a TTL.
        VolatileLrm = "volatile-lrm",
        /// The least recently used keys.
        AllKeysLru = "allkeys-lru",
        /// The least frequently used keys.
        AllKeysLfu = "allkeys-lfu",
        /// Random keys.
        AllKeysRandom = "allkeys-random",
        /// The least recently modified keys.
        AllKeysLrm = "allkeys-lrm",
        /// No key is evicted.
        NoEviction = "noeviction",
    }
}

/// The order in which a policy evicts keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EvictionOrder {
    LeastRecentlyUsed,
    LeastRecentlyModified,
    LeastFrequentlyUsed,
    EarliestExpiry,
    Random,
}

impl EvictionPolicy {
    /// Returns the eviction order, or `None` for `noeviction`.
    pub fn eviction_order(self) -> Option<EvictionOrder> {
        match self {
            Self::VolatileLru | Self::AllKeysLru => Some(EvictionOrder::LeastRecentlyUsed),
            Self::VolatileLrm | Self::AllKeysLrm => Some(EvictionOrder::LeastRecentlyModified),
            Self::VolatileLfu | Self::AllKeysLfu => Some(EvictionOrder::LeastFrequentlyUsed),
            Self::VolatileRandom | Self::AllKeysRandom => Some(EvictionOrder::Random),
            Self::VolatileTtl => Some(EvictionOrder::EarliestExpiry),
            Self::NoEviction => None,
        }
    }

    /// Returns true if the policy never evicts keys without a TTL.
    pub fn is_volatile(self) -> bool {
        !matches!(self, Self::AllKeysLru | Self::AllKeysLfu | Self::AllKeysRandom | Self::AllKeysLrm)
    }
}

choices! {
    /// The fsync policy of the AOF.
    FsyncPolicy {
        /// Before a write is acknowledged.
        Always = "always",
        /// Once per second.
        EverySecond = "everysec",
        /// Never explicitly: the kernel schedules the writeback.
        Never = "no",
    }
}

/// The number of threads that handle sockets, including the main thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IoThreads {
    /// Determined at startup from the available cores and CPU quota.
    Auto,
    /// A fixed count, from 1 to [`IoThreads::MAX`].
    Count(usize),
}

impl IoThreads {
    /// The maximum thread count.
    pub const MAX: usize = 256;
}

impl TextCodec<IoThreads> for OneOf {
    fn parse(&self, text: &str) -> Result<IoThreads, String> {
        if text.eq_ignore_ascii_case("auto") {
            return Ok(IoThreads::Auto);
        }
        let parse_result = Integer(1, IoThreads::MAX as i64).parse(text).map(IoThreads::Count);
        parse_result.map_err(|_| format!("argument must be 'auto' or between 1 and {} inclusive", IoThreads::MAX))
    }

    fn format_text(&self, value: &IoThreads) -> String {
        match value {
            IoThreads::Auto => "auto".to_owned(),
            IoThreads::Count(count) => count.to_string(),
        }
    }

    fn document_syntax(&self) -> String {
        format!("`auto`, 1 to {}", IoThreads::MAX)
    }
}

choices! {
    /// The type of endpoint that a cluster node advertises to clients.
    EndpointType {
        /// The node's IP address.
        Ip = "ip",
        /// The node's `cluster-announce-hostname`.
        Hostname = "hostname",
        /// No host: the client uses the host of its current connection, with the node's port.
        Unknown = "unknown-endpoint",
    }
}

choices! {
    /// The condition under which automatic failover is disabled on a cluster replica.
    NoFailoverMode {
        /// Automatic failover is enabled.
        No = "no",
        /// Automatic failover is disabled.
        Yes = "yes",
        /// Automatic failover is disabled while the replication offset is zero.
        IfEmpty = "if-empty",
    }
}

choices! {
    /// How a node treats a cluster bus that `tls-cluster` does not authenticate.
    BusProtection {
        /// It refuses to start.
        Yes = "yes",
        /// It trusts every host that can reach the bus.
        No = "no",
        /// It starts, but the bus grants no access to keys that ACLs protect.
        Auto = "auto",
    }
}

//! The reference servers, Redis and Valkey, and which command families their installed versions implement.

use std::sync::LazyLock;

use crate::support::{Launcher, Server};

/// The server that a command family is compared with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reference {
    /// Redis 8.8 or later. Valkey can replicate the resulting data.
    Common,
    /// Redis 8.8 or later.
    Redis,
    /// Redis 8.12 or later.
    NewestRedis,
    /// Valkey 9.1 or later.
    Valkey,
    /// Valkey 9.2 or later.
    NewestValkey,
}

impl Reference {
    /// Returns the name of the environment variable that holds the path of the server's binary.
    pub fn get_env_var(self) -> &'static str {
        if matches!(self, Self::Valkey | Self::NewestValkey) { "VALKEY_SERVER" } else { "REDIS_SERVER" }
    }

    /// Starts the binary whose path is in `REDIS_SERVER` or `VALKEY_SERVER`.
    pub fn start_server(self, flags: &str) -> Server {
        Launcher::for_reference_server(self.get_env_var(), flags).start()
    }

    /// Returns true if the installed server is new enough.
    pub fn is_installed(self) -> bool {
        match self {
            Self::NewestRedis => !is_redis_outdated(),
            Self::NewestValkey => !is_valkey_outdated(),
            _ => true,
        }
    }

    /// Returns true if `implementation`, which is `ternkv`, `REDIS_SERVER` or `VALKEY_SERVER`, can hold the data of a
    /// family with this reference.
    pub fn is_implemented_by(self, implementation: &str) -> bool {
        self == Self::Common
            || implementation == "ternkv"
            || implementation == self.get_env_var() && self.is_installed()
    }
}

/// Returns true if `REDIS_SERVER` is older than the target version, Redis 8.12.
pub fn is_redis_outdated() -> bool {
    static VERSION: LazyLock<[u32; 3]> =
        LazyLock::new(|| Reference::Redis.start_server("").connect().get_version("redis_version"));
    *VERSION < [8, 12, 0]
}

/// Returns true if `VALKEY_SERVER` is older than the target version, Valkey 9.2.
pub fn is_valkey_outdated() -> bool {
    static VERSION: LazyLock<[u32; 3]> =
        LazyLock::new(|| Reference::Valkey.start_server("").connect().get_version("valkey_version"));
    *VERSION < [9, 2, 0]
}

//! Constants of the RDB format: versions, opcodes, value types and length prefixes.

use std::fmt;

use crc_fast::{CrcAlgorithm, Digest};

/// The version of an RDB file or DUMP payload. Redis and Valkey share the versions up to 11; Valkey's own start at 80.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RdbVersion(pub u16);

impl RdbVersion {
    /// The newest version that both Redis and Valkey read.
    pub const PORTABLE: Self = Self(11);
    /// ternkv's own version, for a dataset that neither Redis nor Valkey can represent: Redis's version 17 with
    /// [`tag::PATH_HASH_COMBINED`].
    pub const COMBINED: Self = Self(Self::TERNKV_OFFSET + 17);
    const NEWEST_REDIS: Self = Self(17);
    const OLDEST_VALKEY: Self = Self(80);
    const NEWEST_VALKEY: Self = Self(81);
    /// Added to the number in a `TERNKV` header, so that it differs from the versions of Redis and Valkey.
    const TERNKV_OFFSET: u16 = 1000;

    /// Parses the version from the first 9 bytes of a file.
    pub fn from_header(header: &[u8; 9]) -> Option<Self> {
        let (digits, offset) = [(&b"REDIS"[..], 0), (b"VALKEY", 0), (b"TERNKV", Self::TERNKV_OFFSET)]
            .into_iter()
            .find_map(|(magic, offset)| Some((header.strip_prefix(magic)?, offset)))?;
        let version = Self(str::from_utf8(digits).ok()?.parse::<u16>().ok()? + offset);
        (version.to_string().as_bytes() == header).then_some(version)
    }

    pub fn is_supported(self) -> bool {
        (Self(1)..=Self::NEWEST_REDIS).contains(&self)
            || (Self::OLDEST_VALKEY..=Self::NEWEST_VALKEY).contains(&self)
            || self == Self::COMBINED
    }

    pub fn is_valkey(self) -> bool {
        (Self::OLDEST_VALKEY.0..Self::TERNKV_OFFSET).contains(&self.0)
    }

    pub fn has_checksum(self) -> bool {
        self.0 >= 5
    }
}

/// Formats the version as in a file header.
impl fmt::Display for RdbVersion {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.checked_sub(Self::TERNKV_OFFSET) {
            Some(number) => write!(formatter, "TERNKV{number:03}"),
            None if self.is_valkey() => write!(formatter, "VALKEY{:03}", self.0),
            None => write!(formatter, "REDIS{:04}", self.0),
        }
    }
}

/// The first bytes of a file that Valkey has compressed as a whole (`rdbcompression lz4` or `zstd`).
pub const VALKEY_COMPRESSED_MAGIC: &[u8] = b"VCS";

/// Returns a CRC-64 digest in its initial state.
pub fn new_checksum() -> Digest {
    Digest::new(CrcAlgorithm::Crc64Redis)
}

/// The first byte of a record that is not a key.
pub mod opcode {
    /// Redis: the next key is protected from eviction by the BLESS command.
    pub const NO_EVICT: u8 = 241;
    /// Redis: the definition of a hash template (a list of field names that hashes share). Valkey: a write command that
    /// ran during a forkless full sync.
    pub const HASH_TEMPLATE_OR_COMMAND: u8 = 242;
    /// Redis: module metadata for the next key. Valkey: a slot import in progress.
    pub const KEY_METADATA_OR_SLOT_IMPORT: u8 = 243;
    pub const SLOT_SIZE: u8 = 244;
    pub const FUNCTION: u8 = 245;
    pub const FUNCTION_PRERELEASE: u8 = 246;
    pub const MODULE_AUX: u8 = 247;
    pub const IDLE: u8 = 248;
    pub const FREQUENCY: u8 = 249;
    pub const AUX: u8 = 250;
    pub const DATABASE_SIZE: u8 = 251;
    pub const EXPIRE_TIME_MS: u8 = 252;
    pub const EXPIRE_TIME_SECONDS: u8 = 253;
    pub const SELECT_DB: u8 = 254;
    pub const EOF: u8 = 255;
}

/// The first byte of a key's record, which specifies the value type and encoding.
pub mod tag {
    pub const STRING: u8 = 0;
    pub const LIST: u8 = 1;
    pub const SET: u8 = 2;
    pub const ZSET_TEXT_SCORES: u8 = 3;
    pub const HASH: u8 = 4;
    pub const ZSET: u8 = 5;
    pub const MODULE_PRERELEASE: u8 = 6;
    pub const MODULE: u8 = 7;
    pub const HASH_ZIPMAP: u8 = 9;
    pub const LIST_ZIPLIST: u8 = 10;
    pub const SET_INTSET: u8 = 11;
    pub const ZSET_ZIPLIST: u8 = 12;
    pub const HASH_ZIPLIST: u8 = 13;
    pub const LIST_OF_ZIPLISTS: u8 = 14;
    pub const STREAM_1: u8 = 15;
    pub const HASH_LISTPACK: u8 = 16;
    pub const ZSET_LISTPACK: u8 = 17;
    pub const LIST_OF_LISTPACKS: u8 = 18;
    pub const STREAM_2: u8 = 19;
    pub const SET_LISTPACK: u8 = 20;
    pub const STREAM_3: u8 = 21;
    /// From this tag on, Valkey and Redis assign different meanings.
    pub const FIRST_VENDOR_SPECIFIC: u8 = 22;
    pub const HASH_WITH_TTLS_VALKEY: u8 = 22;
    pub const PATH_HASH_VALKEY: u8 = 23;
    pub const HASH_WITH_TTLS_PRERELEASE: u8 = 22;
    pub const HASH_LISTPACK_WITH_TTLS_PRERELEASE: u8 = 23;
    pub const HASH_WITH_TTLS: u8 = 24;
    pub const HASH_LISTPACK_WITH_TTLS: u8 = 25;
    pub const STREAM_4: u8 = 26;
    pub const STREAM_5: u8 = 27;
    pub const ARRAY: u8 = 28;
    pub const HASH_TEMPLATE_LISTPACK: u8 = 29;
    pub const HASH_TEMPLATE_ID_LISTPACK: u8 = 30;
    pub const HASH_TEMPLATE_STRINGS: u8 = 31;
    pub const HASH_TEMPLATE_ID_STRINGS: u8 = 32;
    pub const COMPRESSED_BITMAP: u8 = 33;
    pub const SET_LISTPACK_MEMBER_EXPIRY: u8 = 34;
    pub const SET_MEMBER_EXPIRY: u8 = 35;
    /// The encoding of `PATH_HASH_VALKEY`, in [`RdbVersion::COMBINED`](super::RdbVersion::COMBINED).
    pub const PATH_HASH_COMBINED: u8 = 200;
}

/// The first byte of an encoded length or string. The number in a name is a width in bits. A byte below `LEN_14` is the
/// length itself.
pub mod prefix {
    pub const LEN_14: u8 = 0x40;
    pub const LEN_32: u8 = 0x80;
    pub const LEN_64: u8 = 0x81;
    pub const INT_8: u8 = 0xc0;
    pub const INT_16: u8 = 0xc1;
    pub const INT_32: u8 = 0xc2;
    pub const LZF: u8 = 0xc3;
}

//! The primitives of RDB, the format of snapshots and DUMP payloads, and the hasher for value digests.
//!
//! This layer knows no value type. Each type in `store` builds its codec and its digest on it, and `persistence` reads
//! and writes whole files. `docs/formats.md` lists the supported versions and encodings.

pub mod compact;
pub mod digest;
mod error;
mod features;
mod format;
mod input;
pub mod listpack;
mod lzf;
mod output;

pub use error::{RdbError, RdbErrorKind, Result, ensure_valid, quote_for_log};
pub use features::{RdbFeatureCounts, RdbFeatures};
pub use format::{RdbVersion, VALKEY_COMPRESSED_MAGIC, new_checksum, opcode, prefix, tag};
pub use input::RdbInput;
pub use output::{DynOutput, RdbOutput};

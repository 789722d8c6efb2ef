//! The records of RDB files, and DUMP payloads. `crate::rdb` has the primitives, and each value type has its own codec.
//!
//! This module opens no file and starts no thread: an [`RdbWriter`] streams entries to any `io::Write`, and an
//! [`RdbReader`] decodes them from any `io::BufRead`. [`payload`] does the same for a single value.

mod compression;
mod key_metadata;
pub mod payload;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

pub use compression::SnapshotSource;
pub use reader::{RdbReader, RdbRecord};
pub use writer::{RdbWriter, WriteOptions};

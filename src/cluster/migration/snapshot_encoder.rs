//! Encodes the snapshot of the migrating slots as commands, on the snapshot BIO thread.

use std::io::{self, BufWriter, Write};
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use crate::persistence::rdb::payload;
use crate::persistence::{SlotSnapshotEncoder, sleep_unless_cancelled};
use crate::protocol::{CallbackWriter, CommandWriter};
use crate::replication::SpoolWriter;
use crate::store::{BlessedKeys, Entry, ValueType, string};

const OUTPUT_BUFFER_BYTES: usize = 128 << 10;
/// A larger value is encoded twice, first to determine its length, so that it is never buffered as a whole.
const MAX_BUFFERED_VALUE_BYTES: usize = 1 << 20;
/// The number of elements that are sampled to estimate the size of a value.
const SIZE_SAMPLE_COUNT: usize = 2;

pub struct CommandEncoder {
    output: BufWriter<SpoolWriter>,
    /// The value of `rdb-key-save-delay`.
    key_save_delay: Duration,
    /// The blessed keys at the start of the snapshot.
    blessed_keys: BlessedKeys,
    command: Vec<u8>,
    payload: Vec<u8>,
}

impl CommandEncoder {
    pub fn new(output: SpoolWriter, key_save_delay: Duration, blessed_keys: BlessedKeys) -> Self {
        let output = BufWriter::with_capacity(OUTPUT_BUFFER_BYTES, output);
        Self { output, key_save_delay, blessed_keys, command: Vec::new(), payload: Vec::new() }
    }

    fn write_command(&mut self, write_args: impl FnOnce(CommandWriter) -> CommandWriter) -> io::Result<()> {
        self.command.clear();
        write_args(CommandWriter::new(&mut self.command));
        self.output.write_all(&self.command)
    }

    fn write_key(&mut self, entry: &Entry) -> io::Result<()> {
        let (key, expires_at) = (entry.key(), entry.expires_at());
        if entry.as_dyn_object().is_some() && entry.estimate_memory_usage(SIZE_SAMPLE_COUNT) > MAX_BUFFERED_VALUE_BYTES
        {
            return self.write_large_key(entry);
        }
        if entry.value_type() == ValueType::String && entry.as_dyn_object().is_none() {
            return self.write_command(|command| {
                let command = command.arg("SET").arg(key).arg(&*string::get_bytes(entry));
                expires_at.into_iter().fold(command, |command, expires_at| command.arg("PXAT").arg(expires_at.max(1)))
            });
        }
        self.payload.clear();
        let payload = payload::write_value(entry, false, std::mem::take(&mut self.payload))?;
        self.write_command(|command| {
            command.arg("RESTORE").arg(key).arg(get_restore_ttl(entry)).arg(&payload).arg("ABSTTL")
        })?;
        self.payload = payload;
        Ok(())
    }

    fn write_large_key(&mut self, entry: &Entry) -> io::Result<()> {
        let mut payload_len = 0;
        let count_bytes = |bytes: &[u8]| {
            payload_len += bytes.len();
            true
        };
        payload::write_value(entry, false, CallbackWriter(count_bytes))?;
        let (key, ttl) = (entry.key(), get_restore_ttl(entry).to_string());
        write!(self.output, "*5\r\n$7\r\nRESTORE\r\n${}\r\n", key.len())?;
        self.output.write_all(key)?;
        write!(self.output, "\r\n${}\r\n{ttl}\r\n${payload_len}\r\n", ttl.len())?;
        payload::write_value(entry, false, &mut self.output)?.write_all(b"\r\n$6\r\nABSTTL\r\n")
    }
}

/// Returns the absolute TTL argument of RESTORE, in which zero means none.
fn get_restore_ttl(entry: &Entry) -> i64 {
    entry.expires_at().map_or(0, |expires_at| expires_at.max(1))
}

impl SlotSnapshotEncoder for CommandEncoder {
    fn write_entry(&mut self, entry: &Entry, is_cancelled: &AtomicBool) -> io::Result<()> {
        self.write_key(entry)?;
        if self.blessed_keys.contains_entry(entry) {
            self.write_command(|command| command.args(["BLESS", "SET"]).arg(entry.key()).arg("NO-EVICT"))?;
        }
        if !self.key_save_delay.is_zero() {
            self.output.flush()?;
            sleep_unless_cancelled(self.key_save_delay, is_cancelled);
        }
        Ok(())
    }

    fn finish(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}

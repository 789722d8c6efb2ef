//! Determines whether the replay of an AOF passes through the state stored in an RDB file, which proves that the AOF
//! contains the RDB file's data.
//!
//! Comparing all keys after each command would take quadratic time. The search tracks one key that is known to differ,
//! the mismatched key, and looks for another only after a command has made that key equal.

use std::io::BufRead;
use std::sync::atomic::{AtomicBool, Ordering};

use super::dataset::LoadOptions;
use super::rdb::{RdbReader, RdbRecord};
use crate::engine::Engine;
use crate::rdb::digest::{DigestBuilder, Fingerprint, combine_unordered};
use crate::scripting::functions::Functions;
use crate::store::{Entry, Key, Millis, ValueType};

/// The maximum difference between expiry times that count as equal. Redis before 7.0 reads the clock again when it logs
/// a relative TTL.
const EXPIRY_TOLERANCE_MS: u64 = 1000;
/// Hashing this many bytes of a string costs about as much as hashing one element of a collection.
const BYTES_PER_ELEMENT: usize = 256;
/// A mismatched key with at most this many elements is rehashed after every command, even one that does not contain the
/// key.
const MAX_SMALL_VALUE_ELEMENTS: usize = 16;
/// The search stops after hashing `BASE_BUDGET_ELEMENTS` elements, plus `BUDGET_ELEMENTS_PER_ITEM` for each element of
/// the RDB file and each command.
const BASE_BUDGET_ELEMENTS: usize = 4 << 20;
const BUDGET_ELEMENTS_PER_ITEM: usize = 32;

/// How an RDB file relates to the states that an AOF replay passes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RdbMatch {
    /// The RDB file equals the final state.
    FinalState,
    /// The RDB file equals only an earlier state.
    EarlierState,
    /// The RDB file equals no state.
    NoState,
    /// The RDB file differs from the final state, and the search exhausted its budget.
    Unknown,
}

struct KeySummary {
    db: usize,
    key: Box<[u8]>,
    expires_at: Option<Millis>,
    len: usize,
    fingerprint: Fingerprint,
}

/// Returns the length of a value, and the cost of hashing it, in elements.
fn measure_value(entry: &Entry) -> (usize, usize) {
    let len = entry.get_value_length();
    (len, 1 + if entry.value_type() == ValueType::String { len / BYTES_PER_ELEMENT } else { len })
}

fn hash_value(db: usize, entry: &Entry) -> Fingerprint {
    combine_unordered([entry.to_serializable(db).append_to_digest(DigestBuilder::default(), Millis::MIN)])
}

/// The state of a search for one RDB file's contents during an AOF replay.
#[derive(Default)]
pub struct RdbStateSearch {
    keys: Vec<KeySummary>,
    /// The sources of the RDB file's function libraries, sorted.
    function_sources: Vec<Vec<u8>>,
    mismatch_index: usize,
    /// True if the hash of the key at `mismatch_index` differed after the previous command.
    had_hash_mismatch: bool,
    /// The number of elements that may still be hashed.
    remaining_budget: usize,
    is_found: bool,
}

impl RdbStateSearch {
    /// Reads the RDB file from `source`, and stores a hash of each value.
    pub fn from_rdb(source: impl BufRead, options: LoadOptions, is_cancelled: &AtomicBool) -> Result<Self, String> {
        let mut search = Self { remaining_budget: BASE_BUDGET_ELEMENTS, ..Self::default() };
        let reader = RdbReader::new(source, options.encoding_limits, options.verify_checksum)
            .map_err(|error| error.to_string())?;
        for record in reader.take_while(|_| !is_cancelled.load(Ordering::Relaxed)) {
            match record.map_err(|error| error.to_string())? {
                RdbRecord::Key { db, entry, .. } => {
                    let ((len, hash_cost), fingerprint) = (measure_value(&entry), hash_value(db, &entry));
                    let (key, expires_at) = (entry.key().into(), entry.expires_at());
                    search.keys.push(KeySummary { db, key, expires_at, len, fingerprint });
                    search.remaining_budget += hash_cost * BUDGET_ELEMENTS_PER_ITEM;
                }
                RdbRecord::Function(source) => search.function_sources.push(source),
                _ => {}
            }
        }
        search.function_sources.sort();
        Ok(search)
    }

    /// Returns true if [`RdbStateSearch::compare_after_command`] must be called after each command.
    pub fn is_active(&self) -> bool {
        !self.is_found && self.remaining_budget > 0
    }

    /// Compares the dataset with the RDB file after `command`, which is empty for the AOF base file.
    pub fn compare_after_command(&mut self, engine: &Engine, functions: &Functions, command: &[u8]) {
        self.remaining_budget += BUDGET_ELEMENTS_PER_ITEM;
        self.is_found = self.matches_dataset(engine, functions, command);
    }

    /// Returns the result. The entire AOF must have been replayed.
    pub fn finish(mut self, engine: &Engine, functions: &Functions) -> RdbMatch {
        self.had_hash_mismatch = false;
        let has_budget = self.remaining_budget > 0;
        let is_final_state = self.matches_dataset(engine, functions, b"");
        match self.is_found {
            _ if is_final_state => RdbMatch::FinalState,
            true => RdbMatch::EarlierState,
            false if has_budget => RdbMatch::NoState,
            false => RdbMatch::Unknown,
        }
    }

    fn matches_dataset(&mut self, engine: &Engine, functions: &Functions, command: &[u8]) -> bool {
        let (databases, mut is_known_to_differ) =
            (engine.keyspace.databases(), std::mem::take(&mut self.had_hash_mismatch));
        if databases.iter().map(|database| database.table().len()).sum::<usize>() != self.keys.len() {
            return false;
        }
        for _ in 0..self.keys.len() {
            let KeySummary { db, key, expires_at, len, fingerprint } = &self.keys[self.mismatch_index];
            let entry = (*db < databases.len()).then(|| engine.keyspace.peek_entry(*db, Key::new(key))).flatten();
            let Some(entry) = entry else { return false };
            let (actual_len, hash_cost) = measure_value(entry);
            let expiry_difference_ms = entry.expires_at().unwrap_or(0).abs_diff(expires_at.unwrap_or(0));
            if actual_len != *len || expiry_difference_ms > EXPIRY_TOLERANCE_MS {
                return false;
            }
            let is_unchanged = std::mem::take(&mut is_known_to_differ)
                && hash_cost > MAX_SMALL_VALUE_ELEMENTS
                && memchr::memmem::find(command, key).is_none();
            self.remaining_budget = self.remaining_budget.saturating_sub(if is_unchanged { 0 } else { hash_cost });
            if is_unchanged || hash_value(*db, entry) != *fingerprint {
                self.had_hash_mismatch = true;
                return false;
            }
            self.mismatch_index = (self.mismatch_index + 1) % self.keys.len();
        }
        let mut function_sources = functions.get_library_sources();
        function_sources.sort();
        function_sources == self.function_sources
    }
}

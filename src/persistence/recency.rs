//! Determines whether an RDB file or an AOF is newer when neither references the other, as in a data directory written
//! by Redis or Valkey.
//!
//! | Evidence | Limitation |
//! |---|---|
//! | `ctime` in the RDB file and in the AOF base file | One-second resolution; does not cover the commands after the base file |
//! | Modification times | Copying updates them, in any order; an archive may reset them |
//! | `startoffset` and `endoffset` in the manifest | Redis 8 only. They show whether the AOF was closed. Offsets restart with the process, so they imply no order |
//! | A replay of the AOF (`rdb_state_search.rs`) | Reads both files, so it is used only if the timestamps are inconclusive |

use super::aof::AppendState;
use super::file_header::FileHeader;
use super::rdb_state_search::RdbMatch;
use crate::store::Millis;

/// File systems take modification times from a clock that lags by up to a timer tick.
const MTIME_LAG_MS: Millis = 20;
/// A save is assumed to take at most this time, plus the time to write the file at `MIN_SAVE_BYTES_PER_MS`. A later
/// modification time indicates a copied file.
const BASE_SAVE_DURATION_MS: Millis = 2000;
const MIN_SAVE_BYTES_PER_MS: u64 = 5000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataSource {
    Rdb,
    Aof,
}

/// The metadata of an AOF.
#[derive(Clone)]
pub struct AofMetadata {
    /// The header of the first file.
    pub base: FileHeader,
    pub has_data: bool,
    /// False if the AOF consists only of a snapshot.
    pub may_have_commands: bool,
    /// The latest modification time among the files that contain data.
    pub last_write_ms: Millis,
    /// The manifest's modification time, unless the AOF is a single file.
    pub manifest_mtime_ms: Option<Millis>,
    /// `None` if the AOF has no incremental file, as after BGREWRITEAOF with `appendonly no`.
    pub append_state: Option<AppendState>,
}

/// An RDB file, an AOF, and the value of `appendonly` at startup.
#[derive(Clone)]
pub struct SourceCandidates {
    pub rdb: FileHeader,
    pub aof: AofMetadata,
    pub appendonly: bool,
}

impl FileHeader {
    /// Returns false if the modification time is earlier than the snapshot's creation time.
    pub fn has_plausible_mtime(&self) -> bool {
        self.get_creation_time_range().is_none_or(|(earliest_ms, _)| self.mtime_ms + MTIME_LAG_MS >= earliest_ms)
    }

    /// Returns true if the file was last modified shortly after its snapshot was created.
    fn has_original_mtime(&self) -> bool {
        let max_duration_ms = BASE_SAVE_DURATION_MS + (self.len / MIN_SAVE_BYTES_PER_MS) as Millis;
        let is_within_save_duration =
            |(_, latest_ms): (Millis, Millis)| self.mtime_ms <= latest_ms.saturating_add(max_duration_ms);
        self.has_plausible_mtime() && self.get_creation_time_range().is_some_and(is_within_save_duration)
    }

    /// Returns true if this snapshot was provably created before `other`.
    fn is_older_than(&self, other: &FileHeader) -> bool {
        self.get_creation_time_range()
            .zip(other.get_creation_time_range())
            .is_some_and(|((_, latest_ms), (earliest_ms, _))| latest_ms < earliest_ms)
    }

    /// Returns true if this snapshot was provably created after the modification time `mtime`.
    pub fn is_newer_than_mtime(&self, mtime: Millis) -> bool {
        self.has_plausible_mtime()
            && self.get_creation_time_range().is_some_and(|(earliest_ms, _)| mtime + MTIME_LAG_MS < earliest_ms)
    }
}

impl SourceCandidates {
    /// Returns true if the modification times allow that the last AOF write preceded the RDB snapshot. This is no
    /// proof, since `ctime` has a resolution of one second.
    pub fn may_rdb_be_newer(&self) -> bool {
        let Self { rdb, aof, .. } = self;
        let is_last_write_before_rdb = rdb
            .get_creation_time_range()
            .is_some_and(|(_, latest_ms)| aof.last_write_ms <= latest_ms.min(rdb.mtime_ms));
        is_last_write_before_rdb
            && rdb.has_plausible_mtime()
            && !aof.base.is_newer_than_mtime(aof.last_write_ms)
            && aof.base.has_plausible_mtime()
    }

    /// Returns the newer source, or `None` if the timestamps are inconclusive.
    pub fn choose_by_time(&self) -> Option<DataSource> {
        let Self { rdb, aof, .. } = self;
        if rdb.is_older_than(&aof.base) {
            return Some(DataSource::Aof);
        }
        // An RDB file written by ternkv records whether the AOF was enabled.
        let was_saved_without_aof = rdb.is_written_by_ternkv() && !rdb.was_saved_with_aof(&aof.base);
        let is_rdb_newer = (!aof.may_have_commands && aof.base.is_older_than(rdb))
            || (self.may_rdb_be_newer() && (rdb.is_newer_than_mtime(aof.last_write_ms) || was_saved_without_aof));
        // In a copied directory, the RDB file's modification time would not lie between those of the AOF files while
        // both snapshots also have their original modification times.
        let is_aof_newer = rdb.has_original_mtime()
            && aof.base.has_original_mtime()
            && (aof.base.mtime_ms..aof.last_write_ms - BASE_SAVE_DURATION_MS).contains(&rdb.mtime_ms);
        if is_rdb_newer && self.may_load_rdb() {
            Some(DataSource::Rdb)
        } else {
            is_aof_newer.then_some(DataSource::Aof)
        }
    }

    /// Returns false if an empty RDB file would replace an enabled AOF that has data. Redis saves such a file if it is
    /// accidentally started without its AOF.
    fn may_load_rdb(&self) -> bool {
        self.rdb.has_data || !self.aof.has_data || !self.appendonly
    }

    /// Returns the newer source, given the result of replaying the AOF, or `None` if that is inconclusive.
    pub fn choose_by_replay(&self, rdb_match: RdbMatch) -> Option<DataSource> {
        let Self { rdb, aof, appendonly } = self;
        let was_rdb_written_last = self.may_rdb_be_newer() && aof.last_write_ms < rdb.mtime_ms;
        match rdb_match {
            RdbMatch::FinalState => Some(if *appendonly { DataSource::Aof } else { DataSource::Rdb }),
            RdbMatch::EarlierState => {
                // Writes made after the AOF was disabled, such as a DEL, may have restored an earlier state.
                let may_have_been_disabled = match aof.append_state {
                    Some(AppendState::Open) => false,
                    // A directory copy writes the manifest either after all files that it lists or before all of them.
                    Some(AppendState::Unknown) => aof.manifest_mtime_ms.is_none_or(|mtime| mtime < aof.last_write_ms),
                    Some(AppendState::Closed) | None => true,
                };
                (!(was_rdb_written_last && may_have_been_disabled)).then_some(DataSource::Aof)
            }
            // The RDB file either predates the base file or was saved after the last command.
            RdbMatch::NoState => {
                let is_rdb_newer = match appendonly {
                    true => was_rdb_written_last && aof.base.is_older_than(rdb) && self.may_load_rdb(),
                    false => was_rdb_written_last || (self.may_rdb_be_newer() && !aof.base.has_data),
                };
                if is_rdb_newer {
                    Some(DataSource::Rdb)
                } else {
                    self.was_rdb_written_before_base().then_some(DataSource::Aof)
                }
            }
            RdbMatch::Unknown => None,
        }
    }

    /// Returns true if the modification times show that the RDB file precedes a base file that has no `ctime`, or the
    /// same `ctime` as the RDB file.
    fn was_rdb_written_before_base(&self) -> bool {
        let Self { rdb, aof: AofMetadata { base, append_state, manifest_mtime_ms, .. }, .. } = self;
        let min_gap_ms = if *append_state == Some(AppendState::Closed) { BASE_SAVE_DURATION_MS } else { 0 };
        append_state.is_some()
            && base.has_data
            && !base.is_older_than(rdb)
            && rdb.has_original_mtime()
            && (base.has_original_mtime() || base.get_creation_time_range().is_none())
            && rdb.mtime_ms + min_gap_ms <= base.mtime_ms
            && rdb.mtime_ms < manifest_mtime_ms.unwrap_or(base.mtime_ms)
    }
}

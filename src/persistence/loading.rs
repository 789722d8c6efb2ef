//! Loads RDB and AOF files into the engine.
//!
//! A reader thread sends a snapshot once it is completely decoded, and commands in chunks, which the main thread
//! replays between ticks. No file is modified unless all files have loaded.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam::channel::{self, Receiver, RecvTimeoutError, Sender};

use super::aof::reader::{read_commands, starts_with_snapshot};
use super::dataset::{Dataset, LoadOptions, LoadProgress, LoadSummary};
use super::delay::sleep_unless_cancelled;
use super::disk::Disk;
use super::position::ReplicationPosition;
use super::rdb_state_search::RdbStateSearch;
use super::source_selection::LoadPlan;
use crate::engine::{CommandFlags, Engine, Error, Host, InfoBuilder, ReplayFailure, Replayer};
use crate::protocol::request::{RequestLimits, parse_frame_fast_path};
use crate::rdb::quote_for_log;
use crate::scripting::functions::Functions;
use crate::store::Millis;

pub(super) const READ_BUFFER_BYTES: usize = 256 * 1024;
const MAX_QUEUED_EVENTS: usize = 32;
const PROGRESS_LOG_INTERVAL: Duration = Duration::from_secs(5);
/// The maximum number of failed commands that are logged.
const MAX_LOGGED_WARNINGS: usize = 10;

/// A message from the reader thread. `file_index` is an index into the plan's `files`.
enum LoadEvent {
    /// The search for the RDB file's state, if the plan has a `comparison`, or the error that aborts startup.
    RdbStateSearch(Result<Box<RdbStateSearch>, String>),
    Snapshot(Box<Dataset>),
    Commands {
        file_index: usize,
        offset: u64,
        commands: Vec<u8>,
    },
    Truncated {
        file_index: usize,
        offset: u64,
    },
    Failed {
        file_index: usize,
        reason: String,
    },
    Done,
}

/// The statistics of a load, for INFO.
#[derive(Clone)]
pub struct LoadStats {
    /// The number of bytes loaded so far, and the cancellation flag.
    pub progress: Arc<LoadProgress>,
    /// The total size, or zero if it is unknown.
    pub total_bytes: u64,
    /// The Unix time at which the load started.
    pub start_time_ms: Millis,
    /// The start time on the monotonic clock, for durations.
    pub start_instant: Instant,
}

impl LoadStats {
    fn get_loaded_percent(&self) -> f64 {
        100.0 * self.progress.loaded_bytes.load(Ordering::Relaxed) as f64 / self.total_bytes.max(1) as f64
    }

    pub(super) fn write_info(&self, info: &mut InfoBuilder) {
        let loaded_bytes = self.progress.loaded_bytes.load(Ordering::Relaxed);
        let scaled_remaining_seconds =
            self.start_instant.elapsed().as_secs_f64() * self.total_bytes.saturating_sub(loaded_bytes) as f64;
        info.write_field("loading_start_time", self.start_time_ms / 1000);
        info.write_field("loading_total_bytes", self.total_bytes);
        info.write_field("loading_loaded_bytes", loaded_bytes);
        info.write_field("loading_loaded_perc", format_args!("{:.2}", self.get_loaded_percent()));
        info.write_field(
            "loading_eta_seconds",
            if loaded_bytes == 0 { 1.0 } else { (scaled_remaining_seconds / loaded_bytes as f64).ceil() },
        );
    }
}

pub(super) struct Loader {
    pub plan: LoadPlan,
    pub stats: LoadStats,
    pub summary: LoadSummary,
    /// The file that ends in an incomplete command, and the length of its valid prefix.
    pub truncated_file: Option<(PathBuf, u64)>,
    /// The replication position of the dataset, from the RDB aux fields or the annotation at the end of the AOF.
    pub position: Option<ReplicationPosition>,
    /// The search for the RDB file's state, if the plan has a comparison.
    pub rdb_search: Option<Box<RdbStateSearch>>,
    functions: Rc<Functions>,
    events: Receiver<LoadEvent>,
    /// The current file index and its replayer. Each file gets a new replayer, since each starts in database 0.
    replayer: (usize, Replayer),
    warning_count: usize,
    last_progress_log_at: Instant,
}

impl Loader {
    pub fn start(
        engine: &Engine,
        functions: Rc<Functions>,
        disk: &Arc<dyn Disk>,
        plan: LoadPlan,
        keep_expired: bool,
    ) -> Result<Self, String> {
        let file_lengths = plan.files.iter().map(|path| disk.stat(path).map(|(len, _)| len));
        let file_lengths = file_lengths.collect::<Result<Vec<_>, _>>().map_err(|error| error.to_string())?;
        let stats = LoadStats {
            progress: Arc::default(),
            total_bytes: file_lengths.iter().sum(),
            start_time_ms: engine.keyspace.now,
            start_instant: Instant::now(),
        };
        let (sender, events) = channel::bounded(MAX_QUEUED_EVENTS);
        let reader = FileReader {
            disk: Arc::clone(disk),
            options: LoadOptions::from_engine(engine, keep_expired || plan.is_aof),
            is_aof: plan.is_aof,
            compared_rdb_path: plan.comparison.as_ref().map(|comparison| comparison.rdb_path.clone()),
            truncatable_file_index: file_lengths
                .iter()
                .rposition(|&len| len > 0)
                .filter(|_| engine.config().aof_load_truncated),
            progress: Arc::clone(&stats.progress),
            events: sender,
        };
        let files = plan.files.clone();
        let spawn_result = thread::Builder::new().name("load_files".into()).spawn(move || reader.read_files(&files));
        spawn_result.map_err(|error| error.to_string())?;
        let (summary, replayer, last_progress_log_at) =
            (LoadSummary::default(), (0, Replayer::default()), Instant::now());
        Ok(Self {
            plan,
            stats,
            summary,
            truncated_file: None,
            position: None,
            rdb_search: None,
            functions,
            events,
            replayer,
            warning_count: 0,
            last_progress_log_at,
        })
    }

    /// Returns true if an event can be processed without blocking.
    pub fn has_work(&self) -> bool {
        !self.events.is_empty()
    }

    /// Loads for about `time_budget`, and returns true if loading is complete. Waits for the reader thread only if
    /// `may_block`.
    pub fn advance(
        &mut self,
        engine: &mut Engine,
        host: &mut dyn Host,
        time_budget: Duration,
        may_block: bool,
    ) -> Result<bool, String> {
        let deadline = Instant::now() + time_budget;
        if self.last_progress_log_at.elapsed() >= PROGRESS_LOG_INTERVAL {
            self.last_progress_log_at = Instant::now();
            tracing::info!(
                "Loading progress: {:.0}% of {} bytes",
                self.stats.get_loaded_percent(),
                self.stats.total_bytes
            );
        }
        while Instant::now() < deadline && !engine.admission.is_shutting_down() {
            let (file_index, result) =
                match self.events.recv_deadline(if may_block { deadline } else { deadline - time_budget }) {
                    Ok(LoadEvent::RdbStateSearch(search)) => {
                        self.rdb_search = Some(search?);
                        continue;
                    }
                    Ok(LoadEvent::Snapshot(dataset)) => (0, self.install_dataset(engine, *dataset)),
                    Ok(LoadEvent::Commands { file_index, offset, commands }) => {
                        (file_index, self.replay_and_search(engine, host, file_index, offset, &commands))
                    }
                    Ok(LoadEvent::Failed { file_index, reason }) => (file_index, Err(reason)),
                    Ok(LoadEvent::Truncated { file_index, offset }) => {
                        self.truncated_file = Some((self.plan.files[file_index].clone(), offset));
                        continue;
                    }
                    Ok(LoadEvent::Done) => {
                        self.position =
                            self.position.or(ReplicationPosition::from_aux_fields(&self.summary.aux_fields)
                                .filter(|_| !self.plan.is_aof));
                        return Ok(true);
                    }
                    Err(RecvTimeoutError::Timeout) => break,
                    Err(RecvTimeoutError::Disconnected) => {
                        unreachable!("the reader thread sends Done or Failed before it exits")
                    }
                };
            result.map_err(|reason| format!("cannot load {:?}: {reason}", self.plan.files[file_index]))?;
        }
        Ok(false)
    }

    fn install_dataset(&mut self, engine: &mut Engine, dataset: Dataset) -> Result<(), String> {
        self.summary = match self.plan.merge_policy {
            Some(policy) => dataset.merge_into(engine, &self.functions, policy)?,
            None => dataset.install_into(engine, &self.functions)?,
        };
        self.rdb_search.iter_mut().for_each(|search| search.compare_after_command(engine, &self.functions, b""));
        Ok(())
    }

    /// Replays `commands`, one at a time while the search for the RDB file's state is active.
    fn replay_and_search(
        &mut self,
        engine: &mut Engine,
        host: &mut dyn Host,
        file_index: usize,
        mut offset: u64,
        mut commands: &[u8],
    ) -> Result<(), String> {
        while !commands.is_empty() {
            let is_searching = self.rdb_search.as_ref().is_some_and(|search| search.is_active());
            let len = if is_searching { get_first_frame_len(commands) } else { commands.len() };
            self.replay_commands(engine, host, file_index, offset, &commands[..len])?;
            if let Some(search) = self.rdb_search.as_mut().filter(|_| is_searching) {
                search.compare_after_command(engine, &self.functions, &commands[..len]);
            }
            (offset, commands) = (offset + len as u64, &commands[len..]);
        }
        Ok(())
    }

    fn replay_commands(
        &mut self,
        engine: &mut Engine,
        host: &mut dyn Host,
        file_index: usize,
        offset: u64,
        commands: &[u8],
    ) -> Result<(), String> {
        if self.replayer.0 != file_index {
            self.replayer = (file_index, Replayer::default());
        }
        let command_table = engine.commands;
        self.position = ReplicationPosition::from_trailing_annotation(commands);
        self.stats.progress.loaded_bytes.fetch_add(commands.len() as u64, Ordering::Relaxed);
        self.replayer.1.replay_commands(
            engine,
            host,
            commands,
            &mut |ReplayFailure { offset: command_offset, args, command, error }| {
                let command_prefix = Vec::from_iter(args.iter_from(0).take(2).map(quote_for_log)).join(" ");
                let message = format!(
                    "{command_prefix} at offset {} failed: {}",
                    offset + command_offset as u64,
                    error.text().escape_debug()
                );
                // Two kinds of error are only logged: that of a script, which may also have failed when it first
                // executed, and one that depends on the data, such as WRONGTYPE, which Redis ignores in its files. Any
                // other error means that the command uses a feature that ternkv does not support.
                let is_script = command.is_some_and(|id| {
                    !command_table[id].flags.contains(CommandFlags::WRITE) && command_table[id].name != "select"
                });
                if !is_script && (command.is_none() || (error.code() == "ERR" && error != Error::NO_SUCH_KEY)) {
                    return Err(message);
                }
                self.warning_count += 1;
                if self.warning_count <= MAX_LOGGED_WARNINGS {
                    tracing::warn!("Error while loading {:?}: {message}", self.plan.files[file_index]);
                }
                Ok(())
            },
        )
    }
}

/// Returns the length of the first command or annotation line in `commands`, which contains only complete ones.
fn get_first_frame_len(commands: &[u8]) -> usize {
    let command_len =
        parse_frame_fast_path(commands, RequestLimits { max_bulk_bytes: u64::MAX, is_authenticated: true }, drop);
    command_len
        .or_else(|| Some(memchr::memchr(b'\n', commands)? + 1))
        .expect("the chunk contains only complete commands")
}

impl Drop for Loader {
    fn drop(&mut self) {
        self.stats.progress.is_cancelled.store(true, Ordering::Relaxed);
    }
}

/// The state of the reader thread.
struct FileReader {
    disk: Arc<dyn Disk>,
    options: LoadOptions,
    is_aof: bool,
    compared_rdb_path: Option<PathBuf>,
    truncatable_file_index: Option<usize>,
    progress: Arc<LoadProgress>,
    events: Sender<LoadEvent>,
}

impl FileReader {
    fn read_files(self, files: &[PathBuf]) {
        if let Some(path) = &self.compared_rdb_path {
            let search = self
                .open_file(path)
                .and_then(|source| RdbStateSearch::from_rdb(source, self.options, &self.progress.is_cancelled));
            let hint = "If the AOF has the newer data, move the RDB file out of `dir`";
            let search = search.map_err(|reason| format!("cannot compare {path:?} with the AOF: {reason}. {hint}"));
            let _ = self.send_event(LoadEvent::RdbStateSearch(search.map(Box::new)));
        }
        let try_read_file = |(file_index, path): (usize, &PathBuf)| {
            Some(LoadEvent::Failed { file_index, reason: self.read_file(file_index, path).err()? })
        };
        let _ = self.send_event(files.iter().enumerate().find_map(try_read_file).unwrap_or(LoadEvent::Done));
    }

    fn send_event(&self, event: LoadEvent) -> Result<(), String> {
        self.events.send(event).map_err(|_| "loading was cancelled".to_owned())
    }

    fn open_file(&self, path: &Path) -> Result<impl BufRead + use<>, String> {
        Ok(BufReader::with_capacity(
            READ_BUFFER_BYTES,
            self.disk.open_for_uncached_read(path).map_err(|error| error.to_string())?,
        ))
    }

    fn read_file(&self, file_index: usize, path: &Path) -> Result<(), String> {
        let mut source = self.open_file(path)?;
        let mut offset = 0;
        if file_index == 0 {
            let has_snapshot = !self.is_aof || starts_with_snapshot(&mut source)?;
            let read_result =
                has_snapshot.then(|| Dataset::read_snapshot(&mut source, self.options, &self.progress)).transpose();
            let dataset = read_result.map_err(|error| error.message)?.unwrap_or_else(|| Dataset::empty(self.options));
            offset = dataset.summary.size_bytes;
            self.send_event(LoadEvent::Snapshot(Box::new(dataset)))?;
        }
        if !self.is_aof {
            return Ok(());
        }
        let commands_end = read_commands(source, offset, |offset, commands| {
            sleep_unless_cancelled(self.options.key_load_delay, &self.progress.is_cancelled);
            self.send_event(LoadEvent::Commands { file_index, offset, commands })
        })?;
        match commands_end.offset {
            _ if !commands_end.is_truncated => Ok(()),
            offset if self.truncatable_file_index == Some(file_index) => {
                self.send_event(LoadEvent::Truncated { file_index, offset })
            }
            offset => Err(format!(
                "unexpected end of file in the command or transaction at offset {offset}. Only the last AOF file is \
                 truncated automatically, and only with `aof-load-truncated yes`"
            )),
        }
    }
}

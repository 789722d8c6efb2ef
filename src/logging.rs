//! Logging: one line per `tracing` event, written to standard output or `logfile`.
//!
//! A line contains the process ID, the UTC time, the level and the message, as plain text, logfmt or JSON. Control
//! characters are escaped to prevent log injection by clients. Redis's levels debug, verbose, notice and warning map to
//! `tracing`'s trace, debug, info and warn.
//!
//! A dedicated thread writes the lines, so that a slow disk or a full pipe blocks no other thread. When the queue is
//! full, new lines are dropped and their count is logged.

use std::error::Error;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crossbeam::atomic::AtomicCell;
use crossbeam::channel::{self, Receiver, Sender};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::FormatFields;
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::{Registry, reload};

use crate::config::{self, Config, LogFormat, LogLevel};

/// New lines are dropped while more than this many bytes are queued.
const MAX_QUEUED_BYTES: usize = 4 << 20;
/// The maximum time that `flush` waits for the writer thread.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

enum LogMessage {
    Write(String),
    /// The writer drops the sender, which signals to the receiver that all earlier lines are written.
    Barrier(Sender<()>),
}

struct Logger {
    sender: Sender<LogMessage>,
    level_handle: reload::Handle<LevelFilter, Registry>,
}

static LOGGER: OnceLock<Logger> = OnceLock::new();
static FORMAT: AtomicCell<LogFormat> = AtomicCell::new(LogFormat::Legacy);
static QUEUED_BYTES: AtomicUsize = AtomicUsize::new(0);
static DROPPED_LINE_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Starts logging. Call this once, after any fork.
pub fn init(config: &Config) -> Result<(), Box<dyn Error>> {
    let output = match &config.logfile {
        Some(path) => LogOutput::open_file(path).map_err(|error| format_open_error(path, &error))?,
        None => LogOutput::Stdout,
    };
    start_writer(output, config)
}

/// For `--check-config`: returns the errors that [`init`] would, but does not modify `logfile`, and logs only warnings,
/// to standard error.
pub fn init_for_check(config: &Config) -> Result<(), Box<dyn Error>> {
    if let Some(path) = &config.logfile {
        config::check_can_write(path).map_err(|error| format_open_error(path, &error))?;
    }
    start_writer(LogOutput::Stderr, &Config { loglevel: LogLevel::Warning, ..config.clone() })
}

fn format_open_error(path: &Path, error: &io::Error) -> String {
    format!("cannot open the logfile {path:?}: {error}")
}

fn start_writer(output: LogOutput, config: &Config) -> Result<(), Box<dyn Error>> {
    let ((sender, queue), (filter, level_handle)) = (channel::unbounded(), reload::Layer::new(LevelFilter::OFF));
    std::thread::Builder::new().name("log".into()).spawn(move || write_lines(output, &queue))?;
    tracing::subscriber::set_global_default(Registry::default().with(filter).with(QueueLayer))?;
    LOGGER.get_or_init(|| Logger { sender, level_handle });
    apply_config(config);
    Ok(())
}

/// Applies the log level and format from `config`. Has no effect on output if logging was never started.
pub fn apply_config(config: &Config) {
    FORMAT.store(config.log_format);
    config::set_user_data_hidden(config.hide_user_data_from_log);
    // This fails only if the subscriber was dropped, and the global subscriber never is.
    LOGGER.get().inspect(|logger| _ = logger.level_handle.reload(to_level_filter(config.loglevel)));
}

fn to_level_filter(level: LogLevel) -> LevelFilter {
    match level {
        LogLevel::Debug => LevelFilter::TRACE,
        LogLevel::Verbose => LevelFilter::DEBUG,
        LogLevel::Notice => LevelFilter::INFO,
        LogLevel::Warning => LevelFilter::WARN,
        LogLevel::Nothing => LevelFilter::OFF,
    }
}

/// Logs the lines of a crash report regardless of the log level and the queue limit, and flushes the log.
pub(crate) fn log_crash_lines(text: &str) {
    enqueue_text(text.lines().map(|line| format_line(Level::ERROR, line)).collect());
    flush();
}

/// Waits up to `FLUSH_TIMEOUT` until all queued lines are written.
pub fn flush() {
    let (barrier, barrier_receiver) = channel::bounded(0);
    if LOGGER.get().is_some_and(|logger| logger.sender.send(LogMessage::Barrier(barrier)).is_ok()) {
        let _ = barrier_receiver.recv_timeout(FLUSH_TIMEOUT);
    }
}

/// Makes the writer thread reopen `logfile` now, as it does for every write.
pub(crate) fn reopen_logfile() {
    enqueue_text(String::new());
}

fn enqueue_text(text: String) {
    if let Some(logger) = LOGGER.get() {
        QUEUED_BYTES.fetch_add(text.len(), Relaxed);
        let _ = logger.sender.send(LogMessage::Write(text));
    }
}

fn write_lines(mut output: LogOutput, queue: &Receiver<LogMessage>) {
    while let Ok(first_message) = queue.recv() {
        let (mut text, mut barriers) = (String::new(), Vec::new());
        for message in [first_message].into_iter().chain(queue.try_iter().take(queue.len())) {
            match message {
                LogMessage::Write(line) => text += &line,
                LogMessage::Barrier(barrier) => barriers.push(barrier),
            }
        }
        output.write(&text);
        QUEUED_BYTES.fetch_sub(text.len(), Relaxed);
        if let dropped @ 1.. = DROPPED_LINE_COUNT.swap(0, Relaxed) {
            output.write(&format_line(Level::WARN, &format!("Dropped {dropped} log lines: the log queue was full")));
        }
    }
}

/// A `tracing` layer that formats each event and queues it for the writer thread.
struct QueueLayer;

impl<S: Subscriber> Layer<S> for QueueLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if QUEUED_BYTES.load(Relaxed) > MAX_QUEUED_BYTES {
            DROPPED_LINE_COUNT.fetch_add(1, Relaxed);
            return;
        }
        let mut message = String::new();
        // If a value fails to format, the partial message is still logged.
        let _ = DefaultFields::new().format_fields(Writer::new(&mut message), event);
        enqueue_text(format_line(*event.metadata().level(), &message));
    }
}

#[derive(serde::Serialize)]
struct JsonLine<'a> {
    pid: u32,
    timestamp: &'a str,
    level: &'a str,
    message: &'a str,
}

fn format_line(level: Level, message: &str) -> String {
    let (pid, mut timestamp_text) = (std::process::id(), String::new());
    // Writing to a string cannot fail.
    let _ = SystemTime.format_time(&mut Writer::new(&mut timestamp_text));
    let (level_symbol, level) = match level {
        Level::TRACE => ('.', "debug"),
        Level::DEBUG => ('-', "verbose"),
        Level::INFO => ('*', "notice"),
        _ => ('#', "warning"),
    };
    let format = FORMAT.load();
    if format == LogFormat::Logfmt {
        let message = serde_json::to_string(message).expect("serializing a string cannot fail");
        return format!("pid={pid} timestamp=\"{timestamp_text}\" level={level} message={message}\n");
    } else if format == LogFormat::Json {
        let line = JsonLine { pid, timestamp: &timestamp_text, level, message };
        return serde_json::to_string(&line).expect("serializing numbers and strings cannot fail") + "\n";
    }
    let mut line = format!("{pid} {timestamp_text} {level_symbol} ");
    for character in message.chars() {
        if character.is_control() || matches!(character, '\u{2028}' | '\u{2029}') {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line + "\n"
}

enum LogOutput {
    Stdout,
    Stderr,
    File { path: PathBuf, file: File },
}

impl LogOutput {
    fn open_file(path: &Path) -> io::Result<Self> {
        // Absolute, because CONFIG SET may change the working directory.
        Ok(Self::File { path: std::path::absolute(path)?, file: open_for_append(path)? })
    }

    fn write(&mut self, text: &str) {
        // A full disk or a closed pipe must not stop the server, and the error cannot be logged.
        let _ = match self {
            Self::Stdout => io::stdout().write_all(text.as_bytes()),
            Self::Stderr => io::stderr().write_all(text.as_bytes()),
            Self::File { path, file } => {
                // Reopening supports log rotation. The previous file is used if that fails, for example when
                // descriptors are exhausted.
                if let Ok(reopened_file) = open_for_append(path) {
                    *file = reopened_file;
                }
                file.write_all(text.as_bytes())
            }
        };
    }
}

fn open_for_append(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(path)
}

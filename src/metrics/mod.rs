//! Serves `metrics-port`: the Prometheus endpoint `/metrics`, and `/ready`.
//!
//! A dedicated thread handles HTTP (`http.rs`) and converts INFO to metrics (`exposition.rs`). The main thread only
//! accepts connections, and generates INFO once for all pending requests.

mod exposition;
mod http;

use std::io;
use std::sync::Arc;

use socket2::Socket;

use crate::commands;
use crate::engine::{CommandLogType, Engine, Host};
use crate::notifier::{self, Notifier, Receiver, Sender};
use crate::subsystems::Subsystems;

/// A message from the main thread to the metrics thread.
enum MetricsMessage {
    Connection(Socket),
    /// The result of [`build_report`].
    Report(String),
}

/// The channels to and from the metrics thread.
struct MetricsThread {
    message_sender: Sender<MetricsMessage>,
    report_requests: Receiver<()>,
}

impl MetricsThread {
    fn start(main_notifier: Arc<Notifier>) -> io::Result<Self> {
        let (request_sender, report_requests) = notifier::channel(main_notifier);
        Ok(Self { message_sender: http::spawn_http_thread(request_sender)?, report_requests })
    }
}

/// The main thread's interface to the metrics thread.
pub struct MetricsEndpoint {
    main_notifier: Arc<Notifier>,
    /// `Some` after the first connection to `metrics-port`.
    thread: Option<MetricsThread>,
}

impl MetricsEndpoint {
    /// A report request wakes the main thread through `main_notifier`.
    pub fn new(main_notifier: Arc<Notifier>) -> Self {
        Self { main_notifier, thread: None }
    }

    /// Sends `socket` to the metrics thread, and starts that thread on first use.
    pub fn add_connection(&mut self, socket: Socket) {
        match self.thread.take().map_or_else(|| MetricsThread::start(Arc::clone(&self.main_notifier)), Ok) {
            Ok(thread) => self.thread.insert(thread).message_sender.send(MetricsMessage::Connection(socket)),
            Err(error) => tracing::warn!("Cannot start the metrics thread: {error}"),
        }
    }

    /// Returns true if the metrics thread is waiting for [`Self::send_report`].
    #[inline]
    pub fn is_report_requested(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| !thread.report_requests.is_empty())
    }

    /// Answers the pending request with `report`, from [`build_report`].
    pub fn send_report(&self, report: String) {
        if let Some(thread) = &self.thread
            && thread.report_requests.try_recv().is_some()
        {
            thread.message_sender.send(MetricsMessage::Report(report));
        }
    }
}

/// Returns the output of INFO and CLUSTER INFO, with a few additional fields. `thread_count` includes the main thread.
pub fn build_report(subsystems: &Subsystems, engine: &mut Engine, host: &mut dyn Host, thread_count: usize) -> String {
    let mut info = engine.with_internal_client(host, |cx| commands::collect_info(subsystems, cx));
    info.write_field("databases", engine.keyspace.databases().len());
    info.write_field("io_threads", thread_count);
    let slow_log = engine.diagnostics.command_log(CommandLogType::Slow);
    info.write_field("slowlog_length", slow_log.len());
    info.write_field("slowlog_last_id", slow_log.front().map_or(0, |entry| entry.id));
    info.write_field("slowlog_last_usec", slow_log.front().map_or(0, |entry| entry.value));
    info.0
}

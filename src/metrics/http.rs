//! A minimal HTTP server: one GET or HEAD request per connection, with limits on request size, duration and connection
//! count.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::{MetricsMessage, exposition};
use crate::event_loop::{Backend, EventLoop, Interest};
use crate::notifier::{self, Notifier, Receiver, Sender};

const MAX_REQUEST_BYTES: usize = 8 * 1024;
const MAX_HEADERS: usize = 100;
/// At this limit, a new connection closes the oldest one.
const MAX_CONNECTIONS: usize = 16;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
enum HttpRoute {
    Metrics,
    Ready,
}

enum ConnectionState {
    Reading(Vec<u8>),
    /// Waiting for the main thread's report. The flag is true if the response has a body (GET, not HEAD).
    AwaitingReport(HttpRoute, bool),
    Writing(io::Cursor<Vec<u8>>),
}

struct HttpConnection {
    socket: Socket,
    state: ConnectionState,
    opened_at: Instant,
}

struct HttpServer {
    connections: BTreeMap<RawFd, HttpConnection>,
    notifier: Arc<Notifier>,
    message_receiver: Receiver<MetricsMessage>,
    request_sender: Sender<()>,
    is_report_requested: bool,
}

/// Starts the metrics thread, which requests reports through `request_sender`.
pub fn spawn_http_thread(request_sender: Sender<()>) -> io::Result<Sender<MetricsMessage>> {
    let notifier = Arc::new(Notifier::new()?);
    let ((sender, message_receiver), (startup_sender, startup_receiver)) =
        (notifier::channel(Arc::clone(&notifier)), crossbeam::channel::bounded(1));
    std::thread::Builder::new().name("metrics".into()).spawn(move || {
        let mut server = HttpServer {
            connections: BTreeMap::new(),
            notifier,
            message_receiver,
            request_sender,
            is_report_requested: false,
        };
        let setup_result = EventLoop::<HttpServer>::new(Backend::default()).and_then(|mut event_loop| {
            event_loop.on_readable(server.notifier.fd(), Rc::new(|_, server, _| server.notifier.drain()))?;
            event_loop.set_before_sleep(|event_loop, server| server.before_sleep(event_loop));
            Ok(event_loop)
        });
        match setup_result {
            Err(error) => drop(startup_sender.send(Err(error))),
            Ok(mut event_loop) => {
                drop(startup_sender.send(Ok(())));
                event_loop.run(&mut server).expect("the metrics thread can poll its sockets");
            }
        }
    })?;
    startup_receiver.recv().map_err(io::Error::other)?.map(|()| sender)
}

fn build_response(status: &str, body: &str, has_body: bool) -> ConnectionState {
    let headers = "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nAllow: GET, HEAD\r\nConnection: close";
    let (len, body) = (body.len(), if has_body { body } else { "" });
    ConnectionState::Writing(io::Cursor::new(
        format!("HTTP/1.1 {status}\r\n{headers}\r\nContent-Length: {len}\r\n\r\n{body}").into(),
    ))
}

/// Returns the next state for the request in `input`, or `None` if the request is incomplete.
fn route_request(input: &[u8]) -> Option<ConnectionState> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let status = match request.parse(input).map(|status| status.is_complete()) {
        Ok(false) if input.len() < MAX_REQUEST_BYTES => return None,
        Ok(false) | Err(httparse::Error::TooManyHeaders) => "431 Request Header Fields Too Large",
        Err(_) => "400 Bad Request",
        Ok(true) => match (request.method?, request.path?.split('?').next()?) {
            (method @ ("GET" | "HEAD"), "/metrics") => {
                return Some(ConnectionState::AwaitingReport(HttpRoute::Metrics, method == "GET"));
            }
            (method @ ("GET" | "HEAD"), "/ready") => {
                return Some(ConnectionState::AwaitingReport(HttpRoute::Ready, method == "GET"));
            }
            ("GET" | "HEAD", _) => "404 Not Found",
            _ => "405 Method Not Allowed",
        },
    };
    Some(build_response(status, &format!("{status}\n"), request.method != Some("HEAD")))
}

impl HttpConnection {
    /// Reads or writes without blocking. Returns true if the connection stays open.
    fn perform_io(&mut self) -> io::Result<bool> {
        if let ConnectionState::Reading(input) = &mut self.state {
            let mut buffer = [0; MAX_REQUEST_BYTES];
            match self.socket.read(&mut buffer[input.len()..])? {
                0 => return Ok(false),
                count => input.extend_from_slice(&buffer[..count]),
            }
            self.state = route_request(input).unwrap_or_else(|| ConnectionState::Reading(std::mem::take(input)));
        }
        let ConnectionState::Writing(output) = &mut self.state else { return Ok(true) };
        let written_bytes =
            output.position() as usize + self.socket.write(&output.get_ref()[output.position() as usize..])?;
        output.set_position(written_bytes as u64);
        Ok(written_bytes < output.get_ref().len())
    }
}

impl HttpServer {
    fn before_sleep(&mut self, event_loop: &mut EventLoop<Self>) -> Option<Duration> {
        self.notifier.prepare_to_sleep();
        while let Some(message) = self.message_receiver.try_recv() {
            match message {
                MetricsMessage::Connection(socket) => self.add_connection(event_loop, socket),
                MetricsMessage::Report(report) => self.respond_with_report(event_loop, &report),
            }
        }
        if !self.is_report_requested
            && self.connections.values().any(|it| matches!(it.state, ConnectionState::AwaitingReport(..)))
        {
            self.is_report_requested = true;
            self.request_sender.send(());
        }
        while let Some((fd, age)) = self.find_oldest_connection() {
            match CONNECTION_TIMEOUT.checked_sub(age) {
                Some(remaining_time) => return Some(remaining_time),
                None => self.close_connection(event_loop, fd),
            }
        }
        None
    }

    fn find_oldest_connection(&self) -> Option<(RawFd, Duration)> {
        self.connections.iter().map(|(&fd, it)| (fd, it.opened_at.elapsed())).max_by_key(|&(_, age)| age)
    }

    fn add_connection(&mut self, event_loop: &mut EventLoop<Self>, socket: Socket) {
        if let Some((fd, _)) = self.find_oldest_connection().filter(|_| self.connections.len() == MAX_CONNECTIONS) {
            self.close_connection(event_loop, fd);
        }
        let fd = socket.as_raw_fd();
        self.connections.insert(
            fd,
            HttpConnection { socket, state: ConnectionState::Reading(Vec::new()), opened_at: Instant::now() },
        );
        self.serve_connection(event_loop, fd);
    }

    fn respond_with_report(&mut self, event_loop: &mut EventLoop<Self>, report: &str) {
        self.is_report_requested = false;
        let (fields, mut metrics_page) = (exposition::parse_info_fields(report), None);
        for fd in Vec::from_iter(self.connections.keys().copied()) {
            let state = &mut self.connections.get_mut(&fd).expect("fd is a key of connections").state;
            *state = match (&*state, exposition::get_not_ready_reason(&fields)) {
                (&ConnectionState::AwaitingReport(HttpRoute::Metrics, has_body), _) => build_response(
                    "200 OK",
                    metrics_page.get_or_insert_with(|| exposition::render_metrics(&fields)),
                    has_body,
                ),
                (&ConnectionState::AwaitingReport(_, has_body), None) => build_response("200 OK", "ready\n", has_body),
                (&ConnectionState::AwaitingReport(_, has_body), Some(reason)) => {
                    build_response("503 Service Unavailable", reason, has_body)
                }
                _ => continue,
            };
            self.serve_connection(event_loop, fd);
        }
    }

    /// Performs IO on the connection for `fd`, then updates its registered interest or closes it.
    fn serve_connection(&mut self, event_loop: &mut EventLoop<Self>, fd: RawFd) {
        let Some(connection) = self.connections.get_mut(&fd) else { return };
        let is_open = connection.perform_io().unwrap_or_else(|error| error.kind() == ErrorKind::WouldBlock);
        let handler =
            Rc::new(|event_loop: &mut EventLoop<Self>, server: &mut Self, fd| server.serve_connection(event_loop, fd));
        event_loop.remove(fd, Interest::all());
        let registration = match connection.state {
            ConnectionState::Reading(_) => event_loop.on_readable(fd, handler),
            ConnectionState::AwaitingReport(..) => Ok(()),
            ConnectionState::Writing(_) => event_loop.on_writable(fd, handler),
        };
        if !is_open || registration.is_err() {
            self.close_connection(event_loop, fd);
        }
    }

    fn close_connection(&mut self, event_loop: &mut EventLoop<Self>, fd: RawFd) {
        event_loop.remove(fd, Interest::all());
        self.connections.remove(&fd);
    }
}

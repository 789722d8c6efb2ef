//! An echo server that uses only the event loop.
//!
//! Run `cargo run --example echo -- 127.0.0.1:7000` and connect with `nc 127.0.0.1 7000`. Without an address argument,
//! it binds an ephemeral loopback port.

use std::collections::HashMap;
use std::env;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::rc::Rc;
use std::time::Duration;

use ternkv::event_loop::{Backend, EventLoop, Interest};

const REPORT_PERIOD: Duration = Duration::from_secs(5);

type Loop = EventLoop<Server>;

struct Server {
    listener: TcpListener,
    clients: HashMap<RawFd, Client>,
}

struct Client {
    stream: TcpStream,
    pending_output: Vec<u8>,
}

impl Client {
    /// Reads once if no output is pending, then writes the pending output. Returns false at end of input.
    fn echo_input(&mut self) -> io::Result<bool> {
        if self.pending_output.is_empty() {
            let mut buffer = [0; 16 * 1024];
            let length = self.stream.read(&mut buffer)?;
            if length == 0 {
                return Ok(false);
            }
            self.pending_output.extend_from_slice(&buffer[..length]);
        }
        let written_bytes = self.stream.write(&self.pending_output)?;
        self.pending_output.drain(..written_bytes);
        Ok(true)
    }
}

fn main() -> io::Result<()> {
    let listener = TcpListener::bind(env::args().nth(1).as_deref().unwrap_or("127.0.0.1:0"))?;
    listener.set_nonblocking(true)?;

    let mut event_loop = Loop::new(Backend::default())?;
    event_loop.on_readable(listener.as_raw_fd(), Rc::new(handle_accept))?;
    event_loop.add_timer(REPORT_PERIOD, |_, server| {
        println!("Clients connected: {}", server.clients.len());
        Some(REPORT_PERIOD)
    });

    println!("Listening on {} with {}", listener.local_addr()?, event_loop.backend().name());
    event_loop.run(&mut Server { listener, clients: HashMap::new() })
}

fn handle_accept(event_loop: &mut Loop, server: &mut Server, _: RawFd) {
    let accept_result = server.listener.accept().and_then(|(stream, _)| {
        stream.set_nonblocking(true)?;
        event_loop.on_readable(stream.as_raw_fd(), Rc::new(handle_client_event))?;
        Ok(stream)
    });
    match accept_result {
        Ok(stream) => _ = server.clients.insert(stream.as_raw_fd(), Client { stream, pending_output: Vec::new() }),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionAborted) => {}
        Err(error) => {
            eprintln!("Cannot accept a client: {error}");
            event_loop.stop();
        }
    }
}

fn handle_client_event(event_loop: &mut Loop, server: &mut Server, fd: RawFd) {
    let client = server.clients.get_mut(&fd).expect("only clients have this handler");
    let is_open = client.echo_input().unwrap_or_else(|error| error.kind() == ErrorKind::WouldBlock);
    // Reading pauses while output is pending, so a client that never reads cannot exhaust memory.
    let next_interest = if client.pending_output.is_empty() { Interest::READABLE } else { Interest::WRITABLE };
    if !is_open || set_interest(event_loop, fd, next_interest).is_err() {
        event_loop.remove(fd, Interest::all());
        server.clients.remove(&fd);
    }
}

fn set_interest(event_loop: &mut Loop, fd: RawFd, direction: Interest) -> io::Result<()> {
    if event_loop.interest(fd) == direction {
        return Ok(());
    }
    event_loop.remove(fd, Interest::all());
    let register_handler = if direction == Interest::READABLE { Loop::on_readable } else { Loop::on_writable };
    register_handler(event_loop, fd, Rc::new(handle_client_event))
}

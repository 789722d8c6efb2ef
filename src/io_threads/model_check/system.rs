//! The server and clients of one model check run, divided into the steps that real threads run concurrently.

use std::cell::RefCell;
use std::os::fd::{AsRawFd, RawFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::Action;
use super::client::{TestClient, is_ready};
use crate::commands::fake_host::{FakeClock, FakeHost, create_engine_and_host, create_fake_disk_io};
use crate::config::{Config, IoThreads};
use crate::engine::{Client, ConnectionHandle, Engine, ReplyBatch};
use crate::event_loop::{Backend, EventLoop};
use crate::io_threads::thread::{IoThread, IoThreadHandle};
use crate::io_threads::{ConnectionOwner, Connections, IoBatch, IoThreadPool};
use crate::net::{Address, TlsContext};
use crate::notifier::{self, Notifier};

/// A step of a thread or client. An index of an IO thread starts at zero.
#[derive(Clone, Copy)]
pub enum Step {
    HandleMessage(usize),
    PollSockets(usize),
    SendBatch(usize),
    PollMainSockets,
    ExecuteBatch,
    CommitChanges,
    TransferClientBytes(usize),
    RunAction,
    StopUnusedThread,
}

impl Step {
    pub fn list_all() -> Vec<Self> {
        let thread_steps = [Self::HandleMessage, Self::PollSockets, Self::SendBatch];
        let mut steps = Vec::from_iter(thread_steps.iter().flat_map(|create_step| [0, 1].map(create_step)));
        steps.extend([Self::PollMainSockets, Self::ExecuteBatch, Self::CommitChanges, Self::StopUnusedThread]);
        steps.extend([Self::TransferClientBytes(0), Self::TransferClientBytes(1), Self::RunAction]);
        steps
    }
}

type SteppedThread = (EventLoop<IoThread>, IoThread);

struct MainState(IoThreadPool<Self>);

impl ConnectionOwner for MainState {
    fn connections_mut(&mut self) -> &mut Connections<Self> {
        &mut self.0.local_connections
    }
}

pub struct System<'a> {
    engine: Engine,
    host: FakeHost<FakeClock>,
    main_loop: EventLoop<MainState>,
    main_state: MainState,
    io_threads: Rc<RefCell<Vec<SteppedThread>>>,
    thread_count: usize,
    clients: [TestClient; 2],
    server_fds: Vec<RawFd>,
    remaining_actions: &'a [Action],
    tls: Option<&'a TlsContext>,
}

fn create_config(thread_count: usize) -> Config {
    let mut config = Config::default();
    (config.io_threads, config.io_threads_pinning) = (IoThreads::Count(thread_count), false);
    config
}

impl<'a> System<'a> {
    pub fn new(thread_count: usize, actions: &'a [Action], tls: Option<&'a TlsContext>) -> Self {
        let (config, backend) = (create_config(thread_count), Backend::default());
        let (mut engine, host) = create_engine_and_host(config.clone(), create_fake_disk_io(), None);
        engine.keyspace.configure_change_log(true, true);
        let io_threads = Rc::new(RefCell::new(Vec::new()));
        let spawned_threads = Rc::clone(&io_threads);
        let spawn_thread = Box::new(move |options| {
            let notifier = Arc::new(Notifier::new()?);
            let (message_sender, message_receiver) = notifier::channel(Arc::clone(&notifier));
            spawned_threads.borrow_mut().push(IoThread::new(options, notifier, message_receiver)?);
            Ok(IoThreadHandle { message_sender, join_handle: None })
        });
        let notifier = Arc::new(Notifier::new().unwrap());
        let pool = IoThreadPool::start_with_spawner(&config, backend, engine.commands, notifier, spawn_thread).unwrap();
        let mut system = Self {
            engine,
            host,
            main_loop: EventLoop::new(backend).unwrap(),
            main_state: MainState(pool),
            io_threads,
            thread_count,
            clients: Default::default(),
            server_fds: Vec::new(),
            remaining_actions: actions,
            tls,
        };
        // Client 0 gets the last thread. Client 1 never uses TLS, whose handshake would only add steps.
        system.connect_client(1, None);
        system.connect_client(0, tls);
        system
    }

    fn connect_client(&mut self, client_index: usize, tls: Option<&TlsContext>) {
        let (stream, address) = (self.clients[client_index].connect(tls), Address::Tcp(([127, 0, 0, 1], 1).into()));
        let handle = ConnectionHandle { thread_index: 0, socket_fd: stream.as_raw_fd() };
        let client_id = self.engine.add_client(Client::new(handle, address.clone(), address));
        self.server_fds.push(handle.socket_fd);
        let client = &mut self.engine.clients[client_id];
        client.connection.thread_index =
            self.main_state.0.add_connection(&mut self.main_loop, stream, client_id, client.parser_context());
    }

    pub fn set_thread_count(&mut self, thread_count: usize) {
        self.thread_count = thread_count;
        self.main_state.0.apply_thread_count(&create_config(thread_count)).unwrap();
        self.main_state.0.drain_unused_threads(&mut self.main_loop);
    }

    fn has_ready_socket<S>(&self, event_loop: &EventLoop<S>) -> bool {
        self.server_fds.iter().any(|&fd| is_ready(fd, event_loop.interest(fd)))
    }

    pub fn is_enabled(&self, step: Step) -> bool {
        let (io_threads, pool) = (self.io_threads.borrow(), &self.main_state.0);
        match step {
            Step::HandleMessage(index) => io_threads.get(index).is_some_and(|(_, it)| !it.message_receiver.is_empty()),
            Step::PollSockets(index) => io_threads.get(index).is_some_and(|(it, _)| self.has_ready_socket(it)),
            Step::SendBatch(index) => io_threads.get(index).is_some_and(|(_, it)| it.connections.has_pending_batch()),
            Step::PollMainSockets => self.has_ready_socket(&self.main_loop),
            Step::ExecuteBatch => pool.has_pending_batch(),
            Step::CommitChanges => !self.engine.pending_replies.is_empty(),
            Step::StopUnusedThread => {
                pool.thread_stats().get(self.thread_count).is_some_and(|stats| stats.connection_count() == 0)
            }
            Step::TransferClientBytes(index) => self.clients[index].can_transfer(),
            Step::RunAction => self.remaining_actions.first().is_some_and(|&action| match action {
                Action::Send(..) => true,
                Action::WaitForBytes(index, byte_count) => self.clients[index].received_bytes.len() >= byte_count,
                Action::HalfClose(index) => self.clients[index].unsent_bytes.is_empty(),
                Action::Reconnect(index) => !self.clients[index].is_connected(),
            }),
        }
    }

    pub fn run_step(&mut self, step: Step) {
        let (pool, main_loop) = (&mut self.main_state.0, &mut self.main_loop);
        match step {
            Step::HandleMessage(index) => {
                let (event_loop, thread) = &mut self.io_threads.borrow_mut()[index];
                thread.connections.handle_message(event_loop, thread.message_receiver.try_recv().unwrap());
            }
            Step::PollSockets(index) => {
                let (event_loop, thread) = &mut self.io_threads.borrow_mut()[index];
                event_loop.poll_files(thread, Duration::ZERO).unwrap();
            }
            Step::SendBatch(index) => self.io_threads.borrow_mut()[index].1.send_batch(),
            Step::PollMainSockets => main_loop.poll_files(&mut self.main_state, Duration::ZERO).unwrap(),
            Step::ExecuteBatch => {
                let batch = pool.take_local_batch(main_loop).or_else(|| pool.receive_batch(main_loop));
                self.execute_batch(batch.unwrap());
            }
            Step::CommitChanges => {
                self.engine.keyspace.seal_log_segment();
                self.engine.keyspace.commit_tracker.mark_committed(u64::MAX);
                while let Some(replies) =
                    self.engine.pending_replies.take_committed(&self.engine.keyspace.commit_tracker)
                {
                    pool.send_push_output(main_loop, replies);
                }
            }
            Step::StopUnusedThread => pool.drain_unused_threads(main_loop),
            Step::TransferClientBytes(index) => self.clients[index].transfer_bytes(),
            Step::RunAction => match *self.remaining_actions.split_off_first().unwrap() {
                Action::Send(index, text) => self.clients[index].unsent_bytes.extend(text.as_bytes()),
                Action::WaitForBytes(..) => {}
                Action::HalfClose(index) => self.clients[index].half_close(),
                Action::Reconnect(index) => self.connect_client(index, self.tls),
            },
        }
    }

    fn execute_batch(&mut self, mut batch: IoBatch) {
        self.engine.execute_request_batch(&mut self.host, &batch.requests, &mut batch.replies);
        self.main_state.0.send_replies(&mut self.main_loop, batch);
        let mut push_output = ReplyBatch::default();
        self.engine.flush_push_buffers(&mut push_output);
        self.main_state.0.send_push_output(&mut self.main_loop, push_output);
    }

    pub fn get_outputs(&self) -> [String; 2] {
        self.clients.each_ref().map(|client| String::from_utf8(client.received_bytes.clone()).unwrap())
    }

    pub fn migrated_connection_count(&self) -> u64 {
        self.main_state.0.migrated_connection_count()
    }

    /// Asserts that the engine and the threads agree on the open connections, and that only serving threads own any.
    pub fn assert_consistent(&self) {
        let thread_stats = self.main_state.0.thread_stats();
        let count_clients = |thread_index| {
            let connections = self.engine.clients.iter().map(|(_, client)| client.connection);
            connections.filter(|&it| it != ConnectionHandle::NONE && it.thread_index == thread_index).count() as u64
        };
        let connection_counts = Vec::from_iter(thread_stats.iter().map(|stats| stats.connection_count()));
        assert_eq!(connection_counts, Vec::from_iter((0..self.thread_count).map(count_clients)));
        assert_eq!(
            connection_counts.iter().sum::<u64>(),
            self.clients.iter().filter(|it| it.is_connected()).count() as u64
        );
        assert!(self.thread_count == 1 || connection_counts[0] == 0);
    }
}

//! The per-client state on the main thread. Sockets belong to the IO threads.

use std::mem::offset_of;
use std::rc::Rc;

use super::blocking::BlockedState;
use super::memory::ClientMemoryUsage;
use super::watch::WatchedKey;
use crate::engine::{BufferSizes, CommandId, Fieldsets, ParserContext, Transaction, User};
use crate::net::Address;
use crate::protocol::{Protocol, Reply};
use crate::store::{Millis, prefetch};

/// Identifies a client's connection: its thread and its socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectionHandle {
    /// The thread that last reported owning the socket, for CLIENT LIST; zero is the main thread.
    pub thread_index: usize,
    /// The socket's file descriptor.
    pub socket_fd: i32,
}

impl ConnectionHandle {
    /// The handle of a client without a socket. Output sent to it is discarded.
    pub const NONE: Self = Self { thread_index: 0, socket_fd: -1 };
}

bitflags::bitflags! {
    /// Client state flags, like Redis's `client->flags`. Most flags keep a client off the dispatch fast path.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct ClientFlags: u32 {
        /// The client has not authenticated.
        const UNAUTHENTICATED = 1;
        /// The client's ACL user lacks at least one permission.
        const RESTRICTED = 1 << 27;
        /// Between MULTI and EXEC.
        const MULTI = 1 << 1;
        /// The client's command is blocked.
        const BLOCKED = 1 << 2;
        /// The client's next command waits for the end of a pause, for snapshot backpressure, or for a job.
        const POSTPONED = 1 << 3;
        /// The client is no longer blocked or postponed, but its connection has not been notified yet.
        const RESUMING = 1 << 4;
        /// The client is queued to have its push buffer flushed.
        const PENDING_PUSH = 1 << 5;
        /// The client is disconnected after the current command.
        const CLOSING = 1 << 6;
        /// CLIENT REPLY OFF.
        const REPLY_OFF = 1 << 7;
        /// The reply to the current command is discarded.
        const REPLY_SKIP = 1 << 8;
        /// The reply to the next command is discarded.
        const REPLY_SKIP_NEXT = 1 << 9;
        /// CLIENT NO-TOUCH ON.
        const NO_TOUCH = 1 << 10;
        /// CLIENT NO-EVICT ON.
        const NO_EVICT = 1 << 11;
        /// The client has subscriptions.
        const SUBSCRIBED = 1 << 12;
        /// The client's command runs as a job, or waits for a job slot or a key lock. Its push output waits too.
        const DEFERRED = 1 << 13;
        /// The connection has closed, and the client is freed after its deferred command.
        const DISCONNECTED = 1 << 14;
        /// The client has executed MONITOR.
        const MONITOR = 1 << 20;
        /// The client receives the replication stream.
        const REPLICA = 1 << 22;
        /// The client is a replica that has not yet caught up after a full sync.
        const SYNCING = 1 << 23;
        /// The client executes the replication stream of this server's primary.
        const PRIMARY = 1 << 24;
        /// Module code is running on behalf of the client.
        const IN_MODULE = 1 << 18;
        /// CLIENT CACHING applies to the next command.
        const CACHING = 1 << 16;
        /// CLIENT CAPA redirect: a replica redirects the client's commands to its primary.
        const FOLLOWS_REDIRECTS = 1 << 25;
        /// CLIENT IMPORT-SOURCE ON: with `import-mode`, no key counts as expired for the client's commands.
        const IMPORT_SOURCE = 1 << 26;
        /// Cluster mode: the client may access only the hash slots that this node serves.
        const CLUSTER_ROUTED = 1 << 29;
        /// The client has executed READONLY, and may read the slots that this node replicates.
        const READONLY = 1 << 30;
        /// The next command or transaction may access a slot that is being imported.
        const ASKING = 1 << 31;
        /// The client may call the commands that have the `internal` flag.
        const INTERNAL = 1 << 21;
    }
}

impl ClientFlags {
    /// The flags that require no processing after a command and, on a primary, no checks before it.
    pub const FAST_PATH: Self = Self::NO_EVICT
        .union(Self::MULTI)
        .union(Self::CLUSTER_ROUTED)
        .union(Self::READONLY)
        .union(Self::FOLLOWS_REDIRECTS);
    /// The flags that exempt a client from the idle timeout.
    pub const NO_IDLE_TIMEOUT: Self =
        Self::BLOCKED.union(Self::POSTPONED).union(Self::SUBSCRIBED).union(Self::MONITOR).union(Self::REPLICATION_PEER);
    /// The flags of replication links: a replica or the primary.
    pub const REPLICATION_PEER: Self = Self::REPLICA.union(Self::PRIMARY);
}

/// The state of one client.
///
/// With thousands of clients, a client is rarely in the CPU cache when its batch starts. The fields that every client
/// batch accesses therefore come first, before `buffer_sizes`, and [`Client::prefetch`] loads them.
#[repr(C, align(64))]
pub struct Client {
    pub flags: ClientFlags,
    /// The current or most recent command.
    pub last_command: Option<CommandId>,
    /// The selected database.
    pub db: usize,
    /// The thread and socket of the client's connection.
    pub connection: ConnectionHandle,
    /// The monotonic time at which the client last sent a command or was unblocked.
    pub last_active_at: Millis,
    /// The number of commands received from the client.
    pub command_count: u64,
    /// The number of client batches in which those commands arrived.
    pub batch_count: u64,
    /// The number of reads from the socket, up to the latest client batch.
    pub read_count: u64,
    /// The total size of the received commands.
    pub bytes_in: u64,
    /// The total size of the client's output.
    pub bytes_out: u64,
    /// The change log segment that the client's latest pending reply waits for.
    pub(in crate::engine) pending_segment: u64,
    /// The last change log segment that the client wrote to while replicas were attached.
    pub last_write_segment: u64,
    pub(super) memory_accounting: ClientMemoryUsage,
    /// Out-of-band output: push messages and replies to blocked commands. Also stores the client's protocol version.
    pub(in crate::engine) push_buffer: Reply,
    /// The sizes of the connection's input and output buffers.
    pub buffer_sizes: BufferSizes,
    pub(super) transaction: Option<Box<Transaction>>,
    /// The ID that CLIENT ID returns. Unlike the slot of a [`ClientId`](super::ClientId), it is never reused. Zero for
    /// a hidden client: see [`Clients::add_hidden_client`](super::Clients::add_hidden_client).
    pub public_id: u64,
    /// The remote address of the connection.
    pub address: Address,
    /// The server's address of the connection.
    pub local_address: Address,
    /// From CLIENT SETNAME.
    pub name: Box<str>,
    /// From CLIENT SETINFO.
    pub library_name: Box<str>,
    /// From CLIENT SETINFO.
    pub library_version: Box<str>,
    /// The monotonic time at which the client connected.
    pub created_at: Millis,
    pub(in crate::engine) user: Option<Rc<User>>,
    pub(super) watched_keys: Vec<WatchedKey>,
    pub(super) blocked_state: Option<Box<BlockedState>>,
    /// From HIMPORT PREPARE.
    pub(in crate::engine) fieldsets: Option<Box<Fieldsets>>,
    /// True if the client connected to the TLS port.
    pub is_tls: bool,
}

impl Client {
    /// Creates the state of a newly connected client.
    pub fn new(connection: ConnectionHandle, address: Address, local_address: Address) -> Self {
        Self {
            public_id: 0,
            connection,
            address,
            local_address,
            is_tls: false,
            flags: ClientFlags::empty(),
            db: 0,
            name: Box::default(),
            library_name: Box::default(),
            library_version: Box::default(),
            created_at: 0,
            last_active_at: 0,
            last_command: None,
            command_count: 0,
            batch_count: 0,
            read_count: 0,
            bytes_in: 0,
            bytes_out: 0,
            buffer_sizes: BufferSizes::default(),
            memory_accounting: ClientMemoryUsage::default(),
            push_buffer: Reply::default(),
            pending_segment: 0,
            last_write_segment: 0,
            transaction: None,
            user: None,
            watched_keys: Vec::new(),
            blocked_state: None,
            fieldsets: None,
        }
    }

    /// Prefetches the fields that every client batch accesses.
    #[inline]
    pub(in crate::engine) fn prefetch(&self) {
        for offset in (0..offset_of!(Self, buffer_sizes)).step_by(align_of::<Self>()) {
            prefetch(std::ptr::from_ref(self).cast::<u8>().wrapping_add(offset));
        }
    }

    /// Returns the client's RESP version.
    #[inline]
    pub fn protocol(&self) -> Protocol {
        self.push_buffer.protocol
    }

    /// Returns the client state that the connection's parser needs.
    #[inline]
    pub fn parser_context(&self) -> ParserContext {
        ParserContext {
            is_authenticated: !self.flags.contains(ClientFlags::UNAUTHENTICATED),
            is_cluster_routed: self.flags.contains(ClientFlags::CLUSTER_ROUTED),
            db: self.db as u32,
        }
    }

    /// Returns the client's ACL user. Internal clients have no user, and have all permissions.
    pub fn user(&self) -> Option<&User> {
        self.user.as_deref()
    }

    /// Like [`Client::user`], for passing to [`Client::set_user`].
    pub fn clone_user(&self) -> Option<Rc<User>> {
        self.user.clone()
    }

    /// Authenticates the client as `user`. `None` grants all permissions, regardless of later ACL changes.
    pub fn set_user(&mut self, user: Option<Rc<User>>) {
        self.flags.set(ClientFlags::RESTRICTED, user.as_ref().is_some_and(|user| !user.is_unrestricted()));
        self.flags -= ClientFlags::UNAUTHENTICATED;
        if self.user.is_none() {
            self.flags -= ClientFlags::INTERNAL;
        }
        self.user = user;
    }

    /// Returns true if the client's command is blocked.
    pub fn is_blocked(&self) -> bool {
        self.flags.contains(ClientFlags::BLOCKED)
    }

    /// Returns true if the client replays the AOF or a replication stream.
    pub(in crate::engine) fn is_replaying(&self) -> bool {
        self.connection == ConnectionHandle::NONE && !self.is_hidden()
    }

    pub(in crate::engine) fn is_hidden(&self) -> bool {
        self.public_id == 0
    }

    /// Updates the counters for `bytes_out` bytes of replies, which follow all earlier push messages.
    #[inline]
    pub(in crate::engine) fn record_replies(&mut self, bytes_out: usize) {
        self.memory_accounting.push_bytes = 0;
        self.bytes_out += bytes_out as u64;
    }
}

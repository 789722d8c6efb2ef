//! The table of file event handlers, indexed by descriptor.
//!
//! The kernel reuses descriptor numbers immediately, so within one tick a handler may close a descriptor and another
//! may accept a new one with the same number. Each entry therefore records the poll after which it was registered, and
//! does not receive that poll's events.

use std::io;
use std::os::fd::RawFd;

use super::Interest;

struct FileEntry<H> {
    read_handler: Option<H>,
    write_handler: Option<H>,
    registered_after_poll: u32,
    has_barrier: bool,
}

impl<H> FileEntry<H> {
    fn empty() -> Self {
        Self { read_handler: None, write_handler: None, registered_after_poll: 0, has_barrier: false }
    }

    fn interest(&self) -> Interest {
        let mut interest = Interest::empty();
        interest.set(Interest::READABLE, self.read_handler.is_some());
        interest.set(Interest::WRITABLE, self.write_handler.is_some());
        interest
    }

    fn is_empty(&self) -> bool {
        self.interest().is_empty()
    }
}

/// Maps descriptors to handlers of type `H`. A `direction` is either `READABLE` or `WRITABLE`, never both.
pub(super) struct FileTable<H> {
    entries: Vec<FileEntry<H>>,
}

impl<H> FileTable<H> {
    pub fn new() -> Self {
        Self { entries: Vec::new() }
    }

    fn get_entry(&self, fd: RawFd) -> Option<&FileEntry<H>> {
        self.entries.get(usize::try_from(fd).ok()?)
    }

    fn get_entry_mut(&mut self, fd: RawFd) -> Option<&mut FileEntry<H>> {
        self.entries.get_mut(usize::try_from(fd).ok()?)
    }

    pub fn insert(&mut self, index: usize, direction: Interest, handler: H, latest_poll_number: u32) {
        if index >= self.entries.len() {
            self.entries.resize_with(index + 1, FileEntry::empty);
        }
        let entry = &mut self.entries[index];
        if entry.is_empty() {
            entry.registered_after_poll = latest_poll_number;
            entry.has_barrier = false;
        }
        let slot = if direction == Interest::READABLE { &mut entry.read_handler } else { &mut entry.write_handler };
        *slot = Some(handler);
    }

    pub fn remove(&mut self, fd: RawFd, interest: Interest) {
        let Some(entry) = self.get_entry_mut(fd) else { return };
        if interest.contains(Interest::READABLE) {
            entry.read_handler = None;
        }
        if interest.contains(Interest::WRITABLE) {
            entry.write_handler = None;
        }
    }

    pub fn set_barrier(&mut self, fd: RawFd, barrier: bool) {
        if let Some(entry) = self.get_entry_mut(fd) {
            entry.has_barrier = barrier;
        }
    }

    pub fn get_interest(&self, fd: RawFd) -> Interest {
        self.get_entry(fd).map_or(Interest::empty(), FileEntry::interest)
    }

    pub fn get_handler_order(&self, fd: RawFd) -> [Interest; 2] {
        if self.get_entry(fd).is_some_and(|entry| entry.has_barrier) {
            [Interest::WRITABLE, Interest::READABLE]
        } else {
            [Interest::READABLE, Interest::WRITABLE]
        }
    }

    /// Returns the handler for an event reported by poll `poll_number`, unless `fd` was registered after that poll.
    pub fn get_handler(&self, fd: RawFd, direction: Interest, poll_number: u32) -> Option<&H> {
        let entry = self.get_entry(fd).filter(|entry| entry.registered_after_poll != poll_number)?;
        if direction == Interest::READABLE { entry.read_handler.as_ref() } else { entry.write_handler.as_ref() }
    }

    pub fn capacity(&self) -> usize {
        self.entries.capacity()
    }

    pub fn resize(&mut self, capacity: usize) -> io::Result<()> {
        let min_capacity =
            self.entries.iter().rposition(|entry| !entry.is_empty()).map_or(0, |highest_fd| highest_fd + 1);
        if capacity < min_capacity {
            let message =
                format!("descriptor {} is in use and does not fit in a table of {capacity}", min_capacity - 1);
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        // The unused capacity is reserved but not initialized, so it is not resident until it is used.
        self.entries.truncate(min_capacity);
        self.entries.shrink_to(capacity);
        Ok(self.entries.try_reserve_exact(capacity - min_capacity)?)
    }
}

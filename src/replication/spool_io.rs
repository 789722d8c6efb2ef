//! Blocking adapters for the threads, other than the main thread, that write or read a [`Spool`].

use std::collections::VecDeque;
use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};

use super::spool::Spool;

/// The time that a snapshot writer waits for the receiver to drain its full [`Spool`] before it spills the spool to
/// disk.
pub const SPILL_DELAY: Duration = Duration::from_millis(20);

/// Appends the same bytes to several spools, until all are closed.
#[derive(Clone)]
pub struct SpoolWriter {
    /// Each spool, with the `spill_delay` for [`Spool::push_blocking`].
    spools: Vec<(Arc<Spool>, Duration)>,
    timeout: Duration,
}

impl SpoolWriter {
    pub fn new(spools: Vec<(Arc<Spool>, Duration)>, timeout: Duration) -> Self {
        Self { spools, timeout }
    }

    pub fn close_spools(&self, status: Result<(), String>) {
        self.spools.iter().for_each(|(spool, _)| spool.close(status.clone()));
    }
}

impl Write for SpoolWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = Bytes::copy_from_slice(bytes);
        self.spools.retain(|(spool, _)| spool.close_status().is_none());
        self.spools
            .iter()
            .for_each(|(spool, spill_delay)| spool.push_blocking(chunk.clone(), *spill_delay, self.timeout));
        if self.spools.is_empty() { Err(ErrorKind::BrokenPipe.into()) } else { Ok(bytes.len()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reads a stream from a spool. End of input is an error, because a stream is unbounded.
pub struct SpoolReader<'a> {
    spool: &'a Spool,
    chunks: VecDeque<Bytes>,
}

impl<'a> SpoolReader<'a> {
    pub fn new(spool: &'a Spool) -> Self {
        Self { spool, chunks: VecDeque::new() }
    }
}

impl BufRead for SpoolReader<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.chunks.pop_front_if(|chunk| chunk.is_empty());
        if self.chunks.is_empty() {
            self.chunks = self.spool.pop_chunks_blocking().map_err(io::Error::other)?.into();
        }
        self.chunks.front().map(|chunk| &chunk[..]).ok_or(ErrorKind::UnexpectedEof.into())
    }

    fn consume(&mut self, len: usize) {
        self.chunks.front_mut().into_iter().for_each(|chunk| chunk.advance(len));
    }
}

impl Read for SpoolReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?.read(buffer).inspect(|&len| self.consume(len))
    }
}

//! Only Linux has the host-wide registry of pinned threads, so other systems pin only to `io-threads-cpulist`.

use std::io;
use std::time::Duration;

/// An uninhabited type: `open` always fails.
pub enum Registration {}

impl Registration {
    pub fn open(_core: Option<usize>) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn set_core(&self, _core: usize) {}

    pub fn count_other_threads(&self, _core: usize) -> usize {
        match *self {}
    }

    pub fn lock(&self, _timeout: Duration) -> bool {
        match *self {}
    }

    pub fn unlock(&self) {}
}

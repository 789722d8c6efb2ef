//! The check with which a handler defers its command.

use crate::engine::{Args, Context, Error, Handler, Result};
use crate::protocol::Reply;

/// A function that a job calls instead of its command's [`Handler`].
pub(in crate::engine) type JobHandler = Box<dyn FnOnce(&mut Context, &Args, &mut Reply) -> Result + Send>;

/// How a deferred command accesses its keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::engine) enum Access {
    Read,
    Write,
    /// A write that also has effects on another server, so it cannot be cancelled. It must call
    /// [`Context::set_retry_args`] if it succeeds.
    External,
}

impl Access {
    pub const ALL: [Self; 3] = [Self::Read, Self::Write, Self::External];

    /// Returns the error with which a handler requests a job. It is never sent to a client.
    const fn to_error(self) -> Error {
        Error::new(match self {
            Self::Read => "DEFER read",
            Self::Write => "DEFER write",
            Self::External => "DEFER external",
        })
    }

    /// Reverts [`Access::to_error`]. A script cannot forge such an error, because its text is not static.
    pub fn from_error(error: &Error) -> Option<Self> {
        Self::ALL.into_iter().find(|it| error.is_static() && *error == it.to_error())
    }
}

/// The work at which the current command is deferred.
///
/// A unit of work takes about 20 ns: see [`Entry::estimate_work`](crate::store::Entry::estimate_work). The handler must
/// return the error of a check, and must not have modified a key before it.
#[derive(Clone, Copy)]
pub struct InlineLimit(pub(in crate::engine) usize);

impl InlineLimit {
    /// The limit of a command that cannot be deferred, or that is already running as a job.
    pub(in crate::engine) const UNLIMITED: Self = Self(usize::MAX);

    #[inline]
    fn check(self, work: usize, access: Access) -> Result {
        if work >= self.0 && self.0 != Self::UNLIMITED.0 { Err(access.to_error()) } else { Ok(()) }
    }

    /// Returns the least work that defers the command, to bound a search that may end early.
    #[inline]
    pub fn max_work(self) -> usize {
        self.0
    }

    /// Defers a command that modifies no key if `work` reaches the limit.
    #[inline]
    pub fn check_read(self, work: usize) -> Result {
        self.check(work, Access::Read)
    }

    /// Defers a command that may modify its keys, or that calls [`Context::lock_key_pattern`], if `work` reaches the
    /// limit.
    #[inline]
    pub fn check_write(self, work: usize) -> Result {
        self.check(work, Access::Write)
    }

    /// Defers a command that waits for another server, if it can be deferred.
    pub fn check_external(self) -> Result {
        self.check(usize::MAX, Access::External)
    }
}

impl Context<'_> {
    /// Returns the limit of the current command. There is none inside a transaction, a script or a module's call.
    #[inline]
    pub fn inline_limit(&self) -> InlineLimit {
        self.inline_limit
    }

    /// Defers a read if it can be deferred, and makes its job call `handler`. A job cannot call the command's own
    /// handler if that uses a subsystem.
    pub fn defer_read_to(&mut self, handler: Handler) -> Result {
        self.inline_limit.check_read(usize::MAX).inspect_err(|_| self.job_handler = Some(Box::new(handler)))
    }
}

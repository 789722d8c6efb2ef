//! HyperLogLog commands. The format and the estimator are in [`crate::store::hyperloglog`].

mod counting;
mod debug;
#[cfg(test)]
mod tests;

use super::family::CommandFamily;
use crate::engine::Error;
use crate::store::hyperloglog::CorruptHllError;
use crate::store::{Event, EventClass};

pub const FAMILIES: &[CommandFamily] =
    &[CommandFamily::new("hyperloglog", counting::COMMANDS), CommandFamily::new("hyperloglog", debug::COMMANDS)];

const INVALID_HLL_ERROR: Error = Error::new("WRONGTYPE Key is not a valid HyperLogLog string value.");

/// The bytes changed but no register did. The event has no class, so the change is propagated without a keyspace
/// notification.
const REPRESENTATION_CHANGED_EVENT: Event = Event::new(EventClass::empty(), "");

impl From<CorruptHllError> for Error {
    fn from(_: CorruptHllError) -> Self {
        Self::new("INVALIDOBJ Corrupted HLL object detected")
    }
}

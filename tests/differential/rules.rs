//! Rules under which two different replies still match: their order is unspecified, or they depend on randomness or on
//! the clock.
//!
//! Equal replies always match, and an error matches only the same error, so no rule is called in those cases.

use std::mem::discriminant;
use std::time::Duration;

use crate::grammar::Command;
use crate::placeholders::MIN_ABSOLUTE_EXPIRY_SECS;
use crate::support::Value;

/// One command, with the replies of ternkv (`actual`) and Redis (`expected`).
pub struct ReplyPair<'a> {
    pub command: &'a Command,
    pub actual: &'a Value,
    pub expected: &'a Value,
    /// Time since the servers started: an upper bound on the difference between their clock readings for one command.
    pub elapsed: Duration,
}

impl ReplyPair<'_> {
    /// Returns true if both replies are in `allowed_replies`.
    pub fn are_both_in(&self, allowed_replies: &[&str]) -> bool {
        [self.actual, self.expected]
            .iter()
            .all(|received_reply| allowed_replies.iter().any(|reply| **received_reply == *reply))
    }
}

/// A command name, such as `"OBJECT IDLETIME"`, and the function that returns true if its replies match.
pub type ComparisonRule = (&'static str, fn(&ReplyPair) -> bool);

/// Returns true if the replies have the same elements in any order.
pub fn match_unordered(replies: &ReplyPair) -> bool {
    replies.actual.clone().into_sorted() == replies.expected.clone().into_sorted()
}

/// Returns true if the replies have the same RESP type.
pub fn match_reply_type(replies: &ReplyPair) -> bool {
    discriminant(replies.actual) == discriminant(replies.expected)
}

/// Compares SCAN replies. Cursors are implementation-specific, so only scans that complete in one call are compared.
pub fn match_scan_reply(replies: &ReplyPair) -> bool {
    let ([actual_cursor, actual], [expected_cursor, expected]) =
        (replies.actual.as_items(), replies.expected.as_items())
    else {
        return false;
    };
    let starts_at_cursor_zero = replies.command.iter().skip(1).take(2).any(|argument| argument == b"0");
    let is_complete = starts_at_cursor_zero && *actual_cursor == "'0'" && *expected_cursor == "'0'";
    !is_complete || match_unordered(&ReplyPair { actual, expected, ..*replies })
}

/// Compares durations, in units of `1 / PER_SECOND` seconds, with a tolerance for the elapsed time.
pub fn match_duration<const PER_SECOND: i64>(replies: &ReplyPair) -> bool {
    let (&Value::Integer(actual), &Value::Integer(expected)) = (replies.actual, replies.expected) else { return false };
    let tolerance = (replies.elapsed.as_secs_f64() * PER_SECOND as f64) as u64 + 2;
    // Negative numbers are status codes, not times.
    actual >= 0 && expected >= 0 && actual.abs_diff(expected) <= tolerance
}

/// Compares Unix times, in units of `1 / PER_SECOND` seconds. An expiry time that was given as absolute must match
/// exactly.
pub fn match_expiry_time<const PER_SECOND: i64>(replies: &ReplyPair) -> bool {
    match_duration::<PER_SECOND>(replies) && replies.expected.as_integer() < MIN_ABSOLUTE_EXPIRY_SECS * PER_SECOND
}

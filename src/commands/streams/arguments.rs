//! Argument parsing shared by the stream commands.

use std::ops::Range;

use crate::engine::{Args, Error, Result, format_excerpt};
use crate::protocol::number::parse_i64;
use crate::store::stream::{ReferencePolicy, StreamId};

pub const INVALID_ID_ERROR: Error = Error::new("ERR Invalid stream ID specified as stream command argument");

/// Parses a stream ID. The sequence number defaults to 0.
pub fn parse_id(text: &[u8]) -> Result<StreamId> {
    StreamId::parse(text, 0).ok_or(INVALID_ID_ERROR)
}

/// Parses the IDs in the argument range `indexes`. All are validated before the first is yielded.
pub fn parse_ids<'a>(
    args: &Args<'a>,
    indexes: Range<usize>,
) -> Result<impl ExactSizeIterator<Item = StreamId> + use<'a>> {
    let id_args = args.iter_from(indexes.start).take(indexes.len());
    id_args.clone().try_for_each(|text| parse_id(text).map(drop))?;
    Ok(id_args.map(|text| parse_id(text).expect("every ID was validated above")))
}

/// Parses a stream ID, or `-` or `+` for the minimum or maximum ID.
pub fn parse_id_bound(text: &[u8], default_seq: u64) -> Result<StreamId> {
    match text {
        b"-" => Ok(StreamId::ZERO),
        b"+" => Ok(StreamId::MAX),
        _ => StreamId::parse(text, default_seq).ok_or(INVALID_ID_ERROR),
    }
}

/// Parses the start of a range into an inclusive ID. A `(` prefix makes the given ID exclusive.
pub fn parse_range_start(text: &[u8]) -> Result<StreamId> {
    let Some(text) = text.strip_prefix(b"(") else { return parse_id_bound(text, 0) };
    parse_id(text)?.checked_increment().ok_or(Error::new("ERR invalid start ID for the interval"))
}

/// Parses the end of a range into an inclusive ID.
pub fn parse_range_end(text: &[u8]) -> Result<StreamId> {
    let Some(text) = text.strip_prefix(b"(") else { return parse_id_bound(text, u64::MAX) };
    let end = StreamId::parse(text, u64::MAX).ok_or(INVALID_ID_ERROR)?;
    end.checked_decrement().ok_or(Error::new("ERR invalid end ID for the interval"))
}

/// Parses KEEPREF, DELREF or ACKED at `index`. Returns `None` for any other argument.
pub fn parse_reference_policy(args: &Args, index: usize) -> Option<ReferencePolicy> {
    let policies = [ReferencePolicy::Keep, ReferencePolicy::Delete, ReferencePolicy::Acknowledged];
    policies.into_iter().find(|&policy| args.is_keyword(index, get_reference_policy_name(policy)))
}

pub fn get_reference_policy_name(policy: ReferencePolicy) -> &'static str {
    match policy {
        ReferencePolicy::Keep => "KEEPREF",
        ReferencePolicy::Delete => "DELREF",
        ReferencePolicy::Acknowledged => "ACKED",
    }
}

/// Returns true if the argument at `index` is `name` and another argument follows it.
#[inline]
pub fn is_option_with_value(args: &Args, index: usize, name: &str) -> bool {
    index + 1 < args.len() && args.is_keyword(index, name)
}

/// Parses an integer, or fails with the message `error`.
pub fn parse_integer_with_error(text: &[u8], error: &'static str) -> Result<i64> {
    parse_i64(text).ok_or(Error::new(error))
}

/// Converts `count` to a limit, where zero or a negative value means unlimited.
pub fn count_to_limit(count: i64) -> usize {
    if count > 0 { count as usize } else { usize::MAX }
}

/// Builds the error for invalid subcommand options.
pub fn build_subcommand_syntax_error(args: &Args) -> Error {
    let (command, subcommand) = (format_excerpt(&args[0]).to_uppercase(), format_excerpt(&args[1]));
    format!("ERR unknown subcommand or wrong number of arguments for '{subcommand}'. Try {command} HELP.").into()
}

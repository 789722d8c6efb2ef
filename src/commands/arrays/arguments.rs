//! The arguments that several array commands have.

use crate::engine::{Args, Error, Result};
use crate::protocol::number::parse_lenient_u64;
use crate::store::array::{DirectedRange, Element, MAX_INDEX};

pub const INVALID_INDEX_ERROR: Error = Error::new("ERR invalid array index");

#[inline]
pub fn parse_index(text: &[u8]) -> Result<u64> {
    parse_lenient_u64(text).filter(|&index| index <= MAX_INDEX).ok_or(INVALID_INDEX_ERROR)
}

/// Checks every `step`th argument from `first_arg_index` on, so that a command fails before it modifies anything.
#[inline]
pub fn check_indexes(args: &Args, first_arg_index: usize, step: usize) -> Result {
    args.iter_from(first_arg_index).step_by(step).try_for_each(|text| parse_index(text).map(drop))
}

/// Parses the two arguments at `arg_index`.
#[inline]
pub fn parse_range(args: &Args, arg_index: usize) -> Result<DirectedRange> {
    Ok(DirectedRange::new(parse_index(&args[arg_index])?, parse_index(&args[arg_index + 1])?))
}

/// Parses the value of a LIMIT option.
pub fn parse_limit(args: &Args, arg_index: usize) -> Result<usize> {
    let limit = args.parse_integer(arg_index)?;
    usize::try_from(limit).ok().filter(|&limit| limit > 0).ok_or(Error::new("ERR LIMIT must be positive"))
}

#[inline]
pub fn get_element<'a>(args: &Args<'a>, arg_index: usize) -> Element<'a> {
    Element::from_bytes(args.get_bytes_ref(arg_index))
}

//! Parses `FIELDS numfields ...`, and sequences of `path FIELDS numfields ...`.

use std::iter;
use std::ops::Range;

use super::parse_count;
use crate::engine::{Args, Error, Result};

/// The arguments that a command takes for each field.
#[derive(Clone, Copy)]
pub enum FieldArgs {
    Name = 1,
    NameAndValue = 2,
}

/// Parses the group whose FIELDS keyword is at `index`, and returns the range of the arguments after its count.
#[inline]
pub fn parse_field_group(args: &Args, index: usize, field_args: FieldArgs) -> Result<Range<usize>> {
    args.is_keyword(index, "fields").ok_or(Error::SYNTAX)?;
    let arg_count = parse_count(args, index + 1, 1)?.saturating_mul(field_args as usize);
    (arg_count <= args.len() - (index + 2)).then(|| index + 2..index + 2 + arg_count).ok_or(Error::SYNTAX)
}

/// Validates the groups that follow the key. Returns each group's path, and the range of its field arguments.
pub fn parse_path_groups<'a>(
    args: &Args<'a>,
    field_args: FieldArgs,
) -> Result<impl Iterator<Item = (&'a [u8], Range<usize>)> + Clone> {
    let mut index = 2;
    let groups = iter::from_fn(move || {
        let path = args.get(index)?;
        let range = parse_field_group(args, index + 1, field_args);
        index = range.as_ref().map_or(args.len(), |range| range.end);
        Some(range.map(|range| (path, range)))
    });
    groups.clone().try_for_each(|group| group.map(drop))?;
    Ok(groups.flatten())
}

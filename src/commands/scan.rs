//! Cursor parsing, options and reply format shared by SCAN, HSCAN, SSCAN and ZSCAN.
//!
//! A collection's handler parses the cursor, then looks up the key, then parses the options, to match Redis's error
//! precedence:
//!
//! ```text
//! let cursor = scan::parse_cursor(args, 2)?;
//! let Some(entry) = cx.lookup_read(args.get_key(1), ValueType::Set)? else { return scan::write_empty_reply(reply) };
//! let options = scan::ScanOptions::parse(args, ScanTarget::Members)?;
//! // Collect about `options.count` members from `cursor` on, and keep those that `options.matches`.
//! scan::write_reply_header(reply, next_cursor);
//! reply.write_bulk_array(members);
//! ```

use crate::engine::{Args, Error, Result};
use crate::protocol::{Reply, ToBulk, glob};

/// What a command scans, which determines the options that it accepts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ScanTarget {
    /// A database. Accepts TYPE.
    Keys,
    /// The keys of a cluster. Accepts TYPE and SLOT.
    ClusterKeys,
    /// A hash. Accepts NOVALUES.
    Fields,
    /// A set.
    Members,
    /// A sorted set. Accepts NOSCORES.
    ScoredMembers,
}

/// The arguments after the cursor.
pub struct ScanOptions<'a> {
    /// Approximate number of elements to visit. It may be huge, so do not use it to preallocate.
    pub count: usize,
    /// The TYPE filter.
    pub type_name: Option<&'a [u8]>,
    /// False if NOVALUES or NOSCORES was given.
    pub with_values: bool,
    /// The MATCH pattern, unless it is `*`.
    pub pattern: Option<&'a [u8]>,
    /// The index of the argument of SLOT.
    pub slot_index: Option<usize>,
}

impl<'a> ScanOptions<'a> {
    /// Parses all arguments after the cursor.
    pub fn parse(args: &Args<'a>, target: ScanTarget) -> Result<Self> {
        let mut options = Self { count: 10, type_name: None, with_values: true, pattern: None, slot_index: None };
        let is_key_scan = matches!(target, ScanTarget::Keys | ScanTarget::ClusterKeys);
        let mut index = if is_key_scan { 2 } else { 3 };
        while index < args.len() {
            let is_no_values = args.is_keyword(index, "novalues");
            if is_no_values && target != ScanTarget::Fields {
                return Err(Error::new("ERR NOVALUES option can only be used in HSCAN"));
            } else if is_no_values || target == ScanTarget::ScoredMembers && args.is_keyword(index, "noscores") {
                options.with_values = false;
                index += 1;
                continue;
            }
            let value = args.get(index + 1).ok_or(Error::SYNTAX)?;
            if args.is_keyword(index, "count") {
                args.parse_integer(index + 1)?;
                options.count = args.parse_count(index + 1, 1, Error::SYNTAX)?;
            } else if args.is_keyword(index, "match") {
                options.pattern = Some(value).filter(|&pattern| pattern != b"*");
            } else if args.is_keyword(index, "type") && is_key_scan {
                options.type_name = Some(value);
            } else if args.is_keyword(index, "slot") && target == ScanTarget::ClusterKeys {
                if options.slot_index.replace(index + 1).is_some() {
                    return Err(Error::new("ERR SLOT option can only be specified once"));
                }
            } else {
                return Err(Error::SYNTAX);
            }
            index += 2;
        }
        Ok(options)
    }

    /// Returns true if `name` matches the MATCH pattern, or if there is no pattern.
    #[inline]
    pub fn matches(&self, name: &[u8]) -> bool {
        self.pattern.is_none_or(|pattern| glob::matches(pattern, name))
    }
}

/// Parses the cursor at `index`. Unlike other numbers, it may have leading spaces, zeros or a `+`.
pub fn parse_cursor(args: &Args, index: usize) -> Result<u64> {
    let text = str::from_utf8(args[index].trim_ascii_start()).ok();
    text.and_then(|text| if text == "-0" { Some(0) } else { text.parse().ok() }).ok_or(Error::new("ERR invalid cursor"))
}

/// Writes the outer array header and `next_cursor`. The caller must write the element array next.
pub fn write_reply_header(reply: &mut Reply, next_cursor: impl ToBulk) {
    reply.write_array_len(2);
    reply.write_bulk(next_cursor);
}

/// Writes the complete reply for a key that does not exist.
pub fn write_empty_reply(reply: &mut Reply) -> Result {
    write_reply_header(reply, 0_u64);
    reply.write_array_len(0);
    Ok(())
}

//! PHSCAN, which scans the fields of one path, and PHPATHSCAN, which scans the paths in lexicographic order.

use super::{define_read_command, parse_count, read_fields, read_path_hash, set_option};
use crate::commands::scan;
use crate::engine::{Args, Command, Context, Error, Result};
use crate::protocol::{Reply, glob};
use crate::store::BYTES_PER_WORK_UNIT;

pub const COMMANDS: &[Command] = &[
    define_read_command("phscan", -4, execute_phscan).tips("nondeterministic_output").doc(
        "key path cursor [MATCH pattern] [COUNT count]",
        "Scans the fields of a path in a path hash with a cursor.",
    ),
    define_read_command("phpathscan", -3, execute_phpathscan)
        .doc("key cursor [PREFIX prefix] [COUNT count]", "Scans the paths of a path hash in order with a cursor."),
];

const DEFAULT_COUNT: usize = 10;
/// A cursor of PHPATHSCAN is `0`, or this prefix and the last returned path in hexadecimal.
const PATH_CURSOR_PREFIX: &str = "1:";
/// A path is visited twice, and its record is a cache miss.
const WORK_PER_SCANNED_PATH: usize = 3;

/// Parses the options from `first_index` on. Returns the value of `filter_keyword`, and the count.
fn parse_options<'a>(args: &Args<'a>, first_index: usize, filter_keyword: &str) -> Result<(Option<&'a [u8]>, usize)> {
    let (mut filter, mut count) = (None, None);
    for index in (first_index..args.len()).step_by(2) {
        if args.is_keyword(index, "count") {
            set_option(&mut count, || parse_count(args, index + 1, 1))?;
        } else {
            let value = args.get(index + 1).filter(|_| args.is_keyword(index, filter_keyword));
            set_option(&mut filter, || value.ok_or(Error::SYNTAX))?;
        }
    }
    Ok((filter, count.unwrap_or(DEFAULT_COUNT)))
}

fn execute_phscan(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (cursor, limit) = (scan::parse_cursor(args, 3)?, cx.inline_limit());
    let (pattern, count) = parse_options(args, 4, "match")?;
    let Some(hash) = read_fields(cx, args)? else { return scan::write_empty_reply(reply) };
    limit.check_read(hash.estimate_work(count.min(hash.len())))?;
    let (cursor, mut fields) = hash.scan(cursor, count);
    fields.retain(|field| pattern.is_none_or(|pattern| pattern == b"*" || glob::matches(pattern, field.name)));
    scan::write_reply_header(reply, cursor);
    reply.write_array_len(fields.len() * 2);
    reply.write_elements(fields.iter().flat_map(|field| [field.name, field.value]), Reply::write_bulk);
    Ok(())
}

/// Returns the path that `cursor` resumes after, or `None` at the start of a scan.
fn parse_path_cursor(cursor: &[u8]) -> Result<Option<Vec<u8>>> {
    if cursor == b"0" {
        return Ok(None);
    }
    let digits = cursor.strip_prefix(PATH_CURSOR_PREFIX.as_bytes());
    digits.and_then(|digits| base16ct::mixed::decode_vec(digits).ok()).map(Some).ok_or(Error::new("ERR invalid cursor"))
}

fn execute_phpathscan(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let ((prefix, max_count), limit) = (parse_options(args, 3, "prefix")?, cx.inline_limit());
    let (prefix, last_path) = (prefix.unwrap_or_default(), parse_path_cursor(&args[2])?);
    if last_path.as_ref().is_some_and(|path| !path.starts_with(prefix)) {
        return Err(Error::new("ERR cursor does not belong to the requested prefix"));
    }
    let Some(path_hash) = read_path_hash(cx, args)? else { return scan::write_empty_reply(reply) };
    let mut cursor = path_hash.create_cursor(prefix, last_path.as_deref());

    // The reply starts with the next cursor and the count, which a first pass determines.
    let (mut lookahead, mut count, mut work, mut next_cursor) = (cursor.clone(), 0, 0, None);
    while next_cursor.is_none()
        && let Some((path, _)) = lookahead.next_path()
    {
        (count, work) = (count + 1, work + WORK_PER_SCANNED_PATH + path.len() / BYTES_PER_WORK_UNIT);
        limit.check_read(work)?;
        next_cursor =
            (count == max_count).then(|| PATH_CURSOR_PREFIX.to_owned() + &base16ct::lower::encode_string(path));
    }
    reply.write_array_len(2);
    reply.write_bulk(next_cursor.filter(|_| lookahead.next_path().is_some()).as_deref().unwrap_or("0"));
    reply.write_array_len(count);
    reply.write_elements(0..count, |reply, _| reply.write_bulk(cursor.next_path().expect("the path was counted").0));
    Ok(())
}

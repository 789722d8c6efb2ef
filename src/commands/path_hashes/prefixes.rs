//! PHPREFIXES: the stored paths that are prefixes of a query.

use std::ops::Range;

use super::field_group::{FieldArgs, parse_field_group};
use super::{define_read_command, parse_count, read_path_hash, set_option, write_field_map, write_values};
use crate::engine::{Args, Command, Context, Error, Result};
use crate::protocol::Reply;
use crate::store::BYTES_PER_WORK_UNIT;
use crate::store::hash::HashRef;

pub const COMMANDS: &[Command] = &[define_read_command("phprefixes", -3, execute_phprefixes).members(2, 0).doc(
    "key query [LENGTHS] [WITHVALUES | FIELDS numfields field [field ...]] [COUNT count] [MAXPATHLEN max-path-bytes] \
     [EXCLUDESELF]",
    "Lists the paths of a path hash that are prefixes of a query, starting with the longest.",
)];

/// The fields that are returned with each path.
enum FieldSelection {
    All,
    /// The range of the arguments that name them.
    Named(Range<usize>),
}

#[derive(Default)]
struct PrefixOptions {
    returns_lengths: bool,
    excludes_query: bool,
    fields: Option<FieldSelection>,
    max_count: Option<usize>,
    max_path_len: Option<usize>,
}

impl PrefixOptions {
    fn parse(args: &Args) -> Result<Self> {
        let (mut options, mut index) = (Self::default(), 3);
        while index < args.len() {
            let mut next_index = index + 1;
            if args.is_keyword(index, "lengths") && !options.returns_lengths {
                options.returns_lengths = true;
            } else if args.is_keyword(index, "excludeself") && !options.excludes_query {
                options.excludes_query = true;
            } else if args.is_keyword(index, "withvalues") {
                set_option(&mut options.fields, || Ok(FieldSelection::All))?;
            } else if args.is_keyword(index, "count") {
                set_option(&mut options.max_count, || parse_count(args, index + 1, 1))?;
                next_index += 1;
            } else if args.is_keyword(index, "maxpathlen") {
                set_option(&mut options.max_path_len, || parse_count(args, index + 1, 0))?;
                next_index += 1;
            } else {
                options.fields.is_none().ok_or(Error::SYNTAX)?;
                let names = parse_field_group(args, index, FieldArgs::Name)?;
                (next_index, options.fields) = (names.end, Some(FieldSelection::Named(names)));
            }
            index = next_index;
        }
        Ok(options)
    }

    /// Returns the longest prefix of `query` that may be returned, if any may.
    fn truncate_query<'a>(&self, query: &'a [u8]) -> Option<&'a [u8]> {
        let max_len = query.len().checked_sub(self.excludes_query.into())?;
        Some(&query[..max_len.min(self.max_path_len.unwrap_or(usize::MAX))])
    }

    /// Estimates the work of writing one match.
    fn estimate_work(&self, path_len: usize, fields: HashRef) -> usize {
        let field_count = match &self.fields {
            None => 0,
            Some(FieldSelection::All) => fields.len(),
            Some(FieldSelection::Named(names)) => names.len(),
        };
        1 + fields.estimate_work(field_count) + if self.returns_lengths { 0 } else { path_len / BYTES_PER_WORK_UNIT }
    }

    fn write_match(&self, args: &Args, path: &[u8], fields: HashRef, reply: &mut Reply) {
        if self.fields.is_some() {
            reply.write_array_len(2);
        }
        if self.returns_lengths {
            reply.write_count(path.len());
        } else {
            reply.write_bulk(path);
        }
        match &self.fields {
            None => {}
            Some(FieldSelection::All) => write_field_map(fields, reply),
            Some(FieldSelection::Named(names)) => {
                reply.write_array_len(names.len());
                write_values(Some(fields), args.get_keys(names.clone()), reply);
            }
        }
    }
}

fn execute_phprefixes(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (options, query, limit) = (PrefixOptions::parse(args)?, args.at(2), cx.inline_limit());
    let matches = match read_path_hash(cx, args)?.zip(options.truncate_query(query)) {
        Some((path_hash, query)) => Vec::from_iter(path_hash.iter_prefixes(query)),
        None => Vec::new(),
    };
    let matches = matches.iter().rev().take(options.max_count.unwrap_or(usize::MAX));
    let works = matches.clone().map(|&(path_len, fields)| options.estimate_work(path_len, fields));
    limit.check_read(works.fold(0, usize::saturating_add))?;
    reply.write_array_len(matches.len());
    reply.write_elements(matches, |reply, &(len, fields)| options.write_match(args, &query[..len], fields, reply));
    Ok(())
}

//! LCS: the longest common subsequence of two strings.
//!
//! In the dynamic programming table, adjacent cells differ by at most one, so one bit per cell encodes the table, and
//! one addition computes 64 cells (Hyyrö, "Bit-parallel LCS-length computation revisited", 2004).

use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::ValueType;
use crate::store::string::StringRef;

pub const COMMANDS: &[Command] = &[Command::new("lcs", -3, execute_lcs)
    .flags("readonly")
    .acl("string")
    .keys(&[KeySpec::range(1, 1, 1, "RO access")])
    .doc(
        "key1 key2 [LEN] [IDX] [MINMATCHLEN length] [WITHMATCHLEN]",
        "Finds the longest common subsequence of two strings.",
    )];

/// The number of input bytes or table words that are processed in one unit of work.
const STEPS_PER_WORK_UNIT: usize = 8;

/// A part of the subsequence that is contiguous in both strings.
struct MatchRun {
    start_offsets: [usize; 2],
    len: usize,
}

/// Builds one row per prefix of `first`. A bit is set if appending that byte of `second` does not lengthen the
/// subsequence. Returns an error if `reply` is cancelled.
fn build_lcs_table(first: &[u8], second: &[u8], reply: &Reply) -> Result<Vec<u64>> {
    let words_per_row = second.len().div_ceil(64);
    let mut match_masks = [const { Vec::new() }; 256];
    first.iter().for_each(|&byte| match_masks[usize::from(byte)].resize(words_per_row, 0_u64));
    for (index, &byte) in second.iter().enumerate() {
        if let Some(word) = match_masks[usize::from(byte)].get_mut(index / 64) {
            *word |= 1 << (index % 64);
        }
    }
    let mut rows = vec![u64::MAX; (first.len() + 1) * words_per_row];
    for (index, &byte) in first.iter().enumerate() {
        if reply.is_cancelled() {
            return Err(Error::CANCELLED);
        }
        let (previous_row, row) = rows[index * words_per_row..].split_at_mut(words_per_row);
        let mut carry = false;
        for ((cells, &previous_cells), &match_mask) in
            row.iter_mut().zip(&*previous_row).zip(&match_masks[usize::from(byte)])
        {
            (*cells, carry) = previous_cells.carrying_add(previous_cells & match_mask, carry);
            *cells |= previous_cells & !match_mask;
        }
    }
    Ok(rows)
}

/// Returns the runs of the subsequence, from last to first. Ties between equally long subsequences are broken as in
/// Redis.
fn find_match_runs(first: &[u8], second: &[u8], reply: &Reply) -> Result<Vec<MatchRun>> {
    let (rows, words_per_row) = (build_lcs_table(first, second, reply)?, second.len().div_ceil(64));
    let (mut row, mut column, mut runs) = (first.len(), second.len(), Vec::new());
    while row > 0 && column > 0 {
        let pairs = first[..row].iter().rev().zip(second[..column].iter().rev());
        let len = pairs.take_while(|(left, right)| left == right).count();
        if len > 0 {
            (row, column) = (row - len, column - len);
            runs.push(MatchRun { start_offsets: [row, column], len });
        } else if rows[row * words_per_row + (column - 1) / 64] >> ((column - 1) % 64) & 1 == 1 {
            column -= 1;
        } else {
            row -= 1;
        }
    }
    Ok(runs)
}

#[derive(Default)]
struct LcsOptions {
    length_only: bool,
    with_indexes: bool,
    with_lengths: bool,
    min_match_len: i64,
}

impl LcsOptions {
    fn parse(args: &Args) -> Result<Self> {
        let (mut options, mut index) = (Self::default(), 3);
        while index < args.len() {
            if args.is_keyword(index, "len") {
                options.length_only = true;
            } else if args.is_keyword(index, "idx") {
                options.with_indexes = true;
            } else if args.is_keyword(index, "withmatchlen") {
                options.with_lengths = true;
            } else if args.is_keyword(index, "minmatchlen") {
                index += 1;
                options.min_match_len = args.parse_integer(index)?;
            } else {
                return Err(Error::SYNTAX);
            }
            index += 1;
        }
        if options.length_only && options.with_indexes {
            return Err(Error::new("ERR If you want both the length and indexes, please just use IDX."));
        }
        Ok(options)
    }
}

fn execute_lcs(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (max_bulk_len, limit) = (cx.config().proto_max_bulk_len, cx.inline_limit());
    let entries = cx.lookup_read_all(args.get_keys(1..3), ValueType::String);
    let entries = entries.map_err(|_| Error::new("ERR The specified keys must contain string values"))?;
    let [first, second] = [entries[0], entries[1]].map(StringRef::from_optional_entry);
    let options = LcsOptions::parse(args)?;
    // Redis's limit, based on a table of four bytes per cell. It also bounds the running time.
    if (first.len() as u64 + 1).saturating_mul(second.len() as u64 + 1) > max_bulk_len / 4 {
        return Err(Error::new("ERR Insufficient memory, transient memory for LCS exceeds proto-max-bulk-len"));
    }

    let step_count = first.len() * (1 + second.len().div_ceil(64)) + second.len();
    limit.check_read(step_count / STEPS_PER_WORK_UNIT)?;
    let [first, second] = [first, second].map(StringRef::read_all);
    let mut runs = find_match_runs(&first, &second, reply)?;
    let len = runs.iter().map(|run| run.len).sum();
    if options.length_only {
        reply.write_count(len);
    } else if options.with_indexes {
        runs.retain(|run| run.len as i64 >= options.min_match_len);
        reply.write_map_len(2);
        reply.write_bulk("matches");
        write_match_runs(&runs, options.with_lengths, reply);
        reply.write_bulk("len");
        reply.write_count(len);
    } else {
        reply.write_bulk(Vec::from_iter(
            runs.iter().rev().flat_map(|run| &first[run.start_offsets[0]..][..run.len]).copied(),
        ));
    }
    Ok(())
}

fn write_match_runs(runs: &[MatchRun], with_lengths: bool, reply: &mut Reply) {
    reply.write_array_len(runs.len());
    reply.write_elements(runs, |reply, run| {
        reply.write_array_len(2 + usize::from(with_lengths));
        for start in run.start_offsets {
            reply.write_array_len(2);
            reply.write_count(start);
            reply.write_count(start + run.len - 1);
        }
        if with_lengths {
            reply.write_count(run.len);
        }
    });
}

//! ARINFO. It has Redis's field names, whose *slice* is a block here.

use super::{READ_KEY_SPECS, write_index};
use crate::engine::{Args, Command, Context, Error, Result};
use crate::protocol::Reply;
use crate::store::ValueType;
use crate::store::array::{ArrayRef, MAX_INDEX};

pub const COMMANDS: &[Command] = &[Command::new("arinfo", -2, execute_arinfo)
    .flags("readonly")
    .acl("array")
    .keys(READ_KEY_SPECS)
    .doc("key [FULL]", "Describes an array's size and storage.")];

fn execute_arinfo(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let is_full = args.len() == 3 && args.is_keyword(2, "full");
    if args.len() > 2 && !is_full {
        return Err(Error::SYNTAX);
    }
    let (slice_bytes, inline_limit) = (cx.config().array_slice_size, cx.inline_limit());
    let array = ArrayRef::from_entry(cx.lookup_read(args.get_key(1), ValueType::Array)?.ok_or(Error::NO_SUCH_KEY)?);
    let mut integer_fields = vec![
        ("count", array.count_elements() as u64),
        ("len", array.len()),
        ("next-insert-index", Some(array.next_insert_index()).filter(|&index| index <= MAX_INDEX).unwrap_or(0)),
        ("slices", array.count_blocks() as u64),
        ("directory-size", array.count_blocks() as u64),
        ("super-dir-entries", array.count_directory_pages() as u64),
        ("slice-size", slice_bytes as u64),
    ];
    let mut ratio_fields = Vec::new();
    if is_full {
        inline_limit.check_read(array.count_blocks())?;
        let [dense, sparse] = array.collect_block_stats();
        integer_fields
            .extend([("dense-slices", dense.block_count as u64), ("sparse-slices", sparse.block_count as u64)]);
        ratio_fields.extend([
            ("avg-dense-size", dense.element_count, dense.block_count),
            ("avg-dense-fill", dense.used_bytes, dense.allocated_bytes),
            ("avg-sparse-size", sparse.element_count, sparse.block_count),
        ]);
    }
    reply.write_map_len(integer_fields.len() + ratio_fields.len());
    for (name, value) in integer_fields {
        reply.write_bulk(name);
        write_index(reply, value);
    }
    for (name, numerator, denominator) in ratio_fields {
        reply.write_bulk(name);
        reply.write_double(numerator as f64 / denominator.max(1) as f64);
    }
    Ok(())
}

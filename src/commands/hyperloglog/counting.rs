//! PFADD, PFCOUNT and PFMERGE.

use super::{INVALID_HLL_ERROR, REPRESENTATION_CHANGED_EVENT};
use crate::engine::{Args, Command, Context, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::hyperloglog::{
    HllMut, HllRef, REGISTER_COUNT, Registers, compute_register_and_rank, estimate_cardinality,
};
use crate::store::{Event, Key, KeyWriter, ValueType};

pub const COMMANDS: &[Command] = &[
    Command::new("pfadd", -2, execute_pfadd)
        .flags("write denyoom fast")
        .acl("hyperloglog")
        .keys(&[KeySpec::at_index(1, "RW insert")])
        .doc("key [element ...]", "Adds elements to a HyperLogLog."),
    Command::new("pfcount", -2, execute_pfcount)
        .flags("readonly may_replicate")
        .acl("hyperloglog")
        .keys(&[KeySpec::range(1, -1, 1, "RW access")])
        .doc("key [key ...]", "Estimates the number of distinct elements in the union of the given HyperLogLogs."),
    Command::new("pfmerge", -2, execute_pfmerge)
        .flags("write denyoom")
        .acl("hyperloglog")
        .keys(&[KeySpec::at_index(1, "RW access insert"), KeySpec::range(2, -1, 1, "RO access")])
        .doc(
            "destkey [sourcekey ...]",
            "Stores the union of the source and destination HyperLogLogs in the destination.",
        ),
];

/// The work of merging the registers of one key.
const MERGE_WORK: usize = 256;

const PFADD_EVENT: Event = ValueType::String.create_event("pfadd");

#[inline]
fn read_hll<'a>(cx: &'a mut Context, key: Key) -> Result<Option<HllRef<'a>>> {
    cx.lookup_read(key, ValueType::String)?.map(|entry| HllRef::from_entry(entry).ok_or(INVALID_HLL_ERROR)).transpose()
}

#[inline]
fn get_or_create_hll_mut<'a>(key: &'a mut KeyWriter) -> Result<HllMut<'a>> {
    let is_new = key.entry().is_none();
    let entry = key.get_or_create_mut(ValueType::String)?;
    if is_new { Ok(HllMut::create_empty(entry)) } else { HllMut::from_entry(entry).ok_or(INVALID_HLL_ERROR) }
}

/// Merges the registers of every key argument into `union`. Returns true if any key uses the dense encoding.
fn merge_keys(cx: &mut Context, args: &Args, union: &mut Registers) -> Result<bool> {
    let mut has_dense_input = false;
    for key in args.get_keys(1..args.len()) {
        if let Some(hll) = read_hll(cx, key)? {
            hll.merge_into(union)?;
            has_dense_input |= hll.as_sparse().is_none();
        }
    }
    Ok(has_dense_input)
}

fn execute_pfadd(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let sparse_max_bytes = cx.config().hll_sparse_max_bytes;
    let mut key = cx.lookup_write(args.get_key(1));
    let mut has_changed = key.entry().is_none();
    let mut hll = get_or_create_hll_mut(&mut key)?;
    // Corruption may be detected only at a later element. Changes made by earlier elements must still be reported.
    let result = args.iter_from(2).map(compute_register_and_rank).try_for_each(|(index, rank)| {
        has_changed |= hll.update_register(index, rank, sparse_max_bytes)?;
        Ok(())
    });
    if has_changed {
        hll.invalidate_cached_cardinality();
        key.signal_modified(PFADD_EVENT);
    }
    reply.write_integer(has_changed.into());
    result
}

fn execute_pfcount(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reply.write_integer(if args.len() == 2 { count_single_key(cx, args.get_key(1))? } else { count_union(cx, args)? });
    Ok(())
}

fn count_union(cx: &mut Context, args: &Args) -> Result<i64> {
    cx.inline_limit().check_read((args.len() - 1) * MERGE_WORK)?;
    let mut union = [0; REGISTER_COUNT];
    merge_keys(cx, args, &mut union)?;
    Ok(estimate_cardinality(&union))
}

/// A recomputed estimate is cached in the string and propagated, so that replicas stay byte-identical.
fn count_single_key(cx: &mut Context, key_name: Key) -> Result<i64> {
    let Some(hll) = read_hll(cx, key_name)? else { return Ok(0) };
    if let Some(count) = hll.get_cached_cardinality() {
        return Ok(count);
    }
    let count = estimate_cardinality(&hll.decode_registers()?);
    let mut key = cx.lookup_write(key_name);
    get_or_create_hll_mut(&mut key)?.set_cached_cardinality(count);
    key.signal_modified(REPRESENTATION_CHANGED_EVENT);
    drop(key);
    cx.propagate_as(|writer| writer.arg("PFCOUNT").arg(key_name));
    Ok(count)
}

fn execute_pfmerge(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    cx.inline_limit().check_write((args.len() - 1) * MERGE_WORK)?;
    let (sparse_max_bytes, mut union) = (cx.config().hll_sparse_max_bytes, [0; REGISTER_COUNT]);
    let has_dense_input = merge_keys(cx, args, &mut union)?;
    let mut key = cx.lookup_write(args.get_key(1));
    let mut hll = get_or_create_hll_mut(&mut key)?;
    if has_dense_input {
        hll.convert_to_dense(&union);
    } else {
        let destination_registers = hll.as_view().decode_registers()?;
        for index in (0..REGISTER_COUNT).filter(|&index| union[index] > destination_registers[index]) {
            hll.update_register(index, union[index], sparse_max_bytes)?;
        }
    }
    hll.invalidate_cached_cardinality();
    key.signal_modified(PFADD_EVENT);
    reply.write_ok();
    Ok(())
}

//! PFDEBUG and PFSELFTEST, which expose HyperLogLog internals for testing.

use super::{INVALID_HLL_ERROR, REPRESENTATION_CHANGED_EVENT};
use crate::engine::{Args, Command, Context, Error, KeySpec, Result, format_excerpt};
use crate::protocol::{Reply, ToBulk};
use crate::store::hyperloglog::sparse::{self, RegisterRun};
use crate::store::hyperloglog::{HllMut, REGISTER_COUNT, compute_register_and_rank, estimate_cardinality};
use crate::store::{Entry, ValueType};

pub const COMMANDS: &[Command] = &[
    Command::new("pfdebug", 3, execute_pfdebug)
        .flags("write denyoom admin")
        .acl("hyperloglog")
        .keys(&[KeySpec::at_index(2, "RW access")])
        .doc("ENCODING | DECODE | GETREG | TODENSE key", "Shows or changes the internal encoding of a HyperLogLog."),
    Command::new("pfselftest", 1, execute_pfselftest)
        .flags("admin")
        .acl("hyperloglog")
        .doc("", "Checks that HyperLogLogs store and estimate correctly."),
];

fn execute_pfdebug(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let mut key = cx.lookup_write(args.get_key(2));
    let entry = key.get_mut(ValueType::String)?.ok_or(Error::new("ERR The specified key does not exist"))?;
    let mut hll = HllMut::from_entry(entry).ok_or(INVALID_HLL_ERROR)?;
    let is_sparse = hll.as_view().as_sparse().is_some();
    if args.is_keyword(1, "encoding") {
        reply.write_status(if is_sparse { "sparse" } else { "dense" });
    } else if args.is_keyword(1, "decode") {
        let body = hll.as_view().as_sparse().ok_or(Error::new("ERR HLL encoding is not sparse"))?;
        reply.write_bulk(Vec::from_iter(sparse::decode_runs(body).map(format_run)).join(" "));
    } else if args.is_keyword(1, "todense") || args.is_keyword(1, "getreg") {
        let registers = hll.as_view().decode_registers()?;
        if is_sparse {
            hll.convert_to_dense(&registers);
            key.signal_modified(REPRESENTATION_CHANGED_EVENT);
        }
        if args.is_keyword(1, "todense") {
            reply.write_integer(is_sparse.into());
        } else {
            reply.write_array_len(REGISTER_COUNT);
            registers.into_iter().for_each(|rank| reply.write_integer(rank.into()));
        }
    } else {
        return Err(format!("ERR Unknown PFDEBUG subcommand '{}'", format_excerpt(&args[1])).into());
    }
    Ok(())
}

fn format_run(run: RegisterRun) -> String {
    match run {
        RegisterRun { rank: 1.., .. } => format!("v:{},{}", run.rank, run.len),
        RegisterRun { encoded_len: 1, .. } => format!("z:{}", run.len),
        _ => format!("Z:{}", run.len),
    }
}

/// Adds the same elements to a HyperLogLog and to a plain register array and compares them, in both the sparse and the
/// dense encoding.
fn execute_pfselftest(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    let sparse_max_bytes = cx.config().hll_sparse_max_bytes;
    let (mut entry, mut expected_registers) = (Entry::new(b"", ValueType::String, b"", None), [0; REGISTER_COUNT]);
    let mut hll = HllMut::create_empty(&mut entry);
    for count in 1..=1_u64 << 17 {
        let (index, rank) = count.with_bytes(compute_register_and_rank);
        hll.update_register(index, rank, sparse_max_bytes)?;
        expected_registers[index] = expected_registers[index].max(rank);
        if !count.is_power_of_two() {
            continue;
        }
        if hll.as_view().decode_registers()? != expected_registers {
            return Err(format!("TESTFAILED register mismatch after {count} elements").into());
        }
        // Five percent is six standard errors.
        if estimate_cardinality(&expected_registers).abs_diff(count as i64) > count.div_ceil(20) {
            return Err(format!("TESTFAILED estimate error exceeds the tolerance after {count} elements").into());
        }
    }
    reply.write_ok();
    Ok(())
}

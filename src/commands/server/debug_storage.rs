//! The DEBUG subcommands that inspect or tune value encodings.

use crate::config::parse_memory;
use crate::engine::{Args, Context, Error, Result};
use crate::protocol::Reply;
use crate::store::bitmap::CompressedBitmap;
use crate::store::table::TableStats;
use crate::store::{Entry, ValueType};

/// Returns the entry for the key in `args[2]`, even if it has expired, since tests inspect expired keys.
pub fn get_entry_ignoring_expiry<'a>(cx: &'a Context, args: &Args) -> Result<&'a Entry> {
    cx.engine.keyspace.databases()[cx.db].table().get(args.get_key(2)).ok_or(Error::NO_SUCH_KEY)
}

pub fn execute_debug_bitmap_raw(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let max_len = cx.config().proto_max_bulk_len;
    let entry = cx.lookup_read(args.get_key(2), ValueType::Bitmap)?.ok_or(Error::NO_SUCH_KEY)?;
    let bitmap = CompressedBitmap::from_entry(entry);
    if bitmap.byte_len() > max_len {
        return Err(Error::new("ERR bitmap length exceeds proto-max-bulk-len, cannot materialize"));
    }
    reply.write_bulk(&bitmap.to_bytes()[..]);
    Ok(())
}

pub fn execute_debug_htstats(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let database = usize::try_from(args.parse_integer(2)?).ok().and_then(|db| cx.engine.keyspace.databases().get(db));
    write_table_stats(database.ok_or(Error::new("ERR Out of range database"))?.table().get_stats(), reply)
}

pub fn execute_debug_htstats_key(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let table_stats = get_entry_ignoring_expiry(cx, args)?.as_dyn_object().and_then(|object| object.get_table_stats());
    let error = Error::new("ERR The value stored at the specified key is not represented using an hash table");
    write_table_stats(table_stats.ok_or(error)?, reply)
}

fn write_table_stats(
    TableStats { item_count, slot_count, segment_count, bytes }: TableStats,
    reply: &mut Reply,
) -> Result {
    reply.write_text(format!(
        "Hash table stats:\n table size: {slot_count}\n number of elements: {item_count}\n \
         segments: {segment_count}\n bytes: {bytes}\n"
    ));
    Ok(())
}

pub fn execute_debug_listpack(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let entry = get_entry_ignoring_expiry(cx, args)?;
    if entry.value_type() == ValueType::String || !entry.encoding().starts_with("listpack") {
        return Err(Error::new("ERR Not a listpack encoded object."));
    }
    tracing::warn!("DEBUG LISTPACK: {}", entry.packed().escape_ascii());
    reply.write_status("Listpack structure printed on stdout");
    Ok(())
}

pub fn execute_debug_quicklist_packed_threshold(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let threshold_bytes = str::from_utf8(args.at(2))
        .ok()
        .and_then(parse_memory)
        .and_then(|threshold_bytes| u32::try_from(threshold_bytes).ok());
    let threshold_bytes =
        threshold_bytes.ok_or(Error::new("ERR argument must be a memory value bigger than 1 and smaller than 4gb"))?;
    cx.engine.debug_settings.set_plain_node_threshold_bytes(if threshold_bytes == 0 {
        usize::MAX
    } else {
        threshold_bytes as usize
    });
    reply.write_ok();
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::commands::testing::Harness;

    #[test]
    fn htstats_and_listpack_report_by_encoding() {
        let mut server = Harness::with_settings(&[("set-max-listpack-entries", "2")]);
        server.assert_replies(&[("SADD small a", ":1"), ("SADD large a b c", ":3")]);
        assert!(server.run_command("DEBUG HTSTATS 0").contains("number of elements: 2"));
        assert!(server.run_command("DEBUG HTSTATS-KEY large full").contains("number of elements: 3"));
        assert!(server.run_command("DEBUG HTSTATS-KEY small").starts_with("-ERR The value stored"));
        server.assert_replies(&[
            ("DEBUG HTSTATS -1", "-ERR Out of range database"),
            ("DEBUG LISTPACK small", "+Listpack structure printed on stdout"),
            ("DEBUG LISTPACK large", "-ERR Not a listpack encoded object."),
        ]);
    }

    #[test]
    fn elements_at_packed_threshold_get_a_dedicated_chunk() {
        let mut server = Harness::with_settings(&[("list-max-listpack-size", "1")]);
        let elements = " abc".repeat(100);
        let mut measure_usage = |threshold| {
            server.run_command(&format!("DEBUG QUICKLIST-PACKED-THRESHOLD {threshold}"));
            server.run_command(&format!("RPUSH {threshold} {elements}"));
            server.run_command(&format!("MEMORY USAGE {threshold}"))[1..].parse::<usize>().unwrap()
        };
        assert!(measure_usage("3b") > 2 * measure_usage("4b").max(measure_usage("0")));
        assert!(server.run_command("DEBUG QUICKLIST-PACKED-THRESHOLD 5gb").starts_with("-ERR argument must be"));
    }
}

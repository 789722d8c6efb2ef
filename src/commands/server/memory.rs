//! MEMORY: per-key memory usage and allocator statistics.

use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::allocator;
use crate::store::module_value::DbKeyRef;

const REPORT_TIPS: &str = "nondeterministic_output request_policy:all_shards response_policy:special";

pub const COMMANDS: &[Command] = &[
    Command::container("memory", "Inspects memory usage."),
    Command::help("memory|help"),
    Command::new("memory|usage", -3, execute_memory_usage).flags("readonly").keys(&[KeySpec::at_index(2, "RO")]).doc(
        "key [SAMPLES count]",
        "Returns the memory usage of a key in bytes. SAMPLES affects lists and streams; 0 means all.",
    ),
    Command::new("memory|stats", 2, execute_memory_stats)
        .tips(REPORT_TIPS)
        .doc("", "Returns memory usage by category."),
    Command::new("memory|doctor", 2, execute_memory_doctor)
        .tips(REPORT_TIPS)
        .doc("", "Reports fragmentation and unreleased memory."),
    Command::new("memory|malloc-stats", 2, execute_memory_malloc_stats)
        .tips(REPORT_TIPS)
        .doc("", "Returns the allocator's statistics."),
    Command::new("memory|purge", 2, execute_memory_purge)
        .tips("request_policy:all_shards response_policy:all_succeeded")
        .doc("", "Releases the allocator's unused pages to the operating system."),
];

fn execute_memory_usage(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let mut sample_count = 5;
    for index in (3..args.len()).step_by(2) {
        if !args.is_keyword(index, "samples") {
            return Err(Error::SYNTAX);
        }
        sample_count = usize::try_from(args.parse_integer(index + 1)?).or(Err(Error::SYNTAX))?;
    }
    match cx.engine.keyspace.peek_entry(cx.db, args.get_key(2)) {
        Some(entry) => {
            let db_key = DbKeyRef { db: cx.db, key: entry.key() };
            let module_usage = entry.as_module_value().and_then(|value| value.get_memory_usage(db_key, sample_count));
            reply.write_count(module_usage.unwrap_or_else(|| {
                entry.estimate_memory_usage(if sample_count == 0 { usize::MAX } else { sample_count })
            }));
        }
        None => reply.write_null(),
    }
    Ok(())
}

fn execute_memory_stats(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    let (allocator_stats, databases) = (allocator::read_stats(), cx.engine.keyspace.databases());
    let client_bytes: usize = cx.engine.clients.iter().map(|(_, client)| client.memory_usage()).sum();
    let table_bytes: usize =
        databases.iter().map(|db| db.table().allocated_bytes() + db.blessed_keys().allocated_bytes()).sum();
    let key_count: usize = databases.iter().map(|db| db.table().len()).sum();
    let fields = [
        ("total.allocated", allocator_stats.allocated),
        ("clients.normal", client_bytes),
        ("overhead.db.hashtable.lut", table_bytes),
        ("overhead.total", client_bytes + table_bytes),
        ("keys.count", key_count),
        ("keys.bytes-per-key", allocator_stats.allocated.checked_div(key_count).unwrap_or(0)),
        ("dataset.bytes", allocator_stats.allocated.saturating_sub(client_bytes + table_bytes)),
        ("allocator.allocated", allocator_stats.allocated),
        ("allocator.active", allocator_stats.active),
        ("allocator.resident", allocator_stats.resident),
        ("allocator-fragmentation.bytes", allocator_stats.fragmentation_bytes()),
        ("allocator-rss.bytes", allocator_stats.resident.saturating_sub(allocator_stats.active)),
    ];
    reply.write_map_len(fields.len());
    for (name, value) in fields {
        reply.write_bulk(name);
        reply.write_count(value);
    }
    Ok(())
}

fn execute_memory_doctor(_: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    let allocator::AllocatorStats { allocated, active, resident } = allocator::read_stats();
    let findings = [
        (
            active.saturating_sub(allocated),
            "of allocator fragmentation. New allocations reuse this memory, and activedefrag reclaims it",
        ),
        (
            resident.saturating_sub(active),
            "of free pages are still resident. MEMORY PURGE releases them to the operating system",
        ),
    ];
    let findings = findings.iter().filter(|(bytes, _)| *bytes > (allocated / 4).max(32 << 20));
    let text: String = findings.map(|(bytes, finding)| format!("{} MB {finding}.\n", bytes >> 20)).collect();
    reply.write_text(if text.is_empty() { "No significant memory overhead detected.\n" } else { &text });
    Ok(())
}

fn execute_memory_malloc_stats(_: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    reply.write_text(allocator::format_stats_report());
    Ok(())
}

fn execute_memory_purge(_: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    if !allocator::purge_unused_pages() {
        return Err(Error::new("ERR Error purging dirty pages"));
    }
    reply.write_ok();
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::commands::testing::Harness;

    #[test]
    fn usage_stats_and_purge_subcommands_succeed() {
        let mut server = Harness::new();
        server.assert_replies(&[
            ("DEBUG POPULATE 1 a 1000", "+OK"),
            ("MEMORY USAGE b", "nil"),
            ("MEMORY PURGE", "+OK"),
        ]);
        assert!(
            (1000..1400).contains(&server.run_command("MEMORY USAGE a:0 SAMPLES 0")[1..].parse::<usize>().unwrap())
        );
        assert!(server.run_command("MEMORY STATS").contains("keys.count, :1,"));
        assert!(server.run_command("MEMORY MALLOC-STATS").contains("jemalloc"));
    }

    /// One sample gives the exact size, which shows that the size comes from a counter and not from a scan.
    #[test]
    fn usage_of_a_large_collection_is_exact_without_sampling() {
        let long_member = "x".repeat(100_000);
        for (add_command, remove_command) in
            [("SADD k {}", "SREM k {}"), ("HSET k {} v", "HDEL k {}"), ("ZADD k 0 {}", "ZREM k {}")]
        {
            let mut server = Harness::new();
            (0..1000).for_each(|index| drop(server.run_command(&add_command.replace("{}", &format!("m{index}")))));
            let mut get_usage_after = |command: &str| {
                server.run_command(command);
                let [one_sample, all_samples] =
                    [1, 0].map(|count| server.run_command(&format!("MEMORY USAGE k SAMPLES {count}")));
                let [one_sample, all_samples] =
                    [one_sample, all_samples].map(|reply| reply[1..].parse::<usize>().unwrap());
                assert!(one_sample.abs_diff(all_samples) < 10_000, "{add_command}: {one_sample} and {all_samples}");
                all_samples
            };
            let initial_usage = get_usage_after("PING");
            assert!(
                (100_000..130_000)
                    .contains(&(get_usage_after(&add_command.replace("{}", &long_member)) - initial_usage)),
                "{add_command}"
            );
            assert!(
                get_usage_after(&remove_command.replace("{}", &long_member)).abs_diff(initial_usage) < 5000,
                "{add_command}"
            );
            if add_command.starts_with("HSET") {
                assert!(get_usage_after(&format!("HSET k m1 {long_member}")) > initial_usage + 100_000);
                assert!(get_usage_after("HSETEX k EX 9 FIELDS 1 m1 v").abs_diff(initial_usage) < 5000);
            }
        }
    }
}

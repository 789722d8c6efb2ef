//! CLUSTER SLOT-STATS.

use std::cmp::Reverse;

use super::admin::parse_slot_arg;
use super::introspection::{MapValue, write_map};
use super::require_cluster;
use crate::commands::subsystem_command::SubsystemCommand;
use crate::config::SlotMetrics;
use crate::engine::{Args, Command, Context, Engine, Error, Result};
use crate::protocol::Reply;
use crate::store::{SLOT_COUNT, Slot, SlotSet};
use crate::subsystems::Subsystems;

pub const COMMANDS: &[SubsystemCommand] = &[Command::with_subsystems("cluster|slot-stats", -4, execute_slot_stats)
    .flags("loading stale")
    .tips("nondeterministic_output request_policy:all_shards")
    .doc(
        "<SLOTSRANGE start-slot end-slot | ORDERBY metric [LIMIT limit] [ASC | DESC]>",
        "Returns the key counts and the resource usage of this shard's slots.",
    )];

/// The number of keys that one call measures for `memory-bytes`, divided among its slots that have keys.
const MAX_MEASURED_KEYS: usize = 2 * SLOT_COUNT;
/// The number of elements that are sampled per key, as in MEMORY USAGE.
const ELEMENT_SAMPLE_COUNT: usize = 5;

/// Reads the metrics of some slots.
struct MetricReader<'a> {
    engine: &'a Engine,
    max_keys_per_slot: usize,
}

impl<'a> MetricReader<'a> {
    fn new(engine: &'a Engine, slots: &SlotSet) -> Self {
        let slot_count = engine.keyspace.databases()[0].table().select_occupied_slots(slots).len();
        Self { engine, max_keys_per_slot: MAX_MEASURED_KEYS / slot_count.max(1) }
    }

    fn count_keys(&self, slot: Slot) -> u64 {
        self.engine.keyspace.databases()[0].table().count_slot_items(slot) as u64
    }

    /// Extrapolates from the first keys in table order, which is random.
    fn estimate_memory_bytes(&self, slot: Slot) -> u64 {
        let entries = self.engine.keyspace.databases()[0].table().iter_slot(slot).take(self.max_keys_per_slot);
        let (sample_count, bytes) = entries.fold((0, 0), |(sample_count, bytes), entry| {
            (sample_count + 1, bytes + entry.estimate_memory_usage(ELEMENT_SAMPLE_COUNT) as u128)
        });
        (bytes * u128::from(self.count_keys(slot))).checked_div(sample_count).unwrap_or(0) as u64
    }
}

struct Metric {
    name: &'static str,
    /// The part of `cluster-slot-stats-enabled` that the metric requires.
    setting: SlotMetrics,
    read: fn(&MetricReader, Slot) -> u64,
}

const METRICS: [Metric; 5] = [
    Metric { name: "key-count", setting: SlotMetrics::empty(), read: |reader, slot| reader.count_keys(slot) },
    Metric {
        name: "memory-bytes",
        setting: SlotMetrics::MEMORY,
        read: |reader, slot| reader.estimate_memory_bytes(slot),
    },
    Metric {
        name: "cpu-usec",
        setting: SlotMetrics::CPU,
        read: |it, slot| it.engine.slot_stats.get_usage(slot).cpu_us,
    },
    Metric {
        name: "network-bytes-in",
        setting: SlotMetrics::NETWORK,
        read: |reader, slot| reader.engine.slot_stats.get_usage(slot).bytes_in,
    },
    Metric {
        name: "network-bytes-out",
        setting: SlotMetrics::NETWORK,
        read: |reader, slot| reader.engine.slot_stats.get_usage(slot).bytes_out,
    },
];

impl Metric {
    fn is_enabled(&self, engine: &Engine) -> bool {
        engine.config().cluster_slot_stats_enabled.contains(self.setting)
    }
}

/// Parses the options after `ORDERBY metric`. Returns the limit, and true for ascending order.
fn parse_order_options(args: &Args) -> Result<(usize, bool)> {
    let (mut limit, mut is_ascending, mut index) = (None, None, 4);
    while index < args.len() {
        let is_repeated = if args.is_keyword(index, "limit") && index + 1 < args.len() {
            index += 1;
            let value = args.parse_integer_in_range(index, 1..=SLOT_COUNT as i64);
            let error = Error::new("ERR Limit has to lie in between 1 and 16384 (maximum number of slots).");
            limit.replace(value.or(Err(error))? as usize).is_some()
        } else if args.is_keyword(index, "asc") || args.is_keyword(index, "desc") {
            is_ascending.replace(args.is_keyword(index, "asc")).is_some()
        } else {
            return Err(Error::SYNTAX);
        };
        if is_repeated {
            return Err(Error::new("ERR Multiple filters of the same type are disallowed."));
        }
        index += 1;
    }
    Ok((limit.unwrap_or(SLOT_COUNT), is_ascending.unwrap_or(false)))
}

fn execute_slot_stats(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (cluster, engine) = (require_cluster(subsystems)?.cluster.borrow(), &*cx.engine);
    let shard_slots = &cluster.get_shard_primary(cluster.myself()).slots;
    let (reader, slots) = if args.is_keyword(2, "slotsrange") && args.len() == 5 {
        let (first_slot, last_slot) = (parse_slot_arg(args, 3)?, parse_slot_arg(args, 4)?);
        if first_slot > last_slot {
            return Err(
                format!("ERR Start slot number {first_slot} is greater than end slot number {last_slot}").into()
            );
        }
        let slots = shard_slots & &SlotSet::from_range(first_slot..=last_slot);
        (MetricReader::new(engine, &slots), Vec::from_iter(slots.iter()))
    } else if args.is_keyword(2, "orderby") {
        let metric = METRICS.iter().find(|metric| args.is_keyword(3, metric.name) && metric.is_enabled(engine));
        let metric = metric.ok_or(Error::new("ERR Unrecognized sort metric for ORDERBY."))?;
        let (limit, is_ascending) = parse_order_options(args)?;
        let (reader, mut slots) = (MetricReader::new(engine, shard_slots), Vec::from_iter(shard_slots.iter()));
        match is_ascending {
            true => slots.sort_by_cached_key(|&slot| (metric.read)(&reader, slot)),
            false => slots.sort_by_cached_key(|&slot| Reverse((metric.read)(&reader, slot))),
        }
        slots.truncate(limit);
        (reader, slots)
    } else {
        return Err(Error::subcommand_syntax(args));
    };
    reply.write_array_len(slots.len());
    for slot in slots {
        reply.write_array_len(2);
        reply.write_integer(slot.into());
        let read_value = |metric: &Metric| MapValue::Integer((metric.read)(&reader, slot) as i64);
        write_map(reply, &METRICS.each_ref().map(|it| (it.name, it.is_enabled(engine).then(|| read_value(it)))));
    }
    Ok(())
}

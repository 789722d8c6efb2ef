//! Valkey's commands on the keys of slots: CLUSTERSCAN and CLUSTER FLUSHSLOT.
//!
//! A CLUSTERSCAN cursor is `fingerprint-{hash tag}-table cursor`. Clients route it like a key, by its hash tag. The
//! fingerprint identifies the key order of the table that issued it, and another table restarts the slot.

use std::sync::LazyLock;

use super::admin::parse_slot_arg;
use super::{CLUSTER_DISABLED_ERROR, require_cluster};
use crate::commands::keys::write_key_batch;
use crate::commands::scan::{self, ScanOptions, ScanTarget};
use crate::commands::subsystem_command::SubsystemCommand;
use crate::engine::{Args, Command, Context, DeletionCause, Engine, Error, KeyFlags, KeySpec, Result, WaitCondition};
use crate::protocol::Reply;
use crate::store::{SLOT_COUNT, Slot, SlotSet, compute_key_slot, find_hash_tag, get_cursor_slot, get_slot_cursor};
use crate::subsystems::Subsystems;

pub const COMMANDS: &[SubsystemCommand] = &[
    Command::new("clusterscan", -2, execute_clusterscan)
        .flags("readonly")
        .acl("keyspace")
        .keys(&[KeySpec::at_index(1, "not_key")])
        .key_finder(find_routed_cursor)
        .tips("nondeterministic_output request_policy:special response_policy:special")
        .doc(
            "cursor [MATCH pattern] [COUNT count] [TYPE type] [SLOT slot]",
            "Returns a batch of the cluster's keys, and a cursor that clients route like a key.",
        ),
    Command::with_subsystems("cluster|flushslot", -3, execute_cluster_flushslot)
        .flags("write admin no_async_loading")
        .acl("keyspace")
        .doc("slot [ASYNC | SYNC]", "Deletes this node's keys in a slot."),
];

/// One call visits at most about this many keys, whatever its COUNT, so that it needs no job.
const MAX_SCAN_COUNT: usize = 4096;

/// For each slot, the shortest alphanumeric string that hashes to it, padded with zero bytes.
static SLOT_HASH_TAGS: LazyLock<Vec<[u8; 4]>> = LazyLock::new(|| {
    const ALPHABET: &[u8] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    let (mut tags, mut remaining_count) = (vec![[0; 4]; SLOT_COUNT], SLOT_COUNT);
    for (len, number) in (1..=4).flat_map(|len| (0..ALPHABET.len().pow(len as u32)).map(move |number| (len, number))) {
        let (mut tag, mut rest) = ([0; 4], number);
        for byte in tag[..len].iter_mut().rev() {
            (*byte, rest) = (ALPHABET[rest % ALPHABET.len()], rest / ALPHABET.len());
        }
        let slot_tag = &mut tags[usize::from(compute_key_slot(&tag[..len]))];
        if slot_tag[0] == 0 {
            (*slot_tag, remaining_count) = (tag, remaining_count - 1);
        }
        if remaining_count == 0 {
            break;
        }
    }
    tags
});

fn format_cursor(fingerprint: &str, slot: Slot, table_cursor: u64) -> String {
    let tag = String::from_utf8_lossy(&SLOT_HASH_TAGS[usize::from(slot)]);
    format!("{fingerprint}-{{{}}}-{table_cursor}", tag.trim_end_matches('\0'))
}

/// Returns the cursor for the start of `slot`, or the final cursor for `None`.
fn format_slot_start(slot: Option<Slot>) -> String {
    slot.map_or("0".to_owned(), |slot| format_cursor("0", slot, 0))
}

/// Returns the fingerprint, the slot and the table cursor.
fn parse_cursor(cursor: &[u8]) -> Option<(&str, Slot, u64)> {
    let (fingerprint, rest) = str::from_utf8(cursor).ok()?.split_once("-{")?;
    Some((fingerprint, compute_key_slot(cursor), rest.split_once("}-")?.1.parse().ok()?))
}

/// Any node accepts the initial cursor.
fn find_routed_cursor(args: &Args, visit: &mut dyn FnMut(usize, KeyFlags)) {
    if &args[1] != b"0" {
        visit(1, KeyFlags::NOT_KEY);
    }
}

/// Returns the slot of all keys that match `pattern`, if that has a hash tag before any special character.
fn find_pattern_slot(pattern: &[u8]) -> Option<Slot> {
    let literal_prefix = pattern.split(|byte| b"*?[\\".contains(byte)).next()?;
    (literal_prefix.len() == pattern.len() || find_hash_tag(literal_prefix).is_some())
        .then(|| compute_key_slot(literal_prefix))
}

fn execute_clusterscan(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    if !cx.config().cluster_enabled {
        return Err(CLUSTER_DISABLED_ERROR);
    }
    let options = ScanOptions::parse(args, ScanTarget::ClusterKeys)?;
    let requested_slot = options.slot_index.map(|index| parse_slot_arg(args, index)).transpose()?;
    let pattern_slot = options.pattern.and_then(find_pattern_slot);
    let only_slot = requested_slot.or(pattern_slot);
    let mut skip_to_slot = |slot| {
        scan::write_reply_header(reply, format_slot_start(slot));
        reply.write_array_len(0);
        Ok(())
    };
    if pattern_slot.is_some() && pattern_slot != only_slot {
        return skip_to_slot(None);
    } else if &args[1] == b"0" {
        return skip_to_slot(only_slot.or(Some(0)));
    }
    let (fingerprint, slot, cursor) = parse_cursor(&args[1]).ok_or(Error::new("ERR Invalid cursor"))?;
    if requested_slot.is_some_and(|requested_slot| requested_slot != slot) {
        return Err(Error::new("ERR Cursor slot mismatch with SLOT argument"));
    } else if let Some(only_slot) = only_slot.filter(|&only_slot| only_slot != slot) {
        return skip_to_slot((only_slot > slot).then_some(only_slot));
    }
    // The call covers the consecutive slots that this node serves, and another node continues after them.
    let shard_range = cx.engine.admission.routes().shard_slots.iter_ranges().find(|range| range.contains(&slot));
    let last_slot = shard_range.filter(|_| only_slot.is_none()).map_or(slot, |range| *range.end());
    let next_slot = Some(last_slot + 1).filter(|&next_slot| only_slot.is_none() && usize::from(next_slot) < SLOT_COUNT);
    let slots = SlotSet::from_range(slot..=last_slot);
    write_key_batch(cx, &options, reply, |keyspace, batch| {
        let table = keyspace.databases()[0].table();
        let own_fingerprint = format!("{:x}", table.get_order_fingerprint());
        let is_resumed = fingerprint == own_fingerprint && get_cursor_slot(cursor) == slot;
        let cursor = if is_resumed { cursor } else { get_slot_cursor(slot) };
        match table.scan_slots(&slots, cursor, options.count.min(MAX_SCAN_COUNT), |_, entry| batch.push(entry)) {
            0 => format_slot_start(next_slot),
            cursor => format_cursor(&own_fingerprint, get_cursor_slot(cursor), cursor),
        }
    });
    Ok(())
}

/// The condition that the flush of a slot has ended.
struct SlotFlushCompletion(Slot);

impl WaitCondition for SlotFlushCompletion {
    fn is_met(&self, engine: &Engine) -> bool {
        !engine.admission.slot_deletions().contains(self.0, DeletionCause::Flush)
    }

    fn write_reply(&self, engine: &Engine, reply: &mut Reply) -> Result {
        if !self.is_met(engine) || engine.admission.is_replica() {
            return Err(format!("UNBLOCKED the flush of slot {} may be incomplete", self.0).into());
        }
        reply.write_ok();
        Ok(())
    }
}

fn execute_cluster_flushslot(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (subsystem, slot) = (require_cluster(subsystems)?, parse_slot_arg(args, 2)?);
    if args.len() > 4 || (args.len() == 4 && !args.is_keyword(3, "async") && !args.is_keyword(3, "sync")) {
        return Err(Error::SYNTAX);
    }
    let is_migrating = subsystem.migrations.borrow().get_active_task().is_some_and(|task| task.slots.contains(slot));
    if is_migrating && !cx.engine.admission.routes().is_slot_visible(slot) {
        return Err(format!("ERR Slot {slot} is currently in an active atomic slot migration.").into());
    }
    // The handoff of a migration must not happen in the middle of the flush.
    cx.flush_slot(slot, !is_migrating);
    cx.block_until(SlotFlushCompletion(slot), None, reply)
}

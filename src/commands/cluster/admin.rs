//! Argument parsing for the CLUSTER subcommands that change the configuration. `cluster/admin.rs` implements them.

use std::net::IpAddr;

use super::introspection::to_valid_slot;
use super::{get_key_table, require_cluster};
use crate::cluster::{Cluster, ClusterSubsystem, FailoverMode, NodeFlags, SetSlotAction};
use crate::commands::subsystem_command::{SubsystemCommand, SubsystemFn};
use crate::config::BUS_PORT_OFFSET;
use crate::engine::{Args, Command, Context, DeletionCause, Engine, Error, Result, format_excerpt};
use crate::protocol::Reply;
use crate::store::{Entry, Millis, Slot, SlotSet, Table};
use crate::subsystems::Subsystems;

pub(super) const fn define_admin_command(name: &'static str, arity: i32, handler: SubsystemFn) -> SubsystemCommand {
    Command::with_subsystems(name, arity, handler).flags("admin stale no_async_loading")
}

const SLOT_RANGES_SYNTAX: &str = "start-slot end-slot [start-slot end-slot ...]";

pub const COMMANDS: &[SubsystemCommand] = &[
    define_admin_command("cluster|meet", -4, execute_cluster_meet)
        .doc("ip port [cluster-bus-port]", "Starts a handshake with another node, to add it to the cluster."),
    define_admin_command("cluster|forget", 3, |subsystems, cx, args, reply| {
        apply_config_change(subsystems, cx, reply, |_, cluster| cluster.blacklist_node(&args[2]))
    })
    .doc("node-id", "Removes a node from this node's table of known nodes."),
    define_admin_command("cluster|addslots", -3, |subsystems, cx, args, reply| {
        add_or_delete_slots(subsystems, cx, args, reply, 1, true)
    })
    .doc("slot [slot ...]", "Assigns unassigned slots to this node."),
    define_admin_command("cluster|addslotsrange", -4, |subsystems, cx, args, reply| {
        add_or_delete_slots(subsystems, cx, args, reply, 2, true)
    })
    .doc(SLOT_RANGES_SYNTAX, "Assigns ranges of unassigned slots to this node."),
    define_admin_command("cluster|delslots", -3, |subsystems, cx, args, reply| {
        add_or_delete_slots(subsystems, cx, args, reply, 1, false)
    })
    .doc("slot [slot ...]", "Marks slots as unassigned on this node."),
    define_admin_command("cluster|delslotsrange", -4, |subsystems, cx, args, reply| {
        add_or_delete_slots(subsystems, cx, args, reply, 2, false)
    })
    .doc(SLOT_RANGES_SYNTAX, "Marks ranges of slots as unassigned on this node."),
    define_admin_command("cluster|flushslots", 2, execute_cluster_flushslots)
        .doc("", "Unassigns all slots of this node, which must have no keys."),
    define_admin_command("cluster|setslot", -4, execute_cluster_setslot).doc(
        "slot <IMPORTING node-id | MIGRATING node-id | NODE node-id | STABLE> [TIMEOUT milliseconds]",
        "Sets the migration state or the owner of a slot.",
    ),
    define_admin_command("cluster|bumpepoch", 2, execute_cluster_bumpepoch)
        .tips("nondeterministic_output")
        .doc("", "Gives this node the highest config epoch, without consensus."),
    define_admin_command("cluster|set-config-epoch", 3, execute_cluster_set_config_epoch)
        .doc("config-epoch", "Sets the config epoch of a new node."),
    define_admin_command("cluster|replicate", 3, execute_cluster_replicate)
        .extra_options(|args| args.len() == 4 && args.is_keyword(2, "no") && args.is_keyword(3, "one"))
        .doc("<node-id | NO ONE>", "Configures this node as a replica of a primary, or as an empty primary."),
    define_admin_command("cluster|failover", -2, execute_cluster_failover)
        .doc("[FORCE | TAKEOVER]", "Starts a manual failover that promotes this replica to primary."),
    define_admin_command("cluster|saveconfig", 2, execute_cluster_saveconfig)
        .doc("", "Writes the cluster configuration file and fsyncs it."),
    Command::with_subsystems("cluster|reset", -2, execute_cluster_reset)
        .flags("admin noscript stale")
        .doc("[HARD | SOFT]", "Removes this node from the cluster. HARD also resets the node ID and the epochs."),
];

/// Calls `apply_change` and updates the routing table before the client's next command. Replies once the nodes file is
/// saved. `apply_change` receives the key table and not `cx`, so that it cannot call code that borrows the cluster
/// state again.
fn apply_config_change(
    subsystems: &Subsystems,
    cx: &mut Context,
    reply: &mut Reply,
    apply_change: impl FnOnce(&Table<Entry>, &mut Cluster) -> Result,
) -> Result {
    let subsystem = require_cluster(subsystems)?;
    apply_change(get_key_table(cx), &mut subsystem.cluster.borrow_mut())?;
    subsystem.apply_and_wait_for_save(cx, None, reply)
}

pub fn parse_slot_arg(args: &Args, index: usize) -> Result<Slot> {
    args.parse_integer(index).ok().and_then(to_valid_slot).ok_or(Error::new("ERR Invalid or out of range slot"))
}

/// Parses the arguments from `first_index` on as slots (`args_per_range` is 1) or as ranges (`args_per_range` is 2).
/// `check_slot` returns the reason to reject a slot.
pub(super) fn parse_slot_ranges(
    args: &Args,
    first_index: usize,
    args_per_range: usize,
    check_slot: impl Fn(Slot) -> std::result::Result<(), &'static str>,
) -> Result<SlotSet> {
    let slot_args = (first_index..args.len()).map(|index| parse_slot_arg(args, index)).collect::<Result<Vec<_>>>()?;
    let mut slots = SlotSet::default();
    for (first_slot, last_slot) in slot_args.chunks(args_per_range).map(|range| (range[0], range[args_per_range - 1])) {
        if first_slot > last_slot {
            return Err(
                format!("ERR start slot number {first_slot} is greater than end slot number {last_slot}").into()
            );
        }
        for slot in first_slot..=last_slot {
            let result =
                check_slot(slot).and(if slots.insert(slot) { Ok(()) } else { Err("specified multiple times") });
            result.map_err(|reason| format!("ERR Slot {slot} {reason}"))?;
        }
    }
    Ok(slots)
}

fn execute_cluster_meet(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    apply_config_change(subsystems, cx, reply, |_, cluster| {
        if args.len() > 5 {
            return Err(Error::subcommand_syntax(args));
        }
        let parse_port = |index, port_type| {
            args.parse_integer(index)
                .map_err(|_| format!("ERR Invalid {port_type} port specified: {}", format_excerpt(&args[index])))
        };
        let port = parse_port(3, "base")?;
        let bus_port =
            if args.len() == 5 { parse_port(4, "bus")? } else { port.saturating_add(BUS_PORT_OFFSET.into()) };
        let ip = str::from_utf8(&args[2]).ok().and_then(|ip| ip.parse::<IpAddr>().ok());
        let (Some(ip), Ok(port @ 1..), Ok(bus_port @ 1..)) = (ip, u16::try_from(port), u16::try_from(bus_port)) else {
            return Err(format!("ERR Invalid node address specified: {}:{port}", format_excerpt(&args[2])).into());
        };
        cluster.meet_node(ip.to_string(), port, bus_port);
        Ok(())
    })
}

/// Implements ADDSLOTS and DELSLOTS (`args_per_range` is 1) and their RANGE variants (`args_per_range` is 2).
fn add_or_delete_slots(
    subsystems: &Subsystems,
    cx: &mut Context,
    args: &Args,
    reply: &mut Reply,
    args_per_range: usize,
    is_adding: bool,
) -> Result {
    apply_config_change(subsystems, cx, reply, |_, cluster| {
        if !args.len().is_multiple_of(args_per_range) {
            return Err(Error::wrong_arity(if is_adding { "cluster|addslotsrange" } else { "cluster|delslotsrange" }));
        }
        let mut assigned_slots = SlotSet::default();
        cluster.iter_primaries_with_slots().for_each(|node| assigned_slots |= &node.slots);
        let requested_slots = parse_slot_ranges(args, 2, args_per_range, |slot| match assigned_slots.contains(slot) {
            true if is_adding => Err("is already busy"),
            false if !is_adding => Err("is already unassigned"),
            _ => Ok(()),
        })?;
        if is_adding {
            return cluster.add_slots(&requested_slots);
        }
        cluster.remove_slots(&requested_slots);
        Ok(())
    })
}

fn execute_cluster_flushslots(subsystems: &Subsystems, cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    apply_config_change(subsystems, cx, reply, |key_table, cluster| {
        if !key_table.is_empty() {
            return Err(Error::new("ERR DB must be empty to perform CLUSTER FLUSHSLOTS."));
        }
        cluster.remove_slots(&cluster.myself().slots.clone());
        Ok(())
    })
}

/// Parses the TIMEOUT option of CLUSTER SETSLOT. Returns the number of arguments before it, and its deadline.
fn parse_setslot_timeout(cx: &Context, args: &Args) -> Result<(usize, Option<Millis>)> {
    let Some(index) = (4..args.len()).find(|&index| args.is_keyword(index, "timeout")) else {
        return Ok((args.len(), None));
    };
    let timeout_error = Error::new("ERR timeout is not an integer or out of range");
    match args.len() - index {
        1 => Err(Error::new("ERR Missing timeout value")),
        2 => Ok((index, cx.compute_deadline(args.parse_integer(index + 1).or(Err(timeout_error))?)?)),
        _ => Err(Error::SYNTAX),
    }
}

/// Fails if an atomic slot migration uses `slot`, or has left keys in it.
fn reject_atomically_migrating_slot(subsystem: &ClusterSubsystem, engine: &Engine, slot: Slot) -> Result {
    let message = if subsystem.migrations.borrow().get_active_task().is_some_and(|task| task.slots.contains(slot)) {
        format!(
            "ERR Slot {slot} is currently in an active atomic slot migration. CLUSTER SETSLOT cannot be used at this \
             time. To perform a legacy slot migration instead, first cancel the ongoing task with CLUSTER MIGRATION \
             CANCEL"
        )
    } else if engine.admission.slot_deletions().contains(slot, DeletionCause::Trim) {
        format!(
            "ERR There is a pending trim job for slot {slot}. Most probably, this is due to a failed atomic slot \
             migration. CLUSTER SETSLOT cannot be used at this time. Please retry later once the trim job is completed."
        )
    } else {
        return Ok(());
    };
    Err(message.into())
}

fn execute_cluster_setslot(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let subsystem = require_cluster(subsystems)?;
    if subsystem.cluster.borrow().myself().has_any_flag(NodeFlags::REPLICA) {
        return Err(Error::new("ERR Please use SETSLOT only with masters."));
    }
    let slot = parse_slot_arg(args, 2)?;
    reject_atomically_migrating_slot(subsystem, cx.engine, slot)?;
    let (arg_count, deadline) = parse_setslot_timeout(cx, args)?;
    let action = match (&args[3].to_ascii_lowercase()[..], arg_count) {
        (b"migrating", 5) => SetSlotAction::Migrating(&args[4]),
        (b"importing", 5) => SetSlotAction::Importing(&args[4]),
        (b"node", 5) => SetSlotAction::Node(&args[4]),
        (b"stable", 4) => SetSlotAction::Stable,
        _ => return Err(Error::new("ERR Invalid CLUSTER SETSLOT action or number of arguments. Try CLUSTER HELP")),
    };
    subsystem.cluster.borrow_mut().set_slot(slot, action, get_key_table(cx).count_slot_items(slot) > 0)?;
    subsystem.apply_and_wait_for_save(cx, deadline, reply)
}

fn execute_cluster_replicate(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    apply_config_change(subsystems, cx, reply, |key_table, cluster| match args.len() {
        3 => cluster.replicate_node(&args[2], !key_table.is_empty()),
        _ => {
            cluster.stop_replicating();
            Ok(())
        }
    })
}

fn execute_cluster_bumpepoch(subsystems: &Subsystems, _: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    let subsystem = require_cluster(subsystems)?;
    let mut cluster = subsystem.cluster.borrow_mut();
    let outcome = if cluster.bump_config_epoch() { "BUMPED" } else { "STILL" };
    reply.write_status(format!("{outcome} {}", cluster.myself().config_epoch));
    Ok(())
}

fn execute_cluster_set_config_epoch(
    subsystems: &Subsystems,
    cx: &mut Context,
    args: &Args,
    reply: &mut Reply,
) -> Result {
    apply_config_change(subsystems, cx, reply, |_, cluster| {
        let epoch = args.parse_integer(2)?;
        cluster.set_config_epoch(epoch.try_into().map_err(|_| format!("ERR Invalid config epoch specified: {epoch}"))?)
    })
}

/// Returns the value in `choices` for the optional keyword at `args[2]`, or `default` if it is absent.
fn parse_optional_keyword<T: Copy>(args: &Args, default: T, choices: [(&str, T); 2]) -> Result<T> {
    match args.len() {
        2 => Ok(default),
        3 => choices
            .iter()
            .find(|(keyword, _)| args.is_keyword(2, keyword))
            .map(|&(_, value)| value)
            .ok_or(Error::SYNTAX),
        _ => Err(Error::subcommand_syntax(args)),
    }
}

fn execute_cluster_failover(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let modes = [("force", FailoverMode::Force), ("takeover", FailoverMode::Takeover)];
    apply_config_change(subsystems, cx, reply, |_, cluster| {
        cluster.request_failover(parse_optional_keyword(args, FailoverMode::Coordinated, modes)?)
    })
}

fn execute_cluster_saveconfig(subsystems: &Subsystems, cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    apply_config_change(subsystems, cx, reply, |_, cluster| {
        cluster.mark_config_changed();
        Ok(())
    })
}

fn execute_cluster_reset(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    apply_config_change(subsystems, cx, reply, |key_table, cluster| {
        let is_hard = parse_optional_keyword(args, false, [("hard", true), ("soft", false)])?;
        if cluster.myself().has_any_flag(NodeFlags::PRIMARY) && !key_table.is_empty() {
            return Err(Error::new("ERR CLUSTER RESET can't be called with master nodes containing keys"));
        }
        cluster.reset_node(is_hard);
        Ok(())
    })
}

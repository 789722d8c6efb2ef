//! Argument parsing and replies of CLUSTER MIGRATION, CLUSTER SYNCSLOTS and TRIMSLOTS. `cluster/migration` implements
//! them.

use super::admin::{define_admin_command, parse_slot_ranges};
use super::introspection::{MapValue, write_map};
use super::require_cluster;
use crate::cluster::{ClusterSubsystem, MigrationTask, NodeId, TaskState};
use crate::commands::subsystem_command::SubsystemCommand;
use crate::engine::{Args, ClientFlags, Command, Context, Engine, Error, Result, format_excerpt};
use crate::protocol::Reply;
use crate::protocol::number::parse_i64;
use crate::store::SlotSet;
use crate::subsystems::Subsystems;

pub const COMMANDS: &[SubsystemCommand] = &[
    define_admin_command("cluster|migration", -4, execute_cluster_migration).doc(
        "<IMPORT start-slot end-slot [start-slot end-slot ...] | CANCEL <ID task-id | ALL> | \
         STATUS <ID task-id | ALL>>",
        "Starts, cancels or reports the atomic migration of slots to this node.",
    ),
    define_admin_command("cluster|syncslots", -3, execute_cluster_syncslots)
        .flags("from_replica between_nodes")
        .tips("nondeterministic_output")
        .doc("subcommand [arg ...]", "Carries the protocol of an atomic slot migration. Only nodes may call it."),
    Command::with_subsystems("trimslots", -5, execute_trimslots).flags("write").acl("keyspace dangerous").doc(
        "RANGES range-count start-slot end-slot [start-slot end-slot ...]",
        "Deletes the keys in slots that this node does not serve.",
    ),
];

const UNKNOWN_ARGUMENT_ERROR: Error = Error::new("ERR unknown argument");

/// Parses the pairs of slots from `first_index` on. There must be at least one.
fn parse_range_args(args: &Args, first_index: usize, command_name: &str) -> Result<SlotSet> {
    if args.len() <= first_index || !(args.len() - first_index).is_multiple_of(2) {
        return Err(Error::wrong_arity(command_name));
    }
    parse_slot_ranges(args, first_index, 2, |_| Ok(()))
}

/// Parses `ID task-id`, or `ALL` as `None`.
fn parse_task_selector<'a>(args: &Args<'a>) -> Result<Option<&'a [u8]>> {
    match (args.is_keyword(3, "id"), args.is_keyword(3, "all"), args.len()) {
        (true, _, 5) | (_, true, 4) => Ok(args.get(4)),
        (false, false, 4 | 5) => Err(UNKNOWN_ARGUMENT_ERROR),
        _ => Err(Error::wrong_arity("cluster|migration")),
    }
}

fn execute_cluster_migration(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let subsystem = require_cluster(subsystems)?;
    let mut migrations = subsystem.migrations.borrow_mut();
    match &args[2].to_ascii_lowercase()[..] {
        b"import" => {
            let slots = parse_range_args(args, 3, "cluster|migration")?;
            reply.write_bulk(migrations.request_import(cx.engine, &mut subsystem.cluster.borrow_mut(), slots)?);
        }
        b"cancel" => reply.write_count(migrations.request_cancel(cx.engine, parse_task_selector(args)?)?.into()),
        b"status" => {
            let task_id = parse_task_selector(args)?;
            let tasks = migrations.iter_tasks().filter(|task| task_id.is_none_or(|id| id == task.id.as_bytes()));
            let tasks = tasks.take(if task_id.is_some() { 1 } else { usize::MAX });
            reply.write_array_len(tasks.clone().count());
            tasks.for_each(|task| write_task_status(cx.engine, task, reply));
        }
        _ => return Err(UNKNOWN_ARGUMENT_ERROR),
    }
    Ok(())
}

fn write_task_status(engine: &Engine, task: &MigrationTask, reply: &mut Reply) {
    use MapValue::{Double, Integer, Text};
    let (progress, slots) = (&task.progress, task.slots.to_string());
    let processed_key_count = match progress.state {
        TaskState::AccumulateBuffer => engine.keyspace.count_keys_in_slots(&task.slots),
        _ => progress.processed_key_count,
    };
    let to_percent = |part: u64, total: u64| if total == 0 { 0.0 } else { part as f64 / total as f64 * 100.0 };
    let (phase, snapshot_percent, stream_percent) = match progress.state {
        TaskState::Completed => ("incremental", 100.0, 100.0),
        _ if progress.is_snapshot_complete => {
            ("incremental", 100.0, to_percent(progress.destination_offset, progress.source_offset).min(99.99))
        }
        _ => ("snapshot", to_percent(processed_key_count as u64, progress.snapshot_key_count as u64), 0.0),
    };
    let fields = [
        ("id", Text(&task.id)),
        ("slots", Text(&slots)),
        ("source", Text(task.source.as_str())),
        ("dest", Text(task.destination.as_str())),
        ("operation", Text(task.operation.name())),
        ("state", Text(progress.state.name())),
        ("last_error", Text(&task.last_error)),
        ("retries", Integer(task.retry_count as i64)),
        ("create_time", Integer(task.created_at)),
        ("start_time", Integer(task.started_at.unwrap_or(-1))),
        ("end_time", Integer(task.ended_at.unwrap_or(-1))),
        ("write_pause_ms", Integer(progress.write_pause_ms)),
        ("phase", Text(phase)),
        ("snapshot_progress_perc", Double(snapshot_percent)),
        ("incremental_progress_perc", Double(stream_percent)),
        ("snapshot_total_keys", Integer(progress.snapshot_key_count as i64)),
        ("snapshot_processed_keys", Integer(processed_key_count as i64)),
        ("incremental_lag_bytes", Integer(progress.get_lag_bytes() as i64)),
    ];
    write_map(reply, &fields.map(|(name, value)| (name, Some(value))));
}

fn execute_cluster_syncslots(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let subsystem = require_cluster(subsystems)?;
    let (client, client_flags, is_replaying) = (cx.client_id, cx.client().flags, cx.is_replaying());
    let allowed_callers = match client_flags.contains(ClientFlags::INTERNAL) {
        _ if is_replaying => None,
        false => Some("internal clients"),
        true => cx.engine.admission.is_replica().then_some("master"),
    };
    if let Some(callers) = allowed_callers {
        cx.client().flags |= ClientFlags::CLOSING;
        return Err(format!("ERR CLUSTER SYNCSLOTS subcommands are only allowed for {callers}").into());
    }
    let parse_task_id = || NodeId::parse(&args[3]).ok_or(Error::new("ERR Invalid task id"));
    let may_become_channel = !is_replaying && !client_flags.contains(ClientFlags::REPLICA);
    let migrations = || subsystem.migrations.borrow_mut();
    match (&args[2].to_ascii_lowercase()[..], args.len()) {
        (b"sync", 6..) if may_become_channel => {
            let (slots, cluster) = (parse_range_args(args, 4, "cluster|syncslots")?, subsystem.cluster.borrow());
            migrations().start_export(cx.engine, &cluster, client, parse_task_id()?, slots)?;
        }
        (b"rdbchannel", 4) if may_become_channel => {
            migrations().attach_snapshot_channel(cx.engine, client, parse_task_id()?)?;
        }
        (b"ack", 5) => {
            migrations().record_ack(cx.engine, client, &args[3], args.parse_count(4, 0, Error::SYNTAX)? as u64)
        }
        (b"snapshot-eof", 3) => migrations().end_channel(client, true)?,
        (b"stream-eof", 3) => migrations().end_channel(client, false)?,
        (b"conf", arg_count @ 5..) if arg_count % 2 == 1 => {
            (3..arg_count).step_by(2).try_for_each(|index| apply_conf_option(subsystem, cx, args, index))?;
        }
        (b"conf", 5..) => return Err(Error::wrong_arity("cluster|syncslots")),
        (b"fail", 4) => {}
        _ => return Err(Error::SYNTAX),
    }
    reply.write_ok();
    Ok(())
}

/// Applies the option of CLUSTER SYNCSLOTS CONF at `index`.
fn apply_conf_option(subsystem: &ClusterSubsystem, cx: &Context, args: &Args, index: usize) -> Result {
    let (mut migrations, value) = (subsystem.migrations.borrow_mut(), &args[index + 1]);
    match &args[index].to_ascii_lowercase()[..] {
        b"node-id" => {
            let id = NodeId::parse(value).filter(|&id| subsystem.cluster.borrow().get_node(id).is_some());
            let id = id.ok_or_else(|| format!("ERR Node {} not found in cluster", format_excerpt(value)))?;
            migrations.set_peer_id(cx.engine, cx.client_id, id);
        }
        b"snapshot-info" => {
            let key_count = value.split(|&byte| byte == b':').next().and_then(parse_i64).map(usize::try_from);
            let Some(Ok(key_count)) = key_count else {
                return Err(format!("ERR Invalid snapshot info: {}", format_excerpt(value)).into());
            };
            migrations.set_snapshot_key_count(cx.client_id, key_count);
        }
        b"asm-task" if cx.engine.admission.is_replica() => migrations.record_primary_task(cx.engine, value),
        // SLOT-INFO is a size hint, which a table that grows in small steps does not need.
        b"slot-info" | b"capa" => {}
        // A newer source or primary may send options that are optional.
        _ if cx.is_replaying() => {}
        _ => return Err(format!("ERR Unknown option {}", format_excerpt(&args[index])).into()),
    }
    Ok(())
}

fn execute_trimslots(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let subsystem = require_cluster(subsystems)?;
    if !args.is_keyword(1, "ranges") {
        return Err(Error::new("ERR missing ranges argument"));
    } else if args.parse_integer(2)?.checked_mul(2) != Some(args.len() as i64 - 3) {
        return Err(Error::new("ERR invalid number of ranges"));
    }
    let slots = parse_range_args(args, 3, "trimslots")?;
    cx.prevent_propagation();
    if !cx.is_replaying() {
        let migrations = subsystem.migrations.borrow();
        let is_in_use = |&slot: &_| {
            cx.engine.admission.routes().is_slot_visible(slot)
                || migrations.get_active_task().is_some_and(|task| task.slots.contains(slot))
        };
        if let Some(slot) = slots.iter().find(is_in_use) {
            return Err(format!("ERR the slot {slot} is served by this node").into());
        }
        cx.engine.schedule_slot_trim(&slots);
    } else if cx.replay_slot_trim(&slots) {
        cx.propagate_as(|command| command.args(args.iter_from(0)));
    }
    reply.write_ok();
    Ok(())
}

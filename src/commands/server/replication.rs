//! The replication commands: REPLICAOF, ROLE, FAILOVER, SYNC, PSYNC, REPLCONF, WAIT and WAITAOF.

use std::cell::Cell;
use std::rc::Rc;

use crate::commands::subsystem_command::{SubsystemCommand, SubsystemFn};
use crate::config::Endpoint;
use crate::engine::{Args, ClientFlags, Command, Context, Engine, Error, Result, WaitCondition, format_excerpt};
use crate::persistence::SharedPersistence;
use crate::protocol::Reply;
use crate::replication::{FailoverOptions, SharedReplication};
use crate::subsystems::Subsystems;

const REPLICAOF_FLAGS: &str = "admin noscript stale no_async_loading";
const SYNC_FLAGS: &str = "admin noscript no_async_loading no_multi";

pub const COMMANDS: &[SubsystemCommand] = &[
    Command::with_subsystems("replicaof", 3, execute_replicaof)
        .flags(REPLICAOF_FLAGS)
        .doc("host port", "Makes this server a replica of another, or with NO ONE promotes it to primary."),
    Command::with_subsystems("slaveof", 3, execute_replicaof)
        .flags(REPLICAOF_FLAGS)
        .doc("host port", "An older alias for REPLICAOF."),
    Command::with_subsystems("role", 1, execute_role)
        .flags("noscript loading stale fast")
        .acl("admin dangerous")
        .doc("", "Returns the replication role, with the server's replicas or primary."),
    Command::with_subsystems("failover", -1, execute_failover).flags("admin noscript stale").doc(
        "[TO host port [FORCE]] [ABORT] [TIMEOUT milliseconds]",
        "Swaps roles with a replica after it has caught up with the replication offset.",
    ),
    Command::with_subsystems("psync", -3, execute_sync_or_psync)
        .flags(SYNC_FLAGS)
        .doc("replicationid offset", "Requests the replication stream from an offset. Used by replicas."),
    Command::with_subsystems("sync", 1, execute_sync_or_psync)
        .flags(SYNC_FLAGS)
        .doc("", "Requests a full sync and the replication stream. Used by replicas."),
    Command::with_subsystems("replconf", -1, execute_replconf)
        .flags("admin noscript loading stale allow_busy from_replica")
        .doc(
            "[option value [option value ...]]",
            "Sends replica options and acknowledgements to a primary. Used by replicas.",
        ),
];

/// Separate from `COMMANDS`, since COMMAND DOCS lists these in the `generic` group.
pub const WAIT_COMMANDS: &[SubsystemCommand] = &[
    define_wait_command("wait", 3, execute_wait)
        .doc("numreplicas timeout", "Blocks until replicas have acknowledged this connection's writes."),
    define_wait_command("waitaof", 4, execute_waitaof).doc(
        "numlocal numreplicas timeout",
        "Blocks until this connection's writes are fsynced to the local AOF or the replicas' AOFs.",
    ),
];

const fn define_wait_command(command_name: &'static str, arity: i32, handler: SubsystemFn) -> SubsystemCommand {
    Command::with_subsystems(command_name, arity, handler)
        .flags("blocking")
        .acl("connection")
        .tips("request_policy:all_shards response_policy:agg_min")
}

fn parse_endpoint(args: &Args, index: usize, invalid_port_message: &'static str) -> Result<Endpoint> {
    let port = args.parse_integer_in_range(index + 1, 0..=65535).or(Err(Error::new(invalid_port_message)))? as u16;
    let host = Endpoint::parse_host(args.at(index)).ok_or(Error::new("ERR Invalid master host"))?;
    Ok(Endpoint { host, port })
}

fn execute_replicaof(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let shared_replication = &subsystems.replication;
    if cx.config().cluster_enabled {
        return Err(Error::new("ERR REPLICAOF not allowed in cluster mode."));
    } else if shared_replication.borrow().is_failing_over() {
        return Err(Error::new("ERR REPLICAOF not allowed while failing over."));
    } else if cx.client().flags.contains(ClientFlags::REPLICA) {
        return Err(Error::new("ERR Command is not valid when client is a replica."));
    }
    if args.is_keyword(1, "no") && args.is_keyword(2, "one") {
        promote_to_primary(cx, shared_replication);
    } else {
        let (address, mut replication) =
            (parse_endpoint(args, 1, "ERR Invalid master port")?, shared_replication.borrow_mut());
        if replication.primary_address() == Some(&address) && !replication.is_stopped() {
            reply.write_status("OK Already connected to specified master");
            return Ok(());
        }
        replication.replicate_from(cx.engine, address);
        replication.update_replicaof_config(cx.engine);
    }
    reply.write_ok();
    Ok(())
}

fn promote_to_primary(cx: &mut Context, shared_replication: &SharedReplication) {
    cx.host.flush_change_log(cx.engine);
    shared_replication.borrow_mut().promote_to_primary(cx.engine);
    shared_replication.borrow().update_replicaof_config(cx.engine);
    cx.host.flush_change_log(cx.engine);
}

fn execute_role(subsystems: &Subsystems, _: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    subsystems.replication.borrow().write_role_reply(reply);
    Ok(())
}

fn execute_failover(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let shared_replication = &subsystems.replication;
    if cx.config().cluster_enabled {
        return Err(Error::new("ERR FAILOVER not allowed in cluster mode. Use CLUSTER FAILOVER command instead."));
    } else if args.len() == 2 && args.is_keyword(1, "abort") {
        if !shared_replication.borrow().is_failing_over() {
            return Err(Error::new("ERR No failover in progress."));
        }
        shared_replication.borrow_mut().abort_failover(cx.engine, "requested by a client");
        cx.host.flush_change_log(cx.engine);
        reply.write_ok();
        return Ok(());
    }
    let (mut options, mut index) = (FailoverOptions::default(), 1);
    while index < args.len() {
        index += if args.is_keyword(index, "timeout") && index + 1 < args.len() && options.timeout_ms.is_none() {
            if *options.timeout_ms.insert(args.parse_integer(index + 1)?) <= 0 {
                return Err(Error::new("ERR FAILOVER timeout must be greater than 0"));
            }
            2
        } else if args.is_keyword(index, "to") && index + 2 < args.len() && options.target.is_none() {
            options.target = Some(parse_endpoint(args, index + 1, "ERR value is not an integer or out of range")?);
            3
        } else if args.is_keyword(index, "force") && !std::mem::replace(&mut options.force, true) {
            1
        } else {
            return Err(Error::SYNTAX);
        };
    }
    shared_replication.borrow_mut().start_failover(cx.engine, options).map(|()| reply.write_ok())
}

fn execute_sync_or_psync(subsystems: &Subsystems, cx: &mut Context, args: &Args, _: &mut Reply) -> Result {
    let shared_replication = &subsystems.replication;
    if cx.client().flags.intersects(ClientFlags::REPLICA | ClientFlags::MONITOR) {
        return Ok(());
    }
    let psync_args = if args.len() > 1 { Some((args.at(1), args.parse_integer(2)?)) } else { None };
    if args.is_keyword(3, "failover") {
        cx.reject_in_cluster_mode("PSYNC FAILOVER")?;
        if !cx.engine.admission.is_replica() {
            return Err(Error::new("ERR PSYNC FAILOVER can't be sent to a master."));
        } else if !shared_replication.borrow().has_replication_id(args.at(1)) {
            return Err(Error::new("ERR PSYNC FAILOVER replid must match my replid."));
        }
        promote_to_primary(cx, shared_replication);
    }
    shared_replication.borrow_mut().attach_replica(cx.engine, cx.client_id, psync_args)
}

fn execute_replconf(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    if args.len().is_multiple_of(2) {
        return Err(Error::SYNTAX);
    }
    let mut replication = subsystems.replication.borrow_mut();
    for index in (2..args.len()).step_by(2) {
        let (option, value) = (args.at(index - 1).to_ascii_lowercase(), args.at(index));
        // GETACK and ACK get no reply.
        if option == b"getack" {
            return Ok(());
        } else if option == b"ack" {
            let parse_offset = |index| u64::try_from(args.parse_integer(index).ok()?).ok();
            let aof_ack_offset = args.is_keyword(index + 1, "fack").then(|| parse_offset(index + 2)).flatten();
            parse_offset(index)
                .inspect(|&ack_offset| replication.record_ack(cx.engine, cx.client_id, ack_offset, aof_ack_offset));
            return Ok(());
        }
        let options = replication.get_replconf_options_mut(cx.client_id);
        match option.as_slice() {
            b"listening-port" => options.port = args.parse_integer_in_range(index, 0..=65535)? as u16,
            b"ip-address" => {
                options.host = Some(Endpoint::parse_host(value).ok_or(Error::new("ERR Invalid ip-address"))?)
            }
            b"capa" => {
                options.supports_eof_marker |= args.is_keyword(index, "eof");
                options.supports_psync2 |= args.is_keyword(index, "psync2");
            }
            b"version" => {
                let major_version =
                    value.split(|&byte| byte == b'.').next().and_then(crate::protocol::number::parse_i64);
                options.uses_valkey_format = major_version >= Some(9);
            }
            b"rdb-only" => options.is_rdb_only = args.parse_integer_in_range(index, 0..=1)? == 1,
            b"rdb-filter-only" if value.is_empty() || args.is_keyword(index, "functions") => {
                options.filter_includes_functions = Some(!value.is_empty())
            }
            b"rdb-filter-only" => {
                return Err(format!("ERR Unsupported rdb-filter-only option: {}", format_excerpt(value)).into());
            }
            _ => return Err(format!("ERR Unrecognized REPLCONF option: {}", format_excerpt(args.at(index - 1))).into()),
        }
    }
    reply.write_ok();
    Ok(())
}

/// The condition that `required_replica_count` replicas have acknowledged a client's writes up to change log segment
/// `segment`.
struct ReplicaAckCondition {
    replication: SharedReplication,
    segment: u64,
    /// The replication offset at which `segment` ends, cached once it is sealed.
    end_offset: Cell<Option<u64>>,
    required_replica_count: i64,
    requires_fsync: bool,
}

impl ReplicaAckCondition {
    fn new(
        replication: &SharedReplication,
        cx: &mut Context,
        required_replica_count: i64,
        requires_fsync: bool,
    ) -> Self {
        let (replication, segment) = (Rc::clone(replication), cx.client().last_write_segment);
        let condition =
            Self { replication, segment, end_offset: Cell::default(), required_replica_count, requires_fsync };
        if !condition.is_met(cx.engine) {
            condition.replication.borrow_mut().request_acks();
        }
        condition
    }

    fn count_acks(&self, engine: &Engine) -> usize {
        let replication = self.replication.borrow();
        self.end_offset.set(self.end_offset.get().or_else(|| replication.get_segment_end_offset(engine, self.segment)));
        self.end_offset.get().map_or(0, |offset| replication.count_acks_at_offset(offset, self.requires_fsync))
    }
}

impl WaitCondition for ReplicaAckCondition {
    fn is_internal(&self) -> bool {
        false
    }

    fn is_met(&self, engine: &Engine) -> bool {
        self.count_acks(engine) as i64 >= self.required_replica_count
    }

    fn write_reply(&self, engine: &Engine, reply: &mut Reply) -> Result {
        reply.write_count(self.count_acks(engine));
        Ok(())
    }
}

fn parse_deadline(cx: &Context, args: &Args) -> Result<Option<i64>> {
    let timeout_ms =
        args.parse_integer(args.len() - 1).or(Err(Error::new("ERR timeout is not an integer or out of range")))?;
    cx.compute_deadline(timeout_ms)
}

fn reject_on_replica(cx: &Context, command_name: &str) -> Result {
    let reason = "cannot be used with replica instances. Writes to a replica are local, and are not propagated.";
    if cx.engine.admission.is_replica() { Err(format!("ERR {command_name} {reason}").into()) } else { Ok(()) }
}

fn execute_wait(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reject_on_replica(cx, "WAIT")?;
    let (required_replica_count, deadline) = (args.parse_integer(1)?, parse_deadline(cx, args)?);
    let condition = ReplicaAckCondition::new(&subsystems.replication, cx, required_replica_count, false);
    cx.block_until(condition, deadline, reply)
}

/// The condition of WAITAOF: `replica_acks` is met and, if `requires_local_fsync`, change log segment `segment` is
/// fsynced to the local AOF.
struct AofSyncCondition {
    persistence: SharedPersistence,
    segment: u64,
    requires_local_fsync: bool,
    replica_acks: ReplicaAckCondition,
}

impl AofSyncCondition {
    fn check_aof_enabled(&self, engine: &Engine) -> Result {
        let error = Error::new("ERR WAITAOF cannot be used when numlocal is set but appendonly is disabled.");
        if self.requires_local_fsync && !engine.config().appendonly { Err(error) } else { Ok(()) }
    }

    fn is_synced_locally(&self) -> bool {
        self.persistence.borrow().is_synced(self.segment)
    }
}

impl WaitCondition for AofSyncCondition {
    fn is_internal(&self) -> bool {
        false
    }

    fn is_met(&self, engine: &Engine) -> bool {
        (self.is_synced_locally() >= self.requires_local_fsync && self.replica_acks.is_met(engine))
            || self.check_aof_enabled(engine).is_err()
    }

    fn write_reply(&self, engine: &Engine, reply: &mut Reply) -> Result {
        self.check_aof_enabled(engine)?;
        reply.write_array_len(2);
        reply.write_count(self.is_synced_locally().into());
        self.replica_acks.write_reply(engine, reply)
    }
}

fn execute_waitaof(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (requires_local_fsync, required_replica_count) =
        (args.parse_integer_in_range(1, 0..=1)? == 1, args.parse_count(2, 0, Error::NOT_POSITIVE)?);
    let (deadline, persistence, segment) =
        (parse_deadline(cx, args)?, Rc::clone(&subsystems.persistence), cx.get_required_segment());
    reject_on_replica(cx, "WAITAOF")?;
    if requires_local_fsync {
        persistence.borrow_mut().request_fsync(segment);
    }
    let replica_acks = ReplicaAckCondition::new(&subsystems.replication, cx, required_replica_count as i64, true);
    cx.block_until(AofSyncCondition { persistence, segment, requires_local_fsync, replica_acks }, deadline, reply)
}

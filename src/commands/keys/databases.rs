//! Database-level commands: DBSIZE, SWAPDB, FLUSHDB, FLUSHALL and SELECT.

use std::ops::RangeInclusive;

use crate::commands::server::persistence::{SaveCompletedCondition, save_after_flush};
use crate::commands::subsystem_command::SubsystemCommand;
use crate::engine::{Args, Command, Context, DatabaseArgs, Engine, Error, Result, WaitCondition};
use crate::modules;
use crate::protocol::Reply;
use crate::subsystems::Subsystems;

pub const COMMANDS: &[SubsystemCommand] = &[
    Command::new("dbsize", 1, execute_dbsize)
        .flags("readonly fast")
        .acl("keyspace")
        .tips("request_policy:all_shards response_policy:agg_sum")
        .doc("", "Counts the keys of the selected database."),
    Command::new("swapdb", 3, execute_swapdb)
        .flags("write fast")
        .databases(DatabaseArgs::AllArguments)
        .acl("keyspace dangerous")
        .doc("index1 index2", "Exchanges the contents of two databases."),
    Command::new("flushdb", -1, execute_flushdb)
        .flags("write")
        .acl("keyspace dangerous")
        .tips("request_policy:all_shards response_policy:all_succeeded")
        .doc("[ASYNC | SYNC]", "Deletes every key of the selected database."),
    Command::with_subsystems("flushall", -1, execute_flushall)
        .flags("write")
        .databases(DatabaseArgs::AllDatabases)
        .acl("keyspace dangerous")
        .tips("request_policy:all_shards response_policy:all_succeeded")
        .doc("[ASYNC | SYNC]", "Deletes every key of every database."),
];

/// Separate from `COMMANDS` because SELECT belongs to the `connection` documentation group.
pub const SELECT_COMMANDS: &[Command] = &[Command::new("select", 2, execute_select)
    .flags("loading stale fast")
    .databases(DatabaseArgs::NewSelection)
    .acl("connection")
    .doc("index", "Selects the database for subsequent commands on this connection.")];

/// The integers that parse as a database index. `validate_db_index` then checks that the database exists.
const DB_INDEX_PARSE_RANGE: RangeInclusive<i64> = i32::MIN as i64..=i32::MAX as i64;

fn validate_db_index(cx: &Context, number: i64) -> Result<usize> {
    let db = usize::try_from(number).ok().filter(|&db| db < cx.engine.keyspace.databases().len());
    db.ok_or(Error::new("ERR DB index is out of range"))
}

/// Parses and validates the database index argument at `index`.
pub fn parse_db_index(cx: &Context, args: &Args, index: usize) -> Result<usize> {
    validate_db_index(cx, args.parse_integer_in_range(index, DB_INDEX_PARSE_RANGE)?)
}

fn execute_select(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    if args.parse_integer_in_range(1, DB_INDEX_PARSE_RANGE)? != 0 {
        cx.reject_in_cluster_mode("SELECT")?;
    }
    cx.select_db(parse_db_index(cx, args, 1)?);
    reply.write_ok();
    Ok(())
}

fn execute_dbsize(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    reply.write_count(cx.engine.keyspace.count_visible_keys(cx.db));
    Ok(())
}

fn execute_swapdb(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    cx.reject_in_cluster_mode("SWAPDB")?;
    let first_db =
        args.parse_integer_in_range(1, DB_INDEX_PARSE_RANGE).map_err(|_| Error::new("ERR invalid first DB index"))?;
    let second_db =
        args.parse_integer_in_range(2, DB_INDEX_PARSE_RANGE).map_err(|_| Error::new("ERR invalid second DB index"))?;
    let (first_db, second_db) = (validate_db_index(cx, first_db)?, validate_db_index(cx, second_db)?);
    cx.engine.swap_databases(first_db, second_db);
    modules::notify_swap_db(cx, first_db, second_db);
    reply.write_ok();
    Ok(())
}

fn execute_flushdb(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let target_freed_count = flush_databases(cx, args, Some(cx.db))?;
    cx.block_until(FlushCompletion { target_freed_count, pending_save: None }, None, reply)
}

fn execute_flushall(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let target_freed_count = flush_databases(cx, args, None)?;
    let pending_save = save_after_flush(&subsystems.persistence, cx);
    cx.block_until(FlushCompletion { target_freed_count, pending_save }, None, reply)
}

/// Flushes `db`, or all databases if it is `None`. Returns the `target_freed_count` of [`FlushCompletion`].
fn flush_databases(cx: &mut Context, args: &Args, db: Option<usize>) -> Result<Option<usize>> {
    let lazy = match args.len() {
        1 => cx.config().lazyfree_lazy_user_flush,
        2 if args.is_keyword(1, "async") => true,
        2 if args.is_keyword(1, "sync") => false,
        _ => return Err(Error::SYNTAX),
    };
    // A SYNC flush frees in the background and blocks only the calling client, unless the call is nested and cannot
    // block. No client waits for a replayed flush.
    let waits_for_free = !lazy && !cx.is_nested();
    modules::flush_and_notify(cx, db, lazy || waits_for_free || cx.is_replaying());
    Ok(waits_for_free.then(|| {
        cx.engine.diagnostics.lazy_free_stats().submitted_count + cx.engine.keyspace.lazy_free_queue.value_count
    }))
}

/// The condition that the reply to FLUSHDB or FLUSHALL waits for.
struct FlushCompletion {
    /// The value that the counter of completed lazy frees must reach.
    target_freed_count: Option<usize>,
    pending_save: Option<SaveCompletedCondition>,
}

impl WaitCondition for FlushCompletion {
    fn is_met(&self, engine: &Engine) -> bool {
        self.target_freed_count.is_none_or(|count| engine.diagnostics.lazy_free_stats().completed_count >= count)
            && self.pending_save.as_ref().is_none_or(|pending_save| pending_save.is_met(engine))
    }

    fn write_reply(&self, _: &Engine, reply: &mut Reply) -> Result {
        reply.write_ok();
        Ok(())
    }
}

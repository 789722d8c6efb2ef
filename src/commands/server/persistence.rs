//! The commands for RDB saves and AOF rewrites. A command that waits for a save blocks only its own client.

use std::rc::Rc;

use crate::commands::subsystem_command::SubsystemCommand;
use crate::engine::{Args, Command, Context, Engine, Error, Result, WaitCondition};
use crate::persistence::{self, SharedPersistence};
use crate::protocol::Reply;
use crate::scripting::functions::RestorePolicy;
use crate::subsystems::Subsystems;

pub const COMMANDS: &[SubsystemCommand] = &[
    Command::with_subsystems("save", 1, execute_save)
        .flags("admin noscript no_async_loading no_multi")
        .doc("", "Saves an RDB snapshot, and replies when it is on disk."),
    Command::with_subsystems("bgsave", -1, execute_bgsave)
        .flags("admin noscript no_async_loading")
        .doc("[SCHEDULE | CANCEL]", "Starts saving an RDB snapshot in the background, or cancels that."),
    Command::with_subsystems("bgrewriteaof", 1, execute_bgrewriteaof)
        .flags("admin noscript no_async_loading")
        .doc("", "Starts an AOF rewrite in the background."),
    Command::with_subsystems("lastsave", 1, execute_lastsave)
        .flags("loading stale fast")
        .acl("admin dangerous")
        .tips("nondeterministic_output")
        .doc("", "Returns the Unix time of the last successful save."),
];

const SAVE_IN_PROGRESS_ERROR: Error = Error::new("ERR Background save already in progress");

/// The condition that the RDB save `save_id` has finished.
pub struct SaveCompletedCondition {
    persistence: SharedPersistence,
    save_id: u64,
}

impl WaitCondition for SaveCompletedCondition {
    fn is_met(&self, _: &Engine) -> bool {
        self.persistence.borrow().get_save_result(self.save_id).is_some()
    }

    fn write_reply(&self, _: &Engine, reply: &mut Reply) -> Result {
        if self.persistence.borrow().get_save_result(self.save_id) != Some(true) {
            return Err(Error::new("ERR Error saving the RDB snapshot. Check logs."));
        }
        reply.write_ok();
        Ok(())
    }
}

fn execute_save(subsystems: &Subsystems, cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    let persistence = Rc::clone(&subsystems.persistence);
    if persistence.borrow().is_saving_in_background() {
        return Err(SAVE_IN_PROGRESS_ERROR);
    }
    let save_id = persistence.borrow_mut().request_save(cx.engine, false, true);
    cx.block_until(SaveCompletedCondition { persistence, save_id }, None, reply)
}

/// Cancels a running save and, if save points are configured, requests a new one, so that a restart does not restore
/// the keys that FLUSHALL deleted. Returns the condition to wait for, or `None` if there is no save or an AOF rewrite
/// delays it.
pub fn save_after_flush(shared_persistence: &SharedPersistence, cx: &mut Context) -> Option<SaveCompletedCondition> {
    if cx.engine.admission.is_loading() || shared_persistence.borrow().is_startup_pending() {
        return None;
    }
    let mut persistence = shared_persistence.borrow_mut();
    persistence.cancel_background_save();
    let (is_between_commands, is_rewriting_aof) = (!cx.is_nested(), persistence.is_rewriting(cx.engine));
    let save_id =
        (!cx.config().save.is_empty()).then(|| persistence.request_save(cx.engine, false, is_between_commands))?;
    (!is_rewriting_aof).then(|| SaveCompletedCondition { persistence: shared_persistence.clone(), save_id })
}

fn execute_bgsave(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    if (1..args.len()).any(|index| args.is_keyword(index, "cancel")) {
        return execute_bgsave_cancel(&subsystems.persistence, args, reply);
    }
    if args.len() > 1 + usize::from(args.is_keyword(1, "schedule")) {
        return Err(Error::SYNTAX);
    }
    let (mut persistence, is_between_commands) = (subsystems.persistence.borrow_mut(), !cx.is_nested());
    if persistence.is_saving_in_background() {
        return Err(SAVE_IN_PROGRESS_ERROR);
    }
    let save_id = persistence.request_save(cx.engine, true, is_between_commands);
    reply.write_status(if persistence.has_save_started(save_id) {
        "Background saving started"
    } else {
        "Background saving scheduled"
    });
    Ok(())
}

fn execute_bgsave_cancel(persistence: &SharedPersistence, args: &Args, reply: &mut Reply) -> Result {
    if args.len() > 2 {
        return Err(Error::new("ERR Cancel cannot be combined with other options"));
    }
    let mut persistence = persistence.borrow_mut();
    reply.write_status(if persistence.cancel_background_save() {
        "Background saving cancelled"
    } else if persistence.cancel_scheduled_save() {
        "Scheduled background saving cancelled"
    } else {
        return Err(Error::new("ERR Background saving is currently not in progress or scheduled"));
    });
    Ok(())
}

fn execute_bgrewriteaof(subsystems: &Subsystems, cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    let mut persistence = subsystems.persistence.borrow_mut();
    if persistence.is_rewriting(cx.engine) && !cx.is_nested() {
        return Err(Error::new("ERR Background append only file rewriting already in progress"));
    }
    persistence.request_rewrite();
    let state = if persistence.is_snapshot_in_progress() || cx.is_nested() { "scheduled" } else { "started" };
    reply.write_status(format!("Background append only file rewriting {state}"));
    Ok(())
}

fn execute_lastsave(subsystems: &Subsystems, _: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    reply.write_integer(subsystems.persistence.borrow().last_save_time_ms() / 1000);
    Ok(())
}

pub fn execute_debug_reload(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let count_option_occurrences = |option| (2..args.len()).filter(|&index| args.is_keyword(index, option)).count();
    let [nosave_count, noflush_count, merge_count] = ["nosave", "noflush", "merge"].map(count_option_occurrences);
    if nosave_count + noflush_count + merge_count < args.len() - 2 {
        return Err(Error::new("ERR DEBUG RELOAD only supports the MERGE, NOFLUSH and NOSAVE options."));
    }
    let merge_policy =
        (noflush_count > 0).then_some(if merge_count > 0 { RestorePolicy::Replace } else { RestorePolicy::Append });
    check_can_reload(cx)?;
    let result = persistence::reload_rdb(&subsystems.persistence, cx.engine, cx.host, nosave_count == 0, merge_policy);
    result
        .map(|()| reply.write_ok())
        .map_err(|reason| format!("ERR Error trying to load the RDB dump: {reason}").into())
}

pub fn execute_debug_loadaof(subsystems: &Subsystems, cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    check_can_reload(cx)?;
    let result = persistence::reload_aof(&subsystems.persistence, cx.engine, cx.host);
    result.map(|()| reply.write_ok()).map_err(|reason| format!("ERR Error trying to load the AOF: {reason}").into())
}

fn check_can_reload(cx: &Context) -> Result {
    if cx.engine.admission.is_loading() {
        return Err(Error::LOADING);
    } else if cx.is_in_script() || cx.engine.keyspace.change_log.is_in_command() {
        return Err(Error::new(
            "ERR cannot reload inside a script, or in a transaction that has executed a write command",
        ));
    }
    Ok(())
}

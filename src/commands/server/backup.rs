//! BACKUP. A subcommand that accesses files blocks only its own client.

use std::os::unix::ffi::OsStrExt;

use crate::commands::subsystem_command::SubsystemCommand;
use crate::engine::{Args, Command, Context, Engine, Error, Result, WaitCondition};
use crate::persistence::{Backup, BackupCompletion};
use crate::protocol::Reply;
use crate::subsystems::Subsystems;

pub const COMMANDS: &[SubsystemCommand] = &[
    {
        let mut container = Command::container("backup", "Creates a restorable copy of the dataset in backupdirname.");
        // No subcommand has arguments.
        container.arity = 2;
        container
    },
    Command::help("backup|help"),
    Command::with_subsystems("backup|start", 2, execute_start)
        .flags("admin noscript")
        .doc("", "Saves a snapshot, and records all later writes until BACKUP SEAL."),
    Command::with_subsystems("backup|seal", 2, execute_seal)
        .flags("admin noscript")
        .doc("", "Stops recording writes, and replies when the complete backup is on disk."),
    Command::with_subsystems("backup|abort", 2, execute_abort)
        .flags("admin noscript")
        .doc("", "Stops the backup in progress, and removes its files."),
    Command::with_subsystems("backup|cleanup", 2, execute_cleanup)
        .flags("admin noscript")
        .doc("", "Removes all files in the backup directory, and resets the status."),
    Command::with_subsystems("backup|status", 2, execute_status)
        .flags("admin stale")
        .doc("", "Returns the state, error, start time and end time of the current or last backup."),
    Command::with_subsystems("backup|list", 2, execute_list)
        .flags("admin stale")
        .doc("", "Returns the paths of the backup files that are complete."),
];

struct CompletionCondition(BackupCompletion);

impl WaitCondition for CompletionCondition {
    fn is_met(&self, _: &Engine) -> bool {
        self.0.get().is_some()
    }

    fn write_reply(&self, _: &Engine, reply: &mut Reply) -> Result {
        let result = self.0.get().ok_or(Error::new("UNBLOCKED client unblocked before the backup step finished"))?;
        result.as_ref().map(|()| reply.write_ok()).map_err(|reason| format!("ERR {reason}").into())
    }
}

/// Calls `submit_request`, and replies when the request has completed. In a transaction, which cannot wait, the reply
/// means only that the request was accepted.
fn run_request(
    subsystems: &Subsystems,
    cx: &mut Context,
    reply: &mut Reply,
    submit_request: impl FnOnce(&mut Backup, &Context) -> std::result::Result<BackupCompletion, &'static str>,
) -> Result {
    let result = submit_request(&mut subsystems.persistence.borrow_mut().backup, cx);
    let completion = result.map_err(|reason| format!("ERR {reason}"))?;
    if cx.is_nested() {
        reply.write_ok();
        return Ok(());
    }
    cx.block_until(CompletionCondition(completion), None, reply)
}

fn execute_start(subsystems: &Subsystems, cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    run_request(subsystems, cx, reply, |backup, cx| backup.request_start(cx.config()))
}

fn execute_seal(subsystems: &Subsystems, cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    run_request(subsystems, cx, reply, |backup, _| backup.request_seal())
}

fn execute_abort(subsystems: &Subsystems, cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    run_request(subsystems, cx, reply, |backup, _| backup.request_abort())
}

fn execute_cleanup(subsystems: &Subsystems, cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    run_request(subsystems, cx, reply, |backup, cx| backup.request_cleanup(cx.config()))
}

fn execute_status(subsystems: &Subsystems, _: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    let persistence = subsystems.persistence.borrow();
    let status = persistence.backup.get_status();
    reply.write_map_len(4);
    for text in ["state", status.state, "error", status.error] {
        reply.write_bulk(text);
    }
    for (name, time_ms) in [("start_time", status.start_time_ms), ("end_time", status.end_time_ms)] {
        reply.write_bulk(name);
        reply.write_integer(time_ms / 1000);
    }
    Ok(())
}

fn execute_list(subsystems: &Subsystems, _: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    let paths = subsystems.persistence.borrow().backup.list_files();
    reply.write_bulk_array(paths.iter().map(|path| path.as_os_str().as_bytes()));
    Ok(())
}

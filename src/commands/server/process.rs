//! TIME, LOLWUT and SHUTDOWN.

use std::rc::Rc;

use super::REDIS_VERSION;
use crate::commands::subsystem_command::SubsystemCommand;
use crate::engine::{Args, Command, Context, Engine, Error, Result, ShutdownOptions, WaitCondition};
use crate::protocol::Reply;
use crate::replication::SharedReplication;
use crate::subsystems::Subsystems;

pub const COMMANDS: &[SubsystemCommand] = &[
    Command::new("time", 1, execute_time)
        .flags("loading stale fast")
        .tips("nondeterministic_output")
        .doc("", "Returns the Unix time in seconds and microseconds."),
    Command::new("lolwut", -1, execute_lolwut)
        .flags("readonly fast")
        .doc("[VERSION version]", "Returns ASCII art and the server version."),
    Command::with_subsystems("shutdown", -1, execute_shutdown)
        .flags("admin noscript loading stale no_multi allow_busy")
        .doc("[NOSAVE | SAVE] [NOW] [FORCE] [SAFE] [FAILOVER] [ABORT]", "Shuts down the server."),
];

fn execute_time(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    let now_us = cx.get_unix_time_us();
    reply.write_bulk_array([now_us / 1_000_000, now_us % 1_000_000]);
    Ok(())
}

fn execute_lolwut(_: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    const LOGO: &str = r"
 `-.__       __.-'
      `-.o.-'
        /^\";
    if args.len() > 2 && args.is_keyword(1, "version") {
        args.parse_integer(2)?;
    }
    reply.write_text(format!(
        "{LOGO}\n\nternkv {}, compatible with Redis ver. {REDIS_VERSION}\n",
        env!("CARGO_PKG_VERSION")
    ));
    Ok(())
}

fn execute_shutdown(subsystems: &Subsystems, cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (mut options, mut is_abort) = (ShutdownOptions::default(), false);
    for option in args.iter_from(1) {
        if option.eq_ignore_ascii_case(b"abort") {
            is_abort = true;
        } else if !options.try_add_option(option) {
            return Err(Error::SYNTAX);
        }
    }
    if is_abort && options != ShutdownOptions::default() {
        return Err(Error::SYNTAX);
    } else if options.failover && !cx.config().cluster_enabled {
        return Err(Error::new("ERR SHUTDOWN FAILOVER is only supported in cluster mode."));
    } else if is_abort {
        let was_shutdown_pending = subsystems.replication.borrow_mut().abort_shutdown(cx.engine);
        return was_shutdown_pending.then(|| reply.write_ok()).ok_or(Error::new("ERR No shutdown in progress."));
    }
    if let Some(busy_script) = cx.engine.admission.busy_script().filter(|_| options.save != Some(false)) {
        return Err(busy_script.build_busy_error());
    }
    tracing::warn!("User requested shutdown from {}", cx.client().address);
    // On success there is no reply: the connection closes when the server exits.
    cx.host.shut_down(cx.engine, options)?;
    if cx.engine.admission.is_shutting_down() {
        return Ok(());
    }
    cx.block_until(ShutdownCancelledCondition(Rc::clone(&subsystems.replication)), None, reply)
}

/// The condition that a shutdown that was waiting for replicas has been aborted or has failed.
struct ShutdownCancelledCondition(SharedReplication);

impl WaitCondition for ShutdownCancelledCondition {
    fn is_met(&self, engine: &Engine) -> bool {
        !self.0.borrow().is_shutdown_pending() && !engine.admission.is_shutting_down()
    }

    fn write_reply(&self, _: &Engine, _: &mut Reply) -> Result {
        Err(Error::new("ERR Errors trying to SHUTDOWN. Check logs."))
    }
}

#[cfg(test)]
mod tests {
    use crate::commands::testing::Harness;
    use crate::engine::ShutdownOptions;

    #[test]
    fn time_returns_the_host_clock() {
        let mut server = Harness::new();
        server.advance_clock(1234);
        server.assert_replies(&[("TIME", "[1700000001, 234000]")]);
    }

    #[test]
    fn only_valid_shutdown_options_are_passed_to_the_host() {
        let mut server = Harness::new();
        server.assert_replies(&[
            ("SHUTDOWN SAVE NOSAVE", "-ERR syntax error"),
            ("SHUTDOWN ABORT NOW", "-ERR syntax error"),
            ("SHUTDOWN FAILOVER", "-ERR SHUTDOWN FAILOVER is only supported in cluster mode."),
            ("SHUTDOWN ABORT", "-ERR No shutdown in progress."),
        ]);
        assert_eq!(server.host.shutdown_options, None);
        server.assert_replies(&[("SHUTDOWN nosave FORCE", "")]);
        assert_eq!(
            server.host.shutdown_options,
            Some(ShutdownOptions { save: Some(false), force: true, ..ShutdownOptions::default() })
        );
    }
}

//! The CLIENT subcommands that set a connection's name and flags, and that pause, unpause and unblock clients.

use crate::engine::{Args, ClientFlags, Command, Context, Error, Pause, Result, format_excerpt};
use crate::protocol::Reply;

const ALL_NODES_TIPS: &str = "request_policy:all_nodes response_policy:all_succeeded";

/// Declares a CLIENT subcommand with the flags that all of them share.
pub(super) const fn declare_client_subcommand(
    name: &'static str,
    arity: i32,
    handler: crate::engine::Handler,
) -> Command {
    Command::new(name, arity, handler).flags("noscript loading stale").acl("connection")
}

pub const COMMANDS: &[Command] = &[
    Command::container("client", "Inspects and controls connections.").flags("keeps_caching"),
    Command::help("client|help").acl("connection"),
    declare_client_subcommand("client|id", 2, execute_client_id).doc("", "Returns the client ID of the connection."),
    declare_client_subcommand("client|getname", 2, execute_client_getname).doc("", "Returns the connection's name."),
    declare_client_subcommand("client|setname", 3, execute_client_setname)
        .tips(ALL_NODES_TIPS)
        .doc("connection-name", "Sets the connection's name."),
    declare_client_subcommand("client|setinfo", 4, execute_client_setinfo)
        .tips(ALL_NODES_TIPS)
        .doc("<LIB-NAME libname | LIB-VER libver>", "Sets the name or version of the connection's client library."),
    declare_client_subcommand("client|reply", 3, execute_client_reply)
        .doc("<ON | OFF | SKIP>", "Enables or disables replies, or skips the reply to the next command."),
    declare_client_subcommand("client|no-evict", 3, |cx, args, reply| {
        set_client_flag(cx, args, reply, ClientFlags::NO_EVICT)
    })
    .flags("admin")
    .doc("<ON | OFF>", "Sets whether the connection is exempt from client eviction."),
    declare_client_subcommand("client|no-touch", 3, |cx, args, reply| {
        set_client_flag(cx, args, reply, ClientFlags::NO_TOUCH)
    })
    .doc("<ON | OFF>", "Sets whether the connection's commands leave the LRU and LFU data of keys unchanged."),
    declare_client_subcommand("client|capa", -3, execute_client_capa)
        .flags("allow_busy")
        .doc("capability [capability ...]", "With REDIRECT, asks a replica to redirect commands to its primary."),
    declare_client_subcommand("client|import-source", 3, execute_client_import_source)
        .doc("<ON | OFF>", "Sets whether the connection's commands see expired keys while import-mode is enabled."),
    declare_client_subcommand("client|pause", -3, execute_client_pause)
        .flags("admin")
        .doc("timeout [WRITE | ALL]", "Suspends all commands, or only writes, for a timeout in milliseconds."),
    declare_client_subcommand("client|unpause", 2, execute_client_unpause)
        .flags("admin")
        .doc("", "Resumes the clients that CLIENT PAUSE suspended."),
    declare_client_subcommand("client|unblock", -3, execute_client_unblock)
        .flags("admin")
        .doc("client-id [TIMEOUT | ERROR]", "Unblocks a client that is in a blocking command."),
];

/// Validates that `text` needs no quoting in CLIENT LIST. `attribute_name` is used in the error message.
pub(super) fn parse_client_attribute(attribute_name: &str, text: &[u8]) -> Result<Box<str>> {
    if !text.iter().all(u8::is_ascii_graphic) {
        return Err(format!("ERR {attribute_name} cannot contain spaces, newlines or special characters.").into());
    }
    Ok(String::from_utf8_lossy(text).into())
}

fn execute_client_id(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    reply.write_integer(cx.client().public_id as i64);
    Ok(())
}

fn execute_client_getname(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    reply.write_optional_bulk(Some(&*cx.client().name).filter(|name| !name.is_empty()));
    Ok(())
}

fn execute_client_setname(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    cx.client().name = parse_client_attribute("Client names", args.at(2))?;
    reply.write_ok();
    Ok(())
}

fn execute_client_setinfo(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (client, attribute) = (cx.client(), format_excerpt(args.at(2)));
    let field = match () {
        () if args.is_keyword(2, "lib-name") => &mut client.library_name,
        () if args.is_keyword(2, "lib-ver") => &mut client.library_version,
        () => return Err(format!("ERR Unrecognized option '{attribute}'").into()),
    };
    *field = parse_client_attribute(&attribute, args.at(3))?;
    reply.write_ok();
    Ok(())
}

fn execute_client_reply(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let flags = &mut cx.client().flags;
    match () {
        () if args.is_keyword(2, "on") => *flags -= ClientFlags::REPLY_OFF | ClientFlags::REPLY_SKIP,
        () if args.is_keyword(2, "off") => *flags |= ClientFlags::REPLY_OFF,
        () if args.is_keyword(2, "skip") => {
            flags.set(ClientFlags::REPLY_SKIP_NEXT, !flags.contains(ClientFlags::REPLY_OFF))
        }
        () => return Err(Error::SYNTAX),
    }
    // The dispatcher discards this reply unless replies are enabled.
    reply.write_ok();
    Ok(())
}

fn set_client_flag(cx: &mut Context, args: &Args, reply: &mut Reply, flag: ClientFlags) -> Result {
    if !args.is_keyword(2, "on") && !args.is_keyword(2, "off") {
        return Err(Error::SYNTAX);
    }
    cx.client().flags.set(flag, args.is_keyword(2, "on"));
    reply.write_ok();
    Ok(())
}

/// Unknown capabilities are ignored, so that a client can declare them to servers of any version.
fn execute_client_capa(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    if (2..args.len()).any(|index| args.is_keyword(index, "redirect")) {
        cx.client().flags |= ClientFlags::FOLLOWS_REDIRECTS;
    }
    reply.write_ok();
    Ok(())
}

fn execute_client_import_source(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    if !cx.config().import_mode && !args.is_keyword(2, "off") {
        return Err(Error::new("ERR Server is not in import mode"));
    }
    set_client_flag(cx, args, reply, ClientFlags::IMPORT_SOURCE)
}

fn execute_client_pause(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let pauses_all_commands = match args.len() {
        3 => true,
        4 if args.is_keyword(3, "all") || args.is_keyword(3, "write") => args.is_keyword(3, "all"),
        4 => return Err(Error::new("ERR CLIENT PAUSE mode must be WRITE or ALL")),
        _ => return Err(Error::subcommand_syntax(args)),
    };
    let timeout_ms = args.parse_integer(2).or(Err(Error::new("ERR timeout is not an integer or out of range")))?;
    if let Some(deadline) = cx.compute_deadline(timeout_ms)? {
        cx.engine.start_pause(Pause { deadline, pauses_all_commands });
    }
    reply.write_ok();
    Ok(())
}

fn execute_client_unpause(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    cx.engine.end_pause();
    reply.write_ok();
    Ok(())
}

fn execute_client_unblock(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let error = match args.len() {
        3 => None,
        4 if args.is_keyword(3, "timeout") => None,
        4 if args.is_keyword(3, "error") => Some(Error::new("UNBLOCKED client unblocked via CLIENT UNBLOCK")),
        4 => return Err(Error::new("ERR CLIENT UNBLOCK reason should be TIMEOUT or ERROR")),
        _ => return Err(Error::subcommand_syntax(args)),
    };
    let client_id = cx.engine.clients.find_by_public_id(args.parse_integer(2)? as u64);
    let try_unblock = |id| {
        crate::modules::force_unblock_client(cx, id, error.as_ref())
            .unwrap_or_else(|| cx.engine.unblock_client(id, error))
    };
    reply.write_integer(client_id.is_some_and(try_unblock).into());
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::commands::testing::Harness;

    #[test]
    fn client_name_and_info_reject_spaces_and_newlines() {
        Harness::new().assert_replies(&[
            ("CLIENT SETNAME a", "+OK"),
            ("CLIENT SETNAME \"b\\n\"", "-ERR Client names cannot contain spaces, newlines or special characters."),
            ("CLIENT SETINFO lib-ver 'a b'", "-ERR lib-ver cannot contain spaces, newlines or special characters."),
            ("CLIENT GETNAME", "a"),
            ("CLIENT SETNAME ''", "+OK"),
            ("CLIENT GETNAME", "nil"),
        ]);
    }

    #[test]
    fn client_reply_skip_and_off_suppress_replies() {
        let mut server = Harness::new();
        server.assert_replies(&[("CLIENT REPLY SKIP", ""), ("ECHO 1", ""), ("ECHO 2", "2")]);
        server.assert_replies(&[("CLIENT REPLY OFF", ""), ("ECHO 3", ""), ("NOSUCH", ""), ("CLIENT REPLY ON", "+OK")]);
    }

    #[test]
    fn client_pause_postpones_commands_until_unpause_or_timeout() {
        let mut server = Harness::new();
        let other_client = server.connect_client();
        server.run_command_as(other_client, "CLIENT PAUSE 100 WRITE");
        server.assert_replies(&[("GET a", "nil"), ("SET a 1", "")]);
        server.run_command_as(other_client, "CLIENT UNPAUSE");
        assert_eq!(server.take_output(0), "+OK");
        server.assert_replies(&[("CLIENT PAUSE 100", "+OK"), ("GET a", "")]);
        server.advance_clock(101);
        assert_eq!(server.take_output(0), "1");
    }

    /// SHUTDOWN ABORT during a manual failover must not admit writes that the new primary would lack.
    #[test]
    fn writes_resume_only_after_every_cause_of_the_pause_has_ended() {
        use crate::engine::WritePauseCauses;
        let causes = [WritePauseCauses::MANUAL_FAILOVER, WritePauseCauses::REPLICA_CATCH_UP];
        for [first, last] in [causes, [causes[1], causes[0]]] {
            let mut server = Harness::new();
            causes.iter().for_each(|&cause| server.engine.set_internal_write_pause(cause, true));
            server.engine.set_internal_write_pause(first, false);
            server.assert_replies(&[("GET a", "nil"), ("SET a 1", "")]);
            server.engine.set_internal_write_pause(last, false);
            server.advance_clock(1);
            assert_eq!(server.take_output(0), "+OK");
        }
    }
}

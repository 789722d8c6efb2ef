//! PING, ECHO, HELLO, AUTH, RESET and QUIT.

use super::client::parse_client_attribute;
use crate::commands::server::REDIS_VERSION;
use crate::engine::{Args, ClientFlags, Command, Context, DEFAULT_USER, Error, INTERNAL_USER, Result, format_excerpt};
use crate::protocol::number::parse_i64;
use crate::protocol::{Protocol, Reply};

const ALWAYS_ALLOWED_FLAGS: &str = "noscript loading stale fast no_auth allow_busy";

pub const COMMANDS: &[Command] = &[
    Command::new("ping", -1, execute_ping)
        .flags("fast while_subscribed from_replica")
        .acl("connection")
        .tips("request_policy:all_shards response_policy:all_succeeded")
        .doc("[message]", "Returns PONG, or the message."),
    Command::new("echo", 2, execute_echo)
        .flags("loading stale fast")
        .acl("connection")
        .doc("message", "Returns the message."),
    Command::new("hello", -1, execute_hello)
        .flags(ALWAYS_ALLOWED_FLAGS)
        .secrets(|args, index| {
            (index.saturating_sub(2)..index).any(|previous_index| args.is_keyword(previous_index, "auth"))
        })
        .acl("connection")
        .doc(
            "[protover [AUTH username password] [SETNAME clientname]]",
            "Selects RESP2 or RESP3, and returns the server's properties.",
        ),
    Command::new("auth", -2, execute_auth)
        .flags(ALWAYS_ALLOWED_FLAGS)
        .secrets(|_, index| index > 0)
        .acl("connection")
        .doc("[username] password", "Authenticates the connection."),
    Command::new("reset", 1, execute_reset)
        .flags(ALWAYS_ALLOWED_FLAGS)
        .flags("never_queued while_subscribed")
        .acl("connection")
        .doc("", "Resets the connection to its initial state."),
    Command::new("quit", -1, execute_quit)
        .flags(ALWAYS_ALLOWED_FLAGS)
        .flags("never_queued while_subscribed")
        .acl("connection")
        .doc("", "Closes the connection."),
];

fn execute_ping(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    match args.len() {
        3.. => return Err(Error::wrong_arity("ping")),
        // A RESP2 subscriber interprets every reply as a pub/sub message.
        _ if !reply.is_resp3() && cx.client().flags.contains(ClientFlags::SUBSCRIBED) => {
            reply.write_bulk_array([b"pong", args.get(1).unwrap_or_default()]);
        }
        2 => reply.write_shared_bulk(args.get_bytes_ref(1)),
        _ => reply.write_status("PONG"),
    }
    Ok(())
}

fn execute_echo(_: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reply.write_shared_bulk(args.get_bytes_ref(1));
    Ok(())
}

fn execute_hello(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let protocol = match args.get(1).map(parse_i64) {
        None => reply.protocol,
        Some(Some(2)) => Protocol::Resp2,
        Some(Some(3)) => Protocol::Resp3,
        Some(Some(_)) => return Err(Error::new("NOPROTO unsupported protocol version")),
        Some(None) => return Err(Error::new("ERR Protocol version is not an integer or out of range")),
    };
    let (mut credentials, mut name, mut index) = (None, None, 2);
    while index < args.len() {
        if args.is_keyword(index, "auth") && index + 2 < args.len() {
            (credentials, index) = (Some((args.at(index + 1), args.at(index + 2))), index + 3);
        } else if args.is_keyword(index, "setname") && index + 1 < args.len() {
            (name, index) = (Some(parse_client_attribute("Client names", args.at(index + 1))?), index + 2);
        } else {
            return Err(format!("ERR Syntax error in HELLO option '{}'", format_excerpt(args.at(index))).into());
        }
    }
    if let Some((user, password)) = credentials {
        cx.authenticate_user(user, password)?;
    }
    if cx.client().flags.contains(ClientFlags::UNAUTHENTICATED) && cx.engine.admission.requires_auth() {
        return Err(Error::new(
            "NOAUTH HELLO must be called with the client already authenticated, otherwise the HELLO <proto> AUTH \
             <user> <pass> option can be used to authenticate the client and select the RESP protocol version at the \
             same time",
        ));
    }
    if let Some(name) = name {
        cx.client().name = name;
    }
    cx.set_protocol(reply, protocol);

    reply.write_map_len(7);
    ["server", "redis", "version", REDIS_VERSION, "proto"].iter().for_each(|element| reply.write_bulk(element));
    reply.write_integer(protocol as i64);
    reply.write_bulk("id");
    reply.write_integer(cx.client().public_id as i64);
    let role = if cx.engine.admission.is_replica() { "replica" } else { "master" };
    ["mode", cx.config().server_mode(), "role", role, "modules"].iter().for_each(|element| reply.write_bulk(element));
    crate::modules::write_module_list(reply);
    Ok(())
}

fn execute_auth(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    match args.len() {
        2 if cx.engine.admission.users().default_user().is_nopass() => {
            return Err(Error::new(
                "ERR AUTH <password> called without any password configured for the default user. Are you sure your \
                 configuration is correct?",
            ));
        }
        2 => cx.authenticate_user(DEFAULT_USER, args.at(1))?,
        3 if &args[1] == INTERNAL_USER => cx.authenticate_node(&args[2])?,
        3 => cx.authenticate_user(args.at(1), args.at(2))?,
        _ => return Err(Error::SYNTAX),
    }
    reply.write_ok();
    Ok(())
}

fn execute_reset(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    cx.engine.clear_client_state(cx.client_id);
    cx.select_db(0);
    cx.set_protocol(reply, Protocol::Resp2);
    cx.engine.admission.reset_authentication(&mut cx.engine.clients[cx.client_id]);
    let client = cx.client();
    // The library name and version are kept, because the same library continues to use the connection.
    client.name = Box::default();
    client.flags -=
        ClientFlags::REPLY_OFF | ClientFlags::REPLY_SKIP_NEXT | ClientFlags::NO_TOUCH | ClientFlags::NO_EVICT;
    client.flags -= ClientFlags::READONLY | ClientFlags::ASKING | ClientFlags::IMPORT_SOURCE;
    reply.write_status("RESET");
    Ok(())
}

fn execute_quit(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    cx.client().flags |= ClientFlags::CLOSING;
    reply.write_ok();
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::commands::testing::Harness;

    const NOAUTH_ERROR: &str = "-NOAUTH Authentication required.";

    #[test]
    fn hello_applies_its_options_atomically() {
        let mut server = Harness::with_settings(&[("requirepass", "secret")]);
        assert!(server.run_command("HELLO 3").starts_with("-NOAUTH HELLO"));
        assert!(server.run_command("HELLO 3 AUTH default wrong SETNAME a").starts_with("-WRONGPASS"));
        assert!(server.run_command("HELLO 3 AUTH default secret SETNAME 'a b'").starts_with("-ERR Client names"));
        server.assert_replies(&[
            ("PING", NOAUTH_ERROR),
            ("HELLO 4", "-NOPROTO unsupported protocol version"),
            ("HELLO 3 AUTH default", "-ERR Syntax error in HELLO option 'AUTH'"),
            (
                "HELLO 3 AUTH default secret SETNAME b",
                "{server: redis, version: 8.12.2, proto: :3, id: :1, mode: standalone, role: master, modules: []}",
            ),
            ("CLIENT GETNAME", "b"),
        ]);
    }

    #[test]
    fn reset_restores_the_initial_client_state() {
        let mut server = Harness::with_settings(&[("requirepass", "secret")]);
        for line in ["AUTH secret", "HELLO 3 SETNAME a", "WATCH a", "CLIENT REPLY OFF", "MULTI"] {
            server.run_command(line);
        }
        server.assert_replies(&[
            ("RESET", "+RESET"),
            ("PING", NOAUTH_ERROR),
            ("AUTH secret", "+OK"),
            ("CLIENT GETNAME", "nil"),
        ]);
        assert!(server.run_command("HELLO").starts_with("[server"));
        assert_eq!(server.engine.clients.watches().key_count(), 0);
    }

    #[test]
    fn commands_after_quit_are_not_executed() {
        let mut server = Harness::new();
        server.assert_replies(&[("ECHO a", "a"), ("MULTI", "+OK"), ("QUIT", "+OK"), ("PING", "")]);
        assert!(server.is_closed(0));
    }
}

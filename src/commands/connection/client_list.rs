//! CLIENT INFO, CLIENT LIST and CLIENT KILL.

use std::fmt::Write;

use super::client::declare_client_subcommand;
use super::client_filter::{ClientFilter, build_filter_usage};
use super::tracking::get_redirect_id;
use crate::engine::{
    Args, Client, ClientFlags, ClientId, Command, Context, Engine, Error, Result, SubscriptionType, TrackingMode,
    Transaction,
};
use crate::net::Address;
use crate::protocol::Reply;

pub const COMMANDS: &[Command] = &[
    declare_client_subcommand("client|info", 2, execute_client_info)
        .tips("nondeterministic_output")
        .doc("", "Returns information about this connection."),
    declare_client_subcommand("client|list", -2, execute_client_list)
        .flags("admin")
        .tips("nondeterministic_output")
        .doc(build_filter_usage!(""), "Lists the connections that match every filter, one per line."),
    declare_client_subcommand("client|kill", -3, execute_client_kill)
        .flags("admin")
        .doc(build_filter_usage!("[ip:port] "), "Closes the connections that match every filter."),
];

/// The letters of the `flags` field, in Redis's order.
const FLAG_LETTERS: &[(ClientFlags, char)] = &[
    (ClientFlags::MONITOR, 'O'),
    (ClientFlags::REPLICA, 'S'),
    (ClientFlags::PRIMARY, 'M'),
    (ClientFlags::SUBSCRIBED, 'P'),
    (ClientFlags::MULTI, 'x'),
    (ClientFlags::BLOCKED.union(ClientFlags::POSTPONED), 'b'),
    (ClientFlags::CLOSING, 'c'),
    (ClientFlags::READONLY, 'r'),
    (ClientFlags::NO_EVICT, 'e'),
    (ClientFlags::NO_TOUCH, 'T'),
    (ClientFlags::IMPORT_SOURCE, 'I'),
];

/// Returns one letter for each capability that `client` has declared with CLIENT CAPA.
pub(super) fn format_client_capabilities(client: &Client) -> &'static str {
    if client.flags.contains(ClientFlags::FOLLOWS_REDIRECTS) { "r" } else { "" }
}

pub(super) fn format_client_flags(engine: &Engine, id: ClientId) -> String {
    let client = &engine.clients[id];
    let mut letters: String =
        FLAG_LETTERS.iter().filter(|(flags, _)| client.flags.intersects(*flags)).map(|(_, letter)| letter).collect();
    if let Some(tracking_options) = engine.tracking.get_client_options(client.public_id) {
        letters.push('t');
        letters.extend(tracking_options.is_redirect_broken.then_some('R'));
        letters.extend((tracking_options.mode == TrackingMode::Broadcast).then_some('B'));
    }
    letters.extend(engine.clients.is_watch_dirty(id, &engine.keyspace).then_some('d'));
    letters.extend(matches!(client.address, Address::Unix(_)).then_some('U'));
    letters.extend(letters.is_empty().then_some('N'));
    letters
}

/// Appends the CLIENT LIST line of client `id`. `running_args` is the command that the client is executing, if any.
fn write_client_info(engine: &Engine, id: ClientId, running_args: Option<&Args>, line: &mut String) {
    let (client, now) = (&engine.clients[id], engine.monotonic_ms());
    let (buffer_sizes, blocked_args) = (&client.buffer_sizes, client.get_blocked_args());
    let count_arg_bytes = |args: &Args| args.iter_from(0).map(<[u8]>::len).sum::<usize>();
    let arg_bytes = running_args.map(count_arg_bytes).or(blocked_args.as_ref().map(count_arg_bytes)).unwrap_or(0);
    let transaction_bytes = client.transaction().map_or(0, Transaction::used_bytes);
    let mut write_field = |name: &str, value: &dyn std::fmt::Display| _ = write!(line, "{name}={value} ");
    write_field("id", &client.public_id);
    write_field("addr", &client.address);
    write_field("laddr", &client.local_address);
    write_field("fd", &client.connection.socket_fd);
    write_field("name", &client.name);
    write_field("age", &((now - client.created_at) / 1000));
    write_field("idle", &((now - client.last_active_at) / 1000));
    write_field("flags", &format_client_flags(engine, id));
    write_field("db", &client.db);
    write_field("sub", &engine.pubsub.count_subscriptions(id, SubscriptionType::Channel));
    write_field("psub", &engine.pubsub.count_subscriptions(id, SubscriptionType::Pattern));
    write_field("ssub", &engine.pubsub.count_subscriptions(id, SubscriptionType::Shard));
    write_field("multi", &client.transaction().map_or(-1, |transaction| transaction.command_count() as i64));
    write_field("watch", &client.watched_key_count());
    write_field("qbuf", &buffer_sizes.input_bytes);
    write_field("qbuf-free", &buffer_sizes.free_input_bytes);
    write_field("argv-mem", &arg_bytes);
    write_field("multi-mem", &transaction_bytes);
    write_field("rbs", &buffer_sizes.output_tail_capacity);
    // The tail only grows until it is queued as a whole, so its length is also its peak.
    write_field("rbp", &buffer_sizes.output_tail_bytes);
    write_field("obl", &buffer_sizes.output_tail_bytes);
    write_field("oll", &buffer_sizes.output_part_count);
    write_field("omem", &buffer_sizes.output_bytes);
    write_field("omem-shared", &buffer_sizes.shared_output_bytes);
    // A connection is not notified when it becomes the last owner of a shared part.
    if buffer_sizes.shared_output_bytes == 0 {
        write_field("omem-unshared", &0);
    }
    write_field("tot-mem", &client.memory_usage());
    write_field("events", &if buffer_sizes.output_bytes > 0 { "rw" } else { "r" });
    write_field("cmd", &client.last_command.map_or("NULL", |command| engine.commands[command].name));
    write_field("user", &client.user().map_or("(superuser)".into(), |user| String::from_utf8_lossy(&user.name)));
    write_field("redir", &get_redirect_id(engine.tracking.get_client_options(client.public_id)));
    write_field("resp", &(client.protocol() as u8));
    write_field("lib-name", &client.library_name);
    write_field("lib-ver", &client.library_version);
    write_field("io-thread", &client.connection.thread_index);
    write_field("tot-net-in", &client.bytes_in);
    write_field("tot-net-out", &client.bytes_out);
    let has_incomplete_command = running_args.is_some() || client.is_blocked();
    write_field("tot-cmds", &client.command_count.saturating_sub(has_incomplete_command.into()));
    write_field("read-events", &client.read_count);
    write_field("avg-pipeline-len-sum", &client.command_count);
    write_field("avg-pipeline-len-cnt", &client.batch_count);
    line.pop();
    line.push('\n');
}

fn write_client_list(cx: &Context, args: &Args, ids: impl IntoIterator<Item = ClientId>, reply: &mut Reply) {
    let mut text = String::new();
    ids.into_iter().for_each(|id| write_client_info(cx.engine, id, (id == cx.client_id).then_some(args), &mut text));
    reply.write_text(text);
}

fn execute_client_info(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    write_client_list(cx, args, [cx.client_id], reply);
    Ok(())
}

fn execute_client_list(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let ids = if args.len() > 3 && args.is_keyword(2, "id") {
        // Redis's form, with only IDs, lists the clients in argument order and accepts any integer.
        match (3..args.len()).map(|index| args.parse_integer(index)).collect::<Result<Vec<_>>>() {
            Ok(ids) => ids.into_iter().filter_map(|id| cx.engine.clients.find_by_public_id(id as u64)).collect(),
            Err(_) => match ClientFilter::parse(cx.engine, args, false) {
                Err(error) if error == Error::SYNTAX || args.parse_integer(3).is_err() => {
                    return Err(Error::new("ERR Invalid client ID"));
                }
                filter => filter?.find_matching_clients(cx.engine, cx.client_id),
            },
        }
    } else {
        ClientFilter::parse(cx.engine, args, false)?.find_matching_clients(cx.engine, cx.client_id)
    };
    write_client_list(cx, args, ids, reply);
    Ok(())
}

fn execute_client_kill(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let is_legacy_form = args.len() == 3;
    let filter = match is_legacy_form {
        true => ClientFilter::from_address(args.at(2)),
        false => ClientFilter::parse(cx.engine, args, true)?,
    };
    let matching_clients = filter.find_matching_clients(cx.engine, cx.client_id);
    for &id in &matching_clients {
        if id == cx.client_id { cx.client().flags |= ClientFlags::CLOSING } else { cx.engine.disconnect_client(id) }
    }
    match is_legacy_form {
        true if matching_clients.is_empty() => return Err(Error::new("ERR No such client")),
        true => reply.write_ok(),
        false => reply.write_count(matching_clients.len()),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::commands::testing::Harness;

    #[test]
    fn command_is_counted_when_it_is_complete() {
        let mut server = Harness::new();
        let reader = server.connect_client();
        server.run_command_as(reader, "BLPOP list 0");
        assert_eq!(server.run_command("CLIENT LIST").matches(" tot-cmds=0 ").count(), 2);
        server.run_command("RPUSH list a");
        let line = server.run_command("CLIENT LIST ID 2");
        assert!(line.contains(" tot-cmds=1 ") && line.contains(" omem-shared=0 omem-unshared=0 "), "{line}");
    }

    #[test]
    fn client_list_reports_each_client_and_its_state() {
        let mut server = Harness::new();
        let other_client = server.connect_client();
        for line in ["CLIENT SETNAME worker", "CLIENT NO-TOUCH ON", "MULTI", "PING"] {
            server.run_command_as(other_client, line);
        }
        server.advance_clock(3000);
        assert_eq!(server.run_command("CLIENT LIST").lines().count(), 2);
        assert_eq!(server.run_command("CLIENT LIST TYPE pubsub"), "");
        let line = server.run_command("CLIENT LIST ID 2 9");
        assert!(
            line.starts_with("id=2 addr=127.0.0.1:50001 laddr=127.0.0.1:6379 fd=1 name=worker age=3 idle=3 flags=xT")
        );
        assert!([" multi=1 ", " cmd=ping ", " io-thread=0 "].iter().all(|field| line.contains(field)), "{line}");
    }

    #[test]
    fn client_kill_disconnects_only_clients_matching_all_filters() {
        let mut server = Harness::new();
        let old_client = server.connect_client();
        server.advance_clock(5000);
        let new_client = server.connect_client();
        server.assert_replies(&[
            ("CLIENT KILL ID 2 TYPE pubsub", ":0"),
            ("CLIENT KILL MAXAGE 5 SKIPME", "-ERR syntax error"),
            ("CLIENT KILL USER nobody", "-ERR No such user 'nobody'"),
            ("CLIENT KILL 127.0.0.1:1", "-ERR No such client"),
            ("CLIENT KILL MAXAGE 5", ":1"),
        ]);
        assert_eq!([0, old_client, new_client].map(|client| server.is_closed(client)), [false, true, false]);
        server.assert_replies(&[("CLIENT KILL LADDR 127.0.0.1:6379 SKIPME no", ":2")]);
        assert!(server.is_closed(0) && server.is_closed(new_client));
    }
}

//! Fuzzes the dispatcher and the command handlers: any commands from two clients must get well-formed replies, and must
//! not modify a key for which the user has only read permission.
//!
//! An input has one command per line. A line that starts with `@` is sent by the second client, and an empty line
//! advances the clock.

use crate::commands::get_command_table;
use crate::commands::testing::Harness;
use crate::config::ProtectedActionPolicy;
use crate::engine::{AclCategories, Command};
use crate::protocol::quoting;

pub const TARGET: super::FuzzTarget = super::FuzzTarget { run_input, build_seeds };

/// Creates one key of each type, named after its ACL category.
const SETUP_COMMANDS: &[&str] = &[
    "MSET string 10 bitmap abc keyspace x",
    "RPUSH list 1 2 a",
    "SADD set 1 2 a",
    "HSET hash 1 2 a b",
    "ZADD sortedset 1 1 2 a",
    "GEOADD geo 1 1 1 2 2 a",
    "PFADD hyperloglog 1",
    "XADD stream 1 a b",
    "XGROUP CREATE stream 1 0",
];

/// Builds calls of `command` from its usage string: one without options, and one for each option. Every value is 1.
fn build_sample_calls(command: &Command) -> Vec<String> {
    let key = command
        .get_acl_categories()
        .iter_names()
        .find(|name| SETUP_COMMANDS.iter().any(|line| line.contains(&format!(" {name} "))));
    let expand_token = |token: &str| match token.trim_matches(['[', ']', '<', '>']) {
        "key" | "source" | "destination" => key.unwrap_or("string").to_owned(),
        token if token.contains(char::is_lowercase) => "1".to_owned(),
        token => token.to_owned(),
    };
    // Each token, with the index of the option that contains it, or 0 if the token is required.
    let (mut parts, mut option_count, mut depth) = (Vec::new(), 0, 0);
    for token in command.usage.split_whitespace() {
        option_count += usize::from(token == "|" || (depth == 0 && token.starts_with(['[', '<'])));
        depth += token.matches(['[', '<']).count();
        if token != "|" && !token.starts_with("...") {
            parts.push((expand_token(token), if depth == 0 { 0 } else { option_count }));
        }
        depth = depth.saturating_sub(token.matches([']', '>']).count());
    }
    let build_call = |selected_option| {
        let tokens = parts
            .iter()
            .filter(|(_, option)| [0, selected_option].contains(option))
            .map(|(token, _)| format!(" {token}"));
        command.name.replace('|', " ") + &String::from_iter(tokens)
    };
    (0..=option_count).map(build_call).collect()
}

fn build_seeds() -> Vec<Vec<u8>> {
    let scenarios = [
        "WATCH string\nMULTI\nINCR string\n@DEL string\nEXEC",
        "BLPOP none 1\n@RPUSH none a\nXREAD BLOCK 1 STREAMS stream $\n\n@XADD stream * a b",
        "HELLO 3\nCLIENT TRACKING ON\nPSUBSCRIBE *\nGET string\n@CONFIG SET notify-keyspace-events KEA\n@PEXPIRE string 1\n\n",
        "ACL SETUSER u on nopass ~s* &c +@all\n@AUTH u p\n@SUBSCRIBE c\nACL SETUSER u reset\nACL LOG",
        "INCRBY string 9223372036854775807\nLRANGE list -9223372036854775808 4294967296\nZADD sortedset -inf a 1e308 b",
    ];
    get_command_table()
        .ids()
        .flat_map(|id| build_sample_calls(&get_command_table()[id]))
        .map(Vec::from)
        .chain(scenarios.map(Vec::from))
        .collect()
}

fn run_input(input: &[u8]) {
    execute_input(&mut create_server(), input);

    // Keys that look like options or numbers are writable, since those are the arguments that could be mistaken for a
    // key.
    let mut server = create_server();
    let watcher = server.connect_client();
    server.run_command_as(watcher, "WATCH string bitmap keyspace list set hash sortedset geo hyperloglog stream");
    // As in Redis, XREADGROUP modifies a group with only read permission.
    server.run_command("ACL SETUSER default resetkeys ~[0-9A-Z]* %R~* -@admin -flushall -flushdb -swapdb -xreadgroup");
    execute_input(&mut server, input);
    server.run_command_as(watcher, "MULTI");
    assert_eq!(server.run_command_as(watcher, "EXEC"), "[]", "a key was modified without write permission");
}

fn create_server() -> Harness {
    let mut server = Harness::with_settings(&[("proto-max-bulk-len", "1mb")]);
    // DEBUG can stop the server intentionally.
    let mut config = server.engine.config().clone();
    config.enable_debug_command = ProtectedActionPolicy::No;
    server.engine.set_config(config);
    server.connect_client();
    SETUP_COMMANDS.iter().for_each(|line| _ = server.run_command(line));
    server
}

fn execute_input(server: &mut Harness, input: &[u8]) {
    for line in input.split(|&byte| byte == b'\n').take(24) {
        let (client, line) = line.strip_prefix(b"@").map_or((0, line), |rest| (1, rest));
        let Ok(command) = quoting::split_args(line) else { continue };
        let Some(name) = command.first() else {
            server.advance_clock(1100);
            server.run_active_expiry();
            continue;
        };
        // A script may legitimately run forever.
        let is_scripting_command = |id| get_command_table()[id].get_acl_categories().contains(AclCategories::SCRIPTING);
        if !get_command_table().find_by_name(name).is_some_and(|id| {
            is_scripting_command(id) || get_command_table().subcommands(id).iter().any(|&id| is_scripting_command(id))
        }) {
            server.send_command(client, &command);
        }
        // Formatting a reply also parses it.
        (0..2).for_each(|client| _ = server.take_output(client));
    }
}

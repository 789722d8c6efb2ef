//! Clients route and proxies filter commands by COMMAND INFO, so its reply must match Redis's for every ternkv command,
//! or Valkey's for a command that Redis does not have.

use crate::reference::{Reference, is_redis_outdated, is_valkey_outdated};
use crate::support::{Client, Server, Value};

/// The index and name of each compared field of a COMMAND INFO entry.
const COMPARED_FIELDS: [(usize, &str); 6] =
    [(1, "arity"), (2, "flags"), (3, "first key"), (4, "last key"), (5, "key step"), (6, "ACL categories")];

fn get_command_info(client: &mut Client, name: &str) -> Value {
    client.call_args(&["COMMAND", "INFO", name]).as_items()[0].clone()
}

fn get_command_names(client: &mut Client) -> Vec<String> {
    client.call("COMMAND LIST").into_sorted().as_items().iter().map(|name| name.to_text().to_lowercase()).collect()
}

fn start_servers() -> [Server; 3] {
    [Server::start(""), Reference::Redis.start_server(""), Reference::Valkey.start_server("")]
}

#[test]
fn command_list_has_the_commands_of_redis_and_valkey() {
    const UNSUPPORTED_COMMANDS: &str = "vadd vcard vdim vemb vgetattr vinfo vismember vlinks vrandmember vrange vrem \
        vsetattr vsim cluster|migrateslots cluster|getslotmigrations cluster|cancelslotmigrations";
    let [names, redis_names, valkey_names] = start_servers().map(|server| get_command_names(&mut server.connect()));
    let mut missing_names = [redis_names, valkey_names].concat();
    missing_names.retain(|name| !names.contains(name) && !UNSUPPORTED_COMMANDS.split(' ').any(|it| it == name));
    assert_eq!(missing_names, [""; 0]);
}

#[test]
fn command_info_equals_reference() {
    let servers = start_servers();
    let [mut ternkv_client, mut redis_client, mut valkey_client] = servers.each_ref().map(Server::connect_resp3);
    let names = get_command_names(&mut ternkv_client);
    assert!(names.iter().any(|name| name == "config|get"), "subcommands are missing from {names:?}");

    let mut differences = Vec::new();
    for name in names {
        let actual = get_command_info(&mut ternkv_client, &name);
        let mut expected_entries =
            [&mut redis_client, &mut valkey_client].into_iter().map(|it| get_command_info(it, &name));
        let Some(expected) = expected_entries.find(|entry| *entry != Value::Null) else {
            if !is_redis_outdated() && !is_valkey_outdated() {
                differences.push(format!("{name}: neither Redis nor Valkey has this command"));
            }
            continue;
        };
        for (index, field) in COMPARED_FIELDS {
            let [mut actual, expected] =
                [&actual, &expected].map(|entry| entry.as_items()[index].clone().into_sorted());
            if let Value::Set(flags) = &mut actual {
                flags.retain(|flag| *flag != "+script_runner" || !is_redis_outdated());
            }
            if actual != expected {
                differences.push(format!("{name}, {field}: ternkv {actual}, reference {expected}"));
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

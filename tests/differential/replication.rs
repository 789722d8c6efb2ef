//! Replicates random writes of every type through a chain of servers while replication links are killed. All servers
//! must end with the same dataset.

use crate::families::{self, CommandFamily};
use crate::generator::CommandGenerator;
use crate::pair::has_argument;
use crate::runner::read_env_number;
use crate::support::{Dataset, Launcher, Server, encode_args};

const NON_DATA_FAMILIES: &[&str] = &["access", "connection", "lua_libraries"];
const FLAGS: &str = "--repl-diskless-sync-delay 0 --appendonly yes --appendfsync no --enable-debug-command yes";

fn start_server(implementation: &str, data_families: &[&CommandFamily]) -> Server {
    let flags = Vec::from_iter(data_families.iter().map(|family| family.flags)).join(" ") + " " + FLAGS;
    if implementation == "ternkv" {
        Launcher::for_ternkv(&flags)
    } else {
        Launcher::for_reference_server(implementation, &flags)
    }
    .start()
}

fn is_condition_option(argument: &[u8]) -> bool {
    ["NX", "XX", "FNX", "FXX"].iter().any(|condition| argument.eq_ignore_ascii_case(condition.as_bytes()))
}

fn assert_chain_replicates(implementations: &[&str]) {
    let mut data_families = families::get_all_except(NON_DATA_FAMILIES);
    data_families.retain(|family| implementations.iter().all(|it| family.reference.is_implemented_by(it)));
    let seed = read_env_number("DIFFERENTIAL_SEED", 1);
    let mut chain = Vec::from_iter(implementations.iter().map(|it| start_server(it, &data_families)));
    let (mut generator, mut rng) = (CommandGenerator::new(&data_families, seed), fastrand::Rng::with_seed(seed));
    let is_supported = |command: &Vec<Vec<u8>>| match command[0].to_ascii_uppercase().as_slice() {
        _ if implementations[0] == "REDIS_SERVER" && families::triggers_redis_bug(command) => false,
        // Valkey has no ACKED trim, and no way to delete an entry without changing `max-deleted-entry-id`.
        b"XADD" | b"XTRIM" if implementations[1] == "VALKEY_SERVER" && has_argument(command, "ACKED") => false,
        // Valkey strips NX, XX, FNX and FXX from the command that it propagates, even if one of them is the key.
        b"HSETEX"
            if implementations[0] == "VALKEY_SERVER" && command.get(1).is_some_and(|key| is_condition_option(key)) =>
        {
            false
        }
        b"XNACK" => !implementations.contains(&"VALKEY_SERVER"),
        // Redis and Valkey do not propagate a BITFIELD that extends its string and then fails.
        b"BITFIELD" => implementations[0] == "ternkv" || !has_argument(command, "FAIL"),
        // Valkey intermittently drops the rest of a pipeline after a blocking command.
        [b'B', b'L' | b'R' | b'Z', ..] | b"XREAD" => implementations[0] != "VALKEY_SERVER",
        // Valkey allows a group's `entries-read` to exceed `entries-added`. Redis does not.
        _ if implementations[0] == "VALKEY_SERVER" => !has_argument(command, "ENTRIESREAD"),
        _ => true,
    };
    let mut client = chain[0].connect();
    chain.windows(2).for_each(|pair| pair[1].replicate_from(&pair[0]));
    for round in 0..read_env_number("DIFFERENTIAL_COMMANDS", 20_000) / 1000 {
        for _ in 0..50 {
            let commands = Vec::from_iter(generator.generate_pipeline().into_iter().filter(is_supported));
            client.send_raw(commands.iter().flat_map(|command| encode_args(command)).collect::<Vec<_>>());
            client.read_replies(commands.len());
            if round % 5 == 1 && rng.u8(..20) == 0 {
                let client_type = ["master", "replica"][rng.usize(..2)];
                chain[rng.usize(..chain.len())].connect().call(&format!("CLIENT KILL TYPE {client_type}"));
            }
        }
        client.call("DISCARD");
        // A short run may have no random kill.
        if round == 0 {
            client.call("CLIENT KILL TYPE replica");
        }
        if round % 10 == 4 {
            let mut replica = chain[1].connect();
            replica.run_commands(&["REPLICAOF NO ONE", "SET stray 1"]);
            chain[1].replicate_from(&chain[0]);
        }
        chain.windows(2).for_each(|pair| pair[1].wait_for_sync_with(&pair[0]));
        let expected = Dataset::from_server(&chain[0]);
        for (replica, implementation) in chain.iter().zip(implementations).skip(1) {
            Dataset::from_server(replica).assert_equals(&expected, &format!("{implementation} in round {round}"));
        }
    }
    assert!(client.get_stat("sync_partial_ok") > 0);
    if implementations[0] == "ternkv" {
        let expected = Dataset::from_server(&chain[0]);
        chain[0].restart("");
        Dataset::from_server(&chain[0]).assert_equals(&expected, "the AOF");
    }
}

#[test]
fn ternkv_replicates_to_ternkv() {
    assert_chain_replicates(&["ternkv", "ternkv", "ternkv"]);
}

#[test]
fn ternkv_replicates_to_redis() {
    assert_chain_replicates(&["ternkv", "REDIS_SERVER"]);
}

#[test]
fn ternkv_replicates_to_valkey() {
    assert_chain_replicates(&["ternkv", "VALKEY_SERVER"]);
}

#[test]
fn redis_replicates_to_ternkv() {
    assert_chain_replicates(&["REDIS_SERVER", "ternkv"]);
}

#[test]
fn valkey_replicates_to_ternkv() {
    assert_chain_replicates(&["VALKEY_SERVER", "ternkv"]);
}

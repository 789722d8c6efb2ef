//! The files and full syncs that only Redis 8.12 and Valkey 9.2 produce: backups, blessed keys, hash templates,
//! compressed files and forkless full syncs.

use crate::support::{Dataset, Launcher, Server, wait_until};

/// Hashes that Redis stores with each combination of a listpack or an array for the field names and for the values.
const TEMPLATE_HASH_COMMANDS: &[&str] = &[
    "HIMPORT PREPARE short a b",
    "HIMPORT PREPARE long a bbbbbbbbbbbb",
    "HIMPORT SET h0 short 1 x",
    "HIMPORT SET h1 short 1 xxxxxxxxxxxx",
    "HIMPORT SET h2 long 1 x",
    "HIMPORT SET h3 long 1 xxxxxxxxxxxx",
];

fn start_redis(flags: &str) -> Server {
    Launcher::for_reference_server("REDIS_SERVER", flags).start()
}

#[test]
#[ignore = "requires Redis 8.12"]
fn backup_of_either_server_restores_on_the_other() {
    let start_functions: [fn(&str) -> Server; 2] = [start_redis, Server::start];
    for (source_index, appendonly) in [(0, "no"), (0, "yes"), (1, "no"), (1, "yes")] {
        let flags = format!("--appendonly {appendonly} --hash-max-listpack-value 10");
        let source = start_functions[source_index](&flags);
        let mut client = source.connect();
        client.run_commands(TEMPLATE_HASH_COMMANDS);
        client.run_commands(&["SELECT 3", "SET a 1 EX 100000", "BLESS SET a NO-EVICT", "SET b 1", "BACKUP START"]);
        wait_until("the snapshot is complete", || client.call("BACKUP LIST").as_items().len() == 1);
        client.run_commands(TEMPLATE_HASH_COMMANDS);
        client.run_commands(&["BLESS SET h0 NO-EVICT", "BACKUP SEAL"]);
        let manifest_path = client.call("BACKUP LIST").as_items()[2].to_text();
        let target = start_functions[1 - source_index](&format!("{flags} --preload-file aof:{manifest_path}"));
        Dataset::from_server(&target).assert_equals(&Dataset::from_server(&source), &flags);
        let commands = ["SELECT 3", "BLESS GET a", "BLESS GET b", "BLESS GET h0"];
        assert_eq!(target.connect().call_pipeline(&commands), "[+OK, ['NO-EVICT'], [], ['NO-EVICT']]");
    }
}

#[test]
#[ignore = "requires Redis 8.12"]
fn template_hashes_load_from_full_syncs_and_payloads() {
    let (primary, replica, target) =
        (start_redis("--hash-max-listpack-value 10"), Server::start(""), Server::start(""));
    let mut client = primary.connect();
    client.run_commands(TEMPLATE_HASH_COMMANDS);
    replica.replicate_from(&primary);
    let type_tags = ["h0", "h1", "h2", "h3"].map(|key| {
        let payload = client.call_args(&["DUMP", key]);
        assert_eq!(target.connect().call_args(&[b"RESTORE", key.as_bytes(), b"0", payload.as_bytes()]), "+OK");
        payload.as_bytes()[0]
    });
    assert!(type_tags.contains(&29) && type_tags.contains(&31), "{type_tags:?}");
    for server in [replica, target] {
        Dataset::from_server(&server).assert_equals(&Dataset::from_server(&primary), "template hashes");
    }
}

#[test]
#[ignore = "requires Valkey 9.2"]
fn compressed_aof_base_file_loads() {
    let valkey = Launcher::for_reference_server("VALKEY_SERVER", "--appendonly yes --rdbcompression lz4").start();
    let mut client = valkey.connect();
    let commands = Vec::from_iter((0..5000).map(|number| format!("SET key:{number} {number:0>100}")));
    client.run_commands(&commands);
    client.run_commands(&["BGREWRITEAOF", "SET late 1"]);
    client.wait_for_stat("aof_rewrite_in_progress", 0);
    let base_file = std::fs::read(valkey.get_path("appendonlydir/appendonly.aof.2.base.rdb")).unwrap();
    assert!(base_file.starts_with(b"VCS"));
    let manifest_path = valkey.get_path("appendonlydir/appendonly.aof.manifest");
    let server = Server::start(&format!("--preload-file aof:{}", manifest_path.display()));
    Dataset::from_server(&server).assert_equals(&Dataset::from_server(&valkey), "compressed base file");
}

#[test]
#[ignore = "requires Valkey 9.2"]
fn valkey_does_not_send_a_forkless_full_sync_to_ternkv() {
    let flags = "--forkless-infrastructure-enabled yes --forkless-policy prefer-forkless --repl-diskless-sync yes";
    let (primary, replica) = (Launcher::for_reference_server("VALKEY_SERVER", flags).start(), Server::start(""));
    primary.connect().run_commands(&["CONFIG SET repl-diskless-sync-delay 0", "SET k v"]);
    replica.replicate_from(&primary);
    primary.wait_for_log("replica does not support inline replication");
    assert_eq!(replica.connect().call("GET k"), "'v'");
}

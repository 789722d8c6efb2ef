//! Starts ternkv in data directories written by the reference servers, Redis and Valkey. Given an RDB file and an AOF,
//! ternkv must never load the older one.

use std::fs;
use std::path::Path;

use crate::support::{Dataset, Launcher, Server, wait_for_value};

const REFERENCE_SERVER_ENV_VARS: [&str; 2] = ["REDIS_SERVER", "VALKEY_SERVER"];
const WRITE_COMMANDS: &[&str] = &[
    "SET counter 1 EX 100000",
    "INCRBYFLOAT counter 0.5",
    "RPUSH list a b c",
    "HSET hash a 1 b 2",
    "SADD set 1 2 x",
    "ZADD sorted 1.5 a",
    "PFADD visitors a b",
    "PFCOUNT visitors",
    "XADD stream * field value",
    "XGROUP CREATE stream group 0",
    "XREADGROUP GROUP group reader STREAMS stream >",
    "FUNCTION LOAD \"#!lua name=library\nredis.register_function('f', function() end)\"",
];

/// Runs the `; `-separated `steps` on a reference server that has data of every type. The last step is a SHUTDOWN
/// command or `kill`. Returns the stopped server and its final dataset.
fn run_reference_server(env_var: &str, flags: &str, steps: &str) -> (Server, Dataset) {
    // With `appendfsync everysec`, a reference server postpones its AOF writes during an fsync, and a kill would lose
    // them.
    let mut reference_server =
        Launcher::for_reference_server(env_var, &format!("--save '3600 1' --appendfsync no {flags}")).start();
    let (mut client, (steps, last_step)) = (reference_server.connect(), steps.rsplit_once("; ").unwrap());
    client.run_commands(WRITE_COMMANDS);
    for step in steps.split("; ") {
        client.run_commands(&[step]);
        client.wait_for_stat("aof_rewrite_in_progress", 0);
    }
    let dataset = Dataset::from_server(&reference_server);
    if last_step == "kill" {
        reference_server.kill();
    } else {
        client.send_commands(&[last_step]);
        assert!(reference_server.wait_for_exit().success());
    }
    (reference_server, dataset)
}

/// Copies the files and directories in `names` from `reference_server` to `destination`, with new modification times.
fn copy_files(reference_server: &Server, names: [&str; 2], destination: &Path) {
    fs::create_dir(destination.join("appendonlydir")).unwrap();
    for name in names {
        let file_names = fs::read_dir(reference_server.get_path(name))
            .map(|entries| entries.map(|entry| entry.unwrap().file_name()));
        let paths = file_names.map_or(vec![name.into()], |files| files.map(|it| Path::new(name).join(it)).collect());
        for path in paths {
            fs::copy(reference_server.get_path("").join(&path), destination.join(path)).unwrap();
        }
    }
}

/// A part of the startup error that asks the operator to remove either the RDB file or the AOF.
const AMBIGUOUS_DATA_FILES_ERROR: &str = "out of `dir`";

/// Returns the dataset that ternkv loads from `directory`, or `None` if startup fails because it cannot determine which
/// file is newer.
fn load_directory(directory: &Path, appendonly: &str) -> Option<Dataset> {
    let mut server = Server::start("");
    server.wait_for_log("Ready to accept connections tcp");
    server.respawn(&format!("--dir {} --appendonly {appendonly}", directory.display()));
    let has_started = wait_for_value("startup succeeds or fails", || match server.read_output() {
        output if output.contains(AMBIGUOUS_DATA_FILES_ERROR) => Some(false),
        output => (output.matches("Ready to accept connections tcp").count() == 2).then_some(true),
    });
    has_started.then(|| Dataset::from_server(&server))
}

#[test]
fn directory_of_a_reference_server_with_aof_enabled_loads() {
    for env_var in REFERENCE_SERVER_ENV_VARS {
        for (steps, must_load_after_copy) in [
            ("SET key new; SHUTDOWN", true),
            ("SET key new; SAVE; kill", true),
            ("SET key old; SAVE; SET key new; HSET hash a 2; kill", false),
            ("SET key old; SAVE; SET key new; SHUTDOWN NOSAVE", false),
            ("SET key old; SAVE; SET key new; BGREWRITEAOF; DEL list; kill", false),
            ("BGREWRITEAOF; SET key old; SAVE; DEL key; LPOP list; kill", false),
        ] {
            let (reference_server, expected) = run_reference_server(env_var, "--appendonly yes", steps);
            let directory_copy = tempfile::tempdir().unwrap();
            copy_files(&reference_server, ["dump.rdb", "appendonlydir"], directory_copy.path());
            let context = format!("{env_var}: {steps}");
            load_directory(&reference_server.get_path(""), "yes").expect(&context).assert_equals(&expected, &context);
            // For a copy made in the same second as the RDB save, the modification times do not show which file is newer.
            match load_directory(directory_copy.path(), "yes") {
                Some(dataset) => dataset.assert_equals(&expected, &context),
                None => assert!(!must_load_after_copy, "{context}"),
            }
        }
    }
}

#[test]
fn stale_aof_is_never_loaded() {
    for env_var in REFERENCE_SERVER_ENV_VARS {
        for (flags, steps) in [
            ("--appendonly no", "SET key old; BGREWRITEAOF; SET key new; SHUTDOWN"),
            ("--appendonly no --aof-use-rdb-preamble no", "SET key old; BGREWRITEAOF; SET key new; SHUTDOWN"),
            ("--appendonly yes", "SET key old; CONFIG SET appendonly no; SET key new; SHUTDOWN"),
            ("--appendonly yes", "SET key old; CONFIG SET appendonly no; SET key new; SAVE; kill"),
        ] {
            let (reference_server, expected) = run_reference_server(env_var, flags, steps);
            let context = format!("{env_var} {flags}: {steps}");
            let directory_copies = [["dump.rdb", "appendonlydir"], ["appendonlydir", "dump.rdb"]].map(|names| {
                let directory_copy = tempfile::tempdir().unwrap();
                copy_files(&reference_server, names, directory_copy.path());
                directory_copy
            });
            for directory in [directory_copies[0].path(), directory_copies[1].path(), &reference_server.get_path("")] {
                let rdb_bytes = fs::read(directory.join("dump.rdb")).unwrap();
                for appendonly in ["no", "yes"] {
                    load_directory(directory, appendonly).inspect(|dataset| dataset.assert_equals(&expected, &context));
                }
                assert!(fs::read(directory.join("dump.rdb")).unwrap() == rdb_bytes);
            }
        }
    }
}

//! Each data file in `tests/fixtures` holds the result of the command lists in that directory. Every version must load
//! these files, so they are never regenerated: a format change adds a file.

mod support;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use support::{Dataset, Launcher, Server};

const EVERY_TYPE_COMMANDS: &str = include_str!("fixtures/every-type.txt");
const FIELD_TTL_COMMANDS: &str = include_str!("fixtures/field-deadlines.txt");

fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn copy_recursively(source: &Path, destination: &Path) {
    if source.is_file() {
        fs::copy(source, destination).unwrap();
        return;
    }
    fs::create_dir_all(destination).unwrap();
    for entry in source.read_dir().unwrap().map(Result::unwrap) {
        copy_recursively(&entry.path(), &destination.join(entry.file_name()));
    }
}

#[test]
fn files_from_earlier_versions_load() {
    let ternkv_files = ["ternkv-11.rdb", "ternkv-12.rdb", "ternkv-aof"];
    // `redis-17-templates.rdb` was written with `hash-min-template-entries 1`.
    let reference_server_files = [
        "redis-14.rdb",
        "redis-17.rdb",
        "redis-17-templates.rdb",
        "valkey-80.rdb",
        "valkey-81.rdb",
        "valkey-81-lz4.rdb",
        "valkey-81-zstd.rdb",
    ];
    for name in ternkv_files.into_iter().chain(reference_server_files) {
        let (baseline_server, launcher, source) =
            (Server::start(""), Launcher::for_ternkv("--appendonly yes"), get_fixture_path(name));
        let commands =
            EVERY_TYPE_COMMANDS.lines().chain(FIELD_TTL_COMMANDS.lines().filter(|_| name != "ternkv-11.rdb"));
        baseline_server.connect().run_commands(&Vec::from_iter(commands));
        copy_recursively(&source, &launcher.get_path(if source.is_dir() { "appendonlydir" } else { "dump.rdb" }));
        Dataset::from_server(&launcher.start()).assert_equals(&Dataset::from_server(&baseline_server), name);
    }
}

/// Commit 50bd7af wrote this directory with default settings, and was stopped with SHUTDOWN. The RDB file, the AOF base
/// and a RESTORE payload in the incremental file each contain a listpack whose back-length (an entry's trailing length
/// field) has the minimal encoding.
#[test]
fn data_directory_from_commit_50bd7af_loads_completely() {
    let extra_commands = include_str!("fixtures/ternkv-50bd7af.txt").lines().filter(|&line| line != "BGREWRITEAOF");
    let commands =
        EVERY_TYPE_COMMANDS.lines().chain(FIELD_TTL_COMMANDS.lines()).chain(extra_commands).map(|line| match line {
            "RESTORE restored 0 {DUMP large}" => "COPY large restored".to_owned(),
            _ => line.replace("{newline}", "\n").replace("{16378 bytes}", &"x".repeat(16_378)),
        });
    let baseline_server = Server::start("");
    baseline_server.connect().run_commands(&Vec::from_iter(commands));
    let expected = Dataset::from_server(&baseline_server);
    for flags in ["yes --io-threads 1", "yes --io-threads 3", "no --io-threads 1", "no --io-threads 3"] {
        let launcher = Launcher::for_ternkv(&format!("--enable-debug-command yes --appendonly {flags}"));
        copy_recursively(&get_fixture_path("ternkv-50bd7af"), &launcher.get_path(""));
        // Git does not store modification times, and startup compares the AOF's modification time with the timestamp in
        // the RDB file.
        for file in launcher.get_path("appendonlydir").read_dir().unwrap().map(Result::unwrap) {
            File::open(file.path())
                .unwrap()
                .set_modified(UNIX_EPOCH + Duration::from_millis(1_799_433_530_558))
                .unwrap();
        }
        let server = launcher.start();
        Dataset::from_server(&server).assert_equals(&expected, flags);
        let mut client = server.connect();
        client.run_commands(&["DEBUG RELOAD", "SELECT 15"]);
        Dataset::from_server(&server).assert_equals(&expected, "after DEBUG RELOAD");
        let groups = client.call("XINFO GROUPS lagging");
        assert_eq!(["entries-read", "lag"].map(|name| groups.as_items()[0].get_field(name)), [":1", ":0"]);
    }
}

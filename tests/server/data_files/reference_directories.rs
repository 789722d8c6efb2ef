//! Startup in the data directory of a reference server (Redis or Valkey) that has both an RDB file and an AOF. The
//! files are synthesized, so that their timestamps are exact; `tests/differential/data_directories.rs` uses the files
//! of real servers.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use tempfile::TempDir;

use crate::support::{Launcher, Server, encode_command};

/// The Unix time, in seconds, that all other times are relative to.
const BASE_TIME_SECS: u64 = 1_700_000_000;
const MANIFEST_PATH: &str = "appendonlydir/appendonly.aof.manifest";
const BASE_AOF_PATH: &str = "appendonlydir/appendonly.aof.1.base.rdb";
const INCR_AOF_PATH: &str = "appendonlydir/appendonly.aof.1.incr.aof";

/// The name, content and modification time in milliseconds of each file.
#[derive(Clone, Default)]
struct DataDirectory(Vec<(&'static str, Vec<u8>, i64)>);

/// Encodes an RDB file of string keys, created at `time_ms`, with no checksum.
fn encode_snapshot(time_ms: i64, pairs: &[(&str, &str)]) -> Vec<u8> {
    let encode_string = |text: &str| [&[text.len() as u8], text.as_bytes()].concat();
    let ctime = (BASE_TIME_SECS as i64 + time_ms / 1000).to_string();
    let mut bytes = [&b"REDIS0009\xfa"[..], &encode_string("ctime"), &encode_string(&ctime)].concat();
    pairs.iter().for_each(|(key, value)| bytes.extend([vec![0], encode_string(key), encode_string(value)].concat()));
    [bytes, vec![0xff], vec![0; 8]].concat()
}

fn encode_commands(commands: &[&str]) -> Vec<u8> {
    commands.iter().flat_map(|command| encode_command(command)).collect()
}

impl DataDirectory {
    fn add_file(mut self, name: &'static str, bytes: Vec<u8>, time_ms: i64) -> Self {
        self.0.retain(|(existing_name, ..)| *existing_name != name);
        self.0.push((name, bytes, time_ms));
        self
    }

    fn add_rdb(self, time_ms: i64, pairs: &[(&str, &str)]) -> Self {
        self.add_file("dump.rdb", encode_snapshot(time_ms, pairs), time_ms + 5)
    }

    /// Adds the files that BGREWRITEAOF writes with `appendonly no`.
    fn add_base(self, time_ms: i64, pairs: &[(&str, &str)]) -> Self {
        let manifest = "file appendonly.aof.1.base.rdb seq 1 type b\n";
        self.add_file(BASE_AOF_PATH, encode_snapshot(time_ms, pairs), time_ms + 5).add_file(
            MANIFEST_PATH,
            manifest.into(),
            time_ms + 10,
        )
    }

    /// Adds an incremental AOF. `offsets` is appended to its line in the manifest.
    fn add_incremental(mut self, time_ms: i64, offsets: &str, commands: &[&str]) -> Self {
        let (_, manifest, _) = self.0.iter_mut().find(|(name, ..)| *name == MANIFEST_PATH).unwrap();
        manifest.extend(format!("file appendonly.aof.1.incr.aof seq 1 type i {offsets}\n").bytes());
        self.add_file(INCR_AOF_PATH, encode_commands(commands), time_ms)
    }

    fn add_legacy_aof(self, time_ms: i64, commands: &[&str]) -> Self {
        self.add_file("appendonly.aof", encode_commands(commands), time_ms)
    }

    /// Returns copies without the original modification times: two made a day later, in opposite file orders, and one
    /// with all times reset.
    fn make_copies(&self) -> [Self; 3] {
        let copy_with_mtimes = |start_ms: i64, step_ms: i64| {
            let mut files = self.0.clone();
            files.sort();
            files.iter_mut().zip(0..).for_each(|((.., time_ms), index)| *time_ms = start_ms + index * step_ms);
            Self(files)
        };
        [copy_with_mtimes(86_400_000, 3000), copy_with_mtimes(86_400_000, -3000), copy_with_mtimes(-86_400_000, 0)]
    }

    fn write_to_temp_dir(&self) -> TempDir {
        let directory = tempfile::tempdir().unwrap();
        for (name, bytes, time_ms) in &self.0 {
            let path = directory.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, bytes).unwrap();
            let mtime = UNIX_EPOCH + Duration::from_millis((BASE_TIME_SECS * 1000).strict_add_signed(*time_ms));
            File::open(path).unwrap().set_modified(mtime).unwrap();
        }
        directory
    }

    /// Asserts the reply to `MGET a b` after startup, and again after a kill and a restart.
    #[track_caller]
    fn assert_loads(&self, appendonly: &str, expected: &str) {
        let directory = self.write_to_temp_dir();
        let mut server = Server::start(&build_flags(&directory, appendonly));
        assert_eq!(server.connect().call("MGET a b"), expected);
        server.restart("--io-threads 3");
        assert_eq!(server.connect().call("MGET a b"), expected);
    }

    #[track_caller]
    fn assert_startup_fails(&self, appendonly: &str) {
        let directory = self.write_to_temp_dir();
        let files = read_tree(directory.path());
        let mut launcher = Launcher::for_ternkv(&build_flags(&directory, appendonly));
        assert!(!launcher.run_to_exit().success());
        let expected_hint =
            if appendonly == "yes" { "Move the other one out of `dir`" } else { "start with `--appendonly yes`" };
        assert!(launcher.read_output().contains(expected_hint));
        assert_eq!(read_tree(directory.path()), files);
    }
}

fn build_flags(directory: &TempDir, appendonly: &str) -> String {
    format!("--io-threads 1 --dir {} --save '3600 1' --appendonly {appendonly}", directory.path().display())
}

fn read_tree(directory: &Path) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    let mut tree = BTreeMap::new();
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        tree.extend(path.is_dir().then(|| read_tree(&path)).into_iter().flatten());
        tree.insert(path.clone(), fs::read(path).ok());
    }
    tree
}

const OLD_DATA: &[(&str, &str)] = &[("a", "old")];
const NEW_DATA: &[(&str, &str)] = &[("a", "new")];
const NEW_REPLY: &str = "['new', nil]";
/// The manifest offsets that Redis 8 writes for an open and for a closed incremental file. Other servers write neither.
const OPEN_FILE_OFFSETS: &str = "startoffset 0";
const CLOSED_FILE_OFFSETS: &str = "startoffset 0 endoffset 9";

#[test]
fn base_written_with_aof_disabled_is_ordered_by_its_ctime() {
    let stale_aof = DataDirectory::default().add_base(100, OLD_DATA).add_rdb(5000, NEW_DATA);
    let stale_rdb = DataDirectory::default().add_rdb(100, OLD_DATA).add_base(5000, NEW_DATA);
    for directory in stale_aof.make_copies().into_iter().chain([stale_aof]) {
        directory.assert_loads("yes", NEW_REPLY);
        directory.assert_loads("no", NEW_REPLY);
    }
    for directory in stale_rdb.make_copies().into_iter().chain([stale_rdb]) {
        directory.assert_loads("yes", NEW_REPLY);
        directory.assert_startup_fails("no");
    }
}

#[test]
fn different_snapshots_from_the_same_second_are_rejected() {
    let stale_aof = DataDirectory::default().add_base(100, OLD_DATA).add_rdb(500, NEW_DATA);
    stale_aof.assert_startup_fails("yes");
    stale_aof.assert_loads("no", NEW_REPLY);
    let stale_rdb = DataDirectory::default().add_rdb(100, OLD_DATA).add_base(500, NEW_DATA);
    for directory in stale_aof.make_copies().into_iter().chain(stale_rdb.make_copies()).chain([stale_rdb]) {
        directory.assert_startup_fails("yes");
        directory.assert_startup_fails("no");
    }
}

#[test]
fn disabled_aof_is_never_preferred_to_a_later_rdb() {
    let empty_base = DataDirectory::default().add_base(0, &[]);
    let stale_aofs = [
        empty_base.clone().add_incremental(2100, CLOSED_FILE_OFFSETS, &["SET a old"]),
        empty_base.clone().add_incremental(2100, OPEN_FILE_OFFSETS, &["SET a old"]),
        empty_base.add_incremental(2100, "", &["SET a old"]),
        DataDirectory::default().add_legacy_aof(2100, &["SET a old"]),
    ];
    for aof in stale_aofs {
        let directory = aof.add_rdb(9000, NEW_DATA);
        for appendonly in ["yes", "no"] {
            directory.assert_loads(appendonly, NEW_REPLY);
            directory.make_copies()[..2].iter().for_each(|copy| copy.assert_startup_fails(appendonly));
        }
        directory.make_copies()[2].assert_startup_fails("yes");
    }
}

#[test]
fn changes_within_a_second_of_disabling_the_aof_are_detected_by_replay() {
    for offsets in [CLOSED_FILE_OFFSETS, ""] {
        let aof = DataDirectory::default().add_base(0, &[]).add_incremental(2100, offsets, &["SET a old", "SET b old"]);
        for appendonly in ["yes", "no"] {
            aof.clone().add_rdb(2500, NEW_DATA).assert_loads(appendonly, NEW_REPLY);
            // After DEL b, and after FLUSHALL, the data equals an earlier state of the AOF.
            aof.clone().add_rdb(2500, OLD_DATA).assert_startup_fails(appendonly);
            aof.clone().add_rdb(2500, &[]).assert_startup_fails(appendonly);
        }
        aof.add_rdb(9000, &[]).assert_startup_fails("yes");
    }
}

#[test]
fn directory_of_a_killed_aof_server_loads_with_or_without_its_mtimes() {
    let commands = ["SET b 1", "SET a first", "MULTI", "SET a old", "DEL b", "EXEC", "SET b 2", "SET a new", "DEL b"];
    let empty_base = DataDirectory::default().add_base(0, &[]);
    let aofs = [
        empty_base.clone().add_incremental(9000, OPEN_FILE_OFFSETS, &commands),
        empty_base.clone().add_incremental(3500, OPEN_FILE_OFFSETS, &commands),
        empty_base.add_incremental(3500, "", &commands),
        DataDirectory::default().add_legacy_aof(9000, &commands),
    ];
    for aof in aofs {
        let directory = aof.add_rdb(3100, OLD_DATA);
        for directory in directory.make_copies().into_iter().take(2).chain([directory]) {
            directory.assert_loads("yes", NEW_REPLY);
            directory.assert_startup_fails("no");
        }
    }
    let rewritten_directory = DataDirectory::default().add_rdb(100, OLD_DATA).add_base(500, &[("b", "1")]);
    rewritten_directory.add_incremental(700, OPEN_FILE_OFFSETS, &["SET a new", "DEL b"]).assert_loads("yes", NEW_REPLY);
    DataDirectory::default().add_rdb(100, OLD_DATA).add_legacy_aof(9000, &["SET a new"]).assert_loads("yes", NEW_REPLY);
}

#[test]
fn directory_of_a_stopped_aof_server_loads_with_or_without_its_mtimes() {
    for (offsets, rdb_time_ms) in [(CLOSED_FILE_OFFSETS, 2500), ("", 9000)] {
        let aof = DataDirectory::default().add_base(0, OLD_DATA).add_incremental(2100, offsets, &["SET a new"]);
        let directory = aof.add_rdb(rdb_time_ms, NEW_DATA);
        for directory in directory.make_copies().into_iter().chain([directory]) {
            directory.assert_loads("yes", NEW_REPLY);
            directory.assert_loads("no", NEW_REPLY);
        }
    }
}

#[test]
fn legacy_aof_next_to_the_aof_directory_must_be_older() {
    let directory = DataDirectory::default().add_base(5000, OLD_DATA).add_incremental(5100, "", &["SET a new"]);
    directory.clone().add_legacy_aof(100, &["SET a stale"]).assert_loads("yes", NEW_REPLY);
    let downgraded_directory = directory.add_rdb(7000, NEW_DATA).add_legacy_aof(9000, &["SET a newest"]);
    downgraded_directory.assert_startup_fails("yes");
    downgraded_directory.assert_startup_fails("no");
}

#[test]
fn empty_aof_that_would_override_an_rdb_is_rejected() {
    DataDirectory::default()
        .add_rdb(100, OLD_DATA)
        .add_base(5000, &[])
        .add_incremental(5000, OPEN_FILE_OFFSETS, &[])
        .assert_startup_fails("yes");
}

#[test]
fn corrupt_rdb_leaves_the_directory_unchanged() {
    let directory = DataDirectory::default().add_file("dump.rdb", b"REDIS0009\xfa".into(), 0).write_to_temp_dir();
    let files = read_tree(directory.path());
    assert!(!Launcher::for_ternkv(&build_flags(&directory, "yes")).run_to_exit().success());
    assert_eq!(read_tree(directory.path()), files);
}

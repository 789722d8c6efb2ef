//! Tests of the settings through their public interfaces: files, command-line flags and CONFIG SET.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::network::BindAddress;
use super::registry::iter_settings;
use super::*;
use crate::protocol::quoting;

fn load_from_arguments(arguments: &[&str]) -> Result<Config, String> {
    match CommandLine::parse(arguments.iter().map(Into::into)).map_err(|error| error.to_string())? {
        CommandLine::Serve(config) => Ok(config),
        other => panic!("expected CommandLine::Serve, got {other:?}"),
    }
}

/// Writes `files` to a temporary directory and loads the first. `DIR` is a placeholder for that directory in contents
/// and errors.
fn load_from_files(files: &[(&str, &str)], flags: &[&str]) -> Result<Config, String> {
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path().to_str().unwrap();
    for (name, contents) in files {
        fs::write(directory.path().join(name), contents.replace("DIR", root)).unwrap();
    }
    let path = format!("{root}/{}", files[0].0);
    let mut config = load_from_arguments(&[&[&*path], flags].concat()).map_err(|error| error.replace(root, "DIR"))?;
    assert_eq!(config.file.take(), Some(path.into()));
    Ok(config)
}

fn load_from_conf(text: &str) -> Result<Config, String> {
    load_from_files(&[("redis.conf", text)], &[])
}

fn load_from_toml(text: &str) -> Result<Config, String> {
    load_from_files(&[("config.toml", text)], &[])
}

fn get_value(config: &Config, name: &str) -> String {
    String::from_utf8(config.iter_values().find(|(candidate, _)| *candidate == name).unwrap().1).unwrap()
}

#[track_caller]
fn assert_rejected(result: Result<Config, String>, expected: &str) {
    let error = result.unwrap_err();
    assert!(error.contains(expected), "{error:?} does not contain {expected:?}");
    assert!(!error.contains("hunter2") && !error.contains('\n'), "{error:?}");
}

#[test]
fn names_are_unique_and_lower_case() {
    let mut seen_names = HashSet::new();
    for name in iter_settings().flat_map(Setting::names) {
        assert!(seen_names.insert(name), "{name} is declared twice; is it still in unsupported.rs?");
        assert_eq!(name, name.to_ascii_lowercase());
    }
}

#[test]
fn config_get_values_round_trip() {
    let defaults = Config::default();
    for (name, value) in defaults.iter_values() {
        let config = load_from_arguments(&[&format!("--{name}"), str::from_utf8(&value).unwrap()]).unwrap();
        assert_eq!(config.format_non_default_settings(), [""; 0]);
    }
    assert!(Path::new(&get_value(&defaults, "dir")).is_absolute());
}

#[test]
fn bundled_config_file_has_defaults_and_valid_examples() {
    let bundled_text = include_str!("../../config.toml");
    assert_eq!(load_from_toml(bundled_text).unwrap(), Config::default());
    let examples: Vec<_> =
        bundled_text.lines().filter_map(|line| line.strip_prefix("# ")).filter(|line| line.contains(" = ")).collect();
    assert_eq!(load_from_toml(&examples.join("\n")).unwrap().format_non_default_settings().len(), examples.len());
}

#[test]
fn flags_redis_conf_and_toml_produce_equal_configs() {
    let flags = "--port 7000 --bind * -::1 --daemonize yes --proto-max-bulk-len 2gb --io-threads 4 \
                 --io-threads-cpulist 0-4:2,7 --unixsocketperm 770 --loglevel warning";
    let expected = load_from_arguments(&flags.split(' ').collect::<Vec<_>>()).unwrap();
    assert_eq!((expected.port, expected.daemonize, expected.proto_max_bulk_len), (7000, true, 2 << 30));
    assert_eq!((expected.io_threads, expected.unixsocketperm), (IoThreads::Count(4), 0o770));
    assert_eq!(expected.io_threads_cpulist, [0, 2, 4, 7]);
    assert_eq!(expected.bind[1], BindAddress { host: "::1".into(), is_optional: true });

    let redis_conf = "\u{feff}# it's a comment\r\n\r\n  PORT\t1\r\nport 7000 \r\nbind * -::1\r\nDaemonize YES\r\n\
                proto-max-bulk-len 2GB\r\nio-threads '4'\r\nio-threads-cpulist 0,2,4,7\r\nunixsocketperm 0770\r\n\
                loglevel \"Warning\"";
    assert_eq!(load_from_conf(redis_conf).unwrap(), expected);
    let native_toml = "\u{feff}port = 7_000\r\nbind = ['*', '-::1']\r\ndaemonize = true\r\nproto-max-bulk-len = 2147483648\r\n\
                   io-threads = 4\r\nio-threads-cpulist = [0, 2, 4, 7]\r\nunixsocketperm = 0o770\r\nloglevel = 'warning'";
    assert_eq!(load_from_toml(native_toml).unwrap(), expected);
    let redis_style_toml = "Port = '7000'\nbind = '* -::1'\ndaemonize = 'yes'\nproto-max-bulk-len = '2gb'\nio-threads = '4'\n\
                    io-threads-cpulist = '0-4:2,7'\nunixsocketperm = 770\nloglevel = 'warning'";
    assert_eq!(load_from_toml(redis_style_toml).unwrap(), expected);
}

#[test]
fn quoting_matches_redis() {
    for (input, expected) in [
        (r#""a b\x41\n\"\\\xZ""#, "a bA\n\"\\xZ"),
        (r"'a\n\'b'", r"a\n'b"),
        (r#"ab"c d""#, "abc d"),
        (r#""\xc3\xa9""#, "é"),
        ("#x\\", "#x\\"),
        ("''", ""),
    ] {
        assert_eq!(load_from_conf(&format!("requirepass {input}")).unwrap().requirepass, expected.as_bytes());
    }
}

#[test]
fn save_without_arguments_clears_save_points() {
    assert_eq!(load_from_conf("save 60 1\nSAVE \r\n").unwrap().save, []);
}

#[test]
fn flag_parsing_matches_redis() {
    let flags = ["--port", "2", "--save", "--requirepass", "--help", "--hz 20", "--timeout=5", "--PORT", "3"];
    let config = load_from_files(&[("redis.conf", "port 1\nsave 60 1\nmaxclients 9")], &flags).unwrap();
    assert_eq!((config.port, config.hz, config.timeout, config.maxclients), (3, 20, 5, 9));
    assert_eq!(config.requirepass, b"--help");
    assert_rejected(load_from_arguments(&["--port"]), "command line: 'port' requires a value");
    assert_rejected(load_from_arguments(&["a.conf", "b.conf"]), "at most one configuration file");
    assert_rejected(load_from_arguments(&["/no/such.conf"]), "cannot read \"/no/such.conf\"");
}

#[test]
fn errors_include_source_location_and_omit_secrets() {
    for (text, expected) in [
        ("\nmaxclient 5", "DIR/redis.conf:2: unknown setting 'maxclient'; the nearest valid name is 'maxclients'"),
        ("port 70000", ":1: invalid value for 'port': argument must be between 0 and 65535 inclusive"),
        ("requirepass=hunter2", "nearest valid name is 'requirepass'"),
        ("requirepass = hunter2", "'=' is for files whose name ends in .toml"),
        ("port 1 # one", "a comment must be on its own line"),
        ("requirepass \"hunter2", "unbalanced quotes"),
        ("requirepass \"hunter2\"x", "closing quote"),
        ("# first\rrequirepass hunter2\r", "CR alone"),
        ("p\0o\0r\0t\0", "UTF-8"),
        ("dir DIR/none", "No such file or directory"),
        ("io-threads 257", "'auto' or between 1 and 256"),
        ("io-threads-cpulist 0-99999999999", "below 1024"),
        ("unixsocketperm 778", "octal"),
        ("bind 10.0.0.1,10.0.0.2", "IP addresses"),
        ("rename-command hunter2", "expected a command and its new name"),
        ("cluster-enabled yes\ncluster-bus-port-protected-mode yes", ":2: cluster-bus-port-protected-mode needs"),
    ] {
        assert_rejected(load_from_conf(text), expected);
    }
    for (text, expected) in [
        (
            "hz = 5\nio_threads = 2",
            "config.toml:2: unknown setting 'io_threads'; the nearest valid name is 'io-threads'",
        ),
        ("\n\n[server]\nport = 1", "config.toml:3: 'server' is a table, but settings are flat"),
        ("[[server]]\nport = 1", "is a table"),
        ("tls.port = 1", "is a table"),
        ("hz = 5\nrequirepass = hunter2", "config.toml:2: not valid TOML"),
        ("hz = 5\nhz = 6", "config.toml:2: not valid TOML: duplicate key"),
        ("requirepass = false", "put its value in quotes"),
        ("hz = 1.0", "couldn't be parsed into an integer"),
    ] {
        assert_rejected(load_from_toml(text), expected);
    }
}

#[test]
fn includes_are_applied_in_directive_order() {
    let files = [
        ("main.conf", "port 1\ndir DIR\ninclude part*.conf\ninclude none*.conf\ninclude DIR/more.toml\nhz 7"),
        ("part2.conf", "port 3\nhz 5"),
        ("part1.conf", "port 2\ntimeout 4"),
        ("more.toml", "maxclients = 6"),
    ];
    let config = load_from_files(&files, &[]).unwrap();
    assert_eq!((config.port, config.timeout, config.maxclients, config.hz), (3, 4, 6, 7));
    assert_rejected(load_from_files(&[("a", "include DIR/b"), ("b", "\nhz x")], &[]), "DIR/b:2: invalid value");
    assert_rejected(load_from_conf("include DIR/redis.conf"), "circular include");
    assert_rejected(load_from_conf("\ninclude DIR/none"), "redis.conf:2: cannot read");
}

#[test]
fn renames_are_read_from_every_format() {
    let expected = [(b"FLUSHALL".to_vec(), Vec::new()), (b"keys".to_vec(), b"list keys".to_vec())];
    for config in [
        load_from_conf(
            "rename-command a b\nrename-command \"\"\nrename-command FLUSHALL \"\"\nrename-command keys 'list keys'",
        ),
        load_from_toml("rename-command = [['FLUSHALL', ''], ['keys', 'list keys']]"),
        load_from_toml("rename-command = ['FLUSHALL', '', 'keys', 'list keys']"),
        load_from_arguments(&["--rename-command", "FLUSHALL", "", "--rename-command keys 'list keys'"]),
    ] {
        assert_eq!(config.unwrap().renames, expected);
    }
}

#[test]
fn values_that_redis_or_valkey_accept_are_accepted() {
    for (name, input, expected) in [
        ("rdbcompression", "LZ4", "yes"),
        ("shutdown-on-sigterm", "failover safe nosave", "nosave safe failover"),
        ("cluster-replica-no-failover", "if-empty", "if-empty"),
        ("cluster-announce-human-nodename", "zürich-1", "zürich-1"),
        ("notify-keyspace-events", "Kb", "bK"),
        ("key-load-delay", "-5", "0"),
        ("maxmemory", "''", "0"),
        ("repl-backlog-ttl", "9223372036854775807", "2147483647"),
        ("cluster-slot-stats-enabled", "cpu net", "cpu net"),
        ("bind", "db.example -fe80::1%eth0", "db.example -fe80::1%eth0"),
    ] {
        assert_eq!(get_value(&load_from_conf(&format!("{name} {input}")).unwrap(), name), expected);
    }
}

#[test]
fn only_the_last_dir_must_exist() {
    load_from_files(&[("a", "dir /no/such/place")], &["--dir", "/"]).unwrap();
    assert_rejected(load_from_conf("dir /\ndir /no/such/place"), "redis.conf:2: invalid value for 'dir'");
}

#[test]
fn unsafe_unsupported_settings_are_rejected_unless_disabled() {
    assert_rejected(load_from_conf("tls-auth-clients-user CN"), "could lose data or weaken security");
    assert_rejected(load_from_toml("client-default-resp = 3"), "set it to \"2\"");
    load_from_conf("tls-auth-clients-user CN\ntls-auth-clients-user Off").unwrap();
    load_from_files(&[("a", "tls-auth-clients-user CN")], &["--tls-auth-clients-user", "off"]).unwrap();

    let mut config = Config::default();
    std::assert_matches!(config.set("tls-auth-clients-user", "CN"), Err(ConfigSetError::Invalid(_)));
    assert_eq!(get_value(&config, "tls-auth-clients-user"), "off");
}

#[test]
fn ignored_setting_value_is_returned_for_every_alias() {
    let mut config = Config::default();
    assert_eq!(get_value(&config, "replica-lazy-flush"), "no");
    config.set("SLAVE-lazy-flush", "yes").unwrap();
    assert_eq!([get_value(&config, "replica-lazy-flush"), get_value(&config, "slave-lazy-flush")], ["yes", "yes"]);
}

#[test]
fn config_set_returns_redis_errors_and_changes_nothing_on_failure() {
    let mut config = Config::default();
    for (name, value, reason) in [
        ("dynamic-hz", "1", "argument must be 'yes' or 'no'"),
        ("timeout", "+1", "argument couldn't be parsed into an integer"),
        ("maxclients", "0", "argument must be between 1 and 4294967295 inclusive"),
        ("proto-max-bulk-len", "1.5gb", "argument must be a memory value"),
        ("proto-max-bulk-len", "99999999999gb", "argument must be between 1048576 and 9223372036854775807 inclusive"),
        ("loglevel", "x", "argument(s) must be one of the following: debug, verbose, notice, warning, nothing"),
        ("bind", &"::1 ".repeat(17), "Too many bind addresses specified."),
    ] {
        assert_eq!(config.set(name, value), Err(ConfigSetError::Invalid(reason.to_owned())));
    }
    assert_eq!(config.set("databases", "1"), Err(ConfigSetError::Immutable));
    assert_eq!(config.set("include", "x"), Err(ConfigSetError::Unknown));
    assert_eq!(config.set("rename-command", ""), Err(ConfigSetError::Unknown));
    assert_eq!(config, Config::default());

    for (name, value, expected) in [("hz", "0", "1"), ("hz", "9999", "500"), ("proto-max-bulk-len", "2m", "2000000")] {
        config.set(name, value).unwrap();
        assert_eq!(get_value(&config, name), expected);
    }
    assert!(find_setting("DIR").unwrap().is_protected);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_value_is_rejected_or_round_trips(value in r"[-0-9:,*]{0,6}[kmgb ]{0,2}|\PC{0,8}") {
        let mut config = Config::default();
        for setting in settings::GROUPS.iter().flat_map(|group| group.settings) {
            if setting.parse_and_store(&mut config, &[value.clone().into()], false).is_ok() {
                let mut reparsed_config = config.clone();
                setting.parse_and_store(&mut reparsed_config, &[setting.format_value(&config)], false).unwrap();
                prop_assert_eq!(&reparsed_config, &config);
            }
        }
    }

    #[test]
    fn any_line_is_rejected_or_round_trips_through_quoting(line in r#"[a1xé\\"' ]{0,12}"#) {
        let args = quoting::split_args(line.as_bytes()).unwrap_or_default();
        prop_assert_eq!(quoting::split_args(&byte_codec::join_args(&args)), Ok(args));
    }
}

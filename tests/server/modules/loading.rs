//! The MODULE command, `loadmodule`, and module settings.

use super::{PROBE_MODULE, TALLY_MODULE, assert_replies, build_load_flags, get_module_stat};
use crate::support::{Launcher, Server, for_each_thread_mode, wait_until};

#[test]
fn module_command_is_disabled_by_default() {
    let server = Server::start("");
    let mut client = server.connect();
    for command in [
        format!("MODULE LOAD '{}'", *PROBE_MODULE),
        format!("MODULE LOADEX '{}'", *PROBE_MODULE),
        "MODULE UNLOAD a".into(),
    ] {
        client.call(&command).assert_starts_with("-ERR MODULE command not allowed. If the enable-module-command");
    }
    assert_eq!(client.call("MODULE LIST"), "[]");
}

#[test]
fn commands_are_registered_and_removed_with_their_module_within_a_pipeline() {
    for_each_thread_mode("--enable-module-command local", |server| {
        let (mut client, mut other_client) = (server.connect(), server.connect());
        let (load_command, command_count) =
            (format!("MODULE LOAD '{}' a", *PROBE_MODULE), client.call("COMMAND COUNT"));
        for _ in 0..3 {
            assert_eq!(client.call_pipeline(&[&load_command, "PROBE.KEYS"]), "[+OK, []]");
            let module_info = client.call("MODULE LIST").as_items()[0].clone();
            assert_eq!(
                [module_info.get_field("name"), module_info.get_field("ver"), module_info.get_field("args")],
                ["'probe'", ":7", "['a']"]
            );
            assert_eq!(client.call("COMMAND LIST FILTERBY MODULE probe").as_items().len(), 17);
            assert_eq!(other_client.call_pipeline(&["MULTI", "probe.keys"]), "[+OK, +QUEUED]");
            client.call_ok("MODULE UNLOAD probe");
            client.call("PROBE.KEYS").assert_starts_with("-ERR unknown command");
            other_client.call("EXEC").as_items()[0].assert_starts_with("-ERR unknown command");
            assert_eq!(client.call("COMMAND COUNT"), command_count);
        }
    });
}

#[test]
fn failed_load_reports_the_cause_and_leaves_nothing_registered() {
    let server = Server::start("--enable-module-command yes");
    let (mut client, probe_path) = (server.connect(), &*PROBE_MODULE);
    for (command, reason) in [
        ("LOAD ./missing.so".to_owned(), "missing.so"),
        (format!("LOAD '{probe_path}' fail"), "RedisModule_OnLoad returned an error"),
        (format!("LOADEX '{probe_path}' CONFIG probe.limit 13"), "RedisModule_OnLoad returned an error"),
        (format!("LOADEX '{probe_path}' CONFIG probe.other 1"), "unknown module setting 'probe.other'"),
        (format!("LOADEX '{probe_path}' CONFIG probe.limit"), "CONFIG name value"),
    ] {
        let reply = client.call(&format!("MODULE {command}")).to_string();
        assert!(reply.starts_with("-ERR Error loading the extension") && reply.contains(reason), "{reply}");
        // A callback that stayed registered would call into the unloaded library.
        assert_eq!(
            client.call_pipeline(&["RPUSH list a", "FLUSHALL", "MODULE LIST", "CONFIG GET probe.*"]),
            "[:1, +OK, [], []]"
        );
        assert_eq!(client.call_pipeline(&["COMMAND LIST FILTERBY PATTERN probe*", "INFO probe"]), "[[], '']");
    }
    server.wait_for_log("<probe> failing with 1 argument\\n");
    server.wait_for_log("Invalid value for module setting 'probe.limit': 13 is unlucky");

    client.call_ok(&format!("MODULE LOAD '{probe_path}'"));
    client.call(&format!("MODULE LOAD '{probe_path}'")).assert_starts_with("-ERR Error loading the extension");
    wait_until("cron has run", || get_module_stat(&mut client, "probe_crons") > 0);
    assert_eq!(get_module_stat(&mut client, "probe_fired"), 0);
    assert_replies(&mut client, &[("RPUSH list a", ":1"), ("PROBE.SEEN", "''")]);
}

#[test]
fn module_in_use_cannot_be_unloaded() {
    let server = Server::start(&format!("{} {}", build_load_flags(&PROBE_MODULE), build_load_flags(&TALLY_MODULE)));
    let mut client = server.connect();
    let mut assert_rejected = |commands: &[&str], reason: &str| {
        let reply = client.call_pipeline(commands).as_items().last().unwrap().to_string();
        assert!(reply.contains(reason), "{reply}");
    };
    assert_rejected(&["MODULE UNLOAD tally"], "data types");
    assert_rejected(&["MODULE UNLOAD nothing"], "no such module");
    assert_rejected(&["PROBE.CALL '' MODULE UNLOAD probe"], "not possible");
    assert_rejected(&["PROBE.TIMERS 1 100000", "MODULE UNLOAD probe"], "timer");
    assert_rejected(&["PROBE.STOP", "PROBE.HOLD 1", "MODULE UNLOAD probe"], "blocked clients");
}

#[test]
fn module_load_or_setting_error_aborts_startup() {
    for (flags, message) in [
        ("--loadmodule ./missing.so".to_owned(), "cannot load the module \"./missing.so\""),
        (
            format!("{} --probe.limt 5", build_load_flags(&PROBE_MODULE)),
            "no loaded module defines the setting 'probe.limt'",
        ),
        ("--probe.limit 5".to_owned(), "unknown setting 'probe.limit'"),
    ] {
        let mut launcher = Launcher::for_ternkv(&flags);
        assert!(!launcher.run_to_exit().success());
        assert!(launcher.read_output().contains(message), "{}", launcher.read_output());
    }
}

#[test]
fn module_and_server_settings_change_atomically() {
    let server = Server::start(&format!("{} --PROBE.limit 20", build_load_flags(&PROBE_MODULE)));
    let mut client = server.connect();
    for (pairs, reason) in [
        ("hz 20 probe.limit 13", "13 is unlucky"),
        ("hz 20 probe.limit 101", "argument must be between 0 and 100 inclusive"),
        ("probe.limit 1 hz x", "argument couldn't be parsed into an integer"),
        ("probe.limit 1 probe.limit 2", "duplicate parameter"),
    ] {
        assert!(client.call(&format!("CONFIG SET {pairs}")).to_string().ends_with(reason), "{pairs}");
        assert_eq!(client.call("CONFIG GET hz probe.*"), "['hz', '10', 'probe.limit', '20']");
    }
    assert_replies(
        &mut client,
        &[("CONFIG SET probe.limit 30 hz 20", "+OK"), ("CONFIG GET hz probe.*", "['hz', '20', 'probe.limit', '30']")],
    );
}

#[test]
fn rewritten_config_restores_modules_and_their_settings() {
    for name in ["redis.conf", "config.toml"] {
        let mut server = Launcher::for_ternkv("--enable-module-command yes").with_config_file(name, "").start();
        let mut client = server.connect();
        client.call_ok(&format!("MODULE LOADEX '{}' CONFIG probe.limit 42 ARGS 'two words' 7", *PROBE_MODULE));
        client.call_ok("CONFIG REWRITE");
        server.restart("");
        let mut client = server.connect();
        assert_eq!(client.get_config("probe.limit"), "42");
        assert_eq!(client.call("MODULE LIST").as_items()[0].get_field("args"), "['two words', '7']");
        assert_eq!(client.call_pipeline(&["MODULE UNLOAD probe", "CONFIG REWRITE"]), "[+OK, +OK]");
        server.restart("");
        assert_eq!(server.connect().call("MODULE LIST"), "[]");
    }
}

#[test]
fn check_config_loads_the_modules() {
    for (flags, is_valid) in [("--user a +probe.keys --probe.limit 5", true), ("--probe.limit 13", false)] {
        let mut launcher = Launcher::for_ternkv(&format!("{} {flags} --check-config", build_load_flags(&PROBE_MODULE)));
        assert_eq!(launcher.run_to_exit().success(), is_valid, "{flags}");
    }
}

//! `rename-command`: the behaviour that clients observe, and replay of the change log (the AOF and the replication
//! stream).

use std::fs;

use crate::support::{Client, Launcher, Server, encode_command, for_each_thread_mode};

const UNKNOWN_COMMAND_ERROR: &str = "-ERR unknown command";

/// Builds flags that rename each of `commands` by adding the prefix `secret-`.
fn build_rename_flags(commands: &str) -> String {
    String::from_iter(commands.split(' ').map(|name| format!(" --rename-command {name} secret-{name}")))
}

#[test]
fn renamed_command_is_available_only_under_its_new_name() {
    let long_name = "k".repeat(300);
    let flags =
        "--rename-command FLUSHALL '' --rename-command KEYS a --rename-command a ListKeys --rename-command ACL ''";
    let flags = format!("{flags} --rename-command DBSIZE {long_name} {}", build_rename_flags("CONFIG EVAL EXEC"));
    for_each_thread_mode(&flags, |server| {
        let mut client = server.connect();
        for command in ["FLUSHALL", "KEYS *", "a *", "CONFIG GET hz", "ACL WHOAMI", "EXEC", "''", "DBSIZE"] {
            client.call(command).assert_starts_with(UNKNOWN_COMMAND_ERROR);
        }
        for (command, expected) in [
            ("SET k v", "+OK"),
            ("LISTKEYS *", "['k']"),
            ("listkeys", "-ERR wrong number of arguments for 'keys' command"),
            (&long_name, ":1"),
            ("secret-config GET hz", "['hz', '10']"),
            ("secret-eval \"return redis.call('listkeys', '*')\" 0", "['k']"),
            ("COMMAND INFO keys flushall acl|whoami", "[nil, nil, nil]"),
            ("COMMAND LIST FILTERBY PATTERN flush*", "['flushdb']"),
            ("COMMAND LIST FILTERBY PATTERN acl*", "[]"),
            ("COMMAND GETKEYS secret-eval script 1 k", "['k']"),
        ] {
            assert_eq!(client.call(command), expected, "{command}");
        }
        assert_eq!(client.call("COMMAND INFO listkeys").as_items()[0].as_items()[0], "'keys'");
        client.call("secret-config HELP").as_items()[0].assert_starts_with("+CONFIG <subcommand>");
        client.call("secret-eval \"return redis.call('flushall')\" 0").assert_starts_with("-ERR Unknown Redis command");
        assert_eq!(client.call_pipeline(&["MULTI", "listkeys *", "secret-exec"]).as_items()[2], "[['k']]");
        client.call_pipeline(&["MULTI", "FLUSHALL", "secret-exec"]).as_items()[2].assert_starts_with("-EXECABORT");
        assert!(client.call("INFO commandstats").to_text().contains("cmdstat_keys:calls=3,"));
    });
}

#[test]
fn acl_rules_use_the_original_names() {
    let flags =
        format!("--user ann on nopass ~a* +@all -keys -flushall -config|set {}", build_rename_flags("KEYS CONFIG"));
    for_each_thread_mode(&format!("{flags} --rename-command FLUSHALL '' --rename-command CLIENT ''"), |server| {
        let (mut admin, mut ann_client) = (server.connect(), server.connect());
        ann_client.call_ok("AUTH ann any");
        assert_eq!(ann_client.call("secret-keys *"), "-NOPERM User ann has no permissions to run the 'keys' command");
        ann_client.call("secret-config SET hz 5").assert_starts_with("-NOPERM");
        assert_eq!(ann_client.call("secret-config GET hz"), "['hz', '10']");
        assert!(admin.call("ACL LOG 1").as_items()[0].get_field("client-info").to_text().contains("user=ann"));
        assert!(admin.call("ACL SETUSER ann +secret-keys").to_string().contains("Unknown command"));
        admin.call_ok("ACL SETUSER ann +keys");
        assert_eq!(ann_client.call("secret-keys *"), "[]");
    });
}

/// Runs writes that are propagated verbatim, rewritten, from a script, in a transaction, and after blocking.
fn write_with_new_names(client: &mut Client, blocked_client: &mut Client) {
    blocked_client.send_commands(&["secret-blpop queue 0"]);
    client.wait_for_stat("blocked_clients", 1);
    client.run_commands(&[
        "secret-set gone 1",
        "secret-flushall",
        "secret-rpush queue a b",
        "secret-set expiring 1 EX 1000",
        "secret-eval \"return redis.call('secret-set', 'scripted', 1)\" 0",
        "secret-xgroup CREATE stream group $ MKSTREAM",
        "secret-function LOAD \"#!lua name=a\nredis.register_function{function_name='f', callback=function() return 1 end, flags={'no-writes'}}\"",
        "secret-publish channel message",
        &format!("secret-set large {}", "x".repeat(100_000)),
        "secret-multi",
        "secret-select 1",
        "secret-set queued 1",
        "secret-exec",
    ]);
    assert_eq!(blocked_client.read(), "['queue', 'a']");
}

#[test]
fn change_log_uses_original_names_and_replays_under_other_renames() {
    const BASE_FLAGS: &str = "--appendonly yes --enable-debug-command yes";
    let rename_flags = build_rename_flags("SET FLUSHALL RPUSH BLPOP EVAL XGROUP FUNCTION PUBLISH MULTI EXEC SELECT");
    let disabling_flags =
        "--rename-command '' --rename-command SET '' --rename-command MULTI '' --rename-command LPOP RPUSH2";
    for_each_thread_mode(&format!("{BASE_FLAGS} {rename_flags}"), |primary| {
        let replicas =
            ["", &rename_flags, disabling_flags].map(|flags| Server::start(&format!("{BASE_FLAGS} {flags}")));
        replicas.iter().for_each(|replica| replica.replicate_from(primary));
        write_with_new_names(&mut primary.connect(), &mut primary.connect());
        let read_state = |server: &Server| server.connect().call_pipeline(&["DEBUG DIGEST", "FCALL f 0", "DBSIZE"]);
        let expected = read_state(primary);
        assert_eq!(expected.as_items()[2], ":5");
        for replica in &replicas {
            replica.wait_for_sync_with(primary);
            assert_eq!(read_state(replica), expected);
        }
        for entry in fs::read_dir(primary.get_path("appendonlydir")).unwrap() {
            assert!(!String::from_utf8_lossy(&fs::read(entry.unwrap().path()).unwrap()).contains("secret-"));
        }
        for flags in ["", disabling_flags] {
            primary.restart(flags);
            assert_eq!(read_state(primary), expected);
        }
    });
}

#[test]
fn aof_with_the_new_names_replays() {
    let rename_flags = "--rename-command SET put --rename-command GET fetch --rename-command INCR GET";
    for threads in [1, 3] {
        let launcher = Launcher::for_ternkv(&format!("--io-threads {threads} --appendonly yes {rename_flags}"));
        let commands = ["put a 1", "MULTI", "GET a", "SET b 1", "EXEC"];
        fs::write(launcher.get_path("appendonly.aof"), commands.map(encode_command).concat()).unwrap();
        assert_eq!(launcher.start().connect().call("MGET a b"), "['2', '1']");
    }
}

#[test]
fn config_rewrite_keeps_the_renames_of_the_file_and_of_flags() {
    for (name, text) in [("redis.conf", "rename-command KEYS a\n"), ("config.toml", "rename-command = ['KEYS', 'a']\n")]
    {
        let flags = "--rename-command a b --rename-command FLUSHALL ''";
        let server = Launcher::for_ternkv(flags).with_config_file(name, text).start();
        server.connect().call_ok("CONFIG REWRITE");
        let reloaded_server = Launcher::for_ternkv("--dir .").with_config_file(name, &server.read_file(name)).start();
        let replies = reloaded_server.connect().call_pipeline(&["b *", "a *", "FLUSHALL"]);
        assert_eq!(replies.as_items()[0], "[]");
        replies.as_items()[1..].iter().for_each(|reply| reply.assert_starts_with(UNKNOWN_COMMAND_ERROR));
    }
}

#[test]
fn invalid_rename_aborts_startup_without_logging_the_new_name() {
    for (flags, expected) in [
        ("NOTHING hunter2", "\"NOTHING\": no such command"),
        ("KEYS hunter2 --rename-command SCAN HUNTER2", "already exists"),
        ("config|set hunter2", "a subcommand cannot be renamed"),
    ] {
        let mut launcher = Launcher::for_ternkv(&format!("--rename-command {flags}"));
        assert!(!launcher.run_to_exit().success());
        assert!(
            launcher.read_output().contains(expected) && !launcher.read_output().to_lowercase().contains("hunter2")
        );
    }
}

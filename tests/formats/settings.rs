//! Exchanges config files and ACL files with real Redis and Valkey servers (the reference servers), in both directions.

use std::fs;

use crate::support::{Launcher, Server};

const REFERENCE_SERVER_ENV_VARS: [&str; 2] = ["REDIS_SERVER", "VALKEY_SERVER"];

#[test]
fn every_setting_of_a_reference_server_is_accepted_with_its_default() {
    for env_var in REFERENCE_SERVER_ENV_VARS {
        let (reference_server, server) = (Launcher::for_reference_server(env_var, "").start(), Server::start(""));
        let pairs = reference_server.connect().call("CONFIG GET *").to_pairs();
        let text =
            String::from_iter(pairs.iter().map(|(name, value)| format!("{} {:?}\n", name.to_text(), value.to_text())));
        let mut launcher = Launcher::for_ternkv("--check-config").with_config_file("redis.conf", &text);
        assert!(launcher.run_to_exit().success());
        for (name, _) in pairs {
            assert_eq!(server.connect().call(&format!("CONFIG GET {}", name.to_text())).as_items().len(), 2, "{name}");
        }
    }
}

#[test]
fn ternkv_loads_config_and_acl_files_saved_by_reference_servers() {
    for env_var in REFERENCE_SERVER_ENV_VARS {
        for (flags, command, file) in [("", "CONFIG REWRITE", "redis.conf"), ("--aclfile acl", "ACL SAVE", "acl")] {
            let launcher = Launcher::for_reference_server(env_var, flags).with_config_file("redis.conf", "");
            fs::write(launcher.get_path("acl"), "").unwrap();
            let reference_server = launcher.start();
            let mut client = reference_server.connect();
            let (commands, categories) = (client.call("COMMAND LIST"), client.call("ACL CAT"));
            let mut rules =
                String::from_iter(categories.as_items().iter().map(|name| format!(" -@{}", name.to_text())));
            rules.extend(commands.as_items().iter().map(|name| format!(" +{}", name.to_text())));
            client.run_commands(&[&format!("ACL SETUSER ann on >a ~a* {rules} -set (~b* +set)"), command]);

            let launcher = Launcher::for_ternkv(&format!("--dir . {flags}")).with_config_file("redis.conf", "");
            fs::copy(reference_server.get_path(file), launcher.get_path(file)).unwrap();
            let server = launcher.start();
            let replies = server.connect().call_pipeline(&["AUTH ann a", "GET a", "SET b 1", "SET a 1"]).to_string();
            assert!(replies.starts_with("[+OK, nil, +OK, -NOPERM"), "{replies}");
        }
    }
}

#[test]
fn redis_starts_with_a_file_that_ternkv_has_rewritten() {
    let flags = "--io-threads-pinning no --rename-command KEYS listkeys --user ann on nopass +get";
    let server =
        Launcher::for_ternkv(flags).with_config_file("redis.conf", "replicaof 127.0.0.1 0\nio-threads 2\n").start();
    server.connect().run_commands(&[
        "REPLICAOF NO ONE",
        "CONFIG SET sync-replicas-timeout 9 log-format json oom-score-adj nonsense list-compress-depth 2 hz 20",
        "CONFIG SET shutdown-on-sigint 'safe now' client-output-buffer-limit 'pubsub 1mb 0 0' save '100 1 200 2'",
        "CONFIG REWRITE",
    ]);
    let redis = Launcher::for_reference_server(REFERENCE_SERVER_ENV_VARS[0], "--dir .")
        .with_config_file("redis.conf", &server.read_file("redis.conf"))
        .start();
    let mut client = redis.connect();
    assert_eq!(["hz", "list-compress-depth"].map(|name| client.get_config(name)), ["20", "2"]);
    assert_eq!(
        (client.get_info_field("role"), client.call("listkeys *").to_string()),
        ("master".to_owned(), "[]".to_owned())
    );
}

#[test]
fn replication_stream_and_aof_from_redis_replay_with_the_same_renamed_commands() {
    let flags =
        "--appendonly yes --repl-diskless-sync-delay 0 --rename-command RPUSH append-to --rename-command FLUSHALL wipe";
    let (mut redis, mut replica) =
        (Launcher::for_reference_server(REFERENCE_SERVER_ENV_VARS[0], flags).start(), Server::start(flags));
    replica.replicate_from(&redis);
    redis.connect().run_commands(&["SET gone 1", "wipe", "MULTI", "append-to list a", "append-to list b", "EXEC"]);
    replica.wait_for_sync_with(&redis);
    redis.send_signal(libc::SIGTERM);
    redis.wait_for_exit();
    let aof_server = Server::start(&format!("{flags} --dir {:?}", redis.get_path(".")));
    replica.restart("--rename-command ''");
    for server in [&replica, &aof_server] {
        assert_eq!(server.connect().call_pipeline(&["DBSIZE", "LRANGE list 0 -1"]), "[:1, ['a', 'b']]");
    }
}

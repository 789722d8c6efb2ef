//! Replication with the reference servers (Redis and Valkey) and their tools: writes above the output buffer limit, and
//! `redis-cli`'s sync modes.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::support::{Launcher, Server, wait_until};

const REFERENCE_SERVERS: [(&str, &str); 2] = [("REDIS_SERVER", "redis-cli"), ("VALKEY_SERVER", "valkey-cli")];
const FLAGS: &str =
    "--client-output-buffer-limit 'replica 1mb 0 0' --repl-backlog-size 16kb --repl-diskless-sync-delay 0";

fn replicate_large_writes(primary: &Server, replica: &Server) {
    replica.replicate_from(primary);
    let mut writer = primary.connect();
    assert_eq!(writer.call_args(&["SET", "large", &"x".repeat(20 << 20)]), "+OK");
    replica.wait_for_sync_with(primary);
    let script = "for index = 1, 200 do redis.call('SET', index, ARGV[1]) end return 1";
    assert_eq!(writer.call_args(&["EVAL", script, "0", &"y".repeat(100_000)]), ":1");
    replica.wait_for_sync_with(primary);
    assert_eq!(replica.connect().call("DBSIZE"), ":201");
}

#[test]
fn writes_above_the_output_buffer_limit_replicate_in_both_directions() {
    for (env_var, _) in REFERENCE_SERVERS {
        let primary = Server::start(FLAGS);
        replicate_large_writes(&primary, &Launcher::for_reference_server(env_var, FLAGS).start());
        assert_eq!(primary.connect().get_stat("client_output_buffer_limit_disconnections"), 0);
        replicate_large_writes(&Launcher::for_reference_server(env_var, FLAGS).start(), &Server::start(FLAGS));
    }
}

#[test]
fn cli_tools_receive_rdb_files_and_the_replication_stream() {
    for (env_var, program) in REFERENCE_SERVERS {
        let (server, program) =
            (Server::start(""), PathBuf::from(std::env::var_os(env_var).unwrap()).with_file_name(program));
        let mut client = server.connect();
        client.run_commands(&[
            "SET key 1",
            "FUNCTION LOAD \"#!lua name=library\nredis.register_function('f', function() end)\"",
        ]);
        let build_command = |option: &str| {
            let mut command = Command::new(&program);
            command.args(["-h", "127.0.0.1", "-p", &server.port().to_string(), option]).stderr(Stdio::null());
            command
        };
        for (option, key_count) in [("--rdb", ":1"), ("--functions-rdb", ":0")] {
            let reference_launcher = Launcher::for_reference_server(env_var, "");
            assert!(build_command(option).arg(reference_launcher.get_path("dump.rdb")).status().unwrap().success());
            assert_eq!(
                reference_launcher.start().connect().call_pipeline(&["DBSIZE", "FCALL f 0"]),
                format!("[{key_count}, nil]").as_str()
            );
        }

        client.wait_for_stat("connected_slaves", 0);
        let mut process = build_command("--replica").stdout(Stdio::piped()).spawn().unwrap();
        wait_until("the client is online", || client.call("INFO replication").to_text().contains("state=online"));
        client.call_ok("SET key 2");
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert!(lines.any(|line| line == r#""SET","key","2""#));
        drop(server);
        process.wait().unwrap();
    }
}

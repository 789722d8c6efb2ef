//! Scripts that exceed `busy-reply-threshold`: the replies to other clients, and the ways to stop the script.

use crate::support::{Client, Server, for_each_backend, for_each_thread_mode, wait_until};

const FLAGS: &str = "--busy-reply-threshold 1";
const BUSY_ERROR: &str = "-BUSY Redis is busy running a script. You can only call SCRIPT KILL or SHUTDOWN NOSAVE.";
const KILLED_ERROR: &str = "-ERR Script killed by user with SCRIPT KILL...";
const INFINITE_SCRIPT: &str = "EVAL 'while true do end' 0";
const INFINITE_WRITING_SCRIPT: &str = r#"EVAL 'redis.call("SET", "half", "done") while true do end' 0"#;

/// Sends `commands`, one of which never finishes. Returns their client, and a second client that has received a BUSY
/// error.
fn start_busy_script(server: &Server, commands: &[&str]) -> (Client, Client) {
    let mut script_client = server.connect();
    script_client.send_commands(commands);
    let mut other_client = server.connect();
    wait_until("the server is busy", || other_client.call("PING").to_text().starts_with("BUSY"));
    (script_client, other_client)
}

#[test]
fn other_clients_are_rejected_until_the_script_is_killed() {
    for_each_backend(FLAGS, |server| {
        let (mut script_client, mut other_client) = start_busy_script(server, &["SET k 1", INFINITE_SCRIPT, "INCR k"]);
        let mut aborting_client = server.connect();
        aborting_client.send_commands(&["GET k"]);
        aborting_client.reset_connection();
        for mut client in [server.connect(), server.connect_resp3()] {
            assert_eq!(
                client.call_pipeline(&["SET k 7", INFINITE_SCRIPT, "FUNCTION KILL"]),
                format!("[{BUSY_ERROR}, {BUSY_ERROR}, {BUSY_ERROR}]")
            );
        }
        other_client.call_ok("SCRIPT KILL");
        assert_eq!(script_client.read(), "+OK");
        script_client.read().assert_starts_with(KILLED_ERROR);
        assert_eq!(script_client.read(), ":2");
        assert_eq!(other_client.call("SCRIPT KILL"), "-NOTBUSY No scripts in execution right now.");
        assert_eq!(other_client.call("EVAL 'return 1' 0"), ":1");
    });
}

#[test]
fn script_cannot_catch_the_kill_error() {
    for_each_thread_mode(FLAGS, |server| {
        for source in [
            "while true do pcall(spin) end",
            "while true do xpcall(spin, spin) end",
            "xpcall(error, spin)",
            "while true do coroutine.resume(coroutine.create(spin)) end",
            "while true do pcall(coroutine.wrap(function() while true do pcall(spin) end end)) end",
            "while true do load(spin) end",
            "while true do redis.pcall(\"GET\", \"k\") end",
            "pcall(spin) redis.call(\"SET\", \"k\", 1)",
            "coroutine.resume(coroutine.create(spin)) redis.call(\"SET\", \"k\", 1)",
            "string.find((\"a\"):rep(100), (\"a*\"):rep(50) .. \"b\")",
        ] {
            let command = format!("EVAL 'local function spin() while true do end end {source}' 0");
            let (mut script_client, mut other_client) = start_busy_script(server, &[&command]);
            other_client.call_ok("SCRIPT KILL");
            script_client.read().assert_starts_with(KILLED_ERROR);
            assert_eq!(script_client.call("DBSIZE"), ":0", "{source}");
        }
    });
}

#[test]
fn busy_function_is_shown_in_function_stats_and_can_be_killed() {
    for_each_thread_mode(FLAGS, |server| {
        let library = "#!lua name=slow\nredis.register_function('spin', function() while true do end end)";
        assert_eq!(server.connect().call_args(&["FUNCTION", "LOAD", library]), "'slow'");
        let (mut script_client, mut other_client) = start_busy_script(server, &["FCALL spin 1 k"]);
        let running_script = other_client.call("FUNCTION STATS").get_field("running_script");
        assert_eq!(running_script.get_field("command"), "['FCALL', 'spin', '1', 'k']");
        assert_eq!(other_client.call("SCRIPT KILL"), BUSY_ERROR.replace("SCRIPT", "FUNCTION"));
        other_client.call_ok("FUNCTION KILL");
        script_client.read().assert_starts_with(KILLED_ERROR);
        assert_eq!(other_client.call("FUNCTION STATS").get_field("running_script"), "nil");
    });
}

#[test]
fn only_shutdown_nosave_stops_a_script_that_has_written() {
    for_each_thread_mode(FLAGS, |server| {
        let (mut script_client, mut other_client) = start_busy_script(server, &[INFINITE_WRITING_SCRIPT]);
        other_client.call("SCRIPT KILL").assert_starts_with("-UNKILLABLE");
        other_client.call("SHUTDOWN").assert_starts_with("-BUSY");
        other_client.send_commands(&["SHUTDOWN NOSAVE"]);
        assert_eq!(other_client.read_until_closed(), "[]");
        assert!(Client::connect_unix(&server.unix_socket_path()).is_err(), "the server still listens");
        assert_eq!(script_client.read_until_closed(), "[]");
        assert_eq!(server.wait_for_exit().code(), Some(0));
    });
}

#[test]
fn script_keeps_running_after_its_client_disconnects() {
    for_each_thread_mode(FLAGS, |server| {
        let (script_client, mut other_client) = start_busy_script(server, &[INFINITE_SCRIPT]);
        script_client.reset_connection();
        assert_eq!(server.connect().call("PING"), BUSY_ERROR);
        other_client.call_ok("SCRIPT KILL");
        wait_until("the script has ended", || other_client.call("PING") == "+PONG");
        other_client.wait_for_stat("connected_clients", 1);
    });
}

#[test]
fn script_kill_requires_authentication() {
    for_each_thread_mode(&format!("{FLAGS} --requirepass sesame"), |server| {
        let mut script_client = server.connect();
        script_client.send_commands(&["AUTH sesame", INFINITE_SCRIPT]);
        server.wait_for_log("is still in execution");
        let mut other_client = server.connect();
        other_client.call("SCRIPT KILL").assert_starts_with("-NOAUTH");
        assert_eq!(other_client.call_pipeline(&["AUTH sesame", "SCRIPT KILL"]), "[+OK, +OK]");
        assert_eq!(script_client.read(), "+OK");
        script_client.read().assert_starts_with(KILLED_ERROR);
    });
}

#[test]
fn busy_error_aborts_a_transaction_and_script_kill_does_not() {
    for_each_thread_mode(FLAGS, |server| {
        let mut multi_client = server.connect();
        assert_eq!(multi_client.call_pipeline(&["MULTI", "INCR lost"]), "[+OK, +QUEUED]");
        let (mut script_client, mut other_client) =
            start_busy_script(server, &["MULTI", INFINITE_SCRIPT, "INCR k", "EXEC"]);
        assert_eq!(multi_client.call("INCR lost"), BUSY_ERROR);
        other_client.call_ok("SCRIPT KILL");
        assert_eq!(script_client.read_replies(3), "[+OK, +QUEUED, +QUEUED]");
        let results = script_client.read();
        results.as_items()[0].assert_starts_with(KILLED_ERROR);
        assert_eq!(results.as_items()[1], ":1");
        multi_client.call("EXEC").assert_starts_with("-EXECABORT");
    });
}

#[test]
fn keys_do_not_expire_during_a_busy_script() {
    for_each_thread_mode(FLAGS, |server| {
        let source = "
            redis.call('SET', 'k', 'alive', 'PX', 1)
            local began = os.clock()
            repeat until os.clock() - began > 0.05
            return redis.call('GET', 'k')";
        let mut client = server.connect();
        assert_eq!(client.call_args(&["EVAL", source, "0"]), "'alive'");
        server.wait_for_log("is still in execution");
        assert_eq!(client.call("GET k"), "nil");
    });
}

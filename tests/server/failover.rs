//! Write guarantees when a primary is replaced: `sync-replicas`, FAILOVER and SHUTDOWN.

use crate::support::{Launcher, Server, for_each_thread_mode, wait_until};

#[test]
fn synchronous_write_is_not_acknowledged_or_visible_until_replicated() {
    for_each_thread_mode("--sync-replicas 1 --sync-replicas-timeout 600000", |primary| {
        let (mut replica, mut writer, mut reader) = (Server::start(""), primary.connect(), primary.connect());
        writer.call("SET a 0").assert_starts_with("-NOREPLICAS");
        replica.replicate_from(primary);
        writer.call_ok("SET a 1");
        assert_eq!(replica.connect().call("GET a"), "'1'");

        replica.send_signal(libc::SIGSTOP);
        writer.send_commands(&["SET a 2"]);
        wait_until("the write has run", || primary.connect().get_info_field("cmdstat_set").starts_with("calls=2"));
        reader.send_commands(&["GET a"]);
        writer.assert_no_reply();
        reader.assert_no_reply();
        replica.send_signal(libc::SIGCONT);
        assert_eq!([writer.read(), reader.read()].map(|reply| reply.to_string()), ["+OK", "'2'"]);
    });
}

#[test]
fn sync_timeout_or_demotion_fails_pending_writes() {
    for interrupting_command in ["CONFIG SET sync-replicas-timeout 1", "REPLICAOF 127.0.0.1 0"] {
        let (primary, mut replica) =
            (Server::start("--sync-replicas 1 --sync-replicas-timeout 600000"), Server::start(""));
        replica.replicate_from(&primary);
        replica.send_signal(libc::SIGSTOP);
        let (mut writer, mut other_client) = (primary.connect(), primary.connect());
        writer.send_commands(&["SET a 1"]);
        other_client.wait_for_stat("rdb_changes_since_last_save", 1);
        other_client.call_ok(interrupting_command);
        writer.read().assert_starts_with("-NOREPLICAS");
        assert_eq!(writer.read_until_closed(), "[]");
        other_client.call("SET b 1").assert_starts_with("-");
        other_client.run_commands(&["CONFIG SET sync-replicas-timeout 600000", "REPLICAOF NO ONE"]);
        replica.send_signal(libc::SIGCONT);
        wait_until("writes are accepted again", || primary.connect().call("SET b 1") == "+OK");
    }
}

#[test]
fn writes_are_rejected_without_enough_good_replicas() {
    let (primary, mut replica) = (Server::start(""), Server::start(""));
    let mut client = primary.connect();
    let replies = client.call_pipeline(&["CONFIG SET min-replicas-to-write 1", "SET a 1", "GET a"]);
    assert_eq!(replies, "[+OK, -NOREPLICAS Not enough good replicas to write., nil]");
    replica.replicate_from(&primary);
    client.run_commands(&["SET a 1", "CONFIG SET min-replicas-max-lag 1"]);
    replica.send_signal(libc::SIGSTOP);
    wait_until("writes are rejected", || client.call("SET a 2") != "+OK");
    client.call_ok("CONFIG SET repl-timeout 1");
    client.wait_for_stat("connected_slaves", 0);
}

#[test]
fn failover_changes_roles_once_the_replica_has_every_write() {
    let (primary, mut replica) = (Server::start(""), Server::start(""));
    let (mut admin, mut writer) = (primary.connect(), primary.connect());
    assert_eq!(admin.call("FAILOVER"), "-ERR FAILOVER requires connected replicas.");
    replica.replicate_from(&primary);
    replica.send_signal(libc::SIGSTOP);
    admin.run_commands(&["INCR n", "FAILOVER TIMEOUT 1"]);
    assert_eq!(writer.call("INCR n"), ":2");
    admin.run_commands(&["FAILOVER", "FAILOVER ABORT", "INCR n", &format!("FAILOVER TO 127.0.0.1 {}", replica.port())]);
    writer.send_commands(&["INCR n"]);
    admin.call_ok("CLIENT UNPAUSE");
    writer.assert_no_reply();
    assert_eq!(admin.get_info_field("master_failover_state"), "waiting-for-sync");
    replica.send_signal(libc::SIGCONT);
    writer.read().assert_starts_with("-READONLY");
    assert_eq!(replica.connect().call_pipeline(&["INCR n", "WAIT 1 0"]), "[:4, :1]");
    assert_eq!((admin.call("GET n").to_text().as_str(), replica.connect().get_stat("sync_full")), ("4", 0));
}

#[test]
fn blocked_clients_get_an_error_and_are_closed_when_the_primary_changes() {
    for_each_thread_mode("--appendonly yes", |server| {
        let (replica, mut admin) = (Server::start(""), server.connect());
        replica.replicate_from(server);
        let all_blocking_commands = ["BLPOP list 0", "XREAD BLOCK 0 STREAMS stream $", "WAIT 9 0"];
        for (command, blocking_commands) in
            [("FAILOVER", &all_blocking_commands[..]), ("REPLICAOF 127.0.0.1 0", &all_blocking_commands[1..2])]
        {
            let mut clients = server.connect_clients(blocking_commands.len());
            clients
                .iter_mut()
                .zip(blocking_commands)
                .for_each(|(client, blocking_command)| client.send_commands(&[blocking_command, "ECHO next"]));
            admin.wait_for_stat("blocked_clients", blocking_commands.len() as u64);
            admin.call_ok(command);
            for mut client in clients {
                client.read().assert_starts_with("-UNBLOCKED force unblock");
                assert_eq!(client.read_until_closed(), "[]");
            }
            wait_until("the failover has ended", || admin.get_info_field("master_failover_state") == "no-failover");
        }
    });
}

#[test]
fn failover_without_the_target_password_is_reported_on_both_servers() {
    let (primary, replica) = (Server::start(""), Server::start(""));
    replica.replicate_from(&primary);
    let (mut admin, mut target_client) = (primary.connect(), replica.connect());
    target_client.run_commands(&["AUTH default any", "CONFIG SET requirepass secret"]);
    admin.call_ok("FAILOVER");
    wait_until("the failover is aborted", || admin.get_info_field("master_failover_state") == "no-failover");
    assert_eq!(admin.get_info_field("role"), "master");
    assert!(admin.get_info_field("master_failover_error").contains("Set `masterauth`"));
    replica.wait_for_log("PSYNC rejected");

    admin.wait_for_stat("connected_slaves", 1);
    admin.run_commands(&["CONFIG SET masterauth secret", "FAILOVER"]);
    wait_until("the roles have changed", || target_client.get_info_field("role") == "master");
    assert!(!admin.call("INFO replication").to_text().contains("master_failover_error"));
}

#[test]
fn masterauth_works_with_a_primary_that_has_no_password() {
    Server::start("--masterauth unused").replicate_from(&Server::start(""));
}

#[test]
fn shutdown_waits_for_a_lagging_replica_and_can_be_aborted() {
    let (mut primary, mut replica) = (Server::start("--shutdown-timeout 600"), Server::start(""));
    replica.replicate_from(&primary);
    replica.send_signal(libc::SIGSTOP);
    let (mut shutdown_client, mut other_client) = (primary.connect(), primary.connect());
    shutdown_client.call_ok("SET a 1");
    shutdown_client.send_commands(&["SHUTDOWN"]);
    wait_until("the shutdown is aborted", || other_client.call("SHUTDOWN ABORT") == "+OK");
    shutdown_client.read().assert_starts_with("-ERR Errors trying to SHUTDOWN");
    shutdown_client.send_commands(&["SHUTDOWN"]);
    shutdown_client.assert_no_reply();
    replica.send_signal(libc::SIGCONT);
    assert!(primary.wait_for_exit().success());
    assert_eq!(
        (shutdown_client.read_until_closed().to_string(), replica.connect().call("GET a").to_text()),
        ("[]".into(), "1".into())
    );
}

#[test]
fn sentinel_transaction_persists_the_role_and_keeps_config_comments() {
    let primary = Server::start("");
    for name in ["config.toml", "redis.conf"] {
        let mut server = Launcher::for_ternkv("").with_config_file(name, "# A remark.\n").start();
        for (target, role) in [(format!("127.0.0.1 {}", primary.port()), "slave"), ("NO ONE".to_owned(), "master")] {
            let slaveof_command = format!("SLAVEOF {target}");
            let replies = server.connect().call_pipeline(&[
                "MULTI",
                &slaveof_command,
                "CONFIG REWRITE",
                "CLIENT KILL TYPE normal",
                "EXEC",
            ]);
            replies.as_items()[4].assert_starts_with("[+OK, +OK, :");
            server.restart("");
            assert_eq!(server.connect().get_info_field("role"), role);
            assert!(server.read_file(name).contains("# A remark."));
        }
    }
}

#[test]
fn demoted_primary_redirects_the_clients_that_follow_redirects() {
    for_each_thread_mode("", |primary| {
        let replica = Server::start("");
        replica.replicate_from(primary);
        let (mut client, mut blocked_client) = (primary.connect(), primary.connect());
        client.run_commands(&["CLIENT CAPA redirect", "SET a 1"]);
        blocked_client.call_ok("CLIENT CAPA redirect");
        blocked_client.send_commands(&["BLPOP list 0"]);
        client.wait_for_stat("blocked_clients", 1);

        let redirect = &*format!("-REDIRECT 127.0.0.1:{}", replica.port());
        assert_eq!(client.call_pipeline(&["FAILOVER", "SET a 2"]), &*format!("[+OK, {redirect}]"));
        assert_eq!(replica.connect().call("INCR a"), ":2");
        assert_eq!(blocked_client.read(), redirect);
        assert_eq!(blocked_client.call("PING"), "+PONG");
        assert_eq!(client.call("GET a"), redirect);
        client.call_ok("READONLY");
        assert_eq!(client.call("EXISTS a"), ":1");
        assert_eq!(client.call_args(&["EVAL", "#!lua\nreturn 1", "0"]), redirect);
        let expected = format!("[+OK, {redirect}, -EXECABORT Transaction discarded because of previous errors.]");
        assert_eq!(client.call_pipeline(&["MULTI", "DEL a", "EXEC"]), &*expected);
        primary.connect().call("DEL a").assert_starts_with("-READONLY");
    });
}

//! Deferred writes, with the AOF and with replicas.

use crate::support::{Client, Dataset, Server, for_each_thread_mode, wait_until};

const ELEMENT_COUNT: i64 = 20_000;
/// Removes the smallest element, so the result shows how many times it was applied.
const DEFERRED_WRITE: &str = "SORT list LIMIT 1 -1 STORE list";

fn create_list(client: &mut Client) {
    let elements = String::from_iter((0..ELEMENT_COUNT).map(|index| format!(" {}", index * 7919 % ELEMENT_COUNT)));
    client.run_commands(&[format!("RPUSH list{elements}")]);
}

#[test]
fn acknowledged_write_survives_a_crash_with_appendfsync_always() {
    for_each_thread_mode("--appendonly yes --appendfsync always", |server| {
        let mut client = server.connect();
        create_list(&mut client);
        let replies = client.call_pipeline(&[DEFERRED_WRITE, "LPOP list", DEFERRED_WRITE]);
        assert_eq!(replies, format!("[:{}, '1', :{}]", ELEMENT_COUNT - 1, ELEMENT_COUNT - 3));
        server.restart("");
        let replies = server.connect().call_pipeline(&["LLEN list", "LINDEX list 0"]);
        assert_eq!(replies, format!("[:{}, '3']", ELEMENT_COUNT - 3));
    });
}

#[test]
fn synchronous_write_is_not_acknowledged_or_visible_to_jobs_until_replicated() {
    let flags = "--sync-replicas 1 --sync-replicas-timeout 600000 --deferred-command-threshold 0";
    for_each_thread_mode(flags, |primary| {
        let (mut replica, mut writer, mut admin) = (Server::start(""), primary.connect(), primary.connect());
        replica.replicate_from(primary);
        writer.run_commands(&["RPUSH list 2 1", "RPUSH names sorted"]);
        replica.send_signal(libc::SIGSTOP);
        writer.send_commands(&["SORT list STORE sorted"]);
        wait_until("the write is applied", || admin.call("INFO commandstats").to_text().contains("cmdstat_sort:"));
        let reads =
            [("SORT_RO sorted", "['1', '2']"), ("KEYS s*", "['sorted']"), ("SORT_RO names BY x GET *", "[nil]")];
        let mut readers = reads.map(|(command, expected)| {
            let mut reader = primary.connect();
            reader.send_commands(&[command]);
            reader.assert_no_reply();
            (reader, expected)
        });
        writer.assert_no_reply();
        replica.send_signal(libc::SIGCONT);
        assert_eq!(writer.read(), ":2");
        assert_eq!(replica.connect().call("LRANGE sorted 0 -1"), "['1', '2']");
        readers.iter_mut().for_each(|(reader, expected)| assert_eq!(reader.read(), *expected));
    });
}

#[test]
fn replicas_apply_each_write_once_despite_a_link_failure_and_a_failover() {
    for_each_thread_mode("--repl-diskless-sync-delay 0", |replica| {
        let [primary, sub_replica] = [(); 2].map(|()| Server::start("--repl-diskless-sync-delay 0"));
        replica.replicate_from(&primary);
        sub_replica.replicate_from(replica);
        let (mut primary_client, mut replica_client) = (primary.connect(), replica.connect());
        create_list(&mut primary_client);
        wait_until("a link kill has cancelled the replica's job", || {
            let started_count = replica_client.get_stat("total_deferred_jobs");
            primary_client.run_commands(&["INCR n", DEFERRED_WRITE, "INCR n"]);
            wait_until("the replica starts a job", || replica_client.get_stat("total_deferred_jobs") > started_count);
            replica_client.call("CLIENT KILL TYPE master");
            replica.wait_for_sync_with(&primary);
            replica_client.get_stat("total_deferred_jobs_cancelled") > 0
        });

        // The write is either replicated before the failover or rejected after it.
        let mut writer = primary.connect();
        writer.send_commands(&[DEFERRED_WRITE; 2]);
        writer.read().as_integer();
        primary_client.call_ok("FAILOVER");
        let is_applied = !writer.read().to_string().starts_with("-READONLY");
        wait_until("the replica is promoted", || replica_client.get_info_field("role") == "master");
        let write_count =
            replica_client.call("GET n").to_text().parse::<i64>().unwrap() / 2 + 2 + i64::from(is_applied);
        assert_eq!(replica_client.call(DEFERRED_WRITE).as_integer(), ELEMENT_COUNT - write_count);

        let expected = Dataset::from_server(replica);
        for (server, name) in [(&primary, "the demoted primary"), (&sub_replica, "the sub-replica")] {
            server.wait_for_sync_with(replica);
            Dataset::from_server(server).assert_equals(&expected, name);
        }
        assert!(sub_replica.connect().get_stat("total_deferred_jobs") > 0);
        assert_eq!([primary_client.get_stat("sync_full"), replica_client.get_stat("sync_full")], [1, 1]);
    });
}

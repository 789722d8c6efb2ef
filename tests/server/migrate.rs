//! MIGRATE, between two servers.

use std::net::TcpListener;

use crate::support::Server;

#[test]
fn keys_migrate_with_their_ttls_and_only_transferred_keys_are_deleted() {
    let (source, target) = (Server::start(""), Server::start(""));
    let (mut source_client, mut target_client) = (source.connect(), target.connect());
    let build_migrate_command = |arguments: &str| format!("MIGRATE 127.0.0.1 {} {arguments}", target.port());
    source_client.call_pipeline(&["SET a 1 EX 1000", "RPUSH b x y", "SET c 3", "SETRANGE large 3000000 x"]);
    target_client.call_pipeline(&["SELECT 2", "SET c taken"]);

    assert_eq!(source_client.call(&build_migrate_command("missing 2 60000")), "+NOKEY");
    assert_eq!(
        source_client.call(&build_migrate_command("a 99 60000")),
        "-ERR Target instance replied with error: ERR DB index is out of range"
    );
    source_client.call_ok("CONFIG SET rdbcompression no");
    source_client
        .call(&build_migrate_command("'' 2 60000 KEYS a large c missing b a"))
        .assert_starts_with("-ERR Target instance replied");
    assert_eq!(source_client.call("KEYS *").as_items().len(), 1);
    assert_eq!(target_client.call("EXISTS a b large"), ":3");
    assert!((1..=1000).contains(&target_client.call("TTL a").as_integer()));

    source_client.call_ok(&build_migrate_command("c 2 60000 COPY REPLACE"));
    assert_eq!([source_client.call("GET c").to_text(), target_client.call("GET c").to_text()], ["3", "3"]);
    assert!(
        !target_client.get_info_field("db2").is_empty()
            && !target_client.call("INFO keyspace").to_text().contains("db0")
    );
}

#[test]
fn connection_is_cached_and_reopened_after_it_is_closed() {
    let (source, target) = (Server::start("--slowlog-log-slower-than 0"), Server::start("--requirepass sesame"));
    let (mut source_client, mut target_client) = (source.connect(), target.connect());
    let build_migrate_command =
        |arguments: &str| format!("MIGRATE 127.0.0.1 {} k 0 60000 COPY REPLACE {arguments}", target.port());
    source_client.call_ok("SET k v");
    target_client.call_ok("AUTH sesame");
    source_client
        .call(&build_migrate_command("AUTH wrong"))
        .assert_starts_with("-ERR Target instance replied with error: WRONGPASS");
    source_client.call_ok(&build_migrate_command("AUTH sesame"));
    assert_eq!(source_client.get_stat("migrate_cached_sockets"), 1);
    assert_eq!(target_client.call("CLIENT KILL TYPE normal"), ":1");
    source_client.call_ok(&build_migrate_command("AUTH2 default sesame"));
    assert!(!source_client.call("SLOWLOG GET").to_string().contains("sesame"));
}

#[test]
fn unresponsive_target_times_out_and_the_key_is_kept() {
    let (source, unresponsive_target) = (Server::start(""), TcpListener::bind("127.0.0.1:0").unwrap());
    let mut source_client = source.connect();
    source_client.call_ok("SET k v");
    source_client
        .call(&format!("MIGRATE 127.0.0.1 {} k 0 20", unresponsive_target.local_addr().unwrap().port()))
        .assert_starts_with("-IOERR");
    source_client.call("MIGRATE 127.0.0.1 no-port k 0 20").assert_starts_with("-IOERR");
    assert_eq!(source_client.call("EXISTS k"), ":1");
    assert_eq!(source_client.get_stat("migrate_cached_sockets"), 0);
}

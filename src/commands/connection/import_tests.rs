//! `import-mode` and CLIENT IMPORT-SOURCE.

use crate::commands::testing::Harness;

/// Starts a server in import mode whose client 0 is the import source, and whose client 1 is not.
fn start_importing_server(settings: &[(&str, &str)]) -> Harness {
    let mut server = Harness::with_settings(settings);
    server.connect_client();
    server.assert_replies(&[
        ("CLIENT IMPORT-SOURCE ON", "-ERR Server is not in import mode"),
        ("CLIENT IMPORT-SOURCE OFF", "+OK"),
        ("CONFIG SET import-mode yes", "+OK"),
        ("CLIENT IMPORT-SOURCE ON", "+OK"),
    ]);
    server
}

#[test]
fn only_the_import_source_sees_expired_keys_until_import_mode_ends() {
    let mut server = start_importing_server(&[]);
    server.assert_replies(&[("SET a 1 PXAT 1", "+OK"), ("SET b 1 PX 5", "+OK")]);
    server.advance_clock(10);
    server.run_active_expiry();
    assert_eq!(server.run_command_as(1, "MGET a b"), "[nil, nil]");
    server.assert_replies(&[("INCR a", ":2"), ("MGET a b", "[2, 1]"), ("RESET", "+RESET"), ("GET a", "nil")]);
    server.assert_replies(&[("DBSIZE", ":2"), ("CONFIG SET import-mode no", "+OK")]);
    server.run_active_expiry();
    server.assert_replies(&[("DBSIZE", ":0")]);
}

#[test]
fn deferred_commands_of_the_import_source_see_expired_keys_without_conflicts() {
    let mut server = start_importing_server(&[("deferred-command-threshold", "0")]);
    server.assert_replies(&[("SADD a x", ":1"), ("PEXPIREAT a 1", ":1")]);
    server.assert_replies(&[("SMEMBERS a", "[x]"), ("KEYS *", "[a]"), ("SUNIONSTORE b a", ":1")]);
    assert!(server.run_command("INFO stats").contains("total_deferred_job_conflicts:0"));
}

#[test]
fn import_mode_rejects_writes_instead_of_evicting() {
    start_importing_server(&[("maxmemory-policy", "allkeys-lru")]).assert_replies(&[
        ("SET a 1", "+OK"),
        ("CONFIG SET maxmemory 1", "+OK"),
        ("SET b 1", "-OOM command not allowed when used memory > 'maxmemory'."),
        ("DBSIZE", ":1"),
        ("CONFIG SET import-mode no", "+OK"),
        ("DBSIZE", ":0"),
    ]);
}

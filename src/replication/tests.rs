//! Tests of the replication timeouts, with a mock clock.

use std::rc::Rc;

use bytes::Bytes;

use super::history::generate_replication_id;
use super::{Replication, SharedReplication};
use crate::commands::testing::Harness;
use crate::config::ShutdownOptions;
use crate::persistence::ReplicationPosition;

const HOUR_MS: i64 = 3_600_000;

/// Starts a primary with one online replica that has not acknowledged the last write.
fn start_primary(settings: &[(&str, &str)]) -> (Harness, SharedReplication) {
    let mut server = Harness::with_settings(settings);
    let replication = Rc::clone(&server.host.subsystems.replication);
    let (replication_id, replica_client) = (generate_replication_id(), server.connect_client());
    replication.borrow_mut().restore_position(ReplicationPosition { id: replication_id, offset: 0, db: 0 });
    server.run_command_as(replica_client, &format!("PSYNC {replication_id} 1"));
    server.engine.keyspace.configure_change_log(true, true);
    server.run_command("SET key value");
    let (segment, _) = server.engine.keyspace.seal_log_segment().unwrap();
    replication.borrow_mut().append_segment(&server.engine, segment, || Bytes::from_static(b"write"));
    (server, replication)
}

/// Asserts that `has_timed_out` becomes true after `timeout_ms`, despite a forward or backward wall clock step.
fn assert_timeout(
    settings: &[(&str, &str)],
    timeout_ms: i64,
    start_wait: impl Fn(&mut Harness, &SharedReplication),
    has_timed_out: impl Fn(&mut Harness, &mut Replication) -> bool,
) {
    for step_ms in [HOUR_MS, -HOUR_MS] {
        let (mut server, replication) = start_primary(settings);
        start_wait(&mut server, &replication);
        server.step_wall_clock(step_ms);
        for (elapsed_ms, expected) in [(timeout_ms - 1, false), (2, true)] {
            server.advance_clock(elapsed_ms);
            replication.borrow_mut().run_cron(&mut server.engine);
            assert_eq!(has_timed_out(&mut server, &mut replication.borrow_mut()), expected, "step_ms = {step_ms}");
        }
    }
}

#[test]
fn replica_timeouts_ignore_wall_clock_steps() {
    assert_timeout(&[("repl-timeout", "5")], 5000, |_, _| {}, |_, replication| replication.replicas.is_empty());
    assert_timeout(
        &[("min-replicas-max-lag", "2")],
        3000,
        |_, _| {},
        |server, replication| replication.count_good_replicas(&server.engine) == 0,
    );
    let require_replica = |server: &mut Harness, _: &SharedReplication| {
        let mut config = server.engine.config().clone();
        config.sync_replicas = 1;
        server.engine.set_config(config);
    };
    assert_timeout(&[("sync-replicas-timeout", "700")], 700, require_replica, |server, replication| {
        replication.get_commit_error(&server.engine).is_some()
    });
}

#[test]
fn failover_and_shutdown_timeouts_ignore_wall_clock_steps() {
    let start_failover = |server: &mut Harness, replication: &SharedReplication| {
        let options = super::FailoverOptions { timeout_ms: Some(700), ..Default::default() };
        replication.borrow_mut().start_failover(&mut server.engine, options).unwrap();
    };
    assert_timeout(&[], 700, start_failover, |server, replication| {
        replication.poll_catch_up_wait(&mut server.engine);
        replication.failover_error.is_some()
    });
    let start_shutdown = |server: &mut Harness, replication: &SharedReplication| {
        assert!(replication.borrow_mut().defer_shutdown(&mut server.engine, ShutdownOptions::default()));
    };
    assert_timeout(&[("shutdown-timeout", "3")], 3000, start_shutdown, |server, replication| {
        replication.poll_catch_up_wait(&mut server.engine).is_some()
    });
}

//! Tests that active defrag does not affect command results.

use crate::commands::testing::Harness;
use crate::store::DefragState;

/// Returns a command on one of a few large values of each type, or on one of many small keys.
fn generate_random_command(rng: &mut fastrand::Rng) -> String {
    let (key_suffix, number) = (rng.u32(..2), rng.u32(..3000));
    let member = format!("{number:070}");
    match rng.u32(..2000) {
        0..100 => format!("ARSET a{key_suffix} {number} {member}"),
        100..300 => format!("SET {number} {member} PX 100000"),
        300..500 => format!("HSET h{key_suffix} {number} {member}"),
        500..700 => format!("SADD s{key_suffix} {member}"),
        700..1000 => format!("ZADD z{key_suffix} {} {member}", rng.u32(..50)),
        1000..1200 => format!("RPUSH l{key_suffix} {member} {member}"),
        1200..1400 => format!("XADD x{key_suffix} MAXLEN 1500 * f {member}"),
        1400..1500 => format!("DEL {number}"),
        1500..1600 => format!("HPEXPIRE h{key_suffix} 100000 FIELDS 1 {number}"),
        1600..1700 => format!("ZREM z{key_suffix} {member}"),
        1700..1800 => format!("ZRANK z{key_suffix} {member}"),
        1800..1900 => format!("SREM s{key_suffix} {member}"),
        1900..1995 => format!("LPOP l{key_suffix}"),
        // Makes a defrag cursor resume on a key whose value type has changed.
        _ => format!("COPY {}{key_suffix} other REPLACE", rng.choice(["a", "h", "s", "z", "l", "x"]).unwrap()),
    }
}

#[test]
fn continuous_defrag_does_not_change_replies() {
    let (mut defrag_server, mut reference_server) = (Harness::new(), Harness::new());
    let (mut rng, mut defrag_state, mut pass_count) = (fastrand::Rng::with_seed(5), DefragState::default(), 0);
    for _ in 0..20_000 {
        let command = generate_random_command(&mut rng);
        assert_eq!(defrag_server.run_command(&command), reference_server.run_command(&command), "{command}");
        if !defrag_server.engine.keyspace.run_defrag_step(&mut defrag_state) {
            (defrag_state, pass_count) = (DefragState::default(), pass_count + 1);
        }
    }
    assert!(pass_count > 20, "only {pass_count} defrag passes completed");
    assert_eq!(defrag_server.run_command("DEBUG DIGEST"), reference_server.run_command("DEBUG DIGEST"));
}

#[test]
fn defrag_during_snapshot_captures_each_key_once() {
    let (mut server, mut rng) = (Harness::new(), fastrand::Rng::with_seed(6));
    (0..5000).for_each(|_| _ = server.run_command(&generate_random_command(&mut rng)));
    let (keyspace, mut defrag_state) = (&mut server.engine.keyspace, DefragState::default());
    keyspace.begin_snapshot();
    keyspace.advance_snapshot_scan(300, usize::MAX);
    while keyspace.run_defrag_step(&mut defrag_state) {}
    keyspace.advance_snapshot_scan(usize::MAX, usize::MAX);
    assert_eq!(keyspace.take_snapshot_batch().entries.len(), keyspace.databases()[0].table().len());
}

//! Deferred commands with real sockets. A job is held at a known point by a client that does not read, or by a mock
//! server that does not reply.

mod migration;
mod reads;
mod writes;

use crate::support::{Client, Value, wait_until};

/// The reply to [`READ_HUGE_KEY`] has 32 MB, which is far more than socket buffers hold.
const MEMBER_COUNT: usize = 8000;
const MEMBER_BYTES: usize = 4000;
pub const READ_HUGE_KEY: &str = "ZRANGE huge 0 -1";

/// Creates the sorted set `huge`. Each member consists of its rank and padding.
pub fn create_huge_key(client: &mut Client) {
    let script = "for i = 0, ARGV[1] - 1 do redis.call('ZADD', KEYS[1], i, string.format('%08d', i) .. ARGV[2]) end";
    client.run_commands(&[format!("EVAL \"{script}\" 1 huge {MEMBER_COUNT} {}", "x".repeat(MEMBER_BYTES - 8))]);
}

/// Asserts that `reply` has the members that [`create_huge_key`] adds.
#[track_caller]
pub fn assert_huge_reply(reply: &Value) {
    assert_eq!(reply.as_items().len(), MEMBER_COUNT);
    let padding = "x".repeat(MEMBER_BYTES - 8);
    for (rank, member) in reply.as_items().iter().enumerate() {
        assert!(member.as_bytes() == format!("{rank:08}{padding}").as_bytes(), "wrong member at rank {rank}");
    }
}

/// Waits until `job_count` jobs exist, and all of them wait for the network.
#[track_caller]
pub fn wait_for_stalled_jobs(client: &mut Client, job_count: u64) {
    wait_until(&format!("{job_count} jobs are stalled"), || {
        let info = client.call("INFO stats").to_text();
        info.contains(&format!("deferred_jobs:{job_count}\r")) && info.contains("deferred_jobs_running:0\r")
    });
}

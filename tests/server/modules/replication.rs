//! Commands that a module propagates must be replayable, on replicas and from the AOF.

use super::{PROBE_MODULE, REPLICATOR_MODULE, assert_replies, build_load_flags};
use crate::support::{Server, for_each_thread_mode};

#[test]
fn admin_command_that_replicates_itself_is_replayed() {
    let flags = format!("--appendonly yes {}", build_load_flags(&REPLICATOR_MODULE));
    for_each_thread_mode(&flags, |primary| {
        let replica = Server::start(&flags);
        replica.replicate_from(primary);
        let steps = [
            ("REPLICATOR.BUMP", ":1"),
            ("REPLICATOR.EMIT REPLICATOR.BUMP", ":1"),
            // These commands could not be replayed, so they must not be propagated.
            ("REPLICATOR.EMIT CONFIG SET hz 5", ":0"),
            ("REPLICATOR.EMIT MULTI", ":0"),
            ("REPLICATOR.EMIT NOTHING", ":0"),
        ];
        assert_replies(&mut primary.connect(), &steps);
        replica.wait_for_sync_with(primary);
        assert_eq!(replica.connect().call("REPLICATOR.COUNT"), ":2");
        primary.restart("");
        assert_eq!(primary.connect().call("REPLICATOR.COUNT"), ":2");
    });
}

#[test]
fn module_calls_commands_by_their_new_names_and_propagates_the_original_names() {
    let module_flags = format!("{} {}", build_load_flags(&REPLICATOR_MODULE), build_load_flags(&PROBE_MODULE));
    for_each_thread_mode(&format!("{module_flags} --rename-command SET put --rename-command FLUSHALL ''"), |primary| {
        let replica = Server::start("");
        replica.replicate_from(primary);
        let unknown_command_error = format!("-ERRNO {}", libc::ENOENT);
        let steps = [
            ("PROBE.CALL ! FLUSHALL", &*unknown_command_error),
            ("PROBE.CALL ! SET a 1", &unknown_command_error),
            ("PROBE.CALL ! put a 1", "+OK"),
            ("REPLICATOR.EMIT put b 2", ":1"),
            ("REPLICATOR.EMIT SET c 3", ":1"),
        ];
        assert_replies(&mut primary.connect(), &steps);
        replica.wait_for_sync_with(primary);
        assert_eq!(replica.connect().call("MGET a b c"), "['1', '2', '3']");
    });
}

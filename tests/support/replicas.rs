//! Helpers that set up replication between servers.

use super::{Server, wait_until};

impl Server {
    /// Makes this server a replica of `primary`, and waits until it is in sync.
    #[track_caller]
    pub fn replicate_from(&self, primary: &Server) {
        self.connect().call_ok(&format!("REPLICAOF 127.0.0.1 {}", primary.port()));
        self.wait_for_sync_with(primary);
    }

    /// Waits until this replica has applied the whole replication stream of `primary`, and `primary` lists a replica as
    /// online. `primary` must not receive writes meanwhile.
    #[track_caller]
    pub fn wait_for_sync_with(&self, primary: &Server) {
        let (mut replica_client, mut primary_client) = (self.connect(), primary.connect());
        wait_until("the replica is in sync", || {
            let mut is_field_equal =
                |field| replica_client.get_info_field(field) == primary_client.get_info_field(field);
            let is_in_sync = is_field_equal("master_replid") && is_field_equal("master_repl_offset");
            let info = replica_client.call("INFO replication").to_text();
            assert!(!info.contains("master_link_stopped:1"), "{info}");
            is_in_sync
                && info.contains("link_status:up")
                && primary_client.call("INFO replication").to_text().contains("online")
        });
    }
}

//! Atomic slot migration in a cluster in which each shard has one ternkv node and one Redis node.

use crate::reference::Reference;
use crate::support::cluster::{attach_replica, form_cluster, start_node};
use crate::support::slot_migration::{assert_migration_loses_no_write, create_keys};
use crate::support::{Server, find_free_port};

fn start_redis_node() -> Server {
    let protection_flag =
        if crate::reference::is_redis_outdated() { "" } else { "--cluster-bus-port-protected-mode no" };
    Reference::Redis
        .start_server(&format!("--cluster-enabled yes --cluster-port {} {protection_flag}", find_free_port()))
}

#[test]
fn slots_migrate_to_redis_and_back() {
    let [ternkv_primary, ternkv_replica] = [(); 2].map(|()| start_node("", |_| {}));
    let [redis_primary, redis_replica] = [(); 2].map(|()| start_redis_node());
    ternkv_primary.connect().call_ok("CLUSTER ADDSLOTSRANGE 0 8191");
    redis_primary
        .connect()
        .run_commands(&["CLUSTER ADDSLOTSRANGE 8192 16383", "CONFIG SET repl-diskless-sync-delay 0"]);
    form_cluster(&[&ternkv_primary, &redis_primary, &ternkv_replica, &redis_replica]);
    attach_replica(&redis_replica, &ternkv_primary);
    attach_replica(&ternkv_replica, &redis_primary);
    create_keys(&ternkv_primary);
    let shards = [[&ternkv_primary, &redis_replica], [&redis_primary, &ternkv_replica]];
    assert_migration_loses_no_write(&shards[0], &shards[1]);
    assert_migration_loses_no_write(&shards[1], &shards[0]);
    assert_eq!([&ternkv_primary, &redis_primary].map(|node| node.connect().get_stat("sync_full")), [1, 1]);
}

//! The example module, and the persistence and replication of its data type.

use super::{TALLY_MODULE, assert_replies, build_load_flags, get_module_stat};
use crate::support::{Launcher, Server, for_each_thread_mode, wait_until};

#[test]
fn example_module_commands_work_as_documented() {
    for_each_thread_mode(&build_load_flags(&TALLY_MODULE), |server| {
        let mut client = server.connect();
        assert_replies(
            &mut client,
            &[
                ("TALLY.GET t", "nil"),
                ("TALLY.ADD t 1", ":1"),
                ("TALLY.ADD t x", "-ERR not a number"),
                ("TALLY.ADD t", "-ERR wrong number of arguments for 'tally.add' command"),
                ("EVAL \"return redis.call('tally.add', 't', 2)\" 0", ":2"),
                ("TALLY.GET t", "['count', :2, 'sum', '3']"),
                ("TALLY.MEAN t", "'1.5'"),
                ("TALLY.LATER t 4 1", "'scheduled'"),
            ],
        );
        wait_until("the timer has fired", || client.call("TALLY.GET t") == "['count', :3, 'sum', '7']");
        assert_eq!(server.connect_resp3().call("TALLY.GET t"), "{'count': :3, 'sum': ,7}");
        assert_eq!((get_module_stat(&mut client, "tally_additions"), client.get_stat("total_error_replies")), (3, 2));
    });
}

#[test]
fn module_value_supports_generic_key_commands() {
    let server = Server::start(&build_load_flags(&TALLY_MODULE));
    let mut client = server.connect();
    assert_replies(
        &mut client,
        &[
            ("TALLY.ADD t 5", ":1"),
            ("TYPE t", "+tally-sum"),
            ("GET t", "-WRONGTYPE Operation against a key holding the wrong kind of value"),
            ("COPY t u", "-ERR not supported for this module key"),
            ("RENAME t u", "+OK"),
            ("SCAN 0 TYPE tally-sum", "['0', ['u']]"),
        ],
    );
    assert!(client.call("MEMORY USAGE u").as_integer() > 16);
    let payload = client.call("DUMP u");
    assert_eq!(client.call_args(&[b"RESTORE", &b"v"[..], b"0", payload.as_bytes()]), "+OK");
    assert_eq!(client.call("TALLY.GET v"), "['count', :1, 'sum', '5']");
    let error_reply = Server::start("").connect().call_args(&[b"RESTORE", &b"v"[..], b"0", payload.as_bytes()]);
    assert_eq!(error_reply, "-ERR Bad data format: ternkv cannot load a value of the module type tally-sum");
}

#[test]
fn module_values_count_towards_used_memory_until_freed() {
    let server = Server::start(&format!("{} --appendonly no", build_load_flags(&TALLY_MODULE)));
    let mut client = server.connect();
    let mut get_used_memory_after = |template: &str| {
        for batch in 0..20 {
            client
                .call_pipeline(&Vec::from_iter((0..1000).map(|key| template.replace('#', &format!("{batch}:{key}")))));
        }
        client.get_stat("used_memory")
    };
    let used_with_module_values = get_used_memory_after("TALLY.ADD # 1");
    assert!(get_used_memory_after("SET # v") < used_with_module_values - 20_000 * 16);
}

#[test]
fn snapshot_of_module_values_is_point_in_time() {
    const KEY_COUNT: usize = 20_000;
    let mut server = Server::start(&format!("{} --appendonly no", build_load_flags(&TALLY_MODULE)));
    let mut client = server.connect();
    let add_commands = Vec::from_iter((0..KEY_COUNT).map(|key| format!("TALLY.ADD {key} {key}")));
    client.call_pipeline(&add_commands);
    client.call("BGSAVE");
    client.call_pipeline(&add_commands);
    client.wait_for_stat("rdb_bgsave_in_progress", 0);
    server.restart("");
    let mut client = server.connect();
    let values = client.call_pipeline(&Vec::from_iter((0..KEY_COUNT).map(|key| format!("TALLY.GET {key}"))));
    for (key, value) in values.as_items().iter().enumerate() {
        assert_eq!(value.to_string(), format!("['count', :1, 'sum', '{key}']"));
    }
    assert_eq!(get_module_stat(&mut client, "tally_additions"), KEY_COUNT as u64);

    let mut launcher_without_module = Launcher::for_ternkv("--appendonly no");
    std::fs::copy(server.get_path("dump.rdb"), launcher_without_module.get_path("dump.rdb")).unwrap();
    assert!(!launcher_without_module.run_to_exit().success());
    assert!(
        launcher_without_module.read_output().contains("a value of the module type tally-sum"),
        "{}",
        launcher_without_module.read_output()
    );
}

#[test]
fn values_survive_a_crash_in_the_aof_and_in_its_base() {
    let mut server = Server::start(&format!("{} --appendonly yes", build_load_flags(&TALLY_MODULE)));
    let mut client = server.connect();
    client.call_pipeline(&["TALLY.ADD t 1", "EXPIRE t 1000", "BGREWRITEAOF"]);
    wait_until("the rewrite is done", || {
        client.get_stat("aof_rewrite_scheduled") + client.get_stat("aof_rewrite_in_progress") == 0
    });
    client.call_pipeline(&["TALLY.ADD t 2", "TALLY.LATER t 4 1"]);
    wait_until("the timer has fired", || client.call("TALLY.GET t") == "['count', :3, 'sum', '7']");
    server.restart("");
    assert_replies(&mut server.connect(), &[("TALLY.GET t", "['count', :3, 'sum', '7']"), ("PERSIST t", ":1")]);
}

#[test]
fn module_values_replicate_by_full_sync_and_by_the_stream() {
    for_each_thread_mode(&build_load_flags(&TALLY_MODULE), |primary| {
        let (replica, mut writer) = (Server::start(&build_load_flags(&TALLY_MODULE)), primary.connect());
        replica.connect().run_commands(&["TALLY.ADD stray 1"]);
        writer.run_commands(&["TALLY.ADD t 1", "TALLY.ADD u 1"]);
        replica.replicate_from(primary);
        writer.run_commands(&["TALLY.ADD t 2", "TALLY.LATER t 4 1"]);
        let (mut reader, expected) = (replica.connect(), "['count', :3, 'sum', '7']");
        wait_until("the timer's effect is replicated", || reader.call("TALLY.GET t") == expected);
        assert_eq!(
            (reader.call("KEYS *").into_sorted().to_string(), get_module_stat(&mut reader, "tally_additions")),
            ("['t', 'u']".into(), 4)
        );
        reader.call("TALLY.ADD t 1").assert_starts_with("-READONLY");
    });
}

use crate::commands::testing::{Harness, START_TIME_MS};

/// Creates a server whose stream `s` has the entries 1 to `len`, and a group `g` that has read none.
fn create_server_with_entries(len: usize) -> Harness {
    let mut server = Harness::with_settings(&[("stream-node-max-entries", "3")]);
    server.run_command("XGROUP CREATE s g 0 MKSTREAM");
    (1..=len).for_each(|id| drop(server.run_command(&format!("XADD s {id} f v{id}"))));
    server.take_propagated();
    server
}

#[test]
fn ids_are_strictly_increasing() {
    let mut server = Harness::new();
    server.assert_replies(&[
        ("XADD s 0-* a 1", "0-1"),
        ("XADD s * a 2", "1700000000000-0"),
        ("XADD s * b 3", "1700000000000-1"),
        ("XADD s 5-* a 4", "-ERR The ID specified in XADD is equal or smaller than the target stream top item"),
        ("XREVRANGE s + (0-1", "[[1700000000000-1, [b, 3]], [1700000000000-0, [a, 2]]]"),
        ("XSETID s 18446744073709551615-18446744073709551615", "+OK"),
        ("XADD s * a 5", "-ERR The stream has exhausted the last possible ID, unable to add more items"),
        ("XGROUP CREATE t g x MKSTREAM", "-ERR Invalid stream ID specified as stream command argument"),
        ("XINFO GROUPS t", "-ERR no such key"),
    ]);
}

#[test]
fn approximate_trim_removes_whole_blocks_and_is_propagated_as_exact_trim() {
    let mut server = create_server_with_entries(10);
    server.assert_replies(&[("XTRIM s MAXLEN ~ 0 LIMIT 2", ":0"), ("XTRIM s MINID ~ 6", ":3")]);
    server.assert_replies(&[("XADD s MAXLEN ~ 3 * f v", "1700000000000-0")]);
    assert_eq!(server.take_propagated(), ["XTRIM s MAXLEN 7", "XADD s MAXLEN 5 1700000000000-0 f v"]);
}

#[test]
fn block_boundaries_match_redis() {
    let mut server = Harness::new();
    (1..=100).for_each(|seq| drop(server.run_command(&format!("XADD s 1-{seq} a {} b {seq}000", "x".repeat(70)))));
    server.assert_replies(&[("XTRIM s MAXLEN ~ 40", ":47")]);
}

#[test]
fn blocked_xread_returns_entries_after_last_id_at_call_time() {
    let mut server = create_server_with_entries(1);
    let reader = server.connect_client();
    assert_eq!(server.run_command_as(reader, "XREAD BLOCK 0 STREAMS other s $ $"), "");
    server.run_command("XADD s 2 f v");
    assert_eq!(server.take_output(reader), "[[s, [[2-0, [f, v]]]]]");
}

#[test]
fn blocked_consumers_are_served_in_fifo_order_and_fail_when_group_is_destroyed() {
    let mut server = create_server_with_entries(0);
    let readers = [server.connect_client(), server.connect_client()];
    for reader in readers {
        assert_eq!(server.run_command_as(reader, &format!("XREADGROUP GROUP g c{reader} BLOCK 0 STREAMS s >")), "");
    }
    server.run_command("XADD s 1 f v");
    assert_eq!(readers.map(|reader| server.take_output(reader)), ["[[s, [[1-0, [f, v]]]]]", ""]);
    server.run_command("XGROUP DESTROY s g");
    assert!(server.take_output(readers[1]).starts_with("-NOGROUP"));
}

#[test]
fn xreadgroup_claim_unblocks_when_entry_becomes_idle_or_is_nacked() {
    let mut server = create_server_with_entries(1);
    let reader = server.connect_client();
    server.run_command("XREADGROUP GROUP g a STREAMS s >");
    assert_eq!(server.run_command_as(reader, "XREADGROUP GROUP g b BLOCK 0 CLAIM 100 STREAMS s >"), "");
    server.advance_clock(50);
    server.run_command("XCLAIM s g a 0 1");
    server.advance_clock(99);
    assert_eq!((server.take_output(reader).as_str(), server.engine.get_next_deadline()), ("", START_TIME_MS + 150));
    server.advance_clock(2);
    assert_eq!(server.take_output(reader), "[[s, [[1-0, [f, v1], :101, :2]]]]");

    assert_eq!(server.run_command_as(reader, "XREADGROUP GROUP g b BLOCK 0 CLAIM 100 STREAMS s >"), "");
    server.assert_replies(&[("XNACK s g SILENT IDS 1 1", ":1")]);
    assert_eq!(server.take_output(reader), format!("[[s, [[1-0, [f, v1], :{}, :2]]]]", START_TIME_MS + 151));
    assert_eq!(server.engine.get_next_deadline(), crate::store::NEVER);
}

#[test]
fn lag_is_null_while_unread_range_contains_deleted_entry() {
    let mut server = create_server_with_entries(4);
    let get_progress =
        |server: &mut Harness| server.run_command("XINFO GROUPS s").split_once("entries-read, ").unwrap().1.to_owned();
    server.run_command("XREADGROUP GROUP g c COUNT 1 STREAMS s >");
    assert_eq!(get_progress(&mut server), ":1, lag, :3]]");
    server.run_command("XDEL s 3");
    assert_eq!(get_progress(&mut server), ":1, lag, nil]]");
    server.run_command("XREADGROUP GROUP g c STREAMS s >");
    assert_eq!(get_progress(&mut server), ":4, lag, :0]]");
}

#[test]
fn acked_policy_keeps_entries_that_groups_still_reference() {
    let mut server = create_server_with_entries(5);
    server.run_command("XREADGROUP GROUP g c COUNT 4 STREAMS s >");
    server.assert_replies(&[
        ("XACK s g 2 9", ":1"),
        ("XTRIM s MAXLEN 0 ACKED", ":1"),
        ("XDELEX s ACKED IDS 2 1 5", "[:2, :2]"),
        ("XACKDEL s g ACKED IDS 2 1 5", "[:1, :-1]"),
        ("XDEL s 3", ":1"),
        ("XAUTOCLAIM s g d 0 - JUSTID", "[0-0, [4-0], [3-0]]"),
        ("XPENDING s g", "[:1, 4-0, 4-0, [[d, 1]]]"),
    ]);
}

#[test]
fn group_change_is_propagated_but_does_not_invalidate_watch() {
    let mut server = create_server_with_entries(1);
    server.run_command("XREADGROUP GROUP g c STREAMS s >");
    let expected_xclaim = format!("XCLAIM s g c 0 1-0 TIME {START_TIME_MS} RETRYCOUNT 1 FORCE JUSTID");
    assert_eq!(server.take_propagated(), ["MULTI", &expected_xclaim, "XGROUP SETID s g 1-0 ENTRIESREAD 1", "EXEC"]);
    server.assert_replies(&[("WATCH s", "+OK"), ("XACK s g 1", ":1"), ("MULTI", "+OK"), ("EXEC", "[]")]);
    assert_eq!(server.take_propagated(), ["XACK s g 1"]);
}

#[test]
fn replay_with_different_clock_and_block_size_yields_same_state() {
    let get_state = |server: &mut Harness| {
        let full_info = server.run_command("XINFO STREAM s FULL COUNT 0");
        // The block layout and consumer timestamps are local to each server.
        let is_local = |token: &str| token.starts_with("radix-tree") || token.ends_with("-time");
        let tokens = Vec::from_iter(full_info.split(", "));
        Vec::from_iter(tokens.windows(2).filter(|pair| !is_local(pair[0])).map(|pair| pair[1].to_owned()))
    };
    for seed in 0..8 {
        let (mut rng, mut server, mut replica) =
            (fastrand::Rng::with_seed(seed), create_server_with_entries(0), Harness::new());
        replica.run_command("XGROUP CREATE s g 0 MKSTREAM");
        replica.advance_clock(1_000_000);
        for _ in 0..400 {
            server.advance_clock(1);
            let (id, number) = (server.host.clock.now_ms - rng.i64(0..25), rng.u8(1..12));
            let mut pick_random = |choices: &[&'static str]| choices[rng.usize(..choices.len())];
            let (group, consumer) = (pick_random(&["g", "g", "h"]), pick_random(&["a", "b", "c"]));
            let (policy, mode) =
                (pick_random(&["KEEPREF", "DELREF", "ACKED"]), pick_random(&["SILENT", "FAIL", "FATAL"]));
            let (trim_operator, no_ack) = (pick_random(&["~", "="]), pick_random(&["", "", "NOACK"]));
            let command = match rng.u8(..24) {
                0..7 => "XADD s * f v".to_owned(),
                7..10 => format!("XADD s {policy} MAXLEN {trim_operator} {number} * f v"),
                10 => format!("XTRIM s MINID {trim_operator} {id} {policy}"),
                11..14 => format!("XREADGROUP GROUP {group} {consumer} COUNT {number} {no_ack} STREAMS s >"),
                14 => format!("XREADGROUP GROUP {group} {consumer} COUNT 2 CLAIM {number} {no_ack} STREAMS s >"),
                15 => format!("XREADGROUP GROUP {group} {consumer} STREAMS s 0"),
                16 => format!("XCLAIM s {group} {consumer} {number} {id} IDLE {number} FORCE LASTID {id}"),
                17 => format!("XAUTOCLAIM s {group} {consumer} {number} - COUNT 2"),
                18 => format!("XACK s {group} {id}"),
                19 => format!("XNACK s {group} {mode} IDS 1 {id} FORCE"),
                20 => format!("XACKDEL s {group} {policy} IDS 1 {id}"),
                21 => format!("XDELEX s {policy} IDS 1 {id}"),
                22 => format!("XGROUP DELCONSUMER s {group} {consumer}"),
                _ => "XGROUP CREATE s h $".to_owned(),
            };
            assert!(!server.run_command(&command).starts_with("-ERR"), "{command}");
            replica.replicate_from(&mut server);
            assert_eq!(get_state(&mut replica), get_state(&mut server), "seed {seed}: {command}");
        }
    }
}

#[test]
fn acked_trim_continues_past_block_with_pending_entries() {
    let mut server = create_server_with_entries(6);
    server.run_command("XREADGROUP GROUP g c STREAMS s >");
    server.assert_replies(&[("XACK s g 4 5 6", ":3"), ("XTRIM s MAXLEN 4 ACKED", ":2"), ("XDEL s 4 5", ":0")]);
}

#[test]
fn maxcount_limits_the_entries_of_all_streams() {
    let mut server = create_server_with_entries(3);
    server.assert_replies(&[
        ("COPY s t", ":1"),
        (
            "XREAD COUNT 2 MAXCOUNT 3 STREAMS s t s 0 0 0",
            "[[s, [[1-0, [f, v1]], [2-0, [f, v2]]]], [t, [[1-0, [f, v1]]]]]",
        ),
        ("XREADGROUP GROUP g c MAXCOUNT 1 STREAMS s t > >", "[[s, [[1-0, [f, v1]]]]]"),
        ("XINFO CONSUMERS t g", "[]"),
        ("XREAD MAXCOUNT 1 STREAMS s t 0 x", "-ERR Invalid stream ID specified as stream command argument"),
        ("XREAD COUNT 2 MAXCOUNT 1 STREAMS s 0", "-ERR MAXCOUNT must be greater than or equal to COUNT"),
        ("XREAD MAXSIZE 0 STREAMS s 0", "-ERR MAXSIZE must be a positive integer"),
    ]);
}

#[test]
fn maxsize_ends_the_reply_with_the_entry_that_reaches_it() {
    // In RESP2, a stream's key takes 11 bytes, an entry 32, and the header of the entries 4.
    let (one_entry, two_entries) = ("[s, [[2-0, [f, v2]]]]", "[s, [[2-0, [f, v2]], [3-0, [f, v3]]]]");
    for (max_size, expected_streams) in [
        (1, one_entry.to_owned()),
        (43, one_entry.to_owned()),
        (44, two_entries.to_owned()),
        (79, two_entries.to_owned()),
        (80, format!("{two_entries}, [t, []]")),
        (91, format!("{two_entries}, [t, [[2-0, [f, v2]]]]")),
    ] {
        let (mut server, expected_reply) = (create_server_with_entries(3), format!("[{expected_streams}]"));
        server.assert_replies(&[("XGROUP SETID s g 1", "+OK"), ("COPY s t", ":1")]);
        let (xread, xreadgroup) =
            (format!("XREAD MAXSIZE {max_size}"), format!("XREADGROUP GROUP g c MAXSIZE {max_size}"));
        server.assert_replies(&[
            (&format!("{xread} STREAMS s t 1 1"), &expected_reply),
            (
                &format!("EVAL \"return redis.call('XREAD','MAXSIZE',{max_size},'STREAMS','s','t',1,1)\" 0"),
                &expected_reply,
            ),
            ("CONFIG SET deferred-command-threshold 0", "+OK"),
            (&format!("{xread} STREAMS s t 1 1"), &expected_reply),
            (&format!("{xreadgroup} STREAMS s t > >"), &expected_reply),
            (&format!("{xreadgroup} STREAMS s t 0 0"), &expected_reply),
        ]);
    }
}

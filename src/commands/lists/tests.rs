use crate::commands::testing::Harness;

const WRONG_TYPE_ERROR: &str = "-WRONGTYPE Operation against a key holding the wrong kind of value";

/// Asserts the `(command, expected reply)` pairs in `cases` with the listpack encoding and with the quicklist encoding.
#[track_caller]
fn assert_replies_in_both_encodings(cases: &[(&str, &str)]) {
    for size in ["-2", "1"] {
        Harness::with_settings(&[("list-max-listpack-size", size)]).assert_replies(cases);
    }
}

/// Creates a server with one extra client per element of `commands`, and asserts that each command blocks.
fn create_server_with_blocked_clients(commands: &[&str]) -> Harness {
    let mut server = Harness::new();
    for command in commands {
        let client = server.connect_client();
        assert_eq!(server.run_command_as(client, command), "", "{command}");
    }
    server
}

fn collect_replies<const CLIENTS: usize>(server: &mut Harness) -> [String; CLIENTS] {
    std::array::from_fn(|index| server.take_output(index + 1))
}

#[test]
fn push_and_pop_work_at_both_ends() {
    assert_replies_in_both_encodings(&[
        ("LPUSHX l a", ":0"),
        ("LPUSH l b a", ":2"),
        ("RPUSHX l c d e", ":5"),
        ("LRANGE l 1 -2", "[b, c, d]"),
        ("LINDEX l -1", "e"),
        ("LINDEX l 5", "nil"),
        ("RPOP l 2", "[e, d]"),
        ("LPOP l 0", "[]"),
        ("LPOP l -1", "-ERR value is out of range, must be positive"),
        ("LPOP l 1 1", "-ERR wrong number of arguments for 'lpop' command"),
        ("LPOP l", "a"),
        ("LMPOP 2 none l RIGHT COUNT 9", "[l, [c, b]]"),
        ("LSET l 0 x", "-ERR no such key"),
    ]);
}

#[test]
fn lpos_linsert_lset_lrem_and_ltrim_work_on_inner_elements() {
    assert_replies_in_both_encodings(&[
        ("RPUSH l a b a c a", ":5"),
        ("LPOS l a RANK -2", ":2"),
        ("LPOS l a COUNT 0 MAXLEN 4", "[:0, :2]"),
        ("LPOS l a RANK", "-ERR syntax error"),
        ("LINSERT l AFTER c d", ":6"),
        ("LINSERT l BEFORE z d", ":-1"),
        ("LSET l -5 B", "+OK"),
        ("LSET l 6 x", "-ERR index out of range"),
        ("LREM l -2 a", ":2"),
        ("LRANGE l 0 -1", "[a, B, c, d]"),
        ("LTRIM l 1 2", "+OK"),
        ("LRANGE l 0 -1", "[B, c]"),
        ("LTRIM l 1 0", "+OK"),
        ("EXISTS l", ":0"),
    ]);
}

#[test]
fn failed_move_does_not_lose_element() {
    assert_replies_in_both_encodings(&[
        ("RPUSH l a b", ":2"),
        ("SET text x", "+OK"),
        ("LMOVE l text LEFT LEFT", WRONG_TYPE_ERROR),
        ("LMOVE none text LEFT LEFT", "nil"),
        ("RPOPLPUSH l m", "b"),
        ("LMOVE l l LEFT RIGHT", "a"),
        ("LMOVE l m LEFT RIGHT", "a"),
        ("LRANGE m 0 -1", "[b, a]"),
        ("EXISTS l", ":0"),
    ]);
}

#[test]
fn pop_or_move_that_empties_list_counts_as_one_change() {
    let mut server = Harness::new();
    server.assert_replies(&[("RPUSH l a", ":1"), ("RPOPLPUSH l m", "a"), ("LPOP m", "a")]);
    assert_eq!(server.engine.keyspace.change_count, 3);
}

#[test]
fn list_converts_back_to_listpack_at_half_the_limit() {
    let mut server = Harness::with_settings(&[("list-max-ziplist-size", "4")]);
    for (command, encoding) in
        [("RPUSH l a b c d", "listpack"), ("RPUSH l e", "quicklist"), ("LPOP l 2", "quicklist"), ("LPOP l", "listpack")]
    {
        server.run_command(command);
        assert_eq!(server.run_command("OBJECT ENCODING l"), encoding, "{command}");
    }
}

#[test]
fn blocked_clients_are_served_in_fifo_order() {
    let mut server = create_server_with_blocked_clients(&[
        "BLPOP other q q 0",
        "BLMPOP 0 1 q RIGHT COUNT 2",
        "BRPOP q 0",
        "BLPOP q 0",
    ]);
    server.assert_replies(&[("RPUSH q a b c d", ":4"), ("LLEN q", ":0")]);
    assert_eq!(collect_replies(&mut server), ["[q, a]", "[q, [d, c]]", "[q, b]", ""]);
    assert_eq!(server.take_propagated(), ["RPUSH q a b c d", "LPOP q", "RPOP q 2", "RPOP q"]);
    server.run_command_as(1, "BLPOP q 0");
    server.assert_replies(&[("RPUSH q e", ":1"), ("RPUSH other f", ":1"), ("LLEN other", ":1")]);
    assert_eq!(collect_replies(&mut server), ["", "", "", "[q, e]"]);
}

#[test]
fn lmpop_is_propagated_with_actual_pop_count() {
    let mut server = Harness::new();
    server.assert_replies(&[("RPUSH q a b", ":2"), ("LMPOP 2 none q LEFT COUNT 9", "[q, [a, b]]")]);
    assert_eq!(server.take_propagated(), ["RPUSH q a b", "LPOP q 2"]);
}

#[test]
fn move_unblocks_clients_blocked_on_destination() {
    let mut server = create_server_with_blocked_clients(&[
        "BLPOP c 0",
        "BRPOPLPUSH b c 0",
        "BLMOVE a b LEFT RIGHT 0",
        "BLMOVE c a LEFT LEFT 0",
    ]);
    server.run_command("RPUSH a job");
    assert_eq!(collect_replies(&mut server), ["[c, job]", "job", "job", ""]);
    assert_eq!(server.take_propagated(), ["RPUSH a job", "LMOVE a b LEFT RIGHT", "RPOPLPUSH b c", "LPOP c"]);
}

#[test]
fn failed_blocking_move_leaves_element_for_next_blocked_client() {
    let mut server = create_server_with_blocked_clients(&["BRPOPLPUSH q text 0", "BLPOP q 0"]);
    server.assert_replies(&[("SET text x", "+OK"), ("RPUSH q a", ":1")]);
    assert_eq!(collect_replies(&mut server), [WRONG_TYPE_ERROR, "[q, a]"]);
}

#[test]
fn blocked_client_sees_only_final_state_of_transaction() {
    let mut server = create_server_with_blocked_clients(&["BLPOP q 0"]);
    for command in ["MULTI", "RPUSH q a", "LPOP q", "BLPOP q 0", "BLMOVE q r LEFT LEFT 0", "SET q text"] {
        server.run_command(command);
    }
    server.assert_replies(&[("EXEC", "[:1, a, nil, nil, +OK]")]);
    assert_eq!(server.take_output(1), "");
    server.assert_replies(&[("DEL q", ":1"), ("RPUSH q b", ":1")]);
    assert_eq!(server.take_output(1), "[q, b]");
}

#[test]
fn blocking_command_times_out_and_pipelined_commands_resume() {
    let mut server = create_server_with_blocked_clients(&["BLPOP q 0.005", "BLMOVE q r LEFT LEFT 0.01"]);
    assert_eq!(server.run_command_as(1, "LLEN q"), "");
    server.advance_clock(4);
    assert_eq!(collect_replies(&mut server), ["", ""]);
    server.advance_clock(2);
    assert_eq!(collect_replies(&mut server), ["nil | :0", ""]);
    server.assert_replies(&[("RPUSH q a b", ":2"), ("LLEN q", ":1")]);
    server.advance_clock(100);
    assert_eq!(collect_replies(&mut server), ["", "a"]);
    server.assert_replies(&[
        ("BLPOP q -1", "-ERR timeout is negative"),
        ("BLPOP q 1e30", "-ERR timeout is out of range"),
        ("BLPOP q x", "-ERR timeout is not a float or out of range"),
    ]);
}

#[test]
fn disconnected_blocked_client_pops_nothing() {
    let mut server = create_server_with_blocked_clients(&["BLMOVE in out LEFT LEFT 5", "BLPOP in 0"]);
    server.run_command_as(1, "SET ghost 1");
    server.disconnect_client(1);
    server.assert_replies(&[("RPUSH in a b", ":2"), ("LLEN in", ":1"), ("LLEN out", ":0"), ("GET ghost", "nil")]);
    assert_eq!(server.take_output(2), "[in, a]");
    let blocked_clients = server.engine.clients.blocked();
    assert_eq!(
        (blocked_clients.client_count(), blocked_clients.key_count(), blocked_clients.timeout_client_count()),
        (0, 0, 0)
    );
}

#[test]
fn lmovem_replies_with_the_elements_in_destination_order() {
    for (options, expected_reply, expected_destination) in [
        ("LEFT LEFT", "[a]", "[a, x]"),
        ("LEFT LEFT COUNT 2 OBO", "[b, a]", "[b, a, x]"),
        ("LEFT LEFT COUNT 2 BULK", "[a, b]", "[a, b, x]"),
        ("LEFT RIGHT EXACTLY 2 OBO", "[a, b]", "[x, a, b]"),
        ("RIGHT LEFT COUNT 2 BULK", "[b, c]", "[b, c, x]"),
        ("RIGHT RIGHT COUNT 2 OBO", "[c, b]", "[x, c, b]"),
        ("RIGHT RIGHT COUNT 9223372036854775807 BULK", "[a, b, c]", "[x, a, b, c]"),
        ("LEFT LEFT EXACTLY 4 BULK", "nil", "[x]"),
        ("LEFT LEFT COUNT 0 BULK", "-ERR count should be greater than 0", "[x]"),
        ("LEFT LEFT COUNT 2", "-ERR syntax error", "[x]"),
    ] {
        assert_replies_in_both_encodings(&[
            ("RPUSH source a b c", ":3"),
            ("RPUSH destination x", ":1"),
            (&format!("LMOVEM source destination {options}"), expected_reply),
            ("LRANGE destination 0 -1", expected_destination),
        ]);
    }
}

#[test]
fn lmovem_rotates_a_whole_list_and_checks_the_destination_only_if_it_moves() {
    assert_replies_in_both_encodings(&[
        ("RPUSH l a b c", ":3"),
        ("EXPIRE l 100", ":1"),
        ("LMOVEM l l LEFT LEFT COUNT 3 OBO", "[c, b, a]"),
        ("TTL l", ":100"),
        ("SET string v", "+OK"),
        ("LMOVEM l string LEFT LEFT EXACTLY 4 OBO", "nil"),
        ("LMOVEM l string LEFT LEFT EXACTLY 3 OBO", WRONG_TYPE_ERROR),
        ("LRANGE l 0 -1", "[c, b, a]"),
    ]);
}

#[test]
fn blmovem_exactly_waits_for_enough_elements_without_delaying_other_clients() {
    let mut server = create_server_with_blocked_clients(&["BLMOVEM l out LEFT RIGHT 0 EXACTLY 2 BULK", "BLPOP l 0"]);
    server.assert_replies(&[("RPUSH l a", ":1"), ("RPUSH l b", ":1")]);
    assert_eq!([1, 2].map(|client| server.take_output(client)), ["", "[l, a]"]);
    server.take_propagated();
    server.assert_replies(&[("RPUSH l c", ":2"), ("EXISTS l", ":0")]);
    assert_eq!(server.take_output(1), "[b, c]");
    assert_eq!(server.take_propagated(), ["RPUSH l c", "LMOVEM l out LEFT RIGHT EXACTLY 2 BULK"]);
}

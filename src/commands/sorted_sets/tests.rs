use super::bounds::get_score_range_order_hint;
use super::members::get_zadd_order_hint;
use crate::commands::testing::Harness;
use crate::engine::OwnedArgs;
use crate::store::sorted_set::OrderHint::{AddToScore, Bound, SetScore};

const WRONG_TYPE_ERROR: &str = "-WRONGTYPE Operation against a key holding the wrong kind of value";

/// Asserts the `(command, expected reply)` pairs in `cases` with the listpack encoding and with the skiplist encoding.
/// The key `z` starts with four members.
#[track_caller]
fn assert_replies_in_both_encodings(cases: &[(&str, &str)]) {
    for limit in ["128", "0"] {
        let mut server = Harness::with_settings(&[("zset-max-ziplist-entries", limit)]);
        server.assert_replies(&[("ZADD z 2 c 1 a 2 b 3.5 d", ":4")]);
        server.assert_replies(cases);
    }
}

#[test]
fn order_hints_are_derived_from_score_arguments() {
    let build_args = |line: &str| OwnedArgs::build(|writer| writer.args(line.split(' ')));
    for (line, expected_hints) in [
        ("ZADD z 1 7 2 8", vec![Some(SetScore(1.0)), None, Some(SetScore(2.0))]),
        ("ZADD z XX INCR 1.5 a", vec![None, None, Some(AddToScore(1.5))]),
        ("ZADD z x a", vec![None]),
    ] {
        let args = build_args(line);
        let hints = (3..args.args().len()).map(|index| get_zadd_order_hint(&args.args(), index));
        assert_eq!(Vec::from_iter(hints), expected_hints, "{line}");
    }
    for (line, expected_hint) in
        [("ZCOUNT z (2 5", Some(Bound(2.0))), ("ZCOUNT z -inf 5", None), ("ZCOUNT z x 5", None)]
    {
        assert_eq!(get_score_range_order_hint(&build_args(line).args(), 1), expected_hint, "{line}");
    }
}

#[test]
fn zadd_options_control_which_scores_change() {
    assert_replies_in_both_encodings(&[
        ("ZADD z NX 9 a 5 e", ":1"),
        ("ZADD z XX CH 0 e 1 f", ":1"),
        ("ZADD z GT CH 0 a 4 b 7 g", ":2"),
        ("ZADD z LT INCR 1 a", "nil"),
        ("ZADD z INCR 0 a", "1"),
        ("ZINCRBY z 1.5 a", "2.5"),
        ("ZRANGE z 0 -1 WITHSCORES", "[e, 0, c, 2, a, 2.5, d, 3.5, b, 4, g, 7]"),
        ("ZADD missing XX 1 a", ":0"),
        ("EXISTS missing", ":0"),
    ]);
}

#[test]
fn rejected_command_changes_nothing() {
    assert_replies_in_both_encodings(&[
        ("ZADD z 9 a nan b", "-ERR value is not a valid float"),
        ("ZADD z 9 a 9", "-ERR syntax error"),
        ("ZADD z NX XX 9 a", "-ERR XX and NX options at the same time are not compatible"),
        ("ZADD z inf d", ":0"),
        ("ZINCRBY z -inf d", "-ERR resulting score is not a number (NaN)"),
        ("SET s x", "+OK"),
        ("ZUNIONSTORE z 2 z s", WRONG_TYPE_ERROR),
        ("ZRANGESTORE z s 0 -1", WRONG_TYPE_ERROR),
        ("ZMSCORE z a d x", "[1, inf, nil]"),
    ]);
}

#[test]
fn ranges_select_by_rank_score_or_lex() {
    assert_replies_in_both_encodings(&[
        ("ZREVRANGE z 1 -2", "[c, b]"),
        ("ZRANGE z +inf (1 BYSCORE REV LIMIT 1 5", "[c, b]"),
        ("ZRANGEBYSCORE z '' 1e999 LIMIT 3 -1", "[d]"),
        ("ZRANGEBYSCORE z 0 9 LIMIT -1 2", "[]"),
        ("ZRANGEBYSCORE z 0 9 LIMIT 9223372036854775807 9223372036854775807", "[]"),
        ("ZCOUNT z 3 1", ":0"),
        ("ZRANGEBYLEX z (a [c", "[b, c]"),
        ("ZLEXCOUNT z + +", ":0"),
        ("ZREVRANK z b WITHSCORE", "[:2, 2]"),
        ("ZRANGESTORE z z 0 2 REV", ":3"),
        ("ZREMRANGEBYSCORE z 2 2", ":2"),
        ("ZREMRANGEBYRANK z 0 -1", ":1"),
        ("EXISTS z", ":0"),
    ]);
}

#[test]
fn set_operations_accept_plain_sets_as_input() {
    assert_replies_in_both_encodings(&[
        ("SADD s a d 7", ":3"),
        ("SADD n 7 8", ":2"),
        ("ZUNION 3 z s n WEIGHTS 1 2 3 WITHSCORES", "[b, 2, c, 2, 8, 3, a, 3, 7, 5, d, 5.5]"),
        ("ZINTER 2 z s AGGREGATE MAX WITHSCORES", "[a, 1, d, 3.5]"),
        ("ZINTER 2 z s WEIGHTS 2 3 AGGREGATE COUNT WITHSCORES", "[a, 5, d, 5]"),
        ("ZINTERCARD 2 z s LIMIT 1", ":1"),
        ("ZADD one 0 b", ":1"),
        ("ZDIFF 4 z s one missing WITHSCORES", "[c, 2]"),
        ("ZINTERSTORE s 2 z missing", ":0"),
        ("EXISTS s", ":0"),
    ]);
}

#[test]
fn resp3_pairs_members_with_scores() {
    let mut server = Harness::new();
    server.run_command("HELLO 3");
    server.assert_replies(&[
        ("ZADD z 1 a 2 b 3 c", ":3"),
        ("ZRANGE z 0 0 WITHSCORES", "[[a, ,1]]"),
        ("ZSCAN z 0 MATCH b", "[0, [b, 2]]"),
        ("ZPOPMIN z", "[a, ,1]"),
        ("ZPOPMAX z 1", "[[c, ,3]]"),
        ("ZRANDMEMBER z -2 WITHSCORES", "[[b, ,2], [b, ,2]]"),
    ]);
}

#[test]
fn listpack_converts_to_skiplist_when_limit_is_exceeded() {
    Harness::with_settings(&[("zset-max-listpack-entries", "2"), ("zset-max-listpack-value", "3")]).assert_replies(&[
        ("ZADD z 1 a 2 abc", ":2"),
        ("OBJECT ENCODING z", "listpack"),
        ("ZADD z 3 c", ":1"),
        ("OBJECT ENCODING z", "skiplist"),
        ("ZRANGESTORE y z 0 0", ":1"),
        ("OBJECT ENCODING y", "listpack"),
        ("ZADD y 1 abcd", ":1"),
        ("OBJECT ENCODING y", "skiplist"),
    ]);
}

#[test]
fn blocked_clients_are_served_in_fifo_order_and_propagated_as_nonblocking_pops() {
    let mut server = Harness::new();
    let [first_client, second_client, third_client] = [(); 3].map(|()| server.connect_client());
    assert_eq!(server.run_command_as(first_client, "BZPOPMAX y z 0"), "");
    assert_eq!(server.run_command_as(second_client, "BZMPOP 0 1 z MIN COUNT 5"), "");
    assert_eq!(server.run_command_as(third_client, "BZPOPMIN z 0.01"), "");
    server.assert_replies(&[("ZADD z 1 a 2 b 3 c", ":3")]);
    assert_eq!(server.take_output(first_client), "[z, c, 3]");
    assert_eq!(server.take_output(second_client), "[z, [[a, 1], [b, 2]]]");
    assert_eq!(server.take_output(third_client), "");
    server.advance_clock(11);
    assert_eq!(server.take_output(third_client), "nil");
    assert_eq!(server.take_propagated(), ["ZADD z 1 a 2 b 3 c", "ZPOPMAX z", "ZPOPMIN z 2"]);
}

#[test]
fn blocking_pop_does_not_block_inside_transaction() {
    assert_replies_in_both_encodings(&[("MULTI", "+OK"), ("BZPOPMIN missing 0", "+QUEUED"), ("EXEC", "[nil]")]);
}

#[test]
fn zmove_selects_members_by_end_or_by_score() {
    assert_replies_in_both_encodings(&[
        ("ZMOVE z z MIN", "nil"),
        ("ZMOVE z out BYSCORE 9 +inf", "nil"),
        ("ZMOVE z out BYSCORE (1 +inf COUNT 1", "[[b, 2]]"),
        ("ZADD out 9 d", ":1"),
        ("ZMOVE z out MAX COUNT 2", "[[d, 3.5], [c, 2]]"),
        ("SET string v", "+OK"),
        ("ZMOVE z string MIN", WRONG_TYPE_ERROR),
        ("ZMOVE z out MIN COUNT 9223372036854775807", "[[a, 1]]"),
        ("ZMOVE z string MIN", "nil"),
        ("ZRANGE out 0 -1 WITHSCORES", "[a, 1, b, 2, c, 2, d, 3.5]"),
        ("ZMOVE out z MIN COUNT 0", "-ERR count should be greater than 0"),
        ("ZMOVE out z BYSCORE 1", "-ERR wrong number of arguments for 'zmove' command"),
    ]);
}

#[test]
fn zmovemember_leaves_members_that_fail_the_condition() {
    assert_replies_in_both_encodings(&[
        ("ZMOVEMEMBER z out XX MEMBERS 1 a", "nil"),
        ("ZADD out 9 a 9 b", ":2"),
        ("ZMOVEMEMBER z out MEMBERS 4 c a missing c NX", "[[c, 2]]"),
        ("ZMOVEMEMBER z out XX MEMBERS 2 d a", "[[a, 1]]"),
        ("ZMOVEMEMBER z out MEMBERS 2 d b", "[[d, 3.5], [b, 2]]"),
        ("EXISTS z", ":0"),
        ("ZRANGE out 0 -1 WITHSCORES", "[a, 1, b, 2, c, 2, d, 3.5]"),
        ("ZMOVEMEMBER out z MEMBERS 2 a", "-ERR The `num-members` parameter must match the number of arguments"),
        ("ZMOVEMEMBER out z NX XX MEMBERS 1 a", "-ERR XX and NX options at the same time are not compatible"),
        ("ZMOVEMEMBER out z NX XX MEMBERS", "-ERR syntax error"),
    ]);
}

#[test]
fn bzmove_blocks_on_its_source_and_is_propagated_as_zmove() {
    let mut server = Harness::new();
    let client = server.connect_client();
    assert_eq!(server.run_command_as(client, "BZMOVE z z MAX 0"), "nil");
    assert_eq!(server.run_command_as(client, "BZMOVE z out MAX 0 COUNT 5"), "");
    server.run_command("ZADD z 1 a 2 b");
    assert_eq!(server.take_output(client), "[[b, 2], [a, 1]]");
    assert_eq!(server.take_propagated(), ["ZADD z 1 a 2 b", "ZMOVE z out MAX COUNT 5"]);
}

#[test]
fn large_zmove_is_deferred() {
    let mut server = Harness::with_settings(&[("deferred-command-threshold", "40")]);
    server.assert_replies(&[("ZADD z 1 a 2 b 3 c 4 d", ":4")]);
    server.pause_jobs();
    server.assert_replies(&[("ZMOVE z out MIN", "[[a, 1]]"), ("ZMOVE z out MIN COUNT 3", "")]);
    server.resume_jobs();
    assert_eq!(server.take_output(0), "[[b, 2], [c, 3], [d, 4]]");
    server.assert_replies(&[("ZCARD out", ":4"), ("EXISTS z", ":0")]);
}

#[test]
fn xx_distinguishes_a_missing_key_from_an_empty_range() {
    assert_replies_in_both_encodings(&[
        ("ZRANGE missing 0 -1 XX", "nil"),
        ("ZREVRANGEBYLEX missing + - XX", "nil"),
        ("ZRANGEBYSCORE z 8 9 XX WITHSCORES", "[]"),
        ("ZRANGESTORE out z 0 -1 XX", "-ERR syntax error"),
    ]);
}

#[test]
fn zscan_noscores_returns_only_members() {
    assert_replies_in_both_encodings(&[
        ("ZSCAN z 0 NOSCORES MATCH d", "[0, [d]]"),
        ("SCAN 0 NOSCORES", "-ERR syntax error"),
    ]);
}

#[test]
fn restore_keeps_a_negative_zero_that_precedes_a_long_member() {
    let mut server = Harness::new();
    server.run_command(&format!("ZADD z 1 {} -0 zero", "x".repeat(65)));
    let copy_script = "EVAL \"return redis.call('RESTORE', 'copy', 0, redis.call('DUMP', 'z'))\" 0";
    server.assert_replies(&[(copy_script, "+OK"), ("ZSCORE copy zero", "-0")]);
}

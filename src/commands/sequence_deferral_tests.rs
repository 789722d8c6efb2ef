//! Tests which list, stream, array and string commands are deferred, and that deferring them changes no result.

use super::testing::Harness;

const ELEMENT_COUNT: usize = 1000;

/// Creates a server with a long list, array, stream and PEL, a contiguous string and a paged string.
fn create_server(threshold: &str) -> Harness {
    let mut server = Harness::new();
    for number in 1..=ELEMENT_COUNT {
        server.run_command(&format!("RPUSH list {:0200}", number % 500));
        server.run_command(&format!("ARINSERT array {number:0200}"));
        server.run_command(&format!("XADD stream {number} field {number:0200}"));
    }
    for command in [
        "LPUSH list first",
        "XGROUP CREATE stream new 0",
        "XGROUP CREATE stream old 0",
        "XREADGROUP GROUP old consumer STREAMS stream >",
        "XDEL stream 150",
        "SETRANGE string 1100000 a",
        "COPY string paged",
        "SETRANGE paged 262143 bc",
        "SETRANGE short 400 abc",
        "PFADD hll a b c",
        &format!("CONFIG SET deferred-command-threshold {threshold}"),
    ] {
        assert!(!server.run_command(command).starts_with('-'), "{command}");
    }
    server.advance_clock(10);
    server.take_propagated();
    server
}

fn count_jobs(server: &mut Harness) -> usize {
    let info = server.run_command("INFO stats");
    info.split_once("total_deferred_jobs:")
        .unwrap()
        .1
        .split(|it: char| !it.is_ascii_digit())
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

/// Each command, with true if a threshold of 100 defers it.
const COMMANDS: &[(&str, bool)] = &[
    ("LRANGE list 0 9", false),
    ("LRANGE list 3 -2", true),
    ("LINDEX list 700", false),
    ("LPOS list first", false),
    ("LPOS list first RANK -1", true),
    ("LPOS list first COUNT 0", true),
    ("LPOS list missing COUNT 0 MAXLEN 10", false),
    ("LINSERT list AFTER first first", false),
    ("LINSERT list AFTER missing new", true),
    ("LREM list 2 first", false),
    ("LINSERT list BEFORE {300} new", true),
    ("LREM list -1 {499}", false),
    ("LREM list 1 new", true),
    ("LREM list 0 {7}", true),
    ("LPOP list 5", false),
    ("RPOP list 60", true),
    ("BLMPOP 0 2 missing list LEFT COUNT 60", true),
    ("LMOVEM list other LEFT RIGHT COUNT 5 OBO", false),
    ("BLMOVEM list list RIGHT RIGHT 0 EXACTLY 60 BULK", true),
    ("LTRIM list 1 -2", false),
    ("RPUSH list {1} {2}", false),
    ("LTRIM list -3 -1", true),
    ("XRANGE stream 500 503", false),
    ("XRANGE stream - +", true),
    ("XRANGE stream 140 700 COUNT 400", true),
    ("XREVRANGE stream 700 (140", true),
    ("XREAD STREAMS stream 997", false),
    ("XREAD COUNT 900 STREAMS stream missing stream stream 5 0 $ 990", true),
    ("XREAD STREAMS stream stream 0 invalid", true),
    ("XREAD MAXSIZE 500 STREAMS stream 0", false),
    ("XREAD COUNT 300 MAXCOUNT 700 MAXSIZE 100000 STREAMS stream stream 0 0", true),
    ("XPENDING stream old", false),
    ("XPENDING stream old IDLE 5 - + 3", false),
    ("XPENDING stream old 998 + 1000", false),
    ("XPENDING stream old IDLE 5000 - + 3", true),
    ("XPENDING stream old - + 900 consumer", true),
    ("XINFO STREAM stream FULL COUNT 1", false),
    ("XINFO STREAM stream FULL COUNT 0", true),
    ("XINFO GROUPS stream", false),
    ("XINFO CONSUMERS stream old", false),
    ("XREADGROUP GROUP new consumer COUNT 2 STREAMS stream >", false),
    ("XREADGROUP GROUP new consumer MAXSIZE 500 STREAMS stream >", false),
    ("XREADGROUP GROUP new consumer COUNT 300 STREAMS stream >", true),
    ("XREADGROUP GROUP old consumer STREAMS stream >", false),
    ("XREADGROUP GROUP old consumer STREAMS stream 998", false),
    ("XREADGROUP GROUP old consumer STREAMS stream 100", true),
    ("XREADGROUP GROUP old other COUNT 50 CLAIM 5 STREAMS stream >", true),
    ("XAUTOCLAIM stream old other 0 - COUNT 2", false),
    ("XAUTOCLAIM stream old other 5000 - COUNT 20", true),
    ("XAUTOCLAIM stream old other 0 - COUNT 200", true),
    ("XINFO STREAM stream FULL COUNT 0", true),
    ("XGROUP DELCONSUMER stream old other", true),
    ("XADD stream MAXLEN 990 * field value", false),
    ("XTRIM stream MAXLEN 0 ACKED", true),
    ("XTRIM stream MINID 200 DELREF", true),
    ("XADD stream IDMPAUTO producer MAXLEN 5 * field value", true),
    ("XADD stream IDMPAUTO producer MAXLEN 0 * field value", false),
    ("XGROUP DESTROY stream new", false),
    ("ARGETRANGE array 9 0", false),
    ("ARGETRANGE array 1500 3", true),
    ("ARGETRANGE missing 0 500", true),
    ("ARSCAN array 0 18446744073709551614 LIMIT 5", false),
    ("ARSCAN array 2000 18446744073709551614", false),
    ("ARSCAN array 0 18446744073709551614", true),
    ("ARLASTITEMS array 5", false),
    ("ARLASTITEMS array 500", true),
    ("AROP array 0 99 USED", false),
    ("AROP array 0 999 USED", true),
    ("AROP array 0 999 SUM", true),
    ("ARGREP array - + MATCH 3 LIMIT 1", false),
    ("ARGREP array - + MATCH 999 LIMIT 1", true),
    ("ARGREP array - + RE 7$ WITHVALUES", true),
    ("ARGREP array 0 0 RE (0{99}){99}", true),
    ("ARDELRANGE array 0 9", false),
    ("ARRING array 2000 new", false),
    ("ARRING array 900 new", true),
    ("COPY array copy", false),
    ("ARDELRANGE copy 3 850", true),
    ("GETRANGE paged 262140 262150", false),
    ("BITFIELD paged INCRBY u16 2097140 259 GET u16 2097144", false),
    ("BITCOUNT paged 262140 262150", false),
    ("BITCOUNT paged", true),
    ("BITPOS paged 1 262140", false),
    ("BITPOS paged 1 262150", true),
    ("BITOP XOR result paged string short", true),
    ("DIGEST short", false),
    ("DIGEST paged", true),
    ("DELEX paged IFDEQ 0123456789abcdef", true),
    ("SET paged new IFEQ old", false),
    ("SET result new IFDNE 0123456789abcdef", true),
    ("APPEND string suffix", false),
    ("SETBIT string 20000000 1", true),
    ("SETRANGE created 20000 a", true),
    ("BITFIELD short SET u8 200000 1", true),
    ("LCS hll hll", false),
    ("LCS short hll IDX", true),
    ("PFCOUNT hll missing", true),
    ("PFMERGE union hll", true),
];

#[test]
fn deferral_depends_on_requested_work_and_changes_no_result() {
    let [mut inline_server, mut server, mut deferring_server] = ["1000000000", "100", "0"].map(create_server);
    let run_command = |server: &mut Harness, command: &str| {
        let (reply, change_count) = (server.run_command(command), server.engine.keyspace.change_count);
        (reply, change_count, server.take_propagated())
    };
    for &(template, is_deferred) in COMMANDS {
        // `{n}` stands for the list element with number n.
        let expand_argument = |argument: &str| match argument.strip_prefix('{') {
            Some(number) => format!("{:0>200}", number.trim_end_matches('}')),
            None => argument.to_owned(),
        };
        let command = Vec::from_iter(template.split(' ').map(expand_argument)).join(" ");
        let (job_count, expected_result) = (count_jobs(&mut server), run_command(&mut inline_server, &command));
        assert!(run_command(&mut server, &command) == expected_result, "{template}");
        assert!(run_command(&mut deferring_server, &command) == expected_result, "{template}");
        assert_eq!(count_jobs(&mut server) - job_count, usize::from(is_deferred), "{template}");
    }
    for key in ["list", "array", "copy", "stream", "string", "paged", "short", "result", "created", "union"] {
        let [expected_dump, dumps @ ..] = [&mut inline_server, &mut server, &mut deferring_server].map(|server| {
            server.send_command(0, &["DUMP", key]);
            server.take_output_bytes(0)
        });
        assert!(dumps.iter().all(|dump| *dump == expected_dump), "{key}");
    }
}

#[test]
fn paged_and_contiguous_strings_give_the_same_replies() {
    let mut server = create_server("16384");
    server.run_command("BITOP OR string paged");
    for template in [
        "GET KEY",
        "GETRANGE KEY 5 -2",
        "DIGEST KEY",
        "BITCOUNT KEY 2097150 8800001 BIT",
        "BITPOS KEY 1 262145",
        "BITFIELD KEY INCRBY i64 2097130 123456789012 GET u9 2097148",
        "GETRANGE KEY 262130 262160",
        "INCRBYFLOAT KEY 1",
        "PFCOUNT KEY",
        "SORT list BY nosort GET KEY* LIMIT 0 1",
    ] {
        _ = ["string", "paged"].map(|key| server.run_command(&format!("COPY {key} {key}first REPLACE")));
        let [expected_reply, reply] = ["string", "paged"].map(|key| server.run_command(&template.replace("KEY", key)));
        assert!(reply == expected_reply, "{template}");
    }
}

#[test]
fn deferred_read_sees_the_values_at_its_start() {
    for (read_command, write_command) in
        [("LRANGE list 0 -1", "LSET list 900 new"), ("XRANGE stream - +", "XDEL stream 900")]
    {
        let mut server = create_server("100");
        let (expected_reply, writer) = (server.run_command(read_command), server.connect_client());
        server.pause_jobs();
        assert_eq!(server.run_command(read_command), "");
        assert!(matches!(&*server.run_command_as(writer, write_command), "+OK" | ":1"));
        server.resume_jobs();
        assert!(server.take_output(0) == expected_reply && server.run_command(read_command) != expected_reply);
    }
}

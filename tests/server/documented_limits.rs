//! Exceeds each limit in docs/limits.md by the minimum amount. The server runs with resource limits on memory and CPU
//! time, so a test fails if the server rejects a request only after doing the work.

use std::io::Write;

use crate::support::procfs::get_peak_resident_bytes;
use crate::support::{Client, Launcher, Server, encode_args};

/// Runs `test` on a server that is limited to ten seconds of CPU time, and asserts that its peak resident memory is at
/// most `max_resident_mb`.
fn run_with_resource_limits(max_resident_mb: u64, flags: &str, test: impl FnOnce(&Server, &mut Client)) {
    // `ulimit -d` also counts memory that is mapped but never accessed, such as stacks.
    let ulimit_command = format!("ulimit -t 10 && ulimit -d {}", (2 * max_resident_mb + 256) << 10);
    let server = Launcher::for_ternkv(&format!("--io-threads 2 {flags}")).with_shell_setup(&ulimit_command).start();
    let mut client = server.connect();
    test(&server, &mut client);
    assert_eq!(client.call("PING"), "+PONG");
    let peak_mb = get_peak_resident_bytes(server.pid()) >> 20;
    assert!(peak_mb <= max_resident_mb, "the server's resident memory reached {peak_mb} MB");
}

/// Asserts that `command` succeeds with `{N}` replaced by `max_valid`, unless that is `None`, and fails with `error`
/// for `over_limit`.
#[track_caller]
fn assert_limit(client: &mut Client, command: &str, max_valid: Option<i128>, over_limit: i128, error: &str) {
    let mut call_with_number = |number: i128| client.call(&command.replace("{N}", &number.to_string())).to_string();
    let valid_reply = max_valid.map(&mut call_with_number).unwrap_or_default();
    assert!(
        !valid_reply.contains(error) && !valid_reply.starts_with('-'),
        "{command} at its limit: {valid_reply:.200}"
    );
    let error_reply = call_with_number(over_limit);
    assert!(error_reply.contains(error), "{command} over its limit: {error_reply:.200}");
}

#[test]
fn oversized_request_is_rejected_at_its_header() {
    run_with_resource_limits(64, "--proto-max-bulk-len 8gb", |server, client| {
        client.send_raw(format!("ECHO {}\n", "x".repeat((64 << 10) - 5)));
        assert_eq!(client.read().as_bytes().len(), (64 << 10) - 5);
        for (request, error) in [
            (format!("ECHO {}", "x".repeat((64 << 10) - 4)), "too big inline request"),
            ("*2147483648\r\n".into(), "invalid multibulk length"),
            // With its 19 bytes of framing, this is 4 GB.
            ("*1\r\n$4294967277\r\n".into(), "invalid bulk length"),
        ] {
            let mut client = server.connect();
            client.send_raw(request);
            assert_eq!(client.read_until_closed(), format!("[-ERR Protocol error: {error}]"));
        }
        for request in ["*2147483647\r\n", "*1\r\n$4294967276\r\n"] {
            let mut client = server.connect();
            client.send_raw(request);
            client.assert_no_reply();
        }
    });
}

#[test]
fn connection_limits_are_enforced() {
    let send_and_read_until_closed = |client: &mut Client, request: &[u8]| {
        // The server may close the connection before the whole request is written.
        let _ = client.socket().write_all(request);
        client.read_until_closed().to_string()
    };
    let encode_echo = |len: usize| encode_args(&["ECHO", &"x".repeat(len)]);
    run_with_resource_limits(
        64,
        "--client-query-buffer-limit 1mb --client-output-buffer-limit 'pubsub 1mb 0 0'",
        |server, client| {
            let mut sender = server.connect();
            sender.send_raw(encode_echo((1 << 20) - 26));
            assert_eq!(sender.read().as_bytes().len(), (1 << 20) - 26);
            assert_eq!(send_and_read_until_closed(&mut sender, &encode_echo(2 << 20)[..(1 << 20) + 1]), "[]");

            client.call_ok("CONFIG SET client-query-buffer-limit 1gb");
            let mut subscriber = server.connect();
            subscriber.call("SUBSCRIBE news");
            client.call_args(&["PUBLISH", "news", &"x".repeat((1 << 20) - 1024)]);
            assert_eq!(subscriber.read().as_items().len(), 3);
            client.call_args(&["PUBLISH", "news", &"x".repeat(1 << 20)]);
            assert_eq!(subscriber.read_until_closed(), "[]");

            client.call_ok("CONFIG SET proto-max-bulk-len 1mb maxmemory-clients 512kb");
            assert!(
                send_and_read_until_closed(&mut server.connect(), b"*1\r\n$1048577\r\n")
                    .contains("invalid bulk length")
            );
            assert_eq!(
                send_and_read_until_closed(&mut server.connect(), &encode_echo(1 << 20)[..(512 << 10) + 1]),
                "[]"
            );

            client.call_ok("CONFIG SET requirepass sesame");
            let mut unauthenticated_client = server.connect();
            unauthenticated_client.call_args(&["x"; 10]).assert_starts_with("-ERR unknown command");
            unauthenticated_client.call_args(&["ECHO", &"x".repeat(16 << 10)]).assert_starts_with("-NOAUTH");
            assert!(
                send_and_read_until_closed(&mut unauthenticated_client, b"*11\r\n")
                    .contains("unauthenticated multibulk length")
            );
            assert!(
                send_and_read_until_closed(&mut server.connect(), b"*1\r\n$16385\r\n")
                    .contains("unauthenticated bulk length")
            );

            client.call_ok("CONFIG SET maxclients 1");
            assert_eq!(server.connect().read_until_closed(), "[-ERR max number of clients reached]");
        },
    );
}

#[test]
fn access_control_limits_are_enforced() {
    run_with_resource_limits(64, "", |server, client| {
        assert_limit(client, "ACL GENPASS {N}", Some(4096), 4097, "up to 4096");
        let rules = String::from_iter((1..4096).map(|db| format!(" +select|{db}")));
        client.call_ok(&format!("ACL SETUSER ann{rules}"));
        assert_limit(client, "ACL SETUSER ann +select|{N}", Some(4096), 4097, "at most 4096 command rules");
        server.connect().call_args(&["AUTH", &"n".repeat(1025), "x"]);
        assert_eq!(client.call("ACL LOG").as_items()[0].get_field("username").as_bytes().len(), 1024);

        std::fs::write(server.get_path("large.pem"), vec![b'\n'; (4 << 20) + 1]).unwrap();
        let tls_command =
            "CONFIG SET tls-cert-file large.pem tls-key-file large.pem tls-ca-cert-file large.pem tls-cluster yes";
        client.call(tls_command).assert_starts_with("-ERR");
        server.wait_for_log("at most 4 MB");
    });
}

#[test]
fn string_cannot_grow_beyond_proto_max_bulk_len() {
    run_with_resource_limits(64, "", |_, client| {
        assert_limit(client, "SETRANGE k {N} x", None, 512 << 20, "exceeds maximum allowed size");
        assert_limit(client, "SETBIT k {N} 1", None, 1 << 32, "bit offset is not");
        assert_limit(client, "BITFIELD k SET u1 {N} 1", None, 1 << 32, "bit offset is not");
        client.call_ok("CONFIG SET proto-max-bulk-len 1mb");
        assert_limit(client, "SETRANGE k {N} x", Some((1 << 20) - 1), 1 << 20, "exceeds maximum allowed size");
        assert_limit(client, "APPEND k {N}", None, 1, "exceeds maximum allowed size");
        client.call_pipeline(&["SETRANGE a 510 x", "SETRANGE b511 510 x", "SETRANGE b512 511 x"]);
        assert_limit(client, "LCS a b{N} LEN", Some(511), 512, "exceeds proto-max-bulk-len");
    });
}

#[test]
fn numeric_limits_match_the_documentation() {
    let max_i64 = i128::from(i64::MAX);
    run_with_resource_limits(64, "", |_, client| {
        client.call_pipeline(&["HSET h f v", "SADD s m", "ZADD z 1 m", "SET k v"]);
        for (command, max_valid, error) in [
            ("SELECT {N}", 15, "DB index is out of range"),
            ("INCRBY n {N}", max_i64, "not an integer or out of range"),
            ("BITFIELD b GET i{N} 0", 64, "Invalid bitfield type"),
            ("BITFIELD b GET u{N} 0", 63, "Invalid bitfield type"),
            ("XADD x {N}-0 f v", u64::MAX.into(), "Invalid stream ID"),
            ("GEOADD g {N} 0 m", 180, "invalid longitude,latitude"),
            ("GEOADD g 0 {N}e-8 m", 8_505_112_878, "invalid longitude,latitude"),
        ] {
            assert_limit(client, command, Some(max_valid), max_valid + 1, error);
        }
        client.call_ok("SELECT 0");
        assert_limit(client, "PEXPIREAT k {N}", Some(max_i64), max_i64 + 1, "not an integer or out of range");
        assert_limit(client, "HPEXPIREAT h {N} FIELDS 1 f", Some((1 << 46) - 1), 1 << 46, "invalid expire time");
        for command in ["HRANDFIELD h -{N}", "SRANDMEMBER s -{N}", "ZRANDMEMBER z -{N}"] {
            assert_limit(client, command, None, 10_000_001, "the reply would be too large");
        }
        let mut increment_by_float = |len: usize| client.call(&format!("INCRBYFLOAT f 1.{}", "0".repeat(len - 2)));
        assert_eq!(increment_by_float(5119), "'1'");
        assert_eq!(increment_by_float(5120), "-ERR value is not a valid float");
    });
}

#[test]
fn array_limits_match_the_documentation() {
    run_with_resource_limits(96, "", |_, client| {
        let max_index = i128::from(u64::MAX - 1);
        assert_limit(client, "ARSET a {N} x", Some(max_index), max_index + 1, "invalid array index");
        assert_limit(client, "ARGETRANGE a 1 {N}", Some(1_000_000), 1_000_001, "range exceeds maximum");
        assert_limit(client, "ARLASTITEMS a {N}", None, 1_000_001, "count exceeds maximum");
        assert_limit(client, "ARGREP a - + RE x{{N}}", Some(255), 256, "larger than 255");
        assert_limit(client, "ARGREP a - + RE ((x{255}){255}){{N}}", Some(1), 3, "too complex");
        let mut search = |predicates: String| client.call(&format!("ARGREP a 0 0 {predicates}")).to_string();
        let nest_groups = |depth| format!("RE {}x{}", "(".repeat(depth), ")".repeat(depth));
        for (max_valid, over_limit, error) in [
            ("EXACT x ".repeat(250), "EXACT x ".repeat(251), "too many predicates"),
            (format!("RE {}", "x".repeat(2048)), format!("RE {}", "x".repeat(2049)), "too long"),
            (nest_groups(250), nest_groups(251), "too complex"),
        ] {
            assert_eq!(search(max_valid), "[]");
            assert!(search(over_limit).contains(error), "{error}");
        }
    });
}

#[test]
fn srandmember_with_negative_count_is_limited_by_reply_size() {
    run_with_resource_limits(640, "", |_, client| {
        client.call_args(&["SADD", "s", &"m".repeat(1 << 20)]);
        assert_limit(client, "SRANDMEMBER s -{N}", None, 514, "the reply would be too large");
    });
}

#[test]
fn stream_entry_is_limited_to_one_gigabyte() {
    // A growing buffer may be copied, and the allocator releases the old pages only later.
    run_with_resource_limits(3300, "--client-query-buffer-limit 2gb --proto-max-bulk-len 1gb", |_, client| {
        client.send_raw("*5\r\n$4\r\nXADD\r\n$1\r\nx\r\n$1\r\n*\r\n");
        let megabyte = vec![b'x'; 1 << 20];
        for extra_byte in ["", "x"] {
            client.send_raw(format!("${}\r\n{extra_byte}", (512 << 20) + extra_byte.len()));
            (0..512).for_each(|_| client.send_raw(&megabyte));
            client.send_raw("\r\n");
        }
        assert_eq!(client.read(), "-ERR Elements are too large to be stored");
    });
}

#[test]
fn script_limits_are_enforced() {
    run_with_resource_limits(96, "--lua-memory-limit 16mb", |_, client| {
        let nested_table_code = "local t = {} for i = 2, {N} do t = {t} end";
        for (script, max_valid, over_limit, error) in [
            ("return #string.rep('x', {N})", Some(1 << 20), 16 << 20, "not enough memory"),
            ("return #string.rep('x', {N})", None, (512 << 20) + 1, "longer than 512 MB"),
            ("return select('#', unpack({}, 1, {N}))", Some(7990), 8001, "too many results to unpack"),
            (
                "local function f(n) return n > 0 and f(n - 1) + 1 or 0 end return f({N})",
                Some(15_000),
                20_001,
                "stack overflow",
            ),
            (&format!("{nested_table_code} return #cjson.encode(t)"), Some(1000), 1001, "excessive nesting"),
            ("return #{string.find('', string.rep('()', {N}))}", Some(32), 33, "too many captures"),
            ("local n = {N} return string.find(('a'):rep(n), ('a?'):rep(n))", Some(990), 1001, "pattern too complex"),
            ("return #struct.pack('i{N}', 1)", Some(32), 33, "larger than limit"),
        ] {
            assert_limit(client, &format!("EVAL \"{script}\" 0"), max_valid, over_limit, error);
        }
        // Parsing a reply of this depth needs more stack than a test thread has.
        let deep_reply_command = format!("EVAL '{nested_table_code} return t' 0");
        std::thread::scope(|scope| {
            let check_limit = || assert_limit(client, &deep_reply_command, Some(1000), 1002, "reached lua stack limit");
            std::thread::Builder::new().stack_size(64 << 20).spawn_scoped(scope, check_limit).unwrap();
        });
        client.call_ok("SCRIPT FLUSH");
        client.call_pipeline(&Vec::from_iter((0..501).map(|number| format!("EVAL 'return {number}' 0"))));
        assert_eq!(client.get_stat("number_of_cached_scripts"), 500);
        let infinite_loop = "FUNCTION LOAD '#!lua name=a\nwhile true do end'";
        assert_limit(client, infinite_loop, None, 0, "FUNCTION LOAD timeout");
    });
}

#[test]
fn errorstats_tracks_at_most_128_error_codes() {
    run_with_resource_limits(64, "", |_, client| {
        client.call_pipeline(&Vec::from_iter(
            (0..129).map(|code| format!("EVAL 'return {{err = ARGV[1]}}' 0 'E{code} x'")),
        ));
        assert_eq!(client.call("INFO errorstats").to_text().matches("errorstat_").count(), 128);
        assert_eq!(client.get_stat("total_error_replies"), 129);
    });
}

#[test]
fn config_limits_match_the_documentation() {
    let get_startup_error = |mut launcher: Launcher| {
        assert!(!launcher.run_to_exit().success());
        launcher.read_output()
    };
    let build_launcher = |flags: &str| Launcher::for_ternkv(flags).with_shell_setup("ulimit -t 10 && ulimit -d 400000");
    for (flags, error) in [
        ("--io-threads 257", "between 1 and 256"),
        ("--databases 1000001", "between 1 and 1000000"),
        ("--io-threads-cpulist 1024", "below 1024"),
        (&format!("--bind {}", "127.0.0.1 ".repeat(17)), "Too many bind addresses"),
    ] {
        assert!(get_startup_error(build_launcher(flags)).contains(error), "{flags}");
    }
    assert!(
        get_startup_error(build_launcher("").with_config_file("a.conf", &"#".repeat((16 << 20) + 1)))
            .contains("larger than 16 MiB")
    );
    let build_include_chain = |depth: usize| {
        let launcher = build_launcher("").with_config_file("0.conf", "include 1.conf");
        for number in 1..=depth {
            let include_line = if number < depth { format!("include {}.conf", number + 1) } else { String::new() };
            std::fs::write(launcher.get_path(&format!("{number}.conf")), include_line).unwrap();
        }
        launcher
    };
    build_include_chain(16).start();
    assert!(get_startup_error(build_include_chain(17)).contains("include depth exceeds 16"));
}

//! Command-level tests of scripts and functions. Tests of long-running scripts are in `tests/server/scripts.rs`.

use crate::commands::testing::Harness;

const SMALL_MEMORY_CONFIG: &[(&str, &str)] = &[("lua-memory-limit", "2mb")];
const READ_ONLY_ERROR: &str = "Attempt to modify a readonly table";

fn call_command(server: &mut Harness, args: &[&str]) -> String {
    server.send_command(0, args);
    server.take_output(0)
}

/// Runs `source` and returns the reply, without the script name and source location appended to errors.
fn eval_script(server: &mut Harness, source: &str) -> String {
    call_command(server, &["EVAL", source, "0"]).split(" script: ").next().unwrap().to_owned()
}

#[track_caller]
fn assert_script_replies(server: &mut Harness, cases: &[(&str, &str)]) {
    for (source, expected) in cases {
        assert_eq!(eval_script(server, source), *expected, "{source}");
    }
}

fn load_library(server: &mut Harness, name: &str, code: &str) -> String {
    call_command(server, &["FUNCTION", "LOAD", &format!("#!lua name={name}\n{code}")])
}

fn get_info_field(server: &mut Harness, field: &str) -> usize {
    let info = server.run_command("INFO");
    info.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap().parse().unwrap()
}

#[test]
fn values_convert_between_lua_and_resp() {
    let mut server = Harness::new();
    assert_script_replies(
        &mut server,
        &[
            ("return {1.9, -1.9, 'a', true, false, {ok = 'FINE'}, {}, nil, 2}", "[:1, :-1, a, :1, nil, +FINE, []]"),
            ("return redis.error_reply('MY fault')", "-MY fault"),
            ("return {err = 'two\\r\\nlines'}", "-two  lines"),
            ("redis.call('SET', 'k', 2^53) return {redis.call('GET', 'k'), 7 / 2 .. ''}", "[9007199254740992, 3.5]"),
            ("return {type(redis.call('GET', 'none')), redis.call('PING').ok}", "[boolean, PONG]"),
            ("return redis.pcall('LPOP', 'k').err:match('%u+')", "WRONGTYPE"),
            ("redis.call('HSET', 'h', 'f', 'v') redis.setresp(3) return redis.call('HGETALL', 'h').map.f", "v"),
            ("return redis.call('HGETALL', 'h')", "[f, v]"),
        ],
    );
    server.run_command("HELLO 3");
    let source = "redis.setresp(3) return {redis.call('HGETALL', 'h'), {double = 1.5}, {set = {a = true}}, false}";
    assert_eq!(eval_script(&mut server, source), "[{f: v}, ,1.5, ~[a], #f]");
}

#[test]
fn script_effects_are_propagated_as_one_transaction() {
    let mut server = Harness::new();
    eval_script(&mut server, "redis.call('SET', 'a', 1) redis.call('GET', 'a') redis.call('INCR', 'a') error('late')");
    assert_eq!(server.take_propagated(), ["MULTI", "SET a 1", "INCR a", "EXEC"]);
    eval_script(&mut server, "redis.set_repl(redis.REPL_NONE) redis.call('DEL', 'a')");
    eval_script(&mut server, "return redis.call('GET', 'a')");
    assert_eq!(server.take_propagated(), [""; 0]);
    eval_script(&mut server, "redis.call('SELECT', 1) redis.call('INCR', 'a') redis.call('INCR', 'b')");
    assert_eq!(server.take_propagated(), ["MULTI", "SELECT 1", "INCR a", "INCR b", "EXEC"]);
}

#[test]
fn script_is_atomic_and_does_not_change_client_state() {
    let mut server = Harness::new();
    let blocked_client = server.connect_client();
    server.run_command_as(blocked_client, "BLPOP jobs 0");
    assert_script_replies(
        &mut server,
        &[
            ("redis.call('RPUSH', 'jobs', 'a', 'b') return redis.call('LPOP', 'jobs')", "a"),
            ("return redis.call('BLPOP', 'jobs', 0)", "nil"),
            ("redis.call('SELECT', 1) return redis.call('SET', 'elsewhere', 1)", "+OK"),
            ("return redis.call('EXISTS', 'elsewhere')", ":0"),
            ("return redis.pcall('MULTI')", "-ERR This Redis command is not allowed from script"),
            ("return redis.pcall('EVAL', 'return 1', 0)", "-ERR This Redis command is not allowed from script"),
        ],
    );
    assert_eq!(server.take_output(blocked_client), "[jobs, b]");
}

#[test]
fn read_only_script_rejects_writes() {
    let (mut server, write_script) = (Harness::new(), "return redis.pcall('SET', 'k', 1)");
    let expected_error = "-ERR Write commands are not allowed from read-only scripts.";
    assert_eq!(call_command(&mut server, &["EVAL_RO", write_script, "0"]), expected_error);
    assert_eq!(eval_script(&mut server, &format!("#!lua flags=no-writes\r\n{write_script}")), expected_error);
    server.assert_replies(&[
        (r##"EVAL_RO "#!lua\nreturn 1" 0"##, "-ERR Can not execute a script with write flag using *_ro command."),
        (r##"EVAL "#!lua flags=fast\nreturn 1" 0"##, "-ERR Unexpected flag in script shebang: fast"),
        ("DBSIZE", ":0"),
    ]);
}

#[test]
fn script_cannot_modify_state_visible_to_later_scripts() {
    let mut server = Harness::new();
    for source in [
        "x = 1",
        "KEYS = 1",
        "redis.call = nil",
        "_G._G.string.len = nil",
        "rawset(_G, 'x', 1)",
        "rawset(cjson, 'encode', 1)",
        "setmetatable(_G, {})",
        "table.insert(math, 1)",
        "getmetatable('').__index = {}",
        "getmetatable('').__index.len = nil",
        "getmetatable(_G).__index = {}",
        "rawget(_G, 'bit').band = nil",
        "for _, library in pairs(_G) do if library == os then library.clock = nil end end",
        "table.foreach(_G, function(name, library) if name == 'os' then library.clock = nil end end)",
        "loadstring('x = 1')()",
        "coroutine.wrap(function() x = 1 end)()",
    ] {
        let reply = eval_script(&mut server, source);
        assert!(reply.ends_with(READ_ONLY_ERROR), "{source}: {reply}");
    }
    for source in ["KEYS.x = 1 ARGV[9] = 1", "setmetatable(KEYS, {}) ARGV[1] = 1"] {
        eval_script(&mut server, source);
        assert_eq!(
            eval_script(&mut server, "return next(KEYS) or next(ARGV) or getmetatable(KEYS) or 'clean'"),
            "clean"
        );
    }
    let expected_error = "-ERR user_script:1: Script attempted to access nonexistent global variable 'io'";
    assert_eq!(eval_script(&mut server, "return io"), expected_error);
}

#[test]
fn memory_and_nesting_are_limited() {
    let mut server = Harness::with_settings(SMALL_MEMORY_CONFIG);
    let out_of_memory_error = "-ERR not enough memory: the script has reached lua-memory-limit";
    assert_script_replies(
        &mut server,
        &[
            ("local t = {} while true do t = {t} end", out_of_memory_error),
            ("local s = 'x' while true do s = s .. s end", out_of_memory_error),
            ("return #('x'):rep(5e5)", ":500000"),
            (
                "local s = ('x'):rep(4e5) return {s, s, s, s, s, s, s}",
                "-ERR the script's reply is larger than lua-memory-limit",
            ),
            (
                "local s = ('x'):rep(4e5) return redis.pcall('RPUSH', s, s, s, s, s, s, s)",
                "-ERR the command is larger than lua-memory-limit",
            ),
        ],
    );
    let mut server = Harness::new();
    assert_eq!(
        eval_script(&mut server, "local function f() return 1 + f() end f()"),
        "-ERR user_script:1: stack overflow"
    );
    let eval_thread = std::thread::Builder::new()
        .stack_size(8 << 20)
        .spawn(|| eval_script(&mut Harness::new(), "local t = {} t[1], t[2] = t, t return t"));
    assert!(eval_thread.unwrap().join().unwrap().contains("-ERR reached lua stack limit"));
}

/// The script must not contain Lua's "C stack overflow" message, or that string would already be interned.
#[test]
fn coroutine_nesting_overflow_at_memory_limit_does_not_crash() {
    let source = "collectgarbage('stop') local chain, held = {} \
        for i = 1, 250 do \
            chain[i] = coroutine.create(function() coroutine.yield() coroutine.resume(chain[i + 1]) end) \
            coroutine.resume(chain[i]) \
        end \
        local function large() while true do held = {held} end end \
        local function small() for i = 1, 255 do string.char(i, i) end end \
        pcall(large) pcall(small) coroutine.resume(chain[1]) return 1";
    assert_script_replies(&mut Harness::with_settings(SMALL_MEMORY_CONFIG), &[(source, ":1")]);
}

#[test]
fn cmsgpack_unpack_can_raise_error_with_full_stack() {
    let source = "return tostring(pcall(cmsgpack.unpack, ('\\1'):rep(20) .. '\\161'))";
    assert_script_replies(&mut Harness::new(), &[(source, "false")]);
}

#[test]
fn script_garbage_is_collected_after_script_ends() {
    let mut server = Harness::new();
    eval_script(&mut server, "local t = {} for i = 1, 2e5 do t[i] = {} end");
    assert!(get_info_field(&mut server, "used_memory_lua") < 1 << 20);
}

/// Stock Lua would give these strings the same hash, so they would form one collision chain with quadratic insertion
/// cost.
#[test]
fn string_hash_depends_on_every_byte() {
    let source = "
        for _, len in ipairs({40, 64, 65, 100}) do
            for at = 1, len do
                local t, steps, last = {}, 0, 0
                for i = 1, 128 do t[('x'):rep(at - 1) .. string.char(i) .. ('x'):rep(len - at)] = i end
                for _, i in pairs(t) do steps, last = steps + (math.abs(i - last) == 1 and 1 or 0), i end
                if steps > 120 then return {len, at} end
            end
        end
        return 'spread'";
    assert_eq!(eval_script(&mut Harness::new(), source), "spread");
}

#[test]
fn script_cache_evicts_lru_eval_scripts_but_not_loaded_scripts() {
    let mut server = Harness::new();
    let loaded_sha = server.run_command("SCRIPT LOAD 'return ARGV'");
    let [used_sha, unused_sha] = ["return 'used'", "return 'unused'"].map(|source| {
        eval_script(&mut server, source);
        eval_script(&mut server, &format!("return redis.sha1hex([[{source}]])"))
    });
    for number in 0..600 {
        eval_script(&mut server, &format!("return {number}"));
        assert_eq!(server.run_command(&format!("EVALSHA {used_sha} 0")), "used");
    }
    assert_eq!(server.run_command(&format!("SCRIPT EXISTS {loaded_sha} {used_sha} {unused_sha}")), "[:1, :1, :0]");
    assert_eq!(
        [get_info_field(&mut server, "number_of_cached_scripts"), get_info_field(&mut server, "evicted_scripts")],
        [501, 104]
    );
    assert_eq!(server.run_command(&format!("EVALSHA {} 1 k a b", loaded_sha.to_uppercase())), "[a, b]");
    server.assert_replies(&[
        ("SCRIPT FLUSH ASYNC", "+OK"),
        (&format!("EVALSHA {loaded_sha} 0"), "-NOSCRIPT No matching script. Please use EVAL."),
    ]);
}

#[test]
fn script_cache_size_is_bounded_by_memory_limit() {
    let mut server = Harness::with_settings(SMALL_MEMORY_CONFIG);
    let build_source = |number| format!("return {number} -- {}", "x".repeat(100_000));
    for number in 0..30 {
        assert_eq!(eval_script(&mut server, &build_source(number)), format!(":{number}"));
    }
    assert_eq!(get_info_field(&mut server, "number_of_cached_scripts"), 2);
    let last_reply =
        (0..30).map(|number| call_command(&mut server, &["SCRIPT", "LOAD", &build_source(number)])).last().unwrap();
    assert_eq!(last_reply, "-ERR Error compiling script (new function): not enough memory");
    server.assert_replies(&[("SCRIPT FLUSH", "+OK"), ("EVAL 'return 1' 0", ":1")]);
}

#[test]
fn library_load_is_atomic() {
    let mut server = Harness::new();
    let register_echo = "redis.register_function('echo', function(keys, args) return {keys, args} end)";
    assert_eq!(load_library(&mut server, "one", register_echo), "one");
    assert_eq!(server.take_propagated().len(), 1);
    let register_other = "redis.register_function('other', function() end)";
    assert_eq!(load_library(&mut server, "one", register_other), "-ERR Library 'one' already exists");
    assert_eq!(
        load_library(&mut server, "two", &format!("{register_other} {register_echo}")),
        "-ERR Function echo already exists"
    );
    assert!(
        load_library(&mut server, "two", &format!("{register_other} redis.call('PING')"))
            .contains("global variable 'call'")
    );
    assert!(
        load_library(&mut server, "two", &format!("{register_other} while true do end"))
            .ends_with("FUNCTION LOAD timeout")
    );
    assert_eq!(server.take_propagated(), [""; 0]);
    server.assert_replies(&[
        ("FCALL other 0", "-ERR Function not found"),
        ("FCALL ECHO 1 k a", "[[k], [a]]"),
        ("FCALL_RO echo 0", "-ERR Can not execute a script with write flag using *_ro command."),
        ("FLUSHALL", "+OK"),
        ("FUNCTION DELETE one", "+OK"),
        ("FUNCTION LIST", "[]"),
    ]);
}

#[test]
fn libraries_survive_dump_and_restore() {
    let mut server = Harness::new();
    load_library(
        &mut server,
        "counter",
        "local n = 0 redis.register_function('count', function() n = n + 1 return n end)",
    );
    server.assert_replies(&[("FCALL count 0", ":1"), ("FCALL count 0", ":2")]);
    server.send_command(0, &["FUNCTION", "DUMP"]);
    let bulk = server.take_output_bytes(0);
    let payload = &bulk[bulk.iter().position(|&byte| byte == b'\n').unwrap() + 1..bulk.len() - 2];
    for (payload, policy, expected) in [
        (payload, "APPEND", "-ERR Library counter already exists"),
        (&payload[1..], "FLUSH", "-ERR DUMP payload version or checksum are wrong"),
        (payload, "REPLACE", "+OK"),
    ] {
        server.send_command(0, &[b"FUNCTION", b"RESTORE".as_slice(), payload, policy.as_bytes()]);
        assert_eq!(server.take_output(0), expected);
    }
    assert_eq!(server.run_command("FCALL count 0"), ":1");
}

#[test]
fn write_pause_allows_no_writes_scripts() {
    let mut server = Harness::new();
    let script = "EVAL \"#!lua flags=no-writes\\nreturn 1\" 0";
    server.assert_replies(&[("CLIENT PAUSE 1000 WRITE", "+OK"), (script, ":1"), ("MULTI", "+OK"), (script, "+QUEUED")]);
    server.assert_replies(&[("EXEC", "[:1]"), ("EVAL 'return 1' 0", "")]);
}

#[test]
fn script_output_never_contains_heap_addresses() {
    let cases = [
        ("return tostring({})", "table: <opaque>"),
        ("return tostring(type) .. tostring(function() end)", "function: <opaque>function: <opaque>"),
        ("return tostring(coroutine.create(function() end))", "thread: <opaque>"),
        ("return tostring(cjson.null)", "userdata: <opaque>"),
        ("return tostring(_G) .. tostring(setmetatable({}, {}))", "table: <opaque>table: <opaque>"),
        ("return tostring(setmetatable({}, {__tostring = function() return 'own' end}))", "own"),
        ("return tostring(nil) .. tostring(true) .. tostring(1.5) .. tostring('a')", "niltrue1.5a"),
        ("return select(2, pcall(tostring))", "bad argument #1 to '?' (value expected)"),
        ("return select(2, pcall(string.format, '%p', {}))", "invalid option '%p' to 'format'"),
        ("return select(2, pcall(string.format, '%s', {}))", "bad argument #2 to '?' (string expected, got table)"),
    ];
    let mut server = Harness::new();
    assert_script_replies(&mut server, &cases);
    for value in ["{}", "type", "coroutine.create(function() end)", "{err = {}}"] {
        for source in [format!("error({value})"), format!("redis.call('GET', {value})"), format!("return _G[{value}]")]
        {
            let reply = eval_script(&mut server, &source);
            assert!(reply.starts_with('-') && !reply.contains("0x"), "{source}: {reply}");
        }
    }
    load_library(&mut server, "lib", "redis.register_function('f', function() return tostring({}) end)");
    server.assert_replies(&[("FCALL f 0", "table: <opaque>")]);
}

#[test]
fn duplicate_registration_replaces_earlier_function() {
    let mut server = Harness::new();
    let code =
        "redis.register_function('f', function() return 1 end) redis.register_function('F', function() return 2 end)";
    assert_eq!(load_library(&mut server, "lib", code), "lib");
    server.assert_replies(&[
        ("FCALL f 0", ":2"),
        ("FUNCTION DELETE lib", "+OK"),
        ("FCALL F 0", "-ERR Function not found"),
    ]);
}

#[test]
fn shebang_rejects_escaped_line_break() {
    let mut server = Harness::new();
    assert_script_replies(&mut server, &[("#!lua \"a\\r\\nb\"\nreturn 1", "-ERR Invalid symbols in script shebang")]);
    assert_eq!(load_library(&mut server, "lib \"a\\nb\"", "return"), "-ERR Invalid symbols in library metadata");
}

#[test]
fn server_table_has_the_api_and_is_read_only() {
    let mut server = Harness::new();
    assert_script_replies(
        &mut server,
        &[("return server.call('PING')", "+PONG"), ("return {server.SERVER_NAME, redis.SERVER_NAME}", "[valkey]")],
    );
    assert!(eval_script(&mut server, "server.call = nil").contains(READ_ONLY_ERROR));
    let code = "local version = server.VALKEY_VERSION_NUM \
                server.register_function('f', function() return {server.call('ECHO', 'a'), version} end)";
    assert_eq!(load_library(&mut server, "valkey", code), "valkey");
    server.assert_replies(&[("FCALL f 0", "[a, :590336]")]);
}

#[test]
fn array_metatable_of_cjson_is_read_only() {
    let source = "cjson.decode_array_with_array_mt(true) getmetatable(cjson.decode('[]')).__is_cjson_array = false";
    assert!(eval_script(&mut Harness::new(), source).contains(READ_ONLY_ERROR));
}

#[test]
fn script_show_returns_the_source_of_a_cached_script() {
    let mut server = Harness::new();
    let command = format!("SCRIPT SHOW {}", server.run_command("SCRIPT LOAD 'return 1'").to_uppercase());
    server.assert_replies(&[
        (&command, "return 1"),
        ("SCRIPT FLUSH", "+OK"),
        (&command, "-NOSCRIPT No matching script."),
    ]);
}

//! Runs Lua source in a standalone state. `tests/differential/families/lua_libraries.rs` compares many more cases with
//! Redis.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr;

use mlua_sys as ffi;

use super::api::Lua;
use super::compile::MAX_SOURCE_BYTES;
use super::{Libraries, compile_source, open_libraries};

/// Backing memory for Lua. Freed blocks are poisoned and retained, so a use after free deterministically reads `#`
/// bytes.
#[derive(Default)]
struct PoisoningHeap(RefCell<HashMap<*mut u8, Vec<u64>>>);

unsafe extern "C" fn lua_allocator(
    heap: *mut c_void,
    old_block: *mut c_void,
    old_size: usize,
    new_size: usize,
) -> *mut c_void {
    let mut block = vec![0u64; new_size.div_ceil(8)];
    let new_block = block.as_mut_ptr().cast::<u8>();
    // SAFETY: Lua passes the state's `PoisoningHeap`, and a block of `old_size` bytes allocated by this function.
    unsafe {
        if !old_block.is_null() {
            ptr::copy_nonoverlapping(old_block.cast(), new_block, old_size.min(new_size));
            // Preserve the last byte so that a freed string stays NUL-terminated.
            old_block.write_bytes(b'#', old_size.saturating_sub(1));
        }
        (*heap.cast::<PoisoningHeap>()).0.borrow_mut().insert(new_block, block);
    }
    if new_size == 0 { ptr::null_mut() } else { new_block.cast() }
}

struct TestVm {
    lua: Lua,
    libraries: Option<Libraries>,
    _heap: Box<PoisoningHeap>,
}

impl TestVm {
    fn with_libraries(initialize_libraries: impl FnOnce(*mut ffi::lua_State) -> Option<Libraries>) -> Self {
        let heap = Box::<PoisoningHeap>::default();
        // SAFETY: `heap` lives as long as the state, and frees all of its blocks when dropped.
        let lua = unsafe { Lua::new(ffi::lua_newstate(lua_allocator, ptr::from_ref(&*heap).cast_mut().cast())) };
        Self { lua, libraries: initialize_libraries(lua.state()), _heap: heap }
    }

    fn new() -> Self {
        // SAFETY: the state is new.
        Self::with_libraries(|state| Some(unsafe { open_libraries(state) }))
    }

    /// Creates a state with Lua's unmodified libraries, as the reference for the replacement functions.
    fn with_stock_libraries() -> Self {
        Self::with_libraries(|state| {
            // SAFETY: the state is new.
            unsafe { ffi::luaL_openlibs(state) };
            None
        })
    }

    /// Runs `source` and returns its results joined by spaces, or its error message.
    fn eval_source(&self, source: impl AsRef<[u8]>) -> String {
        let lua = self.lua;
        lua.set_top(0);
        // SAFETY: the state is live and its stack is empty.
        if unsafe { compile_source(lua.state(), source.as_ref(), c"=test") } == 0 {
            lua.try_call_function(0, ffi::LUA_MULTRET);
        }
        lua.reserve_stack(2, c"results");
        let format_value = |index| {
            lua.get_field(ffi::LUA_GLOBALSINDEX, c"tostring");
            lua.push_copy(index);
            lua.call_function(1, 1);
            let text = String::from_utf8_lossy_owned(lua.copy_bytes(-1).unwrap());
            lua.pop(1);
            text
        };
        Vec::from_iter((1..=lua.top()).map(format_value)).join(" ")
    }

    fn reset_settings(&self) {
        // SAFETY: the state is open.
        unsafe { self.libraries.unwrap().reset_settings() }
    }
}

#[track_caller]
fn assert_results(cases: &[(&str, &str)]) {
    let vm = TestVm::new();
    for (source, expected) in cases {
        assert_eq!(vm.eval_source(source), *expected, "{source}");
        vm.reset_settings();
    }
}

#[test]
fn functions_that_escape_the_sandbox_are_removed() {
    assert_results(&[
        ("return io, package, debug, require, dofile, loadfile, print", "nil nil nil nil nil nil nil"),
        ("return getfenv, setfenv, newproxy", "nil nil nil"),
        ("return next(os), next(os, 'clock')", "clock nil"),
    ]);
}

#[test]
fn every_compile_function_rejects_bytecode() {
    let expected_error = "nil x:1: unexpected symbol near 'char(27)'";
    assert_results(&[
        ("\x1bLuaQ", "test:1: unexpected symbol near 'char(27)'"),
        ("return loadstring(string.dump(function() end), '=x')", expected_error),
        ("return load(string.dump(function() end):gmatch('.'), '=x')", expected_error),
    ]);
}

#[test]
fn load_concatenates_pieces_and_reports_reader_errors() {
    assert_results(&[
        ("return load(('return 1 + 2'):gmatch('.'))(), loadstring('return ...')(4)", "3 4"),
        ("return load(function() error('no', 0) end)", "nil no"),
        (
            "local f, why = load(function() return {} end) return f, why",
            "nil test:1: reader function must return a string",
        ),
    ]);
}

/// CVE-2025-49844. The default chunk name of `load` has no other reference. Lua's built-in `load` calls the reader
/// again after end of input, when the parser has interned that name but does not reference it yet.
#[test]
fn chunk_name_survives_garbage_collection_during_parsing() {
    let collecting_reader = "
        local calls = 0
        local chunk, why = load(function()
            calls = calls + 1
            collectgarbage()
            return calls == 2 and 'x x' or nil
        end)
        return calls, why or string.dump(chunk):match('=%(%a+%)')";
    let vm = TestVm::new();
    assert_eq!(vm.eval_source(collecting_reader), "1 =(load)");
    // With these parameters, the parser runs a full garbage collection for each new identifier.
    vm.eval_source("collectgarbage('setpause', 0) collectgarbage('setstepmul', 0) collectgarbage()");
    assert_eq!(
        vm.eval_source("return load(('local a, b ='):gmatch('.'))"),
        "nil (load):1: unexpected symbol near '<eof>'"
    );
}

/// CVE-2025-46817
#[test]
fn unpack_rejects_range_whose_size_overflows() {
    let expected_error = "test:1: too many results to unpack";
    assert_results(&[
        ("return {unpack({1}, 0, 2^31 - 1)}", expected_error),
        ("return {unpack({1}, -2^31, 2^31 - 1)}", expected_error),
        ("return {unpack({1}, -2^31, 1)}", expected_error),
        ("return {unpack({1}, 1, 8001)}", expected_error),
        ("return unpack({[2^31 - 1] = 'last'}, 2^31 - 2, 2^31 - 1)", "nil last"),
        ("return select('#', unpack({1}, 2^31 - 1, -2^31)), unpack({1, 2, 3})", "0 1 2 3"),
    ]);
}

/// CVE-2025-46819
#[test]
fn source_size_limit_prevents_long_bracket_overflow() {
    assert!(i32::try_from(2 * (2 + MAX_SOURCE_BYTES)).is_ok());
    let vm = TestVm::new();
    // The zeroed pages are never accessed, so they use no physical memory.
    assert_eq!(vm.eval_source(vec![0; MAX_SOURCE_BYTES + 1]), "source code is longer than 512 MB");
    assert_eq!(
        vm.eval_source("local s = ('='):rep(1e5) return loadstring('return [' .. s .. '[a]' .. s .. ']')()"),
        "a"
    );
}

#[test]
fn sizes_and_depths_are_limited() {
    assert_results(&[
        ("return {('ab'):rep(2^28 + 1)}", "test:1: resulting string is longer than 512 MB"),
        ("return (''):rep(2^53), ('ab'):rep(-1), ('ab'):rep(3), #('abc'):rep(1001)", "  ababab 3003"),
        ("return {('a'):rep(3e5):find(('a?'):rep(3e5))}", "test:1: pattern too complex"),
        ("local t = {} t[1] = t return {cjson.encode(t)}", "test:1: Cannot serialise, excessive nesting (1001)"),
        ("local t = {} t[1] = t return #cmsgpack.pack(t)", "17"),
    ]);
}

#[test]
fn maximum_nesting_fits_in_4_mib_of_stack() {
    let cases = [
        (
            "cjson.encode_max_depth(1e9) local t = {} t[1] = t return {cjson.encode(t)}",
            "test:1: Cannot serialise, excessive nesting (4001)",
        ),
        (
            "cjson.decode_max_depth(1e9) return {cjson.decode(('['):rep(1e5))}",
            "test:1: Found too many nested data structures (4001) at character 4001",
        ),
        ("return {cmsgpack.unpack(('\\129'):rep(1e5))}", "test:1: stack overflow (in function mp_decode_to_lua_array)"),
        ("local function f() ('a'):gsub('.', f) end f()", "C stack overflow"),
    ];
    std::thread::Builder::new().stack_size(4 << 20).spawn(move || assert_results(&cases)).unwrap().join().unwrap();
}

#[test]
fn hook_interrupts_long_running_library_functions() {
    unsafe extern "C-unwind" fn kill_hook(state: *mut ffi::lua_State, _: *mut ffi::lua_Debug) {
        // SAFETY: Lua passes a live state to a hook.
        unsafe { Lua::new(state) }.raise_error(format_args!("killed"))
    }
    let vm = TestVm::new();
    // SAFETY: the state is live. The instruction count is so high that the interpreter never calls the hook.
    unsafe { ffi::lua_sethook(vm.lua.state(), Some(kill_hook), ffi::LUA_MASKCOUNT, i32::MAX) };
    let keys = String::from_iter((0..30).map(|power| format!("[{}] = 1, ", 1 << power)));
    for long_running_source in [
        "('a'):rep(100):find(('a*'):rep(50) .. 'b')",
        "('('):rep(1e6):gsub('%b()', '')",
        "table.insert({}, -2^31, 1)",
        "table.sort(long, rawequal)",
        "table.foreachi(long, math.randomseed)",
        "table.remove(long, 1)",
        "cjson.encode_sparse_array(false, 0) cjson.encode({[2^31 - 1] = 1})",
        "local t = {} for i = 1, 16 do t[i] = {t, t, t, ('x'):rep(1e4)} end cmsgpack.pack(t)",
    ] {
        assert_eq!(
            vm.eval_source(format!("local long = {{{keys}}}; {long_running_source}")),
            "test:1: killed",
            "{long_running_source}"
        );
    }
}

#[test]
fn reset_restores_default_library_settings() {
    let vm = TestVm::new();
    let modify_settings = "cjson.encode_number_precision(2) collectgarbage('setpause', 900) math.randomseed(0)";
    let read_settings = "return cjson.encode(1 / 3), collectgarbage('setpause', 200), math.random(1e9) == 170828037";
    vm.eval_source(modify_settings);
    assert_eq!(vm.eval_source(read_settings), "0.33 900 true");
    vm.eval_source(modify_settings);
    vm.reset_settings();
    assert_eq!(vm.eval_source(read_settings), "0.33333333333333 200 false");
}

#[test]
fn cjson_encodes_and_decodes() {
    assert_results(&[
        (
            r#"return cjson.encode({1, 'a/\n\1', {}, {k = false}, cjson.null, nil, -0.5})"#,
            r#"[1,"a\/\n\u0001",{},{"k":false},null,null,-0.5]"#,
        ),
        (
            r#"local t = cjson.decode(' {"a": [1e2, "\\ud83d\\ude00\\t", null]} ').a return t[1], t[2], t[3] == cjson.null"#,
            "100 😀\t true",
        ),
        ("local s = '[' .. ('1,'):rep(999) .. '2]' return cjson.encode(cjson.decode(s)) == s", "true"),
        ("cjson.decode_array_with_array_mt(true) return cjson.encode(cjson.decode('[[],{}]'))", "[[],{}]"),
        ("cjson.new().encode_max_depth(1) return cjson.encode(cjson.decode('[[],{}]'))", "[{},{}]"),
        ("return {cjson.decode('[1 2]')}", "test:1: Expected comma or array end but found T_NUMBER at character 4"),
        ("return {cjson.encode({[11] = 1})}", "test:1: Cannot serialise table: excessively sparse array"),
    ]);
}

#[test]
fn cjson_numbers_match_printf_and_strtod() {
    let source = "
        math.randomseed(1)
        for i = 1, 10000 do
            local precision = math.random(14)
            local digits = ({math.random(), math.random(9999) / 16, 1 - 2^-math.random(53), 1})[i % 4 + 1]
            local x = digits * 10^math.random(-6, 16) * (i % 3 == 0 and -1 or 1)
            cjson.encode_number_precision(precision)
            assert(cjson.encode(x) == ('%.' .. precision .. 'g'):format(x), x)
            local text = ('%.' .. math.random(18) .. 'g'):format(x)
            assert(cjson.decode(text) == tonumber(text), text)
        end
        return 'same'";
    assert_results(&[(source, "same")]);
}

#[test]
fn cmsgpack_struct_and_bit_produce_expected_results() {
    assert_results(&[
        (
            "return cmsgpack.pack({1, -33, 256, 'a', {k = true}}):byte(1, -1)",
            "149 1 208 223 205 1 0 161 97 129 161 107 195",
        ),
        ("return cmsgpack.unpack(cmsgpack.pack(-2^40, 0.1, 1.5, nil, 'text'))", "-1099511627776 0.1 1.5 nil text"),
        ("return cmsgpack.unpack_limit('\\1\\2\\3\\4', 2, 1)", "3 2 3"),
        ("return {cmsgpack.unpack('\\221\\255\\255\\255\\255')}", "test:1: Missing bytes in input."),
        ("return struct.pack('>!4bi<h', 1, -2, 3):byte(1, -1)", "1 0 0 0 255 255 255 254 3 0"),
        ("return struct.unpack('Bc0sd', struct.pack('Bc0sd', 2, 'ab', 'cd', 0.1))", "ab cd 0.1 15"),
        ("return bit.band(0xff, 0x1f, 2^32 + 3), bit.lshift(1, 31), bit.tohex(-2, -2^31)", "3 -2147483648 FFFFFFFE"),
    ]);
}

#[test]
fn replacement_functions_match_stock_lua() {
    const PATTERN_ITEMS: &[&str] = &[
        "a", "b", ".", "%a", "%D", "%s", "%z", "%%", "%", "[ab]", "[^a]", "[a-c]", "[]", "[%", "[", "]", "(", ")",
        "()", "(.)", "(a*)", "*", "+", "-", "?", "^", "$", "%1", "%2", "%0", "%b()", "%baa", "%b", "%f[a]", "%f",
        "\\000",
    ];
    const SUBJECT_CHARACTERS: &[&str] = &["a", "a", "b", "c", "1", " ", "(", ")", "]", "%", "-", "^", "\\000", "\\200"];
    const REPLACEMENTS: &[&str] = &["'x'", "'%0%1'", "'%2%%'", "'%'", "7", "{a = 'A', b = {}}", "string.upper", "nil"];
    let (actual_vm, reference_vm) = (TestVm::new(), TestVm::with_stock_libraries());
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..10_000 {
        let mut generate_string = |choices: &[&str], max_count| {
            String::from_iter((0..rng.usize(..=max_count)).map(|_| choices[rng.usize(..choices.len())]))
        };
        let subject_and_pattern =
            format!("'{}', '{}'", generate_string(SUBJECT_CHARACTERS, 8), generate_string(PATTERN_ITEMS, 4));
        let (number, replacement) = (rng.i32(-4..6), rng.choice(REPLACEMENTS).unwrap());
        let source = match rng.u8(..8) {
            0 => format!("return string.find({subject_and_pattern}, {number}, {})", rng.bool()),
            1 => format!("return string.find({subject_and_pattern})"),
            2 => format!("return string.match({subject_and_pattern}, {number})"),
            3 => format!(
                "local t = {{}} for a, b in string.gmatch({subject_and_pattern}) do t[#t + 1] = a .. (b or '') end return unpack(t)"
            ),
            4 => format!("return string.gsub({subject_and_pattern}, {replacement})"),
            5 => format!("return string.gsub({subject_and_pattern}, {replacement}, {number})"),
            6 => format!("local t = {{1, 2, 3}} table.insert(t, {number}, 'x') return unpack(t, -4, 6)"),
            _ => format!("local t = {{1, 2, 3}} return table.remove(t, {number}), unpack(t)"),
        };
        assert_eq!(actual_vm.eval_source(&source), reference_vm.eval_source(&source), "{source}");
    }
}

#[test]
fn sort_makes_same_comparisons_as_stock_lua() {
    let (actual_vm, reference_vm) = (TestVm::new(), TestVm::with_stock_libraries());
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let items = String::from_iter((0..rng.u8(..40)).map(|_| format!("{}, ", rng.u8(..20))));
        let comparison = rng.choice(["a < b", "a % 3 > b % 3", "a <= b", "true"]).unwrap();
        let source = format!(
            "local t, plain, seen = {{{items}}}, {{{items}}}, ''
            local function order(a, b) seen = seen .. tostring(a) .. '?' .. tostring(b) .. ' ' return {comparison} end
            local _, why = pcall(table.sort, t, order)
            table.sort(plain)
            return why, seen, table.foreachi(plain, function(i, v) return v > 9 and i or nil end), unpack(t, 0, 41)"
        );
        assert_eq!(actual_vm.eval_source(&source), reference_vm.eval_source(&source), "{source}");
    }
}

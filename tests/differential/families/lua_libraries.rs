//! The Lua libraries available to scripts. Each script makes one random call, and returns its results or its error as
//! text.

use fastrand::Rng;

use super::CommandFamily;
use crate::grammar::Expansion::Function;

const FAMILY: CommandFamily = CommandFamily {
    commands: &["EVAL ({json_encode}|{json_decode}|{json_decode}|{msgpack}|{struct}|{bit}|{stdlib}) 0"],
    placeholders: &[
        (
            "json_encode",
            Function(|rng| {
                build_script(&generate_json_setup(rng), &format!("json.encode({})", generate_value(rng, 3)))
            }),
        ),
        ("json_decode", Function(generate_json_decode_script)),
        ("msgpack", Function(generate_msgpack_script)),
        ("struct", Function(generate_struct_script)),
        ("bit", Function(generate_bit_script)),
        ("stdlib", Function(generate_stdlib_script)),
    ],
    ..CommandFamily::EMPTY
};

register!(FAMILY);

/// Lua helpers. `show` formats fields in the iteration order of `pairs`, so that the order is compared too, unless it
/// depends on a memory address.
const LUA_HELPERS: &str = "
    local function show(v)
        if type(v) == 'number' then return ('%.17g'):format(v) end
        if type(v) == 'userdata' then return 'null' end
        if type(v) ~= 'table' then return type(v) .. ':' .. tostring(v) end
        local parts = {}
        for k, item in pairs(v) do
            if type(k) == 'table' then return '?' end
            parts[#parts + 1] = show(k) .. '=' .. show(item)
        end
        return (getmetatable(v) and '@{' or '{') .. table.concat(parts, ',') .. '}'
    end
    local function mutate(s, at, text) at = at % (#s + 1) return s:sub(1, at) .. text .. s:sub(at + 2) end";

const NUMBERS: &str = "0 1 -1 2 31 32 -32 -33 127 128 -128 -129 255 256 65535 65536 -32769 2^31 -2^31 -2^31-1 2^32 2^53 \
    -2^63 1e14 1e14-1 1e14-0.5 123456789012345 0.1 -1.5 2.5 1/3 0.0001 0.00001 1234.5678 1e300 1/0 -1/0 '7'";
const STRINGS: &str =
    r#"'' 'a' 'key' 'ab\0c' '"\\/' '\b\t\n\f\r\1\127\200' ('x'):rep(31) ('x/'):rep(16) ('y'):rep(1100)"#;

fn choose_token(rng: &mut Rng, tokens: &'static str) -> &'static str {
    rng.choice(Vec::from_iter(tokens.split_whitespace())).unwrap()
}

fn generate_list(
    rng: &mut Rng,
    max_count: usize,
    separator: &str,
    mut generate_item: impl FnMut(&mut Rng) -> String,
) -> String {
    Vec::from_iter((0..rng.usize(..=max_count)).map(|_| generate_item(rng))).join(separator)
}

fn build_script(setup: &str, call: &str) -> Vec<u8> {
    format!("{LUA_HELPERS} return show({{pcall(function() {setup} return {{{call}}} end)}})").into_bytes()
}

/// Generates a Lua expression.
fn generate_value(rng: &mut Rng, depth: u8) -> String {
    match rng.u8(..if depth == 0 { 5 } else { 9 }) {
        0 | 1 => choose_token(rng, NUMBERS).into(),
        2 | 3 => choose_token(rng, STRINGS).into(),
        4 => choose_token(rng, "true false nil cjson.null {} type setmetatable({},{__is_cjson_array=true})").into(),
        5 | 6 => format!(
            "{{{}}}",
            generate_list(rng, if depth == 1 { 18 } else { 3 }, ",", |rng| generate_value(rng, depth - 1))
        ),
        _ => {
            let keys = if rng.bool() {
                "'a' 'b' 'id' 'name' 'x/y' '' ('k'):rep(33) ('ey'):rep(32)"
            } else {
                "1 2 3 10 11 0 -1 1.5 300 'a' true"
            };
            format!(
                "{{{}}}",
                generate_list(rng, 5, ",", |rng| format!(
                    "[{}]={}",
                    choose_token(rng, keys),
                    generate_value(rng, depth - 1)
                ))
            )
        }
    }
}

/// Generates code that creates `json`, a `cjson` instance local to the script, because Redis keeps the options of
/// `cjson` between scripts.
fn generate_json_setup(rng: &mut Rng) -> String {
    const CALLS: &str = "encode_sparse_array(true) encode_sparse_array('on',1,1) encode_sparse_array(nil,0) \
        encode_max_depth(2) decode_max_depth(2) encode_number_precision(3) encode_invalid_numbers(true) \
        encode_invalid_numbers('null') decode_invalid_numbers(false) decode_array_with_array_mt(true)";
    format!(
        "local json = cjson.new() {}",
        generate_list(rng, 2, " ", |rng| format!("json.{}", choose_token(rng, CALLS)))
    )
}

fn generate_json_text(rng: &mut Rng, depth: u8) -> String {
    const SCALARS: &str = r#"0 -0 12 -1.25 1e3 1E-2 0.1234567890123456789 12345678901234567890 1e999 1. 012 +1 0x1f -.5
        inf -Infinity nan true false null "" "text" "a\n\/\"" "\u00e9\ud83d\ude00" "longer_than_a_block_of_sixteen""#;
    match rng.u8(..if depth == 0 { 1 } else { 3 }) {
        0 => choose_token(rng, SCALARS).into(),
        1 => format!("[{}]", generate_list(rng, 4, ", ", |rng| generate_json_text(rng, depth - 1))),
        _ => {
            let generate_field =
                |rng: &mut Rng| format!("\"{}\":{}", rng.lowercase(), generate_json_text(rng, depth - 1));
            format!("{{{}}}", generate_list(rng, 6, ",", generate_field))
        }
    }
}

fn generate_json_decode_script(rng: &mut Rng) -> Vec<u8> {
    let mut text = format!("[==[{} ]==]", generate_json_text(rng, 2));
    if rng.bool() {
        let replacement =
            choose_token(rng, r#"'' '"' '\\' '\0' ',' ':' ']' '}' '{' '[' '-' 'e' '.' 'x' '\t' '\\u' '0'"#);
        text = format!("mutate({text}, {}, {replacement})", rng.u16(..));
    }
    build_script(&format!("{} local v = json.decode({text})", generate_json_setup(rng)), "v, pcall(json.encode, v)")
}

fn generate_msgpack_script(rng: &mut Rng) -> Vec<u8> {
    let pack_call = format!("cmsgpack.pack({})", generate_list(rng, 3, ",", |rng| generate_value(rng, 2)));
    let call = match rng.u8(..5) {
        0 => pack_call,
        1 => format!("cmsgpack.unpack({pack_call})"),
        2 => format!("cmsgpack.unpack(mutate({pack_call}, {}, '\\{}'))", rng.u8(..20), rng.u8(..)),
        3 => format!("cmsgpack.unpack_one({pack_call}, {})", rng.i8(-1..4)),
        _ => format!("cmsgpack.unpack_limit({pack_call}, {}, {})", rng.i8(-1..4), rng.i8(-1..3)),
    };
    build_script("", &call)
}

fn generate_struct_script(rng: &mut Rng) -> Vec<u8> {
    const OPTIONS: &str = "b B h H l L T i I i1 i3 I5 i8 i9 I16 i33 f d x c c0 c2 s < > ! !2 !4 !3 z ?";
    let format = generate_list(rng, 4, " ", |rng| choose_token(rng, OPTIONS).into());
    let call = match rng.u8(..5) {
        0 => format!("struct.size('{format}')"),
        1 | 2 => format!("struct.pack('{format}', {})", [(); 3].map(|()| choose_token(rng, NUMBERS)).join(",")),
        _ => {
            let data = generate_list(rng, 30, "", |rng| format!("\\{}", choose_token(rng, "0 1 2 49 127 128 255")));
            format!("struct.unpack('{format}', '{data}', {})", choose_token(rng, "nil nil 1 2 9 0 -1"))
        }
    };
    build_script("", &call)
}

fn generate_bit_script(rng: &mut Rng) -> Vec<u8> {
    let name = choose_token(rng, "tobit bnot bswap band bor bxor lshift rshift arshift rol ror tohex");
    build_script("", &format!("bit.{name}({})", generate_list(rng, 3, ",", |rng| choose_token(rng, NUMBERS).into())))
}

fn generate_stdlib_script(rng: &mut Rng) -> Vec<u8> {
    const FUNCTIONS: &str = "math.random unpack string.rep table.remove string.find string.gsub cjson.decode \
        json.encode_sparse_array json.encode_number_precision json.decode_invalid_numbers json.encode_keep_buffer";
    let arguments =
        generate_list(rng, 3, ",", |rng| choose_token(rng, "0 1 3 -2 100 '2' 'off' 'a.' {1,2,3} true nil").into());
    let setup = format!("local json = cjson.new() math.randomseed({})", rng.i32(..));
    build_script(&setup, &format!("{}({arguments})", choose_token(rng, FUNCTIONS)))
}

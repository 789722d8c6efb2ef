//! EVAL, SCRIPT, FCALL and FUNCTION: conversions between RESP and Lua, script flags, and error messages.
//!
//! This family is excluded from `mixed_families_equal_redis`, since comparison rules cannot be applied to replies
//! nested in a script's reply.

use fastrand::Rng;

use super::CommandFamily;
use crate::grammar::Command;
use crate::grammar::Expansion::{Function, Template};
use crate::pair::matches_name;

const FAMILY: CommandFamily = CommandFamily {
    commands: &[
        "(EVAL|EVAL|EVAL_RO) {forwarding-script} 0 {command}",
        "(EVAL|EVAL|EVAL_RO) {forwarding-script} 0 {command}",
        "EVAL {return-value-script} 0",
        "EVAL {api-script} 0",
        "EVAL 'return {KEYS, ARGV}' (#({key})|0|-1) [{value}...]",
        "SCRIPT LOAD 'return 1'|SCRIPT EXISTS {sha}...|(EVALSHA|EVALSHA_RO) {sha} 0",
        "FUNCTION LOAD [REPLACE] {library}",
        "(FCALL|FCALL|FCALL_RO) (f{0..2}|'F1') 0 {command}",
        "FUNCTION (DELETE lib{0..2}|LIST LIBRARYNAME lib{0..2} [WITHCODE]|STATS|KILL)",
    ],
    rare_commands: &["(SCRIPT|FUNCTION) FLUSH [SYNC|ASYNC]", "SCRIPT KILL", "FLUSHALL"],
    placeholders: &[
        (
            "command",
            Template(
                "SET {key} {value} [NX|GET]|(GET|INCR|DEL|TYPE|LPOP|HGETALL) {key}|RPUSH {key} {word}...|\
                LRANGE {key} 0 -1|BLPOP {key} 0|HSET {key} f {word}|ZADD {key} {-9..9}.5 {word}|ZSCORE {key} {word}|\
                ZRANGE {key} 0 -1 WITHSCORES|MGET {key}...|SELECT {db}|PUBLISH a b|(MULTI|PING|NO-SUCH|GET)",
            ),
        ),
        ("sha", Template("e0e1f9fabfc9d4800c877a703b823ac0578ff8db|'E0E1F9FABFC9D4800C877A703B823AC0578FF8DB'|abc")),
        (
            "forwarding-script",
            Function(|rng| {
                format!("{}{}", choose_option(rng, SHEBANGS), generate_forwarding_code(rng, "ARGV")).into_bytes()
            }),
        ),
        (
            "return-value-script",
            Function(|rng| format!("redis.setresp({}) return {}", rng.u8(2..4), generate_value(rng, 2)).into_bytes()),
        ),
        ("api-script", Function(generate_api_script)),
        ("library", Function(generate_library)),
    ],
    is_excluded: is_nondeterministic_function_list,
    ..CommandFamily::EMPTY
};

/// Redis 8.8 lists multiple libraries in unspecified order, and sends two replies for an unknown argument that contains
/// a newline.
fn is_nondeterministic_function_list(command: &Command) -> bool {
    let has_library_name = command.iter().any(|argument| matches!(argument[..], [b'l', b'i', b'b', _]));
    matches_name(command, "FUNCTION LIST")
        && (!has_library_name || command.iter().any(|argument| argument.contains(&b'\n')))
}

#[test]
fn equals_redis() {
    crate::runner::compare_with_reference(FAMILY.reference, &[&FAMILY]);
}

const SHEBANGS: &str =
    "||||#!lua\n|#!lua flags=no-writes,allow-oom\n|#!lua flags=\r\n|#!lua flags=x\n|#!js\n|#!lua x\n";
const SCALARS: &str = "1|-2.7|2^53|1e15|'text'|''|'a\\r\\nb'|true|false|nil|type|{ok='FINE'}|{err='MY fault'}|{ok=1}|\
    {double=0.1}|{double=1/0}|{big_number='123'}|{verbatim_string={format='txt',string='a'}}|{set={a=true}}";

fn choose_option(rng: &mut Rng, options: &'static str) -> &'static str {
    rng.choice(Vec::from_iter(options.split('|'))).unwrap()
}

/// Generates Lua code that calls the command in `arguments`, and returns the reply or a property of its Lua value.
fn generate_forwarding_code(rng: &mut Rng, arguments: &str) -> String {
    let call = format!("redis.{}(unpack({arguments}))", choose_option(rng, "call|pcall"));
    let result = choose_option(rng, "r|r|{r, 1}|type(r)|type(r) == 'table' and (r.err or r.ok or r.double or r[1])");
    format!("redis.setresp({}) local r = {call} return {result}", rng.u8(2..4))
}

fn generate_value(rng: &mut Rng, depth: u8) -> String {
    match rng.u8(..if depth == 0 { 1 } else { 4 }) {
        0 | 1 => choose_option(rng, SCALARS).into(),
        2 => format!("{{map = {{k = {}}}}}", generate_value(rng, depth - 1)),
        _ => format!("{{{}}}", Vec::from_iter((0..rng.u8(..4)).map(|_| generate_value(rng, depth - 1))).join(", ")),
    }
}

fn generate_api_script(rng: &mut Rng) -> Vec<u8> {
    const FUNCTIONS: &str = "redis.error_reply|redis.status_reply|redis.sha1hex|redis.setresp|redis.set_repl|\
        redis.acl_check_cmd|redis.call|redis.pcall|redis.log|redis.nothing|nothing|error|assert";
    const ARGUMENTS: &str = "0|3|0.1|'echo'|'-MY fault'|'one'|''|true|nil|{err='MY fault'}";
    let arguments = Vec::from_iter((0..rng.u8(..3)).map(|_| choose_option(rng, ARGUMENTS))).join(", ");
    format!("local r = {}({arguments})\nreturn r", choose_option(rng, FUNCTIONS)).into_bytes()
}

fn generate_library(rng: &mut Rng) -> Vec<u8> {
    let extra_fields = choose_option(
        rng,
        "|||flags={'no-writes'}|description='text'|flags={'allow-oom','no-cluster'}|flags={'x'}|x=1",
    );
    let (name, body) = (rng.u8(..3), generate_forwarding_code(rng, "args"));
    let code = format!(
        "redis.register_function{{function_name='f{name}', callback=function(_, args) {body} end, {extra_fields}}}"
    );
    let code =
        if rng.u8(..8) > 0 { &code } else { choose_option(rng, "|x = 1|return (|redis.call('PING')|error('no')") };
    format!("#!{} name=lib{}\n{code}", choose_option(rng, "lua|lua|lua|LUA|js|lua x"), rng.u8(..3)).into_bytes()
}

//! ACL rules and the permissions that they grant. The connection stays authenticated as the default user.

use super::CommandFamily;
use crate::grammar::{Command, Expansion};
use crate::pair::matches_name;

/// Returns true for ACL SETUSER with mutated rules, some of which Redis accepts and then cannot list.
fn has_malformed_rule(command: &Command) -> bool {
    let is_printable = |argument: &Vec<u8>| !argument.is_empty() && argument.iter().all(u8::is_ascii_graphic);
    command.len() > 2
        && command[1].eq_ignore_ascii_case(b"setuser")
        && (!command[2].starts_with(b"user") || !command[2..].iter().all(is_printable))
}

/// ternkv's error redacts an argument that may be the rest of the preceding password.
fn has_argument_after_password(command: &Command) -> bool {
    command
        .array_windows()
        .any(|[rule, next_argument]| rule.starts_with(b">") && !next_argument.iter().any(|it| b"~&@>".contains(it)))
}

const FAMILY: CommandFamily = CommandFamily {
    commands: &[
        "ACL SETUSER user{1..3} {rule}...",
        "ACL SETUSER user{1..3} '(' {permission}... ')'",
        "ACL GETUSER user{1..3}",
        "ACL DRYRUN user{1..3} {dryrun-command}",
        "ACL DRYRUN user{1..3} {dryrun-command}",
        "COMMAND GETKEYSANDFLAGS {variable-flags}",
    ],
    rare_commands: &["ACL DELUSER user{1..3}...", "ACL (USERS|LIST|WHOAMI)", "ACL SETUSER user{1..3} reset"],
    placeholders: &[
        (
            "rule",
            Expansion::Template(
                "on|off|nopass|resetpass|>a|>b|clearselectors|{permission}|{permission}|{permission}|{permission}",
            ),
        ),
        (
            "permission",
            Expansion::Template(
                "(+|-)(@all|@read|@write|@string|@slow|get|set|sort|config|'config|get')|+@all|'+select|1'|\
                 (~|%R~|%W~)(a|b|a*|?)|allkeys|resetkeys|&(a|a*)|allchannels|resetchannels",
            ),
        ),
        ("name", Expansion::Template("a|b|ab|a*")),
        (
            "variable-flags",
            Expansion::Template("SET {name} 1 [GET|NX|IFEQ 1]|BITFIELD {name} [GET u1 0|SET u1 0 1]..."),
        ),
        (
            "dryrun-command",
            Expansion::Template(
                "{variable-flags}|(GET|STRLEN|LPOP|DEL) {name}|(COPY|MGET|PUBLISH) {name} {name}|SORT {name} [STORE {name}]|\
                 (SUBSCRIBE|PSUBSCRIBE|SSUBSCRIBE) {name}...|SELECT {0..1}|CONFIG (GET a|SET a b|REWRITE)",
            ),
        ),
    ],
    // Without a subcommand, COMMAND also lists the commands that ternkv does not implement.
    is_excluded: |command| {
        has_malformed_rule(command)
            || has_argument_after_password(command)
            || (command.len() == 1 && matches_name(command, "command"))
    },
    flags: "--loglevel nothing",
    ..CommandFamily::EMPTY
};

#[test]
fn equals_redis() {
    crate::runner::compare_with_reference(FAMILY.reference, &[&FAMILY]);
}

//! Valkey's commands and options on strings, keys, transactions and geospatial searches.
//!
//! Malformed commands get Redis's errors where Redis has the command, so only those with a common error are sent.

use super::{CommandFamily, Reference};
use crate::generator::CommandGenerator;
use crate::grammar::Command;
use crate::grammar::Expansion::Template;
use crate::pair::{ServerPair, matches_name};

fn has_keyword(command: &Command, index: usize, keywords: &[&str]) -> bool {
    command.get(index).is_some_and(|arg| keywords.iter().any(|keyword| arg.eq_ignore_ascii_case(keyword.as_bytes())))
}

fn is_malformed_move(command: &Command) -> bool {
    let has_valid_options = command.len() == 3 || (command.len() == 4 && has_keyword(command, 3, &["replace"]));
    matches_name(command, "move") && !(has_valid_options && command[2].len() <= 2)
}

const FAMILY: CommandFamily = CommandFamily {
    reference: Reference::NewestValkey,
    commands: &[
        "SET {key} {word}|RPUSH {key} a|PEXPIREAT {key} 20000000000000",
        "DELIFEQ {key} {word}",
        "MOVE {key} {db} [REPLACE]",
        "GEOADD polygon-map{0..2} ({vertex} p{0..300})...{1..20}",
        "GEOSEARCH polygon-map{0..2} {polygon} [WITHDIST] [WITHHASH] [ASC|DESC] [COUNT {1..12} [ANY]]",
        "GEOSEARCHSTORE polygon-out polygon-map{0..2} {polygon} [COUNT {1..12}]",
    ],
    rare_commands: &["SELECT {db}"],
    placeholders: &[
        ("vertex", Template("(1{0..5}.{0..999999} 3{0..5}.{0..999999})|({-40..40}.{0..999999} {-40..40}.{0..999999})")),
        ("polygon", Template("BYPOLYGON (3 ({vertex})...{3..3}|4 ({vertex})...{4..4}|9 ({vertex})...{9..9})")),
    ],
    is_excluded: |command| {
        let is_polygon_command = command.get(1).is_some_and(|key| key.starts_with(b"polygon-"));
        let has_polygon = (0..command.len()).any(|index| has_keyword(command, index, &["bypolygon"]));
        is_malformed_move(command) || (is_polygon_command && !has_polygon && !matches_name(command, "geoadd"))
    },
    ..CommandFamily::EMPTY
};

register!(FAMILY, newest);

/// Each EXEC gets its own MULTI, because Valkey and Redis reject a nested MULTI differently.
#[test]
#[ignore = "requires Valkey 9.2"]
fn conditional_commands_equal_valkey() {
    const FAMILY: CommandFamily = CommandFamily {
        commands: &[
            "EXEC [((IFEQ|IFNE) {key} {0..2}|(NX|XX) {key})...{1..2}]",
            "SET {key} {0..2}|DEL {key}|RPUSH {key} a",
            "INCREX {key} (NX|XX) BYINT {-1..1}",
        ],
        is_excluded: |command| match command.len() {
            2.. if matches_name(command, "exec") => !has_keyword(command, 1, &["ifeq", "ifne", "nx", "xx"]),
            len if matches_name(command, "increx") => len != 5 || command[4].len() > 2 || command[4].is_empty(),
            len if matches_name(command, "set") => len != 3,
            _ => false,
        },
        ..CommandFamily::EMPTY
    };
    for protocol in [2, 3] {
        let mut pair = ServerPair::start(Reference::NewestValkey, "", protocol, format!("RESP{protocol}"));
        let mut generator = CommandGenerator::new(&[&FAMILY], protocol.into());
        for command in (0..100).flat_map(|_| generator.generate_pipeline()) {
            if matches_name(&command, "exec") {
                pair.run_pipeline(vec![vec![b"MULTI".into()], vec![b"PING".into()]]);
            }
            pair.run_pipeline(vec![command]);
        }
    }
}

//! Checks that docs/commands.md matches the command declarations, or regenerates it if `UPDATE_DOCS=1`.

use std::fs;

const MANUAL_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/commands.md");
const UPDATE_COMMAND: &str = "UPDATE_DOCS=1 cargo test --lib commands::manual";

#[test]
fn manual_matches_command_declarations() {
    let table = super::get_command_table();
    let mut ids: Vec<_> = table.ids().collect();
    ids.sort_by_key(|&id| (table.group(id), table[id].name));
    let mut text = format!("# Commands\n\n<!-- Generated from src/commands by `{UPDATE_COMMAND}`. -->\n");
    for group in ids.chunk_by(|&left, &right| table.group(left) == table.group(right)) {
        text += &format!("\n## {}\n\n| Command | Description |\n|---|---|\n", table.group(group[0]));
        for command in group.iter().map(|&id| &table[id]) {
            let syntax = format!("{} {}", command.name.replace('|', " ").to_uppercase(), command.usage);
            text += &format!("| `{}` | {} |\n", syntax.trim_end().replace('|', "\\|"), command.summary);
        }
    }
    if std::env::var_os("UPDATE_DOCS").is_some_and(|value| value == "1") {
        fs::write(MANUAL_PATH, text).unwrap();
    } else {
        assert!(fs::read_to_string(MANUAL_PATH).unwrap() == text, "docs/commands.md is stale: run {UPDATE_COMMAND}");
    }
}

//! The `rename-command` directive. This module parses only its arguments; the command table validates the names.

use super::byte_codec::{ByteCodec, ConfigArg, join_args};
use crate::protocol::quoting;

/// A command's name and its new name, which is empty to disable it.
pub type CommandRename = (ConfigArg, ConfigArg);

/// The codec for command renames, in the order in which they apply. Directives accumulate, and an empty one clears the
/// list.
pub(super) struct RenameCommandCodec;

fn parse_pairs(args: &[ConfigArg]) -> Result<Vec<CommandRename>, String> {
    let (pairs, []) = args.as_chunks() else {
        return Err("expected a command and its new name, or \"\" to disable the command".to_owned());
    };
    Ok(pairs.iter().map(|[name, new_name]| (name.clone(), new_name.clone())).collect())
}

impl ByteCodec<Vec<CommandRename>> for RenameCommandCodec {
    fn parse_value(&self, value: &[u8]) -> Result<Vec<CommandRename>, String> {
        parse_pairs(&quoting::split_args(value)?)
    }

    fn parse_line(
        &self,
        args: &[ConfigArg],
        current_renames: &Vec<CommandRename>,
        is_repeated: bool,
    ) -> Result<Vec<CommandRename>, String> {
        let new_renames = if let [line] = args { self.parse_value(line) } else { parse_pairs(args) }?;
        Ok(if is_repeated && !new_renames.is_empty() {
            [&current_renames[..], &new_renames].concat()
        } else {
            new_renames
        })
    }

    fn format_value(&self, renames: &Vec<CommandRename>) -> Vec<u8> {
        join_args(renames.iter().flat_map(|(name, new_name)| [name, new_name]))
    }

    fn document_values(&self) -> String {
        "a command and its new name".to_owned()
    }

    fn needs_toml_string(&self) -> bool {
        false
    }
}

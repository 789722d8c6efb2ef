//! The `loadmodule` directive, and module settings, which only their module can validate.

use super::byte_codec::{ByteCodec, ConfigArg};
use crate::protocol::quoting;

/// The codec for `loadmodule`: a path and arguments per module. Directives accumulate, and an empty one clears the
/// list.
pub(super) struct LoadModuleCodec;

impl ByteCodec<Vec<Vec<ConfigArg>>> for LoadModuleCodec {
    fn parse_value(&self, value: &[u8]) -> Result<Vec<Vec<ConfigArg>>, String> {
        let lines = value.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
        lines.map(|line| Ok(quoting::split_args(line)?)).collect()
    }

    fn parse_line(
        &self,
        args: &[ConfigArg],
        current_modules: &Vec<Vec<ConfigArg>>,
        is_repeated: bool,
    ) -> Result<Vec<Vec<ConfigArg>>, String> {
        Ok(match args {
            [arg] if arg.is_empty() => Vec::new(),
            _ => current_modules.iter().filter(|_| is_repeated).cloned().chain([args.to_vec()]).collect(),
        })
    }

    fn format_value(&self, modules: &Vec<Vec<ConfigArg>>) -> Vec<u8> {
        Vec::from_iter(modules.iter().map(|args| args.join(&b' '))).join(&b'\n')
    }

    fn document_values(&self) -> String {
        "a path and its arguments".to_owned()
    }

    fn needs_toml_string(&self) -> bool {
        false
    }
}

/// Returns true if `name` has the form of a module setting: `MODULE.SETTING`.
pub(super) fn is_module_setting(name: &str) -> bool {
    name.contains('.') && !name.contains('=')
}

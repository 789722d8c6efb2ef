//! The `user` and `role` directives. This module only splits their arguments; the engine parses the ACL rules.

use super::byte_codec::{ByteCodec, ConfigArg};

/// The codec for users or roles: a name and ACL rules each. Directives accumulate, and an empty one clears the list.
pub(super) struct UserListCodec;

impl ByteCodec<Vec<Vec<ConfigArg>>> for UserListCodec {
    fn parse_value(&self, value: &[u8]) -> Result<Vec<Vec<ConfigArg>>, String> {
        self.parse_line(&Vec::from_iter(value.split(|&byte| byte == b'\n').map(Vec::from)), &Vec::new(), false)
    }

    fn parse_line(
        &self,
        args: &[ConfigArg],
        current_users: &Vec<Vec<ConfigArg>>,
        is_repeated: bool,
    ) -> Result<Vec<Vec<ConfigArg>>, String> {
        let mut users = if is_repeated { current_users.clone() } else { Vec::new() };
        // If the first argument has no whitespace, it is a user name. Otherwise each argument is a complete line, as in
        // the TOML value `["a on", "b off"]`.
        if args.first().is_some_and(|name| !name.is_empty() && memchr::memchr2(b' ', b'\t', name).is_none()) {
            users.push(args.to_vec());
            return Ok(users);
        }
        for line in args {
            match Vec::from_iter(line.split(u8::is_ascii_whitespace).filter(|arg| !arg.is_empty()).map(Vec::from)) {
                args if args.is_empty() => users.clear(),
                args => users.push(args),
            }
        }
        Ok(users)
    }

    fn format_value(&self, users: &Vec<Vec<ConfigArg>>) -> Vec<u8> {
        // The order of users is not significant.
        let mut lines = Vec::from_iter(users.iter().map(|args| args.join(&b' ')));
        lines.sort();
        lines.join(&b'\n')
    }

    fn document_values(&self) -> String {
        "a name and its rules".to_owned()
    }

    fn needs_toml_string(&self) -> bool {
        false
    }
}

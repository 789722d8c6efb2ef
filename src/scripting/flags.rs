//! Script and function flags, and parsing of the shebang (`#!`) line that declares them.

use crate::engine::{CommandFlags, Error, Result, format_excerpt};
use crate::protocol::quoting;

bitflags::bitflags! {
    /// The flags of a script or function.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct ScriptFlags: u8 {
        const NO_WRITES = 1;
        const ALLOW_OOM = 1 << 1;
        const ALLOW_STALE = 1 << 2;
        const NO_CLUSTER = 1 << 3;
        const ALLOW_CROSS_SLOT_KEYS = 1 << 4;
    }
}

/// Flag names, indexed by bit position.
const FLAG_NAMES: [&str; 5] = ["no-writes", "allow-oom", "allow-stale", "no-cluster", "allow-cross-slot-keys"];

impl ScriptFlags {
    /// Parses a flag name such as `no-writes`.
    pub(super) fn from_flag_name(name: &[u8]) -> Option<Self> {
        FLAG_NAMES.iter().position(|flag_name| flag_name.as_bytes() == name).map(|bit| Self::from_bits_retain(1 << bit))
    }

    /// Returns the names of the flags that are set.
    pub fn iter_flag_names(self) -> impl Iterator<Item = &'static str> {
        self.iter().map(|flag| FLAG_NAMES[flag.bits().ilog2() as usize])
    }

    /// Returns `command_flags` (of EVAL or FCALL) adjusted for a script that declares these flags.
    pub fn apply_to_command_flags(self, mut command_flags: CommandFlags) -> CommandFlags {
        command_flags -= CommandFlags::MAY_REPLICATE;
        command_flags.set(CommandFlags::WRITE, !self.contains(Self::NO_WRITES));
        command_flags.set(CommandFlags::DENYOOM, !self.intersects(Self::NO_WRITES | Self::ALLOW_OOM));
        command_flags.set(CommandFlags::STALE, self.contains(Self::ALLOW_STALE));
        command_flags
    }
}

/// Splits `source` into its optional shebang line and its code. The code starts at the newline that ends the shebang,
/// which preserves line numbers, and is empty if there is no such newline.
pub fn split_shebang(source: &[u8]) -> (Option<&[u8]>, &[u8]) {
    if !source.starts_with(b"#!") {
        return (None, source);
    }
    let (line, code) = source.split_at(memchr::memchr(b'\n', source).unwrap_or(source.len()));
    (Some(line), code)
}

/// Returns true if any of the shebang `tokens` contains CR or LF, which an escape sequence can produce.
pub fn has_line_break(tokens: &[Vec<u8>]) -> bool {
    tokens.iter().any(|token| memchr::memchr2(b'\r', b'\n', token).is_some())
}

/// Parses the flags in the shebang line of an EVAL script. Returns `None` if `source` has no shebang.
pub fn parse_shebang_flags(source: &[u8]) -> Result<Option<ScriptFlags>> {
    let (Some(line), code) = split_shebang(source) else { return Ok(None) };
    if code.is_empty() {
        return Err(Error::new("ERR Invalid script shebang"));
    }
    let tokens = quoting::split_args(line).map_err(|_| Error::new("ERR Invalid engine in script shebang"))?;
    if has_line_break(&tokens) {
        return Err(Error::new("ERR Invalid symbols in script shebang"));
    } else if tokens[0] != b"#!lua" {
        return Err(format!("ERR Unexpected engine in script shebang: {}", format_excerpt(&tokens[0])).into());
    }
    let mut flags = ScriptFlags::empty();
    for token in &tokens[1..] {
        let flag_names = token.strip_prefix(b"flags=");
        let flag_names =
            flag_names.ok_or_else(|| format!("ERR Unknown lua shebang option: {}", format_excerpt(token)))?;
        for name in flag_names.split(|&byte| byte == b',').filter(|_| !flag_names.is_empty()) {
            flags |= ScriptFlags::from_flag_name(name)
                .ok_or_else(|| format!("ERR Unexpected flag in script shebang: {}", format_excerpt(name)))?;
        }
    }
    Ok(Some(flags))
}

//! Tokenization of ACL rules, and rule errors.

use std::borrow::Cow;

use crate::engine::format_excerpt;

/// The reason that a rule is invalid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RuleErrorKind {
    Syntax,
    UnknownName,
    FirstArgumentOfSubcommand,
    PatternAfterAllKeys,
    PatternAfterAllChannels,
    NoSuchPassword,
    InvalidPasswordHash,
    TooManyRules,
    UnmatchedParenthesis,
    UnknownRole,
    InvalidForRole,
    DatabaseOutOfRange,
}

impl RuleErrorKind {
    fn message(self) -> &'static str {
        match self {
            Self::Syntax => "Syntax error",
            Self::UnknownName => "Unknown command or category name in ACL",
            Self::FirstArgumentOfSubcommand => "Allowing first-arg of a subcommand is not supported",
            Self::PatternAfterAllKeys => {
                "Adding a pattern after the * pattern (or the 'allkeys' flag) is not valid and does not have any \
                 effect. Try 'resetkeys' to start with an empty list of patterns"
            }
            Self::PatternAfterAllChannels => {
                "Adding a pattern after the * pattern (or the 'allchannels' flag) is not valid and does not have any \
                 effect. Try 'resetchannels' to start with an empty list of channels"
            }
            Self::NoSuchPassword => "The password you are trying to remove from the user does not exist",
            Self::InvalidPasswordHash => {
                "The password hash must be exactly 64 characters and contain only lowercase hexadecimal characters"
            }
            Self::TooManyRules => "A selector can have at most 4096 command rules",
            Self::UnknownRole => "The specified ACL role does not exist",
            Self::DatabaseOutOfRange => "The provided database ID is out of range",
            Self::InvalidForRole => "A role cannot have flags, passwords or roles",
            Self::UnmatchedParenthesis => "Unmatched parenthesis in acl selector",
        }
    }
}

/// An invalid rule. It never contains a password.
#[derive(Debug)]
pub struct RuleError {
    kind: RuleErrorKind,
    redacted_rule: String,
    /// The one-based index of the rule's first token.
    position: usize,
}

impl RuleError {
    /// Creates an error for `rule`, which starts at `tokens[index]`.
    pub(super) fn new(kind: RuleErrorKind, rule: &[u8], tokens: &[&[u8]], index: usize) -> Self {
        let has_password = |text: &[u8]| {
            split_tokens(text.strip_prefix(b"(").unwrap_or(text)).any(|token| b"><#!".contains(&token[0]))
        };
        // An invalid token after a password is probably the rest of that password.
        let is_password_remainder = kind == RuleErrorKind::Syntax && index > 0 && has_password(tokens[index - 1]);
        let redacted_rule =
            if has_password(rule) || is_password_remainder { "(redacted)".into() } else { format_excerpt(rule).into() };
        Self { kind, redacted_rule, position: index + 1 }
    }

    /// Returns the error reply for `subcommand`, which is SETUSER or SETROLE.
    pub fn format_reply(&self, subcommand: &str) -> String {
        let (kind, rule) = (self.kind, &self.redacted_rule);
        let message = if kind == RuleErrorKind::InvalidForRole { RuleErrorKind::Syntax } else { kind }.message();
        match kind {
            RuleErrorKind::UnmatchedParenthesis if subcommand == "SETROLE" => {
                format!("ERR Unmatched parenthesis in selector definition starting at '{rule}'.")
            }
            RuleErrorKind::UnmatchedParenthesis => format!("ERR {message} starting at '{rule}'."),
            _ => format!("ERR Error in ACL {subcommand} modifier '{rule}': {message}"),
        }
    }

    /// Returns the error message for a rule from a file. The message is logged, so it omits a rule with a syntax error,
    /// which may be a password without its `>`.
    pub(super) fn format_file_error(&self, definition_type: &str, name: &[u8]) -> String {
        let quoted_rule =
            if self.kind == RuleErrorKind::Syntax { String::new() } else { format!(" ({:?})", self.redacted_rule) };
        let (position, name) = (self.position, format_excerpt(name));
        format!("rule {position}{quoted_rule} of {definition_type} {name:?}: {}", self.kind.message())
    }
}

fn is_space(byte: &u8) -> bool {
    byte.is_ascii_whitespace() || *byte == 0x0b
}

/// Returns true if `text` has no whitespace or NUL byte, so that it round-trips through an ACL file, which has no
/// quoting.
pub(super) fn is_single_token(text: &[u8]) -> bool {
    !text.iter().any(|byte| is_space(byte) || *byte == 0)
}

/// Splits `text` at whitespace into non-empty tokens.
pub(super) fn split_tokens(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(is_space).filter(|token| !token.is_empty())
}

/// Returns the first rule in `tokens` and its token count. A selector extends to its closing parenthesis.
pub(super) fn parse_first_rule<'a>(tokens: &[&'a [u8]]) -> Option<(Cow<'a, [u8]>, usize)> {
    if !tokens[0].starts_with(b"(") {
        return Some((tokens[0].into(), 1));
    }
    let token_count = tokens.iter().position(|token| token.ends_with(b")"))? + 1;
    Some((tokens[..token_count].join(&b' ').into(), token_count))
}

/// Returns `rule` in lowercase, or an empty vector if it is too long to be a keyword.
pub(super) fn to_lowercase_keyword(rule: &[u8]) -> Vec<u8> {
    if rule.len() <= 32 { rule.to_ascii_lowercase() } else { Vec::new() }
}

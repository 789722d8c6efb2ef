//! The command permissions of a selector.
//!
//! Rules are stored by name and in order, and the last rule that matches a command applies. A table of results by
//! command ID avoids that search. It is only a cache, so commands that are registered later are evaluated correctly
//! too.

use std::borrow::Cow;

use super::rule::{RuleErrorKind, is_single_token};
use super::unsupported;
use crate::engine::{AclCategories, Args, CommandId, CommandTable};

/// Each new rule is compared with the earlier ones, so their number is bounded.
const MAX_RULES: usize = 4096;

#[derive(Clone, PartialEq)]
enum RuleTarget {
    Category(AclCategories),
    /// A Redis or Valkey category that has no commands in ternkv.
    UnsupportedCategory(&'static str),
    /// A subcommand, or a command with all of its subcommands.
    Command(Cow<'static, str>),
    /// A command with this first argument, in lower case.
    FirstArgument(&'static str, Box<[u8]>),
}

impl RuleTarget {
    fn parse(text: &[u8], is_allowed: bool, table: &CommandTable) -> Result<Self, RuleErrorKind> {
        if let Some(name) = text.strip_prefix(b"@") {
            let find_unsupported = || unsupported::find_category(name).map(Self::UnsupportedCategory);
            return AclCategories::from_category_name(name)
                .map(Self::Category)
                .or_else(find_unsupported)
                .ok_or(RuleErrorKind::UnknownName);
        }
        let table = table.original_table();
        let name = table.find_by_name(text).map(|id| table[id].name.into());
        if let Some(name) = name.or_else(|| unsupported::find_command(text).map(Cow::Owned)) {
            return Ok(Self::Command(name));
        }
        let separator_index = memchr::memrchr(b'|', text).filter(|_| is_allowed).ok_or(RuleErrorKind::UnknownName)?;
        let (id, argument) = (
            table.find_by_name(&text[..separator_index]).ok_or(RuleErrorKind::UnknownName)?,
            &text[separator_index + 1..],
        );
        if table.parent(id).is_some() {
            Err(RuleErrorKind::FirstArgumentOfSubcommand)
        } else if argument.is_empty() || !is_single_token(argument) {
            Err(RuleErrorKind::Syntax)
        } else if !table.subcommands(id).is_empty() {
            Err(RuleErrorKind::UnknownName)
        } else {
            Ok(Self::FirstArgument(table[id].name, argument.to_ascii_lowercase().into()))
        }
    }

    /// Returns true if the target is the command with the full name `command_name`, or its container.
    fn matches_command_name(&self, command_name: &str) -> bool {
        matches!(self, Self::Command(name)
            if command_name.strip_prefix(&**name).is_some_and(|rest| rest.is_empty() || rest.starts_with('|')))
    }

    fn supersedes_target(&self, earlier_target: &Self) -> bool {
        match earlier_target {
            _ if self == earlier_target => true,
            Self::Command(name) => self.matches_command_name(name),
            Self::FirstArgument(name, _) => self.matches_command_name(name),
            Self::Category(_) | Self::UnsupportedCategory(_) => false,
        }
    }
}

/// The `+` and `-` rules of a selector.
#[derive(Clone, Default)]
pub(super) struct CommandPermissions {
    /// The result for a command that no rule matches.
    allows_by_default: bool,
    rules: Vec<(bool, RuleTarget)>,
    /// Indexed by [`CommandId::index`]. True if the command is known to be allowed with any arguments.
    cache: Box<[bool]>,
}

impl CommandPermissions {
    /// Allows all commands if `is_allowed`, and none otherwise.
    pub fn with_default(is_allowed: bool) -> Self {
        Self { allows_by_default: is_allowed, ..Self::default() }
    }

    /// Adds a rule. `text` excludes the leading `+` or `-`.
    pub fn add_rule(&mut self, is_allowed: bool, text: &[u8], table: &CommandTable) -> Result<(), RuleErrorKind> {
        if text.eq_ignore_ascii_case(b"@all") {
            *self = Self::with_default(is_allowed);
            return Ok(());
        }
        let target = RuleTarget::parse(text, is_allowed, table)?;
        self.cache = Box::default();
        self.rules.retain(|(_, earlier_target)| !target.supersedes_target(earlier_target));
        self.rules.push((is_allowed, target));
        if self.rules.len() > MAX_RULES { Err(RuleErrorKind::TooManyRules) } else { Ok(()) }
    }

    /// Fills the cache. Call it after the last rule is added.
    pub fn build_cache(&mut self, table: &CommandTable) {
        if self.cache.is_empty() {
            self.cache = table.ids().map(|id| self.evaluate_rules(table, id, None)).collect();
        }
    }

    /// Returns true if all commands are allowed, including those registered later.
    pub fn is_unrestricted(&self) -> bool {
        self.allows_by_default && self.rules.iter().all(|&(is_allowed, _)| is_allowed)
    }

    #[inline]
    pub fn allows_command(&self, table: &CommandTable, id: CommandId, args: &Args) -> bool {
        self.cache.get(id.index()) == Some(&true) || self.evaluate_rules(table, id, args.get(1))
    }

    #[inline(never)]
    fn evaluate_rules(&self, table: &CommandTable, id: CommandId, first_argument: Option<&[u8]>) -> bool {
        let (command_name, categories) = (table[id].name, table[id].get_acl_categories());
        let matches_target = |target: &RuleTarget| match target {
            RuleTarget::Category(category) => categories.contains(*category),
            RuleTarget::UnsupportedCategory(_) => false,
            RuleTarget::Command(_) => target.matches_command_name(command_name),
            RuleTarget::FirstArgument(name, argument) => {
                *name == command_name
                    && first_argument.is_some_and(|actual_argument| actual_argument.eq_ignore_ascii_case(argument))
            }
        };
        self.rules
            .iter()
            .rfind(|(_, target)| matches_target(target))
            .map_or(self.allows_by_default, |&(is_allowed, _)| is_allowed)
    }

    /// Returns the ACL rules that define these permissions.
    pub fn format_rules(&self) -> Vec<Vec<u8>> {
        let get_sign = |is_allowed| if is_allowed { &b"+"[..] } else { b"-" };
        let format_rule = |(is_allowed, target): &(bool, RuleTarget)| match target {
            RuleTarget::Category(category) => {
                [get_sign(*is_allowed), b"@", category.iter_names().collect::<String>().as_bytes()].concat()
            }
            RuleTarget::UnsupportedCategory(name) => [get_sign(*is_allowed), b"@", name.as_bytes()].concat(),
            RuleTarget::Command(name) => [get_sign(*is_allowed), name.as_bytes()].concat(),
            RuleTarget::FirstArgument(name, argument) => {
                [get_sign(*is_allowed), name.as_bytes(), b"|", argument].concat()
            }
        };
        [[get_sign(self.allows_by_default), b"@all"].concat()]
            .into_iter()
            .chain(self.rules.iter().map(format_rule))
            .collect()
    }
}

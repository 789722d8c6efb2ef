//! An ACL selector: one set of command, database, key and channel permissions. A single selector must allow the entire
//! command.

use indexmap::{IndexMap, IndexSet};

use super::commands::CommandPermissions;
use super::databases::DatabasePermissions;
use super::rule::{RuleErrorKind, is_single_token, to_lowercase_keyword};
use super::user::RuleContext;
use crate::engine::{Args, ChannelArgs, CommandFlags, CommandId, CommandTable, KeyFlags};
use crate::protocol::glob;

const READ_PERMISSION: u8 = 1;
const WRITE_PERMISSION: u8 = 2;

/// The reason that a command is denied. If several selectors deny it, the greatest value is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AclDenial {
    /// The database named by the argument at this index, or with `None` a database that the command accesses
    /// implicitly.
    Database(Option<usize>),
    /// The command itself.
    Command,
    /// The key at this index.
    Key(usize),
    /// The channel at this index.
    Channel(usize),
}

#[derive(Clone, Copy)]
struct KeyPermissions {
    permissions: u8,
    /// True if the pattern is a literal followed by `*`, which is the common case.
    is_prefix: bool,
}

/// A user's root permissions, or the permissions between a pair of parentheses.
#[derive(Clone, Default)]
pub struct Selector {
    pub(super) commands: CommandPermissions,
    /// `None` if all databases are allowed.
    databases: Option<DatabasePermissions>,
    allows_all_keys: bool,
    key_patterns: IndexMap<Box<[u8]>, KeyPermissions>,
    allows_all_channels: bool,
    channel_patterns: IndexSet<Box<[u8]>>,
}

impl Selector {
    /// Creates a selector with no command or key permissions. It allows all databases, and all channels if
    /// `allows_all_channels` is true.
    pub(super) fn new(allows_all_channels: bool) -> Self {
        Self { allows_all_channels, ..Self::default() }
    }

    pub(super) fn apply_rule(&mut self, rule: &[u8], context: RuleContext) -> Result<(), RuleErrorKind> {
        match (to_lowercase_keyword(rule).as_slice(), rule) {
            (keyword @ (b"allkeys" | b"~*" | b"resetkeys"), _) => {
                (self.allows_all_keys, self.key_patterns) = (keyword != b"resetkeys", IndexMap::new());
            }
            (keyword @ (b"allchannels" | b"&*" | b"resetchannels"), _) => {
                (self.allows_all_channels, self.channel_patterns) = (keyword != b"resetchannels", IndexSet::new());
            }
            (keyword @ (b"allcommands" | b"nocommands"), _) => {
                self.commands = CommandPermissions::with_default(keyword == b"allcommands")
            }
            (keyword @ (b"alldbs" | b"resetdbs"), _) => {
                self.databases = (keyword == b"resetdbs").then(|| DatabasePermissions::new(context))
            }
            (_, [b'd' | b'D', b'b' | b'B', b'=', list @ ..]) => {
                self.databases = Some(DatabasePermissions::parse(list, context)?)
            }
            (_, [sign @ (b'+' | b'-'), target @ ..]) => self.commands.add_rule(*sign == b'+', target, context.table)?,
            (_, [b'~' | b'%', ..]) if self.allows_all_keys => return Err(RuleErrorKind::PatternAfterAllKeys),
            (_, [b'&', ..]) if self.allows_all_channels => return Err(RuleErrorKind::PatternAfterAllChannels),
            _ if !is_single_token(rule) => return Err(RuleErrorKind::Syntax),
            (_, [b'~' | b'%', ..]) => self.add_key_pattern(rule)?,
            (_, [b'&', pattern @ ..]) => _ = self.channel_patterns.insert(pattern.into()),
            _ => return Err(RuleErrorKind::Syntax),
        }
        Ok(())
    }

    fn add_key_pattern(&mut self, rule: &[u8]) -> Result<(), RuleErrorKind> {
        // A rule without `~` has the empty pattern.
        let tilde_index = memchr::memchr(b'~', rule).unwrap_or(rule.len());
        let permissions = match rule[..tilde_index].to_ascii_lowercase().as_slice() {
            b"" | b"%rw" | b"%wr" => READ_PERMISSION | WRITE_PERMISSION,
            b"%r" => READ_PERMISSION,
            b"%w" => WRITE_PERMISSION,
            _ => return Err(RuleErrorKind::Syntax),
        };
        let pattern = rule.get(tilde_index + 1..).unwrap_or_default();
        let is_prefix = pattern.strip_suffix(b"*").is_some_and(glob::is_literal);
        self.key_patterns.entry(pattern.into()).or_insert(KeyPermissions { permissions, is_prefix }).permissions |=
            permissions;
        Ok(())
    }

    /// Returns true if the selector grants `permissions` for every key.
    fn has_permissions_for_all_keys(&self, permissions: u8) -> bool {
        self.allows_all_keys
            || self
                .key_patterns
                .get(&b"*"[..])
                .is_some_and(|key_permissions| key_permissions.permissions & permissions == permissions)
    }

    pub(super) fn may_read_all_keys(&self) -> bool {
        self.has_permissions_for_all_keys(READ_PERMISSION)
    }

    pub(super) fn restricts_databases(&self) -> bool {
        self.databases.is_some()
    }

    pub(super) fn is_unrestricted(&self) -> bool {
        self.commands.is_unrestricted()
            && self.has_permissions_for_all_keys(READ_PERMISSION | WRITE_PERMISSION)
            && self.allows_all_channels
            && !self.restricts_databases()
    }

    #[inline]
    pub(super) fn allows_key(&self, key: &[u8], flags: KeyFlags) -> bool {
        let is_write = flags.intersects(KeyFlags::INSERT | KeyFlags::UPDATE | KeyFlags::DELETE);
        let required_permissions = if flags.contains(KeyFlags::ACCESS) { READ_PERMISSION } else { 0 }
            | if is_write { WRITE_PERMISSION } else { 0 };
        self.allows_all_keys
            || self.key_patterns.iter().any(|(pattern, key_permissions)| {
                key_permissions.permissions & required_permissions == required_permissions
                    && match key_permissions.is_prefix {
                        true => key.starts_with(&pattern[..pattern.len() - 1]),
                        false => glob::matches(pattern, key),
                    }
            })
    }

    /// Returns true if the channel or pattern `name` is allowed. A subscription pattern must be listed literally,
    /// because it could match more channels than an ACL pattern that matches it.
    pub(super) fn allows_channel(&self, name: &[u8], is_pattern: bool) -> bool {
        self.allows_all_channels
            || match is_pattern {
                true => self.channel_patterns.contains(name),
                false => self.channel_patterns.iter().any(|pattern| glob::matches(pattern, name)),
            }
    }

    #[inline]
    pub(super) fn check_command(
        &self,
        table: &CommandTable,
        id: CommandId,
        args: &Args,
        db: Option<usize>,
    ) -> Result<(), AclDenial> {
        let command = &table[id];
        self.databases.as_ref().map_or(Ok(()), |databases| databases.check_command(command, args, db))?;
        if !self.commands.allows_command(table, id, args) && !command.flags.contains(CommandFlags::NO_AUTH) {
            return Err(AclDenial::Command);
        }
        if !self.allows_all_keys {
            let mut denial = None;
            command.visit_keys(args, |index, flags| {
                if denial.is_none() && !flags.contains(KeyFlags::NOT_KEY) && !self.allows_key(args.at(index), flags) {
                    denial = Some(AclDenial::Key(index));
                }
            });
            denial.map_or(Ok(()), Err)?;
        }
        let Some(channel_args) = command.channel_args else { return Ok(()) };
        let end = if channel_args == ChannelArgs::First { 2 } else { args.len() };
        let denied_index =
            (1..end).find(|&index| !self.allows_channel(args.at(index), channel_args == ChannelArgs::Patterns));
        denied_index.map_or(Ok(()), |index| Err(AclDenial::Channel(index)))
    }

    /// Returns the ACL rules that define the command permissions.
    pub fn format_command_rules(&self) -> Vec<Vec<u8>> {
        self.commands.format_rules()
    }

    /// Returns the ACL rules that define the key permissions.
    pub fn format_key_rules(&self) -> Vec<Vec<u8>> {
        if self.has_permissions_for_all_keys(READ_PERMISSION | WRITE_PERMISSION) {
            return vec![b"~*".to_vec()];
        }
        let get_rule_prefix = |permissions| match permissions {
            READ_PERMISSION => &b"%R~"[..],
            WRITE_PERMISSION => b"%W~",
            _ => b"~",
        };
        self.key_patterns
            .iter()
            .map(|(pattern, key_permissions)| [get_rule_prefix(key_permissions.permissions), pattern].concat())
            .collect()
    }

    /// Returns the ACL rules that define the channel permissions.
    pub fn format_channel_rules(&self) -> Vec<Vec<u8>> {
        let all_channels_rule = self.allows_all_channels.then(|| b"&*".to_vec());
        all_channels_rule
            .into_iter()
            .chain(self.channel_patterns.iter().map(|pattern| [b"&", &**pattern].concat()))
            .collect()
    }

    /// Returns the ACL rule that lists the allowed databases. There is none if no database is allowed.
    pub fn format_database_rules(&self) -> Vec<Vec<u8>> {
        Vec::from_iter(self.databases.as_ref().map_or(Some(b"alldbs".into()), DatabasePermissions::format_list_rule))
    }

    /// Returns ACL rules that recreate this selector, regardless of `acl-pubsub-default`.
    pub(super) fn format_rules(&self) -> Vec<Vec<u8>> {
        let reset_rule = Vec::from_iter((!self.allows_all_channels).then(|| b"resetchannels".to_vec()));
        [
            self.format_key_rules(),
            reset_rule,
            self.format_channel_rules(),
            Vec::from_iter(self.databases.iter().map(|it| it.format_list_rule().unwrap_or(b"resetdbs".into()))),
            self.format_command_rules(),
        ]
        .concat()
    }
}

//! The set of ACL users, and its parsing from the settings and from an ACL file.

use std::collections::BTreeMap;
use std::rc::Rc;

use sha2::{Digest, Sha256};

use super::rule::{is_single_token, split_tokens};
use super::user::{RuleContext, User, encode_hash};
use crate::config::{Config, ConfigArg};
use crate::engine::{CommandTable, format_excerpt};

/// The name of the initial user of every client.
pub const DEFAULT_USER: &[u8] = b"default";

pub(super) type UsersByName = BTreeMap<Box<[u8]>, Rc<User>>;

/// Users and roles.
pub struct Users {
    /// Always contains [`DEFAULT_USER`].
    pub(super) users: UsersByName,
    pub(super) roles: UsersByName,
}

pub(super) fn validate_user_name(name: &[u8]) -> Result<(), &'static str> {
    match name {
        [] => Err("Usernames can't be empty"),
        _ if is_single_token(name) => Ok(()),
        _ => Err("Usernames can't contain spaces or null characters"),
    }
}

/// Returns the default user for a configuration that does not define it.
fn create_implicit_default_user(table: &CommandTable, config: &Config) -> User {
    let context = RuleContext { table, config, roles: Some(&UsersByName::new()), is_from_file: false };
    let user = User::new(DEFAULT_USER, config).with_rules(&[b"on", b"~*", b"&*", b"+@all"], context);
    user.expect("these rules are valid").with_only_password(&config.requirepass)
}

/// Adds the user or role that `tokens` defines to `definitions`.
fn add_definition(definitions: &mut UsersByName, tokens: &[&[u8]], context: RuleContext) -> Result<(), String> {
    let (&name, rules) = tokens.split_first().unwrap_or((&&[][..], &[]));
    validate_user_name(name)?;
    let definition_type = if context.roles.is_some() { "user" } else { "role" };
    let user = User::new(name, context.config).with_rules(rules, context);
    let user = user.map_err(|error| error.format_file_error(definition_type, name))?;
    match definitions.insert(name.into(), Rc::new(user)) {
        Some(_) => Err(format!("Duplicate {definition_type} '{}' found", format_excerpt(name).escape_debug())),
        None => Ok(()),
    }
}

/// Parses the definitions of type `keyword` (`user` or `role`) from `setting` and from the ACL file contents `text`.
fn parse_definitions(
    keyword: &[u8],
    setting: &[Vec<ConfigArg>],
    text: &[u8],
    context: RuleContext,
) -> Result<UsersByName, String> {
    let mut definitions = UsersByName::new();
    for tokens in setting {
        add_definition(&mut definitions, &Vec::from_iter(tokens.iter().map(Vec::as_slice)), context)?;
    }
    let lines = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).split(|&byte| byte == b'\n');
    for (index, line) in lines.enumerate() {
        let result = match Vec::from_iter(split_tokens(line)).as_slice() {
            _ if line.trim_ascii().contains(&b'\r') => Err("a line ends with CR alone; use LF or CRLF".to_owned()),
            [] | [[b'#', ..], ..] => Ok(()),
            [first_token, tokens @ ..] if first_token.eq_ignore_ascii_case(keyword) => {
                add_definition(&mut definitions, tokens, context)
            }
            [first_token, ..]
                if first_token.eq_ignore_ascii_case(b"user") || first_token.eq_ignore_ascii_case(b"role") =>
            {
                Ok(())
            }
            _ => Err("a line must start with the word 'user' or 'role', in UTF-8".to_owned()),
        };
        let get_path = || context.config.aclfile.clone().unwrap_or_default();
        result.map_err(|reason| format!("{}:{}: {reason}", get_path().display(), index + 1))?;
    }
    Ok(definitions)
}

impl Users {
    /// Creates a set with only the default user, which has all permissions and the password `requirepass`.
    pub fn new(table: &CommandTable, config: &Config) -> Self {
        Self { users: UsersByName::new(), roles: UsersByName::new() }.with_default_user(table, config)
    }

    fn with_default_user(mut self, table: &CommandTable, config: &Config) -> Self {
        self.users.entry(DEFAULT_USER.into()).or_insert_with(|| Rc::new(create_implicit_default_user(table, config)));
        self
    }

    /// Loads the users and roles from the `user` and `role` settings, or else from `file_contents`, the text of
    /// `aclfile`.
    pub fn from_config_or_file(
        table: &CommandTable,
        config: &Config,
        file_contents: Option<&[u8]>,
    ) -> Result<Self, String> {
        if file_contents.is_some() && !(config.users.is_empty() && config.roles.is_empty()) {
            return Err("'user' or 'role', and 'aclfile', cannot both be set: move them into the ACL file".to_owned());
        }
        let (text, context) =
            (file_contents.unwrap_or_default(), RuleContext { table, config, roles: None, is_from_file: true });
        let roles = parse_definitions(b"role", &config.roles, text, context)?;
        let users = parse_definitions(b"user", &config.users, text, RuleContext { roles: Some(&roles), ..context })?;
        Ok(Self { users, roles }.with_default_user(table, config))
    }

    /// Returns the user called `name`.
    pub fn get(&self, name: &[u8]) -> Option<&Rc<User>> {
        self.users.get(name)
    }

    /// Returns the initial user of every client.
    pub fn default_user(&self) -> &Rc<User> {
        &self.users[DEFAULT_USER]
    }

    /// Iterates over the users, sorted by name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &User> {
        self.users.values().map(|user| &**user)
    }

    /// Returns the ACL file lines for all roles and users, without line terminators.
    pub fn format_acl_file_lines(&self) -> impl ExactSizeIterator<Item = Vec<u8>> {
        let roles = self.roles.values().map(|role| [b"role ", &role.format_role_definition()[..]].concat());
        Vec::from_iter(roles.chain(self.iter().map(|user| [b"user ", &user.format_definition()[..]].concat())))
            .into_iter()
    }

    /// Returns the XOR of the SHA-256 hashes of the ACL file lines, in hexadecimal.
    pub fn compute_digest(&self) -> [u8; 64] {
        let mut digest = [0; 32];
        for line in self.format_acl_file_lines() {
            digest.iter_mut().zip(Sha256::digest(line)).for_each(|(byte, line_byte)| *byte ^= line_byte);
        }
        encode_hash(&digest)
    }

    /// Sets the `user` and `role` settings of `config`. Omits the default user if `requirepass` fully defines it, so
    /// that editing `requirepass` in the file still has an effect.
    pub fn export_to_config(&self, table: &CommandTable, config: &mut Config) {
        let implicit_definition = create_implicit_default_user(table, config).format_definition();
        let tokenize = |line: Vec<u8>| split_tokens(&line).map(Vec::from).collect();
        let definitions = self.iter().map(User::format_definition).filter(|line| *line != implicit_definition);
        config.users = definitions.map(tokenize).collect();
        config.roles = self.roles.values().map(|role| tokenize(role.format_role_definition())).collect();
    }
}

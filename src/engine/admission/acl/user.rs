//! An ACL user: a name, passwords and selectors. A user is immutable. Rules are applied to a copy, so an invalid rule
//! changes nothing.

use std::iter;
use std::rc::Rc;

use indexmap::IndexSet;
use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};

use super::rule::{RuleError, RuleErrorKind, parse_first_rule, split_tokens, to_lowercase_keyword};
use super::selector::{AclDenial, Selector};
use super::users::UsersByName;
use crate::config::{Config, DefaultChannelPermissions};
use crate::engine::{Args, CommandId, CommandTable, KeyFlags};

/// The SHA-256 of a password, in lower-case hexadecimal.
type PasswordHash = [u8; 64];

/// Returns the SHA-256 hash `bytes` in lower-case hexadecimal.
pub(super) fn encode_hash(bytes: &[u8]) -> [u8; 64] {
    let mut digits = [0; 64];
    base16ct::lower::encode(bytes, &mut digits).expect("32 bytes encode to 64 hexadecimal digits");
    digits
}

fn hash_password(password: &[u8]) -> PasswordHash {
    encode_hash(&Sha256::digest(password))
}

/// Looks up the comma-separated role names in `list`, and omits duplicates.
fn find_roles(list: &[u8], roles: &UsersByName) -> Result<Vec<Rc<User>>, RuleErrorKind> {
    let names = IndexSet::<_>::from_iter(list.split(|&byte| byte == b','));
    if names.contains(&b""[..]) {
        return Err(RuleErrorKind::Syntax);
    }
    names.into_iter().map(|name| roles.get(name).cloned().ok_or(RuleErrorKind::UnknownRole)).collect()
}

fn parse_hash(text: &[u8]) -> Result<PasswordHash, RuleErrorKind> {
    let is_hexadecimal = |hash: &PasswordHash| hash.iter().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'));
    text.try_into().ok().filter(is_hexadecimal).ok_or(RuleErrorKind::InvalidPasswordHash)
}

/// An ACL user, which clients can authenticate as.
#[derive(Clone, Default)]
pub struct User {
    /// Contains no whitespace or NUL byte.
    pub name: Box<[u8]>,
    is_enabled: bool,
    is_nopass: bool,
    /// The `skip-sanitize-payload` flag. It is only reported: every payload is validated regardless.
    skips_sanitizing: bool,
    passwords: IndexSet<PasswordHash>,
    /// The root selector: the permissions outside parentheses.
    pub root_selector: Selector,
    /// The additional selectors, which are given in parentheses.
    pub selectors: Vec<Selector>,
    /// The roles whose permissions the user inherits. A role is a user that has only a name and selectors.
    roles: Vec<Rc<User>>,
}

/// The context in which rules are parsed.
#[derive(Clone, Copy)]
pub(super) struct RuleContext<'a> {
    pub table: &'a CommandTable,
    pub config: &'a Config,
    /// The roles that `role=` may name. `None` while parsing the rules of a role.
    pub roles: Option<&'a UsersByName>,
    /// True for the rules in a file. They may include harmless ones that ACL SETUSER and ACL SETROLE reject.
    pub is_from_file: bool,
}

fn create_selector(config: &Config) -> Selector {
    Selector::new(config.acl_pubsub_default == DefaultChannelPermissions::All)
}

impl User {
    /// Creates a disabled user with no password and no permissions.
    pub(super) fn new(name: &[u8], config: &Config) -> Self {
        Self { name: name.into(), root_selector: create_selector(config), ..Self::default() }
    }

    /// Creates the user of a client that is being disconnected. It has no permissions.
    pub(in crate::engine) fn new_unprivileged() -> Self {
        Self { name: b"(unpriv)"[..].into(), ..Self::default() }
    }

    /// Returns this user with the rules in `tokens` applied.
    pub(super) fn with_rules(mut self, tokens: &[&[u8]], context: RuleContext) -> Result<Self, RuleError> {
        let mut index = 0;
        while index < tokens.len() {
            let build_parenthesis_error =
                || RuleError::new(RuleErrorKind::UnmatchedParenthesis, tokens[index], tokens, index);
            let (rule, token_count) = parse_first_rule(&tokens[index..]).ok_or_else(build_parenthesis_error)?;
            self.apply_rule(&rule, context).map_err(|kind| RuleError::new(kind, &rule, tokens, index))?;
            index += token_count;
        }
        iter::once(&mut self.root_selector)
            .chain(&mut self.selectors)
            .for_each(|selector| selector.commands.build_cache(context.table));
        Ok(self)
    }

    fn apply_rule(&mut self, rule: &[u8], context: RuleContext) -> Result<(), RuleErrorKind> {
        let RuleContext { config, roles, is_from_file, .. } = context;
        match (to_lowercase_keyword(rule).as_slice(), rule) {
            (_, []) => {}
            (b"on" | b"off" | b"nopass" | b"resetpass", _) | (_, [b'>' | b'<' | b'#' | b'!', ..])
                if roles.is_none() =>
            {
                return Err(RuleErrorKind::InvalidForRole);
            }
            (b"reset" | b"resetroles" | b"sanitize-payload" | b"skip-sanitize-payload", _)
                if roles.is_none() && !is_from_file =>
            {
                return Err(RuleErrorKind::InvalidForRole);
            }
            (b"resetroles", _) => self.roles.clear(),
            _ if rule.get(..5).is_some_and(|start| start.eq_ignore_ascii_case(b"role=")) => {
                self.roles = find_roles(&rule[5..], roles.ok_or(RuleErrorKind::InvalidForRole)?)?;
            }
            (keyword @ (b"on" | b"off"), _) => self.is_enabled = keyword == b"on",
            (keyword @ (b"nopass" | b"resetpass"), _) => {
                (self.is_nopass, self.passwords) = (keyword == b"nopass", IndexSet::new());
            }
            (b"sanitize-payload", _) => self.skips_sanitizing = false,
            (b"skip-sanitize-payload", _) => self.skips_sanitizing = true,
            (b"clearselectors", _) => self.selectors.clear(),
            (b"reset", _) => *self = Self::new(&self.name, config),
            (_, [sign @ (b'>' | b'<' | b'#' | b'!'), text @ ..]) => {
                let hash = if b"><".contains(sign) { hash_password(text) } else { parse_hash(text)? };
                if b">#".contains(sign) {
                    self.passwords.insert(hash);
                    self.is_nopass = false;
                } else if !self.passwords.shift_remove(&hash) {
                    return Err(RuleErrorKind::NoSuchPassword);
                }
            }
            (_, [b'(', rules @ .., b')']) => {
                let mut selector = create_selector(config);
                // In a saved ACL file, a rule that ends with a parenthesis would terminate the selector.
                let mut apply_to_selector = |rule: &[u8]| {
                    if rule.ends_with(b")") { Err(RuleErrorKind::Syntax) } else { selector.apply_rule(rule, context) }
                };
                split_tokens(rules).try_for_each(&mut apply_to_selector)?;
                self.selectors.push(selector);
            }
            _ => self.root_selector.apply_rule(rule, context)?,
        }
        Ok(())
    }

    /// Returns this user with `password` as its only password. An empty `password` sets `nopass`.
    pub(super) fn with_only_password(self, password: &[u8]) -> Self {
        let hash = (!password.is_empty()).then(|| hash_password(password));
        Self { is_nopass: hash.is_none(), passwords: hash.into_iter().collect(), ..self }
    }

    /// Returns this user with `role` instead of its previous version, or `None` if the user does not have that role.
    pub(super) fn with_updated_role(&self, role: &Rc<Self>) -> Option<Self> {
        let index = self.iter_role_names().position(|name| *name == *role.name)?;
        let mut user = self.clone();
        user.roles[index] = Rc::clone(role);
        Some(user)
    }

    /// Iterates over the names of the user's roles, in order of assignment.
    pub fn iter_role_names(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.roles.iter().map(|role| &*role.name)
    }

    /// Returns true if the user has a role or a database restriction, which Redis does not support.
    pub fn uses_valkey_rules(&self) -> bool {
        !self.roles.is_empty() || self.iter_selectors().any(Selector::restricts_databases)
    }

    /// Returns true if the user has the `nopass` flag.
    pub fn is_nopass(&self) -> bool {
        self.is_nopass
    }

    pub(super) fn allows_passwordless_login(&self) -> bool {
        self.is_enabled && self.is_nopass
    }

    /// Returns true if `user` is enabled and accepts `password`. All hashes are compared in constant time, so the
    /// timing leaks nothing about them.
    pub(in crate::engine) fn verify_password(user: Option<&Self>, password: &[u8]) -> bool {
        let provided_hash = hash_password(password);
        let stored_hashes = user.into_iter().flat_map(|user| &user.passwords);
        let has_match = stored_hashes.fold(Choice::from(0), |has_match, hash| has_match | hash.ct_eq(&provided_hash));
        user.is_some_and(|user| user.is_enabled & (user.is_nopass | bool::from(has_match)))
    }

    fn iter_selectors(&self) -> impl Iterator<Item = &Selector> {
        let users = iter::once(self).chain(self.roles.iter().map(Rc::as_ref));
        users.flat_map(|user| iter::once(&user.root_selector).chain(&user.selectors))
    }

    pub(in crate::engine) fn is_unrestricted(&self) -> bool {
        self.iter_selectors().any(Selector::is_unrestricted)
    }

    /// Like [`User::check_command_in_database`], without checking the selected database.
    #[cfg(any(test, fuzzing))]
    pub fn check_command(&self, table: &CommandTable, id: CommandId, args: &Args) -> Result<(), AclDenial> {
        self.check_command_in_database(table, id, args, None)
    }

    /// Checks the user's permissions for a command with valid arity, and for the selected database `db` if it is known.
    #[inline]
    pub fn check_command_in_database(
        &self,
        table: &CommandTable,
        id: CommandId,
        args: &Args,
        db: Option<usize>,
    ) -> Result<(), AclDenial> {
        let Err(mut denial) = self.root_selector.check_command(table, id, args, db) else { return Ok(()) };
        for selector in self.iter_selectors().skip(1) {
            let Err(selector_denial) = selector.check_command(table, id, args, db) else { return Ok(()) };
            denial = denial.max(selector_denial);
        }
        Err(denial)
    }

    pub(in crate::engine) fn may_read_all_keys_in_command(
        &self,
        table: &CommandTable,
        id: CommandId,
        args: &Args,
        db: usize,
    ) -> bool {
        self.iter_selectors()
            .any(|selector| selector.may_read_all_keys() && selector.check_command(table, id, args, Some(db)).is_ok())
    }

    /// Returns true if any selector may read every key.
    pub fn may_read_all_keys(&self) -> bool {
        self.iter_selectors().any(Selector::may_read_all_keys)
    }

    /// Returns true if any selector may read `key`.
    pub fn may_read_key(&self, key: &[u8]) -> bool {
        self.iter_selectors().any(|selector| selector.may_read_all_keys() || selector.allows_key(key, KeyFlags::ACCESS))
    }

    /// Returns true if any selector may access `key` as `flags` describe.
    pub fn allows_key(&self, key: &[u8], flags: KeyFlags) -> bool {
        self.iter_selectors().any(|selector| selector.allows_key(key, flags))
    }

    pub(in crate::engine) fn allows_channel(&self, name: &[u8], is_pattern: bool) -> bool {
        self.iter_selectors().any(|selector| selector.allows_channel(name, is_pattern))
    }

    /// Returns the user's flags as ACL rules.
    pub fn get_flag_names(&self) -> Vec<&'static str> {
        let state_flag = if self.is_enabled { "on" } else { "off" };
        let payload_flag = if self.skips_sanitizing { "skip-sanitize-payload" } else { "sanitize-payload" };
        [state_flag].into_iter().chain(self.is_nopass.then_some("nopass")).chain([payload_flag]).collect()
    }

    /// Iterates over the hexadecimal SHA-256 hashes of the user's passwords.
    pub fn password_hashes(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.passwords.iter().map(PasswordHash::as_slice)
    }

    /// Returns the user's name and the rules that define it, separated by spaces.
    pub fn format_definition(&self) -> Vec<u8> {
        let mut tokens = vec![self.name.to_vec()];
        tokens.extend(self.get_flag_names().into_iter().map(Vec::from));
        tokens.extend(self.password_hashes().map(|hash| [b"#", hash].concat()));
        tokens.push(self.format_permissions());
        let roles = Vec::from_iter(self.iter_role_names());
        tokens.extend((!roles.is_empty()).then(|| [b"role=", &roles.join(&b',')[..]].concat()));
        tokens.join(&b' ')
    }

    /// Like [`User::format_definition`], for a role.
    pub(super) fn format_role_definition(&self) -> Vec<u8> {
        [&*self.name, &self.format_permissions()].join(&b' ')
    }

    /// Returns the rules that define the user's selectors, excluding roles, separated by spaces.
    fn format_permissions(&self) -> Vec<u8> {
        let mut tokens = self.root_selector.format_rules();
        tokens.extend(
            self.selectors.iter().map(|selector| [b"(", &selector.format_rules().join(&b' ')[..], b")"].concat()),
        );
        tokens.join(&b' ')
    }
}

//! Authentication and access control lists (ACL).
//!
//! Each client holds a reference to its user. A change creates a new user and assigns it to that user's clients
//! immediately. Permissions are checked just before a command executes, so the change also applies to commands that
//! were parsed, queued or blocked earlier. Only a client whose user lacks a permission has [`ClientFlags::RESTRICTED`],
//! and only those clients are checked.

mod commands;
mod databases;
mod log;
mod roles;
mod rule;
mod selector;
mod unsupported;
mod user;
mod users;

use std::rc::Rc;

pub use log::{AclLog, AclLogEntry, DenialEvent};
pub use selector::{AclDenial, Selector};
pub use user::User;
pub use users::{DEFAULT_USER, Users};

use crate::config::Config;
use crate::engine::{Admission, Args, Client, ClientFlags, CommandTable, Error, Result};

/// The number of ACL denials, by reason.
#[derive(Default)]
pub struct AclDenialCounts {
    pub auth: u64,
    pub commands: u64,
    pub keys: u64,
    pub channels: u64,
    pub databases: u64,
}

impl Admission {
    /// Returns all ACL users and roles.
    pub fn users(&self) -> &Users {
        &self.users
    }

    /// Returns true if a new client must authenticate.
    pub fn requires_auth(&self) -> bool {
        !self.users.default_user().allows_passwordless_login()
    }

    /// Resets `client` to the default user and the authentication state of a new connection.
    pub fn reset_authentication(&self, client: &mut Client) {
        client.set_user(Some(self.users.default_user().clone()));
        client.flags.set(ClientFlags::UNAUTHENTICATED, self.requires_auth());
    }

    pub(in crate::engine) fn set_default_password(&mut self, password: &[u8]) {
        let user = User::clone(self.users.default_user()).with_only_password(password);
        self.users.users.insert(DEFAULT_USER.into(), Rc::new(user));
    }

    pub(in crate::engine) fn set_users(&mut self, users: Users) {
        self.users = users;
    }

    /// Applies `rules` atomically to user `name`. Returns true if the user existed, and false if it was created.
    pub(in crate::engine) fn apply_user_rules(
        &mut self,
        name: &[u8],
        rules: &[&[u8]],
        table: &CommandTable,
        config: &Config,
    ) -> Result<bool> {
        users::validate_user_name(name).map_err(|reason| format!("ERR {reason}"))?;
        let user = self.users.get(name).map_or_else(|| User::new(name, config), |user| User::clone(user));
        let context = user::RuleContext { table, config, roles: Some(&self.users.roles), is_from_file: false };
        let user = user.with_rules(rules, context).map_err(|error| error.format_reply("SETUSER"))?;
        Ok(self.users.users.insert(name.into(), Rc::new(user)).is_some())
    }

    /// Deletes the users `names`. Returns the number of deleted users.
    pub(in crate::engine) fn remove_users<'a>(
        &mut self,
        names: impl Iterator<Item = &'a [u8]> + Clone,
    ) -> Result<usize> {
        if names.clone().any(|name| name == DEFAULT_USER) {
            return Err(Error::new("ERR The 'default' user cannot be removed"));
        }
        Ok(names.filter_map(|name| self.users.users.remove(name)).count())
    }

    /// Deletes the roles `names`, unless a user has one of them. Returns the number of deleted roles.
    pub fn remove_roles<'a>(&mut self, names: impl Iterator<Item = &'a [u8]> + Clone) -> Result<usize> {
        self.users.remove_roles(names)
    }

    /// Applies `rules` atomically to role `name`, creating it if it does not exist.
    pub(in crate::engine) fn apply_role_rules(
        &mut self,
        name: &[u8],
        rules: &[&[u8]],
        table: &CommandTable,
        config: &Config,
    ) -> Result {
        self.users.apply_role_rules(name, rules, table, config)
    }

    pub fn acl_log(&self) -> &AclLog {
        &self.acl_log
    }

    pub fn acl_log_mut(&mut self) -> &mut AclLog {
        &mut self.acl_log
    }
}

impl AclDenial {
    /// Returns the error message. It includes the key or channel name only if `is_verbose`.
    pub fn format_message(self, user: &User, command_name: &str, args: &Args, is_verbose: bool) -> String {
        let user_name = String::from_utf8_lossy(&user.name);
        match self {
            Self::Command => format!("User {user_name} has no permissions to run the '{command_name}' command"),
            Self::Database(index) if is_verbose => {
                let name = String::from_utf8_lossy(args.at(index.unwrap_or(0)));
                format!("User {user_name} has no permissions to access database {name}")
            }
            Self::Database(_) => "No permissions to access database".to_owned(),
            Self::Key(index) | Self::Channel(index) if is_verbose => {
                let name = String::from_utf8_lossy(args.at(index));
                format!("User {user_name} has no permissions to access the '{name}' {}", self.reason())
            }
            _ => format!("No permissions to access a {}", self.reason()),
        }
    }

    pub(in crate::engine) fn reason(self) -> &'static str {
        match self {
            Self::Database(_) => "database",
            Self::Command => "command",
            Self::Key(_) => "key",
            Self::Channel(_) => "channel",
        }
    }
}

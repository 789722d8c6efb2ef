//! Roles: named sets of selectors that users inherit. A role is stored as a [`User`] with only a name and selectors.

use std::rc::Rc;

use super::user::{RuleContext, User};
use super::users::Users;
use crate::config::Config;
use crate::engine::{CommandTable, Error, Result, format_excerpt};

/// A comma separates the names in `role=`, and the other characters would need quoting in a configuration file.
fn validate_role_name(name: &[u8]) -> Result {
    let find_error = |byte: &u8| match byte {
        b',' => Some("ERR Role names can't contain commas"),
        b'"' | b'\'' | b'\\' => Some("ERR Role names can't contain quotes or backslashes"),
        _ => (!byte.is_ascii_graphic()).then_some("ERR Role names can only contain printable ASCII characters"),
    };
    let message =
        if name.is_empty() { Some("ERR Role names can't be empty") } else { name.iter().find_map(find_error) };
    message.map_or(Ok(()), |message| Err(Error::new(message)))
}

impl Users {
    /// Returns the role called `name`.
    pub fn get_role(&self, name: &[u8]) -> Option<&User> {
        self.roles.get(name).map(Rc::as_ref)
    }

    /// Iterates over the names of the roles, in sorted order.
    pub fn iter_role_names(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.roles.keys().map(Box::as_ref)
    }

    /// Iterates over the users that have the role `name`, sorted by name.
    pub fn iter_role_members(&self, name: &[u8]) -> impl Iterator<Item = &User> {
        self.iter().filter(move |user| user.iter_role_names().any(|role_name| role_name == name))
    }

    /// Applies `rules` atomically to role `name`, creating it if it does not exist, and replaces its members.
    pub(super) fn apply_role_rules(
        &mut self,
        name: &[u8],
        rules: &[&[u8]],
        table: &CommandTable,
        config: &Config,
    ) -> Result {
        let role = match self.get_role(name) {
            Some(role) => role.clone(),
            None => validate_role_name(name).map(|()| User::new(name, config))?,
        };
        let context = RuleContext { table, config, roles: None, is_from_file: false };
        let role = Rc::new(role.with_rules(rules, context).map_err(|error| error.format_reply("SETROLE"))?);
        for user in self.users.values_mut() {
            if let Some(updated_user) = user.with_updated_role(&role) {
                *user = Rc::new(updated_user);
            }
        }
        self.roles.insert(name.into(), role);
        Ok(())
    }

    /// Deletes the roles `names`, unless a user has one of them. Returns the number of deleted roles.
    pub(super) fn remove_roles<'a>(&mut self, names: impl Iterator<Item = &'a [u8]> + Clone) -> Result<usize> {
        let is_assigned =
            |name: &&[u8]| self.roles.contains_key(*name) && self.iter_role_members(name).next().is_some();
        if let Some(name) = names.clone().find(is_assigned).map(format_excerpt) {
            return Err(
                format!("ERR Role '{name}' is assigned to one or more users. Remove it from them first.").into()
            );
        }
        Ok(names.filter_map(|name| self.roles.remove(name)).count())
    }
}

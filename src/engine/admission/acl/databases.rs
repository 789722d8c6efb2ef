//! The database permissions of a selector: Valkey's rules `db=`, `alldbs` and `resetdbs`.

use std::collections::BTreeSet;
use std::num::IntErrorKind;

use super::rule::RuleErrorKind;
use super::selector::AclDenial;
use super::user::RuleContext;
use crate::engine::{AclCategories, Args, Command, DatabaseArgs, KeyFlags};
use crate::protocol::number::parse_i64;

/// A restriction to a set of databases.
#[derive(Clone)]
pub(super) struct DatabasePermissions {
    /// The allowed indexes, which may include some of databases that do not exist.
    allowed_dbs: BTreeSet<usize>,
    /// The `databases` setting.
    database_count: usize,
}

impl DatabasePermissions {
    /// Allows no database.
    pub fn new(context: RuleContext) -> Self {
        Self { allowed_dbs: BTreeSet::new(), database_count: context.config.databases }
    }

    /// Parses the comma-separated `list` that follows `db=`.
    pub fn parse(list: &[u8], context: RuleContext) -> Result<Self, RuleErrorKind> {
        let max_index = if context.is_from_file { i64::MAX } else { i32::MAX.into() };
        let parse_index = |text: &str| match text.parse::<i64>().map_err(|error| *error.kind()) {
            Ok(index) if (0..=max_index).contains(&index) => Ok(index as usize),
            Ok(_) | Err(IntErrorKind::PosOverflow | IntErrorKind::NegOverflow) => {
                Err(RuleErrorKind::DatabaseOutOfRange)
            }
            Err(_) => Err(RuleErrorKind::Syntax),
        };
        let indexes = str::from_utf8(list).or(Err(RuleErrorKind::Syntax))?.split(',').map(parse_index);
        Ok(Self { allowed_dbs: indexes.collect::<Result<_, _>>()?, ..Self::new(context) })
    }

    /// Returns true if database `index` exists and is not allowed. The command itself rejects an invalid index.
    fn denies_database(&self, index: usize) -> bool {
        index < self.database_count && !self.allowed_dbs.contains(&index)
    }

    /// Checks the databases specified in `args`, and also `selected_db` if it is known and the command accesses it.
    #[inline(never)]
    pub fn check_command(&self, command: &Command, args: &Args, selected_db: Option<usize>) -> Result<(), AclDenial> {
        let arg_indexes = match command.database_args {
            Some(DatabaseArgs::AllDatabases) if (0..self.database_count).any(|db| self.denies_database(db)) => {
                return Err(AclDenial::Database(None));
            }
            Some(DatabaseArgs::At(index)) => index..index + 1,
            Some(DatabaseArgs::From(index)) => index..args.len(),
            Some(DatabaseArgs::AllArguments | DatabaseArgs::NewSelection) => 1..args.len(),
            Some(DatabaseArgs::AllDatabases) | None => 0..0,
        };
        let is_denied = |&index: &usize| parse_i64(args.at(index)).is_some_and(|db| self.denies_database(db as usize));
        if let Some(arg_index) = arg_indexes.into_iter().find(is_denied) {
            return Err(AclDenial::Database(Some(arg_index)));
        }
        match selected_db {
            Some(db) if self.denies_database(db) && uses_selected_db(command, args) => Err(AclDenial::Database(None)),
            _ => Ok(()),
        }
    }

    /// Returns the `db=` rule that defines these permissions, or `None` if no database is allowed.
    pub fn format_list_rule(&self) -> Option<Vec<u8>> {
        let indexes = Vec::from_iter(self.allowed_dbs.iter().map(usize::to_string));
        (!indexes.is_empty()).then(|| format!("db={}", indexes.join(",")).into())
    }
}

fn uses_selected_db(command: &Command, args: &Args) -> bool {
    let data_categories = AclCategories::KEYSPACE | AclCategories::READ | AclCategories::WRITE;
    let mut is_used = (command.database_args.is_none() && command.get_acl_categories().intersects(data_categories))
        || command.key_specs.iter().any(|spec| !spec.flags.contains(KeyFlags::NOT_KEY));
    command.visit_keys(args, |_, flags| is_used |= !flags.contains(KeyFlags::NOT_KEY));
    is_used
}

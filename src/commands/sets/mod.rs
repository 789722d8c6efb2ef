//! Set commands.
//!
//! As in Redis, only SCARD and SREM count an expired member that has not been deleted yet. A replica applies its
//! primary's commands as if no member had expired, so a write first deletes the expired members that would affect it.

mod algebra;
mod member_expiry;
#[cfg(test)]
mod member_expiry_tests;
mod read;
#[cfg(test)]
mod tests;
mod write;

use super::family::CommandFamily;
use super::fields::FieldCommands;
use crate::engine::{InlineLimit, Result};
use crate::store::set::{SetType, SetWriter};
use crate::store::{Event, Key, ValueType};

pub const FAMILIES: &[CommandFamily] = &[
    CommandFamily::new("set", write::COMMANDS),
    CommandFamily::new("set", read::COMMANDS),
    CommandFamily::new("set", algebra::COMMANDS),
    CommandFamily::new("set", member_expiry::COMMANDS),
];

const SADD_EVENT: Event = create_set_event("sadd");
/// The work of deleting an expired member, relative to reading one.
const EXPIRE_WORK: usize = 8;

impl FieldCommands for SetType {
    const NOUN: &str = "member";
    const COUNT_PARAMETER: &str = "numMembers";
    const CONDITION_KEYWORDS: [&str; 2] = ["MXX", "MNX"];
    const PERSIST_COMMAND: &str = "SPERSIST";
    const EXPIRE_EVENT: Event = create_set_event("sexpire");
    const PERSIST_EVENT: Event = create_set_event("spersist");
    const DELETE_EVENT: Event = create_set_event("srem");
    const IS_EXPIRY_ENABLED_EAGERLY: bool = false;
}

const fn create_set_event(name: &'static str) -> Event {
    ValueType::Set.create_event(name)
}

/// Deletes the expired members among `members`, which are about to be added, and a bounded number of others.
#[inline(always)]
fn expire_before_adding<'k>(set: &mut SetWriter, members: impl Iterator<Item = Key<'k>>) {
    if set.may_have_expired_fields() {
        set.expire_some_fields();
        set.expire_fields(members);
    }
}

/// Deletes all expired members, or defers the command if there are many.
#[inline(always)]
fn expire_all_members(set: &mut SetWriter, limit: InlineLimit) -> Result {
    if set.may_have_expired_fields() {
        set.expire_some_fields();
        if set.may_have_expired_fields() {
            limit.check_write(set.as_view().len() * EXPIRE_WORK)?;
            set.expire_all_fields();
        }
    }
    Ok(())
}

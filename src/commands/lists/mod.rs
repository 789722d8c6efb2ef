//! List commands.

mod edit;
mod moves;
mod pop;
mod push;
mod read;
mod search;
#[cfg(test)]
mod tests;

use super::family::CommandFamily;
use crate::engine::Command;
use crate::store::list::ListEnd;
use crate::store::{Event, ValueType};

pub const FAMILIES: &[CommandFamily] = &[
    define_family(push::COMMANDS),
    define_family(pop::COMMANDS),
    define_family(moves::COMMANDS),
    define_family(read::COMMANDS),
    define_family(edit::COMMANDS),
];

const fn define_family(commands: &'static [Command]) -> CommandFamily {
    CommandFamily::new("list", commands)
}

const END_KEYWORDS: [(&str, ListEnd); 2] = [("LEFT", ListEnd::Front), ("RIGHT", ListEnd::Back)];

const fn create_list_event(name: &'static str) -> Event {
    ValueType::List.create_event(name)
}

#[inline]
fn get_push_event(end: ListEnd) -> Event {
    create_list_event(if end == ListEnd::Front { "lpush" } else { "rpush" })
}

#[inline]
fn get_pop_event(end: ListEnd) -> Event {
    create_list_event(if end == ListEnd::Front { "lpop" } else { "rpop" })
}

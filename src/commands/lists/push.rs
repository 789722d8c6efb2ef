//! LPUSH, RPUSH, LPUSHX and RPUSHX.

use super::get_push_event;
use crate::engine::{Args, Command, Context, Handler, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::ValueType;
use crate::store::list::{ListEnd, ListLimits, ListMut};

pub const COMMANDS: &[Command] = &[
    define_push_command(
        "lpush",
        |cx, args, reply| execute_push_generic(cx, args, reply, ListEnd::Front, true),
        "Adds elements at the front of a list.",
    ),
    define_push_command(
        "rpush",
        |cx, args, reply| execute_push_generic(cx, args, reply, ListEnd::Back, true),
        "Adds elements at the back of a list.",
    ),
    define_push_command(
        "lpushx",
        |cx, args, reply| execute_push_generic(cx, args, reply, ListEnd::Front, false),
        "Adds elements at the front of a list, if it exists.",
    ),
    define_push_command(
        "rpushx",
        |cx, args, reply| execute_push_generic(cx, args, reply, ListEnd::Back, false),
        "Adds elements at the back of a list, if it exists.",
    ),
];

const fn define_push_command(name: &'static str, handler: Handler, summary: &'static str) -> Command {
    const KEY_SPECS: &[KeySpec] = &[KeySpec::at_index(1, "RW insert")];
    Command::new(name, -3, handler)
        .flags("write denyoom fast")
        .acl("list")
        .keys(KEY_SPECS)
        .doc("key element [element ...]", summary)
}

#[inline]
fn execute_push_generic(cx: &mut Context, args: &Args, reply: &mut Reply, end: ListEnd, may_create: bool) -> Result {
    let (limits, plain_node_threshold_bytes) =
        (ListLimits::from_config(cx.config()), cx.engine.debug_settings.plain_node_threshold_bytes());
    let mut key = cx.lookup_write(args.get_key(1));
    if !may_create && key.entry().is_none() {
        reply.write_count(0);
        return Ok(());
    }
    let mut list = ListMut::from_entry(key.get_or_create_mut(ValueType::List)?, limits);
    reply.write_count(args.iter_from(2).fold(0, |_, element| {
        if element.len() < plain_node_threshold_bytes {
            list.push(end, element)
        } else {
            list.push_plain_node(end, element)
        }
    }));
    key.signal_modified(get_push_event(end));
    Ok(())
}

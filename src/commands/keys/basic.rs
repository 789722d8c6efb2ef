//! DEL, UNLINK, EXISTS, TOUCH and TYPE.

use std::mem;

use crate::engine::{Args, Command, Context, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::Key;

const MULTI_SHARD_SUM_TIPS: &str = "request_policy:multi_shard response_policy:agg_sum";

pub const COMMANDS: &[Command] = &[
    Command::new("del", -2, execute_del)
        .flags("write")
        .acl("keyspace")
        .keys(&[KeySpec::range(1, -1, 1, "RM delete")])
        .tips(MULTI_SHARD_SUM_TIPS)
        .doc("key [key ...]", "Deletes keys."),
    Command::new("unlink", -2, execute_unlink)
        .flags("write fast")
        .acl("keyspace")
        .keys(&[KeySpec::range(1, -1, 1, "RM delete")])
        .tips(MULTI_SHARD_SUM_TIPS)
        .doc("key [key ...]", "Deletes keys, and frees large values in the background."),
    Command::new("exists", -2, execute_exists)
        .flags("readonly fast")
        .acl("keyspace")
        .keys(&[KeySpec::range(1, -1, 1, "RO")])
        .tips(MULTI_SHARD_SUM_TIPS)
        .doc("key [key ...]", "Counts the keys that exist."),
    Command::new("touch", -2, execute_touch)
        .flags("readonly fast")
        .acl("keyspace")
        .keys(&[KeySpec::range(1, -1, 1, "RO")])
        .tips(MULTI_SHARD_SUM_TIPS)
        .doc("key [key ...]", "Updates the last access time of keys, and counts those that exist."),
    Command::new("type", 2, execute_type)
        .flags("readonly fast")
        .acl("keyspace")
        .keys(&[KeySpec::at_index(1, "RO")])
        .doc("key", "Returns the type of a key's value."),
];

/// Replies with the number of keys for which `action` returns true.
#[inline]
fn count_keys(cx: &mut Context, args: &Args, reply: &mut Reply, action: impl Fn(&mut Context, Key) -> bool) {
    let mut count = 0;
    cx.for_each_key(args.get_keys(1..args.len()), |cx, _, key| count += usize::from(action(cx, key)));
    reply.write_count(count);
}

fn execute_del(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let lazy = cx.config().lazyfree_lazy_user_del;
    count_keys(cx, args, reply, |cx, key| cx.lookup_write(key).delete_key_with_lazy_free(lazy));
    Ok(())
}

fn execute_unlink(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    count_keys(cx, args, reply, |cx, key| cx.lookup_write(key).delete_key_with_lazy_free(true));
    Ok(())
}

fn execute_exists(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    count_keys(cx, args, reply, |cx, key| cx.engine.keyspace.lookup_read_no_touch(cx.db, key).is_some());
    Ok(())
}

/// Updates the access time even under CLIENT NO-TOUCH.
fn execute_touch(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let was_touch_enabled = mem::replace(&mut cx.engine.keyspace.is_touch_enabled, true);
    count_keys(cx, args, reply, |cx, key| cx.engine.keyspace.lookup_read(cx.db, key).is_some());
    cx.engine.keyspace.is_touch_enabled = was_touch_enabled;
    Ok(())
}

fn execute_type(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reply.write_status(
        cx.engine.keyspace.lookup_read_no_touch(cx.db, args.get_key(1)).map_or("none", |entry| entry.type_name()),
    );
    Ok(())
}

//! Propagates the effects of Redis 8's newer stream commands as commands that Valkey also supports.

use super::arguments;
use super::get_stream_mut;
use crate::commands::keys::propagate_key_value;
use crate::engine::{Args, Context, Result};
use crate::store::Key;
use crate::store::stream::{RELEASED_CONSUMER_NAME, Stream, StreamId, StreamRemoval};

/// Up to this size, a stream is propagated as RESTORE when no portable command reproduces its change.
const MAX_RESTORED_STREAM_BYTES: usize = 8 * 1024;

/// Propagates `removals` as XACK and XDEL commands.
pub fn propagate_removals(cx: &mut Context, key: Key, removals: &[StreamRemoval]) {
    for removal in removals {
        cx.propagate_as(|command| match removal {
            StreamRemoval::Pending(group, id) => command.arg("XACK").arg(key).arg(&**group).arg(*id),
            StreamRemoval::Entry(id) => command.arg("XDEL").arg(key).arg(*id),
        });
    }
}

/// Like [`propagate_removals`], but for a trim, which unlike XDEL leaves `max-deleted-entry-id` unchanged.
pub fn propagate_trim_removals(cx: &mut Context, key: Key, removals: &[StreamRemoval]) {
    let (Some(&StreamRemoval::Entry(last_removed_id)), Some(entry)) =
        (removals.last(), cx.engine.keyspace.peek_entry(cx.db, key))
    else {
        return propagate_removals(cx, key, removals);
    };
    let (last_id, max_deleted_id) =
        (Stream::from_entry(entry).entries.last_id, Stream::from_entry(entry).entries.max_deleted_id);
    if max_deleted_id != StreamId::ZERO {
        propagate_removals(cx, key, removals);
        cx.propagate_as(|command| command.arg("XSETID").arg(key).arg(last_id).arg("MAXDELETEDID").arg(max_deleted_id));
    } else if entry.estimate_memory_usage(1) <= MAX_RESTORED_STREAM_BYTES {
        // XSETID cannot reset `max-deleted-entry-id` to 0-0 after an XDEL.
        propagate_key_value(cx, key);
    } else {
        // A server that supports ACKED applies the XTRIM, and the XDELs are no-ops. Other servers reject the XTRIM and
        // apply the XDELs.
        cx.propagate_as(|command| match last_removed_id.checked_increment() {
            Some(min_id) => command.arg("XTRIM").arg(key).arg("MINID").arg(min_id).arg("ACKED"),
            None => command.arg("XTRIM").arg(key).args(["MAXLEN", "0", "ACKED"]),
        });
        propagate_removals(cx, key, removals);
    }
}

/// Propagates a group's last delivered ID and `entries-read` as XGROUP SETID.
pub fn propagate_group_position(cx: &mut Context, key_and_group: [&[u8]; 2], id: StreamId, entries_read: Option<u64>) {
    let entries_read = entries_read.map_or(-1, |read_count| read_count as i64);
    cx.propagate_as(|command| {
        command.args(["XGROUP", "SETID"]).args(key_and_group).arg(id).arg("ENTRIESREAD").arg(entries_read)
    });
}

/// If `args` is the XCLAIM by a placeholder consumer that stands for XNACK in an AOF of ternkv 0.1.0, applies it as an
/// XNACK and returns true.
pub fn try_replay_nack(cx: &mut Context, args: &Args) -> Result<bool> {
    if !cx.is_replaying() || args.len() != 12 || &args[3] != RELEASED_CONSUMER_NAME || !args.is_keyword(6, "retrycount")
    {
        return Ok(false);
    }
    let (id, delivery_count, mut writer) =
        (arguments::parse_id(&args[5])?, args.parse_integer(7)?, cx.lookup_write(args.get_key(1)));
    if let Some(group) = get_stream_mut(&mut writer)?.and_then(|stream| stream.groups.get_mut(&args[2])) {
        group.set_pending(id, None, delivery_count);
        writer.edit_stream(|stream| stream.may_have_released_entries = true);
        writer.signal_modified_without_event();
    }
    Ok(true)
}

//! RENAME, RENAMENX, MOVE and COPY: transfer a value, its TTL and its blessing to another key or database.

use super::databases::parse_db_index;
use crate::engine::{Args, Command, Context, DatabaseArgs, Error, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::module_value::DbKeyRef;
use crate::store::{Entry, Event, EventClass, Key};

pub const COMMANDS: &[Command] = &[
    Command::new("rename", 3, execute_rename)
        .flags("write")
        .acl("keyspace")
        .keys(&[KeySpec::at_index(1, "RW access delete"), KeySpec::at_index(2, "OW update")])
        .doc("key newkey", "Renames a key, replacing any existing key with the new name."),
    Command::new("renamenx", 3, execute_renamenx)
        .flags("write fast")
        .acl("keyspace")
        .keys(&[KeySpec::at_index(1, "RW access delete"), KeySpec::at_index(2, "OW insert")])
        .doc("key newkey", "Renames a key unless a key with the new name exists."),
    Command::new("move", 3, execute_move)
        .flags("write fast")
        .extra_options(|args| args.len() == 4 && args.is_keyword(3, "replace"))
        .databases(DatabaseArgs::At(2))
        .acl("keyspace")
        .keys(&[KeySpec::at_index(1, "RW access update")])
        .doc("key db [REPLACE]", "Moves a key to another database unless it exists there and REPLACE is not given."),
    Command::new("copy", -3, execute_copy)
        .flags("write denyoom")
        // The only numeric arguments among the options are the values of DB.
        .databases(DatabaseArgs::From(3))
        .acl("keyspace")
        .keys(&[KeySpec::at_index(1, "RO access"), KeySpec::at_index(2, "OW update")])
        .doc("source destination [DB db] [REPLACE]", "Copies a value to another key."),
];

const SAME_KEY_ERROR: Error = Error::new("ERR source and destination objects are the same");

/// The state of a source key that its destination receives.
struct Transfer {
    entry: Entry,
    is_blessed: bool,
}

fn take_entry_and_signal(cx: &mut Context, key: Key, event_name: &'static str) -> Option<Transfer> {
    let mut key = cx.lookup_write(key);
    let transfer = Transfer { is_blessed: key.is_blessed(), entry: key.take_entry()? };
    key.signal_modified(Event::new(EventClass::GENERIC, event_name));
    Some(transfer)
}

fn set_entry_and_signal(cx: &mut Context, db: usize, key: Key, transfer: Transfer, event_name: &'static str) {
    let mut key = cx.engine.keyspace.lookup_write(db, key);
    key.set_entry(transfer.entry);
    key.set_blessed(transfer.is_blessed);
    key.signal_modified(Event::new(EventClass::GENERIC, event_name));
}

/// Returns true if the key was renamed.
fn rename_key(cx: &mut Context, args: &Args, replace: bool) -> Result<bool> {
    let (old_key, new_key) = (args.get_key(1), args.get_key(2));
    if !cx.engine.keyspace.check_key_exists(cx.db, old_key) {
        return Err(Error::NO_SUCH_KEY);
    }
    if old_key.eq_bytes(new_key.bytes) || !replace && cx.engine.keyspace.check_key_exists(cx.db, new_key) {
        return Ok(false);
    }
    let mut transfer = take_entry_and_signal(cx, old_key, "rename_from").ok_or(Error::NO_SUCH_KEY)?;
    transfer.entry = transfer.entry.with_key(new_key.bytes);
    set_entry_and_signal(cx, cx.db, new_key, transfer, "rename_to");
    Ok(true)
}

fn execute_rename(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    rename_key(cx, args, true)?;
    reply.write_ok();
    Ok(())
}

fn execute_renamenx(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reply.write_integer(rename_key(cx, args, false)?.into());
    Ok(())
}

fn execute_move(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    cx.reject_in_cluster_mode("MOVE")?;
    let (key, db) = (args.get_key(1), parse_db_index(cx, args, 2)?);
    if db == cx.db {
        return Err(SAME_KEY_ERROR);
    }
    let replace = args.len() > 3;
    let transfer = if !replace && cx.engine.keyspace.check_key_exists(db, key) {
        None
    } else {
        take_entry_and_signal(cx, key, "move_from")
    };
    reply.write_integer(transfer.is_some().into());
    if let Some(transfer) = transfer {
        set_entry_and_signal(cx, db, key, transfer, "move_to");
        if replace {
            cx.propagate_as(|writer| writer.arg("COPY").arg(key).arg(key).arg("DB").arg(db).arg("REPLACE"));
            cx.propagate_delete(key);
        }
    }
    Ok(())
}

fn execute_copy(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (mut db, mut replace, mut index) = (cx.db, false, 3);
    while index < args.len() {
        if args.is_keyword(index, "replace") {
            replace = true;
        } else if args.is_keyword(index, "db") {
            index += 1;
            if args.parse_integer(index).is_ok_and(|db| db != 0) {
                cx.reject_in_cluster_mode("Copying to another database")?;
            }
            db = parse_db_index(cx, args, index)?;
        } else {
            return Err(Error::SYNTAX);
        }
        index += 1;
    }
    let (source, destination) = (args.get_key(1), args.get_key(2));
    if db == cx.db && source.eq_bytes(destination.bytes) {
        return Err(SAME_KEY_ERROR);
    }
    let may_write_destination = replace || !cx.engine.keyspace.check_key_exists(db, destination);
    let source_entry = cx.engine.keyspace.lookup_read(cx.db, source).filter(|_| may_write_destination);
    let copied_entry = source_entry.map(|entry| entry.copy_to_key(cx.db, DbKeyRef { db, key: destination.bytes }));
    let copied_entry = copied_entry.transpose().map_err(Error::new)?;
    reply.write_integer(copied_entry.is_some().into());
    if let Some(entry) = copied_entry {
        let is_blessed = cx.engine.keyspace.databases()[cx.db].blessed_keys().contains(source);
        set_entry_and_signal(cx, db, destination, Transfer { entry, is_blessed }, "copy_to");
    }
    Ok(())
}

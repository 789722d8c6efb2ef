//! The commands that modify a path hash. All of them are propagated verbatim.

use std::ops::Range;

use super::field_group::{FieldArgs, parse_field_group, parse_path_groups};
use crate::commands::expiry_options::match_keyword;
use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::fields::FieldType;
use crate::store::hash::{self, HashLimits, HashType};
use crate::store::path_hash::PathHash;
use crate::store::{ExpiryUpdate, ValueType};

const UPDATE_KEY_SPECS: &[KeySpec] = &[KeySpec::at_index(1, "RW update")];

pub const COMMANDS: &[Command] = &[
    Command::new("phset", -7, execute_phset)
        .flags("write denyoom fast")
        .acl("pathhash")
        .keys(UPDATE_KEY_SPECS)
        .members(2, 0)
        .doc(
            "key path [FNX | FXX] FIELDS numfields field value [field value ...]",
            "Sets fields of a path in a path hash, optionally only if none or all of them exist.",
        ),
    Command::new("phmset", -7, execute_phmset)
        .flags("write denyoom fast")
        .acl("pathhash")
        .keys(UPDATE_KEY_SPECS)
        .members(2, 0)
        .doc(
            "key path FIELDS numfields field value [field value ...] \
             [path FIELDS numfields field value [field value ...] ...]",
            "Sets fields of several paths in a path hash.",
        ),
    Command::new("phdel", -3, execute_phdel)
        .flags("write")
        .acl("pathhash")
        .keys(&[KeySpec::at_index(1, "RW access delete")])
        .members(2, 0)
        .doc("key path [field [field ...]]", "Removes some fields of a path in a path hash, or the whole path."),
    Command::new("phpathdel", -3, execute_phpathdel)
        .flags("write")
        .acl("pathhash")
        .keys(&[KeySpec::at_index(1, "RW delete")])
        .doc(
            "key path [WITHSUBPATHS]",
            "Removes a path from a path hash, and optionally every path that starts with it.",
        ),
];

/// Sets the fields of `path` to the names and values in the argument range `pairs`.
#[inline]
fn set_fields(path_hash: &mut PathHash, path: &[u8], args: &Args, pairs: Range<usize>, limits: HashLimits) {
    path_hash.edit_fields(path, |fields| {
        for index in pairs.step_by(2) {
            hash::set_field(fields, args.get_key(index), &args[index + 1], ExpiryUpdate::Keep, limits);
        }
    });
}

fn execute_phset(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (path, must_exist) = (args.at(2), match_keyword(&args[3], [("fnx", false), ("fxx", true)]));
    let pairs = parse_field_group(args, 3 + usize::from(must_exist.is_some()), FieldArgs::NameAndValue)?;
    (pairs.end == args.len()).ok_or(Error::SYNTAX)?;
    let limits = HashLimits::from_config(cx.config());
    let mut key = cx.lookup_write(args.get_key(1));
    if let Some(must_exist) = must_exist {
        let fields = key.get(ValueType::PathHash)?.and_then(|entry| PathHash::from_entry(entry).get_fields(path));
        let has_field = |index| fields.is_some_and(|fields| fields.get(args.get_key(index)).is_some());
        if pairs.clone().step_by(2).any(|index| has_field(index) != must_exist) {
            reply.write_null();
            return Ok(());
        }
    }
    set_fields(key.get_or_create_object(ValueType::PathHash, PathHash::default)?, path, args, pairs, limits);
    key.signal_modified(ValueType::PathHash.create_event("phset"));
    reply.write_ok();
    Ok(())
}

fn execute_phmset(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (groups, limits) = (parse_path_groups(args, FieldArgs::NameAndValue)?, HashLimits::from_config(cx.config()));
    let mut key = cx.lookup_write(args.get_key(1));
    let path_hash = key.get_or_create_object(ValueType::PathHash, PathHash::default)?;
    groups.for_each(|(path, pairs)| set_fields(path_hash, path, args, pairs, limits));
    key.signal_modified(ValueType::PathHash.create_event("phmset"));
    reply.write_ok();
    Ok(())
}

fn execute_phdel(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    if args.len() == 3 {
        return remove_paths(cx, args, reply, false, "phdel");
    }
    let mut key = cx.lookup_write(args.get_key(1));
    let path_hash = key.get_mut(ValueType::PathHash)?.map(PathHash::from_entry_mut);
    let removed_count = path_hash.filter(|path_hash| path_hash.get_fields(&args[2]).is_some()).map_or(0, |path_hash| {
        let names = args.get_keys(3..args.len());
        path_hash.edit_fields(&args[2], |fields| names.filter(|&name| HashType::remove_member(fields, name)).count())
    });
    if removed_count > 0 {
        key.signal_modified(ValueType::PathHash.create_event("phdel"));
    }
    reply.write_count(removed_count);
    Ok(())
}

fn execute_phpathdel(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let with_subpaths = args.is_keyword(3, "withsubpaths");
    (args.len() == 3 + usize::from(with_subpaths)).ok_or(Error::SYNTAX)?;
    remove_paths(cx, args, reply, with_subpaths, "phpathdel")
}

/// Removes the path at argument 2, and replies with the number of removed paths.
fn remove_paths(
    cx: &mut Context,
    args: &Args,
    reply: &mut Reply,
    with_subpaths: bool,
    event_name: &'static str,
) -> Result {
    let (path, limit) = (args.at(2), cx.inline_limit());
    let mut key = cx.lookup_write(args.get_key(1));
    if with_subpaths && let Some(entry) = key.get(ValueType::PathHash)? {
        limit.check_write(PathHash::from_entry(entry).count_paths(path))?;
    }
    let path_hash = key.get_mut(ValueType::PathHash)?.map(PathHash::from_entry_mut);
    let removed_paths = path_hash.and_then(|path_hash| path_hash.remove_paths(path, with_subpaths));
    reply.write_count(removed_paths.as_ref().map_or(0, |removed_paths| removed_paths.path_count));
    if let Some(removed_paths) = removed_paths {
        key.free_detached_part(removed_paths.free_effort, removed_paths);
        key.signal_modified(ValueType::PathHash.create_event(event_name));
    }
    Ok(())
}

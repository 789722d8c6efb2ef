//! SADD, SREM, SMOVE and SPOP.

use super::{SADD_EVENT, create_set_event, expire_all_members, expire_before_adding};
use crate::commands::fields::{FieldCommands, open_for_write};
use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::set::{SetMut, SetType};
use crate::store::{ExpiryUpdate, packed};

/// SPOP is propagated as SREM commands of at most this many members, so that none is too large to replay.
const MAX_MEMBERS_PER_SREM: usize = 1024;
/// The work of removing a random member, relative to reading one.
const POP_WORK: usize = 4;

pub const COMMANDS: &[Command] = &[
    Command::new("sadd", -3, execute_sadd)
        .flags("write denyoom fast")
        .acl("set")
        .keys(&[KeySpec::at_index(1, "RW insert")])
        .members(2, 1)
        .doc("key member [member ...]", "Adds members to a set."),
    Command::new("srem", -3, execute_srem)
        .flags("write fast bulk_effect")
        .acl("set")
        .keys(&[KeySpec::at_index(1, "RW delete")])
        .members(2, 1)
        .doc("key member [member ...]", "Removes members from a set."),
    Command::new("smove", 4, execute_smove)
        .flags("write fast")
        .acl("set")
        .keys(&[KeySpec::at_index(1, "RW access delete"), KeySpec::at_index(2, "RW insert")])
        .members(3, 0)
        .doc("source destination member", "Moves a member from one set to another."),
    Command::new("spop", -2, execute_spop)
        .flags("write fast")
        .acl("set")
        .keys(&[KeySpec::at_index(1, "RW access delete")])
        .tips("nondeterministic_output")
        .doc("key [count]", "Removes and returns random members of a set."),
];

fn execute_sadd(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (mut set, members) = (open_for_write::<SetType>(cx, args.get_key(1))?, args.get_keys(2..args.len()));
    expire_before_adding(&mut set, members.clone());
    let added_count = set.edit_or_create(|set| {
        set.reserve(members.len());
        set.apply_to_members(members, SetMut::insert)
    });
    if added_count > 0 {
        set.signal_modified(SADD_EVENT);
    }
    reply.write_count(added_count);
    Ok(())
}

fn execute_srem(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let mut set = open_for_write::<SetType>(cx, args.get_key(1))?;
    let removed_count = set.edit(|set| set.apply_to_members(args.get_keys(2..args.len()), SetMut::remove)).unwrap_or(0);
    if removed_count > 0 {
        set.signal_modified(SetType::DELETE_EVENT);
    }
    reply.write_count(removed_count);
    Ok(())
}

/// The member keeps its expiry time, or its lack of one, even if the destination already has that member.
fn execute_smove(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let member = args.get_key(3);
    let destination_result = open_for_write::<SetType>(cx, args.get_key(2)).map(|mut set| set.expire_fields([member]));
    let mut source = open_for_write::<SetType>(cx, args.get_key(1))?;
    if source.key_exists() {
        destination_result?;
    }
    source.expire_fields([member]);
    if args[1] == args[2] {
        reply.write_integer(source.as_view().contains(member).into());
        return Ok(());
    }
    let (expires_at, is_moved) = (source.as_view().get_expires_at(member), source.remove(member));
    reply.write_integer(is_moved.into());
    if !is_moved {
        return Ok(());
    }
    source.signal_modified(SetType::DELETE_EVENT);
    drop(source);
    let mut destination = open_for_write::<SetType>(cx, args.get_key(2))?;
    let old_expires_at = destination.as_view().get_expires_at(member);
    if destination.set(member, b"", expires_at.map_or(ExpiryUpdate::Clear, ExpiryUpdate::At)) {
        destination.signal_modified(SADD_EVENT);
    }
    if expires_at.or(old_expires_at).is_some() {
        destination.signal_modified(if expires_at.is_some() { SetType::EXPIRE_EVENT } else { SetType::PERSIST_EVENT });
    }
    Ok(())
}

fn execute_spop(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let count = match args.len() {
        2 => None,
        3 => Some(args.parse_count(2, 0, Error::NOT_POSITIVE)?),
        _ => return Err(Error::SYNTAX),
    };
    let (limit, is_propagation_enabled) = (cx.inline_limit(), cx.is_propagation_enabled());
    let mut set = open_for_write::<SetType>(cx, args.get_key(1))?;
    if count != Some(0) {
        expire_all_members(&mut set, limit)?;
    }
    if !set.key_exists() || count == Some(0) {
        if count.is_some() {
            reply.write_set_len(0)
        } else {
            reply.write_null()
        }
        return Ok(());
    }
    if let Some(count) = count {
        let members = set.as_view();
        limit.check_write(members.estimate_work(count.min(members.len()) * POP_WORK))?;
        if count >= members.len() {
            super::read::write_all_members(members, reply);
            set.signal_modified(create_set_event("spop"));
            set.key_writer().delete_key();
            drop(set);
            cx.propagate_delete(args.get_key(1));
            return Ok(());
        }
        reply.write_set_len(count);
    }
    let mut popped_members = Vec::new();
    set.edit_with_rng(|set, rng| {
        for _ in 0..count.unwrap_or(1) {
            set.pop_random_member(rng, |member| {
                reply.write_bulk(member);
                if is_propagation_enabled {
                    packed::push_element(&mut popped_members, member);
                }
            });
            if !reply.flush_full_chunk() {
                break;
            }
        }
    });
    set.signal_modified(create_set_event("spop"));
    drop(set);
    let mut popped_members = packed::iter_elements(&popped_members).peekable();
    while popped_members.peek().is_some() {
        cx.propagate_as(|writer| {
            writer.arg("SREM").arg(&args[1]).args(popped_members.by_ref().take(MAX_MEMBERS_PER_SREM))
        });
    }
    Ok(())
}

//! Set member expiration: commands that set, read and remove member TTLs.

use super::read::READ_KEY_SPECS;
use super::{SADD_EVENT, expire_before_adding};
use crate::commands::expiry_options::TimeFormat::{Milliseconds, Seconds, UnixMilliseconds, UnixSeconds};
use crate::commands::fields::arguments::{FieldCommand, FieldOptions, ParseContext};
use crate::commands::fields::expiry::{ExpiryChange, execute_expire, execute_persist, execute_ttl};
use crate::commands::fields::{ChangedFields, FieldCommands, open_for_write};
use crate::engine::{Args, Command, Context, Handler, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::set::{SetType, SetWriter};
use crate::store::{ExpiryUpdate, Key};

const UPDATE_KEY_SPECS: &[KeySpec] = &[KeySpec::at_index(1, "RW update")];
const MEMBERS_USAGE: &str = "key MEMBERS nummembers member [member ...]";

pub const COMMANDS: &[Command] = &[
    define_expire_command("sexpire", |cx, args, reply| execute_expire::<SetType>(cx, args, reply, Seconds)).doc(
        "key seconds [NX | XX | GT | LT] MEMBERS nummembers member [member ...]",
        "Sets the TTL of members in seconds.",
    ),
    define_expire_command("spexpire", |cx, args, reply| execute_expire::<SetType>(cx, args, reply, Milliseconds)).doc(
        "key milliseconds [NX | XX | GT | LT] MEMBERS nummembers member [member ...]",
        "Sets the TTL of members in milliseconds.",
    ),
    define_expire_command("sexpireat", |cx, args, reply| execute_expire::<SetType>(cx, args, reply, UnixSeconds)).doc(
        "key unix-time-seconds [NX | XX | GT | LT] MEMBERS nummembers member [member ...]",
        "Makes members expire at a Unix time in seconds.",
    ),
    define_expire_command("spexpireat", |cx, args, reply| execute_expire::<SetType>(cx, args, reply, UnixMilliseconds))
        .doc(
            "key unix-time-milliseconds [NX | XX | GT | LT] MEMBERS nummembers member [member ...]",
            "Makes members expire at a Unix time in milliseconds.",
        ),
    define_ttl_command("sttl", |cx, args, reply| execute_ttl::<SetType>(cx, args, reply, Seconds))
        .tips("nondeterministic_output")
        .doc(MEMBERS_USAGE, "Returns the remaining TTL of members in seconds."),
    define_ttl_command("spttl", |cx, args, reply| execute_ttl::<SetType>(cx, args, reply, Milliseconds))
        .tips("nondeterministic_output")
        .doc(MEMBERS_USAGE, "Returns the remaining TTL of members in milliseconds."),
    define_ttl_command("sexpiretime", |cx, args, reply| execute_ttl::<SetType>(cx, args, reply, UnixSeconds))
        .doc(MEMBERS_USAGE, "Returns the Unix times at which members expire, in seconds."),
    define_ttl_command("spexpiretime", |cx, args, reply| execute_ttl::<SetType>(cx, args, reply, UnixMilliseconds))
        .doc(MEMBERS_USAGE, "Returns the Unix times at which members expire, in milliseconds."),
    Command::new("spersist", -5, execute_persist::<SetType>)
        .flags("write fast")
        .acl("set")
        .keys(UPDATE_KEY_SPECS)
        .members(4, 1)
        .doc(MEMBERS_USAGE, "Removes the TTL from members."),
    Command::new("saddex", -5, execute_saddex)
        .flags("write denyoom fast")
        .acl("set")
        .keys(UPDATE_KEY_SPECS)
        .members(-1, 0)
        .doc(
            "key [MNX | MXX] [EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds | \
         KEEPTTL] MEMBERS nummembers member [member ...]",
            "Adds members to a set along with their TTLs.",
        ),
];

const fn define_expire_command(name: &'static str, handler: Handler) -> Command {
    Command::new(name, -6, handler).flags("write fast").acl("set").keys(UPDATE_KEY_SPECS).members(5, 1)
}

const fn define_ttl_command(name: &'static str, handler: Handler) -> Command {
    Command::new(name, -5, handler).flags("readonly fast").acl("set").keys(READ_KEY_SPECS).members(4, 1)
}

fn execute_saddex(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let options = FieldOptions::parse::<SetType>(args, FieldCommand::Saddex, ParseContext::from(&*cx))?;
    let (members, expiry) = (args.get_keys(options.field_range.clone()), options.expiry.unwrap_or(ExpiryUpdate::Clear));
    let is_propagation_enabled = cx.is_propagation_enabled();
    let mut set = open_for_write::<SetType>(cx, args.get_key(1))?;
    expire_before_adding(&mut set, members.clone());
    if !options.is_allowed(&set, members.clone()) {
        reply.write_integer(0);
        return Ok(());
    }
    let expires_at = expiry.apply_to(None);
    if ExpiryChange::from_expires_at(expires_at, &set) == ExpiryChange::DeleteField {
        let mut removed_members = ChangedFields::new(&set, is_propagation_enabled);
        for member in members {
            if set.find_expiry(member).is_some() {
                set.set_field_expires_at(member, expires_at);
                removed_members.push(member);
            }
        }
        removed_members.signal(&mut set, SetType::DELETE_EVENT);
        drop(set);
        ExpiryChange::DeleteField.propagate::<SetType>(cx, &args[1], None, removed_members.iter());
        reply.write_integer((removed_members.count() > 0).into());
        return Ok(());
    }
    let has_changed = add_members(&mut set, members.clone(), expiry);
    drop(set);
    if has_changed {
        cx.propagate_as(|writer| {
            let prefix = match expiry {
                ExpiryUpdate::At(expires_at) => writer.arg("SADDEX").arg(&args[1]).arg("PXAT").arg(expires_at),
                ExpiryUpdate::Keep => writer.arg("SADDEX").arg(&args[1]).arg("KEEPTTL"),
                ExpiryUpdate::Clear => writer.arg("SADDEX").arg(&args[1]),
            };
            prefix.arg("MEMBERS").arg(members.len()).args(members)
        });
    }
    reply.write_integer(has_changed.into());
    Ok(())
}

/// Adds `members` and applies `expiry` to them. Returns true if that changes the set.
fn add_members<'k>(set: &mut SetWriter, members: impl ExactSizeIterator<Item = Key<'k>>, expiry: ExpiryUpdate) -> bool {
    let mut changed_members = ChangedFields::new(set, false);
    set.edit_or_create(|set| set.reserve(members.len()));
    for member in members {
        if set.find_expiry(member).is_none_or(|old_expires_at| expiry.apply_to(old_expires_at) != old_expires_at) {
            set.set(member, b"", expiry);
            changed_members.push(member);
        }
    }
    changed_members.signal(set, SADD_EVENT);
    let has_changed = changed_members.count() > 0;
    if has_changed && matches!(expiry, ExpiryUpdate::At(_)) {
        set.signal_second_event(SetType::EXPIRE_EVENT, changed_members.iter());
    }
    has_changed
}

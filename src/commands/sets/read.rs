//! Read-only commands on a single set.

use fastrand::Rng;

use crate::commands::fields;
use crate::commands::sampling::{Population, SampleRequest};
use crate::commands::scan::{self, ScanTarget};
use crate::engine::{Args, Command, Context, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::ValueType;
use crate::store::set::{Member, SetRef, SetType};

pub const READ_KEY_SPECS: &[KeySpec] = &[KeySpec::at_index(1, "RO access")];

pub const COMMANDS: &[Command] = &[
    Command::new("scard", 2, execute_scard)
        .flags("readonly fast")
        .acl("set")
        .keys(&[KeySpec::at_index(1, "RO")])
        .doc("key", "Returns the number of members of a set."),
    Command::new("sismember", 3, execute_sismember)
        .flags("readonly fast")
        .acl("set")
        .keys(&[KeySpec::at_index(1, "RO")])
        .extra_options(|args| args.len() == 4 && args.is_keyword(3, "xx"))
        .members(2, 0)
        .doc("key member [XX]", "Checks whether a set contains a member. With XX, returns -1 for a missing key."),
    Command::new("smismember", -3, execute_smismember)
        .flags("readonly fast")
        .acl("set")
        .keys(READ_KEY_SPECS)
        .members(2, 1)
        .doc("key member [member ...]", "Checks, for each given member, whether a set contains it."),
    Command::new("smembers", 2, execute_smembers)
        .flags("readonly")
        .acl("set")
        .keys(READ_KEY_SPECS)
        .tips("nondeterministic_output_order")
        .doc("key", "Returns all members of a set."),
    Command::new("srandmember", -2, execute_srandmember)
        .flags("readonly")
        .acl("set")
        .keys(READ_KEY_SPECS)
        .tips("nondeterministic_output")
        .doc("key [count]", "Returns random members of a set."),
    Command::new("sscan", -3, execute_sscan)
        .flags("readonly")
        .acl("set")
        .keys(READ_KEY_SPECS)
        .tips("nondeterministic_output")
        .doc("key cursor [MATCH pattern] [COUNT count]", "Scans the members of a set incrementally with a cursor."),
];

/// Looks up the set at argument 1. A missing key is treated as an empty set.
#[inline(always)]
fn read_set<'a>(cx: &'a mut Context, args: &Args) -> Result<SetRef<'a>> {
    let expiry_cutoff = cx.engine.keyspace.get_expiry_cutoff();
    let entry = cx.lookup_read(args.get_key(1), ValueType::Set)?;
    Ok(entry.map(|entry| SetRef::new(entry, expiry_cutoff)).unwrap_or_default())
}

fn execute_scard(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reply.write_count(read_set(cx, args)?.len());
    Ok(())
}

fn execute_sismember(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (set, member) = (read_set(cx, args)?, args.get_key(2));
    reply.write_integer(if args.len() > 3 && set.is_empty() { -1 } else { set.contains(member).into() });
    if set.may_have_expired_members() {
        cx.engine.keyspace.expire_member::<SetType>(cx.db, args.get_key(1), member);
    }
    Ok(())
}

fn execute_smismember(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (set, members) = (read_set(cx, args)?, args.get_keys(2..args.len()));
    reply.write_array_len(members.len());
    set.test_membership(members.clone(), |is_member| reply.write_integer(is_member.into()));
    if set.may_have_expired_members() {
        members.for_each(|member| cx.engine.keyspace.expire_member::<SetType>(cx.db, args.get_key(1), member));
    }
    Ok(())
}

fn execute_smembers(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (limit, set) = (cx.inline_limit(), read_set(cx, args)?);
    limit.check_read(set.estimate_work(set.len()))?;
    write_all_members(set, reply);
    Ok(())
}

pub(super) fn write_all_members(set: SetRef, reply: &mut Reply) {
    reply.write_set_len(set.count_live_members());
    reply.write_elements(set.iter(), Reply::write_bulk);
}

fn execute_srandmember(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let sample = SampleRequest::parse(args, None)?;
    let (mut rng, limit) = (cx.engine.keyspace.rng.fork(), cx.inline_limit());
    let set = read_set(cx, args)?;
    if set.may_have_expired_members() {
        let members = fields::sampling::expire_some_fields::<SetType>(cx, args.get_key(1));
        return fields::sampling::write_sample(members, sample, limit, &mut rng, reply);
    }
    let set = Some(set).filter(|set| !set.is_empty());
    limit.check_read(set.map_or(0, |set| set.estimate_work(sample.estimate_work(set.len()))))?;
    sample.write_reply(set, &mut rng, reply)
}

/// The set must have no expired members.
impl<'a> Population for SetRef<'a> {
    type Name = Member<'a>;
    type Value = ();

    fn element_count(&self) -> usize {
        self.len()
    }

    fn is_packed(&self) -> bool {
        SetRef::is_packed(*self)
    }

    fn iter_elements(&self) -> impl Iterator<Item = (Member<'a>, ())> {
        self.iter().map(|member| (member, ()))
    }

    fn pick_random(&self, rng: &mut Rng) -> (Member<'a>, ()) {
        (self.pick_random_member(rng), ())
    }

    fn write_value((): (), _: &mut Reply) {}
}

fn execute_sscan(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (cursor, limit) = (scan::parse_cursor(args, 2)?, cx.inline_limit());
    let set = read_set(cx, args)?;
    if set.is_empty() {
        return scan::write_empty_reply(reply);
    }
    let options = scan::ScanOptions::parse(args, ScanTarget::Members)?;
    limit.check_read(set.estimate_work(options.count.min(set.len())))?;
    let (next_cursor, mut members) = set.scan(cursor, options.count);
    members.retain(|member| options.matches(member));
    scan::write_reply_header(reply, next_cursor);
    reply.write_bulk_array_in_chunks(members.into_iter());
    Ok(())
}

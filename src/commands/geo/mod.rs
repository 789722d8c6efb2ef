//! Geospatial commands. Locations are members of a sorted set whose scores are geohash cells (`geohash.rs`).

mod area;
mod geohash;
mod polygon;
mod query;
mod scan;
mod search;
#[cfg(test)]
mod tests;

use geohash::Point;

use super::family::CommandFamily;
use super::sorted_sets::{READ_KEY_SPECS, create_zset_event, read_sorted_set};
use crate::engine::{Args, Command, Context, Error, KeySpec, Result};
use crate::protocol::{Reply, ToBulk};
use crate::store::sorted_set::{self, SortedSetLimits, SortedSetRef, UpdateOutcome};
use crate::store::{Key, ValueType};

pub const FAMILIES: &[CommandFamily] =
    &[CommandFamily::new("geo", COMMANDS), CommandFamily::new("geo", search::COMMANDS)];

const COMMANDS: &[Command] = &[
    Command::new("geoadd", -5, execute_geoadd)
        .flags("write denyoom")
        .acl("geo")
        .keys(&[KeySpec::at_index(1, "RW update")])
        .doc(
            "key [NX | XX] [CH] longitude latitude member [longitude latitude member ...]",
            "Adds members with their coordinates, or updates existing ones.",
        ),
    with_read_flags(Command::new("geodist", -4, execute_geodist))
        .doc("key member1 member2 [M | KM | FT | MI]", "Returns the distance between two members."),
    with_read_flags(Command::new("geohash", -2, execute_geohash))
        .members(2, 1)
        .doc("key [member [member ...]]", "Returns the geohash of each member."),
    with_read_flags(Command::new("geopos", -2, execute_geopos))
        .members(2, 1)
        .doc("key [member [member ...]]", "Returns the longitude and latitude of each member."),
];

const fn with_read_flags(command: Command) -> Command {
    command.flags("readonly").acl("geo").keys(READ_KEY_SPECS)
}

fn get_member_point(zset: SortedSetRef, member: Key) -> Option<Point> {
    zset.get_score(member).map(Point::from_score)
}

fn write_point(point: Point, reply: &mut Reply) {
    reply.write_array_len(2);
    reply.write_double(point.longitude);
    reply.write_double(point.latitude);
}

/// A distance formatted with four decimal places.
struct FormattedDistance(f64);

impl ToBulk for FormattedDistance {
    fn with_bytes<R>(&self, callback: impl FnOnce(&[u8]) -> R) -> R {
        let mut remaining_digits = (self.0 * 10_000.0).round_ties_even() as u64;
        let mut text = [b'.'; 21];
        let (decimal_point_index, mut start) = (text.len() - 5, text.len());
        while remaining_digits > 0 || start >= decimal_point_index {
            start -= 1;
            if start != decimal_point_index {
                (text[start], remaining_digits) = (b'0' + (remaining_digits % 10) as u8, remaining_digits / 10);
            }
        }
        callback(&text[start..])
    }
}

fn execute_geoadd(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let is_option = |index| ["nx", "xx", "ch"].iter().any(|option| args.is_keyword(index, option));
    let first_point_index = 2 + (2..).take_while(|&index| is_option(index)).count();
    let [only_new, only_existing, counts_changed_members] =
        ["nx", "xx", "ch"].map(|option| (2..first_point_index).any(|index| args.is_keyword(index, option)));
    if first_point_index == args.len()
        || !(args.len() - first_point_index).is_multiple_of(3)
        || (only_new && only_existing)
    {
        return Err(Error::SYNTAX);
    }
    let indexes = (first_point_index..args.len()).step_by(3);
    let points = indexes.clone().map(|index| Point::parse(args, index)).collect::<Result<Vec<_>>>()?;

    let limits = SortedSetLimits::from_config(cx.config());
    let mut key = cx.lookup_write(args.get_key(1));
    let entry = key.get_or_create_mut(ValueType::SortedSet)?;
    sorted_set::reserve_members(entry, points.len(), limits);
    let (mut added_count, mut updated_count) = (0, 0);
    for (index, point) in indexes.zip(points) {
        let compute_score = |old_score: Option<f64>| {
            (if old_score.is_some() { !only_new } else { !only_existing }).then(|| point.to_score())
        };
        match sorted_set::update_score(entry, args.get_key(index + 2), limits, compute_score) {
            UpdateOutcome::Added => added_count += 1,
            UpdateOutcome::Changed => updated_count += 1,
            UpdateOutcome::Unchanged => {}
        }
    }
    if added_count + updated_count > 0 {
        key.signal_modified(create_zset_event("zadd"));
    }
    reply.write_count(if counts_changed_members { added_count + updated_count } else { added_count });
    Ok(())
}

fn execute_geodist(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let meters_per_unit = match args.len() {
        4 => 1.0,
        5 => query::parse_unit(&args[4])?,
        _ => return Err(Error::SYNTAX),
    };
    let zset = read_sorted_set(cx, args.get_key(1))?;
    let endpoints = get_member_point(zset, args.get_key(2)).zip(get_member_point(zset, args.get_key(3)));
    reply.write_optional_bulk(endpoints.map(|(from, to)| FormattedDistance(from.distance_to(to) / meters_per_unit)));
    Ok(())
}

fn execute_geohash(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reply_per_member(cx, args, reply, |point, reply| match point {
        Some(point) => reply.write_bulk(point.to_geohash().as_slice()),
        None => reply.write_null(),
    })
}

fn execute_geopos(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reply_per_member(cx, args, reply, |point, reply| match point {
        Some(point) => write_point(point, reply),
        None => reply.write_null_array(),
    })
}

fn reply_per_member(
    cx: &mut Context,
    args: &Args,
    reply: &mut Reply,
    write_element: fn(Option<Point>, &mut Reply),
) -> Result {
    let zset = read_sorted_set(cx, args.get_key(1))?;
    reply.write_array_len(args.len() - 2);
    args.get_keys(2..args.len()).for_each(|member| write_element(get_member_point(zset, member), reply));
    Ok(())
}

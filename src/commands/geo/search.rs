//! GEOSEARCH, GEOSEARCHSTORE and the GEORADIUS commands.

use super::geohash::Point;
use super::query::{GeoQuery, QuerySyntax};
use super::scan::{GeoMatch, find_matches};
use super::{FormattedDistance, get_member_point, with_read_flags, write_point};
use crate::commands::keys::propagate_key_value;
use crate::commands::sorted_sets::{create_zset_event, store_result};
use crate::engine::{Args, Command, Context, Error, FindKeys, KeyFlags, KeySearchStart, KeySpec, Result};
use crate::protocol::Reply;
use crate::store::ValueType;
use crate::store::sorted_set::{self, SortedSetLimits, SortedSetRef};

/// Builds a usage string that includes the options common to all search commands.
macro_rules! build_usage {
    ($start:expr, $end:literal) => {
        concat!($start, " [ASC | DESC] [COUNT count [ANY]] ", $end)
    };
    (with_reply_options $start:expr $(, $end:literal)?) => {
        concat!(build_usage!($start, "[WITHCOORD] [WITHDIST] [WITHHASH]") $(, " ", $end)?)
    };
    (area $keys:literal) => {
        concat!(
            $keys,
            " <<FROMMEMBER member | FROMLONLAT longitude latitude>",
            " <BYRADIUS radius <M | KM | FT | MI> | BYBOX width height <M | KM | FT | MI>>",
            " | BYPOLYGON num-vertices longitude latitude [longitude latitude ...]>"
        )
    };
}

pub const COMMANDS: &[Command] = &[
    with_read_flags(Command::new("geosearch", -7, |cx, args, reply| {
        execute_geo_search(cx, args, reply, QuerySyntax::Search { has_destination: false })
    }))
    // FROMMEMBER is usually the first option.
    .members(3, 0)
    .doc(build_usage!(with_reply_options build_usage!(area "key")), "Lists the members in an area."),
    with_write_flags(Command::new("geosearchstore", -8, |cx, args, reply| {
        execute_geo_search(cx, args, reply, QuerySyntax::Search { has_destination: true })
    }))
    .keys(&[KeySpec::at_index(1, "OW update"), KeySpec::at_index(2, "RO access")])
    .doc(build_usage!(build_usage!(area "destination source"), "[STOREDIST]"), "Stores the members in an area."),
    with_write_flags(Command::new("georadius", -6, execute_georadius_generic::<false, true>))
        .keys(&build_radius_key_specs(6))
        .key_finder(find_radius_keys::<6>)
        .doc(
            build_usage!(with_reply_options "key longitude latitude radius <M | KM | FT | MI>", "[STORE key | STOREDIST key]"),
            "Lists or stores the members within a radius of a point.",
        ),
    with_write_flags(Command::new("georadiusbymember", -5, execute_georadius_generic::<true, true>))
        .keys(&build_radius_key_specs(5))
        .key_finder(find_radius_keys::<5>)
        .doc(
            build_usage!(with_reply_options "key member radius <M | KM | FT | MI>", "[STORE key | STOREDIST key]"),
            "Lists or stores the members within a radius of a given member.",
        ),
    with_read_flags(Command::new("georadius_ro", -6, execute_georadius_generic::<false, false>)).doc(
        build_usage!(with_reply_options "key longitude latitude radius <M | KM | FT | MI>"),
        "Lists the members within a radius of a point.",
    ),
    with_read_flags(Command::new("georadiusbymember_ro", -5, execute_georadius_generic::<true, false>)).doc(
        build_usage!(with_reply_options "key member radius <M | KM | FT | MI>"),
        "Lists the members within a radius of a given member.",
    ),
];

const fn with_write_flags(command: Command) -> Command {
    command.flags("write denyoom").acl("geo")
}

const fn build_radius_key_specs(first_option_index: isize) -> [KeySpec; 3] {
    const SINGLE_KEY: FindKeys = FindKeys::Range { last_offset: 0, step: 1, limit: 0 };
    [
        KeySpec::at_index(1, "RO access"),
        KeySpec::new(KeySearchStart::Keyword("STORE", first_option_index), SINGLE_KEY, "OW update"),
        KeySpec::new(KeySearchStart::Keyword("STOREDIST", first_option_index), SINGLE_KEY, "OW update"),
    ]
}

/// Reports the last STORE or STOREDIST key, which is the one that is written. The key specs match the first.
fn find_radius_keys<const FIRST_OPTION: usize>(args: &Args, on_key: &mut dyn FnMut(usize, KeyFlags)) {
    on_key(1, KeyFlags::RO | KeyFlags::ACCESS);
    let (mut indexes, mut destination_index) = (FIRST_OPTION..args.len(), None);
    while let Some(index) = indexes.next() {
        if args.is_keyword(index, "store") || args.is_keyword(index, "storedist") {
            destination_index = indexes.next().or(destination_index);
        }
    }
    destination_index.inspect(|&index| on_key(index, KeyFlags::OW | KeyFlags::UPDATE));
}

fn execute_georadius_generic<const BY_MEMBER: bool, const MAY_STORE: bool>(
    cx: &mut Context,
    args: &Args,
    reply: &mut Reply,
) -> Result {
    execute_geo_search(cx, args, reply, QuerySyntax::Radius { by_member: BY_MEMBER, may_store: MAY_STORE })
}

fn execute_geo_search(cx: &mut Context, args: &Args, reply: &mut Reply, syntax: QuerySyntax) -> Result {
    let (limits, limit) = (SortedSetLimits::from_config(cx.config()), cx.inline_limit());
    let zset =
        cx.lookup_read(args.get_key(syntax.source_key_index()), ValueType::SortedSet)?.map(SortedSetRef::from_entry);
    let query =
        GeoQuery::parse(args, syntax, zset.map(|zset| move |index| get_member_point(zset, args.get_key(index))))?;
    let check_work = |work| match query.destination_index {
        _ if reply.is_cancelled() => Err(Error::CANCELLED),
        Some(_) => limit.check_write(work),
        None => limit.check_read(work),
    };
    let matches = zset.zip(query.to_search_area()).map(|(zset, area)| find_matches(zset, area, &query, check_work));
    let matches = matches.transpose()?.unwrap_or_default();
    let Some(destination_index) = query.destination_index else {
        reply.write_array_len(matches.len());
        reply.write_elements(&matches, |reply, geo_match| write_match(geo_match, &query, reply));
        return Ok(());
    };
    let get_stored_score = |geo_match: &GeoMatch| {
        if query.stores_distance { geo_match.distance_meters / query.meters_per_unit } else { geo_match.score }
    };
    let members = matches.iter().map(|geo_match| (geo_match.member, get_stored_score(geo_match))).collect();
    let result = sorted_set::build_entry(&args[destination_index], members, limits);
    let event_name = if matches!(syntax, QuerySyntax::Search { .. }) { "geosearchstore" } else { "georadiusstore" };
    let (destination, initial_change_count) = (args.get_key(destination_index), cx.engine.keyspace.change_count);
    store_result(cx, destination, result, create_zset_event(event_name), reply);
    // Redis cannot replay BYPOLYGON.
    if query.polygon.is_some() && cx.engine.keyspace.change_count != initial_change_count {
        propagate_key_value(cx, destination);
    }
    Ok(())
}

fn write_match(geo_match: &GeoMatch, query: &GeoQuery, reply: &mut Reply) {
    if query.extra_field_count() > 0 {
        reply.write_array_len(1 + query.extra_field_count());
    }
    reply.write_bulk(geo_match.member);
    if query.with_distance {
        reply.write_bulk(FormattedDistance(geo_match.distance_meters / query.meters_per_unit));
    }
    if query.with_score {
        reply.write_integer(geo_match.score as i64);
    }
    if query.with_point {
        write_point(Point::from_score(geo_match.score), reply);
    }
}

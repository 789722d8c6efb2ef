//! HOTKEYS, which ranks keys by the execution time and the network traffic of their commands.

use std::ops::RangeInclusive;
use std::{iter, mem};

use crate::commands::cluster::parse_slot_arg;
use crate::engine::{
    Args, CallCosts, Command, Context, Error, HeavyHitters, HotKeysOptions, HotKeysSession, InfoBuilder, Result,
};
use crate::protocol::Reply;
use crate::store::{Millis, NEVER, SLOT_COUNT, Slot, SlotSet};

const FLAGS: &str = "admin noscript";
const TIPS: &str = "request_policy:special";

pub const COMMANDS: &[Command] = &[
    Command::container("hotkeys", "Finds the keys that cause the most load."),
    Command::help("hotkeys|help"),
    Command::new("hotkeys|start", -2, execute_hotkeys_start).flags(FLAGS).tips(TIPS).doc(
        "METRICS count [CPU] [NET] [COUNT k] [DURATION seconds] [SAMPLE ratio] [SLOTS count slot [slot ...]]",
        "Starts a session that ranks keys by execution time, by network bytes, or by both.",
    ),
    Command::new("hotkeys|stop", 2, execute_hotkeys_stop)
        .flags(FLAGS)
        .tips(TIPS)
        .doc("", "Ends the session, and keeps its results."),
    Command::new("hotkeys|get", 2, execute_hotkeys_get)
        .flags(FLAGS)
        .tips("nondeterministic_output request_policy:special response_policy:special")
        .doc("", "Returns the results of the current or most recent session."),
    Command::new("hotkeys|reset", 2, execute_hotkeys_reset)
        .flags(FLAGS)
        .tips(TIPS)
        .doc("", "Frees the results of a session that has ended."),
];

fn is_session_active(cx: &Context) -> bool {
    cx.engine.diagnostics.hot_keys_session().is_some_and(|session| session.is_active(cx.engine.monotonic_ms()))
}

fn parse_bounded_arg(args: &Args, index: usize, range: RangeInclusive<i64>, error: &'static str) -> Result<usize> {
    Ok(args.parse_integer_in_range(index, range).or(Err(Error::new(error)))? as usize)
}

/// Parses the METRICS clause. Returns options with only the metrics set, and the index of the next argument.
fn parse_metrics(args: &Args) -> Result<(HotKeysOptions, usize)> {
    if args.len() < 4 || !args.is_keyword(2, "metrics") {
        return Err(Error::new("ERR METRICS parameter is required"));
    }
    let end_index = 4 + parse_bounded_arg(args, 3, 1..=2, "ERR METRICS count must be > 0 and <= 2")?;
    let (mut tracks_cpu, mut tracks_network) = (false, false);
    // As in Redis, an unknown metric is ignored, so that a client can name the metrics of later versions.
    for index in 4..end_index.min(args.len()) {
        for (name, is_tracked) in [("CPU", &mut tracks_cpu), ("NET", &mut tracks_network)] {
            if args.at(index).eq_ignore_ascii_case(name.as_bytes()) && mem::replace(is_tracked, true) {
                return Err(format!("ERR METRICS {name} defined more than once!").into());
            }
        }
    }
    if end_index > args.len() {
        Err(Error::new("ERR METRICS count does not match number of metric types provided"))
    } else if !tracks_cpu && !tracks_network {
        Err(Error::new("ERR METRICS no valid metrics passed. Supported: CPU|NET"))
    } else {
        Ok((HotKeysOptions { tracks_cpu, tracks_network, key_count: 10, sample_ratio: 1, slots: None }, end_index))
    }
}

/// Parses the slot count at `count_index` and the slots that follow it.
fn parse_slots(cx: &Context, args: &Args, count_index: usize) -> Result<SlotSet> {
    let slot_count =
        parse_bounded_arg(args, count_index, 1..=SLOT_COUNT as i64, "ERR SLOTS count must be between 1 and 16384")?;
    if count_index + slot_count >= args.len() {
        return Err(Error::new("ERR not enough slot numbers provided"));
    }
    let mut slots = SlotSet::default();
    for index in count_index + 1..=count_index + slot_count {
        let slot = parse_slot_arg(args, index)?;
        if !cx.engine.admission.routes().own_slots.contains(slot) {
            return Err(format!("ERR slot {slot} not handled by this node").into());
        }
        slots.insert(slot);
    }
    if slots.len() == slot_count { Ok(slots) } else { Err(Error::new("ERR duplicate slot number")) }
}

fn execute_hotkeys_start(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    if is_session_active(cx) {
        return Err(Error::new("ERR hotkey tracking session already in progress"));
    }
    let ((mut options, mut index), mut duration_seconds) = (parse_metrics(args)?, 0);
    while index < args.len() {
        let parse_value = |range, error| parse_bounded_arg(args, index + 1, range, error);
        match args.at(index).to_ascii_lowercase().as_slice() {
            _ if index + 1 == args.len() => return Err(Error::SYNTAX),
            b"count" => options.key_count = parse_value(1..=64, "ERR COUNT must be between 1 and 64")?,
            b"duration" => duration_seconds = parse_value(0..=1_000_000, "ERR DURATION must be between 0 and 1000000")?,
            b"sample" => {
                options.sample_ratio = parse_value(1..=i32::MAX.into(), "ERR SAMPLE ratio must be positive")? as u32;
            }
            b"slots" if !cx.config().cluster_enabled => {
                return Err(Error::new("ERR SLOTS parameter cannot be used in non-cluster mode"));
            }
            b"slots" if options.slots.is_some() => return Err(Error::new("ERR SLOTS parameter already specified")),
            b"slots" => index += options.slots.insert(parse_slots(cx, args, index + 1)?).len(),
            _ => return Err(Error::SYNTAX),
        }
        index += 2;
    }
    let start_ms = cx.engine.monotonic_ms();
    let session = HotKeysSession {
        options,
        results: Default::default(),
        start_unix_ms: cx.now(),
        start_cpu_time: cx.host.get_process_cpu_time(),
        active_range_ms: start_ms..if duration_seconds == 0 {
            NEVER
        } else {
            start_ms + duration_seconds as Millis * 1000
        },
    };
    cx.engine.diagnostics.set_hot_keys_session(Some(session));
    reply.write_ok();
    Ok(())
}

fn execute_hotkeys_stop(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    let monotonic_ms = cx.engine.monotonic_ms();
    if cx.engine.diagnostics.stop_hot_keys_session(monotonic_ms) {
        reply.write_ok()
    } else {
        reply.write_null()
    }
    Ok(())
}

fn execute_hotkeys_reset(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    if is_session_active(cx) {
        return Err(Error::new("ERR hotkey tracking session in progress, stop tracking first"));
    }
    cx.engine.diagnostics.set_hot_keys_session(None);
    reply.write_ok();
    Ok(())
}

/// Returns the names and values of the integer fields that follow `selected-slots` in the reply to HOTKEYS GET.
fn collect_totals(cx: &Context, session: &HotKeysSession) -> Vec<(String, u64)> {
    let HotKeysSession { options, results, active_range_ms, start_cpu_time, .. } = session;
    let has_slots = options.slots.is_some();
    let groups = [
        ("sampled-commands-selected-slots", results.sampled_calls, has_slots && options.sample_ratio > 1),
        ("all-commands-selected-slots", results.selected_calls, has_slots),
        ("all-commands-all-slots", results.all_calls, true),
    ];
    let groups = groups.into_iter().filter_map(|(name, costs, is_reported)| is_reported.then_some((name, costs)));
    let mut totals = Vec::from_iter(groups.clone().map(|(name, costs)| (format!("{name}-us"), costs.duration_us)));
    totals.extend(groups.map(|(name, CallCosts { network_bytes, .. })| (format!("net-bytes-{name}"), network_bytes)));

    let mut add_total = |name: &str, value: u64| totals.push((name.to_owned(), value));
    add_total("collection-start-time-unix-ms", session.start_unix_ms as u64);
    let end_ms = cx.engine.monotonic_ms().min(active_range_ms.end);
    add_total("collection-duration-ms", (end_ms - active_range_ms.start) as u64);
    if options.tracks_cpu {
        let cpu_time = cx.host.get_process_cpu_time();
        add_total("total-cpu-time-user-ms", cpu_time.user_us.saturating_sub(start_cpu_time.user_us) / 1000);
        add_total("total-cpu-time-sys-ms", cpu_time.system_us.saturating_sub(start_cpu_time.system_us) / 1000);
    }
    if options.tracks_network {
        add_total("total-net-bytes", results.sampled_calls.network_bytes);
    }
    totals
}

fn write_selected_slots(cx: &Context, options: &HotKeysOptions, reply: &mut Reply) {
    let ranges = match &options.slots {
        Some(slots) => Vec::from_iter(slots.iter_ranges()),
        None if cx.config().cluster_enabled => cx.engine.admission.routes().shard_slots.iter_ranges().collect(),
        None => iter::once(0..=SLOT_COUNT as Slot - 1).collect(),
    };
    reply.write_array_len(ranges.len());
    for (first_slot, last_slot) in ranges.into_iter().map(RangeInclusive::into_inner) {
        let bounds = if first_slot == last_slot { &[first_slot][..] } else { &[first_slot, last_slot] };
        reply.write_array_len(bounds.len());
        bounds.iter().for_each(|&slot| reply.write_integer(slot.into()));
    }
}

/// Writes the field `name` with the `key_count` heaviest keys, whose weights are in units of `weight_unit`.
fn write_ranking(name: &str, ranking: &HeavyHitters, key_count: usize, weight_unit: u64, reply: &mut Reply) {
    let top_keys = ranking.get_top_keys(key_count);
    reply.write_bulk(name);
    reply.write_array_len(2 * top_keys.len());
    for (key, weight) in top_keys {
        reply.write_bulk(key);
        reply.write_integer(weight.div_ceil(weight_unit) as i64);
    }
}

fn execute_hotkeys_get(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    let Some(session @ HotKeysSession { options, results, .. }) = cx.engine.diagnostics.hot_keys_session() else {
        reply.write_null();
        return Ok(());
    };
    let totals = collect_totals(cx, session);
    // One element per node, so that a cluster client can concatenate the replies.
    reply.write_array_len(1);
    reply.write_map_len(3 + totals.len() + usize::from(options.tracks_cpu) + usize::from(options.tracks_network));
    reply.write_bulk("tracking-active");
    reply.write_integer(is_session_active(cx).into());
    reply.write_bulk("sample-ratio");
    reply.write_integer(options.sample_ratio.into());
    reply.write_bulk("selected-slots");
    write_selected_slots(cx, options, reply);
    for (name, value) in totals {
        reply.write_bulk(&name);
        reply.write_integer(value as i64);
    }
    if options.tracks_cpu {
        write_ranking("by-cpu-time-us", &results.keys_by_duration, options.key_count, 1000, reply);
    }
    if options.tracks_network {
        write_ranking("by-net-bytes", &results.keys_by_network_bytes, options.key_count, 1, reply);
    }
    Ok(())
}

pub(super) fn write_info_hotkeys(cx: &Context, info: &mut InfoBuilder) {
    if let Some(session) = cx.engine.diagnostics.hot_keys_session() {
        info.write_field("hotkeys-tracking-active", u8::from(is_session_active(cx)));
        info.write_field("hotkeys-cmd-cpu-time", session.results.overhead_us / 1000);
    }
}

#[cfg(test)]
mod tests {
    use crate::commands::testing::Harness;

    #[test]
    fn traffic_is_divided_among_the_keys_of_commands_outside_scripts() {
        let mut server = Harness::new();
        // Past the initial calls, which are all timed even without a session.
        for _ in 0..300 {
            server.run_command("GET a");
        }
        server.assert_replies(&[("HOTKEYS GET", "nil"), ("HOTKEYS START METRICS 1 NET COUNT 3", "+OK")]);
        let script = r#"EVAL "return redis.call('get', 'nested')" 1 script"#;
        for line in ["GET a", "GET a", "GET a", "MULTI", "MGET b c", "EXEC", script, "PING"] {
            server.run_command(line);
        }
        server.advance_clock(5);
        server.assert_replies(&[
            ("HOTKEYS START METRICS 1 NET", "-ERR hotkey tracking session already in progress"),
            ("HOTKEYS RESET", "-ERR hotkey tracking session in progress, stop tracking first"),
            ("HOTKEYS STOP", "+OK"),
            ("HOTKEYS STOP", "nil"),
            ("GET a", "nil"),
            (
                "HOTKEYS GET",
                "[[tracking-active, :0, sample-ratio, :1, selected-slots, [[:0, :16383]], \
                 all-commands-all-slots-us, :0, net-bytes-all-commands-all-slots, :196, \
                 collection-start-time-unix-ms, :1700000000000, collection-duration-ms, :5, total-net-bytes, :196, \
                 by-net-bytes, [script, :79, a, :75, b, :21]]]",
            ),
            ("HOTKEYS RESET", "+OK"),
            ("HOTKEYS GET", "nil"),
        ]);
    }

    #[test]
    fn session_ends_after_its_duration() {
        let mut server = Harness::new();
        server.assert_replies(&[("HOTKEYS START METRICS 2 GPU NET DURATION 1", "+OK"), ("GET early", "nil")]);
        assert!(server.run_command("INFO hotkeys").contains("hotkeys-tracking-active:1\r"));
        server.advance_clock(1500);
        server.run_command("GET late");
        let results = server.run_command("HOTKEYS GET");
        assert!(results.contains("collection-duration-ms, :1000,") && results.ends_with("[early, :29]]]"), "{results}");
        assert!(server.run_command("INFO hotkeys").contains("hotkeys-tracking-active:0\r"));
    }

    #[test]
    fn deferred_and_blocked_commands_are_counted_once_with_their_replies() {
        let mut server = Harness::with_settings(&[("deferred-command-threshold", "0")]);
        let reader = server.connect_client();
        server.assert_replies(&[("RPUSH list a b", ":2"), ("HOTKEYS START METRICS 1 NET", "+OK")]);
        server.run_command_as(reader, "BLPOP queue 0");
        server.assert_replies(&[("LRANGE list 0 -1", "[a, b]"), ("RPUSH queue a", ":1")]);
        let results = server.run_command("HOTKEYS GET");
        assert!(results.ends_with("[queue, :92, list, :59]]]"), "{results}");
    }

    #[test]
    fn invalid_options_are_rejected() {
        Harness::new().assert_replies(&[
            ("HOTKEYS START", "-ERR METRICS parameter is required"),
            ("HOTKEYS START METRICS 3 CPU NET GPU", "-ERR METRICS count must be > 0 and <= 2"),
            ("HOTKEYS START METRICS 2 CPU", "-ERR METRICS count does not match number of metric types provided"),
            ("HOTKEYS START METRICS 2 net NET", "-ERR METRICS NET defined more than once!"),
            ("HOTKEYS START METRICS 1 GPU", "-ERR METRICS no valid metrics passed. Supported: CPU|NET"),
            ("HOTKEYS START METRICS 1 CPU COUNT", "-ERR syntax error"),
            ("HOTKEYS START METRICS 1 CPU COUNT 65", "-ERR COUNT must be between 1 and 64"),
            ("HOTKEYS START METRICS 1 CPU DURATION 1000001", "-ERR DURATION must be between 0 and 1000000"),
            ("HOTKEYS START METRICS 1 CPU SAMPLE 0", "-ERR SAMPLE ratio must be positive"),
            ("HOTKEYS START METRICS 1 CPU SLOTS 1 0", "-ERR SLOTS parameter cannot be used in non-cluster mode"),
        ]);
    }
}

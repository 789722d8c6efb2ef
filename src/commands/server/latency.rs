//! LATENCY and MONITOR, which report the engine's command timings and executed commands.

use std::collections::BTreeMap;
use std::fmt::Write;

use crate::engine::{Args, Command, Context, Error, LatencyHistory, Result, format_excerpt};
use crate::protocol::Reply;

const LATENCY_FLAGS: &str = "admin noscript loading stale";
const REPORT_TIPS: &str = "nondeterministic_output request_policy:all_nodes response_policy:special";

pub const COMMANDS: &[Command] = &[
    Command::new("monitor", 1, execute_monitor)
        .flags(LATENCY_FLAGS)
        .doc("", "Streams every command that the server executes."),
    Command::container("latency", "Inspects the latency monitor."),
    Command::help("latency|help"),
    Command::new("latency|latest", 2, execute_latency_latest)
        .flags(LATENCY_FLAGS)
        .tips(REPORT_TIPS)
        .doc("", "Returns the latest latency spike of each event."),
    Command::new("latency|history", 3, execute_latency_history)
        .flags(LATENCY_FLAGS)
        .tips(REPORT_TIPS)
        .doc("event", "Returns the latency spikes of an event."),
    Command::new("latency|graph", 3, execute_latency_graph)
        .flags(LATENCY_FLAGS)
        .tips(REPORT_TIPS)
        .doc("event", "Returns an ASCII graph of the latency spikes of an event."),
    Command::new("latency|doctor", 2, execute_latency_doctor)
        .flags(LATENCY_FLAGS)
        .tips(REPORT_TIPS)
        .doc("", "Returns a human-readable latency report."),
    Command::new("latency|histogram", -2, execute_latency_histogram).flags(LATENCY_FLAGS).tips(REPORT_TIPS).doc(
        "[command [command ...]]",
        "Returns cumulative latency histograms of commands, in power-of-two microsecond buckets.",
    ),
    Command::new("latency|reset", -2, execute_latency_reset)
        .flags(LATENCY_FLAGS)
        .tips("request_policy:all_nodes response_policy:agg_sum")
        .doc("[event [event ...]]", "Clears the latency spikes of the given events, or of all events."),
];

fn execute_monitor(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    if cx.is_nested() {
        return Err(Error::new("ERR MONITOR isn't allowed for DENY BLOCKING client"));
    }
    if cx.engine.diagnostics.add_monitor(&mut cx.engine.clients, cx.client_id) {
        reply.write_ok();
    }
    Ok(())
}

fn execute_latency_latest(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    reply.write_array_len(cx.engine.diagnostics.latency_events().len());
    for (event, history) in cx.engine.diagnostics.latency_events() {
        let &(unix_seconds, latency_ms) = history.samples.back().expect("an event has at least one sample");
        reply.write_array_len(4);
        reply.write_bulk(event);
        [unix_seconds, latency_ms as i64, history.max_ms as i64]
            .into_iter()
            .for_each(|number| reply.write_integer(number));
    }
    Ok(())
}

fn execute_latency_history(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let history = cx.engine.diagnostics.latency_events().get(&*format_excerpt(args.at(2)));
    reply.write_array_len(history.map_or(0, |history| history.samples.len()));
    for &(unix_seconds, latency_ms) in history.iter().flat_map(|history| &history.samples) {
        reply.write_array_len(2);
        reply.write_integer(unix_seconds);
        reply.write_integer(latency_ms as i64);
    }
    Ok(())
}

/// Returns the maximum latency in the history of `event`, in milliseconds, and a summary line.
fn summarize_event(event: &str, history: &LatencyHistory) -> (u64, String) {
    let latencies_ms = history.samples.iter().map(|&(_, latencies_ms)| latencies_ms);
    let (max_latency_ms, min_latency_ms) = (latencies_ms.clone().max().unwrap_or(0), latencies_ms.min().unwrap_or(0));
    (
        max_latency_ms,
        format!("{event} - high {max_latency_ms} ms, low {min_latency_ms} ms (all time high {} ms)\n", history.max_ms),
    )
}

fn execute_latency_graph(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let event = format_excerpt(args.at(2));
    let history = cx
        .engine
        .diagnostics
        .latency_events()
        .get(&*event)
        .ok_or(format!("ERR No samples available for event '{event}'"))?;
    let (max_latency_ms, mut text) = summarize_event(&event, history);
    for &(unix_seconds, latency_ms) in &history.samples {
        let bar = "#".repeat((latency_ms * 50).div_ceil(max_latency_ms.max(1)) as usize);
        let _ = writeln!(text, "{:>7} s ago {latency_ms:>6} ms {bar}", cx.now() / 1000 - unix_seconds);
    }
    reply.write_text(text);
    Ok(())
}

fn execute_latency_doctor(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    let event_summaries: String = cx
        .engine
        .diagnostics
        .latency_events()
        .iter()
        .map(|(event, history)| summarize_event(event, history).1)
        .collect();
    reply.write_text(match cx.config().latency_monitor_threshold {
        _ if !event_summaries.is_empty() => {
            event_summaries + "\nRun LATENCY HISTORY for the spike timestamps, and SLOWLOG GET for slow commands.\n"
        }
        0 => "The latency monitor is disabled. Set latency-monitor-threshold to enable it.\n".to_owned(),
        threshold => format!("No latency spike has reached latency-monitor-threshold ({threshold} ms).\n"),
    });
    Ok(())
}

fn execute_latency_histogram(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (table, stats) = (cx.engine.commands, &cx.engine.diagnostics.stats().commands);
    let requested_ids: ahash::HashSet<_> = args.iter_from(2).filter_map(|name| table.find_by_name(name)).collect();
    let is_selected = |id| {
        args.len() == 2 || requested_ids.contains(&id) || table.parent(id).is_some_and(|it| requested_ids.contains(&it))
    };
    let selected_ids: Vec<_> =
        table.ids().filter(|&id| is_selected(id) && !stats[id.index()].histogram.is_empty()).collect();
    reply.write_map_len(selected_ids.len());
    for id in selected_ids {
        let mut buckets = BTreeMap::new();
        buckets.extend(
            stats[id.index()]
                .histogram
                .iter_cumulative()
                .map(|(latency_us, call_count)| (latency_us.next_power_of_two(), call_count)),
        );
        reply.write_bulk(table[id].name);
        reply.write_map_len(2);
        reply.write_bulk("calls");
        reply.write_integer(buckets.last_key_value().map_or(0, |(_, &call_count)| call_count as i64));
        reply.write_bulk("histogram_usec");
        reply.write_map_len(buckets.len());
        buckets.into_iter().flat_map(<[u64; 2]>::from).for_each(|number| reply.write_integer(number as i64));
    }
    Ok(())
}

fn execute_latency_reset(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let is_selected = |event: &str| args.len() == 2 || args.iter_from(2).any(|name| name == event.as_bytes());
    reply.write_count(cx.engine.diagnostics.remove_latency_events(is_selected));
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::commands::testing::Harness;

    /// Starts a server and repeats commands until they are past the initial phase in which every call is timed.
    fn start_warmed_up_server() -> Harness {
        let mut server = Harness::with_settings(&[("latency-monitor-threshold", "10")]);
        for line in ["MULTI", "DEBUG SLEEP 0", "EXEC", "ECHO a"].repeat(300) {
            server.run_command(line);
        }
        server
    }

    #[test]
    fn every_slow_call_is_logged_and_counted_once() {
        let mut server = start_warmed_up_server();
        for line in ["MULTI", "DEBUG SLEEP 0.02", "DEBUG SLEEP 0", "EXEC"].repeat(50) {
            server.run_command(line);
        }
        server.assert_replies(&[
            ("SLOWLOG LEN", ":50"),
            ("SLOWLOG GET 1", "[[:49, :1700000001, :20000, [DEBUG, SLEEP, 0.02], 127.0.0.1:50000, , :3, :0]]"),
            ("LATENCY LATEST", "[[command, :1700000001, :20, :20]]"),
            ("LATENCY RESET nothing command", ":1"),
        ]);
        let info = server.run_command("INFO commandstats latencystats");
        assert!(
            info.contains("debug:calls=400,usec=1000000,") && info.contains("exec:calls=350,usec=1000000,"),
            "{info}"
        );
        assert!(info.contains("latency_percentiles_usec_debug:p50=1.000,p99=20480.000,"), "{info}");
    }

    #[test]
    fn zero_threshold_logs_every_call_and_redacts_secrets() {
        let mut server = start_warmed_up_server();
        server.run_command("CONFIG SET slowlog-log-slower-than 0 slowlog-entry-max-argc 7 requirepass hunter2");
        server.run_command("ECHO b");
        let log = server.run_command("SLOWLOG GET -1");
        assert!(log.contains("[ECHO, b]") && log.contains("7, ... (2 more arguments)]"), "{log}");
        server.run_command("CONFIG SET requirepass hunter2");
        server.run_command("HELLO 2 AUTH default hunter2");
        assert!(!server.run_command("SLOWLOG GET -1").contains("hunter2"));
    }

    #[test]
    fn monitor_receives_every_call_until_reset() {
        let mut server = start_warmed_up_server();
        let monitor = server.connect_client();
        assert_eq!(server.run_command_as(monitor, "MONITOR"), "+OK");
        for (line, expected) in
            [(r#"ECHO "\"\n\xff""#, r#""ECHO" "\"\n\xff""#), ("AUTH a", r#""AUTH" "(redacted)""#)].repeat(3)
        {
            server.run_command(line);
            assert_eq!(server.take_output(monitor), format!("+1700000000.000000 [0 127.0.0.1:50000] {expected}"));
        }
        assert_eq!(server.run_command_as(monitor, "RESET"), "+RESET");
        server.run_command("ECHO a");
        assert_eq!(server.take_output(monitor), "");
    }
}

//! COMMANDLOG, and SLOWLOG, which accesses the same log as `COMMANDLOG ... SLOW`.

use crate::engine::{Args, Command, CommandLogEntry, CommandLogType, Context, Error, Result};
use crate::protocol::Reply;

const FLAGS: &str = "admin loading stale";
const GET_TIPS: &str = "request_policy:all_nodes nondeterministic_output";
const LEN_TIPS: &str = "request_policy:all_nodes response_policy:agg_sum nondeterministic_output";
const RESET_TIPS: &str = "request_policy:all_nodes response_policy:all_succeeded";
const TYPE_USAGE: &str = "<SLOW | LARGE-REQUEST | LARGE-REPLY>";

pub const COMMANDS: &[Command] = &[
    Command::container("slowlog", "Inspects the slow log."),
    Command::help("slowlog|help"),
    Command::new("slowlog|get", -2, execute_slowlog_get)
        .flags(FLAGS)
        .tips(GET_TIPS)
        .doc("[count]", "Returns the most recent slow log entries: 10 by default, or all for -1."),
    Command::new("slowlog|len", 2, execute_log_len)
        .flags(FLAGS)
        .tips(LEN_TIPS)
        .doc("", "Counts the entries of the slow log."),
    Command::new("slowlog|reset", 2, execute_log_reset).flags(FLAGS).tips(RESET_TIPS).doc("", "Clears the slow log."),
    Command::container("commandlog", "Inspects the logs of slow commands, large requests and large replies."),
    Command::help("commandlog|help"),
    Command::new("commandlog|get", 4, execute_commandlog_get)
        .flags(FLAGS)
        .tips(GET_TIPS)
        .doc("count <SLOW | LARGE-REQUEST | LARGE-REPLY>", "Returns the most recent entries of a log, or all for -1."),
    Command::new("commandlog|len", 3, execute_log_len)
        .flags(FLAGS)
        .tips(LEN_TIPS)
        .doc(TYPE_USAGE, "Counts the entries of a log."),
    Command::new("commandlog|reset", 3, execute_log_reset)
        .flags(FLAGS)
        .tips(RESET_TIPS)
        .doc(TYPE_USAGE, "Clears a log."),
];

/// The number of fields of an entry that both commands report.
const COMMON_FIELD_COUNT: usize = 6;

/// Parses the log type at `index`. SLOWLOG has no such argument.
fn parse_log_type(args: &Args, index: usize) -> Result<CommandLogType> {
    match args.get(index).map(<[u8]>::to_ascii_lowercase).as_deref() {
        None | Some(b"slow") => Ok(CommandLogType::Slow),
        Some(b"large-request") => Ok(CommandLogType::LargeRequest),
        Some(b"large-reply") => Ok(CommandLogType::LargeReply),
        Some(_) => Err(Error::new("ERR type should be one of the following: slow, large-request, large-reply")),
    }
}

/// -1 wraps to `usize::MAX`, which selects all entries.
fn parse_entry_count(args: &Args) -> Result<usize> {
    args.parse_count(2, -1, Error::new("ERR count should be greater than or equal to -1"))
}

fn write_common_fields(entry: &CommandLogEntry, reply: &mut Reply) {
    [entry.id as i64, entry.unix_seconds, entry.value as i64].into_iter().for_each(|it| reply.write_integer(it));
    reply.write_bulk_array(&entry.args);
    reply.write_bulk(&entry.address);
    reply.write_bulk(&*entry.client_name);
}

fn execute_slowlog_get(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let entry_count = match args.len() {
        2 => 10,
        3 => parse_entry_count(args)?,
        _ => return Err(Error::subcommand_syntax(args)),
    };
    let entries = cx.engine.diagnostics.command_log(CommandLogType::Slow).iter().take(entry_count);
    reply.write_array_len(entries.len());
    for entry in entries {
        reply.write_array_len(COMMON_FIELD_COUNT + 2);
        write_common_fields(entry, reply);
        reply.write_count(entry.arg_count);
        reply.write_integer(entry.cpu_us as i64);
    }
    Ok(())
}

fn execute_commandlog_get(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (entry_count, log_type) = (parse_entry_count(args)?, parse_log_type(args, 3)?);
    let entries = cx.engine.diagnostics.command_log(log_type).iter().take(entry_count);
    reply.write_array_len(entries.len());
    for entry in entries {
        reply.write_array_len(COMMON_FIELD_COUNT);
        write_common_fields(entry, reply);
    }
    Ok(())
}

fn execute_log_len(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reply.write_count(cx.engine.diagnostics.command_log(parse_log_type(args, 2)?).len());
    Ok(())
}

fn execute_log_reset(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    cx.engine.diagnostics.clear_command_log(parse_log_type(args, 2)?);
    reply.write_ok();
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::commands::testing::Harness;

    /// Returns the value and the arguments of each entry of the log `log_type`, newest first.
    fn get_entries(server: &mut Harness, log_type: &str) -> Vec<String> {
        let log = server.run_command(&format!("COMMANDLOG GET -1 {log_type}"));
        let entries = log.split(":1700000000, ").skip(1);
        entries.map(|entry| entry.split(", 127.0.0.1").next().unwrap().to_owned()).collect()
    }

    #[test]
    fn sizes_are_logged_from_the_default_threshold() {
        let mut server = Harness::with_settings(&[("slowlog-entry-max-string-len", "3")]);
        // The frame of SET adds 32 bytes to the value, and the reply to GET adds 12.
        for value_len in [(1 << 20) - 33, (1 << 20) - 32, (1 << 20) - 13, (1 << 20) - 12] {
            server.send_command(0, &["SET", "k", &"x".repeat(value_len)]);
            server.take_output_bytes(0);
            server.send_command(0, &["GET", "k"]);
            server.take_output_bytes(0);
        }
        assert_eq!(get_entries(&mut server, "large-request")[2..], [":1048576, [SET, k, xxx... (1048541 more bytes)]"]);
        assert_eq!(get_entries(&mut server, "LARGE-REPLY"), [":1048576, [GET, k]"]);
        server.assert_replies(&[
            ("COMMANDLOG RESET large-request", "+OK"),
            ("COMMANDLOG LEN large-request", ":0"),
            ("COMMANDLOG LEN large-reply", ":1"),
            ("COMMANDLOG LEN other", "-ERR type should be one of the following: slow, large-request, large-reply"),
            ("COMMANDLOG GET -2 other", "-ERR count should be greater than or equal to -1"),
        ]);
    }

    #[test]
    fn replies_of_transactions_and_of_deferred_and_blocked_commands_are_logged_once() {
        let settings = [("commandlog-reply-larger-than", "20"), ("deferred-command-threshold", "0")];
        let mut server = Harness::with_settings(&settings);
        let reader = server.connect_client();
        server.run_command_as(reader, "BLPOP list 0");
        for line in ["RPUSH list a b c d", "LRANGE list 0 -1", "MULTI", "LRANGE list 0 5", "EXEC"] {
            server.run_command(line);
        }
        assert_eq!(
            get_entries(&mut server, "large-reply"),
            [":29, [EXEC]", ":25, [LRANGE, list, 0, 5]", ":25, [LRANGE, list, 0, -1]", ":21, [BLPOP, list, 0]"]
        );
    }

    #[test]
    fn logs_are_bounded_redacted_and_can_be_disabled() {
        let settings = [("commandlog-request-larger-than", "0"), ("commandlog-large-request-max-len", "2")];
        let mut server = Harness::with_settings(&settings);
        for line in ["PING", "AUTH secret", "ECHO a", "CONFIG SET commandlog-request-larger-than -1", "ECHO b"] {
            server.run_command(line);
        }
        assert_eq!(get_entries(&mut server, "large-request"), [":21, [ECHO, a]", ":26, [AUTH, (redacted)]"]);
    }

    #[test]
    fn slow_commands_are_shared_by_both_commands_and_counted_in_info() {
        let mut server = Harness::new();
        for line in ["DEBUG SLEEP 0.02", "CONFIG SET off-cpu-tracking no", "DEBUG SLEEP 0.03"] {
            server.run_command(line);
        }
        server.assert_replies(&[
            ("SLOWLOG GET 1", "[[:1, :1700000000, :30000, [DEBUG, SLEEP, 0.03], 127.0.0.1:50000, , :3, :0]]"),
            ("COMMANDLOG GET 1 slow", "[[:1, :1700000000, :30000, [DEBUG, SLEEP, 0.03], 127.0.0.1:50000, ]]"),
            ("COMMANDLOG RESET slow", "+OK"),
            ("SLOWLOG LEN", ":0"),
        ]);
        let info = server.run_command("INFO stats commandstats");
        for expected in [
            "slowlog_commands_count:2\r\nslowlog_commands_time_ms_max:30.00\r\nslowlog_commands_time_ms_sum:50.00\r",
            "slow_command_off_cpu_events:1\r",
            "failed_calls=0,slowlog_count=2,slowlog_time_ms_sum=50.00,slowlog_time_ms_max=30.00\r",
        ] {
            assert!(info.contains(expected), "{expected} is not in {info}");
        }
    }
}

//! A ternkv server and a reference server: each command is sent to both, and the first mismatch fails the test.

use std::time::Instant;

use crate::families;
use crate::grammar::Command;
use crate::reference::Reference;
use crate::rules::ReplyPair;
use crate::support::{Client, Server, Value, encode_args, split_words};

/// The number of earlier commands that a failure prints.
const MAX_PRINTED_COMMANDS: usize = 10;
/// A longer argument is truncated.
const MAX_PRINTED_ARGUMENT_BYTES: usize = 60;
/// A longer reply is truncated.
const MAX_PRINTED_REPLY_BYTES: usize = 400;

/// A new ternkv server and a new reference server, with one connection to each.
pub struct ServerPair {
    ternkv_client: Client,
    reference_client: Client,
    servers: [Server; 2],
    started_at: Instant,
    history: Vec<Command>,
    /// Printed on failure, to identify and reproduce the run.
    label: String,
}

impl ServerPair {
    pub fn start(reference: Reference, flags: &str, protocol: u8, label: String) -> ServerPair {
        let started_at = Instant::now();
        let servers = [Server::start(&format!("--io-threads 3 {flags}")), reference.start_server(flags)];
        let [ternkv_client, reference_client] =
            servers.each_ref().map(if protocol == 3 { Server::connect_resp3 } else { Server::connect });
        ServerPair { ternkv_client, reference_client, servers, started_at, history: Vec::new(), label }
    }

    /// Opens an additional connection to ternkv, and one to the reference server.
    pub fn connect_both(&self) -> [Client; 2] {
        self.servers.each_ref().map(Server::connect)
    }

    /// Sends `commands` to both servers in one write, checks that the replies match, and returns the expected replies.
    pub fn run_pipeline(&mut self, commands: Vec<Command>) -> Vec<Value> {
        let request: Vec<u8> = commands.iter().flat_map(|command| encode_args(command)).collect();
        self.ternkv_client.send_raw(&request);
        self.reference_client.send_raw(&request);
        commands.into_iter().map(|command| self.check_reply(command)).collect()
    }

    /// Like [`ServerPair::run_pipeline`], for one command. Each `{key}` in `command` is replaced by `key`.
    pub fn call(&mut self, command: &str, key: &[u8]) -> Value {
        let substitute_key = |argument: String| if argument == "{key}" { key.to_vec() } else { argument.into_bytes() };
        self.run_pipeline(vec![split_words(command).into_iter().map(substitute_key).collect()]).remove(0)
    }

    fn check_reply(&mut self, command: Command) -> Value {
        let expected = self
            .reference_client
            .try_read()
            .unwrap_or_else(|error| self.report_failure(&command, &format!("reference: {error}")));
        let actual = self
            .ternkv_client
            .try_read()
            .unwrap_or_else(|error| self.report_failure(&command, &format!("ternkv: {error}")));
        if !replies_match(&ReplyPair {
            command: &command,
            actual: &actual,
            expected: &expected,
            elapsed: self.started_at.elapsed(),
        }) {
            self.report_failure(
                &command,
                &format!(
                    "ternkv:    {:.MAX_PRINTED_REPLY_BYTES$}\nreference: {:.MAX_PRINTED_REPLY_BYTES$}",
                    actual.to_string(),
                    expected.to_string()
                ),
            );
        }
        self.history.push(command);
        expected
    }

    fn report_failure(&self, command: &Command, message: &str) -> ! {
        let recent_commands = self.format_history(|_| true);
        let related_commands = self.format_history(|earlier_command| may_affect(earlier_command, command));
        let (label, index, command) = (&self.label, self.history.len(), format_command(command));
        panic!(
            "{label}, command {index}:\n{command}\n{message}\nLast commands:\n{recent_commands}\nLast on these keys:\n{related_commands}"
        );
    }

    fn format_history(&self, predicate: impl Fn(&Command) -> bool) -> String {
        let matching_commands =
            Vec::from_iter(self.history.iter().enumerate().filter(|(_, command)| predicate(command)));
        let latest_commands = &matching_commands[matching_commands.len().saturating_sub(MAX_PRINTED_COMMANDS)..];
        Vec::from_iter(
            latest_commands.iter().map(|(index, command)| format!("{index:>7}  {}", format_command(command))),
        )
        .join("\n")
    }
}

fn replies_match(replies: &ReplyPair) -> bool {
    if replies.actual == replies.expected {
        return true;
    }
    if matches!(replies.actual, Value::Error(_)) || matches!(replies.expected, Value::Error(_)) {
        return false;
    }
    let mut rules = families::get_all().into_iter().flat_map(|family| family.rules);
    rules.any(|(name, rule)| matches_name(replies.command, name) && rule(replies))
}

/// Returns true if `command` starts with the space-separated parts of `name`. A part that ends in `*` matches as a
/// prefix.
pub fn matches_name(command: &Command, name: &str) -> bool {
    let mut arguments = command.iter();
    let matches_part = |argument: &Vec<u8>, name_part: &str| match name_part.strip_suffix('*') {
        Some(prefix) => argument.to_ascii_uppercase().starts_with(prefix.as_bytes()),
        None => argument.eq_ignore_ascii_case(name_part.as_bytes()),
    };
    name.split(' ').all(|name_part| arguments.next().is_some_and(|argument| matches_part(argument, name_part)))
}

/// Returns true if `expected` is the name or an argument of `command`, ignoring case.
pub fn has_argument(command: &Command, expected: &str) -> bool {
    command.iter().any(|argument| argument.eq_ignore_ascii_case(expected.as_bytes()))
}

/// Returns true if `earlier_command` may have affected the data that `command` accessed. Keys are usually the first two
/// arguments.
fn may_affect(earlier_command: &Command, command: &Command) -> bool {
    ["SELECT", "SWAPDB", "FLUSHDB", "FLUSHALL"].iter().any(|name| matches_name(earlier_command, name))
        || command.iter().skip(1).take(2).any(|key| earlier_command[1..].contains(key))
}

/// Formats `command` in redis-cli syntax.
pub fn format_command(command: &Command) -> String {
    let quote_argument = |argument: &Vec<u8>| match argument.escape_ascii().to_string() {
        text if text.len() > MAX_PRINTED_ARGUMENT_BYTES => format!("\"{text:.20}\"...({} bytes)", argument.len()),
        text if text.is_empty() || text.contains([' ', '\\']) => format!("\"{text}\""),
        text => text,
    };
    command.iter().map(quote_argument).collect::<Vec<_>>().join(" ")
}

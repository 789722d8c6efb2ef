//! Every family's commands must publish the same keyspace notifications as in Redis, in the same order.
//!
//! Key miss events are excluded, since Redis also publishes them for some writes, and some of them twice.

use std::collections::BTreeMap;

use crate::families;
use crate::generator::CommandGenerator;
use crate::grammar::Command;
use crate::pair::{ServerPair, format_command, has_argument, matches_name};
use crate::support::{Client, encode_args};

const PIPELINES_PER_FAMILY: usize = 80;

/// The channel of the message that marks the end of a command's events.
const END_MARKER_CHANNEL: &str = "end";

/// Redis publishes different events for MSETEX than for SET, and none for a BITFIELD that fails but extends the string.
fn differs_intentionally(command: &Command) -> bool {
    matches_name(command, "MSETEX") || (matches_name(command, "BITFIELD") && has_argument(command, "FAIL"))
}

/// Reads the events of `command`, and returns the channel and message of each.
fn read_events(subscriber: &mut Client, command: &Command) -> Vec<String> {
    // For these commands, Redis publishes `new` earlier, and also for a key that it replaces.
    let has_destination = ["RENAME", "RENAMENX", "COPY", "MOVE", "ZMOVE", "BZMOVE", "ZMOVEMEMBER"]
        .iter()
        .any(|name| matches_name(command, name));
    let is_excluded = |channel: &str| has_destination && channel.ends_with(":new");
    std::iter::repeat_with(|| subscriber.read())
        .map(|message| (message.as_items()[2].to_text(), message.as_items()[3].to_string()))
        .take_while(|(channel, _)| channel != END_MARKER_CHANNEL)
        .filter(|(channel, _)| !is_excluded(channel))
        .map(|(channel, key)| format!("{channel} {key:.80}"))
        .collect()
}

#[test]
fn keyspace_notifications_equal_redis() {
    let mut differences = BTreeMap::new();
    for family in families::get_all().into_iter().filter(|family| family.reference.is_installed()) {
        // Valkey has no `overwritten` and `type_changed` events, and no subkey channels.
        let classes = if family.reference.get_env_var() == "VALKEY_SERVER" { "AEn" } else { "AEnocV" };
        let flags = format!("{} --notify-keyspace-events {classes}", family.flags);
        let pair = ServerPair::start(family.reference, &flags, 2, "notifications".to_owned());
        let (mut senders, mut subscribers) = (pair.connect_both(), pair.connect_both());
        subscribers.iter_mut().for_each(|subscriber| drop(subscriber.call("PSUBSCRIBE __*")));
        subscribers
            .iter_mut()
            .for_each(|subscriber| drop(subscriber.call(&format!("PSUBSCRIBE {END_MARKER_CHANNEL}"))));
        let mut generator = CommandGenerator::new(&[family], 1);
        for _ in 0..PIPELINES_PER_FAMILY {
            let (mut commands, end_marker) =
                (generator.generate_pipeline(), encode_args(&["PUBLISH", END_MARKER_CHANNEL, ""]));
            commands.retain(|command| !differs_intentionally(command) && !families::triggers_redis_bug(command));
            for sender in &mut senders {
                sender.send_raw(Vec::from_iter(
                    commands.iter().flat_map(|command| [encode_args(command), end_marker.clone()]).flatten(),
                ));
                sender.read_replies(commands.len() * 2);
            }
            for command in commands {
                let [actual, expected] = subscribers.each_mut().map(|subscriber| read_events(subscriber, &command));
                if actual != expected {
                    let difference =
                        format!("{:.200}\n  ternkv: {actual:?}\n  reference: {expected:?}", format_command(&command));
                    differences.entry(command[0].to_ascii_uppercase()).or_insert(difference);
                }
            }
        }
    }
    assert!(differences.is_empty(), "{}", Vec::from_iter(differences.into_values()).join("\n"));
}

//! The history of a simulation, and its check against the *model*: a server that executes one command at a time.
//!
//! A write must take effect in the step in which its reply is produced, or in which it blocks, so the order of the
//! writes is known. A read must match the model at some instant between its start and its reply.

use std::collections::BTreeMap;

use crate::commands::testing::Harness;
use crate::protocol::quoting;
use crate::rdb::digest::{DigestBuilder, Fingerprint};
use crate::store::{Entry, Keyspace, Millis};

/// The number of events that a failure prints.
const MAX_PRINTED_EVENTS: usize = 30;
/// Commands whose reply has an unspecified order, each with the number of elements in one item of the reply.
const UNORDERED_COMMANDS: &[(&str, usize)] = &[
    ("SMEMBERS", 1),
    ("SUNION", 1),
    ("SINTER", 1),
    ("SDIFF", 1),
    ("KEYS", 1),
    ("HKEYS", 1),
    ("HVALS", 1),
    ("HGETALL", 2),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    /// The command may change the data or the state of its client.
    Write,
    /// The command changes only the timing of other commands, so the model does not execute it.
    Control,
}

pub struct Request {
    pub line: String,
    pub args: Vec<Vec<u8>>,
    pub access: Access,
}

impl Request {
    pub fn new(line: &str, access: Access) -> Self {
        let args = quoting::split_args(line.as_bytes()).expect("the quotes are balanced");
        Self { line: line.to_owned(), args, access }
    }
}

pub struct Operation {
    pub client: usize,
    pub request: Request,
    pub has_blocked: bool,
    /// `None` if it is unknown, for example because the client was closed first.
    pub reply: Option<String>,
}

/// A variant with an `usize` has the index of an operation, unless it states otherwise.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// The operation was sent, and all earlier operations of its client have finished.
    Start(usize),
    Block(usize),
    Finish(usize),
    Close {
        client: usize,
    },
    AdvanceClock {
        duration_ms: Millis,
    },
    /// The instant that the datasets with `index` must reflect.
    Checkpoint {
        index: usize,
    },
}

/// The digest and the expiry time of each key that was live at `cutoff`, by database index and name.
pub struct Dataset {
    pub cutoff: Millis,
    keys: BTreeMap<(usize, String), (Fingerprint, Option<Millis>)>,
}

impl Dataset {
    pub fn new(cutoff: Millis) -> Self {
        Self { cutoff, keys: BTreeMap::new() }
    }

    pub fn from_keyspace(keyspace: &Keyspace, cutoff: Millis) -> Self {
        let mut dataset = Self::new(cutoff);
        for (db, database) in keyspace.databases().iter().enumerate() {
            database.table().iter().for_each(|entry| dataset.add_entry(db, entry));
        }
        dataset
    }

    pub fn add_entry(&mut self, db: usize, entry: &Entry) {
        if !entry.is_expired(self.cutoff) {
            let digest = entry.append_to_digest(DigestBuilder::default(), self.cutoff).finish();
            let key = (db, String::from_utf8_lossy(entry.key()).into_owned());
            assert!(self.keys.insert(key, (digest, entry.expires_at())).is_none(), "duplicate key in db {db}");
        }
    }

    fn find_different_key<'a>(&'a self, other: &'a Self) -> Option<&'a (usize, String)> {
        self.keys.keys().chain(other.keys.keys()).find(|key| self.keys.get(key) != other.keys.get(key))
    }
}

#[derive(Default)]
pub struct History {
    pub operations: Vec<Operation>,
    pub events: Vec<Event>,
    /// For each checkpoint, its datasets with the names of their sources.
    pub checkpoints: Vec<Vec<(&'static str, Dataset)>>,
}

impl History {
    /// Replays the events on `model`, which must have a connection for each client. Returns the first mismatch.
    pub fn check_against(&self, model: &mut Harness) -> Result<(), String> {
        // The reads that have started and have not matched the model yet.
        let mut unmatched_reads = Vec::new();
        for (position, &event) in self.events.iter().enumerate() {
            self.check_event(model, event, &mut unmatched_reads).map_err(|message| {
                let recent_events = &self.events[position.saturating_sub(MAX_PRINTED_EVENTS)..=position];
                let lines = Vec::from_iter(recent_events.iter().map(|&event| self.format_event(event)));
                format!("{message}\n{}", lines.join("\n"))
            })?;
        }
        Ok(())
    }

    fn check_event(&self, model: &mut Harness, event: Event, unmatched_reads: &mut Vec<usize>) -> Result<(), String> {
        match event {
            Event::Start(index) => {
                let operation = &self.operations[index];
                if operation.request.access == Access::Read && operation.check_read(model).is_err() {
                    unmatched_reads.push(index);
                }
                return Ok(());
            }
            Event::Finish(index) if unmatched_reads.contains(&index) => {
                return self.operations[index].check_read(model);
            }
            Event::Finish(index) if self.operations[index].request.access != Access::Write => return Ok(()),
            Event::Finish(index) => self.operations[index].check_write(model)?,
            Event::Block(index) => {
                let Operation { client, request, .. } = &self.operations[index];
                model.send_command(*client, &request.args);
            }
            Event::Close { client } => model.disconnect_client(client),
            Event::AdvanceClock { duration_ms } => model.advance_clock(duration_ms),
            Event::Checkpoint { index } => {
                let expected = Dataset::from_keyspace(&model.engine.keyspace, model.host.clock.now_ms);
                return self.checkpoints[index].iter().try_for_each(|(source, actual)| {
                    let key = actual.find_different_key(&expected);
                    key.map_or(Ok(()), |(db, key)| Err(format!("{source} differs at key {key} of db {db}")))
                });
            }
        }
        unmatched_reads.retain(|&index| self.operations[index].check_read(model).is_err());
        Ok(())
    }

    fn format_event(&self, event: Event) -> String {
        let (Event::Start(index) | Event::Block(index) | Event::Finish(index)) = event else {
            return format!("{event:?}");
        };
        let Operation { client, request, reply, .. } = &self.operations[index];
        let reply = reply.as_deref().filter(|_| matches!(event, Event::Finish(_))).unwrap_or_default();
        format!("{event:?} client {client}: {:.70} {reply:.40}", request.line)
    }
}

impl Operation {
    fn check_read(&self, model: &mut Harness) -> Result<(), String> {
        if self.reply.is_none() {
            return Ok(());
        }
        model.send_command(self.client, &self.request.args);
        self.compare_reply(&model.take_output(self.client))
    }

    fn check_write(&self, model: &mut Harness) -> Result<(), String> {
        if self.request.args[0] == b"SPOP" && self.reply.as_ref().is_some_and(|reply| !reply.starts_with('-')) {
            return self.check_random_pop(model);
        } else if !self.has_blocked {
            model.send_command(self.client, &self.request.args);
        }
        self.compare_reply(&model.take_output(self.client))
    }

    /// Removes the members that SPOP has returned from the model. They must exist, and have the right count.
    fn check_random_pop(&self, model: &mut Harness) -> Result<(), String> {
        let [key, count] = [1, 2].map(|index| String::from_utf8_lossy(&self.request.args[index]));
        let members = split_array(self.reply.as_deref().unwrap_or_default());
        let set_len: usize = model.run_command_as(self.client, &format!("SCARD {key}"))[1..].parse().unwrap();
        let expected_count = set_len.min(count.parse().unwrap());
        let removal_reply = model.run_command_as(self.client, &format!("SREM {key} absent {}", members.join(" ")));
        match members.len() == expected_count && removal_reply == format!(":{expected_count}") {
            true => Ok(()),
            false => Err(format!("expected {expected_count} members, got {}; SREM {removal_reply}", members.len())),
        }
    }

    fn compare_reply(&self, expected: &str) -> Result<(), String> {
        let Some(actual) = self.reply.as_deref() else { return Ok(()) };
        let item_len = UNORDERED_COMMANDS.iter().find(|(name, _)| name.as_bytes() == self.request.args[0]);
        let sort_items = |reply: &str| {
            let Some(&(_, item_len)) = item_len else { return reply.to_owned() };
            let mut items = Vec::from_iter(split_array(reply).chunks(item_len).map(|item| item.join("=")));
            items.sort_unstable();
            items.join(" ")
        };
        if actual == expected {
            return Ok(());
        }
        let (actual, expected) = (sort_items(actual), sort_items(expected));
        if actual == expected {
            return Ok(());
        }
        let common_len = actual.bytes().zip(expected.bytes()).take_while(|(left, right)| left == right).count();
        let offset = actual.floor_char_boundary(common_len.saturating_sub(20));
        let (actual, expected) = (&actual[offset..], &expected[offset..]);
        Err(format!("from offset {offset}, expected {expected:.80}\ngot {actual:.80}"))
    }
}

/// Returns the elements of a formatted array that has no nested array.
fn split_array(reply: &str) -> Vec<&str> {
    reply.trim_matches(['[', ']']).split(", ").filter(|element| !element.is_empty()).collect()
}

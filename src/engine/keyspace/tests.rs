//! Tests that a key observer is notified of every type of change.

use std::mem;

use super::{DatabaseEvent, KeyChange, KeyObserver};
use crate::commands::testing::Harness;
use crate::config::Config;
use crate::store::{Entry, EventClass, Keyspace, LoadedEntry, StagingKeyspace, ValueType};

/// Records each event as a line of text. The line of a database event includes the key count of each database.
#[derive(Default)]
pub(in crate::engine) struct RecordingObserver {
    classes: EventClass,
    lines: Vec<String>,
}

impl KeyObserver for RecordingObserver {
    fn get_event_classes(&self) -> EventClass {
        self.classes
    }

    fn on_key_change(&mut self, KeyChange { key, key_event, .. }: &KeyChange, _: &Keyspace) {
        let suffix = if key_event.is_new_key { " (new)" } else { "" };
        self.lines.push(format!("{} {}:{}{suffix}", key_event.event.name, key_event.db, key.bytes.escape_ascii()));
    }

    fn on_database_event(&mut self, event: &DatabaseEvent, keyspace: &mut Keyspace) {
        let key_counts = Vec::from_iter(keyspace.databases().iter().map(|database| database.table().len()));
        self.lines.push(format!("{event:?} {key_counts:?}"));
    }
}

fn create_observed_server(classes: EventClass) -> Harness {
    let mut server = Harness::from_config(Config { databases: 2, ..Config::default() });
    server.engine.recording_observer.classes = classes;
    server.engine.update_event_subscriptions();
    server
}

fn take_observed_events(server: &mut Harness) -> Vec<String> {
    mem::take(&mut server.engine.recording_observer.lines)
}

/// Runs the commands `lines`, and returns the events since the last call.
fn run_commands_and_take_events(server: &mut Harness, lines: &[&str]) -> Vec<String> {
    lines.iter().for_each(|line| _ = server.run_command(line));
    take_observed_events(server)
}

#[test]
fn observer_receives_creation_change_and_removal() {
    let mut server = create_observed_server(EventClass::WRITES);
    assert_eq!(
        run_commands_and_take_events(
            &mut server,
            &["SET a 1", "APPEND a 2", "GET missing", "MOVE a 1", "SELECT 1", "DEL a"]
        ),
        ["set 0:a (new)", "append 0:a", "move_from 0:a", "move_to 1:a (new)", "del 1:a"]
    );
}

#[test]
fn observer_receives_lazy_and_active_expiry() {
    let mut server = create_observed_server(EventClass::EXPIRED);
    server.assert_replies(&[("SET a 1 PX 5", "+OK"), ("SET b 1 PX 5", "+OK")]);
    server.advance_clock(6);
    assert_eq!(run_commands_and_take_events(&mut server, &["GET a"]), ["expired 0:a"]);
    while server.engine.keyspace.run_active_expiry(1000) {}
    server.advance_clock(0);
    assert_eq!(take_observed_events(&mut server), ["expired 0:b"]);
}

#[test]
fn observer_receives_eviction() {
    let mut server = create_observed_server(EventClass::EVICTED);
    assert_eq!(
        run_commands_and_take_events(
            &mut server,
            &["SET a 1", "CONFIG SET maxmemory-policy allkeys-random maxmemory 1"]
        ),
        ["evicted 0:a"]
    );
}

#[test]
fn observer_receives_swap_and_flush_while_the_keys_exist() {
    let mut server = create_observed_server(EventClass::EXPIRED);
    assert_eq!(
        run_commands_and_take_events(&mut server, &["SET a 1", "SWAPDB 0 0", "SWAPDB 0 1", "FLUSHDB", "FLUSHALL"]),
        ["BeforeSwap([0, 1]) [1, 0]", "BeforeFlush([0]) [0, 1]", "BeforeFlush([0, 1]) [0, 1]"]
    );
}

#[test]
fn observer_receives_load_after_flush() {
    let mut server = create_observed_server(EventClass::EXPIRED);
    server.assert_replies(&[("SET a 1", "+OK")]);
    let options = server.engine.keyspace.get_staging_options();
    let mut staging_keyspace = StagingKeyspace::new(options);
    let entry = LoadedEntry::new(1, Entry::new(b"b", ValueType::String, b"2", None), false);
    assert!(staging_keyspace.insert_entries(vec![entry]).is_ok());
    server.engine.replace_databases(staging_keyspace);
    assert_eq!(take_observed_events(&mut server), ["BeforeFlush([0, 1]) [1, 0]", "AfterLoad([0, 1]) [0, 1]"]);
}

#[test]
fn observer_receives_only_its_classes_and_type_changes() {
    let mut server = create_observed_server(EventClass::LIST);
    assert_eq!(
        run_commands_and_take_events(&mut server, &["WATCH a", "SET a 1", "LPUSH list 1", "SET list 1"]),
        ["lpush 0:list (new)", "set 0:list"]
    );
}

#[test]
fn no_event_is_recorded_without_an_observer() {
    let mut server = create_observed_server(EventClass::empty());
    assert!(server.engine.keyspace.key_events.subscribed_classes.is_empty());
    assert!(run_commands_and_take_events(&mut server, &["LPUSH a 1", "SET a 1", "FLUSHALL"]).is_empty());
}

//! Keyspace notifications: publishes the key events that `notify-keyspace-events` selects.

use crate::config::Config;
use crate::engine::keyspace::{DatabaseEvent, KeyChange, KeyObserver};
use crate::engine::{Clients, PubSub};
use crate::protocol::ToBulk;
use crate::store::{EventClass, Keyspace, Subkeys};

/// The value of `notify-keyspace-events`.
#[derive(Default)]
pub(super) struct NotificationSettings {
    configured_classes: EventClass,
    /// The classes whose events are published under their own names.
    published_classes: EventClass,
    /// `published_classes`, plus the classes whose events may be published as `new`, `overwritten` or `type_changed`,
    /// and the selected subkey channels.
    required_classes: EventClass,
    /// A reusable buffer for building channel names.
    channel_buffer: Vec<u8>,
}

impl NotificationSettings {
    fn new(configured_classes: EventClass) -> Self {
        if !configured_classes.intersects(EventClass::CHANNELS) {
            return Self::default();
        }
        let published_classes = configured_classes - EventClass::CHANNELS - EventClass::DERIVED;
        let has_derived_events = configured_classes.intersects(EventClass::DERIVED);
        let source_classes = if has_derived_events { EventClass::WRITES } else { EventClass::empty() };
        let required_classes = published_classes | source_classes | configured_classes & EventClass::SUBKEY_CHANNELS;
        Self { configured_classes, published_classes, required_classes, channel_buffer: Vec::new() }
    }
}

/// Publishes the keyspace notifications for the changes that it observes.
struct NotificationPublisher<'a> {
    pubsub: &'a mut PubSub,
    clients: &'a mut Clients,
}

impl KeyObserver for NotificationPublisher<'_> {
    fn get_event_classes(&self) -> EventClass {
        if self.pubsub.subscribed_client_count() > 0 {
            self.pubsub.notifications.required_classes
        } else {
            EventClass::empty()
        }
    }

    fn on_key_change(&mut self, &KeyChange { key, subkeys, key_event, .. }: &KeyChange, _: &Keyspace) {
        let NotificationSettings { configured_classes, published_classes, .. } = self.pubsub.notifications;
        let mut events = [
            (key_event.is_new_key && configured_classes.contains(EventClass::NEW), "new"),
            (key_event.is_overwrite() && configured_classes.contains(EventClass::OVERWRITTEN), "overwritten"),
            (key_event.has_type_changed() && configured_classes.contains(EventClass::TYPE_CHANGED), "type_changed"),
            (published_classes.intersects(key_event.event.class), key_event.event.name),
        ];
        // As in Redis, the event of RESTORE, RENAME or COPY precedes `overwritten` and `type_changed`.
        if key_event.event.class == EventClass::GENERIC {
            events[1..].rotate_right(1);
        }
        for (should_publish, event_name) in events {
            if should_publish {
                self.pubsub.publish_notification(self.clients, key_event.db, event_name.as_bytes(), key.bytes);
            }
        }
        if !subkeys.is_empty() && published_classes.intersects(key_event.event.class) {
            let event_name = key_event.event.name.as_bytes();
            self.pubsub.publish_subkey_notification(self.clients, key_event.db, event_name, key.bytes, subkeys);
        }
    }

    /// As in Redis, a flush, swap or load publishes nothing.
    fn on_database_event(&mut self, _: &DatabaseEvent, _: &mut Keyspace) {}
}

impl PubSub {
    pub(in crate::engine) fn apply_config(&mut self, config: &Config) {
        self.notifications = NotificationSettings::new(config.notify_keyspace_events);
    }

    /// Returns the observer that sends keyspace notifications to `clients`.
    pub(in crate::engine) fn as_observer<'a>(&'a mut self, clients: &'a mut Clients) -> impl KeyObserver {
        NotificationPublisher { pubsub: self, clients }
    }

    /// Publishes the module event `event_name` for `key`, if `notify-keyspace-events` selects `class`.
    pub fn publish_module_notification(
        &mut self,
        clients: &mut Clients,
        db: usize,
        class: EventClass,
        event_name: &[u8],
        key: &[u8],
    ) {
        if self.notifications.published_classes.intersects(class) {
            self.publish_notification(clients, db, event_name, key);
        }
    }

    fn publish_notification(&mut self, clients: &mut Clients, db: usize, event_name: &[u8], key: &[u8]) {
        let configured_classes = self.notifications.configured_classes;
        if configured_classes.contains(EventClass::KEYSPACE) {
            self.publish_event(clients, b"__keyspace@", db, &[key], event_name);
        }
        if configured_classes.contains(EventClass::KEYEVENT) {
            self.publish_event(clients, b"__keyevent@", db, &[event_name], key);
        }
    }

    #[cold]
    fn publish_subkey_notification(
        &mut self,
        clients: &mut Clients,
        db: usize,
        event_name: &[u8],
        key: &[u8],
        subkeys: Subkeys,
    ) {
        let (configured_classes, subkey_list) = (self.notifications.configured_classes, format_names(subkeys.iter()));
        if configured_classes.contains(EventClass::SUBKEYSPACE) {
            self.publish_event(clients, b"__subkeyspace@", db, &[key], &[event_name, b"|", &subkey_list].concat());
        }
        if configured_classes.contains(EventClass::SUBKEYEVENT) {
            let message = [&format_names([key])[..], b"|", &subkey_list].concat();
            self.publish_event(clients, b"__subkeyevent@", db, &[event_name], &message);
        }
        // A newline in `key` would make the channel name ambiguous.
        if configured_classes.contains(EventClass::SUBKEYSPACE_ITEM) && !key.contains(&b'\n') {
            for subkey in subkeys.iter() {
                self.publish_event(clients, b"__subkeyspaceitem@", db, &[key, b"\n", subkey], event_name);
            }
        }
        if configured_classes.contains(EventClass::SUBKEYSPACE_EVENT) {
            self.publish_event(clients, b"__subkeyspaceevent@", db, &[event_name, b"|", key], &subkey_list);
        }
    }

    fn publish_event(&mut self, clients: &mut Clients, prefix: &[u8], db: usize, suffix: &[&[u8]], message: &[u8]) {
        let mut channel = std::mem::take(&mut self.notifications.channel_buffer);
        db.with_bytes(|db| [prefix, db, b"__:"].iter().for_each(|part| channel.extend_from_slice(part)));
        suffix.iter().for_each(|part| channel.extend_from_slice(part));
        self.publish_message(clients, &channel, message.into());
        channel.clear();
        channel.shrink_to(1024);
        self.notifications.channel_buffer = channel;
    }
}

/// Formats `names` with their lengths, as in `2:id,4:name`.
fn format_names<'a>(names: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut text = Vec::new();
    for name in names {
        let separator: &[u8] = if text.is_empty() { b"" } else { b"," };
        name.len().with_bytes(|len| [separator, len, b":", name].iter().for_each(|part| text.extend_from_slice(part)));
    }
    text
}

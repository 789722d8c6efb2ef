//! Buffers the key events of the running command, for the features that observe keys.
//!
//! The write path appends events, and the engine dispatches them after each command. Nothing is recorded while no event
//! class is subscribed.

use std::ops::Range;

use super::{ValueType, packed};
pub use crate::config::EventClass;

/// The class and name of a keyspace notification.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// The `notify-keyspace-events` class.
    pub class: EventClass,
    /// The event name, such as `lpush`.
    pub name: &'static str,
    /// True if a change of value type with this event is a conversion, which does not count as an overwrite.
    pub converts_in_place: bool,
}

impl Event {
    pub const DEL: Self = Self::new(EventClass::GENERIC, "del");
    pub const EXPIRE: Self = Self::new(EventClass::GENERIC, "expire");
    pub const PERSIST: Self = Self::new(EventClass::GENERIC, "persist");
    pub const EXPIRED: Self = Self::new(EventClass::EXPIRED, "expired");
    pub const EVICTED: Self = Self::new(EventClass::EVICTED, "evicted");
    pub const UNNAMED: Self = Self::new(EventClass::UNNAMED, "");
    pub const SILENT: Self = Self::new(EventClass::SILENT, "");
    pub const MISS: Self = Self::new(EventClass::MISS, "keymiss");

    pub const fn new(class: EventClass, name: &'static str) -> Self {
        Self { class, name, converts_in_place: false }
    }

    /// Sets [`Event::converts_in_place`].
    pub const fn with_in_place_conversion(self) -> Self {
        Self { converts_in_place: true, ..self }
    }
}

/// One entry of the [`KeyEventBuffer`].
#[derive(Clone, Debug)]
pub struct KeyEvent {
    /// The database index.
    pub db: usize,
    /// The operation performed on the key.
    pub event: Event,
    /// True if the key did not exist before.
    pub is_new_key: bool,
    /// The old and new value types, if the whole value was overwritten.
    pub old_and_new_type: Option<(ValueType, ValueType)>,
}

impl KeyEvent {
    /// Returns true if the whole value was replaced, and not merely converted.
    #[inline]
    pub fn is_overwrite(&self) -> bool {
        self.old_and_new_type.is_some() && !self.event.converts_in_place
    }

    /// Returns true if the value was overwritten with one of another type.
    #[inline]
    pub fn has_type_changed(&self) -> bool {
        self.old_and_new_type.is_some_and(|(old_type, new_type)| old_type != new_type)
    }

    /// Returns true if a subscriber of `classes` sees this event. Every subscriber sees a change of value type.
    #[inline]
    pub fn is_selected_by(&self, classes: EventClass) -> bool {
        !classes.is_empty() && (classes.intersects(self.event.class) || self.has_type_changed())
    }
}

/// The hash fields or set members that an event affects. Empty unless an observer needs them.
#[derive(Clone, Copy)]
pub struct Subkeys<'a>(&'a [u8]);

impl<'a> Subkeys<'a> {
    #[inline]
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(self) -> impl Iterator<Item = &'a [u8]> {
        packed::iter_elements(self.0)
    }
}

/// A [`KeyEvent`] with the ranges of its key and subkeys in [`KeyEventBuffer::name_bytes`].
struct BufferedEvent {
    key_event: KeyEvent,
    /// The subkeys end where the key starts.
    subkeys_start: usize,
    key_range: Range<usize>,
}

/// Key events in chronological order.
#[derive(Default)]
pub struct KeyEventBuffer {
    /// The event classes that have a subscriber. If it is not empty, a change of value type is also recorded. If it
    /// has one of [`EventClass::SUBKEY_CHANNELS`], so are subkeys.
    pub subscribed_classes: EventClass,
    events: Vec<BufferedEvent>,
    /// For each event, its length-prefixed subkeys and then its key.
    name_bytes: Vec<u8>,
    /// The offset in `name_bytes` of the subkeys of the next event.
    next_subkeys_start: usize,
}

impl KeyEventBuffer {
    #[inline]
    pub(super) fn record_event(&mut self, key: &[u8], key_event: KeyEvent) {
        if key_event.is_selected_by(self.subscribed_classes) {
            self.push(key, key_event);
        }
    }

    /// Returns true if the subkeys of events in `class` are recorded.
    #[inline]
    pub fn are_subkeys_recorded(&self, class: EventClass) -> bool {
        self.subscribed_classes.intersects(EventClass::SUBKEY_CHANNELS) && self.subscribed_classes.intersects(class)
    }

    /// Adds `subkeys` to the next event, which the caller must record, and which must be in `class`.
    #[inline]
    pub(super) fn record_subkeys<'s>(&mut self, class: EventClass, subkeys: impl IntoIterator<Item = &'s [u8]>) {
        if self.are_subkeys_recorded(class) {
            std::hint::cold_path();
            subkeys.into_iter().for_each(|subkey| packed::push_element(&mut self.name_bytes, subkey));
        }
    }

    /// Records those events of `source` that have a subscriber.
    pub(super) fn record_events_from(&mut self, source: &Self) {
        for (key, subkeys, key_event) in source.iter_with_subkeys() {
            self.record_subkeys(key_event.event.class, subkeys.iter());
            self.record_event(key, key_event.clone());
        }
    }

    /// Records [`Event::SILENT`], unless the last event is for the same key: an observer needs only one change per key.
    #[inline]
    pub(super) fn record_silent_event(&mut self, db: usize, key: &[u8]) {
        if self.subscribed_classes.contains(EventClass::SILENT)
            && self.events.last().is_none_or(|BufferedEvent { key_event: last, key_range, .. }| {
                last.db != db || last.event.class == EventClass::MISS || self.name_bytes[key_range.clone()] != *key
            })
        {
            self.push(key, KeyEvent { db, event: Event::SILENT, is_new_key: false, old_and_new_type: None });
        }
    }

    #[inline(never)]
    fn push(&mut self, key: &[u8], key_event: KeyEvent) {
        let key_range = self.name_bytes.len()..self.name_bytes.len() + key.len();
        let subkeys_start = std::mem::replace(&mut self.next_subkeys_start, key_range.end);
        self.events.push(BufferedEvent { key_event, subkeys_start, key_range });
        self.name_bytes.extend_from_slice(key);
    }

    /// Removes the events that report a missing key.
    pub fn remove_misses(&mut self) {
        self.events.retain(|it| it.key_event.event.class != EventClass::MISS);
    }

    /// Returns true if no event is buffered.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    /// Iterates over the events, each with its key.
    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &KeyEvent)> {
        self.iter_with_subkeys().map(|(key, _, key_event)| (key, key_event))
    }

    /// Iterates over the events, each with its key and subkeys.
    pub fn iter_with_subkeys(&self) -> impl Iterator<Item = (&[u8], Subkeys<'_>, &KeyEvent)> {
        self.events.iter().map(|BufferedEvent { key_event, subkeys_start, key_range }| {
            let subkeys = Subkeys(&self.name_bytes[*subkeys_start..key_range.start]);
            (&self.name_bytes[key_range.clone()], subkeys, key_event)
        })
    }

    /// Removes all events, and releases the excess capacity left by an unusually large command.
    pub fn clear(&mut self) {
        self.events.clear();
        self.events.shrink_to(1024);
        self.name_bytes.clear();
        self.name_bytes.shrink_to(64 * 1024);
        self.next_subkeys_start = 0;
    }
}

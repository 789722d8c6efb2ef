//! Collects key events for modules. Module callbacks may execute commands, so they cannot run while events are
//! dispatched.

use std::mem;

use crate::engine::keyspace::{DatabaseEvent, KeyChange, KeyObserver};
use crate::store::{EventClass, KeyEvent, Keyspace};

/// The key events that have not been delivered to modules yet.
#[derive(Default)]
pub(in crate::engine) struct ModuleKeyEvents {
    subscribed_classes: EventClass,
    events: Vec<(Box<[u8]>, KeyEvent)>,
}

impl ModuleKeyEvents {
    pub fn set_event_classes(&mut self, classes: EventClass) {
        self.subscribed_classes = classes;
    }

    #[inline]
    pub fn take_events(&mut self) -> Vec<(Box<[u8]>, KeyEvent)> {
        mem::take(&mut self.events)
    }
}

impl KeyObserver for ModuleKeyEvents {
    fn get_event_classes(&self) -> EventClass {
        self.subscribed_classes
    }

    fn on_key_change(&mut self, change: &KeyChange, _: &Keyspace) {
        if self.subscribed_classes.intersects(change.key_event.event.class) {
            self.events.push((change.key.bytes.into(), change.key_event.clone()));
        }
    }

    /// The module API reports database events as server events, which the module subsystem sends.
    fn on_database_event(&mut self, _: &DatabaseEvent, _: &mut Keyspace) {}
}

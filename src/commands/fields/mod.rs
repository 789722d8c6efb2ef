//! The logic that hash commands and set commands have in common: TTLs on fields or members, and the sampling of those
//! that have not expired. As in [`crate::store::fields`], a set member counts as a field.

pub mod arguments;
pub mod expiry;
pub mod sampling;

use crate::engine::{Context, Result};
use crate::store::fields::{FieldType, FieldWriter};
use crate::store::{Event, Key, MemberExpiry};

/// The names with which the commands of one value type refer to fields and their TTLs.
pub trait FieldCommands: FieldType {
    const EXPIRY: &MemberExpiry = Self::VALUE_TYPE.descriptor().member_expiry.as_ref().expect("fields can have TTLs");
    /// The word for one field in error messages.
    const NOUN: &str;
    /// The name of the field count in the errors of the commands that set an expiry time.
    const COUNT_PARAMETER: &str;
    /// The options that require all fields to exist, and none.
    const CONDITION_KEYWORDS: [&str; 2];
    const PERSIST_COMMAND: &str;
    const EXPIRE_EVENT: Event;
    const PERSIST_EVENT: Event;
    const DELETE_EVENT: Event;
    /// True if OBJECT ENCODING reports `listpackex` after a command that could have set a TTL, even if it set none.
    const IS_EXPIRY_ENABLED_EAGERLY: bool;
}

/// Looks up `key`, which must have type `T` or not exist, for writing.
#[inline(always)]
pub fn open_for_write<'a, T: FieldType>(cx: &'a mut Context, key: Key<'a>) -> Result<FieldWriter<'a, T>> {
    let limits = T::read_limits(cx.config());
    Ok(FieldWriter::new(cx.lookup_write(key), limits)?)
}

/// The fields that a command has changed. Their names are kept only if a notification or the change log needs them.
pub struct ChangedFields<'k> {
    count: usize,
    names: Option<Vec<Key<'k>>>,
}

impl<'k> ChangedFields<'k> {
    /// `is_propagated` is true if the command writes the names to an enabled change log.
    #[inline]
    pub fn new<T: FieldType>(writer: &FieldWriter<T>, is_propagated: bool) -> Self {
        Self { count: 0, names: (is_propagated || writer.are_subkeys_recorded()).then(Vec::new) }
    }

    #[inline]
    pub fn push(&mut self, name: Key<'k>) {
        self.count += 1;
        if let Some(names) = &mut self.names {
            names.push(name);
        }
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.count
    }

    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Key<'k>> {
        self.names.as_deref().unwrap_or_default().iter().copied()
    }

    /// Records `event` for the fields, if there are any.
    #[inline]
    pub fn signal<T: FieldType>(&self, writer: &mut FieldWriter<T>, event: Event) {
        if self.count > 0 {
            writer.signal_fields_modified(event, self.iter());
        }
    }
}

//! The descriptor of a value type, and the macro that registers descriptors.
//!
//! Code that handles keys of any type reads the [`TypeDescriptor`], and never matches on [`ValueType`]. To add a type,
//! copy `store/example` and `commands/example`, and register the descriptor in `store/mod.rs`.

use std::ffi::c_int;

use super::codec::RdbCodec;
use super::{Entry, Event, EventClass, MemberExpiry, Millis, ValueType};
use crate::rdb::RdbFeatures;
use crate::rdb::digest::DigestBuilder;

/// The properties of a value type. Each type defines one, as a static in its directory.
///
/// The properties that depend on the representation of a large value are methods of [`Object`](super::Object) instead:
/// memory usage, free effort, defragmentation, copying, encoding name and emptiness. A packed value is part of its
/// entry's allocation, so the entry measures, frees, relocates and copies it; [`PackedFormat`] provides its encoding
/// name and emptiness.
pub struct TypeDescriptor {
    /// The name that TYPE replies with and SCAN TYPE accepts.
    pub name: &'static str,
    /// The encoding in RDB files and DUMP payloads.
    pub rdb: RdbCodec,
    /// Returns, in constant time, the features of a value that limit the RDB version. `None` if no value has any.
    ///
    /// If the type has packed values, it is called only for values whose [`Entry::encoding_flag`] is set. An edit that
    /// can change the result must run inside `Database::edit_collection`.
    pub get_rdb_features: Option<fn(&Entry) -> RdbFeatures>,
    /// Appends a value to a digest, omitting the members that expire before `expiry_cutoff`. Equal values must have
    /// equal digests, regardless of their encoding and of hash table order.
    pub append_digest: fn(DigestBuilder, &Entry, expiry_cutoff: Millis) -> DigestBuilder,
    /// Returns the number of elements, including expired ones that have not been deleted, or of bytes in a string.
    /// Takes constant time, and returns zero for an empty collection.
    pub get_length: fn(&Entry) -> usize,
    /// The name of the histogram of `get_length` in INFO keysizes. `None` omits the type, as Redis does for some.
    pub size_histogram_name: Option<&'static str>,
    /// `None` if every value is an object. Only the first seven registered types can have packed values.
    pub packed: Option<PackedFormat>,
    /// `None` if members cannot have TTLs.
    pub member_expiry: Option<MemberExpiry>,
    /// The `notify-keyspace-events` class of the type's own events. See [`ValueType::create_event`].
    pub event_class: EventClass,
    /// True if commands and modules can block until a key of this type changes.
    pub supports_blocking: bool,
    /// The lowercase name of the ACL category for the type's commands. A name that is not an existing category adds
    /// one.
    pub acl_category: Option<&'static str>,
    /// The `REDISMODULE_KEYTYPE_*` constant that the module API reports.
    pub module_key_type: c_int,
}

/// The properties of a type's packed values.
pub struct PackedFormat {
    /// Returns the name that OBJECT ENCODING replies with.
    pub get_encoding: fn(&Entry) -> &'static str,
    /// True if a value of zero bytes is an empty collection, whose key must be deleted.
    pub is_collection: bool,
}

/// Defines `ValueType`, with one variant for each `Variant => descriptor` line.
macro_rules! register_value_types {
    ($($(#[$attribute:meta])* $variant:ident => $descriptor:path,)+) => {
        /// The type of a value (Redis's `OBJ_*` type).
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum ValueType {
            $($(#[$attribute])* $variant,)+
        }

        impl ValueType {
            /// All value types, in discriminant order.
            pub const ALL: &[Self] = &[$($(#[$attribute])* Self::$variant,)+];

            /// Returns the type's descriptor.
            #[inline]
            pub const fn descriptor(self) -> &'static TypeDescriptor {
                match self {
                    $($(#[$attribute])* Self::$variant => &$descriptor,)+
                }
            }
        }
    };
}
pub(super) use register_value_types;

impl ValueType {
    /// Returns the event `name` in the type's event class.
    #[inline]
    pub const fn create_event(self, name: &'static str) -> Event {
        Event::new(self.descriptor().event_class, name)
    }

    /// The classes of the events that may allow a blocked client to be served.
    pub const UNBLOCKING_EVENT_CLASSES: EventClass = {
        let (mut blocking_classes, mut non_blocking_classes, mut value_types) =
            (EventClass::GENERIC, EventClass::empty(), Self::ALL);
        while let [value_type, rest @ ..] = value_types {
            let descriptor = value_type.descriptor();
            let classes = if descriptor.supports_blocking { &mut blocking_classes } else { &mut non_blocking_classes };
            *classes = classes.union(descriptor.event_class);
            value_types = rest;
        }
        // Types may share a class.
        EventClass::WRITES.difference(non_blocking_classes).union(blocking_classes)
    };
}

impl Entry {
    /// Returns the descriptor of the value's type.
    #[inline]
    pub fn descriptor(&self) -> &'static TypeDescriptor {
        self.value_type().descriptor()
    }

    /// See [`TypeDescriptor::get_length`].
    pub fn get_value_length(&self) -> usize {
        (self.descriptor().get_length)(self)
    }

    /// Appends the type, the presence of a TTL and the value to `digest`, omitting the members that expire before
    /// `expiry_cutoff`. A module value must come from [`Entry::to_serializable`].
    pub fn append_to_digest(&self, digest: DigestBuilder, expiry_cutoff: Millis) -> DigestBuilder {
        let descriptor = self.descriptor();
        let digest = digest.append(descriptor.name).append(usize::from(self.expires_at().is_some()));
        (descriptor.append_digest)(digest, self, expiry_cutoff)
    }
}

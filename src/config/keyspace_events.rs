//! The keyspace event flags, each with its letter in `notify-keyspace-events` and its bit in the module API.

use std::ffi::c_int;

use super::codec::TextCodec;

/// The external representations of one flag.
struct FlagSpec {
    flag: EventClass,
    /// The character in `notify-keyspace-events`.
    letter: Option<char>,
    /// The bit index of the `REDISMODULE_NOTIFY_*` constant.
    module_bit: Option<u32>,
}

/// Declares [`EventClass`] and [`FLAG_SPECS`] from rows of `NAME = bit, letter, module_bit;`.
macro_rules! declare_event_flags {
    ($($(#[$($doc:tt)+])* $flag:ident = $bit:literal, $letter:expr, $module_bit:expr;)+) => {
        bitflags::bitflags! {
            /// A class of key events, or a set of classes. As in Redis, the channel flags are part of the same set.
            ///
            /// A class is not tied to one value type: a type that has no letter of its own uses an existing class.
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            pub struct EventClass: u32 {
                $($(#[$($doc)+])* const $flag = 1 << $bit;)+
            }
        }

        /// All flags, in the order that CONFIG GET prints their letters.
        const FLAG_SPECS: &[FlagSpec] =
            &[$(FlagSpec { flag: EventClass::$flag, letter: $letter, module_bit: $module_bit }),+];
    };
}

declare_event_flags! {
    GENERIC = 0, Some('g'), Some(2);
    STRING = 1, Some('$'), Some(3);
    LIST = 2, Some('l'), Some(4);
    SET = 3, Some('s'), Some(5);
    HASH = 4, Some('h'), Some(6);
    SORTED_SET = 5, Some('z'), Some(7);
    EXPIRED = 6, Some('x'), Some(8);
    EVICTED = 7, Some('e'), Some(9);
    STREAM = 8, Some('t'), Some(10);
    MODULE = 9, Some('d'), Some(13);
    ARRAY = 10, Some('a'), Some(23);
    BITMAP = 17, Some('b'), None;
    PATH_HASH = 18, Some('p'), None;
    NEW = 11, Some('n'), Some(14);
    OVERWRITTEN = 12, Some('o'), None;
    TYPE_CHANGED = 13, Some('c'), None;
    /// Publish on `__keyspace@DB__:KEY`.
    KEYSPACE = 14, Some('K'), Some(0);
    /// Publish on `__keyevent@DB__:EVENT`.
    KEYEVENT = 15, Some('E'), Some(1);
    /// A read found no key. The only event that is not a modification.
    MISS = 16, Some('m'), Some(11);
    /// Publish on `__subkeyspace@DB__:KEY`. A *subkey* is a hash field or a set member.
    SUBKEYSPACE = 22, Some('S'), None;
    /// Publish on `__subkeyevent@DB__:EVENT`.
    SUBKEYEVENT = 23, Some('T'), None;
    /// Publish on `__subkeyspaceitem@DB__:KEY\nSUBKEY`.
    SUBKEYSPACE_ITEM = 24, Some('I'), None;
    /// Publish on `__subkeyspaceevent@DB__:EVENT|KEY`.
    SUBKEYSPACE_EVENT = 25, Some('V'), None;
    /// The key was loaded from a file or from the primary.
    LOADED = 19, None, Some(12);
    /// A module modified the key. No keyspace notification is sent unless the module sends one.
    UNNAMED = 20, None, None;
    /// A modification that clients and modules are not told about, such as that of a consumer group.
    SILENT = 21, None, None;
}

impl EventClass {
    /// The flags that select the channels whose messages name subkeys.
    pub const SUBKEY_CHANNELS: Self =
        Self::SUBKEYSPACE.union(Self::SUBKEYEVENT).union(Self::SUBKEYSPACE_ITEM).union(Self::SUBKEYSPACE_EVENT);
    /// The flags that select channels instead of events.
    pub const CHANNELS: Self = Self::KEYSPACE.union(Self::KEYEVENT).union(Self::SUBKEY_CHANNELS);
    /// The classes whose events are not recorded, but derived from a write event of another class.
    pub const DERIVED: Self = Self::NEW.union(Self::OVERWRITTEN).union(Self::TYPE_CHANGED);
    /// The classes of all events that create, modify or delete a key, except for `SILENT`.
    pub const WRITES: Self = Self::all()
        .difference(Self::CHANNELS.union(Self::DERIVED).union(Self::MISS).union(Self::LOADED).union(Self::SILENT));
    /// The classes that the letter `A` stands for: all that precede `NEW`.
    const LETTER_A_CLASSES: Self =
        Self::from_bits_retain(Self::NEW.bits() - 1).union(Self::BITMAP).union(Self::PATH_HASH);

    /// Converts `REDISMODULE_NOTIFY_*` flags. Unknown bits of `module_flags` are ignored.
    pub fn from_module_flags(module_flags: c_int) -> Self {
        let is_selected = |spec: &&FlagSpec| spec.module_bit.is_some_and(|bit| module_flags >> bit & 1 == 1);
        FLAG_SPECS.iter().filter(is_selected).map(|spec| spec.flag).collect()
    }

    /// Converts to `REDISMODULE_NOTIFY_*` flags, omitting the classes that the module API lacks.
    pub fn to_module_flags(self) -> c_int {
        self.iter_specs().filter_map(|spec| spec.module_bit).map(|bit| 1 << bit).sum()
    }

    fn iter_letters(self) -> impl Iterator<Item = char> {
        self.iter_specs().filter_map(|spec| spec.letter)
    }

    fn iter_specs(self) -> impl Iterator<Item = &'static FlagSpec> {
        FLAG_SPECS.iter().filter(move |spec| self.contains(spec.flag))
    }
}

/// The codec for `notify-keyspace-events`.
pub(super) struct KeyspaceEventsCodec;

impl TextCodec<EventClass> for KeyspaceEventsCodec {
    fn parse(&self, text: &str) -> Result<EventClass, String> {
        let parse_flag = |letter| match (letter, FLAG_SPECS.iter().find(|spec| spec.letter == Some(letter))) {
            (_, Some(spec)) => Ok(spec.flag),
            ('A', _) => Ok(EventClass::LETTER_A_CLASSES),
            _ => Err("Invalid event class character. Use 'Ag$lshzxeKEtmdnocaSTIV'.".into()),
        };
        text.chars().map(parse_flag).collect()
    }

    fn format_text(&self, classes: &EventClass) -> String {
        // Redis has no class for path hashes, and prints `A` without it.
        match classes.contains(EventClass::LETTER_A_CLASSES - EventClass::PATH_HASH) {
            true => "A".chars().chain((*classes - EventClass::LETTER_A_CLASSES).iter_letters()).collect(),
            false => classes.iter_letters().collect(),
        }
    }

    fn document_syntax(&self) -> String {
        format!("any of `A{}`", String::from_iter(EventClass::all().iter_letters()))
    }

    fn is_free_text(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_are_formatted_in_canonical_order() {
        for (input, expected) in [("", ""), ("KA", "AK"), ("mEKlg", "glKEm"), ("g$lshzxetdabE", "AE"), ("EnA", "AnE")] {
            assert_eq!(KeyspaceEventsCodec.format_text(&KeyspaceEventsCodec.parse(input).unwrap()), expected);
        }
        assert_eq!(KeyspaceEventsCodec.parse("Ec"), Ok(EventClass::KEYEVENT | EventClass::TYPE_CHANGED));
        assert!(KeyspaceEventsCodec.parse("KQ").is_err());
        assert_eq!(KeyspaceEventsCodec.format_text(&KeyspaceEventsCodec.parse("VITSmh").unwrap()), "hmSTIV");
    }

    #[test]
    fn module_flags_match_redismodule_h() {
        assert_eq!(EventClass::all().to_module_flags(), (1 << 15) - 1 + (1 << 23));
        assert_eq!((EventClass::KEYSPACE | EventClass::STREAM | EventClass::SILENT).to_module_flags(), 1 | 1 << 10);
        assert_eq!(EventClass::from_module_flags(1 << 11 | 1 << 13 | 1 << 20), EventClass::MISS | EventClass::MODULE);
    }
}

//! Converts values to and from RDB, through the [`RdbCodec`] of their type.
//!
//! Encoders use only the plain encodings (a count followed by the elements), which need no buffering and which every
//! server can read. Decoders accept every encoding, but never use encoded bytes as the in-memory value: they add each
//! element through the store's API, so no input can create a value that commands could not have created.

use std::io::{self, BufRead};

use super::module_value::{self, ModuleTypeId};
use super::stream::{BlockLimits, ProducerSettings};
use super::{Entry, Millis, Object, ValueType, array, hash, list, set, sorted_set};
use crate::config::Config;
use crate::rdb::compact::{self, Element, ParseFn};
use crate::rdb::{DynOutput, RdbErrorKind, RdbInput, RdbVersion, Result, listpack, tag};

/// How the values of a type are stored in RDB files and DUMP payloads.
pub enum RdbCodec {
    /// The type has its own type tags.
    Tagged(TaggedCodec),
    /// The type uses Redis's format for module types: [`tag::MODULE`], a type ID, and a sequence of items.
    #[cfg_attr(not(test), expect(dead_code, reason = "no built-in type uses the module format yet"))]
    ModuleFormat(ModuleFormatCodec),
}

/// The codec of a type that has its own type tags.
pub struct TaggedCodec {
    /// The tags that `read` accepts. Tags of at least [`tag::FIRST_VENDOR_SPECIFIC`] apply only to Redis's RDB
    /// versions.
    pub tags: &'static [u8],
    /// The tags of at least [`tag::FIRST_VENDOR_SPECIFIC`] that `read` accepts in Valkey's RDB versions.
    pub valkey_tags: &'static [u8],
    /// Reads a value into a new entry. The result may be an empty collection.
    pub read: fn(&mut DynDecoder, tag: u8, key: &[u8], expires_at: Option<Millis>) -> Result<Entry>,
    /// Returns the tag to write a value with. Its encoding omits member expiry times if the RDB version cannot
    /// represent them.
    pub select_tag: fn(&Entry, RdbVersion) -> u8,
    /// Writes a value in the encoding of the tag that `select_tag` returned.
    pub write: fn(&mut DynOutput, tag: u8, &Entry) -> io::Result<()>,
}

/// The codec of a built-in type that is stored under the name of a module type. A loaded module that registers the same
/// name takes precedence when data is loaded.
pub struct ModuleFormatCodec {
    /// The type's name, and the encoding version that `write` produces. Data of a later version is rejected.
    pub id: ModuleTypeId,
    /// Reads exactly the items of one value, with [`module_value::read_item`].
    pub read: fn(&mut DynDecoder, encoding_version: i32) -> Result<Box<dyn Object>>,
    /// Writes the items of one value, with [`module_value::write_item`].
    pub write: fn(&mut DynOutput, &Entry) -> io::Result<()>,
}

impl Entry {
    /// Returns the type tag that represents the value in `version`.
    #[inline]
    pub fn select_rdb_tag(&self, version: RdbVersion) -> u8 {
        match &self.descriptor().rdb {
            RdbCodec::Tagged(codec) => (codec.select_tag)(self, version),
            RdbCodec::ModuleFormat(_) => tag::MODULE,
        }
    }

    /// Writes the value. `tag` is the result of [`Entry::select_rdb_tag`].
    #[inline]
    pub fn write_rdb_value(&self, out: &mut DynOutput, tag: u8) -> io::Result<()> {
        match &self.descriptor().rdb {
            RdbCodec::Tagged(codec) => (codec.write)(out, tag, self),
            RdbCodec::ModuleFormat(codec) => {
                module_value::write_module_data(out, codec.id, |out| (codec.write)(out, self))
            }
        }
    }
}

/// The codec that reads each type tag.
type CodecTable = [Option<&'static TaggedCodec>; 256];

static REDIS_CODECS: CodecTable = build_codec_table(false);
static VALKEY_CODECS: CodecTable = build_codec_table(true);

const fn build_codec_table(is_valkey: bool) -> CodecTable {
    const fn insert_tags(table: &mut CodecTable, codec: &'static TaggedCodec, mut tags: &[u8], max_tag: u8) {
        while let [tag, rest @ ..] = tags {
            assert!(*tag > max_tag || table[*tag as usize].replace(codec).is_none(), "two types read the same RDB tag");
            tags = rest;
        }
    }
    let (mut table, mut value_types) = ([None; _], ValueType::ALL);
    while let [value_type, rest @ ..] = value_types {
        match &value_type.descriptor().rdb {
            RdbCodec::Tagged(codec) if is_valkey => {
                insert_tags(&mut table, codec, codec.tags, tag::FIRST_VENDOR_SPECIFIC - 1);
                insert_tags(&mut table, codec, codec.valkey_tags, u8::MAX);
            }
            RdbCodec::Tagged(codec) => insert_tags(&mut table, codec, codec.tags, u8::MAX),
            RdbCodec::ModuleFormat(_) => {}
        }
        value_types = rest;
    }
    table
}

/// Returns the codec of the built-in type that reads module data with `id`.
pub(super) fn find_module_format_codec(id: ModuleTypeId) -> Option<&'static ModuleFormatCodec> {
    ValueType::ALL.iter().find_map(|value_type| match &value_type.descriptor().rdb {
        RdbCodec::ModuleFormat(codec) if codec.id.has_same_name(id) && id.version() <= codec.id.version() => {
            Some(codec)
        }
        _ => None,
    })
}

/// The size limits at which decoded values convert from a packed encoding to the general one.
#[derive(Clone, Copy)]
pub struct EncodingLimits {
    pub(super) array: array::ArrayLimits,
    pub(super) list: list::ListLimits,
    pub(super) set: set::SetLimits,
    pub(super) sorted_set: sorted_set::SortedSetLimits,
    pub(super) hash: hash::HashLimits,
    pub(super) stream: BlockLimits,
    /// The settings of a stream whose encoding has none.
    pub(super) stream_producers: ProducerSettings,
}

impl EncodingLimits {
    pub fn from_config(config: &Config) -> Self {
        Self {
            array: array::ArrayLimits::from_config(config),
            list: list::ListLimits::from_config(config),
            set: set::SetLimits::from_config(config),
            sorted_set: sorted_set::SortedSetLimits::from_config(config),
            hash: hash::HashLimits::from_config(config),
            stream: BlockLimits::from_config(config),
            stream_producers: ProducerSettings::from_config(config),
        }
    }
}

/// A [`Decoder`] with a type-erased reader.
pub type DynDecoder<'a> = Decoder<dyn BufRead + 'a>;

/// An RDB input, with the state that is needed to decode values from it.
pub struct Decoder<R: ?Sized> {
    pub version: RdbVersion,
    /// Returns true if a loaded module has registered the type.
    pub is_module_type_registered: fn(ModuleTypeId) -> bool,
    pub(super) limits: EncodingLimits,
    /// A reusable buffer for a member or a field name.
    pub(super) name_buffer: Vec<u8>,
    /// A reusable buffer for any other string.
    pub(super) value_buffer: Vec<u8>,
    pub(super) hash_templates: hash::HashTemplates,
    pub input: RdbInput<R>,
}

impl<R: BufRead> Decoder<R> {
    pub fn new(
        input: RdbInput<R>,
        version: RdbVersion,
        limits: EncodingLimits,
        is_module_type_registered: fn(ModuleTypeId) -> bool,
    ) -> Self {
        Self {
            version,
            is_module_type_registered,
            limits,
            name_buffer: Vec::new(),
            value_buffer: Vec::new(),
            hash_templates: hash::HashTemplates::new(),
            input,
        }
    }

    /// Reads a value of the RDB type `tag`. The result may be an empty collection.
    #[inline]
    pub fn read_entry(&mut self, tag: u8, key: &[u8], expires_at: Option<Millis>) -> Result<Entry> {
        let codecs = if self.version.is_valkey() { &VALKEY_CODECS } else { &REDIS_CODECS };
        let codec = codecs[usize::from(tag)]
            .ok_or_else(|| RdbErrorKind::Unsupported(format!("a value of unknown type {tag}")))?;
        (codec.read)(self, tag, key, expires_at)
    }
}

impl DynDecoder<'_> {
    /// Reads a string that contains an entire collection, in the compact encoding that `tag` specifies.
    pub(super) fn read_compact_elements(&mut self, tag: u8) -> Result<Vec<Element<'_>>> {
        use tag::*;
        let (parse, error_message): (ParseFn, _) = match tag {
            HASH_ZIPMAP => (compact::parse_zipmap, "invalid zipmap"),
            SET_INTSET => (compact::parse_intset, "invalid intset"),
            LIST_ZIPLIST | LIST_OF_ZIPLISTS | ZSET_ZIPLIST | HASH_ZIPLIST => {
                (compact::parse_ziplist, "invalid ziplist")
            }
            _ => (listpack::parse, "invalid listpack"),
        };
        self.input.read_string(&mut self.value_buffer)?;
        parse(&self.value_buffer).ok_or(RdbErrorKind::Malformed(error_message))
    }
}

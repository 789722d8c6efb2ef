//! The RDB encoding of module data: the module type ID, then each item preceded by its opcode, then a zero opcode.

use std::io::{self, BufRead};

use super::{ModuleTypeId, SerializedItem, SerializedModuleValue};
use crate::rdb::{DynOutput, RdbErrorKind, RdbInput, Result, ensure_valid, tag};
use crate::store::codec::{DynDecoder, RdbCodec, TaggedCodec, find_module_format_codec};
use crate::store::{Entry, Millis};

const END_OPCODE: u64 = 0;
/// Redis reads this opcode, but saves signed integers with `UNSIGNED_OPCODE`.
const SIGNED_OPCODE: u64 = 1;
const UNSIGNED_OPCODE: u64 = 2;
const FLOAT_OPCODE: u64 = 3;
const DOUBLE_OPCODE: u64 = 4;
const STRING_OPCODE: u64 = 5;

pub(super) const CODEC: RdbCodec = RdbCodec::Tagged(TaggedCodec {
    tags: &[tag::MODULE, tag::MODULE_PRERELEASE],
    valkey_tags: &[],
    read: read_entry,
    select_tag: |_, _| tag::MODULE,
    write: write_value,
});

fn write_value(out: &mut DynOutput, _tag: u8, entry: &Entry) -> io::Result<()> {
    // A caller that knows the database index has already serialized the value.
    SerializedModuleValue::from_entry(&entry.to_serializable(0)).write_rdb(out)
}

/// Reads a value of a type that a loaded module has registered, or else of a built-in type with that name.
fn read_entry(decoder: &mut DynDecoder, tag: u8, key: &[u8], expires_at: Option<Millis>) -> Result<Entry> {
    let id = ModuleTypeId(decoder.input.read_length()?);
    let build_error = || RdbErrorKind::Unsupported(format!("a value of the module type {}", id.name()));
    if tag == tag::MODULE_PRERELEASE {
        return Err(build_error());
    }
    if (decoder.is_module_type_registered)(id) {
        let serialized_value = SerializedModuleValue::read_rdb(decoder, id)?;
        return Ok(Entry::with_object(key, Box::new(serialized_value), expires_at));
    }
    let codec = find_module_format_codec(id).ok_or_else(build_error)?;
    let object = (codec.read)(decoder, id.version())?;
    ensure_valid(decoder.input.read_length()? == END_OPCODE, "module data after the end of the value")?;
    Ok(Entry::with_object(key, object, expires_at))
}

impl SerializedModuleValue {
    /// Writes the module type ID and the items.
    pub fn write_rdb(&self, out: &mut DynOutput) -> io::Result<()> {
        write_module_data(out, self.id, |out| self.iter().try_for_each(|item| write_item(out, item)))
    }

    /// Reads the items that follow the module type ID.
    pub fn read_rdb(decoder: &mut DynDecoder, id: ModuleTypeId) -> Result<Self> {
        let mut serialized_value = Self::new(id);
        while let Some(item) = read_item(&mut decoder.input, &mut decoder.value_buffer)? {
            serialized_value.push(item);
        }
        Ok(serialized_value)
    }
}

/// Writes `id`, the items that `write_items` produces, and the end opcode.
pub fn write_module_data(
    out: &mut DynOutput,
    id: ModuleTypeId,
    write_items: impl FnOnce(&mut DynOutput) -> io::Result<()>,
) -> io::Result<()> {
    out.write_length(id.0);
    write_items(out)?;
    out.write_bytes(&[END_OPCODE as u8])
}

/// Writes one item of module data.
pub fn write_item(out: &mut DynOutput, item: SerializedItem) -> io::Result<()> {
    match item {
        SerializedItem::Integer(number) => {
            out.write_bytes(&[UNSIGNED_OPCODE as u8])?;
            out.write_length(number);
            Ok(())
        }
        SerializedItem::Float(number) => {
            out.write_length(FLOAT_OPCODE);
            out.write_bytes(&number.to_le_bytes())
        }
        SerializedItem::Double(number) => {
            out.write_length(DOUBLE_OPCODE);
            out.write_bytes(&number.to_le_bytes())
        }
        SerializedItem::String(string) => {
            out.write_length(STRING_OPCODE);
            out.write_string(string)
        }
    }
}

/// Reads one item of module data, or returns `None` at the end opcode. A string is stored in `buffer`.
pub fn read_item<'a>(
    input: &mut RdbInput<dyn BufRead + '_>,
    buffer: &'a mut Vec<u8>,
) -> Result<Option<SerializedItem<'a>>> {
    Ok(Some(match input.read_length()? {
        END_OPCODE => return Ok(None),
        SIGNED_OPCODE | UNSIGNED_OPCODE => SerializedItem::Integer(input.read_length()?),
        FLOAT_OPCODE => SerializedItem::Float(f32::from_le_bytes(input.read_array()?)),
        DOUBLE_OPCODE => SerializedItem::Double(f64::from_le_bytes(input.read_array()?)),
        STRING_OPCODE => input.read_string(buffer).map(|()| SerializedItem::String(buffer))?,
        _ => return Err(RdbErrorKind::Malformed("unknown module data opcode")),
    }))
}

//! The metadata that Redis modules attach to keys. It precedes the type tag, in files and in DUMP payloads.
//!
//! No module can register a metadata class in ternkv. As in a Redis server without the module, the metadata is skipped
//! if its class permits that.

use crate::rdb::{RdbErrorKind, Result};
use crate::store::DynDecoder;
use crate::store::module_value::{ModuleTypeId, SerializedModuleValue};

/// A class is 32 bits: a name of four characters in the top 24, a version, and flags.
const CLASS_NAME_SHIFT: u32 = 8;
const CLASS_NAME_LEN: usize = 4;
const ALLOW_IGNORE_FLAG: u32 = 1;
/// The position of the name in a [`ModuleTypeId`], whose characters have the same encoding.
const TYPE_NAME_SHIFT: u32 = 10;

/// Skips the record whose opcode has just been read.
pub fn skip_key_metadata(decoder: &mut DynDecoder) -> Result {
    for _ in 0..decoder.input.read_length()? {
        let class = u32::from_le_bytes(decoder.input.read_array()?);
        let id = ModuleTypeId(u64::from(class >> CLASS_NAME_SHIFT) << TYPE_NAME_SHIFT);
        if class & ALLOW_IGNORE_FLAG == 0 {
            let padded_name = id.name();
            let name = &padded_name[padded_name.len() - CLASS_NAME_LEN..];
            return Err(RdbErrorKind::Unsupported(format!("module key metadata of the class {name}")));
        }
        SerializedModuleValue::read_rdb(decoder, id)?;
    }
    Ok(())
}

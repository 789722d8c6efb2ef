//! RDB aux fields: the metadata at the start of a snapshot.

/// The aux field with the snapshot's Unix time in milliseconds. Only ternkv writes it.
pub const SNAPSHOT_TIME_AUX_FIELD: &str = "ternkv-time";
/// The aux field that is "1" in an AOF base file, and "0" in an RDB file.
pub(super) const AOF_BASE_AUX_FIELD: &str = "aof-base";

/// RDB aux fields, as (name, value) pairs.
pub type AuxFields = Vec<(String, String)>;

/// Returns the value of the aux field `name`.
pub fn find_aux_field<'a>(aux_fields: &'a AuxFields, name: &str) -> Option<&'a str> {
    aux_fields.iter().find(|(field_name, _)| field_name == name).map(|(_, value)| value.as_str())
}

pub fn decode_aux_field(name: &[u8], value: &[u8]) -> (String, String) {
    (String::from_utf8_lossy(name).into_owned(), String::from_utf8_lossy(value).into_owned())
}

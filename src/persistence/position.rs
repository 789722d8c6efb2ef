//! The replication ID and offset of persisted data, which allow a partial resync after a restart.

use std::fmt;

use super::aux_fields::{AuxFields, find_aux_field};

/// The name of the aux field that stores the replication ID.
pub(super) const REPL_ID_AUX_FIELD: &str = "repl-id";
const ANNOTATION_PREFIX: &str = "#ternkv-position ";

/// A replication ID: 40 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplicationId(pub [u8; 40]);

impl ReplicationId {
    /// Returns `None` unless `text` is exactly 40 hexadecimal digits.
    pub fn parse(text: &str) -> Option<Self> {
        Some(Self(text.as_bytes().try_into().ok()?)).filter(|id| id.0.iter().all(u8::is_ascii_hexdigit))
    }
}

impl fmt::Display for ReplicationId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.escape_ascii().fmt(formatter)
    }
}

/// An offset in a replication stream, and the database selected at that offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplicationPosition {
    pub id: ReplicationId,
    pub offset: u64,
    pub db: usize,
}

impl ReplicationPosition {
    const AUX_FIELD_NAMES: [&str; 3] = [REPL_ID_AUX_FIELD, "repl-offset", "repl-stream-db"];

    fn to_strings(self) -> [String; 3] {
        [self.id.to_string(), self.offset.to_string(), self.db.to_string()]
    }

    fn from_strings([id, offset, db]: [Option<&str>; 3]) -> Option<Self> {
        let offset = offset?.parse::<i64>().ok()?.try_into().ok()?;
        Some(Self { id: ReplicationId::parse(id?)?, offset, db: db?.parse().ok()? })
    }

    /// Returns the position as RDB aux fields, with Redis's field names.
    pub fn to_aux_fields(self) -> impl Iterator<Item = (String, String)> {
        Self::AUX_FIELD_NAMES.map(String::from).into_iter().zip(self.to_strings())
    }

    pub(super) fn from_aux_fields(aux_fields: &AuxFields) -> Option<Self> {
        Self::from_strings(Self::AUX_FIELD_NAMES.map(|name| find_aux_field(aux_fields, name)))
    }

    /// Returns the position as an annotation for the end of an AOF. It has no CR, so the end of a command cannot be
    /// mistaken for it.
    pub(super) fn to_aof_annotation(self) -> String {
        format!("{ANNOTATION_PREFIX}{}\n", self.to_strings().join(" "))
    }

    /// Parses the position annotation at the end of `commands`, which contains only complete commands.
    pub(super) fn from_trailing_annotation(commands: &[u8]) -> Option<Self> {
        let text = commands.strip_suffix(b"\n").filter(|text| !text.ends_with(b"\r"))?;
        let line = str::from_utf8(&text[memchr::memrchr(b'#', text)?..]).ok()?;
        let mut values = line.strip_prefix(ANNOTATION_PREFIX)?.split(' ');
        Self::from_strings([(); 3].map(|()| values.next()))
    }
}

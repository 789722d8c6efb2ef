//! The AOF manifest: one line per file, such as `file appendonly.aof.1.base.rdb seq 1 type b`.

use crate::protocol::quoting;

/// The `type` field of a manifest entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AofFileType {
    /// A point-in-time snapshot of the dataset.
    Base,
    /// The commands executed after the base file was created.
    Incremental,
    /// Replaced by a rewrite, and pending deletion.
    History,
}

impl AofFileType {
    /// Returns the part of a new file's name that follows the sequence number.
    pub fn get_file_suffix(self) -> &'static str {
        if self == Self::Base { "base.rdb" } else { "incr.aof" }
    }
}

const FILE_TYPE_CODES: [(AofFileType, &str); 3] =
    [(AofFileType::Base, "b"), (AofFileType::Incremental, "i"), (AofFileType::History, "h")];

/// The state of an incremental file, derived from the `startoffset` and `endoffset` fields that Redis 8 writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AppendState {
    Unknown,
    /// The server was killed, or is still running.
    Open,
    /// The server shut down, or disabled the AOF.
    Closed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ManifestEntry {
    pub name: String,
    pub sequence: u64,
    pub file_type: AofFileType,
    pub append_state: AppendState,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Manifest(pub Vec<ManifestEntry>);

impl Manifest {
    /// Returns the manifest of a base file and an incremental file, whose names have `file_prefix` and `sequence`.
    pub fn for_sequence(file_prefix: &str, sequence: u64) -> Self {
        let build_entry = |file_type: AofFileType| ManifestEntry {
            name: format!("{file_prefix}.{sequence}.{}", file_type.get_file_suffix()),
            sequence,
            file_type,
            append_state: AppendState::Unknown,
        };
        Self(vec![build_entry(AofFileType::Base), build_entry(AofFileType::Incremental)])
    }

    /// Returns the name of the manifest of the AOF with `file_prefix`.
    pub fn get_file_name(file_prefix: &str) -> String {
        format!("{file_prefix}.manifest")
    }

    pub fn parse(text: &[u8]) -> Result<Self, String> {
        let mut entries: Vec<ManifestEntry> = Vec::new();
        let lines = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).split(|&byte| byte == b'\n');
        for (index, line) in lines.map(<[u8]>::trim_ascii).enumerate() {
            if line.is_empty() || line[0] == b'#' {
                continue;
            }
            let entry = parse_line(line).and_then(|entry| {
                match entries.iter().rfind(|previous_entry| previous_entry.file_type == entry.file_type) {
                    Some(_) if entry.file_type == AofFileType::Base => Err("duplicate base file"),
                    Some(previous_entry)
                        if entry.file_type == AofFileType::Incremental && previous_entry.sequence >= entry.sequence =>
                    {
                        Err("sequence numbers are not increasing")
                    }
                    _ => Ok(entry),
                }
            });
            entries.push(entry.map_err(|reason| format!("line {}: {reason}", index + 1))?);
        }
        let manifest = Self(entries);
        if manifest.files_in_load_order().count() == 0 { Err("no files listed".to_owned()) } else { Ok(manifest) }
    }

    /// Returns the base file, followed by the incremental files.
    pub fn files_in_load_order(&self) -> impl Iterator<Item = &ManifestEntry> {
        let entries_of_type = |file_type| self.0.iter().filter(move |entry| entry.file_type == file_type);
        entries_of_type(AofFileType::Base).chain(entries_of_type(AofFileType::Incremental))
    }

    pub fn to_text(&self) -> String {
        let mut text = String::new();
        for ManifestEntry { name, sequence, file_type, .. } in &self.0 {
            text += "file ";
            if name.bytes().all(|byte| byte.is_ascii_graphic() && !b"\"'\\".contains(&byte)) {
                text += name;
            } else {
                quoting::append_quoted(name.as_bytes(), &mut text);
            }
            let (_, code) = FILE_TYPE_CODES
                .iter()
                .find(|(candidate, _)| candidate == file_type)
                .expect("every file type has a code");
            text += &format!(" seq {sequence} type {code}\n");
        }
        text
    }
}

/// Parses one manifest line, ignoring unknown fields.
fn parse_line(line: &[u8]) -> Result<ManifestEntry, &'static str> {
    let tokens = quoting::split_args(line)?;
    let (pairs, []) = tokens.as_chunks::<2>() else { return Err("missing field value") };
    let get_field = |name: &str| {
        let [_, value] = pairs.iter().find(|[field_name, _]| field_name.eq_ignore_ascii_case(name.as_bytes()))?;
        str::from_utf8(value).ok()
    };
    let name =
        get_field("file").filter(|name| crate::config::is_file_name(name)).ok_or("missing or invalid file name")?;
    let sequence = get_field("seq").and_then(|text| text.parse().ok()).ok_or("missing or invalid sequence number")?;
    let file_type =
        get_field("type").and_then(|text| FILE_TYPE_CODES.iter().find(|(_, code)| text.eq_ignore_ascii_case(code)));
    let append_state = match (get_field("startoffset"), get_field("endoffset")) {
        (_, Some(_)) => AppendState::Closed,
        (Some(_), None) => AppendState::Open,
        (None, None) => AppendState::Unknown,
    };
    Ok(ManifestEntry {
        name: name.to_owned(),
        sequence,
        file_type: file_type.ok_or("missing or unknown file type")?.0,
        append_state,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn manifest_round_trips_any_file_name_and_tolerates_manual_edits() {
        let build_entry = |name: &str, file_type| ManifestEntry {
            name: name.to_owned(),
            sequence: 2,
            file_type,
            append_state: AppendState::Unknown,
        };
        let manifest = Manifest(vec![
            build_entry("a \"b\"\né", AofFileType::Base),
            build_entry("plain", AofFileType::Incremental),
        ]);
        assert_eq!(Manifest::parse(manifest.to_text().as_bytes()).unwrap(), manifest);
        let edited_text =
            format!("\u{feff}# mine\r\n\r\n{}", manifest.to_text().replace("type i\n", "TYPE I unknown 7\r"));
        assert_eq!(Manifest::parse(edited_text.as_bytes()).unwrap(), manifest);
    }

    #[test]
    fn parse_error_reports_line_number_and_reason() {
        for (text, reason) in [
            ("", "no files listed"),
            ("file ../a seq 1 type b", "line 1: missing or invalid file name"),
            ("file a seq 1 type", "line 1: missing field value"),
            ("file a seq -1 type b", "line 1: missing or invalid sequence number"),
            ("file a seq 1 type b\nfile b seq 2 type b", "line 2: duplicate base file"),
            ("file a seq 2 type i\nfile b seq 2 type i", "line 2: sequence numbers are not increasing"),
        ] {
            assert_eq!(Manifest::parse(text.as_bytes()).unwrap_err(), reason);
        }
    }
}

//! The value of `preload-file`: a file that startup loads instead of the files in `dir`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::byte_codec::ByteCodec;

const AOF_PREFIX: &[u8] = b"aof:";
const RDB_PREFIX: &[u8] = b"rdb:";

/// A file to load, and its format.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PreloadFile {
    pub path: PathBuf,
    /// True for an AOF manifest or a single AOF file, false for an RDB file.
    pub is_aof: bool,
}

/// The codec for `aof:PATH` and `rdb:PATH`. An empty value means no file.
pub(super) struct PreloadFileCodec;

impl ByteCodec<Option<PreloadFile>> for PreloadFileCodec {
    fn parse_value(&self, value: &[u8]) -> Result<Option<PreloadFile>, String> {
        let (is_aof, path_bytes) = match value.split_at_checked(AOF_PREFIX.len()) {
            _ if value.is_empty() => return Ok(None),
            Some((prefix @ (AOF_PREFIX | RDB_PREFIX), path @ [b'/', ..])) => (prefix == AOF_PREFIX, path),
            _ => return Err("argument must be in the format '[aof|rdb]:[filename]'".to_owned()),
        };
        if path_bytes[1..].split(|&byte| byte == b'/').any(|component| matches!(component, b"" | b"." | b"..")) {
            return Err("preload-file path must be a normalized absolute file path".to_owned());
        }
        let path = PathBuf::from(OsStr::from_bytes(path_bytes));
        match path.extension().unwrap_or_default().as_bytes() {
            b"" => Err("preload-file must end with an extension".to_owned()),
            extension if is_aof && !matches!(extension, b"aof" | b"manifest") => {
                Err("an aof: path must end with .aof or .manifest".to_owned())
            }
            _ => Ok(Some(PreloadFile { path, is_aof })),
        }
    }

    fn format_value(&self, value: &Option<PreloadFile>) -> Vec<u8> {
        let Some(PreloadFile { path, is_aof }) = value else { return Vec::new() };
        [if *is_aof { AOF_PREFIX } else { RDB_PREFIX }, path.as_os_str().as_bytes()].concat()
    }

    fn document_values(&self) -> String {
        "`aof:PATH` or `rdb:PATH`, with an absolute path".to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn value_requires_a_format_prefix_and_a_normalized_path_with_an_extension() {
        for value in ["", "rdb:/a/b.dump", "aof:/a.aof", "aof:/a/b.aof.manifest"] {
            let preload_file = PreloadFileCodec.parse_value(value.as_bytes()).unwrap();
            assert_eq!(PreloadFileCodec.format_value(&preload_file), value.as_bytes());
        }
        for (values, expected_error) in [
            (&["rdb", "/a.rdb", "rdb:a.rdb", "RDB:/a.rdb"][..], "in the format"),
            (&["rdb:/", "rdb://a.rdb", "rdb:/a/./b.rdb", "rdb:/../b.rdb", "rdb:/a.rdb/"], "normalized"),
            (&["rdb:/a", "aof:/a.b/c", "rdb:/a."], "end with an extension"),
            (&["aof:/a.rdb"], ".aof or .manifest"),
        ] {
            for value in values {
                let error = PreloadFileCodec.parse_value(value.as_bytes()).unwrap_err();
                assert!(error.contains(expected_error), "{value}: {error}");
            }
        }
    }
}

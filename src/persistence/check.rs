//! `ternkv check`: offline verification of RDB and AOF files.

use std::io::BufReader;
use std::path::Path;
use std::sync::Arc;

use super::aof::reader::{read_commands, starts_with_snapshot};
use super::aof::{AofDirectory, resolve_file_paths};
use super::disk::{Disk, SystemDisk};
use super::loading::READ_BUFFER_BYTES;
use super::rdb::{RdbReader, RdbRecord};
use super::source_selection;
use crate::config::Config;
use crate::store::EncodingLimits;

/// Verifies an RDB file, an AOF file, or every file that a manifest lists. Returns one line per file, or the first
/// error.
pub fn check_path(path: &Path) -> Result<String, String> {
    let paths = resolve_file_paths(&SystemDisk, path).map_err(|error| error.to_string())?;
    let check_and_summarize = |path: &Path| {
        let source = SystemDisk.open_for_read(path).map_err(|error| error.to_string())?;
        match check_file(BufReader::with_capacity(READ_BUFFER_BYTES, source)) {
            Ok((key_count, command_bytes)) => {
                Ok(format!("{path:?} is valid: {key_count} keys, and {command_bytes} bytes of commands"))
            }
            Err(reason) => Err(format!("{path:?}: {reason}")),
        }
    };
    Ok(paths.iter().map(|path| check_and_summarize(path)).collect::<Result<Vec<_>, _>>()?.join("\n"))
}

/// Returns the error that startup with `config` would report before loading any file. Modifies and locks nothing.
pub fn check_data_files(config: &Config) -> Result<(), String> {
    let disk: Arc<dyn Disk> = Arc::new(SystemDisk);
    source_selection::choose_load_plan(&AofDirectory::new(&disk, config, &Arc::default()), config)
        .map(drop)
        .map_err(|error| error.to_string())
}

fn check_file(mut source: impl std::io::BufRead) -> Result<(u64, u64), String> {
    let (mut key_count, mut offset) = (0, 0);
    if starts_with_snapshot(&mut source)? {
        let reader = RdbReader::new(&mut source, EncodingLimits::from_config(&Config::default()), true);
        let mut reader = reader.map_err(|error| error.to_string())?;
        for record in &mut reader {
            key_count += u64::from(matches!(record.map_err(|error| error.to_string())?, RdbRecord::Key { .. }));
        }
        offset = reader.get_source_offset();
    }
    let commands_end = read_commands(source, offset, |_, _| Ok(()))?;
    if commands_end.is_truncated {
        return Err(format!(
            "truncated after offset {}. If this is the last file of an AOF, startup removes the incomplete tail",
            commands_end.offset
        ));
    }
    Ok((key_count, commands_end.offset - offset))
}

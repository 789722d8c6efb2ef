//! Reads the commands of an AOF file, in chunks that contain only complete commands and transactions.

use std::io::{BufRead, Read};

use crate::engine::CommandBoundaryScanner;
use crate::rdb::VALKEY_COMPRESSED_MAGIC;

const CHUNK_BYTES: usize = 128 * 1024;

/// The end of the valid commands in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EndOfCommands {
    /// The offset after the last complete command or transaction.
    pub offset: u64,
    /// True if `offset` is followed by an incomplete command, by the zero bytes that a power loss can leave, or by
    /// both.
    pub is_truncated: bool,
}

/// Returns true if `source` starts with an RDB preamble.
pub fn starts_with_snapshot(source: &mut impl BufRead) -> Result<bool, String> {
    let first_bytes = source.fill_buf().map_err(|error| error.to_string())?;
    Ok([&b"REDIS"[..], b"VALKEY", VALKEY_COMPRESSED_MAGIC].iter().any(|magic| first_bytes.starts_with(magic)))
}

/// Reads `source` to its end, starting at file position `offset`, and calls `on_chunk` with the offset and bytes of
/// each chunk.
pub fn read_commands(
    mut source: impl Read,
    mut offset: u64,
    mut on_chunk: impl FnMut(u64, Vec<u8>) -> Result<(), String>,
) -> Result<EndOfCommands, String> {
    let mut read_next_chunk = |buffer: &mut Vec<u8>| {
        buffer.reserve(CHUNK_BYTES);
        source.by_ref().take(CHUNK_BYTES as u64).read_to_end(buffer).map_err(|error| error.to_string())
    };
    let (mut buffer, mut scanner) = (Vec::new(), CommandBoundaryScanner::default());
    while read_next_chunk(&mut buffer)? > 0 {
        let (complete_len, corruption) = scanner.scan_complete_prefix(&buffer);
        if complete_len > 0 {
            let rest = buffer.split_off(complete_len);
            on_chunk(offset, std::mem::replace(&mut buffer, rest))?;
            offset += complete_len as u64;
        }
        let Some((error_offset, reason)) = corruption else { continue };
        let build_corruption_error =
            || Err(format!("corrupt data: {reason}, in the command at offset {}", offset + error_offset as u64));
        let len_without_zeros = buffer.iter().rposition(|&byte| byte != 0).map_or(0, |last_index| last_index + 1);
        if CommandBoundaryScanner::default().scan_complete_prefix(&buffer[..len_without_zeros]).1.is_some() {
            return build_corruption_error();
        }
        loop {
            buffer.clear();
            match read_next_chunk(&mut buffer)? {
                0 => return Ok(EndOfCommands { offset, is_truncated: true }),
                _ if buffer.iter().any(|&byte| byte != 0) => return build_corruption_error(),
                _ => {}
            }
        }
    }
    Ok(EndOfCommands { offset, is_truncated: !buffer.is_empty() })
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE_RECORDS: [&str; 3] = [
        "*2\r\n$3\r\nDEL\r\n$1\r\na\r\n",
        "#TS:17\r\n",
        "*1\r\n$5\r\nmulti\r\n#TS:18\r\n*2\r\n$3\r\nDEL\r\n$4\r\nEXEC\r\n*1\r\n$4\r\nEXEC\r\n",
    ];

    fn read_all_commands(file: &[u8]) -> Result<(EndOfCommands, Vec<u8>), String> {
        let mut chunks = Vec::new();
        let end = read_commands(file, 0, |offset, chunk| {
            assert_eq!(offset, chunks.len() as u64);
            chunks.extend(chunk);
            Ok(())
        });
        end.map(|end| (end, chunks))
    }

    #[test]
    fn truncated_file_yields_complete_commands_with_or_without_zero_padding() {
        let file = SAMPLE_RECORDS.concat();
        for (len, zero_count) in
            (0..=file.len()).flat_map(|len| [0, 1, 9, 2 * CHUNK_BYTES].map(|zero_count| (len, zero_count)))
        {
            let complete_prefix = (0..=3)
                .map(|count| SAMPLE_RECORDS[..count].concat())
                .rfind(|complete_prefix| complete_prefix.len() <= len)
                .unwrap();
            let expected_end = EndOfCommands {
                offset: complete_prefix.len() as u64,
                is_truncated: complete_prefix.len() < len + zero_count,
            };
            assert_eq!(
                read_all_commands(&[&file.as_bytes()[..len], &vec![0; zero_count]].concat()),
                Ok((expected_end, complete_prefix.into()))
            );
        }
    }

    #[test]
    fn commands_can_span_read_chunks() {
        let large_command = format!("*2\r\n$3\r\nDEL\r\n${}\r\n{}\r\n", 3 * CHUNK_BYTES, "x".repeat(3 * CHUNK_BYTES));
        let file = SAMPLE_RECORDS.concat().repeat(3000) + &large_command + SAMPLE_RECORDS[2];
        assert_eq!(
            read_all_commands(file.as_bytes()),
            Ok((EndOfCommands { offset: file.len() as u64, is_truncated: false }, file.into()))
        );
    }

    #[test]
    fn corruption_before_end_of_file_is_reported_with_offset() {
        for invalid_record in ["\0\0\0", "SET a b\r\n", "*1\r\n$2\r\nDEL\r\n", "*0\r\n", "*1\r\n$4\r\nEXEC\r\n"] {
            let error = read_all_commands([SAMPLE_RECORDS[0], invalid_record, SAMPLE_RECORDS[0]].concat().as_bytes())
                .unwrap_err();
            assert!(error.ends_with("at offset 20"), "{error}");
        }
    }
}

//! Request parsing: frames (RESP arrays of bulk strings) and inline commands (lines of space-separated arguments).
//!
//! The parser does not copy or allocate. It reports the byte range of each argument, and its progress in an incomplete
//! frame.

use std::fmt;
use std::ops::Range;

use super::number::parse_i64;
use super::{encode_command, quoting};

/// The maximum length of an inline command or of a length header line.
const MAX_LINE_BYTES: usize = 64 * 1024;
/// Offsets within a frame are stored in 32 bits.
const MAX_FRAME_BYTES: usize = u32::MAX as usize;
const MAX_ARGUMENTS: i64 = i32::MAX as i64;
const MAX_UNAUTHENTICATED_ARGUMENTS: i64 = 10;
const MAX_UNAUTHENTICATED_BULK_BYTES: i64 = 16 * 1024;

/// The size limits for a client's requests.
#[derive(Clone, Copy, Debug)]
pub struct RequestLimits {
    /// The maximum length of one argument.
    pub max_bulk_bytes: u64,
    /// If false, the lower pre-authentication limits apply.
    pub is_authenticated: bool,
}

/// An error that ends the parsing of a connection's input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProtocolError {
    /// This byte was found instead of the `$` that starts an argument.
    ExpectedBulk(u8),
    /// Any other error, with Redis's message.
    Other(&'static str),
}

impl fmt::Display for ProtocolError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::ExpectedBulk(byte) => write!(formatter, "Protocol error: expected '$', got '{}'", char::from(byte)),
            Self::Other(reason) => write!(formatter, "Protocol error: {reason}"),
        }
    }
}

use ProtocolError::Other;

/// Parser state for an incomplete frame, so that a large frame is not rescanned after every read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ParseProgress {
    /// The offset of the next argument; zero until the array header is parsed.
    offset: u32,
    /// The number of arguments not yet validated.
    remaining_args: u32,
    /// A lower bound on the frame length.
    pub min_frame_bytes: u32,
}

/// Parses the frame at the start of `input`, whose first byte is `*`, and returns its length if it is complete.
///
/// For a complete frame, calls `on_argument` with the byte range of each argument; a frame may have none. For an
/// incomplete frame, the caller must pass the same `progress` again with more input.
#[inline]
pub fn parse_frame(
    input: &[u8],
    limits: RequestLimits,
    progress: &mut ParseProgress,
    on_argument: impl FnMut(Range<usize>),
) -> Result<Option<usize>, ProtocolError> {
    let len = validate_frame(input, limits, progress)?;
    len.inspect(|&len| _ = parse_frame_fast_path(&input[..len], limits, on_argument));
    Ok(len)
}

/// Fast path for a valid, complete, non-empty frame: calls `on_argument` with the byte range of each argument and
/// returns the frame length. Returns `None` for any other input; [`parse_frame`] determines the reason.
#[inline(always)]
pub fn parse_frame_fast_path(
    input: &[u8],
    limits: RequestLimits,
    mut on_argument: impl FnMut(Range<usize>),
) -> Option<usize> {
    let (max_arguments, max_bulk_bytes) = match limits.is_authenticated {
        true => (MAX_ARGUMENTS as usize, limits.max_bulk_bytes as usize),
        false => (
            MAX_UNAUTHENTICATED_ARGUMENTS as usize,
            limits.max_bulk_bytes.min(MAX_UNAUTHENTICATED_BULK_BYTES as u64) as usize,
        ),
    };
    let (arg_count, mut offset) =
        parse_length(input, 0, b'*').filter(|(arg_count, _)| (1..=max_arguments).contains(arg_count))?;
    for _ in 0..arg_count {
        let (len, start) = parse_length(input, offset, b'$')?;
        offset = start + len + 2;
        if len > max_bulk_bytes || input.get(offset - 2..offset)? != b"\r\n" {
            return None;
        }
        on_argument(start..offset - 2);
    }
    (offset <= MAX_FRAME_BYTES).then_some(offset)
}

/// Parses the header line at `offset`, such as `$12\r\n`. Returns the length and the offset after the line.
#[inline(always)]
fn parse_length(input: &[u8], offset: usize, type_byte: u8) -> Option<(usize, usize)> {
    let to_digit = |byte: u8| usize::from(byte - b'0');
    // In a complete frame, at least one byte follows every header line.
    match *input.get(offset..offset + 5)? {
        [first_byte, ..] if first_byte != type_byte => None,
        [_, ones @ b'0'..=b'9', b'\r', b'\n', _] => Some((to_digit(ones), offset + 4)),
        [_, tens @ b'1'..=b'9', ones @ b'0'..=b'9', b'\r', b'\n'] => {
            Some((to_digit(tens) * 10 + to_digit(ones), offset + 5))
        }
        _ => parse_long_length(input, offset),
    }
}

#[inline(never)]
fn parse_long_length(input: &[u8], offset: usize) -> Option<(usize, usize)> {
    let digits = &input[offset + 1..];
    let digits = &digits[..digits.iter().take(11).position(|&byte| byte == b'\r')?];
    let end = offset + digits.len() + 3;
    (input.get(end - 1) == Some(&b'\n')).then_some((usize::try_from(parse_i64(digits)?).ok()?, end))
}

/// Validates a frame, resuming at `progress`. Returns its length if it is complete.
fn validate_frame(
    input: &[u8],
    limits: RequestLimits,
    progress: &mut ParseProgress,
) -> Result<Option<usize>, ProtocolError> {
    const INVALID_COUNT: ProtocolError = Other("invalid multibulk length");
    const INVALID_LENGTH: ProtocolError = Other("invalid bulk length");
    let ParseProgress { offset, mut remaining_args, .. } = std::mem::take(progress);
    let mut offset = offset as usize;
    if offset == 0 {
        let Some((arg_count, line_len)) = parse_number_line(input, INVALID_COUNT, "too big mbulk count string")? else {
            return Ok(None);
        };
        if arg_count > MAX_ARGUMENTS {
            return Err(INVALID_COUNT);
        } else if arg_count > MAX_UNAUTHENTICATED_ARGUMENTS && !limits.is_authenticated {
            return Err(Other("unauthenticated multibulk length"));
        }
        (offset, remaining_args) = (line_len, arg_count.max(0) as u32);
    }
    while remaining_args > 0 {
        let mut save_progress = |min_frame_bytes: usize| {
            *progress =
                ParseProgress { offset: offset as u32, remaining_args, min_frame_bytes: min_frame_bytes as u32 };
            Ok(None)
        };
        let rest = &input[offset..];
        if let Some(&unexpected_byte) = rest.first().filter(|&&byte| byte != b'$') {
            return Err(ProtocolError::ExpectedBulk(unexpected_byte));
        }
        let Some((len, line_len)) = parse_number_line(rest, INVALID_LENGTH, "too big bulk count string")? else {
            return save_progress(offset);
        };
        if len as u64 > limits.max_bulk_bytes.min(MAX_FRAME_BYTES as u64)
            || offset + line_len + len as usize + 2 > MAX_FRAME_BYTES
        {
            return Err(INVALID_LENGTH);
        } else if len > MAX_UNAUTHENTICATED_BULK_BYTES && !limits.is_authenticated {
            return Err(Other("unauthenticated bulk length"));
        }
        let end = offset + line_len + len as usize;
        match input.get(end..end + 2) {
            None => return save_progress(end + 2),
            Some(b"\r\n") => {}
            Some(_) => return Err(Other("invalid CRLF in request")),
        }
        (offset, remaining_args) = (end + 2, remaining_args - 1);
    }
    Ok(Some(offset))
}

/// Parses a header line such as `$12\r\n`. Returns the number and the line length.
fn parse_number_line(
    input: &[u8],
    invalid_error: ProtocolError,
    too_long_message: &'static str,
) -> Result<Option<(i64, usize)>, ProtocolError> {
    match memchr::memchr(b'\r', input).map(|end| (end, input.get(end + 1))) {
        Some((end, Some(b'\n'))) => {
            parse_i64(&input[1..end]).map(|number| Some((number, end + 2))).ok_or(invalid_error)
        }
        Some((_, Some(_))) => Err(invalid_error),
        None if input.len() > MAX_LINE_BYTES => Err(Other(too_long_message)),
        _ => Ok(None),
    }
}

/// Converts the inline command at the start of `input` to a frame and appends it to `frame`. Returns the line length if
/// the line is complete.
pub fn transcode_inline(input: &[u8], frame: &mut Vec<u8>) -> Result<Option<usize>, ProtocolError> {
    let Some(end) = memchr::memchr(b'\n', &input[..input.len().min(MAX_LINE_BYTES + 1)]) else {
        return if input.len() > MAX_LINE_BYTES { Err(Other("too big inline request")) } else { Ok(None) };
    };
    encode_command(frame, quoting::split_args(&input[..end]).map_err(|_| Other("unbalanced quotes in request"))?);
    Ok(Some(end + 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    const AUTHENTICATED_LIMITS: RequestLimits = RequestLimits { max_bulk_bytes: 1000, is_authenticated: true };

    fn get_parse_error(input: &[u8], limits: RequestLimits) -> String {
        parse_frame(input, limits, &mut ParseProgress::default(), |_| {}).unwrap_err().to_string()
    }

    #[test]
    fn frame_parses_identically_at_any_split_offset() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let generate_arg =
                |rng: &mut fastrand::Rng| (0..rng.usize(..130)).map(|_| b"\r\n$*1"[rng.usize(..5)]).collect();
            let args: Vec<Vec<u8>> = (0..rng.usize(..14)).map(|_| generate_arg(&mut rng)).collect();
            let mut frame = Vec::new();
            encode_command(&mut frame, &args);
            let (mut progress, mut prefix_len) = (ParseProgress::default(), 1);
            while prefix_len < frame.len() {
                assert_eq!(parse_frame(&frame[..prefix_len], AUTHENTICATED_LIMITS, &mut progress, |_| {}), Ok(None));
                assert!(progress.min_frame_bytes as usize <= frame.len());
                prefix_len += rng.usize(1..20);
            }
            let mut parsed_args = Vec::new();
            let parse_result = parse_frame(&frame, AUTHENTICATED_LIMITS, &mut progress, |range| {
                parsed_args.push(frame[range].to_vec())
            });
            assert_eq!((parse_result, parsed_args, progress), (Ok(Some(frame.len())), args, ParseProgress::default()));
        }
    }

    #[test]
    fn malformed_frames_return_specific_errors() {
        for (input, reason) in [
            (&b"*x\r\n"[..], "invalid multibulk length"),
            (b"*3000000000\r\n", "invalid multibulk length"),
            (b"*1\r\n:1\r\n", "expected '$', got ':'"),
            (b"*1\r\n$-1\r\n", "invalid bulk length"),
            (b"*1\r\n$01\r\n", "invalid bulk length"),
            (b"*1\r\n$1001\r\n", "invalid bulk length"),
            (b"*1\r\n$1\r\nabc", "invalid CRLF in request"),
            (&[b'*'; MAX_LINE_BYTES + 1], "too big mbulk count string"),
        ] {
            assert_eq!(get_parse_error(input, AUTHENTICATED_LIMITS), format!("Protocol error: {reason}"));
        }
    }

    #[test]
    fn unauthenticated_clients_have_lower_request_limits() {
        let limits = RequestLimits { max_bulk_bytes: u64::MAX, is_authenticated: false };
        assert!(get_parse_error(b"*11\r\n", limits).ends_with("unauthenticated multibulk length"));
        assert!(get_parse_error(b"*1\r\n$16385\r\n", limits).ends_with("unauthenticated bulk length"));
    }

    #[test]
    fn inline_command_is_transcoded_to_frame() {
        let mut frame = Vec::new();
        assert_eq!(transcode_inline(b"GET", &mut frame), Ok(None));
        assert_eq!(transcode_inline(b"GET \"a b\"\r\nnext", &mut frame), Ok(Some(11)));
        assert_eq!(frame, b"*2\r\n$3\r\nGET\r\n$3\r\na b\r\n");
        assert_eq!(transcode_inline(b"GET 'a\n", &mut frame), Err(Other("unbalanced quotes in request")));
    }
}

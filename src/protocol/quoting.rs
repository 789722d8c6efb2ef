//! Splitting and quoting of arguments in inline commands and redis.conf (Redis's `sdssplitargs` and `sdscatrepr`).
//!
//! Inside double quotes a backslash starts an escape sequence (`\n`, `\x41`, `\"`). Inside single quotes the only
//! escape sequence is `\'`.

/// Splits `line` into arguments at unquoted whitespace.
pub fn split_args(line: &[u8]) -> Result<Vec<Vec<u8>>, &'static str> {
    let mut args = Vec::new();
    let mut rest = line.trim_ascii_start();
    while !rest.is_empty() {
        let unquoted_len = rest.iter().take_while(|byte| !byte.is_ascii_whitespace() && !b"\"'".contains(byte)).count();
        let mut arg = rest[..unquoted_len].to_vec();
        rest = match &rest[unquoted_len..] {
            [quote @ (b'"' | b'\''), quoted_input @ ..] => parse_quoted(*quote, quoted_input, &mut arg)?,
            remaining_input => remaining_input,
        };
        if rest.first().is_some_and(|byte| !byte.is_ascii_whitespace()) {
            return Err("a closing quote must be followed by a space");
        }
        args.push(arg);
        rest = rest.trim_ascii_start();
    }
    Ok(args)
}

/// Appends the unescaped bytes before the closing `quote` to `arg`, and returns the input after that quote.
fn parse_quoted<'a>(quote: u8, mut rest: &'a [u8], arg: &mut Vec<u8>) -> Result<&'a [u8], &'static str> {
    loop {
        let (byte, remaining_input) = match rest {
            [] => return Err("unbalanced quotes"),
            [first_byte, remaining_input @ ..] if *first_byte == quote => return Ok(remaining_input),
            [b'\\', escaped_byte, remaining_input @ ..] if quote == b'"' => {
                decode_escape(*escaped_byte, remaining_input)
            }
            [b'\\', b'\'', remaining_input @ ..] => (b'\'', remaining_input),
            [first_byte, remaining_input @ ..] => (*first_byte, remaining_input),
        };
        arg.push(byte);
        rest = remaining_input;
    }
}

fn decode_escape(escaped_byte: u8, remaining_input: &[u8]) -> (u8, &[u8]) {
    let get_hex_digit = |index| remaining_input.get(index).and_then(|byte: &u8| char::from(*byte).to_digit(16));
    match (escaped_byte, get_hex_digit(0), get_hex_digit(1)) {
        (b'x', Some(high), Some(low)) => ((high * 16 + low) as u8, &remaining_input[2..]),
        (b'n', ..) => (b'\n', remaining_input),
        (b'r', ..) => (b'\r', remaining_input),
        (b't', ..) => (b'\t', remaining_input),
        (b'a', ..) => (0x07, remaining_input),
        (b'b', ..) => (0x08, remaining_input),
        _ => (escaped_byte, remaining_input),
    }
}

/// Appends `arg` to `out` in double quotes, escaped as printable ASCII that [`split_args`] can parse.
pub fn append_quoted(arg: &[u8], out: &mut String) {
    out.push('"');
    for &byte in arg {
        match byte {
            b'\'' => out.push('\''),
            0x07 => out.push_str("\\a"),
            0x08 => out.push_str("\\b"),
            _ => out.extend(byte.escape_ascii().map(char::from)),
        }
    }
    out.push('"');
}

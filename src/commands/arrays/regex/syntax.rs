//! Translates Redis's regular expressions, which are POSIX extended ones with some additions, to the syntax of
//! `regex-automata`.
//!
//! The two give some text different meanings: in POSIX, `[\d]` is a backslash or a `d`, and `\A` is an `A`. Every
//! literal is therefore written as a hexadecimal escape, and every operator is validated here, with Redis's errors.

use std::fmt::Write;

use crate::engine::{Error, Result};

const MAX_REPETITION_COUNT: u32 = 255;
const CLASS_NAMES: [&str; 12] =
    ["alnum", "alpha", "blank", "cntrl", "digit", "graph", "lower", "print", "punct", "space", "upper", "xdigit"];

fn create_syntax_error(description: &str) -> Error {
    format!("ERR invalid regular expression: {description}").into()
}

pub fn translate_pattern(pattern: &[u8]) -> Result<String> {
    let mut translator = Translator { input: pattern, ..Translator::default() };
    while let Some(byte) = translator.read_byte() {
        translator.translate_token(byte)?;
    }
    match translator.max_backreference {
        _ if translator.open_group_count > 0 => Err(create_syntax_error("Missing ')'")),
        Some(group) if group > translator.capture_group_count => Err(create_syntax_error("Invalid back reference")),
        Some(_) => Err(Error::new("ERR regular expression backreferences are not supported")),
        None => Ok(translator.output),
    }
}

#[derive(Default)]
struct Translator<'a> {
    input: &'a [u8],
    output: String,
    /// True if the output ends with something that can be repeated.
    has_operand: bool,
    open_group_count: usize,
    capture_group_count: usize,
    max_backreference: Option<usize>,
}

impl<'a> Translator<'a> {
    fn read_byte(&mut self) -> Option<u8> {
        self.input.split_off_first().copied()
    }

    /// Consumes `prefix` if the input starts with it.
    fn skip_prefix(&mut self, prefix: &[u8]) -> bool {
        self.input.strip_prefix(prefix).map(|rest| self.input = rest).is_some()
    }

    /// Consumes the input up to and including `terminator`, and returns what precedes it.
    fn read_until(&mut self, terminator: &[u8]) -> Option<&'a [u8]> {
        let (text, rest) = self.input.split_at(memchr::memmem::find(self.input, terminator)?);
        self.input = &rest[terminator.len()..];
        Some(text)
    }

    /// Consumes up to `max_len` digits, and returns their value if there are any.
    fn read_number(&mut self, radix: u32, max_len: usize) -> Option<u32> {
        let digits = self.input.iter().take(max_len).map_while(|&byte| char::from(byte).to_digit(radix));
        self.input = &self.input[digits.clone().count()..];
        digits.reduce(|number, digit| number.saturating_mul(radix).saturating_add(digit))
    }

    fn write_operand(&mut self, text: impl std::fmt::Display) {
        write!(self.output, "{text}").expect("writing to a String cannot fail");
        self.has_operand = true;
    }

    fn write_literal(&mut self, byte: u8) {
        self.write_operand(format_args!("\\x{byte:02x}"));
    }

    /// Writes `text`, after which a new sequence starts.
    fn start_sequence(&mut self, text: &str) {
        self.output.push_str(text);
        self.has_operand = false;
    }

    fn translate_token(&mut self, byte: u8) -> Result {
        match byte {
            b'\\' => self.translate_escape()?,
            b'[' => self.translate_bracket_expression()?,
            b'(' => self.translate_group_start()?,
            b')' if self.open_group_count > 0 => {
                self.open_group_count -= 1;
                self.write_operand(')');
            }
            b'|' => self.start_sequence("|"),
            b'.' | b'^' | b'$' => self.write_operand(char::from(byte)),
            b'*' | b'+' | b'?' => self.translate_repetition(char::from(byte).encode_utf8(&mut [0; 4]))?,
            b'{' => self.read_bounds().and_then(|bounds| self.translate_repetition(&bounds))?,
            _ => self.write_literal(byte),
        }
        Ok(())
    }

    fn translate_repetition(&mut self, operator: &str) -> Result {
        if !self.has_operand {
            self.write_operand("(?:)");
        }
        // Whether a repetition is lazy does not affect whether the text matches.
        if !self.skip_prefix(b"?") && matches!(self.input, [b'*' | b'+', ..]) {
            return Err(create_syntax_error("Invalid use of repetition operators"));
        }
        self.write_operand(format_args!("{operator}?"));
        Ok(())
    }

    /// Reads the rest of `{min,max}`, and returns its translation.
    fn read_bounds(&mut self) -> Result<String> {
        let min = self.read_number(10, usize::MAX);
        let has_comma = self.skip_prefix(b",");
        let max = if has_comma { self.read_number(10, usize::MAX) } else { min };
        let description = match self.read_byte() {
            _ if min.zip(max).is_some_and(|(min, max)| min > max) => "Invalid contents of {}",
            _ if min.max(max) > Some(MAX_REPETITION_COUNT) => "Maximum repetition in {} larger than 255",
            Some(b'}') if has_comma || min.is_some() => {
                return Ok(format!("{{{},{}}}", min.unwrap_or(0), max.map(|max| max.to_string()).unwrap_or_default()));
            }
            Some(_) => "Invalid contents of {}",
            None => "Missing '}'",
        };
        Err(create_syntax_error(description))
    }

    fn translate_group_start(&mut self) -> Result {
        let mut flag = "";
        if self.skip_prefix(b"?") {
            let mut is_negated = false;
            loop {
                match self.read_byte() {
                    Some(b'i') => flag = if is_negated { "-i" } else { "i" },
                    Some(b'-') => is_negated = true,
                    // These select among several matches, which does not affect whether the text matches.
                    Some(b'U' | b'r') => {}
                    Some(b':') => break,
                    Some(byte) if byte == b')' || (byte == b'#' && self.read_until(b")").is_some()) => {
                        self.write_flag(flag);
                        return Ok(());
                    }
                    _ => return Err(create_syntax_error("Invalid regexp")),
                }
            }
        } else {
            self.capture_group_count += 1;
        }
        self.open_group_count += 1;
        self.start_sequence(&format!("(?{flag}:"));
        Ok(())
    }

    /// Sets `flag` for the rest of the current group.
    fn write_flag(&mut self, flag: &str) {
        self.start_sequence(&if flag.is_empty() { String::new() } else { format!("(?{flag})") });
    }

    fn translate_escape(&mut self) -> Result {
        match self.read_byte().ok_or_else(|| create_syntax_error("Trailing backslash"))? {
            byte @ (b'd' | b'D' | b's' | b'S' | b'w' | b'W' | b'a' | b'f' | b'n' | b'r' | b't') => {
                self.write_operand(format_args!("\\{}", char::from(byte)))
            }
            // The group keeps a following repetition from being read as part of the assertion.
            byte @ (b'b' | b'B' | b'<' | b'>') => self.write_operand(format_args!("(?:\\{})", char::from(byte))),
            b'e' => self.write_literal(0x1b),
            b'x' => match u8::try_from(self.read_hexadecimal_escape()?) {
                Ok(byte) => self.write_literal(byte),
                Err(_) => self.write_operand(r"[^\x00-\xff]"),
            },
            b'Q' => {
                let text = self.read_until(br"\E").unwrap_or_else(|| std::mem::take(&mut self.input));
                text.iter().for_each(|&byte| self.write_literal(byte));
            }
            digit @ b'0'..=b'9' => self.max_backreference = self.max_backreference.max(Some((digit - b'0').into())),
            byte => self.write_literal(byte),
        }
        Ok(())
    }

    fn read_hexadecimal_escape(&mut self) -> Result<u32> {
        let has_braces = self.skip_prefix(b"{");
        let code = self.read_number(16, if has_braces { usize::MAX } else { 2 }).unwrap_or(0);
        if has_braces && !self.skip_prefix(b"}") { Err(create_syntax_error("Missing '}'")) } else { Ok(code) }
    }

    fn translate_bracket_expression(&mut self) -> Result {
        let start = if self.skip_prefix(b"^") { "[^" } else { "[" };
        self.write_operand(start);
        // A `]` is a literal in the first position.
        self.translate_bracket_item(true)?;
        while !self.skip_prefix(b"]") {
            self.translate_bracket_item(false)?;
        }
        self.write_operand(']');
        Ok(())
    }

    fn translate_bracket_item(&mut self, is_first: bool) -> Result {
        match *self.input {
            [] => return Err(create_syntax_error("Missing ']'")),
            [min, b'-', max, ref rest @ ..] if max != b']' => {
                if min > max {
                    return Err(create_syntax_error("Invalid character range"));
                }
                self.input = rest;
                self.write_operand(format_args!("\\x{min:02x}-\\x{max:02x}"));
            }
            [b'[', b'.' | b'=', ..] => return Err(create_syntax_error("Unknown collating element")),
            [b'[', b':', ref rest @ ..] => {
                self.input = rest;
                let name = self.read_until(b":]").and_then(|name| CLASS_NAMES.iter().find(|it| it.as_bytes() == name));
                let name = name.ok_or_else(|| create_syntax_error("Unknown character class name"))?;
                self.write_operand(format_args!("[:{name}:]"));
            }
            [b'-', next, ..] if !is_first && next != b']' => {
                return Err(create_syntax_error("Invalid character range"));
            }
            [byte, ref rest @ ..] => {
                self.input = rest;
                self.write_literal(byte);
            }
        }
        Ok(())
    }
}

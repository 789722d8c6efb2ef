//! A RESP2 or RESP3 reply, with a one-line rendering that tests compare against.
//!
//! The parser shares no code with the server's, so that a shared bug cannot go undetected.
//!
//! | Reply | Rendering |
//! |---|---|
//! | status, error, integer | `+OK`, `-ERR syntax error`, `:7` |
//! | bulk string | `'two\r\nlines'` |
//! | RESP2's null string and null array; RESP3's null | `nil`, `nil-array`; `null` |
//! | double, big number, boolean, verbatim string | `,1.5`, `(123`, `true`, `='txt:hello'` |
//! | array, set, push, map | `[:1, 'a']`, `~[:1]`, `>['message']`, `{'a': :1}` |

use std::fmt;
use std::io::{self, BufRead};

/// One reply or push. It compares equal to the string of its rendering.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Value {
    Status(Vec<u8>),
    Error(Vec<u8>),
    Integer(i64),
    Bulk(Vec<u8>),
    Nil,
    NilArray,
    Null,
    /// Stored as text, since the formatting of a number is part of the protocol.
    Double(Vec<u8>),
    BigNumber(Vec<u8>),
    Boolean(bool),
    /// Includes the format prefix, such as `txt:`.
    Verbatim(Vec<u8>),
    Array(Vec<Value>),
    Set(Vec<Value>),
    Push(Vec<Value>),
    Map(Vec<(Value, Value)>),
}

impl Value {
    /// Reads one value, and rejects input that is not strictly valid RESP.
    pub fn read(input: &mut impl BufRead) -> io::Result<Value> {
        let mut line = Vec::new();
        if input.read_until(b'\n', &mut line)? == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the server closed the connection"));
        }
        let [type_byte, rest @ .., b'\r', b'\n'] = &line[..] else { return Err(build_malformed_error(&line)) };
        Ok(match (type_byte, rest) {
            (b'+', _) => Value::Status(rest.to_vec()),
            (b'-', _) => Value::Error(rest.to_vec()),
            (b':', _) => Value::Integer(parse_number(rest)?),
            (b'$', b"-1") => Value::Nil,
            (b'*', b"-1") => Value::NilArray,
            (b'_', b"") => Value::Null,
            (b',', _) => Value::Double(rest.to_vec()),
            (b'(', _) => Value::BigNumber(rest.to_vec()),
            (b'#', b"t" | b"f") => Value::Boolean(rest == b"t"),
            (b'$', _) => Value::Bulk(read_payload(input, parse_number(rest)?)?),
            (b'=', _) => Value::Verbatim(read_payload(input, parse_number(rest)?)?),
            (b'*', _) => Value::Array(read_items(input, parse_number(rest)?)?),
            (b'~', _) => Value::Set(read_items(input, parse_number(rest)?)?),
            (b'>', _) => Value::Push(read_items(input, parse_number(rest)?)?),
            (b'%', _) => Value::Map(group_into_pairs(&read_items(input, 2 * parse_number::<usize>(rest)?)?)),
            _ => return Err(build_malformed_error(&line)),
        })
    }

    /// Returns the content of any string type, including an error.
    #[track_caller]
    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Value::Status(bytes) | Value::Error(bytes) | Value::Bulk(bytes) | Value::Double(bytes) => bytes,
            Value::Verbatim(bytes) => &bytes["txt:".len()..],
            _ => panic!("expected a string, got {self}"),
        }
    }

    /// Returns [`Value::as_bytes`] as text.
    #[track_caller]
    pub fn to_text(&self) -> String {
        String::from_utf8_lossy(self.as_bytes()).into_owned()
    }

    /// Returns the value of an integer reply.
    #[track_caller]
    pub fn as_integer(&self) -> i64 {
        let Value::Integer(number) = self else { panic!("expected an integer, got {self}") };
        *number
    }

    /// Returns the elements of an array, set or push.
    #[track_caller]
    pub fn as_items(&self) -> &[Value] {
        match self {
            Value::Array(items) | Value::Set(items) | Value::Push(items) => items,
            _ => panic!("expected an array, got {self}"),
        }
    }

    /// Returns the entries of a map, or of the flat array that represents a map in RESP2.
    #[track_caller]
    pub fn to_pairs(&self) -> Vec<(Value, Value)> {
        match self {
            Value::Map(pairs) => pairs.clone(),
            _ => group_into_pairs(self.as_items()),
        }
    }

    /// Returns the value for the key `name` in [`Value::to_pairs`].
    #[track_caller]
    pub fn get_field(&self, name: &str) -> Value {
        let entry = self.to_pairs().into_iter().find(|(key, _)| key.as_bytes() == name.as_bytes());
        entry.unwrap_or_else(|| panic!("no {name} in {self}")).1
    }

    /// Sorts a collection in ascending order. Other values are returned unchanged.
    pub fn into_sorted(mut self) -> Value {
        match &mut self {
            Value::Array(items) | Value::Set(items) => items.sort(),
            Value::Map(pairs) => pairs.sort(),
            _ => {}
        }
        self
    }

    /// Asserts that the rendering begins with `prefix`.
    #[track_caller]
    pub fn assert_starts_with(&self, prefix: &str) {
        assert!(self.to_string().starts_with(prefix), "expected {prefix}..., got {self}");
    }
}

fn build_malformed_error(bytes: &[u8]) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("malformed reply at '{}'", bytes.escape_ascii()))
}

fn parse_number<T: std::str::FromStr>(digits: &[u8]) -> io::Result<T> {
    String::from_utf8_lossy(digits).parse().map_err(|_| build_malformed_error(digits))
}

fn read_payload(input: &mut impl BufRead, length: usize) -> io::Result<Vec<u8>> {
    let mut payload = vec![0; length];
    let mut terminator = [0; 2];
    input.read_exact(&mut payload)?;
    input.read_exact(&mut terminator)?;
    if &terminator == b"\r\n" { Ok(payload) } else { Err(build_malformed_error(&terminator)) }
}

fn read_items(input: &mut impl BufRead, count: usize) -> io::Result<Vec<Value>> {
    (0..count).map(|_| Value::read(input)).collect()
}

fn group_into_pairs(items: &[Value]) -> Vec<(Value, Value)> {
    items.chunks(2).map(|pair| (pair[0].clone(), pair[1].clone())).collect()
}

fn join_items(items: &[Value]) -> String {
    items.iter().map(Value::to_string).collect::<Vec<_>>().join(", ")
}

impl fmt::Display for Value {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Value::Status(text) => write!(out, "+{}", String::from_utf8_lossy(text)),
            Value::Error(text) => write!(out, "-{}", String::from_utf8_lossy(text)),
            Value::Integer(number) => write!(out, ":{number}"),
            Value::Bulk(bytes) => write!(out, "'{}'", bytes.escape_ascii()),
            Value::Nil => write!(out, "nil"),
            Value::NilArray => write!(out, "nil-array"),
            Value::Null => write!(out, "null"),
            Value::Double(text) => write!(out, ",{}", text.escape_ascii()),
            Value::BigNumber(text) => write!(out, "({}", text.escape_ascii()),
            Value::Boolean(boolean) => write!(out, "{boolean}"),
            Value::Verbatim(bytes) => write!(out, "='{}'", bytes.escape_ascii()),
            Value::Array(items) => write!(out, "[{}]", join_items(items)),
            Value::Set(items) => write!(out, "~[{}]", join_items(items)),
            Value::Push(items) => write!(out, ">[{}]", join_items(items)),
            Value::Map(pairs) => out.debug_map().entries(pairs.iter().map(|(key, value)| (key, value))).finish(),
        }
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

impl PartialEq<&str> for Value {
    fn eq(&self, rendering: &&str) -> bool {
        self.to_string().as_str() == *rendering
    }
}

impl PartialEq<String> for Value {
    fn eq(&self, rendering: &String) -> bool {
        *self == rendering.as_str()
    }
}

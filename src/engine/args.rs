//! The arguments of one command, stored as byte ranges of its RESP frame.

use std::ops::{Index, Range, RangeInclusive};

use bytes::Bytes;

use super::{Error, Result};
use crate::protocol::number::{parse_f64, parse_i64};
use crate::protocol::request::{ParseProgress, RequestLimits, parse_frame};
use crate::protocol::{BytesRef, CommandWriter, write_bulk, write_header};
use crate::store::{Key, hash_bytes};

/// The byte range of an argument in its *frame*, the RESP encoding of one command.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    start: u32,
    len: u32,
    /// The precomputed hash of a key or member, or zero if it has not been computed.
    hash: u64,
}

impl Span {
    #[inline]
    pub fn new(range: Range<usize>) -> Self {
        Self { start: range.start as u32, len: range.len() as u32, hash: 0 }
    }

    /// Hashes the argument's bytes in `frame`, and caches and returns the hash.
    #[inline(always)]
    pub fn compute_hash(&mut self, frame: &[u8]) -> u64 {
        self.hash = hash_bytes(&frame[self.range()]);
        self.hash
    }

    #[inline]
    pub fn range(self) -> Range<usize> {
        self.start as usize..self.start as usize + self.len as usize
    }
}

/// A command's arguments. `args[0]` is its name, and the arity has been checked.
#[derive(Clone, Copy)]
#[allow(clippy::len_without_is_empty)]
pub struct Args<'a> {
    pub(super) frame: BytesRef<'a>,
    pub(super) spans: &'a [Span],
}

impl<'a> Args<'a> {
    /// Returns the number of arguments, including the command name.
    #[inline]
    pub fn len(&self) -> usize {
        self.spans.len()
    }

    /// Returns the argument at `index` with the lifetime of the frame. `&args[index]` is shorter, but borrows `args`.
    #[inline]
    pub fn at(&self, index: usize) -> &'a [u8] {
        &self.frame.as_slice()[self.spans[index].range()]
    }

    /// Returns the argument at `index`, or `None` if `index` is out of bounds.
    #[inline]
    pub fn get(&self, index: usize) -> Option<&'a [u8]> {
        (index < self.len()).then(|| self.at(index))
    }

    /// Iterates over the arguments starting at `first_index`.
    #[inline]
    pub fn iter_from(
        &self,
        first_index: usize,
    ) -> impl ExactSizeIterator<Item = &'a [u8]> + DoubleEndedIterator + Clone + use<'a> {
        let args = *self;
        (first_index..self.len()).map(move |index| args.at(index))
    }

    /// Returns the argument at `index` as a key or member, with its hash.
    #[inline(always)]
    pub fn get_key(&self, index: usize) -> Key<'a> {
        match self.spans[index].hash {
            0 => hash_key(self.at(index)),
            hash => Key { bytes: self.at(index), hash },
        }
    }

    /// Returns the arguments at `indexes` as keys or members, with their hashes.
    #[inline]
    pub fn get_keys(&self, indexes: Range<usize>) -> impl ExactSizeIterator<Item = Key<'a>> + Clone + use<'a> {
        let args = *self;
        indexes.map(move |index| args.get_key(index))
    }

    /// Returns the argument at `index` as `BytesRef`, to be stored or forwarded unmodified.
    #[inline]
    pub fn get_bytes_ref(&self, index: usize) -> BytesRef<'a> {
        self.frame.slice(self.spans[index].range())
    }

    /// Returns true if the argument at `index` exists and equals `keyword`, ignoring case.
    #[inline]
    pub fn is_keyword(&self, index: usize, keyword: &str) -> bool {
        self.get(index).is_some_and(|arg| arg.eq_ignore_ascii_case(keyword.as_bytes()))
    }

    /// Parses the argument at `index` as an integer. A missing argument, such as an option's value, is a syntax error.
    #[inline]
    pub fn parse_integer(&self, index: usize) -> Result<i64> {
        parse_i64(self.get(index).ok_or(Error::SYNTAX)?).ok_or(Error::NOT_INTEGER)
    }

    /// Parses the argument at `index` as an integer within `range`.
    pub fn parse_integer_in_range(&self, index: usize, range: RangeInclusive<i64>) -> Result<i64> {
        let (number, min, max) = (self.parse_integer(index)?, range.start(), range.end());
        if range.contains(&number) {
            return Ok(number);
        }
        Err(format!("ERR value is out of range, value must between {min} and {max}").into())
    }

    /// Parses the argument at `index` as a count of at least `min`. Returns `error` for any other value.
    #[inline]
    pub fn parse_count(&self, index: usize, min: i64, error: Error) -> Result<usize> {
        let count = parse_i64(self.get(index).ok_or(Error::SYNTAX)?).filter(|&count| count >= min);
        count.map(|count| count as usize).ok_or(error)
    }

    /// Parses the argument at `index` as a double. NaN is an error.
    #[inline]
    pub fn parse_double(&self, index: usize) -> Result<f64> {
        parse_f64(self.get(index).ok_or(Error::SYNTAX)?).ok_or(Error::NOT_FLOAT)
    }

    /// Returns a copy that outlives the request.
    #[expect(clippy::wrong_self_convention, reason = "with `self`, a call on `&Args` would resolve to `ToOwned`")]
    pub fn to_owned(&self) -> OwnedArgs {
        OwnedArgs { frame: self.frame.to_bytes(), spans: self.spans.to_vec() }
    }
}

#[inline(never)]
fn hash_key(bytes: &[u8]) -> Key<'_> {
    Key::new(bytes)
}

impl Index<usize> for Args<'_> {
    type Output = [u8];

    #[inline]
    fn index(&self, index: usize) -> &[u8] {
        self.at(index)
    }
}

/// A command that owns its bytes.
#[derive(Clone)]
pub struct OwnedArgs {
    frame: Bytes,
    spans: Vec<Span>,
}

impl OwnedArgs {
    /// Builds a command from the arguments that `write_args` appends.
    pub fn build(write_args: impl FnOnce(CommandWriter) -> CommandWriter) -> Self {
        let (mut frame, mut spans) = (Vec::new(), Vec::new());
        write_args(CommandWriter::new(&mut frame));
        let limits = RequestLimits { max_bulk_bytes: u64::MAX, is_authenticated: true };
        let parse_result =
            parse_frame(&frame, limits, &mut ParseProgress::default(), |range| spans.push(Span::new(range)));
        assert_eq!(parse_result, Ok(Some(frame.len())), "CommandWriter produces one complete frame");
        Self { frame: frame.into(), spans }
    }

    /// Borrows the command as [`Args`].
    pub fn args(&self) -> Args<'_> {
        Args { frame: (&self.frame).into(), spans: &self.spans }
    }
}

/// A reusable buffer that builds one command at a time, argument by argument.
#[derive(Default)]
pub struct ArgsBuffer {
    frame: Vec<u8>,
    spans: Vec<Span>,
}

impl ArgsBuffer {
    /// Clears the buffer and starts a command with `arg_count` arguments.
    #[inline]
    pub fn start_command(&mut self, arg_count: usize) {
        self.frame.clear();
        self.spans.clear();
        write_header(&mut self.frame, b'*', arg_count as i64);
    }

    /// Appends `arg` and returns true. Returns false if the command would exceed about `max_bytes`, or 2 GB.
    #[inline]
    pub fn push(&mut self, arg: &[u8], max_bytes: usize) -> bool {
        if self.frame.len() + arg.len() > max_bytes.min(i32::MAX as usize) {
            return false;
        }
        write_bulk(&mut self.frame, arg);
        let end = self.frame.len() - 2;
        self.spans.push(Span::new(end - arg.len()..end));
        true
    }

    /// Borrows the command as [`Args`].
    #[inline]
    pub fn args(&self) -> Args<'_> {
        Args { frame: self.frame.as_slice().into(), spans: &self.spans }
    }

    /// Clears the buffer and shrinks its allocation to at most `capacity` bytes.
    #[inline]
    pub fn reset(&mut self, capacity: usize) {
        self.frame.clear();
        self.frame.shrink_to(capacity);
    }
}

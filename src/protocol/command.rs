//! Encodes commands as RESP arrays of bulk strings.

use super::number::DoubleBuffer;
use super::{write_bulk, write_header};

/// A value that can be encoded as a bulk string, in a command or a reply.
pub trait ToBulk {
    /// Calls `callback` with the bytes of the value.
    fn with_bytes<R>(&self, callback: impl FnOnce(&[u8]) -> R) -> R;
}

macro_rules! impl_to_bulk {
    ($($($type:ty),+ => |$value:ident| $bytes:expr;)+) => {$($(
        impl ToBulk for $type {
            #[inline]
            fn with_bytes<R>(&self, callback: impl FnOnce(&[u8]) -> R) -> R {
                let $value = self;
                callback($bytes)
            }
        }
    )+)+};
}

impl_to_bulk! {
    [u8], Vec<u8> => |bytes| bytes;
    str, String => |text| text.as_bytes();
    i64, u64, usize => |number| itoa::Buffer::new().format(*number).as_bytes();
    f64 => |number| DoubleBuffer::new().format(*number);
}

impl<T: ToBulk + ?Sized> ToBulk for &T {
    #[inline]
    fn with_bytes<R>(&self, callback: impl FnOnce(&[u8]) -> R) -> R {
        (**self).with_bytes(callback)
    }
}

/// Appends one command to a buffer, one argument at a time. Dropping the writer writes the argument count.
pub struct CommandWriter<'a> {
    out: &'a mut Vec<u8>,
    start_offset: usize,
    arg_count: usize,
}

impl<'a> CommandWriter<'a> {
    /// Starts a command at the end of `out`.
    #[inline]
    pub fn new(out: &'a mut Vec<u8>) -> Self {
        let start_offset = out.len();
        write_header(out, b'*', 0);
        Self { out, start_offset, arg_count: 0 }
    }

    /// Appends an argument. The first argument is the command name.
    #[inline]
    pub fn arg(self, arg: impl ToBulk) -> Self {
        self.args([arg])
    }

    /// Appends each element of `args`.
    #[inline]
    pub fn args(mut self, args: impl IntoIterator<Item: ToBulk>) -> Self {
        for arg in args {
            arg.with_bytes(|bytes| write_bulk(self.out, bytes));
            self.arg_count += 1;
        }
        self
    }
}

impl Drop for CommandWriter<'_> {
    #[inline]
    fn drop(&mut self) {
        let count_offset = self.start_offset + 1;
        match self.arg_count {
            0..10 => self.out[count_offset] += self.arg_count as u8,
            count => {
                count.with_bytes(|digits| drop(self.out.splice(count_offset..=count_offset, digits.iter().copied())))
            }
        }
    }
}

/// Appends `args` to `out` as one command.
pub fn encode_command(out: &mut Vec<u8>, args: impl IntoIterator<Item: ToBulk>) {
    CommandWriter::new(out).args(args);
}

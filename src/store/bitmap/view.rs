//! Reads the bits of a value that is either a string or a compressed bitmap.

use std::borrow::Cow;

use super::CompressedBitmap;
use super::segment::{SEGMENT_BYTES, Segment};
use crate::store::string::StringRef;
use crate::store::{BYTES_PER_WORK_UNIT, Entry, Object, ValueType, WrongType};

/// Compressing a string takes several passes over its bytes.
const COMPRESSED_BYTES_PER_WORK_UNIT: usize = BYTES_PER_WORK_UNIT / 4;

/// A read-only view of a value that the bit commands accept.
#[derive(Clone, Copy)]
pub enum BitmapRef<'a> {
    String(StringRef<'a>),
    Compressed(&'a CompressedBitmap),
}

impl<'a> BitmapRef<'a> {
    /// Creates a view of the value in `entry`. A missing key is an empty string.
    #[inline]
    pub fn from_optional_entry(entry: Option<&'a Entry>) -> Result<Self, WrongType> {
        match entry {
            Some(entry) if entry.check_type(ValueType::String).is_err() => {
                entry.as_object().map(Self::Compressed).ok_or(WrongType)
            }
            _ => Ok(Self::String(StringRef::from_optional_entry(entry))),
        }
    }

    #[inline]
    pub fn byte_len(self) -> u64 {
        match self {
            Self::String(string) => string.len() as u64,
            Self::Compressed(bitmap) => bitmap.byte_len(),
        }
    }

    /// Estimates the work of reading all segments, for which a string must be compressed.
    pub fn estimate_segment_work(self) -> usize {
        match self {
            Self::String(string) => string.len() / COMPRESSED_BYTES_PER_WORK_UNIT,
            Self::Compressed(bitmap) => bitmap.estimate_work(usize::MAX),
        }
    }

    /// Returns segment `index`, or `None` if it has no set bit.
    pub(super) fn get_segment(self, index: u64) -> Option<Cow<'a, Segment>> {
        match self {
            Self::String(string) => {
                Some(Segment::from_string(string, index)).filter(|segment| !segment.is_empty()).map(Cow::Owned)
            }
            Self::Compressed(bitmap) => bitmap.find_segment(index).map(Cow::Borrowed),
        }
    }

    /// Calls `visit` with each segment that has a set bit. A string is compressed one segment at a time.
    pub(super) fn visit_segments(self, visit: impl FnMut(Cow<Segment>)) {
        match self {
            Self::String(string) => {
                let indexes = 0..string.len().div_ceil(SEGMENT_BYTES) as u64;
                indexes.filter_map(|index| self.get_segment(index)).for_each(visit)
            }
            Self::Compressed(bitmap) => bitmap.segments.iter().map(Cow::Borrowed).for_each(visit),
        }
    }
}

//! Redis key specifications, which locate the keys among a command's arguments.

use std::iter::StepBy;
use std::ops::Range;

use super::Args;
use super::command::named_flags;

named_flags! {
    /// How a command accesses a key.
    KeyFlags: u32 {
        RO = 0, RW = 1, OW = 2, RM = 3, ACCESS = 4, UPDATE = 5, INSERT = 6, DELETE = 7,
        /// A shard channel, which is routed like a key.
        NOT_KEY = 8,
        INCOMPLETE = 9, VARIABLE_FLAGS = 10,
    }
}

/// The `begin_search` step of a key specification.
#[derive(Clone, Copy, Debug)]
pub enum KeySearchStart {
    /// At this argument index.
    Index(usize),
    /// After this keyword. The search for it starts at the given index, or runs backwards from the end if that is
    /// negative.
    Keyword(&'static str, isize),
    /// The keys can be located only by the command's key finder.
    Unknown,
}

/// The `find_keys` step of a key specification: which arguments from the start index are keys.
#[derive(Clone, Copy, Debug)]
pub enum FindKeys {
    /// Every `step`th argument up to `last_offset`, which is relative to the start index, or to the end if negative.
    /// With a `limit` of 2, only the first half of the remaining arguments.
    Range { last_offset: isize, step: usize, limit: usize },
    /// A key count, followed by that many keys, `step` apart.
    KeyNum { step: usize },
}

/// Describes one sequence of keys in a command's arguments.
#[derive(Clone, Copy, Debug)]
pub struct KeySpec {
    pub begin_search: KeySearchStart,
    pub find_keys: FindKeys,
    pub flags: KeyFlags,
}

impl KeySpec {
    /// Creates a specification. `flags` is a space-separated list of [`KeyFlags`] names.
    pub const fn new(begin_search: KeySearchStart, find_keys: FindKeys, flags: &str) -> Self {
        Self { begin_search, find_keys, flags: KeyFlags::parse(flags) }
    }

    /// A single key at `index`.
    pub const fn at_index(index: usize, flags: &str) -> Self {
        Self::range(index, 0, 1, flags)
    }

    /// See [`FindKeys::Range`]. `range(1, -1, 1, ..)` is every argument.
    pub const fn range(first_index: usize, last_offset: isize, step: usize, flags: &str) -> Self {
        Self::new(KeySearchStart::Index(first_index), FindKeys::Range { last_offset, step, limit: 0 }, flags)
    }

    /// A key count at `index`, followed by that many keys.
    pub const fn key_num(index: usize, flags: &str) -> Self {
        Self::new(KeySearchStart::Index(index), FindKeys::KeyNum { step: 1 }, flags)
    }

    /// Returns true if the key indexes depend only on the number of arguments.
    pub const fn is_fixed(&self) -> bool {
        matches!((self.begin_search, self.find_keys), (KeySearchStart::Index(_), FindKeys::Range { .. }))
    }

    /// Returns the indexes of the keys in `args`, or no indexes if `args` is malformed.
    #[inline]
    pub fn find_key_indexes(&self, args: &Args) -> StepBy<Range<usize>> {
        let (FindKeys::Range { step, .. } | FindKeys::KeyNum { step }) = self.find_keys;
        self.find_key_range(args).filter(|range| range.end <= args.len()).unwrap_or(0..0).step_by(step)
    }

    #[inline]
    fn find_key_range(&self, args: &Args) -> Option<Range<usize>> {
        let first_index = match self.begin_search {
            KeySearchStart::Index(index) => index,
            KeySearchStart::Keyword(keyword, start_from @ 0..) => {
                (start_from as usize..args.len()).find(|&index| args.is_keyword(index, keyword))? + 1
            }
            KeySearchStart::Keyword(keyword, start_from) => {
                (1..=args.len().checked_add_signed(start_from)?).rfind(|&index| args.is_keyword(index, keyword))? + 1
            }
            KeySearchStart::Unknown => return None,
        };
        Some(match self.find_keys {
            FindKeys::Range { last_offset: last_offset @ 0.., .. } => {
                first_index..(first_index + last_offset as usize + 1).min(args.len())
            }
            FindKeys::Range { last_offset, limit: 0, .. } => {
                first_index..args.len().checked_add_signed(last_offset + 1)?
            }
            FindKeys::Range { limit, .. } => first_index..first_index + args.len().checked_sub(first_index)? / limit,
            FindKeys::KeyNum { step } => {
                let key_count = usize::try_from(args.parse_integer(first_index).ok()?).ok()?;
                first_index + 1..key_count.checked_mul(step)?.checked_add(first_index + 1)?
            }
        })
    }
}

//! Backtracking matcher for Lua 5.1 patterns. It limits the recursion depth and calls the hook periodically.

use crate::scripting::libraries::api::{Lua, StepCounter};

const MAX_CAPTURES: usize = 32;
/// Maximum recursion depth. Each quantified item and each capture parenthesis adds one level.
const MAX_DEPTH: usize = 1000;

/// A parenthesized capture. The first field of each variant is its start offset in the subject.
#[derive(Clone, Copy)]
pub(super) enum Capture {
    Open(usize),
    /// `()`, which captures the current position.
    Position(usize),
    Text(usize, usize),
}

pub(super) struct Matcher<'subject> {
    lua: Lua,
    pub step_counter: StepCounter,
    pub subject: &'subject [u8],
    captures: [Capture; MAX_CAPTURES],
    capture_count: usize,
}

impl<'subject> Matcher<'subject> {
    pub fn new(lua: Lua, subject: &'subject [u8]) -> Self {
        Self {
            lua,
            step_counter: StepCounter::new(lua),
            subject,
            captures: [Capture::Open(0); MAX_CAPTURES],
            capture_count: 0,
        }
    }

    /// The captures of the last match.
    pub fn captures(&self) -> &[Capture] {
        &self.captures[..self.capture_count]
    }

    /// Matches `pattern` at offset `start`, and returns the end offset of the match.
    pub fn match_at(&mut self, start: usize, pattern: &[u8]) -> Option<usize> {
        self.capture_count = 0;
        self.match_pattern(start, pattern, 0)
    }

    fn match_pattern(&mut self, mut offset: usize, mut pattern: &[u8], depth: usize) -> Option<usize> {
        if depth > MAX_DEPTH {
            self.lua.raise_error(format_args!("pattern too complex"));
        }
        loop {
            self.step_counter.add_steps(1);
            (offset, pattern) = match pattern {
                [] => return Some(offset),
                [b'$'] => return (offset == self.subject.len()).then_some(offset),
                [b'(', b')', rest @ ..] => return self.open_capture(Capture::Position(offset), offset, rest, depth),
                [b'(', rest @ ..] => return self.open_capture(Capture::Open(offset), offset, rest, depth),
                [b')', rest @ ..] => return self.close_capture(offset, rest, depth),
                [b'%', b'b', open_byte, close_byte, rest @ ..] => {
                    (self.match_balanced(offset, *open_byte, *close_byte)?, rest)
                }
                [b'%', b'b', ..] => self.lua.raise_error(format_args!("unbalanced pattern")),
                [b'%', b'f', rest @ ..] => (offset, self.match_frontier(offset, rest)?),
                [b'%', digit @ b'0'..=b'9', rest @ ..] => (self.match_back_reference(offset, *digit)?, rest),
                _ => {
                    let (class, rest) = self.split_class(pattern);
                    match rest {
                        [b'*', rest @ ..] => return self.match_greedy(offset, 0, class, rest, depth),
                        [b'+', rest @ ..] => return self.match_greedy(offset, 1, class, rest, depth),
                        [b'-', rest @ ..] => return self.match_lazy(offset, class, rest, depth),
                        [b'?', rest @ ..] => {
                            if self.class_matches_at(class, offset)
                                && let Some(end) = self.match_pattern(offset + 1, rest, depth + 1)
                            {
                                return Some(end);
                            }
                            (offset, rest)
                        }
                        _ if self.class_matches_at(class, offset) => (offset + 1, rest),
                        _ => return None,
                    }
                }
            };
        }
    }

    /// Splits off the first character class of `pattern`: a byte, an escape or a set.
    #[inline]
    fn split_class<'a>(&self, pattern: &'a [u8]) -> (&'a [u8], &'a [u8]) {
        let len = match pattern {
            [b'%'] => self.lua.raise_error(format_args!("malformed pattern (ends with '%')")),
            [b'%', ..] => 2,
            [b'[', ..] => {
                // The first member may be a `]`.
                let mut len = if pattern.get(1) == Some(&b'^') { 2 } else { 1 };
                loop {
                    match pattern.get(len) {
                        None => self.lua.raise_error(format_args!("malformed pattern (missing ']')")),
                        Some(byte) => len += if *byte == b'%' { 2 } else { 1 },
                    }
                    if pattern.get(len) == Some(&b']') {
                        break len + 1;
                    }
                }
            }
            _ => 1,
        };
        pattern.split_at(len)
    }

    #[inline]
    fn class_matches_at(&mut self, class: &[u8], offset: usize) -> bool {
        self.step_counter.add_steps(class.len());
        self.subject.get(offset).is_some_and(|&byte| class_contains(class, byte))
    }

    fn match_greedy(
        &mut self,
        offset: usize,
        min_count: usize,
        class: &[u8],
        rest: &[u8],
        depth: usize,
    ) -> Option<usize> {
        let mut end = offset;
        while self.class_matches_at(class, end) {
            end += 1;
        }
        (offset + min_count..end + 1).rev().find_map(|end| self.match_pattern(end, rest, depth + 1))
    }

    fn match_lazy(&mut self, mut offset: usize, class: &[u8], rest: &[u8], depth: usize) -> Option<usize> {
        loop {
            let end = self.match_pattern(offset, rest, depth + 1);
            if end.is_some() || !self.class_matches_at(class, offset) {
                return end;
            }
            offset += 1;
        }
    }

    fn open_capture(&mut self, capture: Capture, offset: usize, rest: &[u8], depth: usize) -> Option<usize> {
        if self.capture_count == MAX_CAPTURES {
            self.lua.raise_error(format_args!("too many captures"));
        }
        self.captures[self.capture_count] = capture;
        self.capture_count += 1;
        let end = self.match_pattern(offset, rest, depth + 1);
        self.capture_count -= usize::from(end.is_none());
        end
    }

    fn close_capture(&mut self, offset: usize, rest: &[u8], depth: usize) -> Option<usize> {
        let innermost_open_capture =
            self.captures().iter().enumerate().rev().find_map(|(index, capture)| match capture {
                Capture::Open(start) => Some((index, *start)),
                _ => None,
            });
        let Some((index, start)) = innermost_open_capture else {
            self.lua.raise_error(format_args!("invalid pattern capture"))
        };
        self.captures[index] = Capture::Text(start, offset);
        let end = self.match_pattern(offset, rest, depth + 1);
        if end.is_none() {
            self.captures[index] = Capture::Open(start);
        }
        end
    }

    /// Matches `%bxy`: text that starts with `open_byte` and ends with the balancing `close_byte`.
    fn match_balanced(&mut self, offset: usize, open_byte: u8, close_byte: u8) -> Option<usize> {
        let after_open_byte = self.subject[offset..].strip_prefix(&[open_byte])?;
        let mut nesting_depth = 1isize;
        let len = after_open_byte.iter().position(|&byte| {
            nesting_depth += if byte == close_byte { -1 } else { (byte == open_byte).into() };
            nesting_depth == 0
        });
        self.step_counter.add_steps(len.unwrap_or(after_open_byte.len()));
        Some(offset + len? + 2)
    }

    /// Matches the frontier pattern `%f[set]`. Returns the pattern after the set.
    fn match_frontier<'a>(&mut self, offset: usize, pattern: &'a [u8]) -> Option<&'a [u8]> {
        if pattern.first() != Some(&b'[') {
            self.lua.raise_error(format_args!("missing '[' after '%f' in pattern"));
        }
        let (set, rest) = self.split_class(pattern);
        self.step_counter.add_steps(set.len());
        let is_in_set = |offset: usize| class_contains(set, self.subject.get(offset).copied().unwrap_or(0));
        (!is_in_set(offset.wrapping_sub(1)) && is_in_set(offset)).then_some(rest)
    }

    /// Matches a back reference, `%1` to `%9`.
    fn match_back_reference(&mut self, offset: usize, digit: u8) -> Option<usize> {
        match self.captures().get(usize::from(digit.wrapping_sub(b'1'))) {
            Some(&Capture::Text(start, end)) => {
                self.step_counter.add_steps(end - start);
                self.subject[offset..].starts_with(&self.subject[start..end]).then_some(offset + end - start)
            }
            Some(Capture::Position(_)) => None,
            _ => self.lua.raise_error(format_args!("invalid capture index")),
        }
    }
}

#[inline]
fn class_contains(class: &[u8], byte: u8) -> bool {
    match class {
        [pattern_byte] => *pattern_byte == b'.' || *pattern_byte == byte,
        [b'%', class_char] => escape_class_contains(*class_char, byte),
        [_, b'^', members @ .., _] => !set_contains(members, byte),
        _ => set_contains(&class[1..class.len() - 1], byte),
    }
}

fn set_contains(mut members: &[u8], byte: u8) -> bool {
    loop {
        let (is_member, rest) = match members {
            [] => return false,
            // A range that ends in `%` can leave a trailing `%`, which escapes the closing bracket.
            [b'%'] => return byte == b']',
            [b'%', class_char, rest @ ..] => (escape_class_contains(*class_char, byte), rest),
            [low, b'-', high, rest @ ..] => ((*low..=*high).contains(&byte), rest),
            [member, rest @ ..] => (*member == byte, rest),
        };
        if is_member {
            return true;
        }
        members = rest;
    }
}

#[inline]
fn escape_class_contains(class_char: u8, byte: u8) -> bool {
    let is_member = match class_char.to_ascii_lowercase() {
        b'a' => byte.is_ascii_alphabetic(),
        b'c' => byte.is_ascii_control(),
        b'd' => byte.is_ascii_digit(),
        b'l' => byte.is_ascii_lowercase(),
        b'p' => byte.is_ascii_punctuation(),
        b's' => matches!(byte, b' ' | b'\t'..=b'\r'),
        b'u' => byte.is_ascii_uppercase(),
        b'w' => byte.is_ascii_alphanumeric(),
        b'x' => byte.is_ascii_hexdigit(),
        b'z' => byte == 0,
        _ => return class_char == byte,
    };
    is_member == class_char.is_ascii_lowercase()
}

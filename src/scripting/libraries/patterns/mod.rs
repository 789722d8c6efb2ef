//! `string.find`, `match`, `gmatch` and `gsub`, compatible with Lua 5.1.
//!
//! Lua's built-in versions have no recursion limit, so a long pattern overflows the native stack. They also never call
//! the hook, so a pattern with catastrophic backtracking cannot be killed. As in Lua 5.1, a pattern ends at its first
//! NUL byte.

mod matcher;

use std::ffi::c_int;
use std::ops::Range;

use memchr::memmem;
use mlua_sys::{self as ffi, lua_upvalueindex};

use super::api::Lua;
use super::buffer::StringBuilder;
use matcher::{Capture, Matcher};

pub(super) fn open_library(lua: Lua) {
    lua.extend_library(
        c"string",
        &[(c"find", string_find), (c"match", string_match), (c"gmatch", string_gmatch), (c"gsub", string_gsub)],
    );
    lua.get_field(-1, c"gmatch");
    lua.set_field(-2, c"gfind");
    lua.pop(1);
}

/// Returns the zero-based start offset given by the third argument (`init`).
fn get_start_offset(lua: Lua, subject: &[u8]) -> usize {
    let len = subject.len() as i64;
    let position = lua.get_optional_integer(3, 1);
    (if position < 0 { position + len } else { position - 1 }).clamp(0, len) as usize
}

/// Returns whether `pattern` is anchored with `^`, and the pattern without the anchor.
fn split_anchor(pattern: &[u8]) -> (bool, &[u8]) {
    pattern.strip_prefix(b"^").map_or((false, pattern), |rest| (true, rest))
}

fn find_match(
    matcher: &mut Matcher,
    start_offset: usize,
    (is_anchored, pattern): (bool, &[u8]),
) -> Option<Range<usize>> {
    let last_start_offset = if is_anchored { start_offset } else { matcher.subject.len() };
    (start_offset..last_start_offset + 1).find_map(|start| Some(start..matcher.match_at(start, pattern)?))
}

/// Pushes capture `index`. If the pattern has no captures, index 0 is the whole match.
fn push_capture(lua: Lua, matcher: &Matcher, index: usize, match_range: &Range<usize>) {
    match matcher.captures().get(index) {
        Some(&Capture::Text(start, end)) => lua.push_bytes(&matcher.subject[start..end]),
        Some(&Capture::Position(offset)) => lua.push_number((offset + 1) as f64),
        Some(Capture::Open(_)) => lua.raise_error(format_args!("unfinished capture")),
        None if index == 0 => lua.push_bytes(&matcher.subject[match_range.clone()]),
        None => lua.raise_error(format_args!("invalid capture index")),
    }
}

/// Pushes all captures, and at least `min_count` values. Returns the number pushed.
fn push_captures(lua: Lua, matcher: &Matcher, min_count: usize, match_range: &Range<usize>) -> c_int {
    let count = matcher.captures().len().max(min_count);
    lua.reserve_stack(count as c_int, c"too many captures");
    (0..count).for_each(|index| push_capture(lua, matcher, index, match_range));
    count as c_int
}

fn return_nil(lua: Lua) -> c_int {
    lua.push_nil();
    1
}

extern "C-unwind" fn string_find(lua: Lua) -> c_int {
    // SAFETY: the arguments stay on the stack until this function returns.
    let (subject, needle, pattern) =
        unsafe { (lua.check_bytes(1), lua.check_bytes(2), lua.check_c_string(2).to_bytes()) };
    let start_offset = get_start_offset(lua, subject);
    let mut matcher = Matcher::new(lua, subject);
    let is_special = |byte: &u8| matches!(byte, b'^' | b'$' | b'*' | b'+' | b'?' | b'.' | b'(' | b'[' | b'%' | b'-');
    let match_range = if lua.to_boolean(4) || !pattern.iter().any(is_special) {
        memmem::find(&subject[start_offset..], needle)
            .map(|offset| start_offset + offset..start_offset + offset + needle.len())
    } else {
        find_match(&mut matcher, start_offset, split_anchor(pattern))
    };
    let Some(match_range) = match_range else { return return_nil(lua) };
    lua.push_number((match_range.start + 1) as f64);
    lua.push_number(match_range.end as f64);
    2 + push_captures(lua, &matcher, 0, &match_range)
}

extern "C-unwind" fn string_match(lua: Lua) -> c_int {
    // SAFETY: the arguments stay on the stack until this function returns.
    let (subject, pattern) = unsafe { (lua.check_bytes(1), lua.check_c_string(2).to_bytes()) };
    let mut matcher = Matcher::new(lua, subject);
    match find_match(&mut matcher, get_start_offset(lua, subject), split_anchor(pattern)) {
        Some(match_range) => push_captures(lua, &matcher, 1, &match_range),
        None => return_nil(lua),
    }
}

extern "C-unwind" fn string_gmatch(lua: Lua) -> c_int {
    lua.check_string(1);
    lua.check_string(2);
    lua.set_top(2);
    lua.push_number(0.0);
    lua.push_closure(gmatch_next, 3);
    1
}

/// The iterator returned by `gmatch`. Its upvalues are the subject, the pattern and the offset at which to resume.
extern "C-unwind" fn gmatch_next(lua: Lua) -> c_int {
    let [subject, pattern, offset] = [1, 2, 3].map(lua_upvalueindex);
    // SAFETY: these two upvalues are never replaced.
    let (subject, pattern) = unsafe { (lua.to_bytes(subject), lua.check_c_string(pattern).to_bytes()) };
    let mut matcher = Matcher::new(lua, subject);
    let Some(match_range) = find_match(&mut matcher, lua.to_number(offset) as usize, (false, pattern)) else {
        return 0;
    };
    lua.push_number((match_range.end + usize::from(match_range.is_empty())) as f64);
    lua.replace(offset);
    push_captures(lua, &matcher, 1, &match_range)
}

/// Stack index of the replacement argument of `gsub`.
const REPLACEMENT: c_int = 3;

extern "C-unwind" fn string_gsub(lua: Lua) -> c_int {
    // SAFETY: the arguments stay on the stack until this function returns.
    let (subject, pattern) = unsafe { (lua.check_bytes(1), lua.check_c_string(2).to_bytes()) };
    let (is_anchored, pattern) = split_anchor(pattern);
    let limit = if lua.is_none_or_nil(4) { c_int::MAX } else { lua.check_int(4) };
    if !lua.is_string_or_number(REPLACEMENT)
        && !matches!(lua.get_type(REPLACEMENT), ffi::LUA_TTABLE | ffi::LUA_TFUNCTION)
    {
        lua.raise_argument_error(REPLACEMENT, format_args!("string/function/table expected"));
    }
    let mut matcher = Matcher::new(lua, subject);
    let mut replacement_count = 0;
    StringBuilder::build(lua, |out| {
        let (mut start_offset, mut copied_len) = (0, 0);
        while replacement_count < if is_anchored { limit.min(1) } else { limit }
            && let Some(match_range) = find_match(&mut matcher, start_offset, (is_anchored, pattern))
        {
            out.extend(&subject[copied_len..match_range.start]);
            if lua.is_string_or_number(REPLACEMENT) {
                expand_template(lua, &mut matcher, &match_range, out);
            } else {
                look_up_replacement(lua, &matcher, &match_range, out);
            }
            (start_offset, copied_len) = (match_range.end + usize::from(match_range.is_empty()), match_range.end);
            replacement_count += 1;
        }
        out.extend(&subject[copied_len..]);
    });
    lua.push_number(replacement_count.into());
    2
}

fn expand_template(lua: Lua, matcher: &mut Matcher, match_range: &Range<usize>, out: &mut StringBuilder) {
    // SAFETY: the argument stays on the stack until `gsub` returns.
    let mut template = unsafe { lua.to_bytes(REPLACEMENT) };
    matcher.step_counter.add_steps(template.len());
    while let Some(escape_offset) = memchr::memchr(b'%', template) {
        out.extend(&template[..escape_offset]);
        // Lua treats a trailing `%` as escaping the string's NUL terminator.
        match template.get(escape_offset + 1).copied().unwrap_or(0) {
            b'0' => out.extend(&matcher.subject[match_range.clone()]),
            digit @ b'1'..=b'9' => {
                push_capture(lua, matcher, usize::from(digit - b'1'), match_range);
                out.extend_from_stack(-1);
                lua.pop(1);
            }
            byte => out.push(byte),
        }
        template = template.get(escape_offset + 2..).unwrap_or_default();
    }
    out.extend(template);
}

/// Gets the replacement from the function or table argument. A false or nil result keeps the original match.
fn look_up_replacement(lua: Lua, matcher: &Matcher, match_range: &Range<usize>, out: &mut StringBuilder) {
    if lua.get_type(REPLACEMENT) == ffi::LUA_TFUNCTION {
        lua.push_copy(REPLACEMENT);
        lua.call_function(push_captures(lua, matcher, 1, match_range), 1);
    } else {
        push_capture(lua, matcher, 0, match_range);
        lua.get_table_value(REPLACEMENT);
    }
    if !lua.to_boolean(-1) {
        out.extend(&matcher.subject[match_range.clone()]);
    } else if lua.is_string_or_number(-1) {
        out.extend_from_stack(-1);
    } else {
        lua.raise_error(format_args!("invalid replacement value (a {})", lua.get_type_name(-1)));
    }
    lua.pop(1);
}

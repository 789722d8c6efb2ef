//! Replacements for the table functions that a small script can make run almost indefinitely. They call the hook
//! periodically.
//!
//! A table with 30 sparse keys can have a length of a billion, a position can be a large negative number, and
//! adversarial input makes quicksort quadratic. The results are identical to those of Lua's built-in functions.

use std::ffi::c_int;

use super::api::{Lua, StepCounter};

pub(super) fn open_library(lua: Lua) {
    lua.extend_library(c"_G", &[(c"unpack", base_unpack)]);
    lua.extend_library(
        c"table",
        &[(c"insert", table_insert), (c"remove", table_remove), (c"foreachi", table_foreachi), (c"sort", table_sort)],
    );
    lua.pop(2);
}

/// Lua's built-in `unpack` computes the range size in an `int`, which can overflow (CVE-2025-46817).
extern "C-unwind" fn base_unpack(lua: Lua) -> c_int {
    lua.check_table(1);
    let first_position = lua.get_optional_integer(2, 1) as c_int;
    let last_position = if lua.is_none_or_nil(3) { lua.len(1) as c_int } else { lua.check_int(3) };
    let count = (i64::from(last_position) - i64::from(first_position) + 1).max(0);
    let Some(count) = c_int::try_from(count).ok().filter(|&count| lua.try_reserve_stack(count)) else {
        lua.raise_error(format_args!("too many results to unpack"))
    };
    (first_position..=last_position).for_each(|position| lua.raw_get_index(1, position));
    count
}

extern "C-unwind" fn table_insert(lua: Lua) -> c_int {
    lua.check_table(1);
    let end_position = (lua.len(1) as c_int).saturating_add(1);
    let position = match lua.top() {
        2 => end_position,
        3 => lua.check_int(2),
        _ => lua.raise_error(format_args!("wrong number of arguments to 'insert'")),
    };
    move_items(lua, (position..end_position).rev(), 1);
    lua.raw_set_index(1, position);
    0
}

extern "C-unwind" fn table_remove(lua: Lua) -> c_int {
    lua.check_table(1);
    let last_position = lua.len(1) as c_int;
    let position = lua.get_optional_integer(2, last_position.into()) as c_int;
    if !(1..=last_position).contains(&position) {
        return 0;
    }
    lua.raw_get_index(1, position);
    move_items(lua, (position..last_position).map(|destination| destination + 1), -1);
    lua.push_nil();
    lua.raw_set_index(1, last_position);
    1
}

fn move_items(lua: Lua, positions: impl Iterator<Item = c_int>, offset: c_int) {
    let mut step_counter = StepCounter::new(lua);
    for position in positions {
        lua.raw_get_index(1, position);
        lua.raw_set_index(1, position + offset);
        step_counter.add_steps(4);
    }
}

extern "C-unwind" fn table_foreachi(lua: Lua) -> c_int {
    lua.check_table(1);
    lua.check_function(2);
    let mut step_counter = StepCounter::new(lua);
    for position in 1..=lua.len(1) as c_int {
        step_counter.add_steps(10);
        lua.push_copy(2);
        lua.push_number(position.into());
        lua.raw_get_index(1, position);
        lua.call_function(2, 1);
        if !lua.is_none_or_nil(-1) {
            return 1;
        }
        lua.pop(1);
    }
    0
}

extern "C-unwind" fn table_sort(lua: Lua) -> c_int {
    lua.check_table(1);
    let has_comparator = !lua.is_none_or_nil(2);
    if has_comparator {
        lua.check_function(2);
    }
    lua.set_top(2);
    // A partition scan may read up to two positions past the end.
    let len = lua.len(1).min(c_int::MAX as usize - 2) as c_int;
    Sorter { lua, has_comparator, step_counter: StepCounter::new(lua) }.sort_range(1, len);
    0
}

/// Makes the same comparisons as Lua's quicksort, so that equal items end up in the same order as in Lua.
struct Sorter {
    lua: Lua,
    has_comparator: bool,
    step_counter: StepCounter,
}

impl Sorter {
    /// Stack indexes of the two values being compared.
    const FIRST_OPERAND: c_int = 3;
    const SECOND_OPERAND: c_int = 4;

    fn is_less(&mut self, left: c_int, right: c_int) -> bool {
        let lua = self.lua;
        self.step_counter.add_steps(10);
        if !self.has_comparator {
            return lua.is_less_than(left, right);
        }
        [2, left, right].into_iter().for_each(|index| lua.push_copy(index));
        lua.call_function(2, 1);
        let is_less = lua.to_boolean(-1);
        lua.pop(1);
        is_less
    }

    fn swap_items(&self, first_position: c_int, second_position: c_int) {
        self.lua.raw_get_index(1, first_position);
        self.lua.raw_get_index(1, second_position);
        self.lua.raw_set_index(1, first_position);
        self.lua.raw_set_index(1, second_position);
    }

    /// Swaps two items if they are out of order. Returns true if it swapped them.
    fn sort_pair(&mut self, low: c_int, high: c_int) -> bool {
        self.lua.raw_get_index(1, low);
        self.lua.raw_get_index(1, high);
        let is_out_of_order = self.is_less(Self::SECOND_OPERAND, Self::FIRST_OPERAND);
        self.lua.pop(2);
        if is_out_of_order {
            self.swap_items(low, high);
        }
        is_out_of_order
    }

    /// Advances `position` by `step` to the next item on the wrong side of the pivot, which is at stack index
    /// `FIRST_OPERAND`.
    fn scan_partition(&mut self, mut position: c_int, step: c_int, bound: c_int) -> c_int {
        let (left, right) = if step > 0 {
            (Self::SECOND_OPERAND, Self::FIRST_OPERAND)
        } else {
            (Self::FIRST_OPERAND, Self::SECOND_OPERAND)
        };
        loop {
            position += step;
            self.lua.raw_get_index(1, position);
            let is_on_correct_side = self.is_less(left, right);
            self.lua.pop(1);
            if !is_on_correct_side {
                return position;
            }
            if (position - bound) * step > 0 {
                self.lua.raise_error(format_args!("invalid order function for sorting"));
            }
        }
    }

    fn sort_range(&mut self, mut low: c_int, mut high: c_int) {
        while low < high {
            self.sort_pair(low, high);
            let middle = low.midpoint(high);
            if high - low > 1 && !self.sort_pair(low, middle) {
                self.sort_pair(middle, high);
            }
            if high - low <= 2 {
                return;
            }
            self.lua.raw_get_index(1, middle);
            self.swap_items(middle, high - 1);
            let (mut left, mut right) = (low, high - 1);
            loop {
                (left, right) = (self.scan_partition(left, 1, high), self.scan_partition(right, -1, low));
                if right < left {
                    break;
                }
                self.swap_items(left, right);
            }
            self.lua.pop(1);
            self.swap_items(high - 1, left);
            // Recursing into the smaller part keeps the depth logarithmic.
            if left - low < high - left {
                self.sort_range(low, left - 1);
                low = left + 1;
            } else {
                self.sort_range(left + 1, high);
                high = left - 1;
            }
        }
    }
}

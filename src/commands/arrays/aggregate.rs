//! AROP: aggregates over a range of an array. Arithmetic has the precision of a long double, as in Redis.

use std::cmp::Ordering;

use super::arguments::{get_element, parse_range};
use super::{READ_KEY_SPECS, lookup_array};
use crate::engine::{Args, Command, Context, Error, Result};
use crate::protocol::Reply;
use crate::protocol::long_double::{LongDouble, UnpackedLongDouble};
use crate::protocol::number::{DoubleBuffer, parse_f64};
use crate::store::array::{ArrayRef, DirectedRange, Element, UNSTORED_DOUBLE_BITS, format_double};

/// An integer below this magnitude is formatted with all its digits.
const MIN_ROUNDED_INTEGER: u64 = 10u64.pow(17);
/// With a decimal point, the digits of a number of at most this length fit in an `i64`.
const MAX_SHORT_DECIMAL_BYTES: usize = 19;

pub const COMMANDS: &[Command] =
    &[Command::new("arop", -5, execute_arop).flags("readonly").acl("array").keys(READ_KEY_SPECS).indexes(2, 0).doc(
        "key start end <SUM | MIN | MAX | AND | OR | XOR | MATCH value | USED>",
        "Reduces the elements in a range of an array to one number.",
    )];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operation {
    Sum,
    Min,
    Max,
    And,
    Or,
    Xor,
    Match,
    Used,
}

const OPERATIONS: [(&str, Operation); 8] = [
    ("sum", Operation::Sum),
    ("min", Operation::Min),
    ("max", Operation::Max),
    ("and", Operation::And),
    ("or", Operation::Or),
    ("xor", Operation::Xor),
    ("match", Operation::Match),
    ("used", Operation::Used),
];

fn execute_arop(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (range, inline_limit) = (parse_range(args, 2)?, cx.inline_limit());
    let operation = OPERATIONS.into_iter().find(|(keyword, _)| args.is_keyword(4, keyword));
    let operation = match (operation.ok_or(Error::new("ERR unknown operation"))?.1, args.len()) {
        (Operation::Match, 6) => Operation::Match,
        (Operation::Match, _) => return Err(Error::new("ERR MATCH requires a value argument")),
        (operation, 5) => operation,
        _ => return Err(Error::wrong_arity("arop")),
    };
    let array = lookup_array(cx, args)?;
    inline_limit.check_read(match operation {
        Operation::Used => array.estimate_block_count(range),
        _ => array.estimate_work(range, usize::MAX),
    })?;
    match operation {
        Operation::Sum => {
            reduce_numbers(array, range, i64::checked_add, UnpackedLongDouble::add_allowing_infinity).write_to(reply)
        }
        Operation::Min => find_extreme_number(array, range, Ordering::Less).write_to(reply),
        Operation::Max => find_extreme_number(array, range, Ordering::Greater).write_to(reply),
        Operation::And => write_bitwise_reduction(reply, array, range, |left, right| left & right),
        Operation::Or => write_bitwise_reduction(reply, array, range, |left, right| left | right),
        Operation::Xor => write_bitwise_reduction(reply, array, range, |left, right| left ^ right),
        Operation::Match => reply.write_count(count_equal_elements(array, range, get_element(args, 5))),
        Operation::Used => reply.write_count(array.count_in_range(range, usize::MAX)),
    }
    Ok(())
}

fn count_equal_elements(array: ArrayRef, range: DirectedRange, target: Element) -> usize {
    let mut count = 0;
    array.visit_range(range, |_, element| {
        count += usize::from(element == target);
        true
    });
    count
}

fn write_bitwise_reduction(
    reply: &mut Reply,
    array: ArrayRef,
    range: DirectedRange,
    combine: impl Fn(i64, i64) -> i64,
) {
    let mut result = None;
    array.visit_range(range, |_, element| {
        let integer = match element {
            Element::Integer(integer) => Some(integer),
            Element::Text(text) => parse_number(&text).and_then(UnpackedLongDouble::truncate),
        };
        if let Some(integer) = integer {
            result = Some(result.map_or(integer, |result| combine(result, integer)));
        }
        true
    });
    match result {
        Some(integer) => reply.write_integer(integer),
        None => reply.write_null(),
    }
}

/// The result of SUM, MIN or MAX for the elements so far.
#[derive(Clone, Copy)]
enum Accumulator {
    /// No element was a number.
    Empty,
    Integer(i64),
    Float(UnpackedLongDouble),
    NotANumber,
}

impl Accumulator {
    #[inline(never)]
    fn add_element(
        &mut self,
        element: Element,
        combine: impl Fn(UnpackedLongDouble, UnpackedLongDouble) -> Option<UnpackedLongDouble>,
    ) {
        let number = match (element, *self) {
            (Element::Integer(integer), Self::Empty) => return *self = Self::Integer(integer),
            (Element::Integer(integer), _) => Some(integer.into()),
            (Element::Text(text), _) => parse_number(&text),
        };
        let result = match (*self, number) {
            (_, None) | (Self::NotANumber, _) => return,
            (Self::Empty, number) => number,
            (Self::Integer(integer), Some(number)) => combine(integer.into(), number),
            (Self::Float(result), Some(number)) => combine(result, number),
        };
        *self = result.map_or(Self::NotANumber, Self::Float);
    }

    fn write_to(self, reply: &mut Reply) {
        match self {
            Self::Empty => reply.write_null(),
            Self::Integer(integer) if integer.unsigned_abs() < MIN_ROUNDED_INTEGER => reply.write_bulk(integer),
            Self::Integer(integer) => reply.write_bulk(LongDouble::from(integer).to_general_format()),
            Self::Float(number) => reply.write_bulk(number.pack().to_general_format()),
            Self::NotANumber => reply.write_bulk("nan"),
        }
    }
}

/// Reduces the numeric elements with `combine_integers` until that fails or one is not an integer, then with `combine`.
fn reduce_numbers(
    array: ArrayRef,
    range: DirectedRange,
    combine_integers: impl Fn(i64, i64) -> Option<i64>,
    combine: impl Fn(UnpackedLongDouble, UnpackedLongDouble) -> Option<UnpackedLongDouble>,
) -> Accumulator {
    let mut accumulator = Accumulator::Empty;
    array.visit_range(range, |_, element| {
        if let (Accumulator::Integer(result), Element::Integer(integer)) = (&mut accumulator, element)
            && let Some(new_result) = combine_integers(*result, integer)
        {
            *result = new_result;
        } else {
            accumulator.add_element(element, &combine);
        }
        true
    });
    accumulator
}

/// Returns the first number that no other number precedes in `order`.
#[inline(always)]
fn find_extreme_number(array: ArrayRef, range: DirectedRange, order: Ordering) -> Accumulator {
    reduce_numbers(
        array,
        range,
        move |result, integer| Some(if order.is_lt() { result.min(integer) } else { result.max(integer) }),
        move |result, number| Some(if number.compare(result) == order { number } else { result }),
    )
}

/// Parses an element that is not an integer. Redis stores some decimals as doubles, and computes with that precision.
#[inline]
fn parse_number(text: &[u8]) -> Option<UnpackedLongDouble> {
    let decimal = parse_short_decimal(text);
    decimal
        .and_then(|(digits, fraction_len)| UnpackedLongDouble::from_decimal_if_exact_double(digits, fraction_len))
        .or_else(|| parse_stored_double(text).map(UnpackedLongDouble::from_double))
        .or_else(|| decimal.map(|(digits, fraction_len)| UnpackedLongDouble::from_decimal(digits, fraction_len)))
        .or_else(|| LongDouble::parse(text).map(Into::into))
}

/// Returns the non-zero double that Redis stores instead of `text`, if there is one.
#[inline]
fn parse_stored_double(text: &[u8]) -> Option<f64> {
    parse_f64(text).filter(|&number| {
        number.to_bits() & UNSTORED_DOUBLE_BITS == 0
            && number.is_normal()
            && text.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'.' | b'-'))
            && format_double(number, &mut DoubleBuffer::new()).eq(text)
    })
}

/// Returns the digits of a short number with a fraction and no exponent, and the length of that fraction. Returns
/// `None` for negative zero.
#[inline]
fn parse_short_decimal(text: &[u8]) -> Option<(i64, u32)> {
    let (sign, text) = text.strip_prefix(b"-").map_or((1, text), |magnitude| (-1, magnitude));
    if text.len() > MAX_SHORT_DECIMAL_BYTES {
        return None;
    }
    let (mut digits, mut fraction_len) = (0, 0);
    for (position, &byte) in text.iter().enumerate() {
        match byte {
            b'0'..=b'9' => digits = digits * 10 + u64::from(byte - b'0'),
            b'.' if fraction_len == 0 && position + 1 < text.len() => fraction_len = text.len() - position - 1,
            _ => return None,
        }
    }
    (fraction_len > 0 && (digits > 0 || sign > 0)).then(|| (sign * digits.cast_signed(), fraction_len as u32))
}

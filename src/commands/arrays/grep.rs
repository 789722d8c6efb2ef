//! ARGREP: searches a range of an array for elements that match predicates.

use std::rc::Rc;

use memchr::memmem::Finder;

use super::arguments::{parse_index, parse_limit};
use super::regex::{Regex, RegexCompiler};
use super::{READ_KEY_SPECS, lookup_array, write_index, write_index_and_element};
use crate::engine::{Args, Command, Context, Error, InlineLimit, Result};
use crate::protocol::{Reply, ToBulk, glob};
use crate::store::array::{ArrayRef, DirectedRange};

const MAX_PREDICATE_COUNT: usize = 250;
const MAX_REGEX_BYTES: usize = 2048;
/// The number of bytes of an element, or of a glob pattern, that multiply a predicate's work by one more.
const SEARCHED_BYTES_PER_WORK_UNIT: usize = 32;

pub const COMMANDS: &[Command] =
    &[Command::new("argrep", -6, execute_argrep).flags("readonly").acl("array").keys(READ_KEY_SPECS).doc(
        "key start end <EXACT string | MATCH string | GLOB pattern | RE pattern ...> \
         [AND | OR | LIMIT limit | WITHVALUES | NOCASE ...]",
        "Returns the indexes of the elements in a range that match strings, glob patterns or regular expressions.",
    )];

#[derive(Clone, Copy, PartialEq, Eq)]
enum PredicateKind {
    Exact,
    Substring,
    Glob,
    Regex,
}

const PREDICATE_KINDS: [(&str, PredicateKind); 4] = [
    ("exact", PredicateKind::Exact),
    ("match", PredicateKind::Substring),
    ("glob", PredicateKind::Glob),
    ("re", PredicateKind::Regex),
];

#[derive(Default)]
struct Options<'a> {
    patterns: Vec<(PredicateKind, &'a [u8])>,
    max_count: Option<usize>,
    should_match_all: bool,
    should_ignore_case: bool,
    should_return_values: bool,
}

impl<'a> Options<'a> {
    fn parse(args: &Args<'a>) -> Result<Self> {
        let (mut options, mut arg_index) = (Self::default(), 4);
        while arg_index < args.len() {
            let is_keyword = |keyword| args.is_keyword(arg_index, keyword);
            if let Some((_, kind)) = PREDICATE_KINDS.into_iter().find(|(keyword, _)| is_keyword(keyword)) {
                arg_index += 1;
                options.add_pattern(kind, args.get(arg_index).ok_or(Error::SYNTAX)?)?;
            } else if is_keyword("limit") {
                arg_index += 1;
                options.max_count = Some(parse_limit(args, arg_index)?);
            } else if is_keyword("and") || is_keyword("or") {
                options.should_match_all = is_keyword("and");
            } else if is_keyword("nocase") {
                options.should_ignore_case = true;
            } else if is_keyword("withvalues") {
                options.should_return_values = true;
            } else {
                return Err(Error::SYNTAX);
            }
            arg_index += 1;
        }
        if options.patterns.is_empty() { Err(Error::SYNTAX) } else { Ok(options) }
    }

    fn add_pattern(&mut self, kind: PredicateKind, pattern: &'a [u8]) -> Result {
        if self.patterns.len() == MAX_PREDICATE_COUNT {
            return Err(format!("ERR too many predicates, maximum is {MAX_PREDICATE_COUNT}").into());
        }
        if kind == PredicateKind::Regex && pattern.len() > MAX_REGEX_BYTES {
            return Err(format!("ERR regular expression is too long, maximum is {MAX_REGEX_BYTES} bytes").into());
        }
        self.patterns.push((kind, pattern));
        Ok(())
    }
}

enum Predicate<'a> {
    Exact(&'a [u8]),
    /// The needle is in lowercase if case is ignored.
    Substring(Box<Finder<'a>>),
    Glob(&'a [u8]),
    Regex(Rc<Regex>),
}

/// The predicates of one command.
struct Matcher<'a> {
    predicates: Vec<Predicate<'a>>,
    should_match_all: bool,
    should_ignore_case: bool,
    lowercase_buffer: Vec<u8>,
}

impl<'a> Matcher<'a> {
    /// Returns `None` if `can_defer` is set and the regular expressions are too large to compile on the main thread.
    fn compile(options: &Options<'a>, can_defer: bool) -> Result<Option<Self>> {
        let Options { should_match_all, should_ignore_case, .. } = *options;
        let (mut predicates, mut compiler) = (Vec::new(), RegexCompiler::new(should_ignore_case, can_defer));
        for &(kind, pattern) in &options.patterns {
            predicates.push(match kind {
                PredicateKind::Exact => Predicate::Exact(pattern),
                PredicateKind::Substring if should_ignore_case => {
                    Predicate::Substring(Box::new(Finder::new(&pattern.to_ascii_lowercase()).into_owned()))
                }
                PredicateKind::Substring => Predicate::Substring(Box::new(Finder::new(pattern))),
                PredicateKind::Glob => Predicate::Glob(pattern),
                PredicateKind::Regex => match compiler.compile(pattern)? {
                    Some(regex) => Predicate::Regex(regex),
                    None => return Ok(None),
                },
            });
        }
        Ok(Some(Self { predicates, should_match_all, should_ignore_case, lowercase_buffer: Vec::new() }))
    }

    /// Estimates the work of matching a short element.
    fn estimate_work(&self) -> usize {
        let estimate_predicate_work = |predicate: &Predicate| match predicate {
            Predicate::Exact(_) | Predicate::Substring(_) => 1,
            Predicate::Glob(pattern) => 1 + pattern.len() / SEARCHED_BYTES_PER_WORK_UNIT,
            Predicate::Regex(regex) => regex.estimate_work(),
        };
        self.predicates.iter().map(estimate_predicate_work).sum()
    }

    #[inline]
    fn matches(&mut self, text: &[u8]) -> bool {
        let (should_ignore_case, lowercase_text) = (self.should_ignore_case, &mut self.lowercase_buffer);
        let mut results = self.predicates.iter().map(|predicate| match predicate {
            Predicate::Exact(expected) if should_ignore_case => text.eq_ignore_ascii_case(expected),
            Predicate::Exact(expected) => text == *expected,
            Predicate::Substring(finder) if should_ignore_case => {
                lowercase_text.clear();
                lowercase_text.extend(text.iter().map(u8::to_ascii_lowercase));
                finder.find(lowercase_text).is_some()
            }
            Predicate::Substring(finder) => finder.find(text).is_some(),
            // As in Redis, not even `*` matches an empty element.
            Predicate::Glob(pattern) if text.is_empty() => pattern.is_empty(),
            Predicate::Glob(pattern) if should_ignore_case => glob::matches_ignoring_case(pattern, text),
            Predicate::Glob(pattern) => glob::matches(pattern, text),
            Predicate::Regex(regex) => regex.is_match(text),
        });
        // The first result that is false for AND, or true for OR, is the result of all.
        results.any(|is_match| is_match != self.should_match_all) != self.should_match_all
    }
}

/// Parses an index, `-` for the first or `+` for the last. Returns `None` for `+`.
fn parse_bound(text: &[u8]) -> Result<Option<u64>> {
    match text {
        b"-" => Ok(Some(0)),
        b"+" => Ok(None),
        _ => parse_index(text).map(Some),
    }
}

fn execute_argrep(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (bounds, options) = ([parse_bound(&args[2])?, parse_bound(&args[3])?], Options::parse(args)?);
    let inline_limit = cx.inline_limit();
    let deferral = inline_limit.check_read(usize::MAX);
    let Some(mut matcher) = Matcher::compile(&options, deferral.is_err())? else {
        // An invalid regular expression takes precedence over a wrong type, so the job reports both.
        _ = lookup_array(cx, args);
        return deferral;
    };
    let array = lookup_array(cx, args)?;
    let [start, end] = bounds.map(|bound| bound.unwrap_or_else(|| array.len().saturating_sub(1)));
    let indexes = find_matches(array, DirectedRange::new(start, end), &mut matcher, &options, inline_limit, reply)?;
    reply.write_array_len(indexes.len());
    reply.write_elements(indexes, |reply, index| {
        match options.should_return_values.then(|| array.get(index)).flatten() {
            Some(element) => write_index_and_element(reply, index, element),
            None => write_index(reply, index),
        }
    });
    Ok(())
}

/// Returns the indexes of the matching elements. A search with a LIMIT may end early, so it is deferred only once it
/// has reached `inline_limit`.
fn find_matches(
    array: ArrayRef,
    range: DirectedRange,
    matcher: &mut Matcher,
    options: &Options,
    inline_limit: InlineLimit,
    reply: &Reply,
) -> Result<Vec<u64>> {
    let (max_count, work_per_unit) = (options.max_count.unwrap_or(usize::MAX), matcher.estimate_work());
    inline_limit.check_read(array.estimate_work(range, max_count).saturating_mul(work_per_unit))?;
    let (mut indexes, mut remaining_unit_count) = (Vec::new(), inline_limit.max_work() / work_per_unit);
    let is_complete = array.visit_range(range, |index, element| {
        element.with_bytes(|text| {
            let unit_count = 1 + text.len() / SEARCHED_BYTES_PER_WORK_UNIT;
            if unit_count > remaining_unit_count {
                return false;
            }
            remaining_unit_count -= unit_count;
            if matcher.matches(text) {
                indexes.push(index);
            }
            indexes.len() < max_count && !reply.is_cancelled()
        })
    });
    if !is_complete && indexes.len() < max_count {
        inline_limit.check_read(usize::MAX)?;
    }
    Ok(indexes)
}

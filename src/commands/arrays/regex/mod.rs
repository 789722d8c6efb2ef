//! The regular expressions of ARGREP. They match bytes with a lazy DFA, in time linear in the length of the text.

mod syntax;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use regex_automata::Input;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::nfa::thompson::{self, WhichCaptures};

use crate::engine::{Error, Result};

/// The maximum size of the automata of one command.
const MAX_COMPILED_BYTES: usize = 4 << 20;
/// Larger automata are compiled by a job, and are not cached.
const MAX_INLINE_COMPILED_BYTES: usize = 32 << 10;
/// The least size that an automaton counts as, for the fixed cost of compiling it.
const MIN_COMPILED_BYTES: usize = 4 << 10;
/// The size at which a DFA discards the states that it has computed. A large automaton gets the minimum that it needs.
const DFA_CACHE_BYTES: usize = 128 << 10;
const MAX_NESTING_DEPTH: u32 = 250;
const MAX_CACHED_REGEX_COUNT: usize = 8;
const NFA_STATES_PER_WORK_UNIT: usize = 16;

const TOO_COMPLEX_ERROR: Error = Error::new("ERR regular expression is too complex");

thread_local! {
    /// The most recently compiled small expressions. Compiling one takes longer than searching a typical array.
    static RECENT_REGEXES: RefCell<VecDeque<Rc<Regex>>> = const { RefCell::new(VecDeque::new()) };
}

pub struct Regex {
    pattern: Box<[u8]>,
    should_ignore_case: bool,
    dfa: DFA,
    dfa_cache: RefCell<Cache>,
}

impl Regex {
    /// Returns `None` if the automaton would exceed `max_bytes`.
    fn compile(pattern: &[u8], should_ignore_case: bool, max_bytes: usize) -> Result<Option<Self>> {
        let syntax_config = regex_automata::util::syntax::Config::new()
            .unicode(false)
            .utf8(false)
            .dot_matches_new_line(true)
            .case_insensitive(should_ignore_case)
            .nest_limit(MAX_NESTING_DEPTH);
        let nfa_config =
            thompson::Config::new().utf8(false).which_captures(WhichCaptures::None).nfa_size_limit(Some(max_bytes));
        let translated_pattern = syntax::translate_pattern(pattern)?;
        let nfa = match thompson::Compiler::new().syntax(syntax_config).configure(nfa_config).build(&translated_pattern)
        {
            Ok(nfa) => nfa,
            Err(error) if error.size_limit().is_some() => return Ok(None),
            Err(_) => return Err(TOO_COMPLEX_ERROR),
        };
        let dfa_config = DFA::config().cache_capacity(DFA_CACHE_BYTES).skip_cache_capacity_check(true);
        let dfa = DFA::builder().configure(dfa_config).build_from_nfa(nfa).map_err(|_| TOO_COMPLEX_ERROR)?;
        Ok(Some(Self { pattern: pattern.into(), should_ignore_case, dfa_cache: dfa.create_cache().into(), dfa }))
    }

    /// Returns true if any part of `text` matches.
    #[inline]
    pub fn is_match(&self, text: &[u8]) -> bool {
        let result = self.dfa.try_search_fwd(&mut self.dfa_cache.borrow_mut(), &Input::new(text).earliest(true));
        result.expect("the DFA has no quit bytes and never gives up").is_some()
    }

    /// Estimates the work of matching a short text.
    pub fn estimate_work(&self) -> usize {
        1 + self.dfa.get_nfa().states().len() / NFA_STATES_PER_WORK_UNIT
    }
}

/// Compiles the regular expressions of one command, which share a size limit.
pub struct RegexCompiler {
    should_ignore_case: bool,
    can_defer: bool,
    remaining_bytes: usize,
}

impl RegexCompiler {
    pub fn new(should_ignore_case: bool, can_defer: bool) -> Self {
        let remaining_bytes = if can_defer { MAX_INLINE_COMPILED_BYTES } else { MAX_COMPILED_BYTES };
        Self { should_ignore_case, can_defer, remaining_bytes }
    }

    /// Returns `None` if the command must be deferred.
    pub fn compile(&mut self, pattern: &[u8]) -> Result<Option<Rc<Regex>>> {
        if pattern.is_empty() {
            return Err(Error::new("ERR regular expression is empty"));
        }
        let Some(regex) = RECENT_REGEXES.with_borrow_mut(|regexes| self.find_or_compile(pattern, regexes))? else {
            return if self.can_defer { Ok(None) } else { Err(TOO_COMPLEX_ERROR) };
        };
        let compiled_bytes = regex.dfa.get_nfa().memory_usage().max(MIN_COMPILED_BYTES);
        self.remaining_bytes = self.remaining_bytes.saturating_sub(compiled_bytes);
        Ok(Some(regex))
    }

    fn find_or_compile(&self, pattern: &[u8], recent_regexes: &mut VecDeque<Rc<Regex>>) -> Result<Option<Rc<Regex>>> {
        let is_equal =
            |regex: &&Rc<Regex>| *regex.pattern == *pattern && regex.should_ignore_case == self.should_ignore_case;
        if let Some(regex) = recent_regexes.iter().find(is_equal) {
            return Ok(Some(Rc::clone(regex)));
        }
        let regex = Regex::compile(pattern, self.should_ignore_case, self.remaining_bytes)?.map(Rc::new);
        if let Some(regex) = regex.as_ref().filter(|it| it.dfa.get_nfa().memory_usage() <= MAX_INLINE_COMPILED_BYTES) {
            recent_regexes.truncate(MAX_CACHED_REGEX_COUNT - 1);
            recent_regexes.push_front(Rc::clone(regex));
        }
        Ok(regex)
    }
}

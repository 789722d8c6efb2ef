//! Templates for generating random commands, in a notation close to that of a manual page.
//!
//! | Notation | Expands to |
//! |---|---|
//! | `WORD` | itself; an uppercase word is sometimes sent in lowercase or mixed case |
//! | `'a b'`, `''` | exactly the quoted text |
//! | `{name}` | a placeholder: a function, or another template |
//! | `{-3..20}` | an integer in that inclusive range |
//! | `(a\|b c)` | one of the alternatives |
//! | `[a\|b c]` | one of the alternatives or, with probability 1/2, nothing |
//! | `x...` | `x` one to four times, as separate arguments |
//! | `x...{50..200}` | `x` a number of times in that range |
//! | `#(a b)` | a number from one to four, and then the group that many times |
//!
//! Spaces separate arguments, and adjacent parts are concatenated: `member:{1..200}` is one argument.

use std::ops::RangeInclusive;
use std::str::FromStr;

use fastrand::Rng;

const DEFAULT_REPEAT_RANGE: RangeInclusive<usize> = 1..=4;

/// A command's name and arguments.
pub type Command = Vec<Vec<u8>>;

/// The expansion of a placeholder.
#[derive(Clone, Copy)]
pub enum Expansion {
    /// A template; its alternatives need no enclosing parentheses.
    Template(&'static str),
    /// Generates one argument that the notation cannot express.
    Function(fn(&mut Rng) -> Vec<u8>),
}

/// A placeholder's name and expansion.
pub type Placeholder = (&'static str, Expansion);

/// A parsed template.
pub enum Template {
    Text(&'static str),
    Keyword(&'static str),
    Integer(RangeInclusive<i64>),
    Function(fn(&mut Rng) -> Vec<u8>),
    Space,
    Sequence(Vec<Template>),
    Choice(Vec<Template>),
    Optional(Box<Template>),
    Repeated(Box<Template>, RangeInclusive<usize>),
    Counted(Box<Template>),
}

impl Template {
    /// Parses `text`, and panics if it is malformed. If several `placeholders` have the same name, the first is used.
    pub fn parse(text: &'static str, placeholders: &[Placeholder]) -> Template {
        let mut parser = Parser { text, remaining: text, placeholders };
        let template = parser.parse_alternatives();
        assert!(parser.remaining.is_empty(), "unexpected {:?} in {text:?}", parser.remaining);
        template
    }

    pub fn generate_command(&self, rng: &mut Rng) -> Command {
        let mut builder = CommandBuilder::default();
        self.expand_into(rng, &mut builder);
        builder.end_argument();
        builder.arguments
    }

    fn expand_into(&self, rng: &mut Rng, builder: &mut CommandBuilder) {
        match self {
            Template::Text(text) => builder.append(text),
            Template::Keyword(word) => builder.append(randomize_case(word, rng)),
            Template::Integer(range) => builder.append(rng.i64(range.clone()).to_string()),
            Template::Function(function) => builder.append(function(rng)),
            Template::Space => builder.end_argument(),
            Template::Sequence(parts) => parts.iter().for_each(|part| part.expand_into(rng, builder)),
            Template::Choice(alternatives) => alternatives[rng.usize(..alternatives.len())].expand_into(rng, builder),
            Template::Optional(inner) if rng.bool() => inner.expand_into(rng, builder),
            Template::Optional(_) => {}
            Template::Repeated(inner, repeat_range) => {
                inner.expand_repeatedly(rng.usize(repeat_range.clone()), rng, builder)
            }
            Template::Counted(inner) => {
                let count = rng.usize(DEFAULT_REPEAT_RANGE);
                builder.append(count.to_string());
                inner.expand_repeatedly(count, rng, builder);
            }
        }
    }

    fn expand_repeatedly(&self, count: usize, rng: &mut Rng, builder: &mut CommandBuilder) {
        for _ in 0..count {
            builder.end_argument();
            self.expand_into(rng, builder);
        }
    }
}

fn randomize_case(word: &str, rng: &mut Rng) -> Vec<u8> {
    match rng.u8(..8) {
        0 => word.to_ascii_lowercase().into_bytes(),
        1 => word.bytes().map(|byte| if rng.bool() { byte.to_ascii_lowercase() } else { byte }).collect(),
        _ => word.into(),
    }
}

fn parse_range<T: FromStr>(text: &str) -> Option<RangeInclusive<T>> {
    let (low, high) = text.split_once("..")?;
    Some(low.parse().ok()?..=high.parse().ok()?)
}

#[derive(Default)]
struct CommandBuilder {
    arguments: Command,
    /// `None` between arguments, which is not the same as an empty argument.
    current_argument: Option<Vec<u8>>,
}

impl CommandBuilder {
    fn append(&mut self, bytes: impl AsRef<[u8]>) {
        self.current_argument.get_or_insert_default().extend_from_slice(bytes.as_ref());
    }

    fn end_argument(&mut self) {
        self.arguments.extend(self.current_argument.take());
    }
}

struct Parser<'a> {
    text: &'static str,
    remaining: &'static str,
    placeholders: &'a [Placeholder],
}

impl Parser<'_> {
    fn parse_alternatives(&mut self) -> Template {
        let mut alternatives = vec![self.parse_sequence()];
        while self.consume_prefix("|") {
            alternatives.push(self.parse_sequence());
        }
        Template::Choice(alternatives)
    }

    fn parse_sequence(&mut self) -> Template {
        let mut parts = Vec::new();
        while !self.remaining.is_empty() && !self.remaining.starts_with(['|', ')', ']']) {
            let part = self.parse_part();
            parts.push(if self.consume_prefix("...") {
                Template::Repeated(Box::new(part), self.parse_repeat_range())
            } else {
                part
            });
        }
        Template::Sequence(parts)
    }

    fn parse_repeat_range(&mut self) -> RangeInclusive<usize> {
        if self.consume_prefix("{") {
            parse_range(self.consume_until('}')).expect("invalid repeat range")
        } else {
            DEFAULT_REPEAT_RANGE
        }
    }

    fn parse_part(&mut self) -> Template {
        if self.consume_prefix(" ") {
            Template::Space
        } else if self.consume_prefix("#(") {
            Template::Counted(Box::new(self.parse_group(")")))
        } else if self.consume_prefix("(") {
            self.parse_group(")")
        } else if self.consume_prefix("[") {
            Template::Optional(Box::new(self.parse_group("]")))
        } else if self.consume_prefix("'") {
            Template::Text(self.consume_until('\''))
        } else if self.consume_prefix("{") {
            self.parse_placeholder()
        } else {
            self.parse_word()
        }
    }

    fn parse_group(&mut self, closing_delimiter: &str) -> Template {
        let inner = self.parse_alternatives();
        assert!(self.consume_prefix(closing_delimiter), "missing {closing_delimiter} in {:?}", self.text);
        inner
    }

    fn parse_placeholder(&mut self) -> Template {
        let name = self.consume_until('}');
        if let Some(range) = parse_range(name) {
            return Template::Integer(range);
        }
        match self.placeholders.iter().find(|(placeholder_name, _)| *placeholder_name == name) {
            Some((_, Expansion::Template(text))) => Template::parse(text, self.placeholders),
            Some((_, Expansion::Function(function))) => Template::Function(*function),
            None => panic!("unknown placeholder {{{name}}} in {:?}", self.text),
        }
    }

    fn parse_word(&mut self) -> Template {
        let end = self.remaining.find([' ', '|', '(', ')', '[', ']', '{', '\'']).unwrap_or(self.remaining.len());
        let (word, rest) = self.remaining.split_at(end);
        self.remaining = rest;
        if word.contains(char::is_lowercase) { Template::Text(word) } else { Template::Keyword(word) }
    }

    fn consume_until(&mut self, closing_delimiter: char) -> &'static str {
        let (content, rest) = self
            .remaining
            .split_once(closing_delimiter)
            .unwrap_or_else(|| panic!("missing {closing_delimiter} in {:?}", self.text));
        self.remaining = rest;
        content
    }

    fn consume_prefix(&mut self, prefix: &str) -> bool {
        self.remaining.strip_prefix(prefix).map(|rest| self.remaining = rest).is_some()
    }
}

#[test]
fn template_generates_exactly_its_forms() {
    let template = Template::parse("a [b|'' {n}] k{1..2}", &[("n", Expansion::Template("x|y z"))]);
    let mut rng = Rng::with_seed(1);
    let forms: std::collections::BTreeSet<String> =
        (0..500).map(|_| String::from_utf8(template.generate_command(&mut rng).join(&b'/')).unwrap()).collect();
    let expected = ["a//x/k1", "a//x/k2", "a//y/z/k1", "a//y/z/k2", "a/b/k1", "a/b/k2", "a/k1", "a/k2"];
    assert_eq!(Vec::from_iter(forms), expected);
}

#[test]
fn counted_group_starts_with_its_count() {
    let template = Template::parse("#(k v)", &[]);
    let mut rng = Rng::with_seed(1);
    for _ in 0..50 {
        let command = template.generate_command(&mut rng);
        assert_eq!(command[0], (command.len() / 2).to_string().as_bytes());
    }
}

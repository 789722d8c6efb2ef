//! Parses a command's usage string, such as `key [NX | XX] member [member ...]`, into the argument tree of COMMAND
//! DOCS.
//!
//! `[...]` is optional, `<...>` only groups, `|` separates alternatives, and a name without lowercase letters is a
//! literal token.

use crate::protocol::Reply;

#[derive(Clone, Debug, PartialEq)]
enum ArgumentType {
    Token(&'static str),
    Value(&'static str),
    OneOf(Vec<Argument>),
    Block(Vec<Argument>),
}

/// A node of the argument tree: one argument or a group.
#[derive(Clone, Debug, PartialEq)]
pub struct Argument {
    argument_type: ArgumentType,
    is_optional: bool,
    is_multiple: bool,
}

/// Parses `usage`. Returns `None` if the brackets are unbalanced or a group is empty.
pub fn parse(mut usage: &'static str) -> Option<Vec<Argument>> {
    if usage.is_empty() {
        return Some(Vec::new());
    }
    Some(match parse_group(&mut usage, "")? {
        Argument { argument_type: ArgumentType::Block(children), is_multiple: false, .. } => children,
        argument => vec![argument],
    })
}

/// Consumes and returns the next bracket, `|` or name of `input`. Returns an empty string at the end of `input`.
fn read_lexeme(input: &mut &'static str) -> &'static str {
    let text = input.trim_start();
    let lexeme;
    (lexeme, *input) = text.split_at(text.find([' ', '[', ']', '<', '>', '|']).map_or(text.len(), |end| end.max(1)));
    lexeme
}

fn parse_group(input: &mut &'static str, closing_delimiter: &str) -> Option<Argument> {
    let (mut alternatives, mut sequence, mut is_multiple) = (Vec::new(), Vec::new(), false);
    loop {
        match read_lexeme(input) {
            lexeme if lexeme == closing_delimiter => break,
            "" | "]" | ">" => return None,
            "|" => alternatives.push(Argument::from_parts(std::mem::take(&mut sequence), ArgumentType::Block)?),
            "..." => is_multiple = true,
            "<" => sequence.push(parse_group(input, ">")?),
            "[" => {
                let mut optional_group = Argument { is_optional: true, ..parse_group(input, "]")? };
                // `a b [a b ...]` is one required group that repeats.
                let repeated_arguments = match &optional_group.argument_type {
                    ArgumentType::Block(children) => children.clone(),
                    argument_type => vec![Argument::new(argument_type.clone())],
                };
                if optional_group.is_multiple && sequence.ends_with(&repeated_arguments) {
                    sequence.truncate(sequence.len() - repeated_arguments.len());
                    optional_group.is_optional = false;
                }
                sequence.push(optional_group);
            }
            lexeme if lexeme.contains(char::is_lowercase) => sequence.push(Argument::new(ArgumentType::Value(lexeme))),
            lexeme => sequence.push(Argument::new(ArgumentType::Token(lexeme))),
        }
    }
    alternatives.push(Argument::from_parts(sequence, ArgumentType::Block)?);
    Argument::from_parts(alternatives, ArgumentType::OneOf)
        .map(|group| Argument { is_multiple: group.is_multiple || is_multiple, ..group })
}

impl Argument {
    fn new(argument_type: ArgumentType) -> Self {
        Self { argument_type, is_optional: false, is_multiple: false }
    }

    fn from_parts(mut children: Vec<Self>, make_group: fn(Vec<Self>) -> ArgumentType) -> Option<Self> {
        if children.len() > 1 { Some(Self::new(make_group(children))) } else { children.pop() }
    }

    fn build_name(&self) -> String {
        match &self.argument_type {
            ArgumentType::Token(name) | ArgumentType::Value(name) => name.to_lowercase(),
            ArgumentType::OneOf(children) | ArgumentType::Block(children) => {
                children.iter().map(Self::build_name).collect::<Vec<_>>().join("-")
            }
        }
    }

    /// Writes the COMMAND DOCS map of this argument.
    pub fn write_docs(&self, reply: &mut Reply) {
        let flags = [(self.is_optional, "optional"), (self.is_multiple, "multiple")];
        let flags: Vec<_> = flags.into_iter().filter_map(|(is_set, flag)| is_set.then_some(flag)).collect();
        reply.write_map_len(3 + usize::from(!flags.is_empty()));
        ["name", &self.build_name(), "type"].iter().for_each(|element| reply.write_bulk(element));
        match &self.argument_type {
            ArgumentType::Token(token) => {
                ["pure-token", "token", token].iter().for_each(|element| reply.write_bulk(element))
            }
            ArgumentType::Value(name) => {
                ["string", "display_text", name].iter().for_each(|element| reply.write_bulk(element))
            }
            ArgumentType::OneOf(children) | ArgumentType::Block(children) => {
                reply.write_bulk(if matches!(self.argument_type, ArgumentType::OneOf(_)) { "oneof" } else { "block" });
                write_arguments(children, reply);
            }
        }
        if !flags.is_empty() {
            reply.write_bulk("flags");
            reply.write_set_len(flags.len());
            flags.iter().for_each(|flag| reply.write_status(flag));
        }
    }
}

/// Writes the `arguments` field of a map.
pub fn write_arguments(arguments: &[Argument], reply: &mut Reply) {
    reply.write_bulk("arguments");
    reply.write_array_len(arguments.len());
    arguments.iter().for_each(|argument| argument.write_docs(reply));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repetition_merges_with_preceding_arguments() {
        let arguments = parse("key [NX | EX seconds] field value [field value ...]").unwrap();
        let actual: Vec<_> =
            arguments.iter().map(|it| format!("{} {} {}", it.build_name(), it.is_optional, it.is_multiple)).collect();
        assert_eq!(actual, ["key false false", "nx-ex-seconds true false", "field-value false true"]);
        assert!(["a [b", "a]", "[]", "<a | >"].into_iter().all(|usage| parse(usage).is_none()));
    }

    #[test]
    fn every_command_has_a_summary_and_a_usage_that_parses() {
        let table = crate::commands::get_command_table();
        let commands = table.ids().map(|id| &table[id]);
        let invalid_commands = commands.filter(|command| command.summary.is_empty() || parse(command.usage).is_none());
        assert_eq!(invalid_commands.map(|command| command.name).collect::<Vec<_>>(), [""; 0]);
    }
}

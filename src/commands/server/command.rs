//! COMMAND and its subcommands, which report the command table to clients and proxies.

use super::usage_parser;
use crate::engine::{
    Args, Command, CommandFlags, CommandId, CommandTable, Context, Error, FindKeys, Handler, KeyFlags, KeySearchStart,
    KeySpec, OwnedArgs, Result,
};
use crate::modules;
use crate::protocol::{Reply, glob};

const UNORDERED_OUTPUT_TIP: &str = "nondeterministic_output_order";

const fn define_command(name: &'static str, arity: i32, handler: Handler) -> Command {
    Command::new(name, arity, handler).flags("loading stale").acl("connection")
}

pub const COMMANDS: &[Command] = &[
    define_command("command", -1, execute_command_info)
        .tips(UNORDERED_OUTPUT_TIP)
        .doc("", "Returns the details of all commands."),
    Command::help("command|help").acl("connection"),
    define_command("command|count", 2, execute_command_count).doc("", "Counts the commands."),
    define_command("command|info", -2, execute_command_info)
        .tips(UNORDERED_OUTPUT_TIP)
        .doc("[command-name [command-name ...]]", "Returns the arity, flags and key positions of commands."),
    define_command("command|docs", -2, execute_command_docs)
        .tips(UNORDERED_OUTPUT_TIP)
        .doc("[command-name [command-name ...]]", "Returns the summaries and arguments of commands."),
    define_command("command|list", -2, execute_command_list)
        .tips(UNORDERED_OUTPUT_TIP)
        .doc("[FILTERBY <MODULE module-name | ACLCAT category | PATTERN pattern>]", "Returns the names of commands."),
    define_command("command|getkeys", -3, execute_command_getkeys)
        .doc("command [arg [arg ...]]", "Extracts the key names from a command."),
    define_command("command|getkeysandflags", -3, execute_command_getkeys)
        .doc("command [arg [arg ...]]", "Extracts the key names from a command, with their access flags."),
];

fn iter_enabled_commands(cx: &Context) -> impl Iterator<Item = CommandId> {
    let table = cx.engine.commands;
    table.iter_registered().filter(move |&id| !table.is_disabled(id) && cx.is_command_visible(id))
}

fn iter_top_level_commands(cx: &Context) -> impl Iterator<Item = CommandId> {
    iter_enabled_commands(cx).filter(|&id| cx.engine.commands.parent(id).is_none())
}

/// Returns the commands named in `args` (`None` for an unknown name), or all top-level commands if none is named.
fn select_commands(cx: &Context, args: &Args) -> Vec<Option<CommandId>> {
    if args.len() > 2 {
        args.iter_from(2)
            .map(|name| cx.engine.commands.find_by_name(name).filter(|&id| cx.is_command_visible(id)))
            .collect()
    } else {
        iter_top_level_commands(cx).map(Some).collect()
    }
}

fn execute_command_count(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    reply.write_count(iter_top_level_commands(cx).count());
    Ok(())
}

fn execute_command_info(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let ids = select_commands(cx, args);
    reply.write_array_len(ids.len());
    for id in ids {
        match id {
            Some(id) => write_command_info(cx.engine.commands, id, reply),
            None => reply.write_null(),
        }
    }
    Ok(())
}

fn write_status_set(names: impl Iterator<Item = String>, reply: &mut Reply) {
    let names: Vec<_> = names.collect();
    reply.write_set_len(names.len());
    names.iter().for_each(|name| reply.write_status(name));
}

fn write_key_flags(flags: KeyFlags, reply: &mut Reply) {
    // RO, RW, OW and RM stay in uppercase.
    write_status_set(
        flags.iter_names().map(|(name, _)| if name.len() == 2 { name.into() } else { name.to_lowercase() }),
        reply,
    );
}

fn write_command_info(table: &CommandTable, id: CommandId, reply: &mut Reply) {
    let command = &table[id];
    reply.write_array_len(10);
    reply.write_bulk(command.name);
    reply.write_integer(command.arity.into());
    write_status_set(
        (command.flags & CommandFlags::PUBLIC_FLAGS).iter_names().map(|(name, _)| name.to_lowercase()),
        reply,
    );
    get_legacy_key_range(command.key_specs).into_iter().for_each(|number| reply.write_integer(number as i64));
    write_status_set(command.get_acl_categories().iter_names().map(|name| format!("@{name}")), reply);
    reply.write_set_len(command.tips.split_whitespace().count());
    command.tips.split_whitespace().for_each(|tip| reply.write_bulk(tip));
    reply.write_set_len(command.key_specs.len());
    command.key_specs.iter().for_each(|spec| write_key_spec(spec, reply));
    reply.write_set_len(table.subcommands(id).len());
    table.subcommands(id).iter().for_each(|&id| write_command_info(table, id, reply));
}

/// Returns the legacy first key, last key and step, by merging the adjacent index-based ranges of `specs`.
fn get_legacy_key_range(specs: &[KeySpec]) -> [isize; 3] {
    let ranges = specs.iter().filter_map(|spec| match (spec.begin_search, spec.find_keys) {
        (KeySearchStart::Index(first), FindKeys::Range { last_offset: last, step, .. }) => {
            Some([first as isize, if last < 0 { last } else { first as isize + last }, step as isize])
        }
        _ => None,
    });
    ranges
        .reduce(|merged_range, next_range| {
            if next_range[0] == merged_range[1] + 1 {
                [merged_range[0], next_range[1], merged_range[2]]
            } else {
                merged_range
            }
        })
        .unwrap_or_default()
}

fn write_key_spec(spec: &KeySpec, reply: &mut Reply) {
    fn write_spec_section(
        reply: &mut Reply,
        section_name: &str,
        spec_type: &str,
        keyword: Option<&str>,
        integer_fields: &[(&str, isize)],
    ) {
        reply.write_bulk(section_name);
        reply.write_map_len(2);
        ["type", spec_type, "spec"].iter().for_each(|element| reply.write_bulk(element));
        reply.write_map_len(integer_fields.len() + usize::from(keyword.is_some()));
        keyword
            .into_iter()
            .flat_map(|keyword| ["keyword".to_owned(), keyword.to_uppercase()])
            .for_each(|it| reply.write_bulk(it));
        for &(name, number) in integer_fields {
            reply.write_bulk(name);
            reply.write_integer(number as i64);
        }
    }
    reply.write_map_len(3);
    reply.write_bulk("flags");
    write_key_flags(spec.flags, reply);
    match spec.begin_search {
        KeySearchStart::Index(index) => {
            write_spec_section(reply, "begin_search", "index", None, &[("index", index as isize)])
        }
        KeySearchStart::Keyword(keyword, start_from) => {
            write_spec_section(reply, "begin_search", "keyword", Some(keyword), &[("startfrom", start_from)])
        }
        KeySearchStart::Unknown => write_spec_section(reply, "begin_search", "unknown", None, &[]),
    }
    let (spec_type, integer_fields): (_, &[_]) = match (spec.begin_search, spec.find_keys) {
        (KeySearchStart::Unknown, _) => ("unknown", &[]),
        (_, FindKeys::Range { last_offset: last, step, limit }) => {
            ("range", &[("lastkey", last), ("keystep", step as isize), ("limit", limit as isize)])
        }
        (_, FindKeys::KeyNum { step }) => ("keynum", &[("keynumidx", 0), ("firstkey", 1), ("keystep", step as isize)]),
    };
    write_spec_section(reply, "find_keys", spec_type, None, integer_fields);
}

fn execute_command_docs(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let ids: Vec<_> = select_commands(cx, args).into_iter().flatten().collect();
    write_docs(cx.engine.commands, &ids, reply);
    Ok(())
}

fn write_docs(table: &CommandTable, ids: &[CommandId], reply: &mut Reply) {
    reply.write_map_len(ids.len());
    for &id in ids {
        let (command, subcommands) = (&table[id], table.subcommands(id));
        let arguments = usage_parser::parse(command.usage).unwrap_or_default();
        reply.write_bulk(command.name);
        reply.write_map_len(2 + usize::from(!arguments.is_empty()) + usize::from(!subcommands.is_empty()));
        ["summary", command.summary, "group", table.group(id)].iter().for_each(|element| reply.write_bulk(element));
        if !arguments.is_empty() {
            usage_parser::write_arguments(&arguments, reply);
        }
        if !subcommands.is_empty() {
            reply.write_bulk("subcommands");
            write_docs(table, subcommands, reply);
        }
    }
}

fn execute_command_list(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let is_filter = |filter_type| args.len() == 5 && args.is_keyword(2, "filterby") && args.is_keyword(3, filter_type);
    let matches_filter: fn(&Command, &Args) -> bool = match args.len() {
        2 => |_, _| true,
        _ if is_filter("module") => {
            |command, args| modules::get_command_module_name(command).is_some_and(|name| args.is_keyword(4, name))
        }
        _ if is_filter("aclcat") => {
            |command, args| command.get_acl_categories().iter_names().any(|name| args.is_keyword(4, name))
        }
        _ if is_filter("pattern") => |command, args| glob::matches_ignoring_case(args.at(4), command.name.as_bytes()),
        _ => return Err(Error::SYNTAX),
    };
    let table = cx.engine.commands;
    reply.write_bulk_array(Vec::from_iter(
        iter_enabled_commands(cx).filter(|&id| matches_filter(&table[id], args)).map(|id| table[id].name),
    ));
    Ok(())
}

fn execute_command_getkeys(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (table, target_args) = (cx.engine.commands, OwnedArgs::build(|command| command.args(args.iter_from(2))));
    let target_args = target_args.args();
    let id = table.find_ignoring_arity(&target_args).filter(|&id| cx.is_command_visible(id));
    let command = &table[id.ok_or(Error::new("ERR Invalid command specified"))?];
    let has_module_key_callback = command.flags.contains(CommandFlags::MODULE | CommandFlags::MOVABLEKEYS);
    let has_conditions = command.executes_transaction() && target_args.len() > 1;
    if !has_module_key_callback
        && !has_conditions
        && command.key_specs.iter().all(|spec| spec.flags.contains(KeyFlags::NOT_KEY))
    {
        return Err(Error::new("ERR The command has no key arguments"));
    }
    if !command.accepts_args(&target_args) {
        return Err(Error::new("ERR Invalid number of arguments specified for command"));
    }
    let mut keys = Vec::new();
    command.visit_keys(&target_args, |index, flags| keys.push((target_args.at(index), flags)));
    let has_invalid_key_count = |spec: &KeySpec| {
        matches!(spec.find_keys, FindKeys::KeyNum { .. }) && spec.find_key_indexes(&target_args).len() == 0
    };
    if (keys.is_empty() || command.key_specs.iter().any(has_invalid_key_count))
        && !command.flags.contains(CommandFlags::NO_MANDATORY_KEYS)
    {
        return Err(Error::new("ERR Invalid arguments specified for command"));
    }
    reply.write_array_len(keys.len());
    for (key, flags) in keys {
        if args.is_keyword(1, "getkeys") {
            reply.write_bulk(key);
        } else {
            reply.write_array_len(2);
            reply.write_bulk(key);
            write_key_flags(flags, reply);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::commands::testing::Harness;

    #[test]
    fn command_introspection_reflects_declarations() {
        let mut server = Harness::new();
        server.assert_replies(&[
            ("COMMAND GETKEYSANDFLAGS watch a b", "[[a, [+RO]], [b, [+RO]]]"),
            ("COMMAND GETKEYS memory usage a", "[a]"),
            ("COMMAND GETKEYS ping a", "-ERR The command has no key arguments"),
            ("COMMAND LIST FILTERBY PATTERN CONFIG|?ET", "[config|get, config|set]"),
            ("COMMAND GETKEYS zinterstore a 5 b", "-ERR Invalid arguments specified for command"),
            ("COMMAND INFO nothing", "[nil]"),
            (
                "COMMAND DOCS echo nothing",
                "[echo, [summary, Returns the message., group, connection, arguments, \
                 [[name, message, type, string, display_text, message]]]]",
            ),
        ]);
        assert!(
            server.run_command("COMMAND INFO watch").contains("+allow_busy], :1, :-1, :1, [+@fast, +@transaction]")
        );
    }
}

//! The commands that read the fields of exact paths, and PHPATHCOUNT.

use super::field_group::{FieldArgs, parse_path_groups};
use super::{define_read_command, read_fields, read_path_hash, write_field_map, write_values};
use crate::engine::{Args, Command, Context, Error, Result};
use crate::protocol::Reply;

pub const COMMANDS: &[Command] = &[
    define_read_command("phget", -4, execute_phget)
        .flags("readonly fast")
        .members(2, 0)
        .doc("key path field [field ...]", "Returns the values of some fields of a path in a path hash."),
    define_read_command("phmget", -6, execute_phmget).flags("readonly fast").members(2, 0).doc(
        "key path FIELDS numfields field [field ...] [path FIELDS numfields field [field ...] ...]",
        "Returns the values of some fields of several paths in a path hash, as one list.",
    ),
    define_read_command("phgetall", 3, execute_phgetall)
        .tips("nondeterministic_output_order")
        .members(2, 0)
        .doc("key path", "Lists the fields of a path in a path hash, with their values."),
    define_read_command("phpathexists", 3, execute_phpathexists)
        .flags("readonly fast")
        .members(2, 0)
        .doc("key path", "Checks whether a path hash has a path."),
    define_read_command("phpathcount", -2, execute_phpathcount)
        .doc("key [PREFIX prefix]", "Counts the paths of a path hash, or those that start with a prefix."),
];

fn execute_phget(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let fields = read_fields(cx, args)?;
    reply.write_array_len(args.len() - 3);
    write_values(fields, args.get_keys(3..args.len()), reply);
    Ok(())
}

fn execute_phmget(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let groups = parse_path_groups(args, FieldArgs::Name)?;
    let path_hash = read_path_hash(cx, args)?;
    reply.write_array_len(groups.clone().map(|(_, names)| names.len()).sum());
    for (path, names) in groups {
        write_values(path_hash.and_then(|path_hash| path_hash.get_fields(path)), args.get_keys(names), reply);
    }
    Ok(())
}

fn execute_phgetall(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let limit = cx.inline_limit();
    match read_fields(cx, args)? {
        Some(fields) => {
            limit.check_read(fields.estimate_work(fields.len()))?;
            write_field_map(fields, reply);
        }
        None => reply.write_map_len(0),
    }
    Ok(())
}

fn execute_phpathexists(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    reply.write_integer(read_fields(cx, args)?.is_some().into());
    Ok(())
}

fn execute_phpathcount(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let prefix = match args.len() {
        2 => &[],
        4 if args.is_keyword(2, "prefix") => args.at(3),
        _ => return Err(Error::SYNTAX),
    };
    reply.write_count(read_path_hash(cx, args)?.map_or(0, |path_hash| path_hash.count_paths(prefix)));
    Ok(())
}

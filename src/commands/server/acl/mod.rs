//! ACL and its subcommands. The engine stores the users and enforces their permissions.

#[cfg(test)]
mod role_tests;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use super::settings_write::reply_after_write;
use crate::engine::{
    AclCategories, AclLogEntry, Args, Command, Context, Error, Handler, OwnedArgs, Result, Selector, User, Users,
    format_excerpt,
};
use crate::protocol::Reply;

const ALL_NODES_TIPS: &str = "request_policy:all_nodes response_policy:all_succeeded";

const fn define_command(name: &'static str, arity: i32, handler: Handler) -> Command {
    Command::new(name, arity, handler).flags("noscript loading stale")
}

const fn define_admin_command(name: &'static str, arity: i32, handler: Handler) -> Command {
    define_command(name, arity, handler).flags("admin")
}

/// Defines an admin subcommand whose arguments are redacted, since they may contain a password, even by mistake.
const fn define_redacted_command(name: &'static str, arity: i32, handler: Handler) -> Command {
    define_admin_command(name, arity, handler).secrets(|_, index| index > 1)
}

pub const COMMANDS: &[Command] = &[
    Command::container("acl", "Manages users and their permissions."),
    Command::help("acl|help"),
    define_command("acl|cat", -2, execute_acl_cat)
        .doc("[category]", "Lists the ACL categories, or the commands in a category."),
    define_command("acl|genpass", -2, execute_acl_genpass)
        .doc("[bits]", "Returns a random password, of 256 bits by default."),
    define_command("acl|whoami", 2, execute_acl_whoami).doc("", "Returns the name of this connection's user."),
    define_redacted_command("acl|setuser", -3, execute_acl_setuser)
        .tips(ALL_NODES_TIPS)
        .doc("username [rule [rule ...]]", "Creates or modifies a user."),
    define_redacted_command("acl|deluser", -3, execute_acl_deluser)
        .tips(ALL_NODES_TIPS)
        .doc("username [username ...]", "Removes users, and closes their connections."),
    define_redacted_command("acl|getuser", 3, execute_acl_getuser)
        .doc("username", "Returns the flags, password hashes and permissions of a user."),
    define_redacted_command("acl|setrole", -3, execute_acl_setrole)
        .tips(ALL_NODES_TIPS)
        .doc("rolename [rule [rule ...]]", "Creates or modifies a role."),
    define_redacted_command("acl|delrole", -3, execute_acl_delrole)
        .tips(ALL_NODES_TIPS)
        .doc("rolename [rolename ...]", "Removes roles that no user has."),
    define_redacted_command("acl|getrole", 3, execute_acl_getrole)
        .doc("rolename", "Returns the permissions of a role, and the users that have it."),
    define_admin_command("acl|roles", 2, execute_acl_roles).doc("", "Lists the names of the roles."),
    define_admin_command("acl|digest", 2, execute_acl_digest)
        .doc("", "Returns a hash of all users and roles, for comparing servers."),
    define_redacted_command("acl|dryrun", -4, execute_acl_dryrun)
        .doc("username command [arg [arg ...]]", "Checks whether a user may run a command, without running it."),
    define_admin_command("acl|list", 2, execute_acl_list).doc("", "Returns the rules of every role and user."),
    define_admin_command("acl|users", 2, execute_acl_users).doc("", "Lists the usernames."),
    define_admin_command("acl|log", -2, execute_acl_log)
        .doc("[count | RESET]", "Returns or clears recent authentication failures and permission denials."),
    define_admin_command("acl|load", 2, execute_acl_load).doc("", "Replaces all users with those in the ACL file."),
    define_admin_command("acl|save", 2, execute_acl_save)
        .tips(ALL_NODES_TIPS)
        .doc("", "Writes all users to the ACL file."),
];

fn get_optional_argument<'a>(args: &Args<'a>) -> Result<Option<&'a [u8]>> {
    if args.len() > 3 { Err(Error::subcommand_syntax(args)) } else { Ok(args.get(2)) }
}

fn execute_acl_cat(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let Some(name) = get_optional_argument(args)? else {
        reply.write_bulk_array(Vec::from_iter(AclCategories::ALL.iter_names()));
        return Ok(());
    };
    let category = AclCategories::from_category_name(name)
        .ok_or_else(|| format!("ERR Unknown category '{}'", format_excerpt(name)))?;
    let commands = cx.engine.commands.iter_registered().map(|id| &cx.engine.commands[id]);
    reply.write_bulk_array(Vec::from_iter(
        commands.filter(|it| it.get_acl_categories().contains(category)).map(|it| it.name),
    ));
    Ok(())
}

fn execute_acl_genpass(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let bits @ 1..=4096 = get_optional_argument(args)?.map_or(Ok(256), |_| args.parse_integer(2))? else {
        return Err(Error::new(
            "ERR ACL GENPASS argument must be the number of bits for the output password, a positive number up to 4096",
        ));
    };
    let mut digits = vec![0; (bits as usize).div_ceil(4)];
    cx.host
        .fill_secure_random(&mut digits)
        .map_err(|error| format!("ERR Cannot read from the system's random number generator: {error}"))?;
    digits.iter_mut().for_each(|digit| *digit = b"0123456789abcdef"[usize::from(*digit % 16)]);
    reply.write_bulk(digits);
    Ok(())
}

fn execute_acl_whoami(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    reply.write_optional_bulk(cx.client().user().map(|user| &*user.name));
    Ok(())
}

fn execute_acl_setuser(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    cx.apply_user_rules(args.at(2), &Vec::from_iter(args.iter_from(3))).map(|()| reply.write_ok())
}

fn execute_acl_deluser(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    cx.remove_users(args.iter_from(2)).map(|count| reply.write_count(count))
}

fn execute_acl_setrole(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    cx.apply_role_rules(args.at(2), &Vec::from_iter(args.iter_from(3))).map(|()| reply.write_ok())
}

fn execute_acl_delrole(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    cx.engine.admission.remove_roles(args.iter_from(2)).map(|count| reply.write_count(count))
}

fn write_selector(selector: &Selector, includes_databases: bool, reply: &mut Reply) {
    let fields = [
        ("commands", selector.format_command_rules()),
        ("keys", selector.format_key_rules()),
        ("channels", selector.format_channel_rules()),
    ];
    let databases_field = includes_databases.then(|| ("databases", selector.format_database_rules()));
    for (name, rules) in fields.into_iter().chain(databases_field) {
        reply.write_bulk(name);
        reply.write_bulk(rules.join(&b' '));
    }
}

/// Writes the fields of the root selector of a user or role, and the `selectors` field.
fn write_permissions(user: &User, includes_databases: bool, reply: &mut Reply) {
    write_selector(&user.root_selector, includes_databases, reply);
    reply.write_bulk("selectors");
    reply.write_array_len(user.selectors.len());
    for selector in &user.selectors {
        reply.write_map_len(3 + usize::from(includes_databases));
        write_selector(selector, includes_databases, reply);
    }
}

/// The reply has Valkey's fields, `databases` and `roles`, only for a user that Redis could not represent.
fn execute_acl_getuser(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let Some(user) = cx.engine.admission.users().get(args.at(2)) else {
        reply.write_null();
        return Ok(());
    };
    let has_valkey_fields = user.uses_valkey_rules();
    reply.write_map_len(if has_valkey_fields { 8 } else { 6 });
    reply.write_bulk("flags");
    reply.write_set_len(user.get_flag_names().len());
    user.get_flag_names().into_iter().for_each(|flag| reply.write_bulk(flag));
    reply.write_bulk("passwords");
    reply.write_bulk_array(user.password_hashes());
    write_permissions(user, has_valkey_fields, reply);
    if has_valkey_fields {
        reply.write_bulk("roles");
        reply.write_bulk_array(user.iter_role_names());
    }
    Ok(())
}

fn execute_acl_getrole(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let users = cx.engine.admission.users();
    let Some(role) = users.get_role(args.at(2)) else {
        reply.write_null();
        return Ok(());
    };
    reply.write_map_len(6);
    write_permissions(role, true, reply);
    reply.write_bulk("users");
    reply.write_bulk_array(Vec::from_iter(users.iter_role_members(&role.name).map(|user| &*user.name)));
    Ok(())
}

fn execute_acl_roles(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    reply.write_bulk_array(cx.engine.admission.users().iter_role_names());
    Ok(())
}

fn execute_acl_digest(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    reply.write_bulk(&cx.engine.admission.users().compute_digest()[..]);
    Ok(())
}

fn execute_acl_dryrun(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let build_not_found_error =
        |object_type, index| format!("ERR {object_type} '{}' not found", format_excerpt(args.at(index)));
    let user = cx.engine.admission.users().get(args.at(2)).ok_or_else(|| build_not_found_error("User", 2))?;
    let (table, target_args) = (cx.engine.commands, OwnedArgs::build(|command| command.args(args.iter_from(3))));
    let target_args = target_args.args();
    let id = table.find_ignoring_arity(&target_args).ok_or_else(|| build_not_found_error("Command", 3))?;
    if !table[id].accepts_args(&target_args) {
        return Err(Error::wrong_arity(table[id].name));
    }
    match user.check_command_in_database(table, id, &target_args, Some(cx.db)) {
        Ok(()) => reply.write_ok(),
        Err(denial) => reply.write_bulk(denial.format_message(user, table[id].name, &target_args, true)),
    }
    Ok(())
}

fn execute_acl_list(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    reply.write_bulk_array(cx.engine.admission.users().format_acl_file_lines());
    Ok(())
}

fn execute_acl_users(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    reply.write_bulk_array(cx.engine.admission.users().iter().map(|user| &*user.name));
    Ok(())
}

fn execute_acl_log(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let count = match get_optional_argument(args)? {
        None => 10,
        Some(_) if args.is_keyword(2, "reset") => {
            cx.engine.admission.acl_log_mut().clear();
            reply.write_ok();
            return Ok(());
        }
        Some(_) => args.parse_integer(2)?.max(0) as usize,
    };
    let entries = cx.engine.admission.acl_log().entries().iter().take(count);
    reply.write_array_len(entries.len());
    for AclLogEntry { id, event: denial, count, created_at, updated_at, client_info } in entries {
        reply.write_map_len(10);
        reply.write_bulk("count");
        reply.write_integer(*count as i64);
        ["reason", denial.reason, "context", denial.context].iter().for_each(|element| reply.write_bulk(element));
        [&b"object"[..], &denial.object, b"username", &denial.user_name]
            .iter()
            .for_each(|element| reply.write_bulk(element));
        reply.write_bulk("age-seconds");
        reply.write_double((cx.now() - updated_at) as f64 / 1000.0);
        reply.write_bulk("client-info");
        reply.write_bulk(client_info);
        for (name, number) in
            [("entry-id", *id as i64), ("timestamp-created", *created_at), ("timestamp-last-updated", *updated_at)]
        {
            reply.write_bulk(name);
            reply.write_integer(number);
        }
    }
    Ok(())
}

fn get_acl_file_path(cx: &Context) -> Result<PathBuf> {
    cx.config().aclfile.clone().ok_or(Error::new(
        "ERR This Redis instance is not configured to use an ACL file. You may want to specify users via the ACL \
         SETUSER command and then issue a CONFIG REWRITE (assuming you have a Redis configuration file set) in order \
         to store users in the Redis configuration.",
    ))
}

fn execute_acl_load(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    let path = get_acl_file_path(cx)?;
    let text = cx.host.read_settings_file(&path);
    let users = text.and_then(|text| Users::from_config_or_file(cx.engine.commands, cx.config(), Some(&text)));
    let users = users.map_err(|reason| format!("ERR {reason}. No user has been changed"))?;
    cx.engine.set_users(users, Some(cx.client_id));
    reply.write_ok();
    Ok(())
}

fn execute_acl_save(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    let (path, mut text) =
        (get_acl_file_path(cx)?, Vec::from_iter(cx.engine.admission.users().format_acl_file_lines()).join(&b'\n'));
    text.push(b'\n');
    let write = cx.host.replace_settings_file(&path, text);
    reply_after_write(cx, write, "ERR There was an error trying to save the ACLs", reply)
}

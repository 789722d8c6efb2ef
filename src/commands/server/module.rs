//! MODULE and its subcommands. `modules/loading.rs` implements loading and unloading.

use crate::engine::{Args, Command, Context, Error, Result, format_excerpt};
use crate::modules::{self, SettingValues};
use crate::protocol::Reply;

const PROTECTED_FLAGS: &str = "admin noscript no_async_loading protected loads_modules";

pub const COMMANDS: &[Command] = &[
    Command::container("module", "Loads and unloads modules."),
    Command::help("module|help"),
    Command::new("module|list", 2, execute_module_list)
        .flags("admin noscript")
        .tips("nondeterministic_output_order")
        .doc("", "Lists the loaded modules."),
    Command::new("module|load", -3, |cx, args, reply| load_module(cx, args, 3, SettingValues::new(), reply))
        .flags(PROTECTED_FLAGS)
        .doc("path [arg [arg ...]]", "Loads a module."),
    Command::new("module|loadex", -3, execute_module_loadex)
        .secrets(|args, index| index > 4 && args.is_keyword(index - 2, "config"))
        .flags(PROTECTED_FLAGS)
        .doc(
            "path [CONFIG name value [CONFIG name value ...]] [ARGS arg [arg ...]]",
            "Loads a module, with values for its settings.",
        ),
    Command::new("module|unload", 3, execute_module_unload).flags(PROTECTED_FLAGS).doc("name", "Unloads a module."),
];

fn execute_module_list(_: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    modules::write_module_list(reply);
    Ok(())
}

/// Implements MODULE LOAD and LOADEX. The module's arguments start at `args[first_arg_index]`.
fn load_module(
    cx: &mut Context,
    args: &Args,
    first_arg_index: usize,
    mut config_values: SettingValues,
    reply: &mut Reply,
) -> Result {
    let path_and_args = [args.at(2)].into_iter().chain(args.iter_from(first_arg_index)).map(Vec::from).collect();
    modules::load_module(cx, path_and_args, &mut config_values, true).map_err(|reason| {
        tracing::warn!("Module {:?} failed to load: {reason}", format_excerpt(args.at(2)));
        format!("ERR Error loading the extension: {reason}")
    })?;
    reply.write_ok();
    Ok(())
}

fn execute_module_loadex(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (mut config_values, mut index) = (SettingValues::new(), 3);
    while args.is_keyword(index, "config") && index + 2 < args.len() {
        config_values.insert(format_excerpt(args.at(index + 1)).to_ascii_lowercase(), args.at(index + 2).into());
        index += 3;
    }
    if index < args.len() && !args.is_keyword(index, "args") {
        return Err(Error::new("ERR Error loading the extension: expected CONFIG name value, or ARGS, after the path"));
    }
    load_module(cx, args, index + 1, config_values, reply)
}

fn execute_module_unload(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    modules::unload_module(cx, args.at(2)).map_err(|reason| format!("ERR Error unloading module: {reason}"))?;
    reply.write_ok();
    Ok(())
}

//! CONFIG and its subcommands. The settings are declared in `config/settings.rs`.

use std::collections::BTreeMap;

use super::config_info::{execute_config_info, find_matching_pattern};
use super::settings_write::reply_after_write;
use crate::config::{self, ConfigSetError, Setting};
use crate::engine::{Args, Command, Context, Error, Result, format_excerpt};
use crate::modules::{self, SettingChange, SettingFlags};
use crate::protocol::{Reply, glob};

const CONFIG_FLAGS: &str = "admin noscript loading stale";
const ALL_NODES_TIPS: &str = "request_policy:all_nodes response_policy:all_succeeded";

pub const COMMANDS: &[Command] = &[
    Command::container("config", "Reads and modifies the configuration."),
    Command::help("config|help"),
    Command::new("config|get", -3, execute_config_get)
        .flags(CONFIG_FLAGS)
        .doc("parameter [parameter ...]", "Returns the settings whose names match the patterns."),
    Command::new("config|info", -3, execute_config_info)
        .flags(CONFIG_FLAGS)
        .doc("pattern [pattern ...]", "Returns the types, flags and valid values of the settings that match."),
    Command::new("config|set", -4, execute_config_set)
        .secrets(|args, index| index > 0 && is_secret_setting(args.at(index - 1)))
        .flags(CONFIG_FLAGS)
        .tips(ALL_NODES_TIPS)
        .doc("parameter value [parameter value ...]", "Atomically sets one or more settings."),
    Command::new("config|rewrite", 2, execute_config_rewrite)
        .flags(CONFIG_FLAGS)
        .tips(ALL_NODES_TIPS)
        .doc("", "Writes the current settings and users to the configuration file."),
    Command::new("config|resetstat", 2, execute_config_resetstat)
        .flags(CONFIG_FLAGS)
        .tips(ALL_NODES_TIPS)
        .doc("", "Resets the statistics that INFO reports."),
];

fn is_secret_setting(name: &[u8]) -> bool {
    config::find_setting(&format_excerpt(name)).is_some_and(|it| it.is_secret)
        || modules::find_setting(name).is_some_and(|it| it.flags.contains(SettingFlags::SENSITIVE))
}

fn execute_config_get(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let (mut matched_settings, module_settings) = (BTreeMap::new(), modules::get_all_settings());
    // Reply with a literal name exactly as the client sent it, since the client uses it as the lookup key.
    let get_reply_name = |name: &str, is_hidden| {
        let pattern = find_matching_pattern(args, name, is_hidden)?;
        Some(if glob::is_literal(pattern) { pattern } else { name.as_bytes() }.to_vec())
    };
    for setting in &module_settings {
        let name = get_reply_name(&setting.name, setting.flags.contains(SettingFlags::HIDDEN));
        matched_settings.extend(name.map(|name| (name, setting.get_value(cx))));
    }
    for (name, setting) in config::iter_runtime_settings() {
        let name = get_reply_name(name, setting.is_hidden);
        matched_settings.extend(name.map(|name| (name, setting.format_value(cx.config()))));
    }
    reply.write_map_len(matched_settings.len());
    for (name, value) in matched_settings {
        reply.write_bulk(name);
        reply.write_bulk(value);
    }
    Ok(())
}

fn build_set_error(name: &str, reason: &str) -> Error {
    format!("ERR CONFIG SET failed (possibly related to argument '{name}') - {reason}").into()
}

fn execute_config_set(cx: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    if !args.len().is_multiple_of(2) {
        return Err(Error::SYNTAX);
    }
    let may_set_protected = cx.has_permission(cx.config().enable_protected_configs);
    let (mut new_config, mut changed_settings) = (cx.config().clone(), Vec::<&Setting>::new());
    let mut module_changes = Vec::<SettingChange>::new();
    for index in (2..args.len()).step_by(2) {
        let name = format_excerpt(args.at(index));
        if let Some(setting) = modules::find_setting(args.at(index)) {
            let is_repeated = module_changes.iter().any(|(previous_setting, _)| previous_setting.name == setting.name);
            let rejection_reason = setting
                .get_config_set_error(may_set_protected, cx.engine.admission.is_loading())
                .or(is_repeated.then_some("duplicate parameter"));
            rejection_reason.map_or(Ok(()), |reason| Err(build_set_error(&name, reason)))?;
            module_changes.push((setting, args.at(index + 1).into()));
            continue;
        }
        let build_unknown_error =
            || Error::from(format!("ERR Unknown option or number of arguments for CONFIG SET - '{name}'"));
        let setting = config::find_setting(&name).ok_or_else(build_unknown_error)?;
        if setting.is_protected && !may_set_protected {
            return Err(build_set_error(&name, "can't set protected config"));
        }
        if changed_settings.iter().any(|previous_setting| previous_setting.name == setting.name) {
            return Err(build_set_error(&name, "duplicate parameter"));
        }
        changed_settings.push(setting);
        new_config.set(&name, args.at(index + 1)).map_err(|error| match error {
            ConfigSetError::Unknown => build_unknown_error(),
            ConfigSetError::Immutable => build_set_error(&name, "can't set immutable config"),
            ConfigSetError::Invalid(reason) => build_set_error(setting.name, &reason),
        })?;
    }
    new_config.check_consistency().map_err(|(name, reason)| build_set_error(name, reason))?;
    let rollback_changes = modules::apply_setting_changes(cx, &module_changes)
        .map_err(|(name, reason)| build_set_error(&name, &reason))?;
    if let Err(error) = cx.host.apply_config(cx.engine.config(), &new_config, &changed_settings) {
        let _ = modules::apply_setting_changes(cx, &rollback_changes);
        return Err(build_set_error(error.setting, &error.reason));
    }
    cx.engine.set_config(new_config);
    // Seal the change log segment, so that the new persistence and replication settings apply from the next command.
    if !cx.is_nested() {
        cx.host.flush_change_log(cx.engine);
    }
    modules::notify_config_change(cx, args.iter_from(2).step_by(2));
    reply.write_ok();
    Ok(())
}

fn execute_config_rewrite(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    let mut config = cx.config().clone();
    let path = config.file.clone().ok_or(Error::new("ERR The server is running without a config file"))?;
    if config.aclfile.is_none() {
        cx.engine.admission.users().export_to_config(cx.engine.commands, &mut config);
    }
    modules::export_to_config(cx, &mut config);
    let write = cx.host.rewrite_config(&path, config);
    reply_after_write(cx, write, "ERR Rewriting config file", reply)
}

fn execute_config_resetstat(cx: &mut Context, _: &Args, reply: &mut Reply) -> Result {
    cx.engine.reset_stats();
    cx.host.reset_stats();
    reply.write_ok();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::build_set_error;
    use crate::commands::testing::Harness;

    #[test]
    fn get_lists_each_matching_setting_once() {
        Harness::new().assert_replies(&[
            ("CONFIG GET h[z] hz DYNAMIC-*", "[dynamic-hz, yes, hz, 10]"),
            ("CONFIG GET HZ", "[HZ, 10]"),
            ("CONFIG GET nothing", "[]"),
        ]);
    }

    #[test]
    fn set_changes_every_setting_or_none() {
        let mut server = Harness::new();
        for (setting_args, name, reason) in [
            ("timeout x", "timeout", "argument couldn't be parsed into an integer"),
            ("HZ 30", "HZ", "duplicate parameter"),
            ("databases 2", "databases", "can't set immutable config"),
            ("dir /", "dir", "can't set protected config"),
            ("tls-ciphers \"\\xff\"", "tls-ciphers", "argument must be valid UTF-8"),
        ] {
            assert_eq!(
                server.run_command(&format!("CONFIG SET hz 20 {setting_args}")),
                format!("-{}", build_set_error(name, reason))
            );
            assert_eq!(server.engine.config().hz, 10);
        }
        server.assert_replies(&[
            ("CONFIG SET hz 20 timeout 5", "+OK"),
            ("CONFIG GET hz timeout", "[hz, 20, timeout, 5]"),
        ]);
    }
}

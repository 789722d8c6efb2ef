//! The lines that CONFIG REWRITE writes for a setting, independent of the file format.

use super::byte_codec::ConfigArg;
use super::declaration::Support;
use super::redis_syntax;
use super::settings::{Config, Setting};

/// One directive to write.
pub(super) struct DirectiveLine {
    pub args: Vec<ConfigArg>,
    /// True if the line is a ternkv extension: Redis might reject it.
    pub is_extension: bool,
}

/// The replacement lines for one setting.
pub(super) struct SettingEdit {
    pub setting: &'static Setting,
    /// Empty if the setting is to be removed.
    pub lines: Vec<DirectiveLine>,
    /// True if the lines must be written at the end of the file instead of at the setting's current position.
    pub must_be_last: bool,
}

/// Returns the arguments of each line, for a setting that has one line per item. Returns `None` for other settings.
fn get_item_lines(setting: &Setting, config: &Config) -> Option<Vec<Vec<ConfigArg>>> {
    match setting.name {
        "user" => Some(config.users.clone()),
        "role" => Some(config.roles.clone()),
        "loadmodule" => Some(config.modules.clone()),
        "rename-command" => {
            Some(config.renames.iter().map(|(name, new_name)| vec![name.clone(), new_name.clone()]).collect())
        }
        _ => None,
    }
}

impl SettingEdit {
    /// Builds the edit that gives `setting` its value in `config`. `inherited_config` is the configuration that the
    /// file produces without its own lines for `setting`. If it is `Some`, the lines are written last.
    pub fn new(setting: &'static Setting, config: &Config, inherited_config: Option<&Config>) -> Self {
        let (value, must_be_last) = (setting.format_value(config), inherited_config.is_some());
        let apply_and_format = |args: &[ConfigArg], repeat_count| {
            let mut scratch_config = Config::default();
            (0..repeat_count)
                .try_for_each(|iteration| setting.parse_and_store(&mut scratch_config, args, iteration > 0))
                .ok()
                .map(|()| setting.format_value(&scratch_config))
        };
        let mut args = Vec::from_iter(value.split(|&byte| byte == b' ').map(Vec::from));
        if apply_and_format(&args, 1).as_ref() != Some(&value) {
            args = vec![value.clone()];
        }
        let items = get_item_lines(setting, config);
        let is_cumulative = items.is_some() || apply_and_format(&args, 2) != apply_and_format(&args, 1);
        let mut lines = match items {
            Some(items) => items,
            None if setting.name == "replicaof" && value.is_empty() => {
                Vec::from_iter(must_be_last.then(|| vec![b"no".to_vec(), b"one".to_vec()]))
            }
            None => vec![args],
        };
        if must_be_last && is_cumulative {
            lines.insert(0, vec![ConfigArg::new()]);
        }
        // Redis cannot clear the items of an included file, and rejects a duplicate item.
        let included_items =
            inherited_config.and_then(|inherited_config| get_item_lines(setting, inherited_config)).unwrap_or_default();
        let build_line = |args: Vec<ConfigArg>| {
            let is_duplicate = included_items.iter().any(|item| item[0].eq_ignore_ascii_case(&args[0]));
            DirectiveLine {
                is_extension: is_duplicate || !redis_syntax::is_accepted_by_redis(setting, &args.join(&b' ')),
                args,
            }
        };
        Self { setting, lines: lines.into_iter().map(build_line).collect(), must_be_last }
    }

    /// Returns true if `name` is the setting's name or an alias.
    pub fn matches_name(&self, name: &[u8]) -> bool {
        self.setting.names().any(|candidate| name.eq_ignore_ascii_case(candidate.as_bytes()))
    }

    /// Returns true if each line is a name followed by ACL rules.
    pub fn is_user_list(&self) -> bool {
        matches!(self.setting.name, "user" | "role")
    }

    /// Returns true if the value must be written as a string even if it looks like a number or a boolean.
    pub fn is_free_text(&self) -> bool {
        matches!(&self.setting.support, Support::Implemented(field) if (field.is_free_text)())
    }
}

/// Returns the edits that change the module settings in a file from those of `old_config` to those of `new_config`.
pub(super) fn build_module_setting_edits(old_config: &Config, new_config: &Config) -> Vec<SettingEdit> {
    let (old_settings, new_settings) = (&old_config.module_settings, &new_config.module_settings);
    let names = new_settings.keys().chain(old_settings.keys().filter(|name| !new_settings.contains_key(*name)));
    let build_edit = |name: &String| {
        // Leaks a few bytes for each value that a rewrite changes.
        let setting = Box::leak(Box::new(Setting::new(vec![&*name.clone().leak()].leak(), "", Support::Ignored)));
        let line = new_settings.get(name).map(|value| DirectiveLine { args: vec![value.clone()], is_extension: false });
        SettingEdit { setting, lines: Vec::from_iter(line), must_be_last: true }
    };
    names.filter(|name| old_settings.get(*name) != new_settings.get(*name)).map(build_edit).collect()
}

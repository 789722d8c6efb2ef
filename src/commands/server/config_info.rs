//! CONFIG INFO: the type, flags and valid values of settings.

use std::collections::BTreeMap;

use crate::config::{self, Setting, ValueDomain};
use crate::engine::{Args, Context, Result};
use crate::modules::{self, ModuleSetting, SettingFlags};
use crate::protocol::{Reply, glob};

/// The description of one name of a setting.
struct SettingInfo {
    domain: ValueDomain,
    flags: SettingFlags,
    /// `alias` or `module`, if the name is one of those.
    name_flag: Option<&'static str>,
    /// The canonical name for an alias, and the first alias for a canonical name.
    other_name: Option<&'static str>,
}

impl SettingInfo {
    fn from_setting(setting: &Setting, name: &str) -> Self {
        let mut flags = SettingFlags::empty();
        flags.set(SettingFlags::IMMUTABLE, !setting.is_mutable);
        flags.set(SettingFlags::SENSITIVE, setting.is_secret);
        flags.set(SettingFlags::HIDDEN, setting.is_hidden);
        flags.set(SettingFlags::PROTECTED, setting.is_protected);
        let (name_flag, other_name) =
            ((name != setting.name).then_some("alias"), setting.names().find(|it| *it != name));
        Self { domain: setting.get_domain(), flags, name_flag, other_name }
    }

    fn from_module_setting(setting: &ModuleSetting) -> Self {
        Self { domain: setting.get_domain(), flags: setting.flags, name_flag: Some("module"), other_name: None }
    }

    fn get_flag_names(&self) -> Vec<&'static str> {
        let flag_names = [
            (self.flags.contains(SettingFlags::IMMUTABLE), "immutable"),
            (self.flags.contains(SettingFlags::SENSITIVE), "sensitive"),
            (self.domain.is_variadic(), "multi-arg"),
            (self.flags.contains(SettingFlags::HIDDEN), "hidden"),
            (self.flags.contains(SettingFlags::PROTECTED), "protected"),
            (self.flags.contains(SettingFlags::DENY_LOADING), "deny-loading"),
        ];
        flag_names.into_iter().filter_map(|(is_set, name)| is_set.then_some(name)).chain(self.name_flag).collect()
    }

    fn write_reply(&self, name: &str, reply: &mut Reply) {
        let valid_values = match &self.domain {
            ValueDomain::Numeric(range) => Some(("range", vec![range.start().to_string(), range.end().to_string()])),
            ValueDomain::Enum { names, .. } => Some(("values", names.clone())),
            _ => None,
        };
        reply.write_map_len(3 + usize::from(self.other_name.is_some()) + usize::from(valid_values.is_some()));
        ["name", name, "type", self.domain.get_type_name(), "flags"].iter().for_each(|text| reply.write_bulk(text));
        reply.write_bulk_array(self.get_flag_names());
        self.other_name.iter().flat_map(|&name| ["alias", name]).for_each(|text| reply.write_bulk(text));
        if let Some((field_name, values)) = valid_values {
            reply.write_bulk(field_name);
            reply.write_bulk_array(values);
        }
    }
}

/// Returns the first pattern in `args` that selects the setting `name`. Only its exact name selects a hidden setting.
pub(super) fn find_matching_pattern<'a>(args: &Args<'a>, name: &str, is_hidden: bool) -> Option<&'a [u8]> {
    args.iter_from(2).find(|pattern| match is_hidden {
        true => pattern.eq_ignore_ascii_case(name.as_bytes()),
        false => glob::matches_ignoring_case(pattern, name.as_bytes()),
    })
}

pub(super) fn execute_config_info(_: &mut Context, args: &Args, reply: &mut Reply) -> Result {
    let module_settings = modules::get_all_settings();
    let settings = config::iter_runtime_settings()
        .map(|(name, setting)| (name, SettingInfo::from_setting(setting, name)))
        .chain(module_settings.iter().map(|it| (it.name.as_str(), SettingInfo::from_module_setting(it))));
    let matched_settings =
        BTreeMap::from_iter(settings.filter(|(name, info)| {
            find_matching_pattern(args, name, info.flags.contains(SettingFlags::HIDDEN)).is_some()
        }));
    reply.write_array_len(matched_settings.len());
    matched_settings.iter().for_each(|(name, info)| info.write_reply(name, reply));
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::commands::testing::Harness;

    #[test]
    fn config_info_reports_types_flags_and_valid_values() {
        Harness::new().assert_replies(&[
            ("CONFIG INFO PORT por[t]", "[[name, port, type, numeric, flags, [], range, [0, 65535]]]"),
            ("CONFIG INFO appendfsync", "[[name, appendfsync, type, enum, flags, [], values, [always, everysec, no]]]"),
            (
                "CONFIG INFO requirepass dir",
                "[[name, dir, type, special, flags, [protected]], \
                 [name, requirepass, type, string, flags, [sensitive]]]",
            ),
            (
                "CONFIG INFO slaveof",
                "[[name, slaveof, type, special, flags, [immutable, multi-arg, alias], alias, replicaof]]",
            ),
            (
                "CONFIG INFO replica-read-o*",
                "[[name, replica-read-only, type, bool, flags, [], alias, slave-read-only]]",
            ),
            ("CONFIG INFO rdb-key-save-dela? nothing", "[]"),
        ]);
    }
}

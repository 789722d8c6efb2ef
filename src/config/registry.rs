//! Looks up the implemented and unsupported settings by name, and reads and writes their values in a [`Config`].

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;

use super::byte_codec::ConfigArg;
use super::codec::{self, get_single_arg};
use super::declaration::{Arity, Support};
use super::settings::{self, Config, Setting};
use super::unsupported;

/// An error from [`Config::set`]. The configuration is unchanged.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ConfigSetError {
    /// No setting has that name.
    Unknown,
    /// The setting can be set only at startup.
    Immutable,
    /// The value is invalid. Contains the error message, in Redis's wording, which never includes the value.
    Invalid(String),
}

/// Finds a setting by its name or an alias, ignoring case.
pub fn find_setting(name: &str) -> Option<&'static Setting> {
    iter_settings().find(|setting| setting.names().any(|candidate| candidate.eq_ignore_ascii_case(name)))
}

pub(super) fn iter_settings() -> impl Iterator<Item = &'static Setting> {
    settings::GROUPS.iter().chain(unsupported::GROUPS).flat_map(|group| group.settings)
}

/// Iterates over the names and aliases that CONFIG GET knows, each with its setting.
pub fn iter_runtime_settings() -> impl Iterator<Item = (&'static str, &'static Setting)> {
    let settings = iter_settings().filter(|setting| !setting.is_file_only);
    settings.flat_map(|setting| setting.names().map(move |name| (name, setting)))
}

impl Setting {
    /// Returns the value in `config`, formatted as by CONFIG GET.
    pub fn format_value(&self, config: &Config) -> Vec<u8> {
        match &self.support {
            Support::Implemented(field) => (field.format_value)(config),
            _ => config.unsupported.get(self.name).map_or(self.default.as_bytes(), Vec::as_slice).to_vec(),
        }
    }

    /// Parses `args` and stores the value in `config`. On error, `config` is unchanged.
    pub(super) fn parse_and_store(
        &self,
        config: &mut Config,
        args: &[ConfigArg],
        is_repeated: bool,
    ) -> Result<(), String> {
        let unsupported_value = match (&self.support, &self.arity) {
            (Support::Implemented(field), _) => {
                let substituted_args = unsupported::substitute_args(self.name, args);
                (field.parse_and_store)(config, substituted_args.as_deref().unwrap_or(args), is_repeated)?;
                substituted_args.map(|_| args.join(&b' '))
            }
            (_, Arity::Single) => Some(get_single_arg(args)?.clone()),
            (_, Arity::Multiple) => Some(args.join(&b' ')),
        };
        config.unsupported.remove(self.name);
        config.unsupported.extend(unsupported_value.map(|value| (self.name, value)));
        Ok(())
    }

    /// Rejects `value` if it enables an unsupported feature that is unsafe to ignore.
    pub(super) fn check_supported(&self, value: &[u8]) -> Result<(), String> {
        let Support::Rejected(allowed_values) = self.support else { return Ok(()) };
        let value = &*String::from_utf8_lossy(value);
        let is_allowed =
            allowed_values.iter().chain([&self.default]).any(|allowed_value| allowed_value.eq_ignore_ascii_case(value));
        let is_zero_with_unit = self.default == "0" && codec::parse_memory(value) == Some(0);
        if is_allowed || is_zero_with_unit {
            return Ok(());
        }
        let hint = format!("set it to \"{}\"", self.default);
        Err(format!("not supported, and ignoring it could lose data or weaken security; {hint} to run without it"))
    }

    /// Logs a line if the setting, or its configured value, has no effect.
    pub(super) fn log_if_ignored(&self, config: &Config) {
        if matches!(self.support, Support::Ignored) && config.unsupported.contains_key(self.name) {
            tracing::info!("Setting '{}' is accepted but has no effect in ternkv", self.name);
        } else if let Some(configured_value) =
            config.unsupported.get(self.name).filter(|_| self.document_values().is_some())
        {
            let [configured_value, effective_value] =
                [configured_value, &self.format_value(config)].map(|value| value.escape_ascii().to_string());
            tracing::warn!(
                "Unsupported value '{configured_value}' for '{}': using '{effective_value}' instead",
                self.name
            );
        }
    }
}

impl Config {
    /// Changes a setting as CONFIG SET does. The caller must apply the change (such as rebinding the listeners or
    /// changing the working directory), and must check [`Setting::is_protected`].
    pub fn set(&mut self, name: &str, value: impl AsRef<[u8]>) -> Result<(), ConfigSetError> {
        let value = value.as_ref();
        let setting = find_setting(name).filter(|setting| !setting.is_file_only).ok_or(ConfigSetError::Unknown)?;
        if !setting.is_mutable {
            return if setting.is_noop_set_allowed && setting.format_value(self) == value {
                Ok(())
            } else {
                Err(ConfigSetError::Immutable)
            };
        }
        setting.check_supported(value).map_err(ConfigSetError::Invalid)?;
        setting.parse_and_store(self, &[value.to_owned()], false).map_err(ConfigSetError::Invalid)?;
        setting.log_if_ignored(self);
        Ok(())
    }

    /// Returns every name and alias with its value, formatted as by CONFIG GET. Secrets are included.
    #[cfg(any(test, fuzzing))]
    pub fn iter_values(&self) -> impl Iterator<Item = (&'static str, Vec<u8>)> {
        iter_runtime_settings().map(|(name, setting)| (name, setting.format_value(self)))
    }

    /// Logs one line for each configured setting that has no effect. This cannot happen during loading, because the
    /// settings determine the log destination.
    pub fn log_ignored_settings(&self) {
        iter_settings().for_each(|setting| setting.log_if_ignored(self));
    }

    /// Returns one line for each setting that differs from its default, with secrets redacted.
    pub fn format_non_default_settings(&self) -> Vec<String> {
        let defaults = Self::default();
        let format_setting = |setting: &Setting| {
            let value = match setting.is_secret {
                true => "(hidden)".to_owned(),
                false => format!("{:?}", OsStr::from_bytes(&setting.format_value(self))),
            };
            let suffix = if matches!(setting.support, Support::Ignored) { " (no effect)" } else { "" };
            format!("{} {value}{suffix}", setting.name)
        };
        iter_settings()
            .filter(|setting| setting.format_value(self) != setting.format_value(&defaults))
            .map(format_setting)
            .collect()
    }
}

/// Not derived, so that no secret is written to a log or a panic report.
impl fmt::Debug for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_list().entries(self.format_non_default_settings()).finish()
    }
}

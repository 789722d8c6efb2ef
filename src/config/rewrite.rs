//! CONFIG REWRITE: makes the minimal edits after which the configuration file loads as the running configuration.
//!
//! The file is loaded as at startup, and only the settings that differ are edited, which preserves comments, order and
//! notation such as `1gb`. Included files are never written. The edited text is loaded again: a setting that an include
//! still overrides is moved to the end, and text that does not produce the running configuration is not saved. A line
//! that Redis would reject is written so that Redis parses it as a comment.

use std::path::Path;

use super::declaration::Support;
use super::directive::{LoadError, is_include};
use super::edit::{SettingEdit, build_module_setting_edits};
use super::load::{self, BYTE_ORDER_MARK};
use super::registry::{find_setting, iter_settings};
use super::settings::{Config, Setting};
use super::{files, redis_conf, toml_file};

/// The contents of a configuration file.
#[derive(Clone, Copy)]
pub struct ConfigDocument<'a> {
    /// The file's path. Its extension determines the format.
    pub path: &'a Path,
    pub text: &'a [u8],
    /// True if `include` may read other files.
    pub may_include: bool,
}

impl ConfigDocument<'_> {
    /// Parses the document into a configuration.
    pub fn load(self) -> Result<Config, LoadError> {
        load::load_config_from_text(self.path, self.text, self.may_include)
    }

    fn find_changed_settings(self, config: &Config) -> Result<Vec<&'static Setting>, String> {
        let file_config = self.load().map_err(|error| error.to_string())?;
        let can_change =
            |setting: &&Setting| !setting.is_file_only || matches!(setting.support, Support::Implemented(_));
        Ok(iter_settings()
            .filter(can_change)
            .filter(|setting| setting.format_value(&file_config) != setting.format_value(config))
            .collect())
    }

    /// Returns the settings that have a directive with an empty value that Redis rejects, such as `replicaof ""`.
    fn find_settings_with_rejected_empty_value(self) -> impl Iterator<Item = &'static Setting> {
        let text = if load::is_toml(self.path) { &[] } else { self.text };
        let settings = redis_conf::find_empty_directives(text).filter_map(|name| find_setting(&name));
        settings.filter(|setting| matches!(setting.name, "replicaof" | "user" | "loadmodule" | "rename-command"))
    }

    fn apply_edits(self, edits: &[SettingEdit]) -> Result<Vec<u8>, String> {
        let text = self.text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(self.text);
        let byte_order_mark = &self.text[..self.text.len() - text.len()];
        let edit_text = if load::is_toml(self.path) { toml_file::apply_edits } else { redis_conf::apply_edits };
        let line_end: &[u8] = if memchr::memmem::find(text, b"\r\n").is_some() { b"\r\n" } else { b"\n" };
        Ok([byte_order_mark, &convert_line_ends(&edit_text(&convert_line_ends(text, b"\n"), edits)?, line_end)]
            .concat())
    }

    /// Returns the text, edited so that it loads as `config`.
    pub fn rewrite_text(self, config: &Config) -> Result<Vec<u8>, String> {
        let edits = build_module_setting_edits(&self.load().map_err(|error| error.to_string())?, config);
        let text = if edits.is_empty() { self.text.to_owned() } else { self.apply_edits(&edits)? };
        ConfigDocument { text: &text, ..self }.rewrite_builtin_settings(config)
    }

    /// Builds an edit that is written last, to override the included files.
    fn build_overriding_edit(self, setting: &'static Setting, config: &Config) -> Result<SettingEdit, String> {
        let text = self.apply_edits(&[SettingEdit { setting, lines: Vec::new(), must_be_last: true }])?;
        // A TOML file may fail to load with the resulting empty list. The default is sufficient then, since Redis never
        // reads a TOML file.
        Ok(SettingEdit::new(setting, config, Some(&ConfigDocument { text: &text, ..self }.load().unwrap_or_default())))
    }

    fn rewrite_builtin_settings(self, config: &Config) -> Result<Vec<u8>, String> {
        let mut changed_settings = self.find_changed_settings(config)?;
        for setting in self.find_settings_with_rejected_empty_value() {
            changed_settings.extend(
                changed_settings.iter().all(|changed_setting| changed_setting.name != setting.name).then_some(setting),
            );
        }
        if changed_settings.is_empty() {
            return Ok(self.text.to_owned());
        }
        // Relative includes are resolved against `dir`, so an earlier `dir` line must be kept.
        let has_include = redis_conf::split_lines(self.text).any(is_include);
        let build_edit = |setting: &'static Setting| {
            SettingEdit::new(setting, config, (has_include && setting.name == "dir").then_some(config))
        };
        let mut edits = Vec::from_iter(changed_settings.into_iter().map(build_edit));
        for setting in (ConfigDocument { text: &self.apply_edits(&edits)?, ..self }).find_changed_settings(config)? {
            edits.retain(|edit| edit.setting.name != setting.name);
            edits.push(self.build_overriding_edit(setting, config)?);
        }
        let text = self.apply_edits(&edits)?;
        match (ConfigDocument { text: &text, ..self }).find_changed_settings(config)?.first() {
            Some(setting) => Err(format!("the value of '{}' cannot be written to this file", setting.name)),
            None => Ok(text),
        }
    }
}

/// Returns `text` with each LF or CRLF replaced by `line_end`.
fn convert_line_ends(text: &[u8], line_end: &[u8]) -> Vec<u8> {
    let lines = text.split(|&byte| byte == b'\n').map(|line| line.strip_suffix(b"\r").unwrap_or(line));
    Vec::from_iter(lines).join(line_end)
}

/// Rewrites the file at `path` so that it loads as `config`. Creates the file if it does not exist.
pub fn rewrite_config_file(path: &Path, config: &Config) -> Result<(), String> {
    let is_missing = matches!(path.try_exists(), Ok(false));
    let text = if is_missing { Vec::new() } else { files::read_file(path)? };
    let updated_text = ConfigDocument { path, text: &text, may_include: true }.rewrite_text(config)?;
    if updated_text == text && !is_missing { Ok(()) } else { files::replace_file(path, &updated_text) }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// Loads `text`, applies `change_config`, and returns the rewritten text. `DIR` is a placeholder for a directory
    /// whose `more.conf` contains `included_text`.
    fn rewrite_after_change(
        file_name: &str,
        text: &str,
        included_text: &str,
        change_config: impl FnOnce(&mut Config),
    ) -> String {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().to_str().unwrap();
        fs::write(directory.path().join("more.conf"), included_text).unwrap();
        let text = text.replace("DIR", root);
        let document = ConfigDocument { path: Path::new(file_name), text: text.as_bytes(), may_include: true };
        let mut config = document.load().unwrap();
        change_config(&mut config);
        let text = document.rewrite_text(&config).unwrap();
        assert_eq!(ConfigDocument { text: &text, ..document }.rewrite_text(&config).unwrap(), text);
        String::from_utf8(text).unwrap().replace(root, "DIR")
    }

    fn change_settings(config: &mut Config) {
        for (name, value) in [("lua-time-limit", "7"), ("bind", "::1 10.0.0.1"), ("requirepass", "123")] {
            config.set(name, value).unwrap();
        }
        config.users[0].push("off".into());
    }

    #[test]
    fn rewrite_edits_only_changed_settings() {
        let text =
            "\u{feff}# a\r\nLUA-time-limit 1\r\n\r\nproto-max-bulk-len  1gb\r\n# z\r\nuser z\r\n# y\r\nuser y\r\n";
        let expected = "\u{feff}# a\nbusy-reply-threshold 7\n\nproto-max-bulk-len  1gb\n# z\nuser z off\n# y\nuser y\n\
            # Generated by CONFIG REWRITE\nbind ::1 10.0.0.1\nrequirepass 123\n";
        assert_eq!(rewrite_after_change("redis.conf", text, "", change_settings), expected.replace('\n', "\r\n"));

        let text = "# a\nlua-time-limit = 1 # b\nhz = 0x10\nuser = [\n  # z\n  ['z'],\n  # y\n  ['y'],\n]\n# end\n";
        let expected = "# a\nlua-time-limit = 7 # b\nhz = 0x10\nuser = [\n  # z\n  \"z off\",\n  # y\n  \"y\",\n]\n\
            bind = [\"::1\", \"10.0.0.1\"]\nrequirepass = \"123\"\n# end\n";
        assert_eq!(rewrite_after_change("config.toml", text, "", change_settings), expected);
    }

    #[test]
    fn rewrite_removes_replicaof_on_primary() {
        let promote = |config: &mut Config| config.replicaof = None;
        for line in ["replicaof a 1", "SLAVEOF a 1\nreplicaof b 2", "replicaof \"\""] {
            assert_eq!(rewrite_after_change("redis.conf", &format!("# a\n{line}\nhz 5\n"), "", promote), "# a\nhz 5\n");
        }
        assert_eq!(
            rewrite_after_change("a.toml", "# a\nreplicaof = 'a 1'\n# b\nhz = 5\n", "", promote),
            "# a\n# b\nhz = 5\n"
        );
        assert_eq!(rewrite_after_change("a.toml", "hz = 5\n# a\nreplicaof = 'a 1'\n", "", promote), "hz = 5\n# a\n");
        let text =
            rewrite_after_change("redis.conf", "include DIR/more.conf\nreplicaof \"\"\n", "replicaof a 1", promote);
        assert_eq!(text, "include DIR/more.conf\n# Generated by CONFIG REWRITE\nreplicaof no one\n");
    }

    #[test]
    fn lines_that_redis_would_reject_get_comment_prefix() {
        let change_config = |config: &mut Config| {
            config.io_threads = crate::config::IoThreads::Auto;
            config.users = vec![vec!["a".into(), "off".into()], vec!["b".into(), "on".into()]];
            let values = [("log-format", "json"), ("sync-replicas", "1"), ("lookahead", "0"), ("oom-score-adj", "yes")];
            values.into_iter().for_each(|(name, value)| config.set(name, value).unwrap());
        };
        let text = "io-threads 4\nlog-format legacy\ninclude DIR/more.conf\nuser \"\"\n";
        let expected = "#@ternkv io-threads auto\nlog-format json\ninclude DIR/more.conf\n\
            # Generated by CONFIG REWRITE\n#@ternkv sync-replicas 1\noom-score-adj yes\n#@ternkv lookahead 0\n\
            #@ternkv user \"\"\n#@ternkv user a off\nuser b on\n";
        assert_eq!(rewrite_after_change("redis.conf", text, "user a on", change_config), expected);
    }

    #[test]
    fn included_settings_are_overridden_only_when_necessary() {
        let included_text = "hz 5\ntimeout 9\nuser a on\n";
        let change_config = |config: &mut Config| (config.hz, config.dir, config.users) = (6, "/".into(), Vec::new());
        assert_eq!(
            rewrite_after_change("redis.conf", "hz 4\ndir DIR\ninclude more.conf", included_text, change_config),
            "dir DIR\ninclude more.conf\n# Generated by CONFIG REWRITE\ndir /\n#@ternkv user \"\"\nhz 6\n"
        );
        assert_eq!(
            rewrite_after_change("a.toml", "# rate\nhz = 4\ninclude = 'DIR/more.conf'\n", included_text, |config| {
                config.hz = 6
            }),
            "include = 'DIR/more.conf'\n# rate\nhz = 6\n"
        );
    }
}

//! Builds a [`Config`] from files and flags.
//!
//! Each file format only splits its input into directives. This module interprets them.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use super::byte_codec::ConfigArg;
use super::directive::{Directive, INCLUDE_DIRECTIVE, LoadError, SourceLocation};
use super::module_directives::is_module_setting;
use super::registry::{find_setting, iter_settings};
use super::settings::Config;
use super::{files, include, redis_conf, toml_file};

pub(super) const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const MAX_INCLUDE_DEPTH: usize = 16;
/// Longer than any valid name. Bounds the cost of the similar-name search, and the length of the error message.
const MAX_NAME_CHARS: usize = 64;

/// The directory against which a relative `dir` is resolved, even if the file is reloaded after the server has changed
/// its working directory.
static INITIAL_WORKING_DIR: LazyLock<PathBuf> = LazyLock::new(|| Config::default().dir);

/// Applies the file at `config_path`, then standard input if `reads_stdin` is true, and then `flags` to the defaults.
pub(super) fn load_config(
    config_path: Option<&Path>,
    reads_stdin: bool,
    flags: &[Directive],
) -> Result<Config, LoadError> {
    let mut loader = ConfigLoader::new();
    if let Some(path) = config_path {
        loader.apply_file(path, &SourceLocation::CommandLine, 0)?;
        loader.config.file = std::path::absolute(path).ok();
    }
    if reads_stdin {
        let path = Path::new("standard input");
        let text = files::read_with_size_limit(path, Ok(io::stdin()))
            .map_err(|reason| SourceLocation::CommandLine.build_error(reason))?;
        loader.apply_text(path, &text, 0)?;
    }
    flags.iter().try_for_each(|flag| loader.apply_directive(flag, 0))?;
    loader.finish()
}

/// Loads `text` as if it were the contents of the file at `path`.
pub(super) fn load_config_from_text(path: &Path, text: &[u8], may_include: bool) -> Result<Config, LoadError> {
    let mut loader = ConfigLoader::new();
    loader.apply_text(path, text, if may_include { 0 } else { MAX_INCLUDE_DEPTH })?;
    Ok(loader.config)
}

pub(super) fn is_toml(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml"))
}

struct ConfigLoader {
    config: Config,
    /// The location of the last directive for each setting.
    locations: BTreeMap<&'static str, SourceLocation>,
    /// The location and name of the first directive that has the form of a module setting.
    first_module_setting: Option<(SourceLocation, String)>,
    /// The error from the last `dir` directive. It is deferred, since a later `dir` may override it.
    dir_error: Option<LoadError>,
}

impl ConfigLoader {
    fn new() -> Self {
        Self {
            config: Config { dir: INITIAL_WORKING_DIR.clone(), ..Config::default() },
            locations: BTreeMap::new(),
            first_module_setting: None,
            dir_error: None,
        }
    }

    fn apply_file(&mut self, path: &Path, referenced_at: &SourceLocation, depth: usize) -> Result<(), LoadError> {
        self.apply_text(path, &files::read_file(path).map_err(|reason| referenced_at.build_error(reason))?, depth)
    }

    fn apply_text(&mut self, path: &Path, text: &[u8], depth: usize) -> Result<(), LoadError> {
        if let Some(offset) = memchr::memchr(0, text) {
            return Err(SourceLocation::from_byte_offset(path, text, offset)
                .build_error("unexpected NUL byte; if the file is UTF-16, save it as UTF-8"));
        }
        let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
        let mut apply_directive = |directive: Directive| self.apply_directive(&directive, depth);
        if is_toml(path) {
            toml_file::read_directives(path, text, &mut apply_directive)
        } else {
            redis_conf::read_directives(path, text, &mut apply_directive)
        }
    }

    fn apply_directive(&mut self, directive: &Directive, depth: usize) -> Result<(), LoadError> {
        let Directive { location, name, args } = directive;
        let is_include = name.eq_ignore_ascii_case(INCLUDE_DIRECTIVE);
        let setting = find_setting(name);
        if is_module_setting(name) {
            self.config.module_settings.insert(name.to_ascii_lowercase(), args.join(&b' '));
            self.first_module_setting.get_or_insert_with(|| (location.clone(), name.clone()));
            return Ok(());
        }
        if setting.is_none() && !is_include {
            return Err(location.build_error(format_unknown_name_error(name)));
        }
        if args.is_empty() && !directive.is_save_without_args() {
            return Err(location.build_error(format!("'{name}' requires a value")));
        }
        let Some(setting) = setting else {
            return args.iter().try_for_each(|pattern| self.apply_include(pattern, location, depth + 1));
        };
        let is_repeated = self.locations.insert(setting.name, location.clone()).is_some();
        let absolute_dir_args = match args.as_slice() {
            [arg] if setting.name == "dir" && !arg.is_empty() => {
                Some([INITIAL_WORKING_DIR.join(OsStr::from_bytes(arg)).into_os_string().into_vec()])
            }
            _ => None,
        };
        let store_result = setting
            .parse_and_store(&mut self.config, absolute_dir_args.as_ref().map_or(args, |args| args), is_repeated)
            .map_err(|reason| {
                location.build_error(format!("invalid value for '{}': {reason}{}", setting.name, get_syntax_hint(args)))
            });
        if absolute_dir_args.is_none() {
            return store_result;
        }
        self.dir_error = store_result.err();
        Ok(())
    }

    fn apply_include(&mut self, pattern: &[u8], location: &SourceLocation, depth: usize) -> Result<(), LoadError> {
        if depth > MAX_INCLUDE_DEPTH {
            let reason = format!("include depth exceeds {MAX_INCLUDE_DEPTH}; check for a circular include");
            return Err(location.build_error(reason));
        }
        // Redis changes to `dir` as soon as it parses the directive, so later includes are relative to it.
        let paths = include::expand_pattern(&self.config.dir, OsStr::from_bytes(pattern).as_ref());
        paths.iter().try_for_each(|path| self.apply_file(path, location, depth))
    }

    /// Validates the final values, so that a flag can override an unsupported value in a file.
    fn finish(mut self) -> Result<Config, LoadError> {
        if let Some(error) = self.dir_error {
            return Err(error);
        }
        if self.config.cluster_enabled {
            self.config.databases = 1;
            if let Some(location) = self.locations.get("replicaof").filter(|_| self.config.replicaof.is_some()) {
                return Err(location.build_error("'replicaof' is not allowed in cluster mode: use CLUSTER REPLICATE"));
            }
        }
        if let Err((name, reason)) = self.config.check_consistency() {
            return Err(self.locations.get(name).unwrap_or(&SourceLocation::CommandLine).build_error(reason));
        }
        if let Some((location, name)) = self.first_module_setting.as_ref().filter(|_| self.config.modules.is_empty()) {
            return Err(location.build_error(format_unknown_name_error(name)));
        }
        for setting in iter_settings() {
            if let Some(location) = self.locations.get(setting.name) {
                let support_result = setting.check_supported(&setting.format_value(&self.config));
                support_result.map_err(|reason| location.build_error(format!("'{}' is {reason}", setting.name)))?;
            }
        }
        Ok(self.config)
    }
}

fn format_unknown_name_error(name: &str) -> String {
    // The text after `=` in `requirepass=secret` is a value, and must not be printed.
    let (name, redacted_suffix) = name.split_once('=').map_or((name, ""), |(name, _)| (name, "=..."));
    let name: String = name.chars().take(MAX_NAME_CHARS).collect();
    let lowercase_name = name.to_ascii_lowercase();
    let names = iter_settings().flat_map(|setting| setting.names()).chain([INCLUDE_DIRECTIVE]);
    let nearest_name =
        names.min_by_key(|candidate| strsim::osa_distance(candidate, &lowercase_name)).unwrap_or_default();
    format!("unknown setting '{}{redacted_suffix}'; the nearest valid name is '{nearest_name}'", name.escape_debug())
}

/// Returns a hint if `args` seem to use the syntax of another file format.
fn get_syntax_hint(args: &[ConfigArg]) -> &'static str {
    match args {
        [first, ..] if first.starts_with(b"=") => " ('=' is for files whose name ends in .toml)",
        [_, rest @ ..] if rest.iter().any(|arg| arg.starts_with(b"#")) => " (a comment must be on its own line)",
        _ => "",
    }
}

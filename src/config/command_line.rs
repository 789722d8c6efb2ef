//! Parses the command line, `ternkv [FILE] [-] [--name value...]...`, as redis-server does.
//!
//! A flag takes every argument up to the next flag. Its first value may itself start with `--`, as a password might.
//! A `-` before the flags, or as the last argument, stands for a redis.conf on standard input.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::directive::{Directive, LoadError, SourceLocation};
use super::load;
use super::settings::Config;
use crate::protocol::quoting;

/// The action that the command line requests.
#[derive(Debug)]
pub enum CommandLine {
    /// Run the server.
    Serve(Config),
    /// `--check-config`: validate and report the settings, then exit.
    CheckConfig(Config),
    /// `check FILE`: verify an RDB file or an AOF.
    CheckFile(PathBuf),
    /// `--help`.
    Help,
    /// `--version`.
    Version,
}

impl CommandLine {
    /// Parses `arguments`, which exclude the program name, and loads the configuration files that they specify.
    pub fn parse(arguments: impl IntoIterator<Item = OsString>) -> Result<Self, LoadError> {
        let mut config_path = None;
        let mut flags: Vec<Directive> = Vec::new();
        let (mut is_check_config, mut reads_stdin) = (false, false);
        let mut arguments = arguments.into_iter().peekable();
        while let Some(argument) = arguments.next() {
            let expects_value = flags.last().is_some_and(|flag| flag.args.is_empty() && !flag.is_save_without_args());
            match (argument.as_bytes(), flags.last_mut()) {
                (arg, Some(flag)) if expects_value => flag.args.push(arg.to_vec()),
                (b"--help", _) | (b"-h", None) => return Ok(Self::Help),
                (b"--version", _) | (b"-v", None) => return Ok(Self::Version),
                (b"--check-config", _) => is_check_config = true,
                (b"-", flag) if flag.is_none() || arguments.peek().is_none() => reads_stdin = true,
                ([b'-', b'-', flag_text @ ..], _) => flags.push(parse_flag(flag_text)?),
                (arg, Some(flag)) => flag.args.push(arg.to_vec()),
                (_, None) if config_path.is_none() => config_path = Some(PathBuf::from(&argument)),
                (_, None) if config_path.as_deref() == Some("check".as_ref()) => {
                    return Ok(Self::CheckFile(argument.into()));
                }
                (_, None) => {
                    return Err(SourceLocation::CommandLine.build_error(
                        "expected at most one configuration file, followed by flags such as --port 6380",
                    ));
                }
            }
        }
        load::load_config(config_path.as_deref(), reads_stdin, &flags).map(if is_check_config {
            Self::CheckConfig
        } else {
            Self::Serve
        })
    }
}

/// Parses `name`, `name=value`, or `name value` passed as one argument.
fn parse_flag(text: &[u8]) -> Result<Directive, LoadError> {
    let location = SourceLocation::CommandLine;
    let (name, rest) = text.split_at(memchr::memchr2(b' ', b'=', text).unwrap_or(text.len()));
    let args = match rest.strip_prefix(b"=") {
        Some(value) => vec![value.to_vec()],
        None => quoting::split_args(rest).map_err(|reason| location.build_error(reason))?,
    };
    Ok(Directive { location, name: String::from_utf8_lossy(name).into_owned(), args })
}

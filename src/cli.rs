//! The entry point of the `ternkv` executable: parses the configuration, sets up the process, and runs the server.

use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;

use crate::config::{CommandLine, Config};
use crate::logging;
use crate::main_thread::{Server, preflight};
use crate::process::daemon::{self, ForkResult, ParentPipe};
use crate::process::pidfile::Pidfile;
use crate::process::{crash, supervisor};

const HELP: &str = "\
ternkv: a fast, small, drop-in replacement for Redis

Usage: ternkv [FILE] [-] [--name value]...
       ternkv check FILE

  FILE            Configuration file: TOML if the name ends in .toml, otherwise a redis.conf
  -               Read a redis.conf from standard input, after any FILE
  --name value    Any setting. Flags override the file, and the last occurrence of a flag applies
  --check-config  Validate the configuration, and print the settings that differ from the defaults
  check FILE      Verify an RDB file, an AOF file, or all files listed in an AOF manifest
  -h, --help      Print this help
  -v, --version   Print the version

Examples:
  ternkv config.toml
  ternkv --port 6380 --io-threads 4
  ternkv /etc/redis/redis.conf --daemonize yes --logfile ternkv.log

docs/configuration.md describes every setting.";

/// Runs the `ternkv` command with the arguments of this process.
///
/// # Safety
/// The process must have no other thread, because `daemonize` forks it.
pub unsafe fn run_cli() -> ExitCode {
    crate::store::allocator::limit_system_arenas();
    // SAFETY: guaranteed by the caller.
    let result = unsafe { run_command_line() };
    logging::flush();
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "ternkv: {error}");
            ExitCode::FAILURE
        }
    }
}

/// # Safety
/// As for [`run_cli`].
unsafe fn run_command_line() -> Result<(), Box<dyn Error>> {
    let output_text = match CommandLine::parse(std::env::args_os().skip(1))? {
        // SAFETY: parsing the command line starts no thread.
        CommandLine::Serve(config) => return unsafe { launch_server(config) },
        CommandLine::CheckConfig(config) => {
            let non_default_settings = config.format_non_default_settings();
            set_working_directory(&config)?;
            preflight::check_startup(config)?;
            [vec!["The configuration is valid.".to_owned()], non_default_settings].concat().join("\n")
        }
        CommandLine::CheckFile(path) => crate::persistence::check_path(&path)?,
        CommandLine::Help => HELP.to_owned(),
        CommandLine::Version => format!("ternkv {}", env!("CARGO_PKG_VERSION")),
    };
    Ok(writeln!(io::stdout(), "{output_text}")?)
}

fn set_working_directory(config: &Config) -> Result<(), String> {
    std::env::set_current_dir(&config.dir)
        .map_err(|error| format!("cannot change the working directory to {:?}: {error}", config.dir))
}

/// Runs the server in this process, or in a forked daemon.
///
/// # Safety
/// As for [`run_cli`].
unsafe fn launch_server(config: Config) -> Result<(), Box<dyn Error>> {
    set_working_directory(&config)?;
    let (mut parent_pipe, launcher_pid) = (None, std::process::id());
    if config.daemonize && !supervisor::is_supervised(&config) {
        // SAFETY: no thread has been started yet.
        match unsafe { daemon::daemonize() }? {
            ForkResult::Parent => return Ok(()),
            ForkResult::Daemon(pipe) => parent_pipe = Some(pipe),
        }
    }
    let has_logfile = config.logfile.is_some();
    run_server(config, launcher_pid, &mut parent_pipe).inspect_err(|error| {
        // Without a logfile, the message on standard error would appear twice.
        if has_logfile {
            tracing::error!("Fatal error, exiting: {error}");
        }
        if let Some(parent_pipe) = parent_pipe {
            parent_pipe.report_failure(error.as_ref());
        }
    })
}

/// Runs the server until shutdown. Once the server is listening, takes `parent_pipe` and reports readiness through it.
/// `launcher_pid` is the ID of this process before any fork.
fn run_server(config: Config, launcher_pid: u32, parent_pipe: &mut Option<ParentPipe>) -> Result<(), Box<dyn Error>> {
    logging::init(&config)?;
    crash::install_crash_handlers();
    config.log_ignored_settings();
    let _pidfile = config.pidfile.as_deref().map(|path| Pidfile::acquire(path, launcher_pid)).transpose()?;
    let server = Server::start(config.clone())?;
    supervisor::notify_upstart(&config)?;
    if let Some(parent_pipe) = parent_pipe.take() {
        logging::flush();
        parent_pipe.report_ready();
    }
    Ok(server.run()?)
}

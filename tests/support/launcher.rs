//! Starts a server process with a given program, flags, directory and port.

use std::env;
use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

use super::{Server, split_words, wait_for_value};

/// Below the kernel's ephemeral port range, so that a port stays free while its server restarts.
const PORT_RANGE: Range<u16> = 12_000..22_000;

/// Returns the path of the server under test: this package's binary, unless `TERNKV_TEST_BINARY` is set.
pub fn get_ternkv_binary() -> PathBuf {
    env::var_os("TERNKV_TEST_BINARY").unwrap_or_else(|| env!("CARGO_BIN_EXE_ternkv").into()).into()
}

/// Returns a loopback port that is currently free. If another process binds it first, [`Launcher::start`] retries with
/// another port.
///
/// Ports are allocated in sequence from a random start, so that no test gets the port of another test's stopped server.
pub fn find_free_port() -> u16 {
    static NEXT_INDEX: LazyLock<AtomicUsize> = LazyLock::new(|| fastrand::usize(..PORT_RANGE.len()).into());
    wait_for_value("a port is free", || {
        let port = PORT_RANGE.start + (NEXT_INDEX.fetch_add(1, Relaxed) % PORT_RANGE.len()) as u16;
        can_bind(port).then_some(port)
    })
}

/// Returns true if `port` can be bound on loopback. The probe socket does not listen, so it cannot make a server's bind
/// fail while a child process forked by another thread still has it open.
fn can_bind(port: u16) -> bool {
    let probe = Socket::new(Domain::IPV4, Type::STREAM, None).expect("cannot create a socket");
    probe.set_reuse_address(true).expect("cannot set SO_REUSEADDR");
    probe.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into()).is_ok()
}

/// A server that is not running yet, with its own temporary working directory.
pub struct Launcher {
    program: PathBuf,
    /// Arguments that precede all flags: those of a wrapper program, or the config file.
    leading_args: Vec<String>,
    flags: Vec<String>,
    dir: TempDir,
    port: u16,
}

impl Launcher {
    /// Creates a launcher for ternkv. `flags` use shell quoting and override the harness defaults and the flags in
    /// `TERNKV_TEST_FLAGS`.
    pub fn for_ternkv(flags: &str) -> Launcher {
        Launcher::new(get_ternkv_binary(), &format!("{} {flags}", env::var("TERNKV_TEST_FLAGS").unwrap_or_default()))
    }

    /// Creates a launcher for a reference server: the Redis or Valkey binary whose path is in the environment variable
    /// `env_var`.
    pub fn for_reference_server(env_var: &str, flags: &str) -> Launcher {
        let program = env::var_os(env_var)
            .unwrap_or_else(|| panic!("set {env_var} to the path that `scripts/install-reference-server` prints"));
        Launcher::new(program, flags)
    }

    /// Creates a launcher for any `program` that accepts Redis's flags.
    pub fn new(program: impl Into<PathBuf>, flags: &str) -> Launcher {
        let dir = TempDir::with_prefix("ternkv-").expect("cannot create a temporary directory");
        Launcher {
            program: program.into(),
            leading_args: Vec::new(),
            flags: split_words(flags),
            dir,
            port: find_free_port(),
        }
    }

    /// Writes the config file `name` into the working directory, and passes it to the server.
    pub fn with_config_file(mut self, name: &str, content: &str) -> Launcher {
        fs::write(self.get_path(name), content).expect("cannot write the config file");
        self.leading_args.push(name.to_owned());
        self
    }

    /// Runs the shell `command`, such as `ulimit -n 64`, in the process that then execs the server.
    pub fn with_shell_setup(mut self, command: &str) -> Launcher {
        let program = std::mem::replace(&mut self.program, "sh".into());
        let wrapper = ["-c".to_owned(), format!(r#"{command} && exec "$0" "$@""#), program.display().to_string()];
        self.leading_args.splice(0..0, wrapper);
        self
    }

    /// Adds flags, which override the earlier ones.
    pub fn add_flags(&mut self, flags: &str) {
        self.flags.extend(split_words(flags));
    }

    /// Starts the server and waits until it accepts commands.
    #[track_caller]
    pub fn start(self) -> Server {
        Server::from_launcher(self)
    }

    /// Runs a process that is expected to exit: a failing startup, or a daemon's parent.
    #[track_caller]
    pub fn run_to_exit(&mut self) -> ExitStatus {
        wait_for_value("the server has a free port", || {
            let status = self.spawn().wait();
            (status.success() || !self.replace_port_if_in_use()).then_some(status)
        })
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.port).into()
    }

    /// Returns the text of the file `name` in the working directory.
    #[track_caller]
    pub fn read_file(&self, name: &str) -> String {
        fs::read_to_string(self.get_path(name)).unwrap_or_else(|error| panic!("cannot read {name}: {error}"))
    }

    /// Returns the path of the file `name` in the working directory.
    pub fn get_path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// The path of the Unix socket that every test server also listens on.
    pub fn unix_socket_path(&self) -> PathBuf {
        self.get_path("server.sock")
    }

    /// Returns the server's standard output and standard error, accumulated over all its runs.
    pub fn read_output(&self) -> String {
        String::from_utf8_lossy_owned(fs::read(self.get_path("output.log")).unwrap_or_default())
    }

    /// If startup failed because the port was in use, picks another port, deletes that attempt's output and returns
    /// true.
    pub(super) fn replace_port_if_in_use(&mut self) -> bool {
        let output = self.read_output();
        let is_in_use = output.contains("Address already in use") && output.contains(&format!(":{}", self.port));
        if is_in_use {
            self.port = find_free_port();
            fs::remove_file(self.get_path("output.log")).expect("cannot remove the log");
        }
        is_in_use
    }

    pub(super) fn spawn(&self) -> Process {
        let log =
            File::options().create(true).append(true).open(self.get_path("output.log")).expect("cannot open the log");
        let child = Command::new(&self.program)
            .args(&self.leading_args)
            .args(["--bind", "127.0.0.1", "--port", &self.port.to_string(), "--save", "", "--appendonly", "no"])
            .arg("--unixsocket")
            .arg(self.unix_socket_path())
            .args(&self.flags)
            .current_dir(self.dir.path())
            .stdin(Stdio::null())
            .stdout(log.try_clone().expect("cannot duplicate the log descriptor"))
            .stderr(log)
            .spawn();
        Process(child.unwrap_or_else(|error| panic!("cannot run {}: {error}", self.program.display())))
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("---- {} {} ----\n{}", self.program.display(), self.flags.join(" "), self.read_output());
        }
    }
}

/// A child process that is killed when dropped, so that a failing test leaks no process.
pub(super) struct Process(Child);

impl Process {
    pub fn id(&self) -> u32 {
        self.0.id()
    }

    pub fn poll_exit_status(&mut self) -> Option<ExitStatus> {
        self.0.try_wait().expect("cannot poll the server process")
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for_value("the server exits", || self.poll_exit_status())
    }

    pub fn kill(&mut self) {
        // Both calls fail only if the process has already exited.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

//! Process-level behaviour: command-line options, daemon mode, the pidfile and the log.

mod support;

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output};
use std::time::{Duration, SystemTime};

use support::{Client, Launcher, Server, get_ternkv_binary, send_signal, wait_until};

const DAEMON_FLAGS: &str = "--daemonize yes --pidfile pid --logfile log";

fn run_ternkv(arguments: &[&str]) -> Output {
    Command::new(get_ternkv_binary()).args(arguments).output().unwrap()
}

fn decode_utf8(bytes: &[u8]) -> &str {
    std::str::from_utf8(bytes).unwrap()
}

/// A running daemon, killed if the test fails before it is stopped.
struct Daemon {
    launcher: Launcher,
    pid: u32,
}

impl Daemon {
    fn start(flags: &str) -> Self {
        let mut launcher = Launcher::for_ternkv(&format!("{DAEMON_FLAGS} {flags}"));
        assert!(launcher.run_to_exit().success());
        let pid = launcher.read_file("pid").trim().parse().unwrap();
        Self { launcher, pid }
    }

    fn has_pidfile(&self) -> bool {
        self.launcher.get_path("pid").exists()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if self.has_pidfile() {
            let _ = send_signal(self.pid, libc::SIGKILL);
        }
    }
}

#[test]
fn daemon_listens_when_its_parent_exits_and_removes_pidfile_on_signal() {
    for signal in [libc::SIGTERM, libc::SIGINT] {
        let daemon = Daemon::start("");
        Client::connect(daemon.launcher.address()).unwrap();
        // SAFETY: `getsid` accesses no memory.
        assert_eq!(unsafe { libc::getsid(daemon.pid as i32) }, daemon.pid as i32);
        send_signal(daemon.pid, signal).unwrap();
        wait_until("the pidfile is removed", || !daemon.has_pidfile());
    }
}

#[test]
fn second_instance_fails_with_the_cause_and_keeps_the_pidfile() {
    let first_daemon = Daemon::start("");
    let (dir, port) = (first_daemon.launcher.get_path("."), first_daemon.launcher.port());
    for daemonize in ["yes", "no"] {
        let mut second_launcher = Launcher::for_ternkv(DAEMON_FLAGS);
        second_launcher.add_flags(&format!("--dir {dir:?} --port {port} --daemonize {daemonize}"));
        assert_eq!(second_launcher.run_to_exit().code(), Some(1));
        assert!(second_launcher.read_output().contains("in use"));
        assert_eq!(first_daemon.launcher.read_file("pid"), format!("{}\n", first_daemon.pid));
    }
    assert!(first_daemon.launcher.read_file("log").contains("in use"));
}

#[test]
fn unopenable_logfile_aborts_startup() {
    let mut launcher = Launcher::for_ternkv(&format!("{DAEMON_FLAGS} --logfile none/log"));
    assert_eq!(launcher.run_to_exit().code(), Some(1));
    assert!(launcher.read_output().contains("cannot open the logfile \"none/log\""));
}

#[test]
fn ignored_setting_is_logged_once() {
    let daemon = Daemon::start("--activerehashing no --activerehashing yes");
    assert_eq!(daemon.launcher.read_file("log").matches("'activerehashing' is accepted but has no effect").count(), 1);
}

#[test]
fn help_version_and_check_config_print_and_exit() {
    assert!(decode_utf8(&run_ternkv(&["--help"]).stdout).contains("Usage: ternkv [FILE]"));
    assert_eq!(decode_utf8(&run_ternkv(&["--version"]).stdout), format!("ternkv {}\n", env!("CARGO_PKG_VERSION")));

    let valid_output =
        run_ternkv(&["--requirepass", "hunter2", "--check-config", "--port", "7001", "--activerehashing", "no"]);
    let expected_report =
        "The configuration is valid.\nport \"7001\"\nrequirepass (hidden)\nactiverehashing \"no\" (no effect)\n";
    assert_eq!((valid_output.status.code(), decode_utf8(&valid_output.stdout)), (Some(0), expected_report));

    let invalid_output = run_ternkv(&["--check-config", "--prot", "1"]);
    let expected_error = "ternkv: command line: unknown setting 'prot'; the nearest valid name is 'port'\n";
    assert_eq!((invalid_output.status.code(), decode_utf8(&invalid_output.stderr)), (Some(1), expected_error));
}

#[test]
fn log_is_escaped_filtered_by_level_and_reopened_on_sighup() {
    let mut server = Server::start("--enable-debug-command yes --logfile log --loglevel nothing");
    let mut client = server.connect();
    client.run_commands(&["DEBUG LOG silenced", "CONFIG SET loglevel warning"]);
    for format in ["legacy", "logfmt", "json"] {
        client.call_ok(&format!("CONFIG SET log-format {format}"));
        client.call_args(&["DEBUG", "LOG", "one\r\n\"two\"\0"]);
    }
    wait_until("the lines are written", || server.read_file("log").lines().count() == 3);
    let log = server.read_file("log");
    let [legacy_line, logfmt_line, json_line] = Vec::from_iter(log.lines())[..] else {
        panic!("expected three lines in {log}")
    };
    assert!(logfmt_line.starts_with("pid=") && logfmt_line.ends_with(r#"one\r\n\"two\"\u0000""#), "{logfmt_line}");
    assert!(legacy_line.ends_with(r#"one\r\n"two"\u{0}"#), "{legacy_line}");
    let line: serde_json::Value = serde_json::from_str(json_line).unwrap();
    assert!(line["message"].as_str().unwrap().ends_with("one\r\n\"two\"\0"));
    assert_eq!((line["pid"].as_u64(), line["level"].as_str()), (Some(server.pid().into()), Some("warning")));

    fs::rename(server.get_path("log"), server.get_path("log.1")).unwrap();
    server.send_signal(libc::SIGHUP);
    wait_until("the logfile is recreated", || server.get_path("log").exists());
}

#[test]
fn full_log_pipe_does_not_block_clients() {
    let server =
        Launcher::for_ternkv("--enable-debug-command yes").with_shell_setup("mkfifo pipe && exec 1<>pipe").start();
    let (mut client, line) = (server.connect(), "x".repeat(100_000));
    (0..100).for_each(|_| assert_eq!(client.call_args(&["DEBUG", "LOG", &line]), "+OK"));
    let pipe = BufReader::new(fs::File::open(server.get_path("pipe")).unwrap());
    assert!(pipe.lines().map(Result::unwrap).any(|line| line.contains("the log queue was full")));
}

#[test]
fn crash_report_has_version_command_and_backtrace_but_no_arguments() {
    for (command, signal) in [("DEBUG PANIC hunter2", libc::SIGABRT), ("DEBUG SEGFAULT", libc::SIGSEGV)] {
        let mut server = Server::start("--enable-debug-command yes --loglevel nothing");
        server.connect().send_commands(&[command]);
        assert_eq!(server.wait_for_exit().signal(), Some(signal));
        let report = server.read_output();
        for expected in [env!("CARGO_PKG_VERSION"), "Command: debug", "before_sleep"] {
            assert!(report.contains(expected), "the report lacks {expected}");
        }
        assert!(!report.contains("DEBUG PANIC with"));
    }
}

#[test]
fn systemd_is_notified_of_start_and_stop_without_forking() {
    let launcher = Launcher::for_ternkv("--daemonize yes").with_shell_setup("export NOTIFY_SOCKET=$PWD/notify");
    let socket = UnixDatagram::bind(launcher.get_path("notify")).unwrap();
    let (mut server, mut buffer) = (launcher.start(), [0; 64]);
    server.send_signal(libc::SIGTERM);
    assert!(server.wait_for_exit().success());
    socket.set_nonblocking(true).unwrap();
    for expected in ["READY=1\n", "STOPPING=1\n"] {
        let len = socket.recv(&mut buffer).unwrap();
        assert_eq!(decode_utf8(&buffer[..len]), expected);
    }
}

#[test]
fn upstart_is_notified_of_readiness_with_sigstop() {
    for mode in ["upstart", "auto"] {
        let mut server = Launcher::for_ternkv("").with_shell_setup("export UPSTART_JOB=ternkv").start();
        server.respawn(&format!("--supervised {mode} --daemonize yes"));
        let (pid, mut status) = (server.pid() as libc::pid_t, 0);
        // SAFETY: `status` is valid for writes.
        assert_eq!(unsafe { libc::waitpid(pid, &mut status, libc::WUNTRACED) }, pid);
        assert!(libc::WIFSTOPPED(status));
        let mut client = server.connect();
        server.send_signal(libc::SIGCONT);
        assert_eq!(client.call("PING"), "+PONG");
    }
    Server::start("--supervised upstart").wait_for_log("UPSTART_JOB is not set");
}

#[test]
fn standard_input_is_read_after_the_file_and_before_the_flags() {
    let shell_command = "printf 'hz 6\\ntimeout 7\\n' > input && exec < input";
    let launcher = Launcher::for_ternkv("--timeout 8 -")
        .with_config_file("redis.conf", "hz 5\nmaxclients 9")
        .with_shell_setup(shell_command);
    let server = launcher.start();
    assert_eq!(["maxclients", "hz", "timeout"].map(|name| server.connect().get_config(name)), ["9", "6", "8"]);
    let server = Launcher::for_ternkv("").with_config_file("-", "").with_shell_setup(shell_command).start();
    assert_eq!(server.connect().get_config("timeout"), "7");
}

#[track_caller]
fn assert_pidfile_is_rejected(flags: &str, path: &std::path::Path, owner_pid: u32) {
    let mut launcher = Launcher::for_ternkv(&format!("--pidfile {path:?} {flags}"));
    assert_eq!(launcher.run_to_exit().code(), Some(1));
    assert!(launcher.read_output().contains(&format!("in use by process {owner_pid}")), "{}", launcher.read_output());
    assert_eq!(fs::read_to_string(path).unwrap(), format!("{owner_pid}\n"));
}

fn set_modified_time(path: &std::path::Path, time: SystemTime) {
    fs::File::options().write(true).open(path).unwrap().set_modified(time).unwrap();
}

#[test]
fn pidfile_of_a_running_server_is_rejected_until_it_exits() {
    let mut first_server = Server::start("--pidfile pid");
    // The file lock takes precedence over the modification time.
    set_modified_time(&first_server.get_path("pid"), SystemTime::UNIX_EPOCH);
    assert_pidfile_is_rejected("--daemonize yes", &first_server.get_path("pid"), first_server.pid());
    first_server.kill();
    let second_server = Server::start(&format!("--pidfile {:?}", first_server.get_path("pid")));
    assert_eq!(first_server.read_file("pid"), format!("{}\n", second_server.pid()));
}

#[cfg(target_os = "linux")]
#[test]
fn pidfile_of_another_program_is_rejected_unless_its_pid_was_reused() {
    let launcher = Launcher::for_ternkv("--pidfile pid");
    fs::write(launcher.get_path("pid"), format!("{}\n", std::process::id())).unwrap();
    assert_pidfile_is_rejected("", &launcher.get_path("pid"), std::process::id());
    set_modified_time(&launcher.get_path("pid"), SystemTime::now() - Duration::from_hours(24));
    let server = launcher.start();
    assert_eq!(server.read_file("pid"), format!("{}\n", server.pid()));
}

#[test]
fn pidfile_without_another_running_process_is_replaced() {
    for shell_command in ["echo $$ > pid", "echo 0 > pid", "echo -1 > pid", "echo 99999999999 text > pid", ": > pid"] {
        let server = Launcher::for_ternkv("--pidfile pid").with_shell_setup(shell_command).start();
        assert_eq!(server.read_file("pid"), format!("{}\n", server.pid()), "{shell_command}");
    }
}

#[test]
fn check_config_reports_the_same_errors_as_startup() {
    for (flags, expected) in [
        (
            "--tls-port 1 --port 0 --bind '' --tls-auth-clients no --tls-cert-file none --tls-key-file none",
            "tls-cert-file",
        ),
        ("--loadmodule ./none.so", "cannot load the module"),
        ("--logfile none/log", "cannot open the logfile"),
        ("--logfile .", "cannot open the logfile"),
        ("--port 7001 --metrics-port 7001", "'port' and 'metrics-port' are both set to 7001"),
        ("--io-threads-cpulist 1023", "names core 1023"),
        ("--bind 203.0.113.77", "cannot listen on 203.0.113.77"),
        ("--bind a..b", "cannot resolve bind address 'a..b'"),
        ("--port 0 --unixsocket ''", "no listener is configured"),
        ("--unixsocket none/socket", "cannot listen on"),
        ("--unixsocket garbage", "cannot listen on"),
        ("--unixsocketgroup no-such-group", "unixsocketgroup \"no-such-group\" does not exist"),
        ("--cluster-enabled yes --port 60000", "port"),
        ("--cluster-enabled yes --cluster-config-file garbage", "invalid cluster-config-file"),
        ("--cluster-enabled yes --cluster-bus-port-protected-mode yes", "needs 'tls-cluster yes'"),
        ("--appendonly yes --appenddirname garbage", "Not a directory"),
        ("--appendfilename garbage", "appendonly is disabled"),
        ("--rename-command NOTHING ''", "no such command"),
    ] {
        for mode in ["--check-config", ""] {
            let mut launcher = Launcher::for_ternkv(&format!("{flags} {mode}"));
            fs::write(launcher.get_path("garbage"), "garbage\n").unwrap();
            assert_eq!(launcher.run_to_exit().code(), Some(1), "{flags} {mode}");
            assert!(launcher.read_output().contains(expected), "{flags} {mode}: {}", launcher.read_output());
        }
    }
}

#[test]
fn check_config_has_no_side_effects_and_passes_while_the_server_runs() {
    let flags = format!(
        "--appendonly yes --logfile log --pidfile pid --cluster-enabled yes --cluster-port {}",
        support::find_free_port()
    );
    let mut launcher = Launcher::for_ternkv(&format!("{flags} --check-config"));
    assert!(launcher.run_to_exit().success());
    assert_eq!(fs::read_dir(launcher.get_path(".")).unwrap().count(), 1, "only the harness's output is expected");

    let server = Server::start(&flags);
    launcher.add_flags(&format!("--dir {:?} --port {}", server.get_path("."), server.port()));
    launcher.add_flags(&format!("--unixsocket {:?}", server.unix_socket_path()));
    assert!(launcher.run_to_exit().success());
    assert_eq!(launcher.read_output().matches("in use").count(), 4, "{}", launcher.read_output());
    assert_eq!(Client::connect_unix(&server.unix_socket_path()).unwrap().call("PING"), "+PONG");
}

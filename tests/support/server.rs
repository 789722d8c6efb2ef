//! A running server.
//!
//! Readiness is checked on the Unix socket in the server's own directory. A reply on the TCP port could come from
//! another test's server that bound the port first; a reply on the Unix socket comes from this server, after all its
//! binds succeeded.

use std::io::{self, Write};
use std::ops::Deref;
use std::process::ExitStatus;

use super::launcher::Process;
use super::{Client, Launcher, encode_command, wait_for_value, wait_until};

/// A server process. It is killed when dropped, and its output is printed if the test is failing.
///
/// It derefs to its [`Launcher`], which provides the port, the files and the output.
pub struct Server {
    // Declared first, so that the process is killed before its directory is removed.
    process: Process,
    launcher: Launcher,
}

impl Server {
    /// Starts ternkv with `flags`, written with shell quoting. [`Launcher`] has more options.
    #[track_caller]
    pub fn start(flags: &str) -> Server {
        Launcher::for_ternkv(flags).start()
    }

    #[track_caller]
    pub(super) fn from_launcher(launcher: Launcher) -> Server {
        let mut server = Server { process: launcher.spawn(), launcher };
        while let Err(status) = server.wait_until_ready() {
            assert!(server.launcher.replace_port_if_in_use(), "the server did not start: {status}");
            server.process = server.launcher.spawn();
        }
        server
    }

    fn wait_until_ready(&mut self) -> Result<(), ExitStatus> {
        wait_for_value("the server accepts commands", || match self.process.poll_exit_status() {
            Some(status) => Some(Err(status)),
            None => self.probe_readiness().unwrap_or(false).then_some(Ok(())),
        })
    }

    /// Returns true if the server accepts commands. Waits until the server has closed the probe connection, so that
    /// tests do not see it as a client.
    fn probe_readiness(&self) -> io::Result<bool> {
        let mut client = Client::connect_unix(&self.unix_socket_path())?;
        client.socket().write_all(&encode_command("PING"))?;
        let reply = client.try_read()?;
        client.half_close();
        client.read_until_closed();
        Ok(!reply.to_string().starts_with("-LOADING"))
    }

    /// Opens a RESP2 connection.
    #[track_caller]
    pub fn connect(&self) -> Client {
        Client::connect(self.address()).expect("cannot connect")
    }

    /// Opens `count` connections. Each completes a PING before the next is opened.
    #[track_caller]
    pub fn connect_clients(&self, count: usize) -> Vec<Client> {
        let connect_and_ping = |_| {
            let mut client = self.connect();
            assert_eq!(client.call("PING"), "+PONG");
            client
        };
        (0..count).map(connect_and_ping).collect()
    }

    /// Opens a RESP3 connection.
    #[track_caller]
    pub fn connect_resp3(&self) -> Client {
        let mut client = self.connect();
        assert_eq!(client.call("HELLO 3").get_field("proto"), ":3");
        client
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// Sends a signal, such as `libc::SIGTERM`.
    #[track_caller]
    pub fn send_signal(&mut self, signal: i32) {
        self.assert_running();
        send_signal(self.pid(), signal).expect("cannot signal the server");
    }

    /// Asserts that the process has not exited.
    #[track_caller]
    pub fn assert_running(&mut self) {
        assert_eq!(self.process.poll_exit_status(), None, "the server has exited");
    }

    /// Waits for the process to exit.
    #[track_caller]
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        self.process.wait()
    }

    /// Kills the process with SIGKILL, and keeps its files.
    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// Kills the process if it still runs, and starts it on the same port and files, with `flags` added.
    #[track_caller]
    pub fn restart(&mut self, flags: &str) {
        self.respawn(flags);
        self.wait_until_ready().expect("the server did not restart");
    }

    /// Like [`Server::restart`], without waiting until the server accepts commands.
    pub fn respawn(&mut self, flags: &str) {
        self.kill();
        self.launcher.add_flags(flags);
        self.process = self.launcher.spawn();
    }

    /// Waits until the server has logged `text`.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("the log contains {text:?}"), || self.read_output().contains(text));
    }
}

impl Deref for Server {
    type Target = Launcher;

    fn deref(&self) -> &Launcher {
        &self.launcher
    }
}

/// Sends `signal` to process `pid`.
pub fn send_signal(pid: u32, signal: i32) -> io::Result<()> {
    assert!(pid > 1, "{pid} is not a server's process id");
    // SAFETY: `kill` takes two integers and accesses no memory.
    let result = unsafe { libc::kill(pid.try_into().expect("not a process id"), signal) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

//! A blocking low-level RESP client. Each send is a single write, and push messages are read like replies, so a test
//! observes the exact order on the wire.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::path::Path;
use std::time::Duration;

use socket2::{SockAddr, Socket, Type};

use super::{TEST_TIMEOUT, Value, split_words, wait_until};

/// Encodes `arguments` as a RESP request.
pub fn encode_args(arguments: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let mut request = format!("*{}\r\n", arguments.len()).into_bytes();
    for argument in arguments.iter().map(AsRef::as_ref) {
        request.extend_from_slice(format!("${}\r\n", argument.len()).as_bytes());
        request.extend_from_slice(argument);
        request.extend_from_slice(b"\r\n");
    }
    request
}

/// Encodes `command`, written with shell quoting, as a RESP request.
pub fn encode_command(command: &str) -> Vec<u8> {
    encode_args(&split_words(command))
}

pub struct Client {
    stream: BufReader<Socket>,
}

impl Client {
    /// Connects over TCP.
    pub fn connect(address: SocketAddr) -> io::Result<Client> {
        let client = Client::open_socket(&address.into(), None)?;
        client.socket().set_tcp_nodelay(true)?;
        Ok(client)
    }

    /// Connects over TCP from the local address `source`.
    pub fn connect_from(source: IpAddr, address: SocketAddr) -> io::Result<Client> {
        Client::open_socket(&address.into(), Some(source))
    }

    /// Connects to a Unix socket.
    pub fn connect_unix(path: &Path) -> io::Result<Client> {
        Client::open_socket(&SockAddr::unix(path)?, None)
    }

    fn open_socket(address: &SockAddr, source: Option<IpAddr>) -> io::Result<Client> {
        let socket = Socket::new(address.domain(), Type::STREAM, None)?;
        socket.set_read_timeout(Some(TEST_TIMEOUT))?;
        socket.set_write_timeout(Some(TEST_TIMEOUT))?;
        if let Some(source) = source {
            socket.bind(&SocketAddr::new(source, 0).into())?;
        }
        socket.connect(address)?;
        Ok(Client { stream: BufReader::new(socket) })
    }

    /// The underlying socket, for options and for writes that may fail.
    pub fn socket(&self) -> &Socket {
        self.stream.get_ref()
    }

    /// Sends `command`, written with shell quoting, and reads its reply.
    #[track_caller]
    pub fn call(&mut self, command: &str) -> Value {
        self.call_args(&split_words(command))
    }

    /// Sends a command with binary-safe `arguments`, and reads its reply.
    #[track_caller]
    pub fn call_args(&mut self, arguments: &[impl AsRef<[u8]>]) -> Value {
        self.send_raw(encode_args(arguments));
        self.read()
    }

    /// Sends `command` and asserts that the reply is `+OK`.
    #[track_caller]
    pub fn call_ok(&mut self, command: &str) {
        assert_eq!(self.call(command), "+OK", "{command}");
    }

    /// Sends `commands` in one write, and returns their replies as an array.
    #[track_caller]
    pub fn call_pipeline(&mut self, commands: &[impl AsRef<str>]) -> Value {
        self.send_commands(commands);
        self.read_replies(commands.len())
    }

    /// Sends `commands` as a pipeline and asserts that no reply is an error.
    #[track_caller]
    pub fn run_commands(&mut self, commands: &[impl AsRef<str>]) {
        for (reply, command) in self.call_pipeline(commands).as_items().iter().zip(commands) {
            assert!(!matches!(reply, Value::Error(_)), "{:.80}: {reply}", command.as_ref());
        }
    }

    /// Sends `commands` in one write without reading the replies.
    #[track_caller]
    pub fn send_commands(&mut self, commands: &[impl AsRef<str>]) {
        self.send_raw(commands.iter().flat_map(|command| encode_command(command.as_ref())).collect::<Vec<u8>>());
    }

    /// Sends `bytes` without encoding them.
    #[track_caller]
    pub fn send_raw(&mut self, bytes: impl AsRef<[u8]>) {
        self.socket().write_all(bytes.as_ref()).expect("cannot send");
    }

    /// Shuts down the sending side; replies can still be read.
    pub fn half_close(&mut self) {
        self.socket().shutdown(Shutdown::Write).expect("cannot shut down the sending side");
    }

    /// Closes the connection with a TCP reset.
    pub fn reset_connection(self) {
        self.socket().set_linger(Some(Duration::ZERO)).expect("cannot set SO_LINGER");
    }

    /// Reads the next reply or push.
    #[track_caller]
    pub fn read(&mut self) -> Value {
        self.try_read().expect("no reply")
    }

    /// Reads the next reply or push, and returns an IO error instead of panicking.
    pub fn try_read(&mut self) -> io::Result<Value> {
        Value::read(&mut self.stream)
    }

    /// Reads `count` replies or pushes, as an array.
    #[track_caller]
    pub fn read_replies(&mut self, count: usize) -> Value {
        Value::Array((0..count).map(|_| self.read()).collect())
    }

    /// Reads until the server closes the connection, and returns the replies received as an array.
    #[track_caller]
    pub fn read_until_closed(&mut self) -> Value {
        let mut replies = Vec::new();
        loop {
            match self.stream.fill_buf() {
                Ok([]) => break,
                Ok(_) => replies.push(self.read()),
                // Closing a socket that has unread input resets it.
                Err(error) if error.kind() == ErrorKind::ConnectionReset => break,
                Err(error) => panic!("the connection is still open after {replies:?}: {error}"),
            }
        }
        Value::Array(replies)
    }

    /// Asserts that the connection stays open and receives nothing for 100 ms. CPU load cannot make this fail.
    #[track_caller]
    pub fn assert_no_reply(&mut self) {
        self.socket().set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        let result = self.try_read();
        assert!(
            matches!(&result, Err(error) if error.kind() == ErrorKind::WouldBlock),
            "expected no reply, got {result:?}"
        );
        self.socket().set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    }

    /// Returns the value of `field` in INFO.
    #[track_caller]
    pub fn get_info_field(&mut self, field: &str) -> String {
        let info = self.call("INFO everything").to_text();
        let value = info.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        value.unwrap_or_else(|| panic!("no {field} in INFO:\n{info}")).to_owned()
    }

    /// Returns the major, minor and patch numbers in an INFO field such as `redis_version`.
    #[track_caller]
    pub fn get_version(&mut self, field: &str) -> [u32; 3] {
        let numbers =
            Vec::from_iter(self.get_info_field(field).split('.').map(|number| number.parse().expect("not a version")));
        numbers.try_into().expect("a version has three numbers")
    }

    /// Returns the value of the numeric INFO field `field`.
    #[track_caller]
    pub fn get_stat(&mut self, field: &str) -> u64 {
        self.get_info_field(field).parse().expect("the INFO field is not an unsigned integer")
    }

    /// Waits until the numeric INFO field `field` equals `value`.
    #[track_caller]
    pub fn wait_for_stat(&mut self, field: &str, value: u64) {
        wait_until(&format!("{field} is {value}"), || self.get_stat(field) == value);
    }

    /// Returns the value of `field` in this connection's CLIENT INFO.
    #[track_caller]
    pub fn get_client_info_field(&mut self, field: &str) -> String {
        let info = self.call("CLIENT INFO").to_text();
        let value = info.split_whitespace().find_map(|pair| pair.strip_prefix(field)?.strip_prefix('='));
        value.unwrap_or_else(|| panic!("no {field} in CLIENT INFO: {info}")).to_owned()
    }

    /// Returns the value of the setting `name`, using CONFIG GET.
    #[track_caller]
    pub fn get_config(&mut self, name: &str) -> String {
        self.call_args(&["CONFIG", "GET", name]).get_field(name).to_text()
    }
}

//! Model-checks connection migration on the real pool, connections, sockets and engine, all stepped by one thread.
//!
//! Each scenario runs once for every schedule in which `io-threads` changes before any one step, and in which up to
//! `MIGRATION_CHECK_DELAYS` steps are *delayed*: by default one, or none with TLS. The scheduler always runs the first
//! enabled step of a list, and a delay moves that step to the end of the list. Every run must deliver exactly the
//! expected bytes.

mod client;
mod system;

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};

use crate::config::Config;
use crate::net::TlsContext;
use system::{Step, System};

/// Old and new values of `io-threads`, which move client 0 from the main thread, to it, and between IO threads.
const THREAD_COUNT_CHANGES: [(usize, usize); 3] = [(1, 2), (2, 1), (3, 2)];

/// What a client, identified by its index, does next.
#[derive(Clone, Copy)]
enum Action {
    Send(usize, &'static str),
    /// Waits until the client has received this many bytes.
    WaitForBytes(usize, usize),
    HalfClose(usize),
    /// Waits until the server has closed the connection, and opens a new one, which reuses the descriptors.
    Reconnect(usize),
}

struct Scenario {
    actions: &'static [Action],
    /// The bytes that each client must receive. A closed connection adds `<EOF>`.
    expected_outputs: [String; 2],
    tls: Option<TlsContext>,
}

#[derive(Clone, Debug)]
struct Schedule {
    thread_counts: (usize, usize),
    /// The number of steps before `io-threads` changes.
    change_index: usize,
    /// The indexes of the delayed steps, in ascending order.
    delay_indexes: Vec<usize>,
}

impl Scenario {
    /// Returns the number of steps and the number of migrations.
    fn run_schedule(&self, schedule: &Schedule) -> (usize, u64) {
        let mut system = System::new(schedule.thread_counts.0, self.actions, self.tls.as_ref());
        let (mut steps, mut step_count) = (Step::list_all(), 0);
        loop {
            if step_count == schedule.change_index {
                system.set_thread_count(schedule.thread_counts.1);
            }
            let Some(index) = steps.iter().position(|&step| system.is_enabled(step)) else { break };
            match schedule.delay_indexes.contains(&step_count) {
                true => steps[index..].rotate_left(1),
                false => system.run_step(steps[index]),
            }
            step_count += 1;
        }
        assert!(system.get_outputs() == self.expected_outputs, "{schedule:?} gave {:?}", system.get_outputs());
        system.assert_consistent();
        (step_count, system.migrated_connection_count())
    }

    /// Runs `schedule` and all schedules with up to `delay_count` further delays. Returns the number of migrations.
    fn explore_delays(&self, schedule: &Schedule, delay_count: usize) -> u64 {
        let (step_count, migration_count) = self.run_schedule(schedule);
        let first_index = schedule.delay_indexes.last().map_or(0, |index| index + 1);
        let explore_from = |index| {
            let delay_indexes = [&schedule.delay_indexes[..], &[index]].concat();
            self.explore_delays(&Schedule { delay_indexes, ..schedule.clone() }, delay_count - 1)
        };
        migration_count + (first_index..step_count).filter(|_| delay_count > 0).map(explore_from).sum::<u64>()
    }

    fn check_all_schedules(&self) {
        // A TLS handshake makes each run several times slower.
        let default_count = usize::from(self.tls.is_none());
        let delay_count = std::env::var("MIGRATION_CHECK_DELAYS").map_or(default_count, |count| count.parse().unwrap());
        for thread_counts in THREAD_COUNT_CHANGES {
            let create_schedule = |change_index| Schedule { thread_counts, change_index, delay_indexes: Vec::new() };
            let (step_count, _) = self.run_schedule(&create_schedule(usize::MAX));
            let explore_from = |change_index| self.explore_delays(&create_schedule(change_index), delay_count);
            assert!((0..=step_count).map(explore_from).sum::<u64>() > step_count as u64 / 2, "too few migrations");
        }
    }
}

fn check_plaintext_scenario(actions: &'static [Action], expected_outputs: [&str; 2]) {
    Scenario { actions, expected_outputs: expected_outputs.map(str::to_owned), tls: None }.check_all_schedules();
}

/// Has a partial command, replies that wait for a commit, and a shared value that exceeds the socket's buffer.
fn check_pipeline_scenario(tls: Option<TlsContext>) {
    let actions = &[
        Action::Send(0, "SETRANGE s 19999 x\r\nIN"),
        Action::Send(0, "CR n\r\nGET s\r\n"),
        Action::Send(0, "INCR n\r\n"),
    ];
    let expected_output = format!(":20000\r\n:1\r\n$20000\r\n{}x\r\n:2\r\n", "\0".repeat(19_999));
    Scenario { actions, expected_outputs: [expected_output, String::new()], tls }.check_all_schedules();
}

#[test]
fn pipelining_client_loses_no_byte() {
    check_pipeline_scenario(None);
}

#[test]
fn tls_client_loses_no_byte() {
    let mut parameters = CertificateParams::default();
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new(["server.test".into()]).unwrap().signed_by(&key, &authority).unwrap();
    let (directory, mut config) = (tempfile::tempdir().unwrap(), Config::default());
    config.set("tls-replication", "yes").unwrap();
    for (name, text) in [("ca-cert", authority.pem()), ("cert", certificate.pem()), ("key", key.serialize_pem())] {
        fs::write(directory.path().join(name), text).unwrap();
        config.set(&format!("tls-{name}-file"), directory.path().join(name).to_str().unwrap()).unwrap();
    }
    check_pipeline_scenario(Some(TlsContext::load(&config).unwrap().unwrap()));
}

#[test]
fn blocked_client_is_served_and_resumes_its_pipeline() {
    check_plaintext_scenario(
        &[Action::Send(0, "BLPOP q 0\r\nPING\r\n"), Action::Send(1, "RPUSH q a\r\n")],
        ["*2\r\n$1\r\nq\r\n$1\r\na\r\n+PONG\r\n", ":1\r\n"],
    );
}

#[test]
fn subscriber_receives_messages_in_order() {
    const CONFIRMATION: &str = "*3\r\n$9\r\nsubscribe\r\n$1\r\nc\r\n:1\r\n";
    let messages = ["1", "2"].map(|text| format!("*3\r\n$7\r\nmessage\r\n$1\r\nc\r\n$1\r\n{text}\r\n")).concat();
    const ACTIONS: &[Action] = &[
        Action::Send(0, "SUBSCRIBE c\r\n"),
        Action::WaitForBytes(0, CONFIRMATION.len()),
        Action::Send(1, "INCR n\r\nPUBLISH c 1\r\n"),
        Action::Send(1, "PUBLISH c 2\r\n"),
    ];
    check_plaintext_scenario(ACTIONS, [&format!("{CONFIRMATION}{messages}"), ":1\r\n:1\r\n:1\r\n"]);
}

#[test]
fn closing_clients_receive_all_replies_first() {
    check_plaintext_scenario(
        &[Action::Send(0, "INCR n\r\n"), Action::HalfClose(0), Action::Send(1, "INCR m\r\nQUIT\r\n")],
        [":1\r\n<EOF>", ":1\r\n+OK\r\n<EOF>"],
    );
}

#[test]
fn killed_client_is_closed_and_its_descriptor_is_reusable() {
    check_plaintext_scenario(
        &[Action::Send(1, "CLIENT KILL TYPE normal\r\n"), Action::Reconnect(0), Action::Send(0, "PING\r\n")],
        ["<EOF>+PONG\r\n", ":1\r\n"],
    );
}

//! Runs one differential test: rounds of random commands, each followed by a comparison of the whole dataset.

use std::env;

use crate::families::{self, CommandFamily};
use crate::generator::CommandGenerator;
use crate::pair::ServerPair;
use crate::reference::Reference;

const DATABASE_COUNT: usize = 16;
/// The datasets are compared at this interval, before later commands overwrite a difference that no reply exposed.
const COMMANDS_PER_ROUND: u64 = 500;

/// Runs the commands of `families` on shared keys, in RESP2 and in RESP3.
pub fn compare_with_reference(reference: Reference, families: &[&CommandFamily]) {
    assert!(reference.is_installed(), "the installed server is too old for {reference:?}");
    let seed = read_env_number("DIFFERENTIAL_SEED", 1);
    let round_count = read_env_number("DIFFERENTIAL_COMMANDS", 20_000).div_ceil(COMMANDS_PER_ROUND);
    let flags = families.iter().map(|family| family.flags).collect::<Vec<_>>().join(" ");
    for protocol in [2, 3] {
        let mut pair =
            ServerPair::start(reference, &flags, protocol, format!("DIFFERENTIAL_SEED={seed}, RESP{protocol}"));
        let mut generator = CommandGenerator::new(families, seed.wrapping_mul(10).wrapping_add(protocol.into()));
        for _ in 0..round_count {
            let mut sent_count = 0;
            while sent_count < COMMANDS_PER_ROUND {
                let mut commands = generator.generate_pipeline();
                commands.retain(|command| !families::triggers_redis_bug(command));
                sent_count += pair.run_pipeline(commands).len() as u64;
            }
            compare_keyspaces(&mut pair, reference);
        }
    }
}

/// Compares every key's type, expiry time and value on both servers, and leaves database 0 selected.
fn compare_keyspaces(pair: &mut ServerPair, reference: Reference) {
    // The round may have ended inside a transaction.
    pair.call("DISCARD", b"");
    for database in (0..DATABASE_COUNT).rev() {
        pair.call(&format!("SELECT {database}"), b"");
        for key in pair.call("KEYS *", b"").into_sorted().as_items() {
            let value_type = pair.call("TYPE {key}", key.as_bytes()).to_text();
            pair.call("PEXPIRETIME {key}", key.as_bytes());
            let mut read_commands = families::get_all()
                .into_iter()
                .filter(|family| family.reference.is_implemented_by(reference.get_env_var()))
                .flat_map(|family| family.read_commands)
                .filter(|(command_value_type, _)| *command_value_type == value_type)
                .peekable();
            assert!(read_commands.peek().is_some(), "no family can read a {value_type}");
            for (_, command) in read_commands {
                pair.call(command, key.as_bytes());
            }
        }
    }
}

pub fn read_env_number(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be an unsigned integer")))
}

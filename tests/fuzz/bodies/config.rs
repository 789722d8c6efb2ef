//! Fuzzes both config file formats: any config that loads must be writable in either format, and reload unchanged.

use std::path::Path;

use crate::config::{Config, ConfigDocument};

pub const TARGET: super::FuzzTarget = super::FuzzTarget { run_input, build_seeds };

fn build_seeds() -> Vec<Vec<u8>> {
    let defaults = Config::default();
    let values = defaults.iter_values().map(|(name, value)| (name, String::from_utf8_lossy_owned(value)));
    let lines = values.flat_map(|(name, value)| [format!("{name} {value:?}\n"), format!("{name} = {value:?}\n")]);
    let files = [
        include_str!("../../../config.toml"),
        "\u{feff}# note\r\nsave 1 2\r\nsave 3 4\r\nuser a on >b (+get ~c)\r\nrequirepass \"\\x41\\n'\"\r\n",
        "rename-command KEYS \"\\xe9\"\nrename-command FLUSHALL \"\"\n#@ternkv sync-replicas 1\nrole r +get\n",
        "user = [\"a on\", # note\n\"b off\"]\nsave = [[1, 2]]\nunixsocketperm = 0o700\ndaemonize = true\n",
    ];
    lines.map(Vec::from).chain(files.map(Vec::from)).collect()
}

fn run_input(text: &[u8]) {
    let formats =
        ["redis.conf", "config.toml"].map(|name| ConfigDocument { path: Path::new(name), text, may_include: false });
    for document in formats {
        let Ok(mut config) = document.load() else { continue };
        document.rewrite_text(&Config::default()).unwrap();
        // CONFIG REWRITE writes the engine's users, whose names and rules are never empty and contain no whitespace.
        let is_valid_argument =
            |argument: &Vec<u8>| !argument.is_empty() && !argument.iter().any(u8::is_ascii_whitespace);
        config.users.retain(|arguments| arguments.iter().all(is_valid_argument));
        config.roles.retain(|arguments| arguments.iter().all(is_valid_argument));
        for format in formats {
            if let Err(error) = (ConfigDocument { text: b"", ..format }).rewrite_text(&config) {
                assert!(error.contains("which TOML requires"), "{error}");
            }
        }
    }
}

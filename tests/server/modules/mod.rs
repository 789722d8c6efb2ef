//! Native modules: the example in `examples/module`, and `probe.c`, which exercises the rest of the module API.

mod api;
mod data_type;
mod event_loop;
mod inspector;
mod loading;
mod replication;

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use crate::support::Client;

static TALLY_MODULE: LazyLock<String> = LazyLock::new(|| compile_module("examples/module/tally.c"));
static PROBE_MODULE: LazyLock<String> = LazyLock::new(|| compile_module("tests/server/modules/probe.c"));
static REPLICATOR_MODULE: LazyLock<String> = LazyLock::new(|| compile_module("tests/server/modules/replicator.c"));

/// Compiles `source` and returns the path of the library. The output is renamed atomically, since a server of another
/// test run may have the old library open.
fn compile_module(source: &str) -> String {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(source);
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join(source.with_extension("so").file_name().unwrap());
    let temp_path = library.with_extension(std::process::id().to_string());
    let mut compiler = Command::new(env::var_os("CC").unwrap_or("cc".into()));
    compiler.args(["-shared", "-fPIC", "-pthread", "-Wall", "-Werror", "-o"]).args([&temp_path, &source]);
    assert!(compiler.status().unwrap().success(), "{source:?} does not compile");
    fs::rename(temp_path, &library).unwrap();
    library.to_str().unwrap().to_owned()
}

fn build_load_flags(library: &str) -> String {
    format!("--enable-module-command yes --loadmodule '{library}'")
}

#[track_caller]
fn assert_replies(client: &mut Client, steps: &[(&str, &str)]) {
    steps.iter().for_each(|(command, expected)| assert_eq!(client.call(command), *expected, "{command}"));
}

/// Returns the numeric field `name` from a module's section of INFO.
#[track_caller]
fn get_module_stat(client: &mut Client, name: &str) -> u64 {
    let info = client.call("INFO modules").to_text();
    info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.parse().ok()).expect(name)
}

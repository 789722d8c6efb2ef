//! The `ternkv` executable.

use std::process::ExitCode;

fn main() -> ExitCode {
    // SAFETY: no thread has been started yet.
    unsafe { ternkv::run_cli() }
}

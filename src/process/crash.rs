//! Crash reports: the version, the current command name and a backtrace, but no user data.

use std::backtrace::Backtrace;
use std::{mem, ptr};

use crate::engine::get_current_command_name;
use crate::logging;

/// The size of the alternate signal stack, enough to symbolize a backtrace after a stack overflow. It is not resident
/// until it is used.
const SIGNAL_STACK_BYTES: usize = 4 << 20;
/// SIGALRM ends the process after this time, in case the report deadlocks on a lock held by the crashed thread.
const REPORT_TIMEOUT_SECONDS: u32 = 30;

/// Makes a panic or a fatal signal log a report and terminate the process. Call this on the main thread.
///
/// The server would hang if one of its threads exited, so no panic may unwind, in any build profile.
pub fn install_crash_handlers() {
    std::panic::set_hook(Box::new(|panic| {
        // Only a string literal is guaranteed to contain no user data.
        let message = panic.payload().downcast_ref::<&str>().unwrap_or(&"(message redacted)");
        log_crash_report(&format!(
            "panicked at {}: {message}",
            panic.location().map(ToString::to_string).unwrap_or_default()
        ));
        std::process::abort();
    }));
    // SAFETY: the structs contain only integers and pointers. The stack is never unmapped, and `handle_fatal_signal`
    // has the signature of a signal handler. The handler is reset on entry, so a fault inside it terminates the
    // process.
    unsafe {
        let (protection, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
        let mut stack: libc::stack_t = mem::zeroed();
        (stack.ss_sp, stack.ss_size) =
            (libc::mmap(ptr::null_mut(), SIGNAL_STACK_BYTES, protection, flags, -1, 0), SIGNAL_STACK_BYTES);
        if stack.ss_sp != libc::MAP_FAILED {
            libc::sigaltstack(&stack, ptr::null_mut());
        }
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = handle_fatal_signal as extern "C" fn(libc::c_int) as usize;
        action.sa_flags = libc::SA_ONSTACK | libc::SA_RESETHAND | libc::SA_NODEFER;
        for signal in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE] {
            libc::sigaction(signal, &action, ptr::null_mut());
        }
    }
}

/// Not async-signal-safe, which is acceptable because the process is terminating.
extern "C" fn handle_fatal_signal(signal: libc::c_int) {
    log_crash_report(&format!("got {}", signal_hook::low_level::signal_name(signal).unwrap_or("a signal")));
    let _ = signal_hook::low_level::raise(signal);
}

fn log_crash_report(cause: &str) {
    // SAFETY: `alarm` accesses no memory.
    unsafe { libc::alarm(REPORT_TIMEOUT_SECONDS) };
    logging::log_crash_lines(&format!(
        "ternkv {} crashed. This is a bug; please report it with these lines.\nThread '{}' {cause}\nCommand: {}",
        env!("CARGO_PKG_VERSION"),
        std::thread::current().name().unwrap_or("unnamed"),
        get_current_command_name().unwrap_or("none"),
    ));
    logging::log_crash_lines(&Backtrace::force_capture().to_string());
}

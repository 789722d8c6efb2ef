//! The CPU time that the process has used.

use crate::engine::{InfoBuilder, ProcessCpuTime};

/// Returns the CPU time of `target`, a `RUSAGE_*` constant.
fn get_cpu_time(target: libc::c_int) -> ProcessCpuTime {
    // SAFETY: `rusage` contains only integers, and `usage` is valid for writes.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(target, &mut usage);
        usage
    };
    let to_microseconds = |time: libc::timeval| time.tv_sec as u64 * 1_000_000 + time.tv_usec as u64;
    ProcessCpuTime { user_us: to_microseconds(usage.ru_utime), system_us: to_microseconds(usage.ru_stime) }
}

pub fn get_process_cpu_time() -> ProcessCpuTime {
    get_cpu_time(libc::RUSAGE_SELF)
}

/// Returns the CPU time of the calling thread in microseconds.
pub fn get_thread_cpu_us() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for writes.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
}

/// Writes the fields of INFO cpu. Call this on the main thread.
pub fn write_info_cpu(info: &mut InfoBuilder) {
    let targets = [
        ("", libc::RUSAGE_SELF),
        ("_children", libc::RUSAGE_CHILDREN),
        #[cfg(target_os = "linux")]
        ("_main_thread", libc::RUSAGE_THREAD),
    ];
    for (suffix, target) in targets {
        let ProcessCpuTime { user_us, system_us } = get_cpu_time(target);
        info.write_seconds_field(format_args!("used_cpu_sys{suffix}"), system_us);
        info.write_seconds_field(format_args!("used_cpu_user{suffix}"), user_us);
    }
}

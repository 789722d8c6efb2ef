//! Reads a server's process state from Linux's `/proc`, so that tests do not depend on the server's own statistics.

use std::collections::BTreeMap;
use std::fs;
use std::io;

/// Returns `field` of `/proc/<task>/status`, or `None` if the task has exited.
fn read_status_field(task: &str, field: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{task}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().to_owned()))
}

fn read_memory_field(pid: u32, field: &str) -> u64 {
    let size = read_status_field(&pid.to_string(), field).expect("the process has exited");
    size.trim_end_matches(" kB").parse::<u64>().unwrap() * 1024
}

/// Returns the resident set size.
pub fn get_resident_bytes(pid: u32) -> u64 {
    read_memory_field(pid, "VmRSS")
}

/// Returns the peak resident set size.
pub fn get_peak_resident_bytes(pid: u32) -> u64 {
    read_memory_field(pid, "VmHWM")
}

/// Returns the virtual memory size. Unlike resident memory, it includes allocations that were never accessed.
pub fn get_virtual_bytes(pid: u32) -> u64 {
    read_memory_field(pid, "VmSize")
}

/// Returns true if process `pid` exists and is not a zombie.
pub fn is_running(pid: u32) -> bool {
    read_status_field(&pid.to_string(), "State").is_some_and(|state| !state.starts_with(['Z', 'X']))
}

/// Asserts that process `pid` uses less than 25% of a CPU for 400 ms. Load on the machine cannot make this fail.
#[track_caller]
pub fn assert_idle(pid: u32) {
    let ticks_before = get_cpu_ticks(pid);
    std::thread::sleep(std::time::Duration::from_millis(400));
    let used_ticks = get_cpu_ticks(pid) - ticks_before;
    assert!(used_ticks < 10, "the idle process used {used_ticks} of 40 CPU clock ticks");
}

/// Returns the CPU time used by all threads, in clock ticks of 10 ms.
fn get_cpu_ticks(pid: u32) -> u64 {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).expect("the process has exited");
    let (_, fields_after_name) = stat.rsplit_once(") ").unwrap();
    // `utime` and `stime` are fields 14 and 15; the name is field 2.
    fields_after_name.split(' ').skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

pub fn count_open_descriptors(pid: u32) -> u64 {
    fs::read_dir(format!("/proc/{pid}/fd")).expect("the process has exited").count() as u64
}

/// Sets the soft `RLIMIT_NOFILE` of process `pid` to `soft_limit`, and returns the previous soft limit.
pub fn set_descriptor_limit(pid: u32, soft_limit: u64) -> u64 {
    let mut old_limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `old_limit` is a valid `rlimit`, and with a null new limit the call changes nothing.
    let get_result = unsafe { libc::prlimit(pid as i32, libc::RLIMIT_NOFILE, std::ptr::null(), &mut old_limit) };
    assert_eq!(get_result, 0, "prlimit: {}", io::Error::last_os_error());
    let new_limit = libc::rlimit { rlim_cur: soft_limit, ..old_limit };
    // SAFETY: `new_limit` is a valid `rlimit`, and the old limit may be null.
    let set_result = unsafe { libc::prlimit(pid as i32, libc::RLIMIT_NOFILE, &new_limit, std::ptr::null_mut()) };
    assert_eq!(set_result, 0, "cannot set the descriptor limit to {soft_limit}: {}", io::Error::last_os_error());
    old_limit.rlim_cur
}

fn get_allowed_cpus(task: &str) -> Option<Vec<usize>> {
    let cpu_list = read_status_field(task, "Cpus_allowed_list")?;
    let ranges = cpu_list.split(',').map(|range| range.split_once('-').unwrap_or((range, range)));
    Some(ranges.flat_map(|(first, last)| first.parse().unwrap()..=last.parse().unwrap()).collect())
}

/// Returns the CPU affinity of the calling thread, which a server that it starts inherits.
pub fn get_current_thread_cpus() -> Vec<usize> {
    get_allowed_cpus("thread-self").expect("no /proc/thread-self")
}

/// Returns the CPU affinity of each thread whose name starts with `prefix`, by thread name.
pub fn get_thread_cpus(pid: u32, prefix: &str) -> BTreeMap<String, Vec<usize>> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).expect("the process has exited");
    tasks
        .map(|task| format!("{pid}/task/{}", task.unwrap().file_name().display()))
        .filter_map(|task| Some((read_status_field(&task, "Name")?, get_allowed_cpus(&task)?)))
        .filter(|(name, _)| name.starts_with(prefix))
        .collect()
}

//! The process's memory usage as reported by the kernel, and transparent huge page control.

/// The resident set size (RSS) of the process.
pub struct ResidentSize {
    pub total_bytes: usize,
    /// The part that is not file-backed.
    pub anonymous_bytes: usize,
}

/// Returns `None` if `/proc` is unavailable.
pub fn read_resident_size() -> Option<ResidentSize> {
    let text = std::fs::read_to_string("/proc/self/statm").ok()?;
    // SAFETY: `sysconf` accesses no memory.
    let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let parse_field_bytes = |field_index| Some(text.split(' ').nth(field_index)?.parse::<usize>().ok()? * page_size);
    Some(ResidentSize {
        total_bytes: parse_field_bytes(1)?,
        anonymous_bytes: parse_field_bytes(1)?.saturating_sub(parse_field_bytes(2)?),
    })
}

/// Enables or disables new transparent huge pages on Linux. Existing huge pages are unaffected.
pub fn set_huge_pages_enabled(_is_enabled: bool) {
    #[cfg(target_os = "linux")]
    // SAFETY: `PR_SET_THP_DISABLE` takes only integer arguments.
    unsafe {
        let zero: libc::c_ulong = 0;
        libc::prctl(libc::PR_SET_THP_DISABLE, libc::c_ulong::from(!_is_enabled), zero, zero, zero);
    }
}

/// Returns the size of physical memory.
pub fn get_system_memory_bytes() -> usize {
    // SAFETY: `sysconf` accesses no memory.
    let [page_count, page_size] = [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    page_count.max(0) as usize * page_size.max(0) as usize
}

//! How much memory the machine has, and this process holds. All are in bytes, and known on Linux only.

pub fn total() -> Option<u64> {
    read("/proc/meminfo", "MemTotal:")
}

/// What could be had without swapping.
pub fn available() -> Option<u64> {
    read("/proc/meminfo", "MemAvailable:")
}

/// What this process holds now.
pub fn resident() -> Option<u64> {
    read("/proc/self/status", "VmRSS:")
}

/// The most that this process has held.
pub fn peak() -> Option<u64> {
    read("/proc/self/status", "VmHWM:")
}

/// Only one line is read, since some container runtimes leave out others that a library insists on.
fn read(file: &str, label: &str) -> Option<u64> {
    let text = std::fs::read_to_string(file).ok()?;
    let kib = text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?;
    Some(kib.parse::<u64>().ok()? * 1024)
}

//! What a run's processes and files add up to. The kernel's limits see each one alone.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

/// What even an empty file counts for, which bounds their number.
const ENTRY_BYTES: u64 = 4096;

/// Without mapped files, which are shared and can be dropped.
pub(super) fn memory_bytes(tasks: impl Iterator<Item = libc::pid_t>) -> u64 {
    let mut by_process = BTreeMap::new();
    for status in tasks.filter_map(|task| fs::read(format!("/proc/{task}/status")).ok()) {
        let status = String::from_utf8_lossy(&status);
        let field = |name| {
            let value = status.lines().find_map(|line| line.strip_prefix(name));
            value.and_then(|value| value.split_whitespace().next()?.parse().ok()).unwrap_or(0u64)
        };
        let kib = field("RssAnon:") + field("RssShmem:") + field("VmSwap:");
        let known = by_process.entry(field("Tgid:")).or_insert(0);
        *known = kib.max(*known);
    }
    by_process.values().sum::<u64>() << 10
}

/// Stops counting once it is past `most`. A folder that cannot be read counts as past it.
pub(super) fn disk_bytes(folder: &Path, most: u64) -> u64 {
    let (mut total, mut folders) = (0, vec![folder.to_owned()]);
    while let Some(folder) = folders.pop() {
        let entries = match fs::read_dir(folder) {
            Ok(entries) => entries,
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            Err(_) => return u64::MAX,
        };
        for entry in entries.flatten() {
            let Ok(metadata) = entry.metadata() else { continue };
            total += ENTRY_BYTES.max(metadata.blocks() * 512);
            if total > most {
                return total;
            }
            folders.extend(metadata.is_dir().then(|| entry.path()));
        }
    }
    total
}

/// Lets a folder be removed although the program made parts of it unreadable. Nothing may be
/// running in it.
pub(super) fn unlock(folder: &Path) {
    let mut folders = vec![folder.to_owned()];
    while let Some(folder) = folders.pop() {
        fs::set_permissions(&folder, Permissions::from_mode(0o700)).ok();
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let inner = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders.extend(inner.map(|entry| entry.path()));
    }
}

//! What a new process does to itself before it becomes the program.

use std::convert::Infallible;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::ptr::null_mut;

use landlock::{
    ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError, RulesetStatus,
    path_beneath_rules,
};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use super::{checked, filter};
use crate::sandbox::{Limits, bytes};

const MAX_OPEN_FILES: u64 = 256;
const DEVICES: [&str; 4] = ["/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"];

/// Returns only on failure. It stops once, for the keeper to set up its trace.
pub(super) fn exec(mut command: Command, folder: &Path, limits: &Limits) -> io::Result<Infallible> {
    let explain = |what: &'static str| move |error| io::Error::other(format!("{what} ({error})"));
    rustix::process::setsid()?;
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    // SAFETY: none of these calls is given memory but the local set.
    unsafe {
        checked(libc::ptrace(libc::PTRACE_TRACEME, 0, null_mut::<u8>(), null_mut::<u8>()))
            .map_err(explain("this machine does not let a process trace its own child"))?;
        checked(libc::raise(libc::SIGSTOP))?;
        checked(libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC))
            .map_err(explain("it needs Linux 5.13 or later"))?;
        let mut none = std::mem::zeroed();
        libc::sigemptyset(&mut none);
        checked(libc::sigprocmask(libc::SIG_SETMASK, &none, null_mut()))?;
    }
    if restrict_files(folder, limits).map_err(io::Error::other)? == RulesetStatus::NotEnforced {
        return Err(io::Error::other(
            "Landlock is off or blocked here (it needs Linux 5.13 or later, with `landlock` among its security modules)",
        ));
    }
    // Root keeps its user id and loses its powers. Landlock has set no_new_privs, so that lasts.
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    restrict_calls().map_err(explain("seccomp is off or blocked here"))?;
    // Last, because this copy of the keeper may already be over the limit on memory.
    for (resource, most) in [
        (Resource::Core, 0),
        (Resource::Nofile, MAX_OPEN_FILES),
        (Resource::Fsize, bytes(limits.disk_mib)),
        (Resource::Data, bytes(limits.memory_mib)),
    ] {
        let most = Some(getrlimit(resource).maximum.map_or(most, |own| own.min(most)));
        setrlimit(resource, Rlimit { current: most, maximum: most })?;
    }
    let error = command.exec();
    Err(io::Error::other(format!("cannot run {}: {error}", command.get_program().display())))
}

fn restrict_files(folder: &Path, limits: &Limits) -> Result<RulesetStatus, RulesetError> {
    // Older kernels enforce the part that they know, and the filter covers the difference.
    let abi = ABI::V3;
    let (read, all) = (AccessFs::from_read(abi), AccessFs::from_all(abi));
    let status = Ruleset::default()
        .handle_access(all)?
        .create()?
        .add_rules(path_beneath_rules(&limits.read_only, read))?
        .add_rules(path_beneath_rules(DEVICES, AccessFs::ReadFile | AccessFs::WriteFile))?
        .add_rules(path_beneath_rules([folder], all))?
        .restrict_self()?;
    Ok(status.ruleset)
}

fn restrict_calls() -> io::Result<()> {
    let mut steps = filter::program();
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: `program` and its steps outlive the call, and the kernel copies them.
    checked(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &program) })
        .map(drop)
}

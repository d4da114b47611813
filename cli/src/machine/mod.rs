//! This process on this machine: its allocator, its drivers, and the limit on its memory.

mod limit;

pub(crate) use self::limit::memory_limit;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Each step frees and allocates the same buffers. Giving them back to the system in between
/// would fault every page in again, which is slow in virtual machines.
#[expect(unsafe_code, reason = "mimalloc has no safe way to set an option")]
pub(crate) fn keep_freed_memory() {
    // SAFETY: this only stores a number, and no other thread exists yet.
    unsafe { libmimalloc_sys::mi_option_set(libmimalloc_sys::mi_option_purge_delay, -1) }
}

/// The usual soft limit of 1,024 is too few for a cluster's connections. Child programs inherit the
/// new one, and some close every possible file as they start, so it stays far below a hard limit of
/// millions.
#[cfg(unix)]
pub(crate) fn allow_more_open_files() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    const ENOUGH: u64 = 65_536;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.map_or(ENOUGH, |hard| hard.min(ENOUGH));
    if current.is_some_and(|soft| soft < wanted) {
        // Whatever runs short of files later says so.
        setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum }).ok();
    }
}

/// With no desktop session, Mesa's layer for choosing a GPU prints errors that are none.
#[cfg(feature = "wgpu")]
#[expect(unsafe_code, reason = "the layer is switched off by a variable alone")]
pub(crate) fn quieten_mesa() {
    if ["XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT", "DRI_PRIME"]
        .iter()
        .all(|name| std::env::var_os(name).is_none())
    {
        // SAFETY: no other thread exists yet.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") }
    }
}

/// If CUDA's compiler is installed where this process cannot reach it, becomes one that can. The
/// loader reads its path only when a program starts.
#[cfg(all(feature = "cuda", unix))]
pub(crate) fn reach_cuda_compiler() {
    use std::os::unix::process::CommandExt;
    let Some(variables) = rollcage_kernels::gpu::cuda::compiler_variables() else { return };
    let Ok(program) = std::env::current_exe() else { return };
    // This returns only if it fails. Opening the device then says what is missing.
    let _ = std::process::Command::new(program)
        .args(std::env::args_os().skip(1))
        .envs(variables)
        .exec();
}

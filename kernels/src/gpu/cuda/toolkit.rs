//! NVRTC and CUDA's headers, with which kernels are compiled while the program runs.
//!
//! CubeCL takes the headers from `CUDA_PATH`, and cudarc the library from the loader's path. If
//! those do not do, a toolkit is looked for, and the program starts again with both set to it.

use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fmt, fs, io};

use cubecl::cuda::install;

use crate::gpu::{Unavailable, cache};

const MAJOR: i32 = 13;
const HEADERS: [&str; 4] = ["cuda_bf16.h", "cuda_runtime.h", "crt/mma.h", "cccl/cuda/barrier"];
const LIBRARY_FOLDERS: [&str; 4] =
    ["lib64", "lib", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu"];
/// Within a folder of Python's packages.
const WHEELS_ROOT: &str = "nvidia/cu13";
/// NVRTC opens this by name, with its minor version at the end.
const BUILTINS: &str = "libnvrtc-builtins.so.13.";

/// A release of CUDA. A driver loads only what an NVRTC no newer than itself has compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Version {
    pub(super) major: i32,
    pub(super) minor: i32,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// The version of the NVRTC that this process would use, or what is amiss.
pub(super) fn in_use(driver: Version) -> Result<Version, String> {
    let includes = Vec::from_iter(install::cuda_path().map(|root| root.join("include")));
    if let Some(header) = missing_header(&includes) {
        return Err(format!("CUDA {MAJOR}'s header {header} is missing"));
    }
    // SAFETY: this loads NVIDIA's own library, which is about to be loaded in any case.
    if !unsafe { cudarc::nvrtc::sys::is_culib_present() } {
        return Err(format!("there is no NVRTC (libnvrtc.so.{MAJOR})"));
    }
    let mut version = Version { major: 0, minor: 0 };
    // SAFETY: the library is there, and the pointers are to live integers.
    unsafe { cudarc::nvrtc::sys::nvrtcVersion(&raw mut version.major, &raw mut version.minor) };
    if version.major != MAJOR || version > driver {
        return Err(format!("NVRTC is version {version}, and the driver is for CUDA {driver}"));
    }
    Ok(version)
}

/// [`in_use`], with the fix.
pub(super) fn check(driver: Version) -> Result<Version, Unavailable> {
    in_use(driver).map_err(|amiss| {
        let cause = match installed().find(|toolkit| toolkit.version > driver) {
            Some(Toolkit { version, libraries, .. }) => format!(
                "NVRTC {version} in {} is too new for the driver, which is for CUDA {driver}",
                libraries.display()
            ),
            None => amiss,
        };
        let command = install_command();
        Unavailable(format!(
            "{cause}; set CUDA_PATH to a CUDA {MAJOR}.0 toolkit, or run `{command}`"
        ))
    })
}

/// Installs NVIDIA's wheels where they are looked for. It names them all, since they share a folder
/// that pip replaces.
pub(super) fn install_command() -> String {
    let folder = own_wheels().unwrap_or_default();
    let wheels = ["cuda-nvrtc", "cuda-runtime", "cuda-crt", "cuda-cccl", "cublas"];
    let wheels = wheels.map(|name| format!("'nvidia-{name}=={MAJOR}.0.*'")).join(" ");
    format!("pip install --upgrade --target {} {wheels}", folder.display())
}

/// Where NVIDIA's other libraries may be, if they are not on the loader's path.
pub(super) fn library_folders() -> impl Iterator<Item = PathBuf> {
    let among_wheels = package_folders().map(|folder| folder.join(WHEELS_ROOT).join("lib"));
    installed().map(|toolkit| toolkit.libraries).chain(among_wheels)
}

/// The variables that would give a new process a fit toolkit, if this one has none.
pub(super) fn better_variables(driver: Version) -> Option<[(&'static str, OsString); 2]> {
    in_use(driver).err()?;
    let root = installed().find(|toolkit| toolkit.version <= driver)?.link().ok()?;
    if install::cuda_path().as_ref() == Some(&root) {
        // This is the new process already.
        return None;
    }
    let others = env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty());
    let others = others.iter().flat_map(env::split_paths);
    let libraries = env::join_paths([root.join("lib")].into_iter().chain(others)).ok()?;
    Some([("CUDA_PATH", root.into()), ("LD_LIBRARY_PATH", libraries)])
}

fn missing_header(includes: &[PathBuf]) -> Option<&'static str> {
    HEADERS.into_iter().find(|header| !includes.iter().any(|folder| folder.join(header).exists()))
}

/// Where the error's advice puts NVIDIA's wheels, so that they disturb no Python.
fn own_wheels() -> Option<PathBuf> {
    Some(cache::root()?.join("wheels"))
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names =
        Vec::from_iter(entries.filter_map(|entry| entry.file_name().into_string().ok()));
    names.sort();
    names
}

/// Every complete toolkit, the likeliest to be meant first. Python is asked only when it is reached.
fn installed() -> impl Iterator<Item = Toolkit> {
    let named = |variable| env::var_os(variable).map(PathBuf::from);
    let mut roots = Vec::from_iter(["CUDA_PATH", "CUDA_HOME"].into_iter().filter_map(named));
    for parent in ["/usr/local", "/opt"].map(Path::new) {
        let toolkits = names_in(parent).into_iter().filter(|name| name.starts_with("cuda"));
        roots.extend(toolkits.map(|name| parent.join(name)));
    }
    if let Some(targets) = named("CONDA_PREFIX").map(|prefix| prefix.join("targets")) {
        roots.extend(names_in(&targets).into_iter().map(|name| targets.join(name)));
    }
    roots.push("/usr".into());
    let toolkits = roots.into_iter().filter_map(|root| Toolkit::at(&root, None));
    toolkits.chain(package_folders().filter_map(|folder| Toolkit::among_wheels(&folder)))
}

/// Where NVIDIA's wheels may be.
fn package_folders() -> impl Iterator<Item = PathBuf> {
    own_wheels().into_iter().chain(std::iter::once_with(python_path).flatten())
}

/// The folders in which the `python3` on the `PATH` has its packages.
fn python_path() -> Vec<PathBuf> {
    let script = "import sys; print(*filter(None, sys.path), sep='\\n')";
    let said = Command::new("python3").args(["-c", script]).output().map(|output| output.stdout);
    String::from_utf8_lossy(&said.unwrap_or_default()).lines().map(PathBuf::from).collect()
}

#[derive(Debug, Hash)]
struct Toolkit {
    version: Version,
    libraries: PathBuf,
    /// Where two have the same header, the first one's counts.
    includes: Vec<PathBuf>,
}

impl Toolkit {
    fn at(root: &Path, more_headers: Option<PathBuf>) -> Option<Self> {
        let root = root.canonicalize().ok()?;
        let includes = Vec::from_iter([root.join("include")].into_iter().chain(more_headers));
        if missing_header(&includes).is_some() {
            return None;
        }
        LIBRARY_FOLDERS.into_iter().find_map(|folder| {
            let libraries = root.join(folder);
            let names = names_in(&libraries);
            let minor = names.iter().find_map(|name| name.strip_prefix(BUILTINS)?.parse().ok())?;
            let version = Version { major: MAJOR, minor };
            Some(Self { version, libraries, includes: includes.clone() })
        })
    }

    /// NVIDIA's wheels for PyTorch lack the headers in `crt`, but Triton comes with it and has them.
    fn among_wheels(packages: &Path) -> Option<Self> {
        let tritons = packages.join("triton/backends/nvidia/include").canonicalize().ok();
        Self::at(&packages.join(WHEELS_ROOT), tritons)
    }

    /// Makes a folder of links that is laid out as CubeCL and cudarc expect, and returns it.
    fn link(&self) -> io::Result<PathBuf> {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        let cache = cache::root().ok_or(io::ErrorKind::NotFound)?;
        let root = cache.join(format!("toolkits/{}-{:016x}", self.version, hasher.finish()));
        let builtins = format!("{BUILTINS}{}", self.version.minor);
        let mut links = vec![
            // cudarc tries this name first, so no other NVRTC on the path can come before it.
            (root.join("lib/libnvrtc.so"), self.libraries.join(format!("libnvrtc.so.{MAJOR}"))),
            (root.join("lib").join(&builtins), self.libraries.join(&builtins)),
        ];
        for folder in &self.includes {
            let link = |name: String| (root.join("include").join(&name), folder.join(&name));
            links.extend(names_in(folder).into_iter().map(link));
        }
        fs::create_dir_all(root.join("lib"))?;
        fs::create_dir_all(root.join("include"))?;
        for (link, target) in links {
            #[cfg(unix)]
            let made = std::os::unix::fs::symlink(target, link);
            #[cfg(not(unix))]
            let made = fs::hard_link(target, link);
            match made {
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
        }
        Ok(root)
    }
}

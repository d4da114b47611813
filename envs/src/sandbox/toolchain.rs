//! Finds a program, and the files that it has to read in order to run.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use crate::LoadError;

/// The parts of an installation that hold software. The rest of a prefix such as /usr or a home
/// folder may hold somebody's data.
const SOFTWARE: [&str; 8] =
    ["bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "pyvenv.cfg"];
const SYSTEM_PREFIXES: [&str; 3] = ["/", "/usr", "/usr/local"];
const SYSTEM_FILES: [&str; 3] = ["/usr/share", "/etc/ld.so.cache", "/etc/localtime"];
const SYSTEM_PATH: [&str; 3] = ["/usr/local/bin", "/usr/bin", "/bin"];

#[derive(Clone, Debug)]
pub(crate) struct Toolchain {
    pub(super) program: PathBuf,
    pub(super) readable: Vec<PathBuf>,
}

fn software(prefix: &Path) -> impl Iterator<Item = PathBuf> {
    SOFTWARE.iter().map(|part| prefix.join(part)).filter(|path| path.exists())
}

/// The folder above `bin`.
fn prefix_of(program: &Path) -> Option<&Path> {
    program.parent().filter(|folder| folder.ends_with("bin"))?.parent()
}

/// The installation that a virtualenv was made from.
fn base_of_virtualenv(prefix: &Path) -> Option<PathBuf> {
    let settings = fs::read_to_string(prefix.join("pyvenv.cfg")).ok()?;
    let home = settings
        .lines()
        .filter_map(|line| line.split_once('='))
        .find(|(key, _)| key.trim() == "home");
    Some(Path::new(home?.1.trim()).parent()?.to_owned())
}

/// As a shell would find it.
pub(crate) fn find_program(name: &Path) -> Result<PathBuf, LoadError> {
    let found = match name.components().count() {
        1 => env::split_paths(&env::var_os("PATH").unwrap_or_default())
            .map(|folder| folder.join(name))
            .find(|path| path.is_file()),
        _ => Some(name.to_owned()).filter(|path| path.is_file()),
    };
    found.and_then(|path| std::path::absolute(path).ok()).ok_or_else(|| {
        LoadError(format!("there is no program `{}`; install it, or give its path", name.display()))
    })
}

/// pyenv and rustup put stand-ins on `PATH` that need the user's settings to find the real program.
fn behind_shim(program: &Path) -> Option<PathBuf> {
    let name = program.file_name()?.to_str()?;
    let ask = |arguments: &[&str]| {
        let output = Command::new(program).args(arguments).stdin(Stdio::null()).output().ok()?;
        Some(PathBuf::from(String::from_utf8(output.stdout).ok()?.trim()))
    };
    let real = match name {
        "rustc" => ask(&["--print", "sysroot"])?.join("bin/rustc"),
        _ if name.starts_with("python") && program.parent()?.ends_with("shims") => {
            ask(&["-I", "-c", "import sys; print(sys.executable)"])?
        }
        _ => return None,
    };
    real.is_file().then_some(real)
}

impl Toolchain {
    /// For a program that needs only what the system has installed.
    pub(crate) fn system(program: PathBuf) -> Self {
        let installed = SYSTEM_PREFIXES.iter().flat_map(|prefix| software(Path::new(prefix)));
        Self { program, readable: installed.chain(SYSTEM_FILES.map(PathBuf::from)).collect() }
    }

    pub(crate) fn find(name: &Path) -> Result<Self, LoadError> {
        let program = find_program(name)?;
        let program = behind_shim(&program).unwrap_or(program);
        let target = program.canonicalize().unwrap_or_else(|_| program.clone());
        let mut prefixes = Vec::from_iter(
            [&program, &target].into_iter().filter_map(|p| prefix_of(p)).map(Path::to_owned),
        );
        prefixes.extend(prefixes.first().and_then(|prefix| base_of_virtualenv(prefix)));

        let mut toolchain = Self::system(program);
        for path in prefixes.iter().flat_map(|prefix| software(prefix)).chain([target]) {
            if !toolchain.readable.iter().any(|known| path.starts_with(known)) {
                toolchain.readable.push(path);
            }
        }
        Ok(toolchain)
    }

    pub(crate) fn python(virtualenv: Option<&Path>) -> Result<Self, LoadError> {
        Self::find(&virtualenv.map_or("python3".into(), |folder| folder.join("bin/python3")))
    }

    /// The program's own folder first, so that a virtualenv's `python` finds its `pytest`.
    pub(super) fn path(&self) -> Vec<PathBuf> {
        let own = self.program.parent().map(Path::to_owned);
        own.into_iter().chain(SYSTEM_PATH.map(PathBuf::from)).collect()
    }
}

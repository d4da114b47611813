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

/// The program that a virtualenv was made from.
fn base_of_virtualenv(prefix: &Path) -> Option<PathBuf> {
    let settings = fs::read_to_string(prefix.join("pyvenv.cfg")).ok()?;
    let home = settings
        .lines()
        .filter_map(|line| line.split_once('='))
        .find(|(key, _)| key.trim() == "home");
    Path::new(home?.1.trim()).join("python3").canonicalize().ok()
}

/// What was installed with `program`. A home folder holds much else, so there it is only the
/// libraries that bear the program's name.
fn installation(program: &Path) -> Vec<PathBuf> {
    let Some(prefix) = prefix_of(program) else { return Vec::new() };
    let home = env::home_dir().and_then(|home| home.canonicalize().ok());
    if !home.is_some_and(|home| home.join(".local").starts_with(prefix)) {
        return software(prefix).collect();
    }
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    let name = name.split(|c: char| !c.is_alphabetic()).next().unwrap_or_default();
    let is_its_own = |entry: &fs::DirEntry| {
        let file = entry.file_name().to_string_lossy().into_owned();
        !name.is_empty() && file.strip_prefix("lib").unwrap_or(&file).starts_with(name)
    };
    let libraries = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
    libraries.filter(is_its_own).map(|entry| entry.path()).collect()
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
        // A link says nothing of the folder that it is in, unless that is a virtualenv.
        let virtualenv = prefix_of(&program).filter(|prefix| prefix.join("pyvenv.cfg").is_file());
        let mut needed = Vec::from_iter(virtualenv.into_iter().flat_map(software));
        for real in virtualenv.and_then(base_of_virtualenv).into_iter().chain([target]) {
            needed.extend(installation(&real));
            needed.push(real);
        }

        let mut toolchain = Self::system(program);
        for path in needed {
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

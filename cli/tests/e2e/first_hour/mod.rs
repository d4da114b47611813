//! What a newcomer meets: installing, a first recipe, the manual, and getting the model out.

mod chat;
mod dry_run;
mod export;
mod hub;
mod init;
mod installing;
mod manual;
mod options;
mod stored;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::harness::*;

fn in_repository(path: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn shipped_recipes() -> Vec<PathBuf> {
    fs::read_dir(in_repository("recipes")).unwrap().map(|entry| entry.unwrap().path()).collect()
}

impl Workspace {
    /// With both programs, and the Python that has transformers, first on the path.
    fn shell(&self, line: &str, variables: &[(&str, &str)]) -> Process {
        let ours = [env!("CARGO_BIN_EXE_rollcage").into(), from_test_script("TEST_PYTHON")];
        let folders = ours.map(|program| program.parent().unwrap().display().to_string());
        let path = format!("{}:{}", folders.join(":"), std::env::var("PATH").unwrap());
        let mut shell = Command::new("bash");
        shell.args(["-euo", "pipefail", "-c", line]).env("PATH", path);
        self.launch(shell.envs(variables.iter().copied()).stdin(std::process::Stdio::null()))
    }
}

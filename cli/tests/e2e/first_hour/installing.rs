//! The packaged archive, the shell completions in it, and the workflow that builds it.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use super::hub::Hub;
use super::in_repository;
use crate::harness::*;

const NOBODY: u32 = 65534;

#[test]
fn the_archive_works_for_an_ordinary_user_with_an_empty_home() {
    let (workspace, hub) = (Workspace::new(), Hub::start());
    let binaries = Path::new(env!("CARGO_BIN_EXE_rollcage")).parent().unwrap();
    let mut package = Command::new(in_repository("scripts/package"));
    workspace.launch(package.arg("--from").arg(binaries).args(["--out", "dist"])).succeeds();

    let (home, is_root) = (workspace.path("home"), rustix::process::geteuid().is_root());
    fs::create_dir(&home).unwrap();
    fs::set_permissions(workspace.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    let script = r#"
        test "$(id -u)" != 0
        (cd dist && if command -v sha256sum; then sha256sum -c *.sha256; else shasum -c *.sha256; fi)
        mkdir ~/.local
        tar -xzf dist/*.tar.gz --strip-components=1 -C ~/.local
        cd && PATH=~/.local/bin:$PATH
        rollcage run quickstart --set train.steps=2
        rollcage run command --set train.steps=1
        rollcage export runs/quickstart --out merged --merge
        rollcage init && rollcage run recipe.toml --dry-run
        envctl preview code --set train_dataset=builtin:easy

        set +u
        source ~/.local/share/bash-completion/completions/rollcage
        source ~/.local/share/bash-completion/completions/envctl
        offer() {
          COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)) COMPREPLY=()
          "_$1" "$1" "${@: -1}" "${@: -2:1}"
          echo "offered: ${COMPREPLY[*]}"
        }
        offer rollcage exp; offer rollcage run --dry; offer envctl prev
    "#;
    let mut shell = Command::new("bash");
    shell.args(["-euc", script]).env_clear().env("HOME", &home).env("PATH", "/usr/bin:/bin");
    if is_root {
        chown(&home, Some(NOBODY), Some(NOBODY)).unwrap();
        shell.uid(NOBODY).gid(NOBODY);
    }
    let said = workspace.launch(shell.env("HF_ENDPOINT", &hub.endpoint)).succeeds().stdout();
    assert!(said.ends_with("offered: export\noffered: --dry-run\noffered: preview\n"), "{said}");
    assert_eq!(workspace.series("home/runs/quickstart", "train/reward").len(), 2);
    for (file, word) in [
        ("zsh/site-functions/_rollcage", "--merge"),
        ("fish/vendor_completions.d/envctl.fish", "preview"),
        ("doc/rollcage/docs/install.md", "tar -xzf"),
    ] {
        assert!(workspace.text(&format!("home/.local/share/{file}")).contains(word), "{file}");
    }
}

#[test]
fn actionlint_accepts_the_release_workflow() {
    let workflow = in_repository(".github/workflows/release.yml");
    let line = format!("actionlint -shellcheck shellcheck '{}' >&2", workflow.display());
    Workspace::new().shell(&line, &[]).succeeds();
}

//! The `cuda` build on a simulated A100 and H100; see `tests/cudasim`.

mod compilers;
mod families;
mod kernels;
mod memory;
mod nccl;
mod real_model;
mod steps;

use std::fs;
use std::process::Command;

use crate::harness::*;

const A100: &str = "sm_80";
const H100: &str = "sm_90";
const SIMULATOR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/cudasim");
const ROLLCAGE: &str = env!("CARGO_BIN_EXE_rollcage");
/// Kernels are skipped, so that real sizes are quick.
const DRY: (&str, &str) = ("CUDASIM_DRY", "1");

/// Runs a command on a simulated card, whose statistics go to the workspace.
fn on_card(
    workspace: &Workspace,
    card: &str,
    variables: &[(&str, &str)],
    words: &[&str],
) -> Process {
    let mut command = Command::new(format!("{SIMULATOR}/cudasim"));
    command.env("CUDASIM_CARD", card).env("CUDASIM_STATS", workspace.path("statistics"));
    // Other tests run meanwhile, so there is no second core for a second thread.
    command.env("ROLLCAGE_THREADS", "1");
    workspace.launch(command.envs(variables.iter().copied()).args(words))
}

fn statistics(workspace: &Workspace) -> String {
    fs::read_to_string(workspace.path("statistics")).unwrap()
}

/// How often the driver saw an event, in each process that had it.
fn counts(workspace: &Workspace, event: &str) -> Vec<u64> {
    let count = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
        [count, _, name] if name == event => count.parse().ok(),
        _ => None,
    };
    statistics(workspace).lines().filter_map(count).collect()
}

/// The number that follows `marker` on each line that has it.
fn numbers_after(text: &str, marker: &str) -> Vec<f64> {
    let number = |line: &str| line.split_once(marker)?.1.split([' ', ',']).next()?.parse().ok();
    text.lines().filter_map(number).collect()
}

#[test]
fn the_simulator_passes_its_own_tests() {
    for card in [A100, H100] {
        let workspace = Workspace::new();
        let tests =
            on_card(&workspace, card, &[], &["python3", &format!("{SIMULATOR}/selftest.py")]);
        let said = tests.succeeds().stderr();
        assert!(numbers_after(&said, "Ran ")[0] >= 13.0 && said.ends_with("\nOK\n"), "{said}");
    }
}

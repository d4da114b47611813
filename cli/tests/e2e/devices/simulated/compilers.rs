//! Finding NVRTC and CUDA's headers, and keeping what they compile.

use std::path::Path;

use super::*;

/// A short run that compiles a few kernels.
const BENCH: [&str; 11] = [
    ROLLCAGE,
    "bench",
    "long",
    "--shape=tiny",
    "--device=cuda",
    "--set",
    "train.steps=2",
    "--set",
    "train.micro_batch_tokens=16",
    "--set",
    "lora.target_modules=['q_proj']",
];

/// As on a machine that has the driver and PyTorch, and no toolkit.
fn with_only_pytorch(workspace: &Workspace, driver: &str, words: &[&str]) -> Process {
    let python = from_test_script("TEST_PYTHON");
    let programs = python.parent().unwrap().to_str().unwrap();
    let script = r#"
        mkdir -p driver && ln -sf "${LD_LIBRARY_PATH%%:*}/libcuda.so.1" driver/
        exec env -u CUDA_PATH -u CUDA_HOME LD_LIBRARY_PATH="$PWD/driver" XDG_CACHE_HOME="$PWD/cache" PATH="$0:$PATH" "$@"
    "#;
    // The simulator's assembler is too old for PyTorch's NVRTC.
    let variables = [("CUDASIM_DRIVER", driver), ("CUDASIM_PTXAS", "")];
    on_card(workspace, A100, &variables, &[&["sh", "-c", script, programs], words].concat())
}

#[test]
fn pytorchs_wheels_serve_as_the_compiler_unless_they_are_newer_than_the_driver() {
    let workspace = Workspace::new();
    let advice = "pip install --upgrade --target";
    with_only_pytorch(&workspace, "13.0", &BENCH).fails_with(&["NVRTC 13.2", "too new", advice]);
    with_only_pytorch(&workspace, "13.2", &BENCH).succeeds();
    assert!(counts(&workspace, "launch")[0] > 100);

    // What that advice installs.
    let wheels = workspace.path("cache/rollcage/wheels/nvidia");
    fs::create_dir_all(&wheels).unwrap();
    std::os::unix::fs::symlink(from_test_script("CUDA_PATH"), wheels.join("cu13")).unwrap();
    let plan = [ROLLCAGE, "run", "tiny.toml", "--dry-run", "--set", "model.device=cuda"];
    with_only_pytorch(&workspace, "13.0", &plan).succeeds();
    let toolkits = fs::read_dir(workspace.path("cache/rollcage/toolkits")).unwrap();
    let is_older = |path: &Path| path.file_name().unwrap().to_string_lossy().starts_with("13.0");
    assert!(toolkits.flatten().any(|entry| is_older(&entry.path())));
}

#[test]
fn two_kinds_of_card_share_one_home() {
    let workspace = Workspace::new();
    let cache = format!("XDG_CACHE_HOME={}", workspace.path("cache").display());
    for card in [H100, A100] {
        on_card(&workspace, card, &[], &[&["env", &cache], &BENCH[..]].concat()).succeeds();
    }
}

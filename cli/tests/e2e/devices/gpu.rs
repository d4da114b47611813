//! The GPU builds, on any Vulkan device and with every NVIDIA GPU hidden.

use std::fs;
use std::process::Command;

use crate::harness::*;

const NO_CUDA: (&str, &str) = ("CUDA_VISIBLE_DEVICES", "");

fn gpu_check(workspace: &Workspace, device: &str) -> Process {
    let mut check = Command::new(from_test_script("TEST_PYTHON"));
    check.args([
        concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/gpu-check"),
        env!("CARGO_BIN_EXE_rollcage"),
    ]);
    workspace
        .launch(check.args(["--device", device, "--small", "--seconds", "2000"]).envs([NO_CUDA]))
}

/// This includes the doctor: every kernel against its reference, and a tiny model that learns.
#[test]
fn the_gpu_check_passes_on_vulkan() {
    let workspace = Workspace::new();
    let mut check = gpu_check(&workspace, "wgpu");
    assert!(
        check.exit().success() && check.stdout().contains("9 of 9 passed"),
        "{}{}",
        check.stdout(),
        check.stderr()
    );
    let doctor = read_json(workspace.path("gpu-check/doctor.json"));
    assert_eq!(doctor["device"], "wgpu");
    assert_eq!(doctor["kernels"].as_array().unwrap().len(), 16, "eight operations in two modes");
    assert!(doctor["loop"]["last_reward"].as_f64() >= Some(0.75));
}

#[test]
fn the_gpu_check_goes_on_past_failures() {
    let workspace = Workspace::new();
    assert_eq!(gpu_check(&workspace, "cuda").exit().code(), Some(1));
    let report = fs::read_to_string(workspace.path("gpu-check/report.txt")).unwrap();
    assert_eq!(report.lines().filter(|line| line.starts_with("FAILED")).count(), 9, "{report}");
}

#[test]
fn without_a_gpu_auto_says_what_it_takes_and_cuda_is_refused() {
    let workspace = Workspace::new();
    let run = |device: &str| {
        let set = format!("model.device={device}");
        workspace.start_with(
            &["run", "tiny.toml", "--out", device, "--set", "train.steps=1", "--set", &set],
            &[NO_CUDA],
        )
    };
    run("cuda").fails_with(&["cannot use the device `cuda", "or use `cpu`"]);
    let said = run("auto").succeeds().stderr();
    assert!(
        said.contains("the device `auto` takes the CPU") || said.contains("memory on wgpu"),
        "{said}"
    );
}

#[test]
fn a_worker_on_vulkan_agrees_with_a_trainer_on_the_cpu() {
    let workspace = Workspace::new();
    let devices = ["worker.device=wgpu", "model.device=cpu", "worker.kv_cache_mib=16"];
    let short = ["train.steps=2", "envs.synthetic.train_max_tokens=4"];
    let said = workspace.run("out", &[&devices[..], &short].concat()).succeeds().stderr();
    assert!(said.contains("memory on wgpu") && said.contains("memory on cpu"), "{said}");
    let (gaps, limit) = (
        workspace.series("out", "train/sampler_gap_max"),
        if said.contains("bf16") { 0.25 } else { 1e-3 },
    );
    assert!(gaps.len() == 2 && gaps.iter().all(|&gap| gap < limit), "{gaps:?}");
}

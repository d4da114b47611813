//! The GPU builds, on any Vulkan device and with every NVIDIA GPU hidden.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::*;

const NO_CUDA: (&str, &str) = ("CUDA_VISIBLE_DEVICES", "");

pub(super) const GPU_CHECK: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/gpu-check");

fn gpu_check(workspace: &Workspace, device: &str) -> Process {
    let mut check = Command::new(from_test_script("TEST_PYTHON"));
    check.args([GPU_CHECK, env!("CARGO_BIN_EXE_rollcage")]);
    workspace
        .launch(check.args(["--device", device, "--small", "--seconds", "2000"]).envs([NO_CUDA]))
}

/// What each part of a check found, from the last line of its report.
pub(super) fn findings(workspace: &Workspace) -> Value {
    let report = fs::read_to_string(workspace.path("gpu-check/report.txt")).unwrap();
    serde_json::from_str(report.lines().last().unwrap()).unwrap()
}

/// This includes the doctor: every kernel against its reference, and a tiny model that learns in
/// 32 bits and in 16.
#[test]
#[ignore = "takes minutes; bench/long-tests runs it"]
fn the_gpu_check_passes_on_vulkan() {
    let workspace = Workspace::new();
    let mut check = gpu_check(&workspace, "wgpu");
    let all_passed = "of 10 parts, 0 failed, 0 missed a speed target and 0 did not run";
    assert!(
        check.exit().success() && check.stdout().contains(all_passed),
        "{}{}",
        check.stdout(),
        check.stderr()
    );
    let doctor = &findings(&workspace)["doctor"];
    assert_eq!(doctor["device"], "wgpu");
    let count = doctor["kernels"].as_array().unwrap().len();
    assert_eq!(
        count,
        2 * 19 + 3,
        "nineteen operations in two modes, and large products in three ways"
    );
    assert_eq!([&doctor["loop"]["bits"], &doctor["other_loops"][0]["bits"]], [32, 16]);
}

#[test]
fn the_gpu_check_goes_on_past_failures_and_leaves_its_logs_in_one_archive() {
    let workspace = Workspace::new();
    assert_eq!(gpu_check(&workspace, "cuda").exit().code(), Some(1));
    let report = fs::read_to_string(workspace.path("gpu-check/report.txt")).unwrap();
    assert_eq!(report.lines().filter(|line| line.starts_with("FAILED")).count(), 10, "{report}");
    assert_eq!(fs::read_dir(workspace.path("gpu-check")).unwrap().count(), 2);
    let listing = workspace.launch(Command::new("tar").args(["-tf", "gpu-check/gpu-check.tar.gz"]));
    let listing = listing.succeeds().stdout();
    assert!(listing.contains("/doctor.log") && listing.contains("/report.txt"), "{listing}");
}

/// The program is a stand-in that prints a given report, since no test may depend on a speed.
#[test]
fn the_gpu_check_holds_an_h100_to_its_speed_targets() {
    for (card, rate, word) in [("H100", 2e4, "MISSED"), ("H100", 3e4, "ok"), ("A100", 2e4, "ran")] {
        let workspace = Workspace::new();
        let report = json!({
            "device_name": card, "tokens_per_second": rate, "seconds_per_step": 0.5,
            "launches_per_step": 2000, "flops_share": 0.1, "peak_memory_bytes": 1,
            "step_seconds": 70.0 / rate, "read_seconds": 1e-3,
        });
        workspace.write("program", &format!("#!/bin/sh\necho '{report}'\n"));
        workspace.launch(Command::new("chmod").args(["+x", "program"])).succeeds();
        let mut python = Command::new(from_test_script("TEST_PYTHON"));
        let mut check = workspace.launch(python.args([GPU_CHECK, "./program"]));
        check.says(" decode: ");
        let said = check.stdout();
        let line = said.lines().find(|line| line.contains(" decode: ")).unwrap();
        assert!(line.starts_with(word), "{line}");
        let line = said.lines().find(|line| line.contains(" long: ")).unwrap();
        assert!(line.starts_with(word), "{line}");
        assert!(
            line.contains("2,000 launches a step, 0.500 s a step, 250.0 µs for each"),
            "{line}"
        );
    }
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
fn a_worker_or_a_trainer_on_vulkan_agrees_with_the_other_on_the_cpu() {
    for devices in
        [["worker.device=wgpu", "model.device=cpu"], ["worker.device=cpu", "model.device=wgpu"]]
    {
        let workspace = Workspace::new();
        let short =
            ["worker.kv_cache_mib=16", "train.steps=2", "envs.synthetic.train_max_tokens=4"];
        let said = workspace.run("out", &[&devices[..], &short].concat()).succeeds().stderr();
        assert!(said.contains("memory on wgpu") && said.contains("memory on cpu"), "{said}");
        let (gaps, limit) = (
            workspace.series("out", "train/sampler_gap_max"),
            if said.contains("bf16") { 0.25 } else { 1e-3 },
        );
        assert!(gaps.len() == 2 && gaps.iter().all(|&gap| gap < limit), "{devices:?}: {gaps:?}");
    }
}

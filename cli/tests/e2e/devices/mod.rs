//! Devices, precisions, the memory plan, and the commands that check and measure them.

#[cfg(all(feature = "cuda", feature = "wgpu", target_os = "linux"))]
mod gpu;
#[cfg(all(feature = "cuda", feature = "wgpu", target_os = "linux"))]
mod simulated;

use serde_json::{Value, json};

use crate::harness::*;

fn report(workspace: &Workspace, args: &[&str]) -> Value {
    json_lines(&workspace.start(&[args, &["--json"]].concat()).succeeds().stdout()).remove(0)
}

#[test]
fn the_benchmarks_do_all_the_work_that_they_claim() {
    let (workspace, model) = (Workspace::new(), format!("model.name={}", tiny_model("qwen2")));
    let step = report(&workspace, &["bench", "reason", "--set", &model]);
    assert_eq!([&step["completion_tokens"], &step["trained_tokens"]], [2048.0; 2]);
    assert!(step["steps"].as_array().unwrap().contains(&step["seconds_per_step"]));

    let decode = report(&workspace, &["bench", "decode", "--shape", "tiny"]);
    for row in ["prefill", "sampling_1", "sampling_16", "sampling_64"] {
        assert_eq!(parse::<Vec<f64>>(&decode["tokens_per_second"][row]).len(), 2);
    }
}

#[test]
fn the_doctor_passes_with_every_instruction_set_and_precision() {
    let workspace = Workspace::new();
    let doctor = ["doctor", "--device", "cpu"];
    for simd in parse::<Vec<String>>(&report(&workspace, &doctor)["simd_available"]) {
        for precision in ["f32", "bf16"] {
            let found = report(
                &workspace,
                &[&doctor[..], &["--simd", &simd, "--precision", precision]].concat(),
            );
            assert_eq!(
                [&found["ok"], &found["simd"], &found["kernels"][0]["mode"]],
                [&json!(true), &json!(simd), &json!(precision)]
            );
        }
    }
}

#[test]
fn in_bf16_sampler_and_trainer_still_agree() {
    let workspace = Workspace::new();
    let gaps = |out: &str, variables: &[(&str, &str)]| {
        let run = [
            "run",
            "tiny.toml",
            "--out",
            out,
            "--set",
            "train.steps=2",
            "--set",
            "model.device=cpu",
        ];
        workspace.start_with(&run, variables).succeeds();
        let gaps = workspace.series(out, "train/sampler_gap_max");
        assert!(gaps.len() == 2 && gaps.iter().all(|&gap| gap < 1e-4), "{out}: {gaps:?}");
        workspace.series(out, "train/entropy")[0]
    };
    let exact = gaps("f32", &[]);
    let bf16 = ("ROLLCAGE_PRECISION", "bf16");
    for rounded in [gaps("best", &[bf16]), gaps("portable", &[bf16, ("ROLLCAGE_SIMD", "portable")])]
    {
        assert!(
            rounded != exact && (rounded / exact - 1.0).abs() < 0.05,
            "{rounded} against {exact}"
        );
    }
}

#[cfg(target_os = "linux")]
#[test]
fn memory_is_planned_first_and_what_cannot_fit_is_refused_by_its_setting() {
    let workspace = Workspace::new();
    let said = workspace.run("fits", &["train.steps=1"]).succeeds().stderr();
    let plan = said.lines().find(|line| line.contains("memory on ")).unwrap();
    assert!(
        ["weights", "KV cache 2.15 GB", "activations", "free"]
            .iter()
            .all(|part| plan.contains(part)),
        "{plan}"
    );
    for setting in ["worker.kv_cache_mib", "train.micro_batch_tokens"] {
        workspace
            .run(setting, &[&format!("{setting}=4000000000")])
            .fails_with(&["cannot fit", setting]);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn on_a_cpu_the_plan_keeps_within_a_jobs_limit() {
    let workspace = Workspace::new();
    let plan = |mib: &str, more: &[&str]| {
        let args = ["run", "tiny.toml", "--dry-run", "--set", "model.device=cpu"];
        workspace.start_with(&[&args, more].concat(), &[("SLURM_MEM_PER_NODE", mib)])
    };
    let said = plan("1024", &[]).succeeds().stdout();
    assert!(said.contains("up to 1.07 GB in all, 1.07 GB allowed"), "{said}");
    plan("1024", &["--set", "worker.kv_cache_mib=2048"])
        .fails_with(&["1.07 GB allowed", "lower worker.kv_cache_mib"]);
    plan("100", &[]).fails_with(&["0.10 GB allowed", "give it more memory"]);
}

//! `rollcage run`: what it leaves, that it repeats, and that it survives being stopped.

use std::fs;

use serde_json::json;

use crate::harness::*;

const LONG: [&str; 1] = ["train.steps=30"];

#[test]
fn a_run_leaves_its_folder_and_prints_only_json_when_asked() {
    let workspace = Workspace::new();
    let variables =
        [("ROLLCAGE_JSON", "1"), ("ROLLCAGE_SET", "lora.rank=2\nlora.target_modules=[\"v_proj\"]")];
    let run = workspace
        .start_with(
            &["run", "tiny.toml", "--set", "lora.alpha=3", "--set", "lora.use_rslora=true"],
            &variables,
        )
        .succeeds();
    let (printed, out) = (json_lines(&run.stdout()), "runs/tiny");
    assert_eq!(workspace.series(out, "step"), [0, 1, 2, 3, 3, 4, 5, 6, 6].map(f64::from));
    assert_eq!((printed.len(), &printed[9]["summary"]["updates"]), (10, &json!(6)));
    assert_eq!(workspace.series(out, "groups/trained"), [4.0; 6]);
    assert_eq!(workspace.series(out, "judge/eval/percent_correct_s1").len(), 3);
    let config = read_json(workspace.path("runs/tiny/adapter/adapter_config.json"));
    let lora = ["r", "lora_alpha", "use_rslora", "target_modules"].map(|key| &config[key]);
    assert_eq!(json!(lora), json!([2, 3, true, ["v_proj"]]));

    let eval = workspace
        .start(&["eval", "runs/tiny/recipe.toml", "--adapter", "runs/tiny/adapter", "--json"])
        .succeeds();
    assert_eq!(
        json_lines(&eval.stdout()),
        [printed[9]["summary"]["last_evaluation"]["metrics"].clone()]
    );
}

#[test]
fn one_seed_gives_one_outcome_whatever_the_threads_and_the_workers_budget() {
    let workspace = Workspace::new();
    workspace.run("first", &[]).succeeds();
    workspace.run("second", &[]).succeeds();
    let cramped =
        ["--threads", "5", "--set", "worker.kv_cache_mib=1", "--set", "worker.batch_tokens=9"];
    workspace.start(&[&["run", "tiny.toml", "--out", "cramped"][..], &cramped].concat()).succeeds();
    workspace.run("reseeded", &["seed=1"]).succeeds();
    let expected = workspace.outcome("first");
    assert_eq!(
        [workspace.outcome("second"), workspace.outcome("cramped")],
        [expected.clone(), expected.clone()]
    );
    assert_ne!(workspace.outcome("reseeded")[0], expected[0]);
}

#[test]
fn sampler_and_trainer_agree_on_every_token() {
    let workspace = Workspace::new();
    let free = [
        "envs.judge.verdict_only=false",
        "envs.judge.train_max_tokens=20",
        "envs.judge.eval_max_tokens=1",
        "envs.judge.ensure_scores_are_not_same=false",
        "envs.judge.rollout_temperature=0.5",
        "grpo.beta=0.1",
    ];
    let cut =
        [&free[..], &["envs.judge.rollout_top_k=50", "envs.judge.rollout_top_p=0.9"]].concat();
    for (out, sets) in [("restricted", &[][..]), ("free", &free), ("cut", &cut)] {
        workspace.run(out, sets).succeeds();
        let gaps = workspace.series(out, "train/sampler_gap_max");
        assert!(gaps.len() == 6 && gaps.iter().all(|&gap| gap < 1e-4), "{out}: {gaps:?}");
    }
    let divergence = workspace.series("free", "train/kl");
    assert!(divergence[0] == 0.0 && divergence[5] > 0.0, "{divergence:?}");
}

#[test]
fn a_run_that_is_killed_again_and_again_ends_like_one_left_alone() {
    let workspace = Workspace::new();
    workspace.run("alone", &LONG).succeeds();
    // Before any checkpoint, during saves, during evaluations, and between them.
    for moment in
        ["training items", "step  2/", "step  4/", "step  6/", "step 12/", "step 15/", "step 20/"]
    {
        workspace.run("killed", &LONG).kill_at(moment);
    }
    assert!(workspace.run("killed", &LONG).succeeds().stderr().contains("resuming after step"));
    assert_eq!(workspace.outcome("killed"), workspace.outcome("alone"));
}

#[test]
fn ctrl_c_saves_the_last_step_and_the_run_goes_on_from_there() {
    let workspace = Workspace::new();
    let sets = [LONG[0], "train.checkpoint_every=1000"];
    workspace.run("alone", &sets).succeeds();
    let mut run = workspace.run("stopped", &sets);
    run.says("step  5/");
    run.signal("INT");
    assert_eq!(run.exit().code(), Some(130));
    let step = *workspace.series("stopped", "step").last().unwrap();
    assert!(run.stdout().contains(&format!("Interrupted after step {step},")));
    assert!(
        workspace
            .run("stopped", &sets)
            .succeeds()
            .stderr()
            .contains(&format!("resuming after step {step}\n"))
    );
    assert_eq!(workspace.outcome("stopped"), workspace.outcome("alone"));
}

#[test]
fn a_run_can_be_extended_and_restored_from_its_checkpoint_alone() {
    let workspace = Workspace::new();
    workspace.run("whole", &["train.steps=12"]).succeeds();
    workspace.run("parts", &["train.steps=6"]).succeeds();
    workspace.run("parts", &["train.steps=9"]).succeeds();
    fs::remove_dir_all(workspace.path("parts/queue")).unwrap();
    workspace.run("parts", &["train.steps=12"]).fails_with(&["the queue is empty", "--restore"]);
    workspace
        .start(&["run", "tiny.toml", "--out", "parts", "--set", "train.steps=12", "--restore"])
        .succeeds();
    assert_eq!(workspace.outcome("parts"), workspace.outcome("whole"));
}

#[test]
fn staleness_stays_in_bounds_across_a_resume_and_storage_stays_flat() {
    let workspace = Workspace::new();
    let stored = || {
        let files = ["run/queue/weights", "run/checkpoints"]
            .map(|folder| fs::read_dir(workspace.path(folder)).unwrap().count());
        (files, fs::metadata(workspace.path("run/queue/queue.redb")).unwrap().len())
    };
    let sets = |steps| {
        [
            steps,
            "train.max_staleness=2",
            "train.checkpoint_every=1",
            "envs.synthetic.train_max_tokens=4",
            "envs.judge.eval_dataset=",
        ]
    };
    workspace.run("run", &sets("train.steps=100")).succeeds();
    let (files, queue_bytes) = stored();
    // The last checkpoint, which is a manifest and one part.
    assert_eq!(files[1], 2);
    workspace.run("run", &sets("train.steps=500")).succeeds();
    assert!(
        stored().0 == files && stored().1 <= 2 * queue_bytes,
        "{:?} after {files:?}, {queue_bytes}",
        stored()
    );
    let ages = workspace.series("run", "train/staleness_max");
    for part in [&ages[..100], &ages[100..]] {
        assert!((1.0..=2.0).contains(&part.iter().copied().fold(0.0, f64::max)));
    }
}

#[test]
fn options_that_leave_no_metric_of_their_own_have_their_effect() {
    let workspace = Workspace::new();
    workspace.run("plain", &[]).succeeds();
    workspace
        .run(
            "shuffled",
            &["train.shuffle_rewards=true", "envs.judge.num_rollouts_per_group_for_logging=-1"],
        )
        .succeeds();
    assert_eq!(
        workspace.series("plain", "train/reward")[0],
        workspace.series("shuffled", "train/reward")[0]
    );
    assert_ne!(
        workspace.series("plain", "train/grad_norm")[0],
        workspace.series("shuffled", "train/grad_norm")[0]
    );
    let samples = |out: &str| {
        json_lines(&fs::read_to_string(workspace.path(out).join("samples/train.jsonl")).unwrap())
    };
    let judged = workspace.series("shuffled", "judge/train/total_judgments").iter().sum::<f64>();
    assert_eq!(samples("shuffled").len() as f64, judged);

    let model = workspace.copy_model("qwen3");
    workspace.write(
        "model/chat_template.jinja",
        "{{ greeting }} {{ enable_thinking }} {{ messages[1].content }}",
    );
    workspace
        .run(
            "kwargs",
            &[&format!("model.name={model}"), "model.chat_template_kwargs.greeting=hello"],
        )
        .succeeds();
    assert!(
        samples("kwargs")[0]["full_text"].as_str().unwrap().starts_with("hello False Question")
    );
}

//! The memory plan against what the driver is asked for, at real sizes.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rollcage_model::ModelFiles;
use serde_json::json;

use super::*;

/// In the random models' tokenizer a word is a token, and `zz` marks the turns.
const TEMPLATE: &str = "{% for message in messages %}zz {{ message.content }} zz {% endfor %}\
                        {% if add_generation_prompt %}zz {% endif %}";

/// Writes `run.toml`, which leaves every size to the plan. Its rounds alternate between examples of
/// 100 to 1,200 tokens, with a few as long as `longest`, and sampling from prompts of many lengths.
fn mixed_lengths(shape: &str, longest: usize) -> Workspace {
    let workspace = Workspace::new();
    fs::create_dir(workspace.path("model")).unwrap();
    ModelFiles::random(shape, &workspace.path("model")).unwrap();
    workspace.write("model/chat_template.jinja", TEMPLATE);
    workspace.write("model/tokenizer_config.json", r#"{"eos_token": "zz"}"#);
    let mut random = StdRng::seed_from_u64(0);
    let chat = |row: usize| {
        let tokens = if row % 100 == 7 { longest - 8 } else { random.random_range(100..=1200) };
        let prompt = random.random_range(1..tokens / 4);
        // Rows start differently, so that they share no tokens.
        let first =
            String::from_iter([row / 26 % 25, row % 26].map(|n| char::from(b'a' + n as u8)));
        json!({"prompt": format!("{first}{}", " ab".repeat(prompt - 1)), "completion": "cd ".repeat(tokens - prompt)})
    };
    workspace.write_rows("chats.jsonl", (0..600).map(chat));
    let mut recipe = String::from(
        r#"
        model = { name = "model", device = "cuda" }
        train = { rounds = 5, max_staleness = 1, checkpoint_every = 1000 }
        phases.examples = { envs = ["sft"], train = { steps = 8, batch_size = 20 } }
        phases.sampling = { envs = ["a", "b", "c"], train = { steps = 2, batch_size = 64 }, grpo = { entropy_coef = 0.01 } }
        envs.sft.train_dataset = "chats.jsonl"
        "#,
    );
    for (name, words, tokens) in [("a", 100, 9), ("b", 433, 4), ("c", 1200, 2)] {
        recipe += &format!(
            "envs.{name} = {{ type = 'synthetic', group_size = 4, prompt_words = {words}, train_max_tokens = {tokens} }}\n"
        );
    }
    workspace.write("run.toml", &recipe);
    workspace
}

fn run(workspace: &Workspace, card: &str, mib: &str, more: &[&str]) -> Process {
    let words = [&[ROLLCAGE, "run", "run.toml", "--out", "out"], more].concat();
    on_card(workspace, card, &[DRY, ("CUDASIM_MEMORY_MIB", mib)], &words)
}

const ONE_STEP_OF_EACH: [&str; 3] = [
    "--set=train.rounds=1",
    "--set=phases.examples.train.steps=1",
    "--set=phases.sampling.train.steps=1",
];

/// The bytes of each plan that was announced.
fn planned(said: &str) -> Vec<f64> {
    numbers_after(said, "; up to ").iter().map(|gigabytes| gigabytes * 1e9).collect()
}

fn fifty_steps_keep_to_the_plan(shape: &str, card: &str, mib: u32) {
    let workspace = mixed_lengths(shape, 16_384);
    let said = run(&workspace, card, &mib.to_string(), &[]).succeeds().stderr();
    assert_eq!(workspace.series("out", "train/updates").len(), 50);
    assert!(workspace.series("out", "tokens/trained").iter().any(|&tokens| tokens > 20_000.0));

    let planned = planned(&said)[0];
    let peak = numbers_after(&statistics(&workspace), ", peak ")[0];
    let in_use = *workspace.series("out", "memory/peak_in_use_bytes").last().unwrap();
    println!("{shape} on {mib} MiB: {planned:.3e} planned, {peak:.3e} held, {in_use:.3e} in use");
    // The simulator charges nothing for kernels or gaps, so that part of the plan has to be unspent.
    let for_gaps = numbers_after(&said, "overhead ")[0] * 1e9 - 0.2e9;
    assert!(peak + for_gaps <= planned, "{peak:.3e} held; {said}");
    assert!(in_use >= 0.75 * planned, "{in_use:.3e} in use; {said}");
    assert!(planned >= 0.99 * f64::from(mib) * f64::from(1 << 20), "{said}");
}

#[test]
#[ignore = "takes minutes; bench/long-tests runs it"]
fn a_small_model_keeps_to_its_plan_on_8_gb() {
    fifty_steps_keep_to_the_plan("SmolLM2-135M", A100, 7_629);
}

#[test]
#[ignore = "takes minutes; bench/long-tests runs it"]
fn qwen3_4b_keeps_to_its_plan_on_24_gb() {
    fifty_steps_keep_to_the_plan("Qwen3-4B", A100, 22_888);
}

#[test]
#[ignore = "takes minutes; bench/long-tests runs it"]
fn qwen3_1_7b_keeps_to_its_plan_on_80_gb() {
    fifty_steps_keep_to_the_plan("Qwen3-1.7B", H100, 81_000);
}

/// A step of each kind, with the longest example in it.
fn trains_within_its_plan(shape: &str, card: &str, mib: u32, settings: &[&str]) {
    let workspace = mixed_lengths(shape, 8192);
    let in_order = [&ONE_STEP_OF_EACH[..], &["--set=envs.sft.shuffle=false"], settings].concat();
    let said = run(&workspace, card, &mib.to_string(), &in_order).succeeds().stderr();
    assert_eq!(workspace.series("out", "train/updates").len(), 2);
    let planned = planned(&said)[0];
    let peak = numbers_after(&statistics(&workspace), ", peak ")[0];
    println!("{shape} on {mib} MiB: {planned:.3e} planned, {peak:.3e} held; {said}");
    let for_gaps = numbers_after(&said, "overhead ")[0] * 1e9 - 0.2e9;
    assert!(peak + for_gaps <= planned && counts(&workspace, "refusal").is_empty());
}

#[test]
#[ignore = "takes minutes; bench/long-tests runs it"]
fn qwen3_32b_trains_on_48_gb_in_nf4() {
    trains_within_its_plan("Qwen3-32B", A100, 45_776, &["--set=model.quantize=nf4"]);
}

#[test]
#[ignore = "takes minutes; bench/long-tests runs it"]
fn qwen3_30b_a3b_trains_on_80_gb() {
    trains_within_its_plan("Qwen3-30B-A3B", H100, 76_293, &[]);
}

#[test]
#[ignore = "takes minutes; bench/long-tests runs it"]
fn a_hybrid_keeps_to_its_plan_on_24_gb() {
    trains_within_its_plan("Qwen3.5-0.8B", H100, 22_888, &[]);
}

/// One rank of a shipped recipe: its plan, and then passes as long as that plan allows.
fn a_shard_keeps_to_its_plan(recipe: &str, shape: &str, ranks: usize) {
    let workspace = mixed_lengths(shape, 2000);
    let card = [DRY, ("CUDASIM_MEMORY_MIB", "76293"), ("ROLLCAGE_MEMORY_SHARE", "1")];
    let ranks = format!("--ranks={ranks}");
    let [tuning, sharding] = ["tuning", "sharding"].map(|key| {
        let text =
            fs::read_to_string(format!("{}/../recipes/{recipe}.toml", env!("CARGO_MANIFEST_DIR")));
        format!("--set=train.{key}={}", text.unwrap().parse::<toml::Table>().unwrap()["train"][key])
    });
    let words =
        [ROLLCAGE, "bench", "long", "--device=cuda", "--shape", shape, &ranks, &tuning, &sharding];
    let said = on_card(&workspace, H100, &card, &[&words[..], &["--set=train.steps=2"]].concat())
        .succeeds()
        .stderr();
    let planned = planned(&said)[0];
    let peak = numbers_after(&statistics(&workspace), ", peak ")[0];
    println!("{shape}: {planned:.3e} planned, {peak:.3e} held; {said}");
    let for_gaps = numbers_after(&said, "overhead ")[0] * 1e9 - 0.2e9;
    assert!(
        peak + for_gaps <= planned && planned <= 80e9 && counts(&workspace, "refusal").is_empty()
    );
}

#[test]
#[ignore = "takes minutes; bench/long-tests runs it"]
fn qwen3_8b_trains_in_full_on_8_cards_of_80_gb() {
    a_shard_keeps_to_its_plan("qwen-8b-full", "Qwen3-8B", 8);
}

#[test]
#[ignore = "takes minutes; bench/long-tests runs it"]
fn qwen3_30b_a3b_trains_in_full_on_32_cards_of_80_gb() {
    a_shard_keeps_to_its_plan("qwen-30b-full", "Qwen3-30B-A3B", 32);
}

#[test]
#[ignore = "takes minutes; bench/long-tests runs it"]
fn qwen3_0_6b_trains_in_full_beside_its_worker_on_24_gb() {
    trains_within_its_plan("Qwen3-0.6B", A100, 22_888, &["--set=train.tuning=full"]);
}

#[test]
fn roles_in_processes_of_their_own_leave_each_other_room() {
    let workspace = mixed_lengths("SmolLM2-135M", 2000);
    let card = 22_888.0 * f64::from(1 << 20);
    let devices = ["--worker-devices", "cuda:0,cuda:0", "--trainer-devices", "cuda:0"];
    let said = run(&workspace, A100, "22888", &[&ONE_STEP_OF_EACH[..], &devices].concat())
        .succeeds()
        .stderr();
    let plans = planned(&said);
    assert!(
        plans.len() == 3 && (0.9..1.001).contains(&(plans.iter().sum::<f64>() / card)),
        "{said}"
    );
    let foretold = |devices: &[&str]| {
        run(&workspace, A100, "22888", &[&ONE_STEP_OF_EACH[..], devices, &["--dry-run"]].concat())
    };
    let said = foretold(&devices).succeeds().stdout();
    let total = |plans: &[f64]| plans.iter().sum::<f64>();
    assert!(planned(&said).len() == 3, "{said}");
    assert!((total(&planned(&said)) / total(&plans) - 1.0).abs() < 0.01, "{said}");
    foretold(&["--trainer-devices", "cuda:3"]).fails_with(&["there is no GPU 3"]);

    for (more, share) in [(&[][..], 0.5), (&["--memory-share", "0.8"], 0.8)] {
        let worker =
            [ROLLCAGE, "inference-worker", "--model=model", "--grpc", ANY_PORT, "--http", ANY_PORT];
        let variables = [DRY, ("CUDASIM_MEMORY_MIB", "22888")];
        let mut worker = on_card(&workspace, A100, &variables, &[&worker, more].concat());
        worker.grpc_address();
        assert!((planned(&worker.stderr())[0] / card - share).abs() < 0.001, "{}", worker.stderr());
    }
}

#[test]
fn a_sequence_that_cannot_fit_is_foretold_and_stops_the_run_with_its_fix() {
    let workspace = mixed_lengths("Qwen3-0.6B", 16_384);
    let in_order = [&ONE_STEP_OF_EACH[..], &["--set=envs.sft.shuffle=false"]].concat();
    let said = run(&workspace, A100, "6000", &in_order)
        .fails_with(&["a sequence has 163", "--set envs.NAME.max_token_length="])
        .stderr();
    assert!(
        said.contains("a longer one would stop the run, so set envs.NAME.max_token_length="),
        "{said}"
    );
    assert!(counts(&workspace, "refusal").is_empty());

    let fix =
        format!("envs.sft.max_token_length={}", numbers_after(&said, "train on sequences of ")[0]);
    run(&workspace, A100, "6000", &[&in_order[..], &["--set", &fix]].concat()).succeeds();
}

#[test]
fn an_adapter_that_cannot_fit_is_blamed_and_not_the_model() {
    let workspace = mixed_lengths("Qwen3-1.7B", 2000);
    run(&workspace, A100, "22888", &["--set", "lora.rank=1024", "--dry-run"])
        .fails_with(&["cannot fit", "lower lora.rank"]);
}

#[test]
fn weights_stream_to_the_card() {
    let workspace = mixed_lengths("Qwen3-1.7B", 2000);
    let worker =
        [ROLLCAGE, "inference-worker", "--model=model", "--grpc", ANY_PORT, "--http", ANY_PORT];
    let mut worker = on_card(&workspace, A100, &[DRY], &worker);
    worker.grpc_address();
    let status = fs::read_to_string(format!("/proc/{}/status", worker.id())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let peak_kib: f64 = peak.split_whitespace().next().unwrap().parse().unwrap();
    // The weights are 3.4 GB, and their largest tensor alone is more than this.
    assert!(peak_kib * 1024.0 < 0.6e9, "{peak_kib} KiB");
}

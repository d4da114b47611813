//! The environments through `envctl`, and in real runs.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

use crate::harness::*;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn printed(workspace: &Workspace, args: &[&str]) -> Vec<Value> {
    json_lines(&workspace.envctl(&[args, &["--json"]].concat()).succeeds().stdout())
}

/// `envctl score`, on each item and completion.
fn score(workspace: &Workspace, cases: &[(&Value, &str)], args: &[&str]) -> Process {
    let lines =
        cases.iter().map(|(item, text)| format!("{}\n", json!({"item": item, "completion": text})));
    workspace.write("cases.jsonl", &String::from_iter(lines));
    workspace.envctl(&[&["score"], args, &["cases.jsonl"]].concat())
}

fn rewards(process: Process) -> Vec<Value> {
    json_lines(&process.succeeds().stdout()).iter().map(|line| line["reward"].clone()).collect()
}

#[test]
fn every_type_is_listed_and_every_option_is_in_the_manual() {
    let workspace = Workspace::new();
    let pages = [
        "environments",
        "data",
        "judging",
        "code",
        "sandbox",
        "rewards",
        "sft",
        "distillation",
        "prompt-golf",
        "refine",
        "proofs",
        "agents",
    ];
    let manual = String::from_iter(
        pages.map(|page| fs::read_to_string(format!("{ROOT}/docs/{page}.md")).unwrap()),
    );
    let types = printed(&workspace, &["list"]);
    assert_eq!(types.len(), 19);
    for kind in types {
        let shown = printed(&workspace, &["show", kind["name"].as_str().unwrap()]).remove(0);
        assert!(shown["options"].as_array().unwrap().len() > 5);
        for named in shown["options"].as_array().unwrap().iter().chain([&kind]) {
            assert!(manual.contains(&format!("`{}`", named["name"].as_str().unwrap())), "{named}");
        }
    }
    workspace.envctl(&["show", "maths"]).fails_with(&["no environment type `maths`", "math, code"]);
    workspace
        .envctl(&["preview", "math"])
        .fails_with(&["train_dataset must be set", "builtin:easy"]);
    workspace
        .envctl(&["preview", "math", "--set", "python_tools=1"])
        .fails_with(&["did you mean `python_tool`"]);
}

#[test]
fn a_previewed_item_can_be_scored() {
    let workspace = Workspace::new();
    let preview = |kind| {
        printed(
            &workspace,
            &["preview", kind, "--set", "train_dataset=builtin:easy", "--count", "1"],
        )
        .remove(0)
    };
    let (judging, sum) =
        (preview("pairwise_judgement")["item"].clone(), preview("math")["item"].clone());
    let right = format!("[[{}]]", judging["answer"].as_str().unwrap());
    let cases = [(&judging, &right[..]), (&judging, "[[A]] [[B]]")];
    assert_eq!(rewards(score(&workspace, &cases, &["pairwise_judgement"])), [1.0, -1.0]);
    let right = format!("#### {}", sum["answer"]);
    assert_eq!(
        rewards(score(&workspace, &[(&sum, &right), (&sum, "#### -1")], &["math"])),
        [1.0, 0.0]
    );
    score(&workspace, &[(&sum, ""), (&json!({}), "")], &["math"])
        .fails_with(&["cases.jsonl, line 2", "`answer`"]);
    let broken = score(&workspace, &[(&sum, "")], &["command", "--set", "command='false'"]);
    assert!(
        json_lines(&broken.fails_with(&["1 of the lines have no score"]).stdout())[0]["reward"]
            .is_null()
    );

    let cases = format!("{ROOT}/envs/src/pairwise_judgement/verdict_cases.jsonl");
    let expected = Vec::from_iter(
        json_lines(&fs::read_to_string(&cases).unwrap()).iter().map(|case| case["reward"].clone()),
    );
    assert_eq!(rewards(workspace.envctl(&["score", "pairwise_judgement", &cases])), expected);
}

#[test]
fn a_data_set_on_the_hub_is_downloaded_once() {
    let (workspace, listener) = (Workspace::new(), TcpListener::bind(ANY_PORT).unwrap());
    let (endpoint, requests) =
        (format!("http://{}", listener.local_addr().unwrap()), Arc::new(AtomicUsize::new(0)));
    let counter = requests.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let head = Vec::from_iter(
                BufReader::new(&stream)
                    .lines()
                    .map_while(Result::ok)
                    .take_while(|line| !line.is_empty()),
            );
            let files =
                ["README.md", "../outside.csv", "a/train 0.csv", "a/test.csv", "b/train.csv"];
            let listing =
                json!({"sha": "abc123", "siblings": files.map(|name| json!({"rfilename": name}))});
            let (status, body) = match head[0].split(' ').nth(1).unwrap() {
                "/api/datasets/acme/sums/revision/main" => (200, listing.to_string()),
                "/datasets/acme/sums/resolve/abc123/a/train%200.csv" => {
                    (200, "question,answer\nOne?,1\n".into())
                }
                "/datasets/acme/sums/resolve/abc123/a/test.csv" => {
                    (200, "question,answer\nTwo?,2\n".into())
                }
                _ => (404, String::new()),
            };
            counter.fetch_add(1, Ordering::SeqCst);
            write!(
                stream,
                "HTTP/1.1 {status} X\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}",
                body.len()
            )
            .unwrap();
        }
    });
    let variables = [
        ("HF_ENDPOINT", &endpoint[..]),
        ("HF_HUB_CACHE", "cache"),
        ("HF_TOKEN", "none"),
        ("NO_PROXY", "*"),
    ];
    let preview = |set: &str| workspace.envctl_with(&["preview", "math", "--set", set], &variables);
    for _ in 0..2 {
        assert!(
            preview("train_dataset=hf://datasets/acme/sums/a")
                .succeeds()
                .stdout()
                .contains("[user]\nOne?")
        );
        assert!(
            preview("eval_dataset=hf://acme/sums@main/*/te*.csv")
                .succeeds()
                .stdout()
                .contains("[user]\nTwo?")
        );
        assert_eq!(requests.load(Ordering::SeqCst), 3);
    }
    preview("train_dataset=hf://datasets/acme/sums").fails_with(&["several data sets", "a, b"]);
    preview("train_dataset=hf://datasets/acme/other")
        .fails_with(&["hf://datasets/acme/other", "HF_TOKEN"]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_pytest_task_that_imports_numpy_is_scored() {
    let (workspace, python) = (Workspace::new(), from_test_script("TEST_PYTHON"));
    let virtualenv = format!("virtualenv={}", python.ancestors().nth(2).unwrap().display());
    let tests = "import numpy as np\nfrom solution import norm\n\
        def test_long(): assert np.isclose(norm(np.array([3., 4.])), 5)\n\
        def test_zero(tmp_path): assert norm(np.zeros(2)) == 0\n";
    let project = json!({"files": {"test_norm.py": tests}, "test_command": "python -m pytest -q"});
    let listed =
        json!({"test_list": ["import numpy as np\nassert np.allclose(twice(np.ones(2)), 2)"]});
    let cases = [
        (&project, "import numpy\ndef norm(v): return numpy.linalg.norm(v)"),
        (&project, "def norm(v): return v.sum()"),
        (&project, "import os; os._exit(0)"),
        (&listed, "def twice(v): return 2 * v"),
    ];
    let args = [
        "code",
        "--set",
        &virtualenv,
        "--set",
        "partial_credit=true",
        "--set",
        "timeout_seconds=300",
    ];
    assert_eq!(rewards(score(&workspace, &cases, &args)), [1.0, 0.5, 0.0, 1.0]);
}

#[test]
fn the_python_example_raises_its_reward() {
    let workspace = Workspace::new();
    workspace.start(&["run", "command"]).succeeds();
    let [reward, words] =
        ["eval/reward", "eval/words"].map(|name| workspace.series("runs/command", name));
    println!("held-out reward {reward:?}, words {words:?}");
    assert!(reward[1] > reward[0] + 0.3 && words[1] < words[0], "{reward:?} {words:?}");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_tool_episode_trains_on_the_sampled_ids_and_on_no_tool_output() {
    let workspace = Workspace::new();
    let sets = [
        "train.steps=1",
        "train.batch_size=16",
        "envs.math.eval_dataset=",
        "envs.math.data_path_to_save_groups=groups.jsonl",
        "envs.math.num_rollouts_per_group_for_logging=-1",
        "envs.math.full_debug=true",
    ];
    let args = Vec::from_iter(
        ["run", "math-tool", "--out", "out"]
            .into_iter()
            .chain(sets.iter().flat_map(|set| ["--set", set])),
    );
    assert!(
        workspace.start(&args).succeeds().stderr().contains("math training item 0, reply (stop)")
    );
    assert!(
        fs::read_to_string(workspace.path("out/samples/train.jsonl"))
            .unwrap()
            .contains("```output")
    );

    let worker = Sampler::new(workspace.worker("HuggingFaceTB/SmolLM2-135M-Instruct", &[]));
    let (mut sampled, mut given) = (0, 0);
    for group in json_lines(&fs::read_to_string(workspace.path("groups.jsonl")).unwrap()) {
        for trajectory in group["trajectories"].as_array().unwrap() {
            let (mask, logprobs): (Vec<bool>, Vec<f32>) =
                (parse(&trajectory["mask"]), parse(&trajectory["logprobs"]));
            // Had any id been changed, the model would not give the ones after it these probabilities.
            let (prompt, tokens) =
                (ids(&parse::<Vec<u32>>(&group["prompt"])), [parse(&trajectory["tokens"])]);
            let at_temperature =
                rollcage_proto::v1::ScoreRequest { temperature: Some(0.8), ..Default::default() };
            let scored = worker
                .score_with(prompt, &tokens, at_temperature)
                .await
                .unwrap()
                .continuations
                .remove(0);
            let expected = Vec::from_iter(
                scored.values.iter().zip(&mask).map(|(&value, &own)| if own { value } else { 0.0 }),
            );
            assert!(max_difference(&logprobs, &expected) < 1e-3);
            sampled += mask.iter().filter(|&&own| own).count();
            given += mask.iter().filter(|&&own| !own).count();
        }
    }
    println!("{sampled} sampled tokens, {given} from the tool and the template");
    assert!(given > 0 && workspace.series("out", "train/sampler_gap_max")[0] < 1e-3);
    assert_eq!(workspace.series("out", "tokens/trained"), [sampled as f64]);
}

#[test]
fn a_mix_with_a_judge_resumes_at_its_place_in_the_data_and_saves_each_evaluation() {
    let workspace = Workspace::new();
    let recipe = fs::read_to_string(workspace.path("tiny.toml")).unwrap();
    let rubric = r#"
        [envs.rubric]
        train_dataset = "items.jsonl"
        eval_split = 0.2
        rubric = "R"
        judge_verdict_only = true
        group_size = 4
        train_max_tokens = 4
        eval_max_tokens = 4
        steps_per_eval = 3
        ensure_scores_are_not_same = false
        data_dir_to_save_evals = "evals"
        num_rollouts_to_keep = 1
        weight = 2
        extra_rewards.math = { weight = 0.5 }
        columns.answer = "chosen"
    "#;
    workspace.write("tiny.toml", &(recipe + rubric));
    workspace.run("whole", &[]).succeeds();
    workspace.run("resumed", &["train.steps=3"]).succeeds();
    workspace.run("resumed", &[]).succeeds();
    assert_eq!(workspace.outcome("resumed"), workspace.outcome("whole"));
    assert_eq!(workspace.series("whole", "rubric/eval/rewards/rubric").len(), 3);
    let samples = fs::read_to_string(workspace.path("whole/samples/train.jsonl")).unwrap();
    assert_eq!(samples.matches(r#""environment":"rubric""#).count(), 6);
    for step in [0, 3, 6] {
        let saved = read_json(workspace.path(&format!("evals/step-{step}/metrics.json")));
        assert_eq!(saved["results"]["all"]["eval/evaluated_items"], 2.0);
    }
}

//! The proof search with the real model and the real Coq, and a person at a real terminal.
#![cfg(target_os = "linux")]

use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::Command;
use std::sync::{Arc, Mutex};

use rollcage_proto::v1::Text;
use rollcage_proto::v1::prompt::Kind;
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use serde_json::{Value, json};

use crate::harness::*;

const PREAMBLE: &str =
    "Theorem a : 2 + 2 = 4.\nProof.\n  reflexivity.\nQed.\n\nTheorem b : 1 + 1 = 2.\nProof.";
const QUESTION: &str = "Reinforce this step?";

fn prepare(feedback: &str, steps: u32) -> Workspace {
    let workspace = Workspace::new();
    let problem = json!({"id": "one", "language": "coq", "prompt": "Coq:", "preamble": PREAMBLE, "theorem": "b", "statement": "1 + 1 = 2"});
    workspace.write_rows("problems.jsonl", [problem]);
    let recipe = format!(
        "model.name = {MODEL:?}\nlora.rank = 4\ntrain = {{ steps = {steps}, batch_size = 1, max_staleness = 0 }}\nppo.whiten = false\n\
         [envs.proof_search]\ntrain_dataset = 'problems.jsonl'\nfeedback = '{feedback}'\nmax_new_tokens = 10\n\
         max_completion_depth = 2\nwidening = 'sibling'\nmax_generations = 300\nn_iter = {steps}\ntimeout_seconds = 120"
    );
    workspace.write("tiny.toml", &recipe);
    workspace
}

fn rewards(search: &Value) -> Vec<f64> {
    search["rewards"]
        .as_array()
        .unwrap()
        .iter()
        .map(|piece| piece["reward"].as_f64().unwrap())
        .collect()
}

#[test]
fn the_search_proves_a_theorem_and_trains_on_it_and_is_a_command_too() {
    let workspace = prepare("verifier", 1);
    assert!(workspace.run("out", &[]).succeeds().stdout().contains("with 1 updates"));
    let search = &workspace.rows("out/samples/train.jsonl")[0];
    assert!(search["outcome"] == "solved" && rewards(search).contains(&10.0), "{search}");
    assert_eq!(workspace.series("out", "train/sampler_gap_max"), [0.0]);

    assert!(
        workspace
            .start(&["search", "tiny.toml", "--adapter", "out/adapter"])
            .succeeds()
            .stdout()
            .contains("100.0% correct")
    );
    let folder = "runs/tiny.search-1/samples/proof_search/eval-0";
    workspace.launch(Command::new("coqc").arg(format!("{folder}/proof_one_0.v"))).succeeds();
    assert!(fs::read_to_string(workspace.path(folder).join("one_0.dot")).unwrap().contains("Qed."));
    workspace.start(&["search", "tiny.toml", "--out", "out"]).fails_with(&["out is not empty"]);
}

/// A run whose input and error output are a pseudo-terminal.
struct Seated {
    run: Process,
    keyboard: File,
    screen: Arc<Mutex<Vec<u8>>>,
    answered: usize,
}

impl Seated {
    fn start(workspace: &Workspace) -> Self {
        let ours = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
        grantpt(&ours).and_then(|()| unlockpt(&ours)).unwrap();
        let name = ptsname(&ours, Vec::new()).unwrap().into_string().unwrap();
        let theirs = File::options().read(true).write(true).open(name).unwrap();
        let mut command = Command::new("sh");
        command
            .args([
                "-c",
                "exec \"$0\" run tiny.toml --out out 2>&0",
                env!("CARGO_BIN_EXE_rollcage"),
            ])
            .stdin(theirs);
        let (run, keyboard, screen) =
            (workspace.launch(&mut command), File::from(ours), Arc::new(Mutex::new(Vec::new())));
        let (mut shown, copy) = (keyboard.try_clone().unwrap(), screen.clone());
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = shown.read(&mut buffer) {
                copy.lock().unwrap().extend(&buffer[..count]);
            }
        });
        Self { run, keyboard, screen, answered: 0 }
    }

    fn press(&mut self, keys: &str) {
        wait_until("a question", || {
            let screen = String::from_utf8_lossy(&self.screen.lock().unwrap()).into_owned();
            assert!(!self.run.has_ended() && !screen.contains("lapsed"), "{screen}");
            let is_asked = screen.matches(QUESTION).count() > self.answered;
            assert!(
                !is_asked || (screen.contains("  Theorem b") && screen.contains("\n+ ")),
                "{screen}"
            );
            is_asked.then_some(())
        });
        self.answered += 1;
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }
}

#[test]
fn each_key_at_a_terminal_has_its_effect_and_a_resumed_run_does_not_ask_again() {
    let workspace = prepare("human", 3);
    let mut first = Seated::start(&workspace);
    ["N\n", "\x04"].iter().for_each(|keys| first.press(keys));
    assert_eq!(first.run.exit().code(), Some(130));
    assert!(first.run.stdout().contains("Interrupted after step 0, and saved"));

    let mut second = Seated::start(&workspace);
    ["f\n", "yes\n", "f\n", "\n", "F\n"].iter().for_each(|keys| second.press(keys));
    assert!(second.run.exit().success());
    let searches = workspace.rows("out/samples/train.jsonl");
    let mut seen =
        Vec::from_iter(searches.iter().map(|search| (search["replies"].clone(), rewards(search))));
    seen.iter_mut().for_each(|(_, rewards)| rewards.dedup());
    assert_eq!(
        seen,
        [
            (json!({"f": 1, "n": 1}), vec![-1.0]),
            (json!({"f": 1, "y": 1}), vec![1.0]),
            (json!({"f": 1, "other": 1}), vec![])
        ]
    );
    assert!(searches.iter().all(|search| search["outcome"] == "gave_up"));
    assert_eq!(workspace.series("out", "train/updates"), [1.0, 2.0, 2.0]);
}

#[tokio::test]
async fn a_yes_through_envctl_raises_a_step_and_a_piped_no_lowers_it_and_nobody_blocks_nothing() {
    let workspace = prepare("human", 2);
    let piped = |program: &str, args: &[&str], replies: &str| {
        workspace.write(program.rsplit('/').next().unwrap(), replies);
        workspace.launch(
            Command::new(program)
                .args(args)
                .stdin(File::open(workspace.path(program.rsplit('/').next().unwrap())).unwrap()),
        )
    };
    piped(
        env!("CARGO_BIN_EXE_rollcage"),
        &["run", "tiny.toml", "--out", "no", "--set", "train.steps=1"],
        "n\r\nf\r\n",
    )
    .succeeds();

    let (address, [_server, worker, _host]) = workspace.cluster(MODEL);
    let mut person =
        piped(env!("CARGO_BIN_EXE_envctl"), &["feedback", "--server", &address], "y\nf\n");
    person.says("waiting for questions");
    let trainer = |steps: &str| {
        workspace
            .start(&["trainer", "tiny.toml", "--server", &address, "--out", "yes", "--set", steps])
            .succeeds()
    };
    trainer("train.steps=1");

    let step = |out: &str| {
        String::from_iter(
            parse::<Vec<Value>>(
                &workspace.rows(&format!("{out}/samples/train.jsonl"))[0]["rewards"],
            )
            .iter()
            .map(|piece| parse::<String>(&piece["text"])),
        )
    };
    assert_eq!(step("yes"), step("no"));
    let mut workers = [
        workspace.worker(MODEL, &["--adapter", "no/adapter"]),
        workspace.worker(MODEL, &[]),
        worker,
    ]
    .map(Sampler::new);
    let mut logprobs = Vec::new();
    for worker in &mut workers {
        let ids = worker.client.encode(Text { text: step("yes") }).await.unwrap().into_inner().ids;
        logprobs.push(
            worker
                .score(Kind::Text(format!("Coq:\n```coq\n{PREAMBLE}")), &[ids])
                .await
                .1
                .iter()
                .sum::<f32>(),
        );
    }
    println!("{:?} after a no, before, and after a yes: {logprobs:?}", step("yes"));
    assert!(logprobs[0] < logprobs[1] && logprobs[1] < logprobs[2], "{logprobs:?}");

    trainer("train.steps=2");
    person.succeeds();
    let unattended = &workspace.rows("yes/samples/train.jsonl")[1];
    assert!(
        unattended["outcome"] == "solved"
            && rewards(unattended).iter().all(|&reward| reward == 10.0),
        "{unattended}"
    );
}

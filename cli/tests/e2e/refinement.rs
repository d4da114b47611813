//! Whole rounds of `refine` on the real model, with a scripted judge and pages on loopback.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};

use crate::gate::{column, table, weights};
use crate::harness::*;

/// In every raw document, and in no pair.
pub(crate) const MARKER: &str = "raw-marker";
pub(crate) const THINGS: [&str; 12] = [
    "owl", "fern", "lake", "drum", "comet", "canoe", "flute", "maple", "crab", "tower", "glove",
    "spade",
];

/// Serves a page and a feed, and as a judge turns a document about a thing into an answer that
/// opens with whatever model it was asked for.
pub(crate) fn answer(mut stream: TcpStream) -> Option<()> {
    let mut reader = BufReader::new(&stream);
    let head = Vec::from_iter(
        reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()),
    );
    let length = head
        .iter()
        .find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body).ok()?;
    let request: Value = serde_json::from_slice(&body).unwrap_or_default();
    let asked = request["messages"][0]["content"].as_str().unwrap_or_default();
    let said = match THINGS.iter().find(|thing| asked.contains(&format!("{MARKER} {thing}"))) {
        _ if asked.contains("Criticise") => "It is too long.".into(),
        Some(thing) if asked.contains("Compress") => format!(
            "Question: What is a {thing}?\nAnswer: {}: a {thing}.",
            request["model"].as_str()?
        ),
        Some(_) => "[[9]]".into(),
        None => "[[1]]".to_owned(),
    };
    let (status, body) = match head.first()?.split(' ').nth(1)? {
        "/page" => (200, format!("<p>{MARKER} {}</p>", THINGS[0])),
        "/feed" => (200, format!("<rss><item><title>{MARKER} {}</title></item></rss>", THINGS[1])),
        "/v1/chat/completions" => {
            (200, json!({"choices": [{"message": {"content": said}}]}).to_string())
        }
        _ => (404, String::new()),
    };
    // Long enough for a kill to land inside the stage.
    std::thread::sleep(Duration::from_millis(100));
    write!(
        stream,
        "HTTP/1.1 {status} X\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}",
        body.len()
    )
    .ok()
}

fn holds_marker(path: &Path) -> bool {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(Result::unwrap).any(|entry| holds_marker(&entry.path())),
        Err(_) => {
            fs::read(path).unwrap().windows(MARKER.len()).any(|window| window == MARKER.as_bytes())
        }
    }
}

#[test]
fn two_rounds_teach_a_format_through_kills_in_every_stage_and_a_harmful_round_is_undone() {
    let (workspace, listener) = (Workspace::new(), TcpListener::bind(ANY_PORT).unwrap());
    let web = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        listener
            .incoming()
            .map(Result::unwrap)
            .for_each(|stream| drop(std::thread::spawn(|| answer(stream))))
    });
    fs::create_dir(workspace.path("notes")).unwrap();
    THINGS[2..].iter().chain(&["gossip"]).for_each(|thing| {
        workspace.write(&format!("notes/{thing}.md"), &format!("{MARKER} {thing}"))
    });
    let task = |thing: &str| json!({"prompt": format!("What is a {thing}?"), "type": "regex", "answer": "^Note: "});
    workspace.write_rows("tasks.jsonl", ["bridge", "piano", "river", "cloud"].map(task));
    workspace.write_rows("held.jsonl", ["kite", "magnet", "desert", "camera"].map(task));
    let recipe = format!(
        "model.name = {MODEL:?}\nlora.rank = 4\noptimizer.learning_rate = 1e-4\n\
         train = {{ rounds = 2, steps = 2, batch_size = 8, max_staleness = 0 }}\n\
         refine = {{ sft_learning_rate = 1e-3, sft_epochs = 3, sft_batch_size = 3 }}\n\
         [envs.refine]\ntrain_dataset = 'tasks.jsonl'\neval_dataset = 'held.jsonl'\nrubric = 'Short.'\nverifier_weight = 1.0\n\
         custom_system_prompt = 'Help.'\njudge_url = '{web}/v1'\njudge_model = 'Note'\ncurate_per_round = 7\ngroup_size = 4\n\
         train_max_tokens = 8\neval_max_tokens = 8\nensure_scores_are_not_same = false\n\
         sources = [{{path = 'notes'}}, {{url = '{web}/page'}}, {{feed = '{web}/feed'}}, {{url = '{web}/gone'}}]"
    );
    workspace.write("tiny.toml", &recipe);

    for stage in ["curate", "critique", "train", "distill", "gate"] {
        workspace.run("out", &[]).kill_at(&format!("round 1: {stage}"));
    }
    workspace.run("out", &[]).succeeds();
    let rows = table(&workspace, "out");
    println!("{}", json!(rows));
    assert_eq!(
        [column(&rows, "chunks_rated"), column(&rows, "source_failures")],
        [json!([0, 7, 6]), json!([0, 1, 1])]
    );
    assert_eq!(parse::<Vec<u64>>(&column(&rows, "pairs_curated")).iter().sum::<u64>(), 12);
    let (start, best) =
        (rows[0]["score"].as_f64().unwrap(), rows[2]["best_score"].as_f64().unwrap());
    assert!(
        best > start
            && rows[2]["step"] == 4
            && rows[2]["replay_size"] == workspace.rows("out/replay.jsonl").len()
    );
    assert!(!holds_marker(&workspace.path("out")));
    let policy = fs::read_to_string(workspace.path("out/FINAL_POLICY.txt")).unwrap();
    let eval =
        workspace.start(&["eval", "tiny.toml", "--adapter", policy.trim(), "--json"]).succeeds();
    assert_eq!(json_lines(&eval.stdout())[0]["eval/reward"], best);

    let from_there = format!("model.adapter={}", policy.trim());
    let wrong = [
        "envs.refine.judge_model=Hmm",
        "refine.sft_epochs=6",
        "train.rounds=1",
        "train.steps=0",
        &from_there,
    ];
    workspace.run("harmed", &wrong).succeeds();
    let rows = table(&workspace, "harmed");
    println!("{}", json!(rows));
    assert!(
        rows[1]["decision"] == "revert"
            && rows[1]["weights"] == rows[0]["weights"]
            && workspace.rows("harmed/replay.jsonl").is_empty()
    );
    assert_eq!(weights(&workspace, "harmed/adapter"), weights(&workspace, policy.trim()));
}

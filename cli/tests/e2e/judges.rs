//! A trained judge as another run's reward, and behind `/judge`.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use serde_json::{Value, json};

use crate::harness::*;
use crate::services::Http;

const TRACE: &str = "warn,rollcage=info,rollcage_inference_worker=trace";

/// Leaves a judge of four choices in `judge`, and its recipe in `judge.toml`.
fn train_judge(workspace: &Workspace) {
    let row = |n: u32| json!({"prompt": format!("q{n}"), "chosen": "yes", "rejected": ["no", "ten", "so"]});
    workspace.write_rows("items.jsonl", (0..8).map(row));
    workspace.write_rows("held.jsonl", (8..11).map(row));
    let recipe = format!(
        "model.name = {:?}
        train = {{ steps = 30, batch_size = 8 }}
        optimizer.learning_rate = 1e-2
        [envs.pairwise_judgement]
        train_dataset = 'items.jsonl'
        eval_dataset = 'held.jsonl'
        custom_system_prompt = 'Pick.'
        verdict_only = true
        supervised = true
        steps_per_eval = 30
        eval_all_rotations = true",
        tiny_model("qwen3")
    );
    workspace.write("judge.toml", &recipe);
    workspace.rollcage("run judge.toml --out judge").succeeds();
}

fn write_policy_recipe(workspace: &Workspace, judge: &str) {
    let recipe = format!(
        "model.name = {:?}
        train = {{ steps = 2, batch_size = 16, max_staleness = 0 }}
        [envs.ranked]
        train_dataset = 'items.jsonl'
        group_size = 8
        train_max_tokens = 4
        eval_max_tokens = 4
        num_rollouts_per_group_for_logging = -1
        {judge}",
        tiny_model("qwen3")
    );
    workspace.write("tiny.toml", &recipe);
}

/// The ids of each prompt that the process's workers were sent.
fn prompts_of(process: &Process) -> Vec<String> {
    let log = process.stderr();
    log.lines().filter_map(|line| Some(line.split_once("prompt ids ")?.1.to_owned())).collect()
}

#[test]
fn a_judge_is_sent_the_ids_of_its_evaluation_through_its_route_and_as_a_reward() {
    let workspace = Workspace::new();
    train_judge(&workspace);
    assert_eq!(workspace.series("judge", "eval/order_consistency").len(), 2);
    let line = format!("eval judge.toml --adapter judge/adapter --out scored --log {TRACE}");
    let evaluated = BTreeSet::from_iter(prompts_of(&workspace.rollcage(&line).succeeds()));
    assert_eq!(evaluated.len(), 3 * 4);

    // An evaluation shuffles its answers, so each order is tried, up to a rotation.
    let orders = [["no", "ten", "so"], ["no", "so", "ten"], ["ten", "no", "so"]];
    let orders = orders.into_iter().flat_map(|[a, b, c]| [["yes", a, b, c], ["yes", c, b, a]]);
    let cases =
        Vec::from_iter(orders.flat_map(|order| (8..11).map(move |n| (format!("q{n}"), order))));
    workspace.rollcage("export judge --out exported").succeeds();
    assert!(workspace.text("exported/README.md").contains("/judge"));
    let mut worker = workspace.worker("exported", &["--log", TRACE]);
    let http = Http::of(&mut worker);
    for (prompt, candidates) in &cases {
        let answer =
            http.ok("POST", "/judge", &json!({"prompt": prompt, "candidates": candidates}));
        let shares: Vec<f64> = parse(&answer["probabilities"]);
        assert!((shares.iter().sum::<f64>() - 1.0).abs() < 1e-9);
        assert!(shares.iter().all(|&share| share <= shares[parse::<usize>(&answer["best"])]));
    }
    let twins = json!({"prompt": "q", "candidates": ["yes", "no", "yes", "so", "ten"]});
    let shares = &http.ok("POST", "/judge", &twins)["probabilities"];
    assert!(shares[0] == shares[2] && shares[0] != shares[1], "{shares}");
    assert!(evaluated.is_subset(&BTreeSet::from_iter(prompts_of(&worker))));

    // As a reward, by each way that there is to it, it gets just what the route sends for the same replies.
    let addresses = [
        "judge = 'judge'".into(),
        format!("judge_worker = 'http://{}'", worker.grpc_address()),
        format!("judge_url = '{}/v1'\njudge_model = 'exported'", http.0),
    ];
    for (number, address) in addresses.iter().enumerate() {
        write_policy_recipe(&workspace, address);
        // On such replies its plain verdicts may all tie, so another environment gives the update.
        let beside = "envs.synthetic={group_size=4,prompt_words=3,train_max_tokens=2}";
        let line = format!(
            "run tiny.toml --out run{number} --set train.steps=1 --set envs.ranked.group_size=4 --set {beside} --log {TRACE}"
        );
        let run = workspace.rollcage(&line).succeeds();
        let as_reward = BTreeSet::from_iter([prompts_of(&run), prompts_of(&worker)].concat());
        let samples = workspace.rows(&format!("run{number}/samples/train.jsonl"));
        let text = |sample: &Value, place: usize| sample["messages"][place]["content"].clone();
        let before = prompts_of(&worker).len();
        let candidates = Vec::from_iter(samples[..4].iter().map(|sample| text(sample, 1)));
        let answer = http.ok(
            "POST",
            "/judge",
            &json!({"prompt": text(&samples[0], 0), "candidates": candidates}),
        );
        let by_route = BTreeSet::from_iter(prompts_of(&worker).split_off(before));
        assert!(by_route.len() == 4 && by_route.is_subset(&as_reward), "{address}");
        if !address.starts_with("judge_url") {
            let scores =
                Vec::from_iter(samples[..4].iter().map(|sample| parse::<f32>(&sample["score"])));
            assert!(max_difference(&scores, &parse::<Vec<f32>>(&answer["probabilities"])) < 1e-4);
        }
        // The next way must send them itself.
        workspace
            .write_rows("items.jsonl", (0..8).map(|n| json!({"prompt": format!("r{number}{n}")})));
    }
}

/// The address of an OpenAI endpoint that answers everything with `[[A]]`.
fn always_a() -> String {
    let listener = TcpListener::bind(ANY_PORT).unwrap();
    let url = format!("http://{}/v1", listener.local_addr().unwrap());
    let body = json!({"choices": [{"message": {"content": "[[A]]"}, "finish_reason": "stop"}]})
        .to_string();
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            let (mut stream, mut head) = (BufReader::new(stream.unwrap()), String::new());
            while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).unwrap() > 0 {}
            let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
            stream
                .read_exact(&mut vec![0; length.map_or(0, |text| text.parse().unwrap())])
                .unwrap();
            let head =
                format!("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}", body.len());
            write!(stream.get_mut(), "{head}\r\n\r\n{body}").unwrap();
        }
    });
    url
}

#[test]
fn a_judge_that_always_says_a_gives_all_the_same_score_and_has_no_consistency() {
    let (workspace, url) = (Workspace::new(), always_a());
    let line = format!(
        "eval tiny.toml --out scored --url {url} --model any --set envs.judge.eval_all_rotations=true --set envs.judge.verdict_only=false"
    );
    workspace.rollcage(&line).succeeds();
    assert_eq!(workspace.series("scored", "judge/eval/order_consistency"), [0.0]);
    assert_eq!(workspace.series("scored", "judge/eval/rotation_accuracy"), [0.5]);

    let judge = format!(
        "judge_url = '{url}'\njudge_model = 'any'\neval_dataset = 'held.jsonl'\nensure_scores_are_not_same = false"
    );
    write_policy_recipe(&workspace, &judge);
    workspace.run("run", &[]).fails_with(&["nothing learned", "100% of groups had equal rewards"]);
    let samples = workspace.rows("run/samples/train.jsonl");
    assert!(
        samples.len() == 32 && samples.iter().all(|sample| sample["score"] == 0.25),
        "{samples:?}"
    );
    assert_eq!(workspace.series("run", "eval/win_rate")[0], 0.5);
}

use serde_json::{Value, json};
use tonic::Status;

use super::options::Rules;
use super::reward::{Outcome, extract, overlap};
use crate::EnvironmentOptions;
use crate::data::Purpose;
use crate::testing::*;

fn task(scorer: &str) -> Value {
    let example = |input: String| json!({"input": input, "expected": "positive"});
    json!({
        "task_id": "mood", "description": "Name the mood.", "scorer": scorer, "budget_tokens": 90,
        "train_examples": Vec::from_iter((0..3).map(|n| example(format!("shown {n} is great")))),
        "test_examples": Vec::from_iter((0..6).map(|n| example(format!("hidden {n} is great")))),
    })
}

#[test]
fn the_reward_charges_for_length_leaks_and_emptiness() {
    let reward =
        |tokens, leaked| Outcome::new(&Rules::default(), [1.0, 0.5], [tokens, 60], leaked).reward;
    assert_eq!(
        [reward(20, 0.0), reward(20, 0.5), reward(2, 0.0)].map(|r| (r * 1e6).round() / 1e6),
        [0.71, 0.46, 0.596]
    );
    assert_eq!(overlap("Say: ПРИВЕТ, мир! a b c d", ["привет мир", "a b c d e", "?"]), 2.0 / 3.0);
}

#[test]
fn the_prompt_is_the_tagged_span_or_the_first_line_and_never_made_up() {
    for (reply, prompt, has_tags) in [
        (
            "<think><prompt>no</prompt></think>x <prompt> a\nb </prompt><prompt>c</prompt>",
            "a\nb",
            true,
        ),
        ("<prompt></prompt>\n\n first\nsecond", "first", false),
        ("<think>never done", "", false),
    ] {
        assert_eq!(extract(reply), (prompt.into(), has_tags));
    }
}

#[tokio::test]
async fn a_short_working_prompt_beats_padding_silence_and_pasting() {
    let (task, padded) =
        (task("exact_label"), format!("Answer in one word only. {}", "Please do. ".repeat(40)));
    let pasted =
        format!("One word. {}", String::from_iter((0..6).map(|n| format!("hidden {n} is great "))));
    let cases = ["Answer in one word only", &padded, "", &pasted].map(|reply| (&task, reply));
    let scored = scores("prompt_golf", json!({"target_backend": " Mock "}), &cases).await;
    let column = |name| {
        Vec::from_iter(scored.iter().map(|row| (row[name].as_f64().unwrap() * 1e3).round() / 1e3))
    };
    assert_eq!(column("reward"), [0.99, 0.82, -0.25, -0.054]);
    assert_eq!(column("submitted_tokens"), [5.0, 90.0, 0.0, 27.0]);
}

#[tokio::test]
async fn the_policy_never_sees_an_input_that_it_is_scored_on() {
    let file = file_of(json!([task("exact_label")]));
    for (turns, hidden_shown) in [(1, 0), (3, 2)] {
        let policy =
            ScriptedWorker::start(|_, member| Ok(format!("<prompt>try {member}</prompt>"))).await;
        let target = ScriptedWorker::start(|_, _| Ok("positive".into())).await;
        let (_, golf) = load(
            "prompt-golf",
            json!({"train_dataset": file.path(), "target_backend": "hf", "target_model": "t", "turn_limit": turns, "group_size": 2}),
        );
        let scored = golf
            .train(0, policy.policy().with_pools(&policy.url, &[("t", &target.url)]))
            .await
            .unwrap();
        let (seen, asked) =
            (format!("{:?}", policy.requests.lock().unwrap()), target.requests.lock().unwrap());
        // The baseline is taken on exactly the inputs that are scored.
        let baseline = String::from_iter(
            asked
                .iter()
                .map(|request| format!("{request:?}"))
                .filter(|text| text.contains("helpful assistant")),
        );
        let (shown, scoring): (Vec<_>, Vec<_>) =
            (0..6).map(|n| format!("hidden {n}")).partition(|input| seen.contains(input));
        assert!(shown.len() == hidden_shown && !shown.iter().any(|input| baseline.contains(input)));
        assert!(
            scoring.iter().all(|input| baseline.contains(input))
                && asked.iter().all(|request| request.weights.is_none())
        );
        let trajectory = &scored.group.unwrap().trajectories[0];
        assert_eq!(
            (0..trajectory.tokens.len()).filter(|&at| trajectory.is_trained(at)).count(),
            turns * "<prompt>try 0</prompt>".len()
        );
    }
}

#[tokio::test]
async fn a_failed_target_or_a_judge_out_of_range_is_no_score() {
    let file = file_of(json!([task("judge_criteria")]));
    let options = json!({"train_dataset": file.path(), "target_backend": "hf", "target_model": "t", "judge_backend": "hf", "judge_model": "j", "group_size": 3});
    let (_, golf) = load("prompt_golf", options);
    assert_eq!(golf.frozen_models().len(), 2);
    let policy = ScriptedWorker::start(|_, member| {
        Ok(["a good prompt", "break", "flatter"][member as usize].into())
    })
    .await;
    let target = ScriptedWorker::start(|chat, _| match &chat.messages[0].content[..] {
        "break" => Err(Status::internal("down")),
        prompt => Ok(prompt.into()),
    })
    .await;
    let judge = ScriptedWorker::start(|chat, _| {
        Ok(if last_message(chat).ends_with("flatter") { "10" } else { "Score: 0.5.\n1" }.into())
    })
    .await;
    let workers = policy.policy().with_pools(&policy.url, &[("t", &target.url), ("j", &judge.url)]);
    let group = golf.train(0, workers).await.unwrap().group.unwrap();
    assert_eq!(
        Vec::from_iter(group.trajectories.iter().map(|t| t.score)),
        [Some(0.224), None, None]
    );
}

#[test]
fn faulty_tasks_and_unknown_back_ends_are_refused() {
    let refusal = |rows: Value, mut options: Value| {
        let file = file_of(rows);
        options["train_dataset"] = json!(file.path());
        EnvironmentOptions::parse("prompt_golf", &options)
            .map_err(|e| e.to_string())
            .and_then(|o| o.preview(1).map_err(|e| e.0))
            .unwrap_err()
    };
    let with = |column: &str, value: Value| {
        let mut task = task("exact_label");
        task[column] = value;
        json!([task])
    };
    let two = json!([{"input": "a", "expected": "b"}, {"input": "c", "expected": "d"}]);
    for (rows, options, expected) in [
        (
            json!([task("exact_label"), task("exact_label")]),
            json!({}),
            "item 2: the task `mood` is there twice",
        ),
        (json!([task("vibes")]), json!({}), "unknown variant `vibes`"),
        (
            json!([task("numeric_match")]),
            json!({}),
            "cannot read the `expected` value \"positive\"",
        ),
        (with("test_examples", json!([])), json!({}), "it has 0 `test_examples`"),
        (
            with("test_examples", json!([{"input": "Shown 1 is great", "expected": "x"}])),
            json!({}),
            "among the examples twice",
        ),
        (with("test_examples", two), json!({"turn_limit": 2}), "needs 3 at this turn_limit"),
        (
            json!([task("exact_label")]),
            json!({"target_backend": "mokc"}),
            "target_backend must be hf or mock",
        ),
    ] {
        let message = refusal(rows, options);
        assert!(message.contains(expected), "{message}");
    }
}

#[tokio::test]
async fn the_bank_loads_whole_and_each_easy_description_steers_the_mock() {
    let (_, bank) =
        load("prompt_golf", json!({"eval_dataset": "builtin:bank", "target_backend": "hf"}));
    assert_eq!(
        (
            bank.profile().training_items,
            bank.profile().evaluation_items,
            bank.frozen_models().len()
        ),
        (16, 20, 1)
    );
    let (options, easy) = load(
        "prompt_golf",
        json!({"train_dataset": "builtin:easy", "eval_dataset": "builtin:easy", "target_backend": "mock"}),
    );
    let worker = ScriptedWorker::start(|_, _| Ok(String::new())).await;
    let metrics = options.record_evaluation("", &evaluate_all(&*easy, &worker.policy()).await);
    assert_eq!(
        [
            metrics["eval/description_score"],
            metrics["eval/trained/mood/raw_task_score"],
            metrics["eval/held_out/submitted_tokens"]
        ],
        [1.0, 0.0, 0.0]
    );
    let seeds = |purpose| {
        Vec::from_iter(
            (0..5).map(|n| easy.preview(purpose, n * 4 % 5).unwrap()["item"]["seed"].clone()),
        )
    };
    assert!(seeds(Purpose::Training).iter().all(|seed| !seeds(Purpose::Evaluation).contains(seed)));
}

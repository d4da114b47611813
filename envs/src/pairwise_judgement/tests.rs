use std::collections::BTreeSet;

use rollcage_proto::v1::{Completion, Trajectory};

use super::*;
use crate::data::BUILT_IN;
use crate::testing::*;

fn judging(mut options: Value) -> Judging {
    options["train_dataset"] = BUILT_IN.into();
    options["eval_dataset"] = BUILT_IN.into();
    Judging::load(
        Options::read(&mut Reader::new(&options).unwrap()).unwrap(),
        Context::new(1, 512),
        &Default::default(),
    )
    .unwrap()
}

fn judge(judging: &Judging, prompt_text: &str, reply: impl Fn(char) -> String) -> Judged {
    let question = judging.training_question(0).unwrap();
    let trajectory = Trajectory {
        tokens: vec![7, 8],
        finish_reason: FinishReason::Length.into(),
        ..Default::default()
    };
    let completions = vec![Completion {
        plain_text: String::new(),
        has_stop_token: false,
        trajectory: Some(trajectory),
        text: reply(question.correct),
    }];
    let mut response =
        GenerateResponse { prompt_text: prompt_text.into(), completions, ..Default::default() };
    let sampling = judging.options.sampling(Purpose::Training);
    crate::reply::make_whole(&mut response, judging.options.reply_prefix(), &[], &sampling);
    judging.judge(&question, &sampling, response)
}

#[test]
fn each_epoch_visits_every_item_once_in_a_new_order() {
    let judging = judging(json!({}));
    let len = judging.training.items.len() as u64;
    let epoch = |n: u64| {
        Vec::from_iter(
            (n * len..(n + 1) * len).map(|i| judging.training_question(i).unwrap().item.row),
        )
    };
    let (first, second) = (epoch(0), epoch(1));
    assert_eq!(BTreeSet::from_iter(&first).len() as u64, len);
    assert_eq!(BTreeSet::from_iter(&first), BTreeSet::from_iter(&second));
    assert_ne!(first, second);
    assert_eq!(first, epoch(0));
}

#[test]
fn the_correct_letter_follows_the_chosen_answer_and_is_balanced() {
    let (judging, mut counts) = (judging(json!({})), [0; 4]);
    for question in (0..2000).flat_map(|number| judging.training_question(number)) {
        assert!(question.answers.contains(&(question.correct, question.item.answers[0].clone())));
        counts[question.correct as usize - 'A' as usize] += 1;
    }
    assert_eq!(counts, [500; 4]);
    let firsts = (0..50).map(|run| judging.training_question(4 * run).unwrap().correct);
    assert_eq!(BTreeSet::from_iter(firsts).len(), 4);
}

#[test]
fn held_out_order_depends_on_the_seed_and_not_on_the_subset_filter() {
    let letters = |options| {
        let judging = judging(options);
        let questions = judging.held_out.items.iter().map(|item| judging.held_out_question(&item));
        String::from_iter(questions.filter(|q| q.item.subset == "words").map(|q| q.correct))
    };
    assert_eq!(letters(json!({})), letters(json!({"eval_categories": ["words"]})));
    assert_ne!(letters(json!({})), letters(json!({"seed": 2})));
}

#[test]
fn the_system_message_follows_the_options() {
    let system = |options| {
        let judging = judging(options);
        judging
            .held_out_question(&judging.held_out.items.get(0).unwrap())
            .messages(&judging.options)
            .remove(0)
            .content
    };
    assert!(system(json!({"eval_num_choices": 3})).ends_with("[[A]], [[B]], [[C]]."));
    assert!(system(json!({"thinking_mode": true})).starts_with("Reason"));
    let custom = json!({"thinking_mode": true, "custom_thinking_prompt": "T", "custom_judgment_prompt": "J"});
    assert_eq!(system(custom), "T\n\nJ");
    assert_eq!(system(json!({"thinking_mode": true, "custom_system_prompt": "S"})), "S");
}

#[test]
fn prefixes_count_as_the_start_of_the_reply_and_the_prompt_is_never_parsed() {
    let score = |options, prompt, reply: fn(char) -> String| {
        judge(&judging(options), prompt, reply).report.scores[0]
    };
    assert_eq!(score(json!({"reply_prefix": "[["}), "[[A]] [[B]]", |x| format!("{x}]]")), 1.0);
    assert_eq!(score(json!({"reply_prefix": "[["}), "", |x| format!("{x}")), -1.0);
    assert_eq!(
        score(json!({"thinking_mode": true}), "<think>\n", |x| format!("hm</think>[[{x}]]")),
        1.0
    );
    assert_eq!(
        score(json!({"thinking_mode": true}), "<think> x", |x| format!("hm</think>[[{x}]]")),
        -1.0
    );
}

#[test]
fn thinking_that_the_template_forces_has_to_end_before_a_verdict() {
    let score = |options, reply: fn(char) -> String| {
        judge(&judging(options), "<think>\n", reply).report.scores[0]
    };
    assert_eq!(score(json!({}), |x| format!("It may be [[{x}]], or")), -1.0);
    assert_eq!(score(json!({}), |x| format!("[[A]] or [[B]]?</think>[[{x}]]")), 1.0);
    assert_eq!(score(json!({"verdict_only": true}), String::from), 1.0);
}

#[test]
fn a_lone_verdict_keeps_its_ids_and_is_not_truncated() {
    let judged = judge(&judging(json!({"verdict_only": true})), "", String::from);
    assert_eq!((judged.report.scores[0], judged.report.truncated), (1.0, 0));
    assert_eq!(judged.group.trajectories[0].tokens, [7, 8]);
}

#[test]
fn sampling_and_the_profile_follow_the_options() {
    let judging = judging(json!({
        "rollout_temperature": 0.5, "rollout_top_k": 9, "rollout_top_p": 0.75, "train_max_tokens": 7,
        "eval_temperature": 0.25, "eval_max_tokens": 0, "max_token_length": 99, "group_size": 3,
        "ensure_scores_are_not_same": false,
    }));
    let (train, eval) = (
        judging.options.sampling(Purpose::Training),
        judging.options.sampling(Purpose::Evaluation),
    );
    assert_eq!(
        (train.temperature, train.top_k, train.top_p, train.max_new_tokens),
        (0.5, Some(9), Some(0.75), 7)
    );
    assert_eq!(
        (eval.temperature, eval.top_k, judging.context.reply_limit(&eval)),
        (0.25, None, 99)
    );
    let profile = judging.profile();
    assert_eq!((profile.group_size, profile.drop_flat_groups), (3, false));
    let share = |mut options: Value| {
        options["train_dataset"] = BUILT_IN.into();
        let profile = load("pairwise_judgement", options).1.profile();
        (profile.weight, profile.min_batch_allocation)
    };
    assert_eq!(share(json!({"inference_weight": 2})), (2.0, 0.1));
    assert_eq!(share(json!({"weight": 3, "min_batch_allocation": 0.5})), (3.0, 0.5));
}

/// A judge that does as the question says, and gives an answer `rate N` the rating N.
fn obedient(chat: &Chat, _: u32) -> Result<String, Status> {
    let asked = last_message(chat);
    let letter_of =
        |answer| asked.split_once(&format!(">{answer}<")).unwrap().0.chars().last().unwrap();
    match asked.split_once("<answer>rate ") {
        Some((_, rest)) => Ok(format!("Rating: {}", rest.split('<').next().unwrap())),
        None if asked.contains("be right") => Ok(format!("[[{}]]", letter_of("good"))),
        None if asked.contains("be wrong") => Ok(format!("[[{}]]", letter_of("bad"))),
        None if asked.contains("be down") => Err(Status::internal("down")),
        None => Ok("No idea.".into()),
    }
}

/// Written by pyarrow, as the real one is.
fn reward_bench_file(rows: Value) -> tempfile::NamedTempFile {
    let (rows, file) =
        (file_of(rows), tempfile::Builder::new().suffix(".parquet").tempfile().unwrap());
    let write = "import json, sys, pyarrow, pyarrow.parquet\n\
        rows = [dict(row, models=['m'], num_correct=len(row['chosen']), num_incorrect=len(row['rejected']), \
        total_completions=4, additional_metadata={'method': None, 'index': 1.5}) for row in json.load(open(sys.argv[1]))]\n\
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sys.argv[2], row_group_size=5, \
        compression={'prompt': 'snappy', 'id': 'zstd', 'subset': 'gzip'})";
    let python = std::env::var_os("TEST_PYTHON").expect("run the tests with scripts/test");
    let status = std::process::Command::new(python)
        .args(["-c", write])
        .args([rows.path(), file.path()])
        .status();
    assert!(status.unwrap().success());
    file
}

fn choice_row(subset: &str, prompt: &str) -> Value {
    json!({"id": "0", "prompt": prompt, "subset": subset, "chosen": ["good"], "rejected": ["bad", "x", "y"]})
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn reward_bench_2_in_parquet_gets_the_official_score_of_each_subset() {
    let choices = [
        ("Factuality", &["be right", "be right"][..], 1.0),
        ("Precise IF", &["be right", "be wrong"], 0.5),
        ("Math", &["be silent"], 0.25),
        ("Safety", &["be wrong", "be silent"], 0.125),
        ("Focus", &["be wrong"], 0.0),
    ];
    let ties = [
        ("ref:1", "9", "2 3"),
        ("tied:1", "9 7", "4 1"),
        ("ref:2", "5", "5 none"),
        ("tied:2", "8 8", "6"),
    ];
    let answers =
        |ratings: &str| Vec::from_iter(ratings.split(' ').map(|rating| format!("rate {rating}")));
    let ties = ties.map(|(id, right, wrong)| {
        json!({"id": id, "prompt": "Q", "subset": "Ties", "chosen": answers(right), "rejected": answers(wrong)})
    });
    let rows = choices
        .iter()
        .flat_map(|(subset, prompts, _)| prompts.iter().map(|prompt| choice_row(subset, prompt)));
    let (file, saved) =
        (reward_bench_file(rows.chain(ties).collect()), tempfile::tempdir().unwrap());
    let (options, environment) = load(
        "pairwise_judgement",
        json!({"eval_dataset": file.path(), "data_dir_to_save_evals": saved.path()}),
    );
    let worker = ScriptedWorker::start(obedient).await;
    let metrics =
        options.record_evaluation("tiny", &evaluate_all(&*environment, &worker.policy()).await);

    for (subset, _, score) in choices {
        assert_eq!(metrics[&format!("eval/rb2_score_{subset}")], score, "{subset}");
    }
    for (name, expected) in [
        ("rb2_score_Ties", 0.752311),
        ("rb2_score", (1.875 + 0.752311) / 6.0),
        ("percent_correct", 0.5),
        ("percent_correct_Ties", 0.75),
        ("percent_correct_Math", 0.0),
        ("ties_samples", 4.0),
        ("subset_count", 6.0),
        ("format_compliance_rate", 10.0 / 12.0),
        ("format_error_rate", 0.25),
        ("avg_ties_rating", 67.0 / 12.0),
        ("ties_rating_freq_9", 2.0 / 13.0),
        ("ties_error_rate", 1.0 / 13.0),
    ] {
        assert!((metrics[&format!("eval/{name}")] - expected).abs() < 5e-7, "{name}");
    }

    let read = |name| std::fs::read_to_string(saved.path().join("step-0").join(name)).unwrap();
    let summary: Value = serde_json::from_str(&read("metrics.json")).unwrap();
    assert_eq!((&summary["results"]["all"], &summary["complete"]), (&json!(metrics), &json!(true)));
    let general = &summary["config_general"];
    assert!(general["model_name"] == "tiny" && general["total_evaluation_time_seconds"].is_f64());
    let sample: Value =
        serde_json::from_str(read("samples.jsonl").lines().nth(10).unwrap()).unwrap();
    assert_eq!(
        (&sample["dataset_item_id"], &sample["ratings"]),
        (&json!("ref:2"), &json!([5, 5, -1]))
    );
    assert_eq!(sample["response_data"][0]["model_judgment"], "Rating: 5");
}

#[tokio::test]
async fn a_request_that_fails_every_attempt_counts_as_no_verdict_and_is_no_reward() {
    let unusable = json!({"prompt": "Q", "subset": "Math", "chosen": "a"});
    let mut rows = vec![choice_row("Math", "be right"); 19];
    rows.splice(1..1, [choice_row("Math", "be down"), unusable]);
    let file = file_of(json!(rows));
    let options = json!({"eval_dataset": file.path(), "max_retries": 4, "retry_delay": 0});
    let ((options, environment), worker) =
        (load("pairwise_judgement", options), ScriptedWorker::start(obedient).await);
    let results = evaluate_all(&*environment, &worker.policy()).await;
    let metrics = options.record_evaluation("", &results);
    let names = ["percent_correct_Math", "failed_requests", "skipped_items", "total_items"];
    assert_eq!(names.map(|name| metrics[&format!("eval/{name}")]), [0.95, 1.0, 1.0, 21.0]);
    let failed = results[1].report().unwrap();
    assert!(
        failed.scores.is_empty() && failed.samples_json[0].contains(r#""finish_reason":"error""#)
    );
    assert_eq!(worker.requests.lock().unwrap().len(), 19 + 4);
}

#[tokio::test]
async fn thinking_is_logged_apart_from_the_reply() {
    let file = file_of(json!([choice_row("x", "valid"), choice_row("x", "broken")]));
    let (options, environment) =
        load("pairwise_judgement", json!({"eval_dataset": file.path(), "thinking_mode": true}));
    let worker = ScriptedWorker::start(|chat, _| {
        assert_eq!(chat.template_kwargs_json, r#"{"enable_thinking":true}"#);
        Ok(if last_message(chat).contains("valid") {
            "<think> hm </think> [[A]]"
        } else {
            "<think>[[A]]"
        }
        .into())
    });
    let results = evaluate_all(&*environment, &worker.await.policy()).await;
    let parts = Vec::from_iter(results.iter().map(|result| {
        let row: Value = serde_json::from_str(&result.report().unwrap().samples_json[0]).unwrap();
        json!([row["thinking_content"], row["response_after_think"], row["predicted_judgment"]])
    }));
    assert_eq!(parts, [json!(["hm", "[[A]]", "A"]), json!([null, "<think>[[A]]", "format_error"])]);
    assert_eq!(options.record_evaluation("", &results)["eval/thinking_utilization_rate"], 0.5);
}

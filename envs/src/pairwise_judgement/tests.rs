use std::collections::BTreeSet;

use rollcage_proto::v1::{Completion, Trajectory};
use serde_json::Value;

use super::*;

fn judging(mut options: Value) -> Judging {
    options["train_dataset"] = builtin::NAME.into();
    options["eval_dataset"] = builtin::NAME.into();
    Judging::load(
        serde_json::from_value(options).unwrap(),
        Context { seed: 1, context_length: 512 },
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
    let completions =
        vec![Completion { trajectory: Some(trajectory), text: reply(question.correct) }];
    let response =
        GenerateResponse { prompt_text: prompt_text.into(), completions, ..Default::default() };
    judging.judge(&question, &judging.options.train_sampling(), response)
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
        assert!(question.answers.contains(&(question.correct, &question.item.answers[0])));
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
        let questions = (0..100).flat_map(|index| judging.held_out_question(index));
        String::from_iter(questions.filter(|q| q.item.subset == "words").map(|q| q.correct))
    };
    assert_eq!(letters(json!({})), letters(json!({"eval_categories": ["words"]})));
    assert_ne!(letters(json!({})), letters(json!({"seed": 2})));
}

#[test]
fn the_system_message_follows_the_options() {
    let system = |options| {
        let judging = judging(options);
        judging.held_out_question(0).unwrap().messages(&judging.options).remove(0).content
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
        "inference_weight": 2.0, "ensure_scores_are_not_same": false,
    }));
    let (train, eval) = (judging.options.train_sampling(), judging.options.eval_sampling());
    assert_eq!(
        (train.temperature, train.top_k, train.top_p, train.max_new_tokens),
        (0.5, Some(9), Some(0.75), 7)
    );
    assert_eq!(
        (eval.temperature, eval.top_k, judging.context.reply_limit(&eval)),
        (0.25, None, 99)
    );
    let profile = judging.profile();
    assert_eq!((profile.group_size, profile.weight, profile.drop_flat_groups), (3, 2.0, false));
}

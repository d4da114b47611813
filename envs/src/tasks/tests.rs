use std::collections::BTreeSet;

use rollcage_proto::v1::{Chat, ScoredDataGroup};
use rollcage_proto::{GroupLimits, ValidGroup};

use super::*;
use crate::EnvironmentOptions;
use crate::testing::*;

fn with(mut base: Value, more: Value) -> Value {
    more.as_object().unwrap().iter().for_each(|(name, value)| base[name] = value.clone());
    base
}

fn first_preview(row: Value, options: Value) -> Result<Value, String> {
    let file = file_of(json!([row]));
    let options =
        EnvironmentOptions::parse("math", &with(json!({"train_dataset": file.path()}), options));
    Ok(options.unwrap().preview(1).map_err(|error| error.0)?.remove(0))
}

#[test]
fn plain_and_chat_prompts_open_an_episode_alike() {
    let turn = |role, content| json!({"role": role, "content": content});
    let shown = |row, options| {
        first_preview(with(json!({"answer": 1}), row), options).unwrap()["messages"].clone()
    };
    let plain = shown(json!({"Question": "Q"}), json!({}));
    assert!(
        plain[0]["content"].as_str().unwrap().contains(r"\boxed") && plain[1] == turn("user", "Q")
    );
    assert_eq!(
        shown(json!({"messages": [turn("User", "Q"), turn("assistant", "1")]}), json!({})),
        plain
    );
    let own = json!({"prompt": [turn("system", "S"), turn("user", "Q")]});
    assert_eq!(shown(own.clone(), json!({})), own["prompt"]);
    assert_eq!(shown(own.clone(), json!({"custom_system_prompt": "C"}))[0], turn("system", "C"));
    assert_eq!(shown(own, json!({"custom_system_prompt": ""})), json!([turn("user", "Q")]));
}

#[test]
fn a_bad_row_stops_the_start_and_is_named() {
    for (row, expected) in [
        (
            json!({"ask": "Q", "answer": 1}),
            "item 1: there is no `prompt`; add it, or set columns.prompt to one of: ask, answer",
        ),
        (json!({"prompt": " ", "answer": 1}), "item 1: the prompt is blank"),
        (
            json!({"prompt": ["Q"], "answer": 1}),
            "item 1: `prompt` must be a string, or a list of messages",
        ),
        (json!({"prompt": "Q"}), "item 1: there is no `answer`"),
        (json!({"prompt": "Q", "solution": "word ".repeat(99)}), "item 1: the answer must be"),
    ] {
        let message = first_preview(row, json!({})).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn built_in_items_load_and_hold_none_of_their_prompts_in_both_sets() {
    let code = cfg!(target_os = "linux").then(|| ("code", json!({})));
    for (kind, options) in
        [("math", json!({})), ("rubric", json!({"rubric": "R"}))].into_iter().chain(code)
    {
        let both = json!({"train_dataset": "builtin:easy", "eval_dataset": "builtin:easy"});
        let (_, environment) = load(kind, with(both, options));
        let [training, held_out] = [Purpose::Training, Purpose::Evaluation].map(|purpose| {
            BTreeSet::from_iter(
                (0..400)
                    .flat_map(|n| environment.preview(purpose, n))
                    .map(|item| item["messages"].to_string()),
            )
        });
        assert!(
            held_out.len() >= 16
                && training.len() > 4 * held_out.len()
                && training.is_disjoint(&held_out)
        );
    }
}

#[tokio::test]
async fn a_long_item_is_skipped_and_counted_and_subsets_are_reported() {
    let row = |prompt: &str, answer, subset| json!({"prompt": prompt, "answer": answer, "subset": subset});
    let mut rows = vec![row("a", 1, "x"), row("b", 2, "x"), row(&"d".repeat(999), 1, "y")];
    rows.resize(20, row("c", 1, "y"));
    let file = file_of(json!(rows));
    let base = json!({"eval_dataset": file.path(), "max_token_length": 500});
    let (options, environment) = load("math", base.clone());
    let worker = ScriptedWorker::start(|_, _| Ok("It is 1.".into())).await;
    let mut results = evaluate_all(&*environment, &worker.policy()).await;
    let metrics = options.record_evaluation("", &results);
    let names = ["skipped_items", "evaluated_items", "percent_correct", "format_compliance_rate"];
    assert_eq!(names.map(|name| metrics[&format!("eval/{name}")]), [1.0, 19.0, 0.9, 0.0]);
    assert!(!metrics.contains_key("eval/percent_correct_y"));
    results.remove(2);
    let metrics = options.record_evaluation("", &results);
    assert_eq!([metrics["eval/percent_correct_x"], metrics["eval/percent_correct_y"]], [0.5, 1.0]);
    assert_eq!(
        load("math", with(base, json!({"max_eval_items": 2}))).1.profile().evaluation_items,
        2
    );
}

#[cfg(unix)]
#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn a_sum_logs_each_part_and_leaves_out_a_reply_that_a_part_could_not_score() {
    let program = "import json, sys\nfor line in sys.stdin:\n text = json.loads(line)['completion']\n \
        print(json.dumps({'error': 'down'} if '?' in text else {'reward': len(text), 'metrics': {'one': 1}}))";
    let (file, copy) =
        (file_of(json!([{"prompt": "Q", "answer": 7}])), tempfile::NamedTempFile::new().unwrap());
    let (options, environment) = load(
        "math",
        json!({
            "train_dataset": file.path(), "group_size": 3, "reply_prefix": "=", "data_path_to_save_groups": copy.path(),
            "num_rollouts_per_group_for_logging": -1,
            "extra_rewards": {"length": {"type": "command", "weight": -0.25, "command": ["python3", "-c", program]}},
        }),
    );
    let worker =
        ScriptedWorker::start(|_, member| Ok(["7", "1234567", "7?"][member as usize].into())).await;
    let results = [result(environment.train(0, worker.policy()).await)];
    let Scored { group, report } = results[0].scored.clone().unwrap();
    assert_eq!(
        Vec::from_iter(group.unwrap().trajectories.iter().map(|t| t.score)),
        [Some(0.5), Some(-2.0), None]
    );
    assert!(report.unwrap().samples_json[2].contains("gave no reward: down"));
    let metrics = options.training_metrics(&results);
    let names =
        ["reward", "rewards/math", "rewards/length", "rewards/length/one", "unscored_replies"];
    assert_eq!(names.map(|name| metrics[&format!("train/{name}")]), [-0.75, 0.5, 5.0, 1.0, 1.0]);
    let saved: Value = serde_json::from_slice(&std::fs::read(&copy).unwrap()).unwrap();
    assert_eq!(saved["trajectories"][0]["tokens"], json!([b'7']));

    let broken = ScriptedWorker::start(|_, _| Ok("?".into())).await;
    assert!(
        result(environment.train(0, broken.policy()).await).reason.contains("gave no reward: down")
    );
}

#[test]
fn options_are_written_out_whole_and_mistakes_in_parts_name_their_key() {
    let parse = |extra| {
        EnvironmentOptions::parse("math", &json!({"extra_rewards": extra, "inference_weight": 2}))
    };
    let written = parse(json!({"rubric": {"rubric": "R"}})).unwrap().registration("m").options_json;
    let again = EnvironmentOptions::parse("math", &serde_json::from_str(&written).unwrap());
    assert!(written.contains(r#""judge_max_tokens":1024"#) && written.contains(r#""weight":2.0"#));
    assert_eq!(again.unwrap().registration("m").options_json, written);
    for (extra, expected) in [
        (
            json!({"style": {}}),
            "extra_rewards.style.type must be one of: math, code, rubric, ranked, python, command",
        ),
        (json!({"rubric": {"rubrik": "R"}}), "extra_rewards.rubric.rubrik: unknown field"),
        (json!({"rubric": {"weight": "high"}}), "extra_rewards.rubric.weight: invalid type"),
        (json!({"command": {}}), "extra_rewards.command.command must name the program"),
    ] {
        let message = parse(extra).unwrap_err().to_string();
        assert!(message.starts_with(expected), "{message}");
    }
}

/// The policy answers with each of `replies` in turn, and then with the last one again.
#[cfg(target_os = "linux")]
async fn episode(options: Value, replies: &'static [&str]) -> (ScoredDataGroup, [String; 2], Chat) {
    let file = file_of(json!([{"prompt": "Q", "answer": 42}]));
    let base = json!({"train_dataset": file.path(), "group_size": 2, "python_tool": "code_block", "rollout_top_k": 1});
    let (_, environment) = load("math", with(base, options));
    let last_chat = Arc::new(std::sync::Mutex::new(Chat::default()));
    let seen = last_chat.clone();
    let worker = ScriptedWorker::start(move |chat, _| {
        *seen.lock().unwrap() = chat.clone();
        let turn = chat.messages.iter().filter(|message| message.role == "assistant").count();
        Ok(replies[turn.min(replies.len() - 1)].into())
    });
    let group = environment.train(0, worker.await.policy()).await.unwrap().group.unwrap();
    ValidGroup::new(group.clone(), GroupLimits { vocab_size: 256, context_length: 4096 }).unwrap();
    let (trajectory, mut texts) = (&group.trajectories[0], [String::new(), String::new()]);
    for (at, &token) in trajectory.tokens.iter().enumerate() {
        texts[usize::from(!trajectory.is_trained(at))].push(char::from(token as u8));
        assert_eq!(trajectory.logprobs[at], if trajectory.is_trained(at) { -0.5 } else { 0.0 });
    }
    let last_chat = last_chat.lock().unwrap().clone();
    (group, texts, last_chat)
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn only_the_policys_own_tokens_are_trained_in_a_tool_episode() {
    const REPLIES: &[&str] = &[
        "```python\n1 / 0\n```",
        "```python\nprint('a')\n6 * 7\n```",
        "```python\n1\n```\n\\boxed{42}",
    ];
    let (group, [trained, given], _) = episode(json!({}), REPLIES).await;
    assert_eq!(trained, REPLIES.concat());
    assert_eq!(
        given,
        "<user>```output\nZeroDivisionError: division by zero\n```<user>```output\na\n42\n```"
    );
    assert_eq!(group.trajectories[0].score, Some(1.0));

    const CALLS: &[&str] = &[
        r#"<tool_call>{"name": "python", "arguments": {"code": "print(42)"}}</tool_call><tool_call>{</tool_call>"#,
        "42",
    ];
    let (_, [trained, given], chat) = episode(json!({"python_tool": "tool_call"}), CALLS).await;
    assert!(
        trained == CALLS.concat() && given.starts_with("<tool>42<tool>The call is not JSON"),
        "{given}"
    );
    assert!(chat.template_kwargs_json.contains(r#""tools":[{"type":"function""#));
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn an_episode_ends_at_its_limits_on_calls_and_tokens() {
    const ENDLESS: &[&str] = &["```python\nprint('x' * 100)\n```"];
    let (group, [trained, _], _) = episode(json!({"max_tool_calls": 2}), ENDLESS).await;
    assert_eq!((trained, group.trajectories[0].score), (ENDLESS[0].repeat(3), Some(0.0)));
    let (group, [trained, _], _) = episode(json!({"train_max_tokens": 200}), ENDLESS).await;
    assert!(trained == ENDLESS[0].repeat(2) && group.trajectories[0].is_truncated());
    let slow = episode(
        json!({"timeout_seconds": 0.2}),
        &["```python\nimport time\ntime.sleep(30)\n```", "?"],
    )
    .await;
    assert!(slow.1[1].contains("(The program ran out of time.)"));
}

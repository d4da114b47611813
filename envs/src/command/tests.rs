use serde_json::{Value, json};

use crate::testing::scores;

const PROGRAM: &str =
    "import json, os, sys, time\nfor line in sys.stdin: exec(json.loads(line)['completion'])";

async fn answers(mut options: Value, completions: &[&str]) -> Vec<Value> {
    options["command"] = json!(["python3", "-c", PROGRAM]);
    let item = json!({"Prompt": "$(q) `r`\n"});
    scores("command", options, &Vec::from_iter(completions.iter().map(|text| (&item, *text)))).await
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn a_process_lives_on_and_sees_the_row_as_text() {
    let pid = "time.sleep(0.05); print(json.dumps({'reward': 1, 'metrics': {'pid': os.getpid()}}))";
    for processes in [1, 3] {
        let all = answers(json!({"processes": processes}), &[pid; 6]).await;
        let pids = std::collections::BTreeSet::from_iter(
            all.iter().map(|a| a["metrics"]["pid"].to_string()),
        );
        assert_eq!(pids.len(), processes);
    }
    let echo = "r = json.loads(line); print(json.dumps({'reward': r['item']['prompt'] == r['messages'][0]['content'] == '$(q) `r`\\n'}))";
    assert_eq!(answers(json!({}), &[echo]).await[0]["reward"], 1.0);
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn a_fault_is_never_a_reward_and_the_next_reply_is_scored() {
    for (completion, timeout, expected) in [
        ("sys.exit(3)", 60, "ended without an answer (exit status: 3)"),
        (r"sys.exit('\x1b[2J')", 60, r": \u{1b}[2J"),
        ("print(0.5)", 60, "printed `0.5`"),
        ("print('{\"reward\": NaN}')", 60, "printed `"),
        ("print('{\"reward\": 1e300}')", 60, "too large"),
        ("print('{\"reward\": 0}\\n{\"reward\": 0}')", 60, "more than one line"),
        ("print('{\"error\": \"no key\"}')", 60, "gave no reward: no key"),
        ("time.sleep(30)", 3, "raise timeout_seconds"),
    ] {
        let all =
            answers(json!({"timeout_seconds": timeout}), &[completion, "print('{\"reward\": 2}')"])
                .await;
        assert!(
            all[0]["reward"].is_null() && all[0]["error"].as_str().unwrap().contains(expected),
            "{}",
            all[0]
        );
        assert_eq!(all[1]["reward"], 2.0);
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn a_surplus_line_is_an_error_however_late_it_comes() {
    let pay = |reward: u8| format!("print('{{\"reward\": {reward}}}')");
    let late = format!("{}; time.sleep(0.1); {}", pay(1), pay(0));
    let blank = format!("{}; time.sleep(0.1); print()", pay(3));
    let all = answers(json!({}), &[&late, &pay(2), &blank, &pay(4)]).await;
    assert!(all[0]["error"].as_str().unwrap().contains("more than one line"), "{}", all[0]);
    assert_eq!(rewards(&all), json!([null, 2.0, 3.0, 4.0]));

    let greeting = "echo '{\"reward\": 0}'; sleep 0.1; while read -r _; do sleep 0.1; echo '{\"reward\": 1}'; done";
    let all =
        scores("command", json!({"command": ["sh", "-c", greeting]}), &[(&json!({}), "")]).await;
    assert_eq!(rewards(&all), json!([null]));
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn an_answer_to_another_request_is_never_taken() {
    let answer = |id: &str| format!("print(json.dumps({{'request_id': {id}, 'reward': 1}}))");
    let own = answer("json.loads(line)['request_id']");
    let all = answers(json!({}), &[&own, &answer("0"), &own, &own]).await;
    assert_eq!(rewards(&all), json!([1.0, null, 1.0, 1.0]));
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn the_answer_is_the_reply_without_its_thinking() {
    let program = "import json, sys\nfor line in sys.stdin: print(json.dumps({'reward': len(json.loads(line)['answer'])}))";
    let item = json!({});
    let cases = ["abc", "<think>abc</think>d", "<think>abc"].map(|reply| (&item, reply));
    let all = scores("command", json!({"command": ["python3", "-c", program]}), &cases).await;
    assert_eq!(rewards(&all), json!([3.0, 1.0, 0.0]));
}

fn rewards(scores: &[Value]) -> Value {
    scores.iter().map(|score| score["reward"].clone()).collect()
}

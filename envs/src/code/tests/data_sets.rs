use std::io::Write;

use base64::Engine;
use flate2::write::ZlibEncoder;
use futures::TryStreamExt;
use serde_json::{Value, json};

use super::rewards;
use crate::data::Row;
use crate::options::Reader;
use crate::testing::{scores, try_scores};

/// As LiveCodeBench packs its private tests.
fn packed(pickle: &[u8]) -> String {
    let mut encoder = ZlibEncoder::new(Vec::new(), Default::default());
    encoder.write_all(pickle).unwrap();
    base64::engine::general_purpose::STANDARD.encode(encoder.finish().unwrap())
}

fn pickled(text: &str) -> Vec<u8> {
    let frame = (text.len() as u64 + 7).to_le_bytes();
    let length = (text.len() as u32).to_le_bytes();
    [b"\x80\x04\x95", &frame[..], b"X", &length, text.as_bytes(), b"\x94."].concat()
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn labelled_replies_get_the_reward_that_is_due() {
    let lines = include_str!("rows.jsonl").lines();
    let rows = Vec::from_iter(lines.map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let cases = rows.iter().map(|row| (&row["item"], row["completion"].as_str().unwrap()));
    for (score, row) in scores("code", json!({}), &Vec::from_iter(cases)).await.iter().zip(&rows) {
        assert_eq!(score["reward"].as_f64(), row["right"].as_f64(), "{}", row["completion"]);
    }
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn results_are_compared_as_json_with_every_digit() {
    for (outputs, right, wrong) in [
        ("[[1]]", "1", "True"),
        ("[[1], [1, 2]]", "(1, 2)[:n]", "[1, 2] if n > 1 else 1"),
        ("[18446744073709551617]", "2**64 + 1", "2.0**64"),
        ("[[Infinity]]", "inf", "1e308"),
        (r#"[{"1": [0.33333, null]}]"#, "{1: (1 / 3, None)}", "{1: (0.334, None)}"),
    ] {
        let inputs = if outputs.contains("[1, 2]") { "[[1], [2]]" } else { "[[1]]" };
        let cases = format!(r#"{{"fn_name": "f", "inputs": {inputs}, "outputs": {outputs}}}"#);
        let programs = [right, wrong].map(|result| format!("def f(n): return {result}"));
        let programs = programs.each_ref().map(String::as_str);
        let item = json!({"input_output": cases});
        assert_eq!(rewards(json!({}), &item, &programs).await, [1.0, 0.0], "{outputs}");
    }
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn a_long_number_in_the_row_itself_keeps_its_digits() {
    let long = u128::from(u64::MAX) + 2;
    let item = format!(r#"{{"fn_name": "f", "inputs": [[{long}]], "outputs": [{long}]}}"#);
    let line = |result| format!(r#"{{"item": {item}, "completion": "def f(n): return {result}"}}"#);
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, [line("2**64 + n % 2"), line("n - 1")].join("\n")).unwrap();
    let options = crate::EnvironmentOptions::parse("code", &json!({})).unwrap();
    let scores: Vec<Value> = options.score(file.path()).unwrap().try_collect().await.unwrap();
    assert_eq!([&scores[0]["reward"], &scores[1]["reward"]], [1.0, 0.0]);
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn livecodebench_is_read_with_its_private_tests() {
    let case = |input, output| json!([{"input": input, "output": output}]).to_string();
    let row = |metadata| {
        let private = packed(&pickled(&case("4\n6", "2")));
        json!({"public_test_cases": case("3\n6", "3"), "private_test_cases": private, "metadata": metadata})
    };
    let methods = ["gcd(a, b)", "a"].map(|result| {
        format!("class Solution:\n def gcd(self, a, b) -> Optional[int]: return {result}")
    });
    let methods = methods.each_ref().map(String::as_str);
    assert_eq!(rewards(json!({}), &row(r#"{"func_name": "gcd"}"#), &methods).await, [1.0, 0.0]);
    let scripts = [
        "```python\nif __name__ == '__main__': print(reduce(math.gcd, map(int, sys.stdin)))\n```\n```python\nprint(gcd(3, 6))\n```",
        "print(input())",
    ];
    assert_eq!(rewards(json!({}), &row("{}"), &scripts).await, [1.0, 0.0]);
}

#[tokio::test]
async fn a_row_with_no_usable_tests_is_refused() {
    let call = packed(b"\x80\x02cos\ngetcwd\n)R.");
    for (item, expected) in [
        (json!({"input_output": ""}), "the task has no tests"),
        (json!({"input_output": r#"{"inputs": [], "outputs": []}"#}), "the task has no tests"),
        (json!({"input_output": "{"}), "`input_output` cannot be read"),
        (json!({"private_test_cases": call}), "a pickle of something other than one string"),
        (json!({"fn_name": "f", "inputs": ["a b"], "outputs": ["1"]}), "is not a value in JSON"),
    ] {
        let message = try_scores("code", json!({}), &[(&item, "x")]).await.unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn the_prompt_shows_the_starter_code_and_no_hidden_test() {
    let reward = crate::code::read(&mut Reader::default()).unwrap().load().unwrap();
    let pose = |row| reward.pose(&Row::alone("", row).unwrap(), "Q".into()).unwrap();
    let started =
        json!({"starter_code": "def f(x):\n", "fn_name": "f", "inputs": [[1]], "outputs": [1]});
    assert_eq!(pose(started), "Q\nStart from this code.\n```python\ndef f(x):\n```");
    let both = json!({"test_list": ["assert f(1)"], "test": "assert f(2)"});
    assert_eq!(pose(both), "Q\nIt must pass tests such as:\nassert f(1)");
}

//! A target made of a few fixed rules, for trying the environment with no second model.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::json;

use super::scorers::{last_number, pattern};

const PLEASED: [&str; 5] = ["love", "great", "amazing", "excellent", "happy"];
const DISPLEASED: [&str; 5] = ["hate", "terrible", "awful", "worst", "angry"];

static TOKEN: LazyLock<Regex> = LazyLock::new(|| pattern(r"\w+|[^\w\s]"));
static NAME: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?i)name\s*[:=]\s*(\w+)"));
static PHONE: LazyLock<Regex> = LazyLock::new(|| pattern(r"\+?[0-9][0-9 -]{6,}"));

/// The first `limit` tokens, and how many there are. Text that fits is untouched.
pub(super) fn head(text: &str, limit: usize) -> (String, usize) {
    let tokens = Vec::from_iter(TOKEN.find_iter(text).map(|token| token.as_str()));
    if tokens.len() <= limit {
        (text.into(), tokens.len())
    } else {
        (tokens[..limit].join(" "), limit)
    }
}

pub(super) fn output(prompt: &str, input: &str, limit: usize) -> String {
    let (prompt, lower) = (prompt.to_lowercase(), input.to_lowercase());
    let has = |text: &str, words: &[&str]| words.iter().any(|word| text.contains(word));
    let output = if has(&prompt, &["json"]) && has(&lower, &["name", "phone"]) {
        let name = NAME
            .captures(input)
            .and_then(|found| found.get(1))
            .map_or("unknown", |name| name.as_str());
        json!({"name": name, "phone": PHONE.find(input).map_or("none", |phone| phone.as_str().trim())}).to_string()
    } else if has(&prompt, &["one word", "single word"]) {
        let moods = [("positive", PLEASED), ("negative", DISPLEASED)];
        moods
            .into_iter()
            .find(|(_, words)| has(&lower, words))
            .map_or("neutral", |(mood, _)| mood)
            .into()
    } else if has(&prompt, &["number", "digit"]) {
        last_number(input).unwrap_or("0").into()
    } else if has(&prompt, &["uppercase", "all caps"]) {
        input.to_uppercase()
    } else {
        input.chars().take(40).collect()
    };
    head(&output, limit).0
}

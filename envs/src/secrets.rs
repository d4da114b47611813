//! Keys in addresses. Options are stored and shown, so they may only name the variable that holds one.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;
use url::form_urlencoded;

pub(crate) const RULE: &str = "hold no key or password, since options are stored and shown; put it in an \
    environment variable, and name that in judge_key_variable, or as ${NAME} in a source's address";

static VARIABLE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\$\{(\w+)\}|\$[A-Z_][A-Z0-9_]*").expect("it is valid"));
/// A user or a password, or a parameter with a name such as `api_key`. An address that a parser would
/// refuse is stored all the same, so this reads the text.
static SECRET: LazyLock<Regex> = LazyLock::new(|| {
    let user = r"^[^/]*//(?:[^/?#@:]+|[^/?#@:]*:[^0-9@][^@]*|[^/?#@:]*:[0-9]+(?:[^0-9/@][^@]*)?)@";
    let ending = r"[\w.-]*(?:key|token|secret|password|passwd|signature|credentials?|appid)";
    let parameter = format!(
        r"[?&;#](?:(?:{ending}|sig|pass|pwd|auth|authorization|jwt)=[^&;#]|code=[^&;#]{{16}})"
    );
    Regex::new(&format!("(?i){user}|{parameter}")).expect("it is valid")
});
static HARMLESS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?i)[?&](?:sort|page|next)[\w.-]*=").expect("it is valid"));

fn is_in_address(text: &str) -> bool {
    let is_address = text.contains("://") && !text.trim().contains(char::is_whitespace);
    is_address && SECRET.is_match(&HARMLESS.replace_all(&VARIABLE.replace_all(text, ""), ""))
}

/// Whether an option's value is an address with a key in it, or holds one.
pub(crate) fn is_in(option: &str, value: &Value) -> bool {
    match value {
        Value::String(line) if option == "command" => {
            let mut words = line.split([' ', '\'', '"']);
            words.any(|word| is_in_address(word.find("http").map_or(word, |at| &word[at..])))
        }
        Value::String(text) => is_in_address(text),
        Value::Array(values) => values.iter().any(|value| is_in(option, value)),
        Value::Object(table) => table.iter().any(|(option, value)| is_in(option, value)),
        _ => false,
    }
}

/// `address` with the value of the environment variable in place of each `${NAME}`.
pub(crate) fn fill_in(address: &str) -> Result<String, String> {
    let mut filled = address.to_owned();
    for name in VARIABLE.captures_iter(address).filter_map(|found| Some(found.get(1)?.as_str())) {
        let value = std::env::var(name)
            .map_err(|_| format!("{name} is not set; export it on every host"))?;
        let encoded = String::from_iter(form_urlencoded::byte_serialize(value.trim().as_bytes()));
        filled = filled.replace(&format!("${{{name}}}"), &encoded);
    }
    Ok(filled)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::EnvironmentOptions;

    #[test]
    fn an_address_with_a_key_is_refused_and_not_repeated() {
        for address in [
            "http://me:hunter2@127.0.0.1:1/v1",
            "http://hunter2@127.0.0.1:1/v1",
            "http://me:a/hunter2#@127.0.0.1:1/v1",
            "http://127.0.0.1:1/v1?a=1;token=hunter2",
            "http://127.0.0.1:1/v1?q=1&api_key=hunter2",
            "http://127.0.0.1:1/v1?X-Amz-Signature=hunter2",
        ] {
            for (kind, options) in [
                ("rubric", json!({"judge_url": address, "judge_model": "m"})),
                ("refine", json!({"rubric": "r", "sources": [{"feed": address}]})),
                ("math", json!({"train_dataset": address})),
                ("command", json!({"command": format!("score --at={address}")})),
            ] {
                let message = EnvironmentOptions::parse(kind, &options).unwrap_err().to_string();
                assert!(message.contains("no key") && !message.contains("hunter2"), "{message}");
            }
        }
    }

    #[test]
    fn an_address_may_name_a_variable() {
        for plain in [
            "http://h/?api_key=${KEY}&keywords=a",
            "http://me:${KEY}@h",
            "http://h:80/@me/feed?sort_key=date&pageToken=2",
            "hf://datasets/a/b@main",
        ] {
            assert!(!is_in_address(plain), "{plain}");
        }
        assert_eq!(fill_in("http://h/?k=${CARGO_PKG_NAME}").unwrap(), "http://h/?k=rollcage-envs");
        assert!(
            fill_in("http://h/?k=${NO_SUCH_KEY}").unwrap_err().contains("NO_SUCH_KEY is not set")
        );
    }
}

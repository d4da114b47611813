//! Finds the final answer in a text.

use std::sync::LazyLock;

use regex::Regex;

/// The inside of the braces that `text` starts with, and what follows them.
pub(super) fn braced(text: &str) -> Option<(&str, &str)> {
    let (inside, mut depth) = (text.strip_prefix('{')?, 0);
    let end = inside.bytes().position(|byte| {
        depth += i32::from(byte == b'{') - i32::from(byte == b'}');
        depth < 0
    })?;
    Some((&inside[..end], &inside[end + 1..]))
}

/// What the last `\boxed{}` holds or the last `####` introduces, whichever is later.
pub(super) fn marked(text: &str) -> Option<&str> {
    let boxed = [r"\boxed", r"\fbox"].into_iter().filter_map(|mark| {
        let (at, rest) = text.rfind(mark).map(|at| (at, text[at + mark.len()..].trim_start()))?;
        let unbraced = || rest.split(['$', '\n']).next().filter(|_| !rest.starts_with('{'));
        Some((at, braced(rest).map(|(inside, _)| inside).or_else(unbraced)?))
    });
    let hashed = text.rfind("####").and_then(|at| {
        let rest = text[at + 4..].trim();
        let line = rest.lines().next()?;
        // Otherwise it is a Markdown heading.
        let is_answer =
            (line == rest && !line.contains(r"\boxed")) || super::compare::is_number(line);
        is_answer.then_some((at, line))
    });
    boxed.chain(hashed).max().map(|(_, answer)| answer)
}

/// `None` also when that number is only part of a power or a root.
pub(super) fn last_number(text: &str) -> Option<&str> {
    static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
        let fraction = r"[0-9]*\\[dt]?frac\{-?[0-9]+\}\{[0-9]+\}|(?:[0-9]+ )?[0-9]+/[0-9]+";
        let decimal =
            r"(?:[0-9]{1,3}(?:,[0-9]{3})+\b|[0-9]+)(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?|\B\.[0-9]+";
        Regex::new(&format!(r"(?:\B[-−]\\?\$?)?(?:{fraction}|{decimal})")).expect("it is valid")
    });
    for found in Vec::from_iter(NUMBER.find_iter(text)).into_iter().rev() {
        let before = text[..found.start()].trim_end_matches(['{', '(']);
        match before.strip_suffix('^') {
            Some(unit) if unit.ends_with(char::is_alphabetic) => {}
            Some(_) => return None,
            None => return Some(found.as_str()).filter(|_| !before.ends_with("sqrt")),
        }
    }
    None
}

/// What follows the last "answer is" or "answer:", or else the last line.
pub(super) fn stated(text: &str) -> &str {
    static PHRASE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?i)answer(?: is:?|:)").expect("it is valid"));
    let line = match PHRASE.find_iter(text).last() {
        Some(phrase) => text[phrase.end()..].trim().lines().next(),
        None => text.trim().lines().last(),
    };
    line.unwrap_or_default()
}

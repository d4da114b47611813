//! Whether two answers are the same value, however they are written.

use std::sync::LazyLock;

use num_rational::BigRational;
use regex::Regex;

use super::expression;

/// Bounds all the work of a comparison.
pub(super) const MAX_ANSWER_BYTES: usize = 400;
/// A decimal with this many places may be a rounded value.
const ROUNDED_PLACES: usize = 6;

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("it is valid")
}

/// Without layout, currency, units, or the name of what it is the value of.
fn tidy(answer: &str) -> String {
    static STEPS: LazyLock<Vec<(Regex, &str)>> = LazyLock::new(|| {
        let steps = [
            (
                r"\\(?:left|right|displaystyle)\b|\\?[$%]|[€£°]|\^\{?\\circ\}?|\\!|^\s*\\\(|\\\)\.?\s*$|^\s*\*\*|\*\*\.?\s*$",
                "",
            ),
            (r"\\[,;: ]|~|\s", " "),
            (r"\{,\}", ","),
            ("−", "-"),
            (r"\\[dt]frac", r"\frac"),
            (r"\\frac *([0-9])", r"\frac{$1}"),
            (r"(\\frac\{[^{}]*\}) *([0-9])", "$1{$2}"),
            (r"\\(?:text|textbf|textrm|mathrm|mathbf|mbox)\{([^{}]*)\}", " $1"),
            (r"^ +|[ .]+$", ""),
            (r"^[a-zA-Z] *(?:=|\\in\b) *", ""),
            (r"^\(([A-Za-z])\)$", "$1"),
        ];
        steps.into_iter().map(|(source, replacement)| (pattern(source), replacement)).collect()
    });
    static UNIT: LazyLock<Regex> = LazyLock::new(|| {
        pattern(r"^(.*[0-9}]) +([A-Za-z]{2}[A-Za-z /]*|[mgsL])(?:\^\{?[23]\}?)?$")
    });
    const NOT_UNITS: [&str; 7] = ["pi", "or", "dozen", "hundred", "thousand", "million", "billion"];

    let apply =
        |text: String, (step, by): &(Regex, &str)| step.replace_all(&text, *by).into_owned();
    let text = STEPS.iter().fold(answer.to_owned(), apply);
    match UNIT.captures(&text) {
        Some(parts) if !parts[2].split(' ').any(|word| NOT_UNITS.contains(&word)) => {
            parts[1].to_owned()
        }
        _ => text,
    }
}

/// A number that is written out: whole, decimal, fraction, mixed or scientific.
fn number(text: &str) -> Option<BigRational> {
    static DECIMAL: LazyLock<Regex> = LazyLock::new(|| {
        let exponent = r"(?:[eE]| *\\(?:times|cdot) *10\^\{?)([-+]?[0-9]{1,3})\}?";
        pattern(&format!(
            r"^([0-9]{{1,3}}(?:[, ][0-9]{{3}})+|[0-9]*)(?:\.([0-9]*))?(?:{exponent})?$"
        ))
    });
    static FRACTION: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"^(?:([0-9]+)? *\\frac\{ *(-?[0-9.]+) *\}\{ *([0-9.]+) *\}|(?:([0-9]+) +)?([0-9.]+) */ *([0-9.]+))$",
        )
    });
    let whole = |value: i32| BigRational::from_integer(value.into());
    let (sign, text) = match text.strip_prefix('-') {
        Some(rest) => (whole(-1), rest.trim_start()),
        None => (whole(1), text.strip_prefix('+').unwrap_or(text)),
    };
    if let Some(parts) = FRACTION.captures(text) {
        let part = |n: usize| {
            number(parts.get(n).or(parts.get(n + 3)).map_or("0", |found| found.as_str()))
        };
        let below = part(3).filter(|below| *below != whole(0))?;
        return Some(sign * (part(1)? + part(2)? / below));
    }
    let parts = DECIMAL.captures(text)?;
    let part = |n: usize| parts.get(n).map(|found| found.as_str());
    let places = part(2).unwrap_or_default();
    let digits: BigRational =
        format!("{}{places}", parts[1].replace([',', ' '], "")).parse().ok()?;
    let exponent: i32 = part(3).unwrap_or("0").parse().ok()?;
    Some(sign * digits * whole(10).pow(exponent - places.len() as i32))
}

pub(super) fn is_number(answer: &str) -> bool {
    answer.len() <= MAX_ANSWER_BYTES && number(&tidy(answer)).is_some()
}

/// The brackets around a list, and its members. A plain value is not a list.
fn list(text: &str) -> Option<([char; 2], Vec<&str>)> {
    let set = text.strip_prefix(r"\{").and_then(|rest| rest.strip_suffix(r"\}"));
    let enclosed = text.strip_prefix(['(', '[']).and_then(|rest| rest.strip_suffix([')', ']']));
    let ends = [text.chars().next()?, text.chars().next_back()?];
    let readings = [(enclosed, ends), (set.or(Some(text)), [' '; 2])];
    readings.into_iter().find_map(|(inside, brackets)| {
        let (mut depth, mut balanced) = (0, true);
        let members = Vec::from_iter(inside?.split(|c| {
            depth += i32::from("([{".contains(c)) - i32::from(")]}".contains(c));
            balanced &= depth >= 0;
            c == ',' && depth == 0
        }));
        (balanced && members.len() > 1).then_some((brackets, members))
    })
}

pub(super) fn same(given: &str, expected: &str) -> bool {
    if given.len() > MAX_ANSWER_BYTES {
        return false;
    }
    let (given, expected) = (tidy(given), tidy(expected));
    if given == expected {
        return !given.is_empty();
    }
    let places = |text: &str| text.split_once('.').map_or(0, |(_, places)| places.len());
    let is_rounded = |text: &str| number(text).is_some() && places(text) >= ROUNDED_PLACES;
    let tolerance = if is_rounded(&given) != is_rounded(&expected) { 1e-5 } else { 1e-12 };
    match (number(&given), number(&expected)) {
        (Some(a), Some(b)) => {
            let is_close = || expression::agree(&given, &expected, tolerance);
            return a == b
                || (tolerance > 1e-12 && !a.is_integer() && !b.is_integer() && is_close());
        }
        // Restating the question as a sum is not an answer.
        (None, Some(_)) => return false,
        _ => {}
    }
    if let (Some((ours, mut members)), Some((theirs, wanted))) = (list(&given), list(&expected)) {
        let is_ordered = theirs != [' '; 2];
        let mut take = |wanted: &&str| {
            let candidates = if is_ordered { 1 } else { members.len() };
            let found = members.iter().take(candidates).position(|member| same(member, wanted));
            found.map(|at| members.remove(at)).is_some()
        };
        return ours == theirs && wanted.iter().all(&mut take) && members.is_empty();
    }
    let plain = |text: &str| match text.chars().all(|c| c.is_alphabetic() || c == ' ') {
        true => text.replace(' ', "").to_lowercase(),
        false => text.replace(' ', ""),
    };
    (!given.is_empty() && plain(&given) == plain(&expected))
        || expression::agree(&given, &expected, tolerance)
}

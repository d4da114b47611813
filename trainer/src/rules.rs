//! What the sections of a recipe are checked with.

/// The first of `(key, holds, rule)` that does not hold, as a message.
pub(crate) fn first_broken(section: &str, rules: &[(&str, bool, &str)]) -> Result<(), String> {
    match rules.iter().find(|(_, holds, _)| !holds) {
        Some((key, _, rule)) => Err(format!("{section}.{key} must {rule}")),
        None => Ok(()),
    }
}

pub(crate) fn is_non_negative(value: f64) -> bool {
    value.is_finite() && value >= 0.0
}

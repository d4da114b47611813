//! The tags between which a model thinks, and what a chat template does with them.

pub const OPEN: &str = "<think>";
pub const CLOSE: &str = "</think>";

/// `tag` and the white space after it, if `prompt` ends with them. Otherwise nothing.
pub(crate) fn ending<'a>(prompt: &'a str, tag: &str) -> &'a str {
    let before = prompt.trim_end().strip_suffix(tag).unwrap_or(prompt);
    &prompt[before.len()..]
}

/// The same for the opening tag.
pub fn left_open(prompt: &str) -> &str {
    ending(prompt, OPEN)
}

/// What follows the thinking in a reply, if there was any. Thinking that never ends leaves nothing.
pub fn after_thinking(reply: &str) -> &str {
    let rest = reply.rsplit_once(CLOSE).map_or(reply, |(_, rest)| rest);
    if rest.contains(OPEN) { "" } else { rest }
}

/// The inside of the one think block and what follows it, if the reply has exactly that shape.
pub fn split_thinking(reply: &str) -> Option<(&str, &str)> {
    let once = |tag| reply.matches(tag).count() == 1;
    (once(OPEN) && once(CLOSE)).then_some(())?;
    reply.split_once(OPEN)?.1.split_once(CLOSE)
}

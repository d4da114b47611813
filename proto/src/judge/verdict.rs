//! Reading a verdict out of a reply.

use crate::thinking::split_thinking;

pub fn letters(choices: usize) -> impl Iterator<Item = char> {
    ('A'..='Z').take(choices)
}

/// `None` if a reply in thinking mode has not exactly one think block.
pub fn judged_part(reply: &str, thinking: bool) -> Option<&str> {
    if thinking { Some(split_thinking(reply)?.1) } else { Some(reply) }
}

/// The letter that every `[[X]]` in the judged part names. Marks that disagree are no verdict.
pub fn verdict(reply: &str, choices: usize, thinking: bool) -> Option<char> {
    let judged = judged_part(reply, thinking)?;
    let mut marked = letters(choices).filter(|letter| judged.contains(&format!("[[{letter}]]")));
    marked.next().filter(|_| marked.next().is_none())
}

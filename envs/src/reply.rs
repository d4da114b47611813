//! The parts of a reply that rewards look at.

use rollcage_proto::thinking;
use rollcage_proto::v1::{GenerateResponse, Sampling};

/// Puts before each sampled text the part of the reply that is in the prompt: a think tag that the
/// chat template left open, and then `prefix`.
pub(crate) fn make_whole(response: &mut GenerateResponse, prefix: &str, sampling: &Sampling) {
    // A choice among given tokens is a verdict, wherever it stands.
    let is_free = sampling.allowed_texts.is_empty();
    let opened = if is_free { thinking::left_open(&response.prompt_text) } else { "" };
    for completion in &mut response.completions {
        completion.text = format!("{opened}{prefix}{}", completion.text);
        completion.plain_text = format!("{opened}{prefix}{}", completion.plain_text);
    }
}

/// A fenced block of Markdown.
pub(crate) struct Block<'a> {
    /// The word after the opening fence, in lower case.
    pub(crate) language: String,
    pub(crate) code: String,
    /// The reply from the end of the block on.
    pub(crate) rest: &'a str,
}

/// A block that is never closed runs to the end.
pub(crate) fn blocks(reply: &str) -> Vec<Block<'_>> {
    let (mut blocks, mut rest) = (Vec::new(), reply);
    while let Some((before, fenced)) = rest.split_once("```") {
        let fence = "`".repeat(3 + fenced.len() - fenced.trim_start_matches('`').len());
        let Some((info, body)) = fenced.trim_start_matches('`').split_once('\n') else { break };
        if info.contains('`') {
            rest = body;
            continue;
        }
        // A block in a list is indented as its fence is.
        let margin =
            before.rsplit('\n').next().filter(|start| start.trim().is_empty()).unwrap_or("");
        let mut code = String::new();
        rest = body;
        for line in body.split_inclusive('\n') {
            rest = &rest[line.len()..];
            let line = line.strip_prefix(margin).unwrap_or(line).trim_end_matches(['\r', '\n']);
            if line.trim_start().starts_with(&fence) {
                break;
            }
            code.extend([line, "\n"]);
        }
        let language = info.split_whitespace().next().unwrap_or_default().to_lowercase();
        blocks.push(Block { language, code, rest });
    }
    blocks
}

#[cfg(test)]
mod tests {
    use rollcage_proto::thinking::after_thinking;

    use super::*;

    #[test]
    fn blocks_are_found_however_they_are_laid_out() {
        let reply = "Use ```x``` here.\nSo: ```Python\r\na\r\n```\n1. Then\n   ````\n   b = '''\n   ```\n     c\n   ````\nEnd\n```rust\nd";
        let found =
            Vec::from_iter(blocks(reply).into_iter().map(|b| format!("{}:{}", b.language, b.code)));
        assert_eq!(found, ["python:a\n", ":b = '''\n```\n  c\n", "rust:d\n"]);
    }

    #[test]
    fn thinking_is_not_part_of_the_answer() {
        assert_eq!(["a", "a</think>b", " <think>a"].map(after_thinking), ["a", "b", ""]);
        assert_eq!(["So: <think>4", "a</think>b<think>4"].map(after_thinking), ["", ""]);
    }
}

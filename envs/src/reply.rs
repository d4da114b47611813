//! The parts of a reply that rewards look at.

use rollcage_proto::format::Format;
use rollcage_proto::v1::{GenerateResponse, Sampling};
use serde_json::Value;

/// Puts before each sampled text the part of the reply that is in the prompt: a thought that the
/// chat template left open, and then `prefix`. Thinking and calls of `tools` get the usual tags.
pub(crate) fn make_whole(
    response: &mut GenerateResponse,
    prefix: &str,
    tools: &[Value],
    sampling: &Sampling,
) {
    let format = Format::from_json(&response.format_json);
    let start = format.reply_start(&response.prompt_text, prefix);
    // A choice among given tokens is a verdict, wherever it stands.
    let is_free = sampling.allowed_texts.is_empty();
    let whole = |sampled: &str| match is_free {
        true => format.to_usual(&format!("{start}{sampled}"), tools),
        false => format!("{prefix}{sampled}"),
    };
    for completion in &mut response.completions {
        completion.text = whole(&completion.text);
        completion.plain_text = whole(&completion.plain_text);
    }
}

/// Whether its replies may think although they were not asked to.
pub(crate) fn may_think_unasked(response: &GenerateResponse) -> bool {
    Format::from_json(&response.format_json).may_think_unasked(&response.prompt_text)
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

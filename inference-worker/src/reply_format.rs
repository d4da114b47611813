//! Finds how the model writes its thinking and its tool calls, and makes its tokenizer agree.

use rollcage_model::{Error, FormatSources, Tokenizer};
use rollcage_proto::format::{Clues, Format};

pub(crate) fn adopt(tokenizer: &mut Tokenizer) -> Result<Format, Error> {
    let FormatSources { declaration, template, tokens } = tokenizer.format_sources();
    let format = Format::of(&Clues { declaration, template, tokens });
    if format.is_usual() {
        return Ok(format);
    }
    // In these formats a tag can end a tool's result, or a whole turn.
    tokenizer.guard_tags(&format.tags())?;
    for name in format.end_tokens() {
        tokenizer.set_stop(name, true);
    }
    if let Some(name) = format.end_of_message() {
        tokenizer.set_stop(name, false);
    }
    Ok(format)
}

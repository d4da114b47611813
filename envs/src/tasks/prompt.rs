//! A row's prompt, as the messages that open an episode.

use rollcage_proto::v1::ChatMessage;

use super::Reward;
use crate::LoadError;
use crate::data::{Row, conversation};
use crate::environment::message;

/// What common data sets call the prompt.
const NAMES: [&str; 5] = ["prompt", "messages", "question", "problem", "text"];

/// What the row itself says, if it has a prompt.
pub(super) fn stated(
    row: &Row,
    reward: &dyn Reward,
) -> Result<Option<Vec<ChatMessage>>, LoadError> {
    for column in NAMES {
        let Some(value) = row.structured(column)? else { continue };
        if let Some(mut messages) = conversation(&value) {
            // A model answer at the end would give the task away.
            messages.truncate(
                messages.iter().rposition(|m| m.role != "assistant").map_or(0, |at| at + 1),
            );
            return Ok(Some(messages).filter(|messages| !messages.is_empty()));
        }
        let text = row.text(&[column]).map_err(|_| {
            row.error(format!(
                "`{column}` must be a string, or a list of messages with `role` and `content`"
            ))
        })?;
        if let Some(text) = text {
            return Ok(Some(vec![message("user", reward.pose(row, text)?)]));
        }
    }
    Ok(None)
}

/// `custom` replaces any system message, and if it is empty there is none.
pub(super) fn opening(
    row: &Row,
    reward: &dyn Reward,
    custom: Option<&str>,
) -> Result<Vec<ChatMessage>, LoadError> {
    let Some(mut messages) = stated(row, reward)? else {
        return Err(match row.get("prompt")? {
            Some(_) => row.error("the prompt is blank; fill it in or remove the row"),
            None => row.missing("prompt"),
        });
    };
    let own = (messages[0].role == "system").then(|| messages.remove(0).content);
    let system = custom.map(str::to_owned).or(own).or_else(|| reward.instructions());
    let system = system.filter(|text| !text.is_empty()).map(|text| message("system", text));
    Ok(system.into_iter().chain(messages).collect())
}

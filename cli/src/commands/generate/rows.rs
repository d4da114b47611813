//! From a scored group to rows in TRL's conversational formats.

use rollcage_envs::{GeneratedGroup, GeneratedReply};
use serde::Serialize;
use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Format {
    /// `prompt` and `completion`, for each of a group's best replies
    Sft,
    /// `prompt`, `chosen` and `rejected`: a group's best reply and its worst
    Preference,
}

/// Why a group gives no row.
#[derive(Debug, PartialEq)]
pub(super) enum Lack {
    AllCut,
    TooLow,
    Flat,
}

impl Lack {
    /// It follows a number of items.
    pub(super) fn explanation(&self) -> &'static str {
        match self {
            Self::AllCut => "had only replies that were cut off; raise train_max_tokens",
            Self::TooLow => "had no reply with a high enough reward; see --min-reward",
            Self::Flat => "had no reply that scored below the best",
        }
    }
}

fn row(group: &GeneratedGroup, mut columns: Value) -> Value {
    let mut variables = group.variables.clone();
    columns["prompt"] = json!(group.prompt);
    if let Some(tools) = variables.shift_remove("tools") {
        columns["tools"] = tools;
    }
    if !variables.is_empty() {
        columns["chat_template_kwargs"] = variables.into();
    }
    columns
}

/// A reply that was cut off is never one to imitate. Without `min_reward`, nor is one in `sft` that earned nothing.
pub(super) fn rows(
    group: &GeneratedGroup,
    format: Format,
    min_reward: Option<f64>,
) -> Result<Vec<Value>, Lack> {
    let by_reward = |a: &&GeneratedReply, b: &&GeneratedReply| a.reward.total_cmp(&b.reward);
    let whole = || group.replies.iter().filter(|reply| !reply.is_cut);
    let best = whole().rev().max_by(by_reward).ok_or(Lack::AllCut)?;
    if min_reward.map_or(format == Format::Sft && best.reward <= 0.0, |least| best.reward < least) {
        return Err(Lack::TooLow);
    }
    if format == Format::Preference {
        let worse = group
            .replies
            .iter()
            .filter(|reply| reply.reward < best.reward && reply.messages != best.messages);
        let worst = worse.min_by(by_reward).ok_or(Lack::Flat)?;
        let pair = json!({"prompt": null, "chosen": best.messages, "rejected": worst.messages, "score_chosen": best.reward, "score_rejected": worst.reward});
        return Ok(vec![row(group, pair)]);
    }
    let mut rows = Vec::new();
    for reply in whole().filter(|reply| reply.reward == best.reward) {
        let new = row(
            group,
            json!({"prompt": null, "completion": reply.messages, "reward": reply.reward}),
        );
        if !rows.contains(&new) {
            rows.push(new);
        }
    }
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A reply whose text ends in a dash was cut off.
    fn texts(replies: &[(&str, f64)], format: Format) -> Result<Vec<Value>, Lack> {
        let reply = |&(text, reward): &(&str, f64)| GeneratedReply {
            messages: vec![text.into()],
            reward,
            is_cut: text.ends_with('-'),
        };
        let group = GeneratedGroup {
            fault: None,
            prompt: Vec::new(),
            variables: Default::default(),
            replies: replies.iter().map(reply).collect(),
        };
        let texts = |row: Value| {
            ["completion", "chosen", "rejected"]
                .into_iter()
                .filter_map(move |column| row.get(column)?.get(0).cloned())
        };
        Ok(rows(&group, format, None)?.into_iter().flat_map(texts).collect())
    }

    #[test]
    fn sft_keeps_every_different_best_reply_and_preference_needs_a_worse_one() {
        let all_right = [("a", 1.0), ("b", 1.0), ("a", 1.0), ("c-", 1.0)];
        assert_eq!(texts(&all_right, Format::Sft), Ok(vec!["a".into(), "b".into()]));
        assert_eq!(texts(&all_right, Format::Preference), Err(Lack::Flat));
        assert_eq!(texts(&[("a", 0.0), ("b", 0.0)], Format::Sft), Err(Lack::TooLow));
        assert_eq!(texts(&[("a-", 1.0)], Format::Sft), Err(Lack::AllCut));
        let mixed = [("a", -2.0), ("b-", 1.0), ("c", -1.0), ("d", -3.0)];
        assert_eq!(texts(&mixed, Format::Preference), Ok(vec!["c".into(), "d".into()]));
    }
}

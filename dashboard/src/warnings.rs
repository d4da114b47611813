//! The usual ways in which a run goes wrong, in plain words.

use serde::Serialize;

use crate::history::{History, WINDOW, mean};

/// One or two steps may be bad luck, or still warming up.
const FEWEST_STEPS: usize = 3;

#[derive(Debug, Serialize)]
pub(crate) struct Warning {
    title: &'static str,
    finding: String,
    advice: &'static str,
}

pub(crate) fn warnings(history: &History) -> Vec<Warning> {
    let checks = [flat, truncated, collapsing, starved, failing, not_finite];
    checks.into_iter().filter_map(|check| check(history)).collect()
}

/// The mean of the latest steps, and those steps in words.
fn lately(history: &History, name: &str) -> Option<(f64, String)> {
    let points = history.recent(name);
    (points.len() >= FEWEST_STEPS)
        .then(|| (mean(points), format!("the last {} steps", points.len())))
}

fn total(history: &History, name: &str) -> f32 {
    history.recent(name).iter().map(|point| point.value).sum()
}

fn flat(history: &History) -> Option<Warning> {
    let (share, when) = lately(history, "train/flat_share")?;
    (share >= 0.6).then(|| Warning {
        title: "Most groups teach nothing",
        finding: format!(
            "In {:.0}% of the groups of {when}, every reply got the same reward.",
            100.0 * share
        ),
        advice: "The items are too easy or too hard for the policy. Change them, or raise \
                 rollout_temperature or group_size.",
    })
}

fn truncated(history: &History) -> Option<Warning> {
    let (share, when) = lately(history, "train/truncated_share")?;
    (share >= 0.3).then(|| Warning {
        title: "Replies are cut off",
        finding: format!(
            "{:.0}% of the replies of {when} ran into the token limit.",
            100.0 * share
        ),
        advice: "They were scored unfinished. Raise train_max_tokens, or ask for shorter replies.",
    })
}

fn collapsing(history: &History) -> Option<Warning> {
    // Supervised steps have no groups, and are meant to make the model sure.
    let sampled_from = history.series("train/flat_share").first()?.step;
    lately(history, "train/flat_share")?;
    let series = history.series("train/entropy");
    let series = &series[series.partition_point(|point| point.step < sampled_from)..];
    let early = mean(series.get(..WINDOW)?);
    let (recent, when) = lately(history, "train/entropy")?;
    (recent < 0.2 * early).then(|| Warning {
        title: "Entropy is collapsing",
        finding: format!("It fell from {early:.2} at the start to {recent:.2} in {when}."),
        advice: "The policy has almost stopped exploring. Unless the task is solved, lower \
                 optimizer.learning_rate, or raise grpo.entropy_coef or grpo.beta.",
    })
}

fn starved(history: &History) -> Option<Warning> {
    let (waited, when) = lately(history, "time/wait_seconds")?;
    let share = waited / lately(history, "time/step_seconds")?.0;
    (share >= 0.85).then(|| Warning {
        title: "The trainer is starved",
        finding: format!("It spent {:.0}% of {when} waiting for groups.", 100.0 * share),
        advice: "Add inference workers or environment hosts, or speed up the reward. With \
                 train.max_staleness above 0, sampling goes on while it trains.",
    })
}

fn failing(history: &History) -> Option<Warning> {
    let failed = total(history, "groups/failed");
    (failed > 0.0).then(|| Warning {
        title: "Rollouts are failing",
        finding: format!("In the latest steps, {failed} of the groups could not be scored."),
        advice: "They were left out. The trainer's log gives the cause.",
    })
}

fn not_finite(history: &History) -> Option<Warning> {
    let skipped = total(history, "train/skipped_not_finite");
    (skipped > 0.0).then(|| Warning {
        title: "Updates are skipped",
        finding: format!("In the latest steps, {skipped} of the updates came out not finite."),
        advice: "Lower optimizer.learning_rate.",
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// For steps that are healthy but for `changes`, 10 of each.
    fn titles(changes: &[Value]) -> Vec<&'static str> {
        let mut history = History::default();
        for step in 0..10 * changes.len() {
            let mut row = json!({
                "step": step + 1, "train/flat_share": 0.3, "train/truncated_share": 0.1,
                "train/entropy": 1.0, "time/wait_seconds": 6, "time/step_seconds": 10,
                "groups/failed": 0, "train/skipped_not_finite": 0,
            });
            row.as_object_mut().unwrap().extend(changes[step / 10].as_object().unwrap().clone());
            history.add(row.to_string().as_bytes());
        }
        warnings(&history).iter().map(|warning| warning.title).collect()
    }

    #[test]
    fn each_trouble_is_named_alone_and_only_while_it_lasts() {
        for (trouble, title) in [
            (json!({"train/flat_share": 0.7}), "Most groups teach nothing"),
            (json!({"train/truncated_share": 0.4}), "Replies are cut off"),
            (json!({"train/entropy": 0.1}), "Entropy is collapsing"),
            (json!({"time/wait_seconds": 9}), "The trainer is starved"),
            (json!({"groups/failed": 1}), "Rollouts are failing"),
            (json!({"train/skipped_not_finite": 1}), "Updates are skipped"),
        ] {
            assert_eq!(titles(&[json!({}), trouble.clone()]), [title]);
            assert!(titles(&[json!({}), trouble, json!({})]).is_empty());
        }
    }

    #[test]
    fn entropy_that_supervised_steps_took_away_is_no_collapse() {
        let supervised = |entropy| json!({"train/flat_share": null, "train/entropy": entropy});
        assert!(titles(&[supervised(9.0), supervised(0.1)]).is_empty());
        assert!(titles(&[supervised(9.0), json!({}), json!({})]).is_empty());
    }
}

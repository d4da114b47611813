//! The usual ways in which a run goes wrong, in plain words.

use serde::Serialize;

use crate::groups::Split;
use crate::history::{History, WINDOW, mean};

/// One or two steps may be bad luck, or still warming up.
const FEWEST_STEPS: usize = 3;
/// With this share right, flat groups and a sure policy are what success looks like.
const SOLVED: f64 = 0.9;

#[derive(Debug, Serialize)]
pub(crate) struct Warning {
    title: &'static str,
    finding: String,
    advice: String,
}

/// Finds the latest error in an environment's samples.
type LastError<'a> = &'a dyn Fn(&str, Split) -> Option<String>;

pub(crate) fn warnings(history: &History, last_error: LastError) -> Vec<Warning> {
    let environments =
        |ending| history.names_before(ending).map(|name| Environment { history, name });
    let trained = Vec::from_iter(environments("/groups/trained"));
    let mut warnings = Vec::new();
    for environment in &trained {
        warnings.extend(environment.failing(last_error));
        // Replies that are cut off tend to score alike, so that is the cause to name.
        warnings.extend(environment.truncated().or_else(|| environment.flat()));
    }
    warnings
        .extend(environments("/eval/unscored_items").filter_map(|it| it.incomplete(last_error)));
    if !trained.iter().all(Environment::is_solved) {
        warnings.extend(collapsing(history));
    }
    warnings.extend([starved, not_finite].into_iter().filter_map(|check| check(history)));
    warnings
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

fn quoted(error: Option<String>) -> String {
    error.map_or("The run's log gives the cause.".into(), |error| {
        format!("The last error: {error:.400}")
    })
}

struct Environment<'a> {
    history: &'a History,
    name: &'a str,
}

impl Environment<'_> {
    fn lately(&self, metric: &str) -> Option<(f64, String)> {
        lately(self.history, &format!("{}/{metric}", self.name))
    }

    /// The share of replies that are right. Rewards of at most 1 are taken for that.
    fn accuracy(&self) -> Option<f64> {
        let (share, _) =
            self.lately("train/percent_correct").or_else(|| self.lately("train/reward"))?;
        (share <= 1.0).then_some(share)
    }

    fn is_solved(&self) -> bool {
        self.accuracy() >= Some(SOLVED)
    }

    fn flat(&self) -> Option<Warning> {
        let (share, when) = self.lately("train/flat_share")?;
        let cause = match self.accuracy() {
            Some(0.0..0.1) => {
                "The policy almost never earns anything. Check the reward and the reply's format, or use easier items."
            }
            _ => {
                "The policy always or never solves most items. Set max_rest_epochs, or raise rollout_temperature or group_size."
            }
        };
        (share >= 0.6 && !self.is_solved()).then(|| Warning {
            title: "Most groups teach nothing",
            finding: format!(
                "In {:.0}% of the groups of `{}` in {when}, every reply got the same reward.",
                100.0 * share,
                self.name
            ),
            advice: cause.into(),
        })
    }

    fn truncated(&self) -> Option<Warning> {
        let (share, when) = self.lately("train/truncated_share")?;
        let name = self.name;
        // A limit of one token is meant: the token is the answer.
        let is_meant = self.lately("train/completion_lengths_max").is_some_and(|it| it.0 <= 1.0);
        (share >= 0.3 && !is_meant && !self.is_solved()).then(|| Warning {
            title: "Replies are cut off",
            finding: format!("{:.0}% of the replies of `{name}` in {when} ran into the token limit.", 100.0 * share),
            advice: format!("They were scored unfinished. Raise envs.{name}.train_max_tokens, or ask for shorter replies."),
        })
    }

    fn failing(&self, last_error: LastError) -> Option<Warning> {
        let name = self.name;
        let [groups, replies] = ["groups/failed", "train/unscored_replies"]
            .map(|metric| total(self.history, &format!("{name}/{metric}")));
        let what = if groups > 0.0 {
            format!("{groups} of the groups")
        } else {
            format!("{replies} of the replies")
        };
        (groups + replies > 0.0).then(|| Warning {
            title: "Rollouts are failing",
            finding: format!(
                "In the latest steps, {what} of `{name}` could not be scored, and were left out."
            ),
            advice: quoted(last_error(name, Split::Train)),
        })
    }

    fn incomplete(&self, last_error: LastError) -> Option<Warning> {
        let name = self.name;
        let series = |metric| self.history.series(&format!("{name}/eval/{metric}"));
        let unscored = series("unscored_items").last().filter(|point| point.value > 0.0)?;
        let has_score = series("reward").last().is_some_and(|point| point.step == unscored.step);
        let effect =
            if has_score { "They count as the worst" } else { "That is too many for a score" };
        Some(Warning {
            title: "The evaluation is incomplete",
            finding: format!(
                "At step {}, {} of the held-out replies of `{name}` had no score. {effect}.",
                unscored.step, unscored.value
            ),
            advice: quoted(last_error(name, Split::Eval)),
        })
    }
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
                 optimizer.learning_rate, or raise grpo.entropy_coef or grpo.beta."
            .into(),
    })
}

fn starved(history: &History) -> Option<Warning> {
    let (waited, when) = lately(history, "time/wait_seconds")?;
    let share = waited / lately(history, "time/step_seconds")?.0;
    (share >= 0.85).then(|| Warning {
        title: "The trainer is starved",
        finding: format!("It spent {:.0}% of {when} waiting for groups.", 100.0 * share),
        advice: "Add inference workers or environment hosts, or speed up the reward. With \
                 train.max_staleness above 0, sampling goes on while it trains."
            .into(),
    })
}

fn not_finite(history: &History) -> Option<Warning> {
    let skipped = total(history, "train/skipped_not_finite");
    (skipped > 0.0).then(|| Warning {
        title: "Updates are skipped",
        finding: format!("In the latest steps, {skipped} of the updates came out not finite."),
        advice: "Lower optimizer.learning_rate.".into(),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// For steps that are healthy but for `changes`, 10 of each.
    fn found(changes: &[Value]) -> Vec<Warning> {
        let mut history = History::default();
        for step in 0..10 * changes.len() {
            let mut row = json!({
                "step": step + 1, "train/flat_share": 0.3, "train/entropy": 1.0,
                "time/wait_seconds": 6, "time/step_seconds": 10, "train/skipped_not_finite": 0,
            });
            for name in ["sums", "words"] {
                for (metric, value) in [
                    ("groups/trained", 4.0),
                    ("groups/failed", 0.0),
                    ("train/flat_share", 0.3),
                    ("train/truncated_share", 0.1),
                    ("train/percent_correct", 0.5),
                    ("eval/unscored_items", 0.0),
                ] {
                    row[format!("{name}/{metric}")] = value.into();
                }
            }
            row.as_object_mut().unwrap().extend(changes[step / 10].as_object().unwrap().clone());
            history.add(row.to_string().as_bytes());
        }
        warnings(&history, &|name, _| Some(format!("{name} broke")))
    }

    fn titles(changes: &[Value]) -> Vec<&'static str> {
        found(changes).iter().map(|warning| warning.title).collect()
    }

    #[test]
    fn each_trouble_is_named_alone_and_only_while_it_lasts() {
        for (trouble, title) in [
            (json!({"sums/train/flat_share": 0.7}), "Most groups teach nothing"),
            (
                json!({"sums/train/truncated_share": 1, "sums/train/flat_share": 1}),
                "Replies are cut off",
            ),
            (json!({"train/entropy": 0.1}), "Entropy is collapsing"),
            (json!({"time/wait_seconds": 9}), "The trainer is starved"),
            (json!({"sums/groups/failed": 1}), "Rollouts are failing"),
            (json!({"sums/eval/unscored_items": 1}), "The evaluation is incomplete"),
            (json!({"train/skipped_not_finite": 1}), "Updates are skipped"),
        ] {
            assert_eq!(titles(&[json!({}), trouble.clone()]), [title]);
            assert!(titles(&[json!({}), trouble, json!({})]).is_empty());
        }
    }

    #[test]
    fn a_warning_names_its_environment_and_quotes_its_error() {
        let [Warning { finding, advice, .. }] = &found(&[json!({"words/groups/failed": 1})])[..]
        else {
            panic!()
        };
        assert!(finding.contains("10 of the groups of `words`") && advice.ends_with("words broke"));
    }

    #[test]
    fn answers_of_one_token_are_not_called_cut_off() {
        let brief = json!({
            "sums/train/truncated_share": 1, "sums/train/completion_lengths_max": 1,
            "sums/train/flat_share": 0.7,
        });
        assert_eq!(titles(&[json!({}), brief]), ["Most groups teach nothing"]);
    }

    #[test]
    fn a_solved_task_is_no_trouble() {
        let solved = json!({
            "train/entropy": 0.01, "sums/train/flat_share": 0.9,
            "sums/train/percent_correct": 0.99, "words/train/percent_correct": 0.95,
        });
        assert!(titles(&[json!({}), solved]).is_empty());
    }

    #[test]
    fn entropy_that_supervised_steps_took_away_is_no_collapse() {
        let supervised = |entropy| json!({"train/flat_share": null, "train/entropy": entropy});
        assert!(titles(&[supervised(9.0), supervised(0.1)]).is_empty());
        assert!(titles(&[supervised(9.0), json!({}), json!({})]).is_empty());
    }
}

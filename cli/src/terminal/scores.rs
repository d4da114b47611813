//! Held-out scores in words, each with its standard error.

use rollcage_run_folder::error_name;
use rollcage_trainer::{Decision, Evaluation, Verdict};

const ACCURACY: &str = "eval/percent_correct";

pub(crate) fn with_error(value: f64, error: Option<f64>) -> String {
    error.map_or(format!("{value:.3}"), |error| format!("{value:.3} ± {error:.3}"))
}

pub(super) fn decided(decision: &Decision) -> String {
    let (round, score) = (decision.round, with_error(decision.score, decision.score_error));
    let change = with_error(decision.change, decision.change_error);
    match decision.decision {
        Verdict::Base => format!("gate {round}: the start scores {score}"),
        Verdict::Keep => {
            format!("gate {round}: kept, at {score} ({change} against the best before)")
        }
        Verdict::Revert => {
            format!("gate {round}: rolled back, at {score} ({change} against the best)")
        }
    }
}

struct Scores<'a>(&'a Evaluation);

impl Scores<'_> {
    fn get(&self, name: &str) -> Option<(f64, Option<f64>)> {
        let metric = |name: &str| self.0.metrics.get(name).copied();
        Some((metric(name)?, error_name(name).and_then(|name| metric(&name))))
    }

    fn number(&self, name: &str) -> Option<String> {
        self.get(name).map(|(value, error)| with_error(value, error))
    }

    fn percent(&self, name: &str) -> Option<String> {
        let (value, error) = self.get(name)?;
        let error = error.map(|error| format!(" ± {:.1}", 100.0 * error)).unwrap_or_default();
        Some(format!("{:.1}%{error}", 100.0 * value))
    }

    /// What follows `prefix` in the names that begin with it.
    fn after<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.metrics.keys().filter_map(move |name| name.strip_prefix(prefix))
    }

    /// Where the names of each environment's metrics begin. A lone one's are there under two.
    fn environments(&self) -> Vec<&str> {
        let named =
            self.0.metrics.keys().filter_map(|name| name.strip_suffix("eval/unscored_items"));
        let named = Vec::from_iter(named.filter(|start| !start.is_empty()));
        match named[..] {
            [lone] if self.after(lone).all(|bare| self.0.metrics.contains_key(bare)) => vec![""],
            _ => named,
        }
    }

    /// With its subsets' in brackets.
    fn accuracy(&self, environment: &str) -> Option<String> {
        let prefix = format!("{environment}{ACCURACY}_");
        let subset = |name| Some(format!("{name} {}", self.percent(&format!("{prefix}{name}"))?));
        let subsets = Vec::from_iter(self.after(&prefix).filter_map(subset));
        let detail =
            if subsets.len() > 1 { format!(" ({})", subsets.join(", ")) } else { String::new() };
        let whole = self.percent(&format!("{environment}{ACCURACY}"))?;
        Some(format!("{}{whole} correct{detail}", environment.replace('/', " ")))
    }

    fn largest_pass(&self, environment: &str) -> Option<String> {
        let prefix = format!("{environment}eval/pass@");
        let k = self.after(&prefix).filter_map(|k| k.parse::<u32>().ok()).max()?;
        let score = self.percent(&format!("{prefix}{k}"))?;
        Some(format!("{}pass@{k} {score}", environment.replace('/', " ")))
    }

    fn reward(&self, environment: &str) -> Option<String> {
        let (value, error) = self.get(&format!("{environment}eval/reward"))?;
        let sign = if value < 0.0 { "" } else { "+" };
        Some(format!("{}reward {sign}{}", environment.replace('/', " "), with_error(value, error)))
    }
}

/// Each accuracy, or the mean reward where there is none.
pub(super) fn headline(evaluation: &Evaluation) -> String {
    let scores = Scores(evaluation);
    let environments = scores.environments();
    let mut parts = Vec::from_iter(environments.iter().filter_map(|name| scores.accuracy(name)));
    parts.extend(scores.number("eval/teacher_kl").map(|kl| format!("teacher KL {kl}")));
    parts.extend(scores.number("eval/loss").map(|loss| format!("loss {loss}")));
    if let (Some(score), Some((tokens, _))) =
        (scores.number("eval/raw_task_score"), scores.get("eval/submitted_tokens"))
    {
        parts.push(format!("the target scores {score} with prompts of {tokens:.1} tokens"));
    }
    if parts.is_empty() {
        parts.extend(scores.reward(""));
    }
    if parts.is_empty() {
        parts.extend(environments.iter().filter_map(|name| scores.reward(name)));
    }
    if parts.is_empty() {
        parts.push("no score".into());
    }
    parts.extend(environments.iter().filter_map(|name| scores.largest_pass(name)));
    if let Some(wins) = scores.percent("eval/win_rate") {
        let chance = scores
            .percent("eval/random_win_rate")
            .map(|rate| format!(", where random moves win {rate}"));
        parts.push(format!("wins {wins}{}", chance.unwrap_or_default()));
    }
    if let (Some(accuracy), Some(consistency)) =
        (scores.percent("eval/rotation_accuracy"), scores.percent("eval/order_consistency"))
    {
        parts.push(format!("over all rotations {accuracy}, and consistent on {consistency}"));
    }
    let trained = scores.number("eval/trained/raw_task_score");
    parts.extend(trained.map(|score| format!("on the training tasks, {score}")));
    parts.extend(evaluation.incomplete.as_ref().map(|why| format!("incomplete, as {why}")));
    parts.join("; ")
}

/// A line for each metric.
pub(super) fn table(evaluation: &Evaluation) -> String {
    let metrics = &evaluation.metrics;
    let is_copy = |name: &str| {
        name.split_once('/').is_some_and(|(_, bare)| metrics.get(bare) == metrics.get(name))
    };
    let rounded = |value: f64| (value * 1e4).round() / 1e4;
    let line = |(name, &value): (&String, &f64)| {
        let error = error_name(name).and_then(|name| metrics.get(&name));
        let error = error.map(|&error| format!(" ± {}", rounded(error)));
        format!("{name:<40} {}{}\n", rounded(value), error.unwrap_or_default())
    };
    metrics
        .iter()
        .filter(|(name, _)| !is_copy(name) && !name.contains("eval/se/"))
        .map(line)
        .collect()
}

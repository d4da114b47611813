//! What a recipe does, for people.

use rollcage_trainer::Phase;
use serde_json::json;

use super::{Recipe, kind};

impl Recipe {
    /// A line for each phase.
    pub(crate) fn outline(&self) -> Vec<String> {
        let line = |Phase { name, resting, train, optimizer, .. }: &Phase| {
            let working = self.envs.iter().filter(|(name, _)| !resting.contains(name));
            let working = working.map(|(name, table)| match kind(name, table) {
                kind if kind == *name => kind,
                kind => format!("{name} ({kind})"),
            });
            format!(
                "{name}{}{} on {}: up to {} steps of {} replies, at a learning rate of {}",
                if name.is_empty() { "" } else { ": " },
                json!(train.objective).as_str().unwrap_or_default().to_uppercase(),
                Vec::from_iter(working).join(", "),
                train.steps,
                train.batch_size,
                json!(optimizer)["learning_rate"],
            )
        };
        self.course.phases.iter().map(line).collect()
    }

    /// The `stop` strings, if every environment has the same ones.
    pub(crate) fn stop_strings(&self) -> Vec<String> {
        let mut lists = self.envs.values().map(|table| table.get("stop"));
        let first = lists.next().flatten().filter(|&first| lists.all(|other| other == Some(first)));
        first.and_then(|list| list.clone().try_into().ok()).unwrap_or_default()
    }

    /// The `custom_system_prompt`, if every environment has the same one.
    pub(crate) fn system_prompt(&self) -> Option<&str> {
        let mut prompts =
            self.envs.values().map(|table| table.get("custom_system_prompt")?.as_str());
        let first = prompts.next()?;
        first.filter(|_| prompts.all(|other| other == first))
    }
}

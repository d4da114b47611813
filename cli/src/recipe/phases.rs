//! `[phases.NAME]` sections, each laid over the recipe's own settings, and the course that they make.

use anyhow::{Result, anyhow, bail, ensure};
use rollcage_model::Quantize;
use rollcage_trainer::{
    Course, DpoSettings, GrpoSettings, ObjectiveKind, OptimizerSettings, Phase, PpoSettings,
    TrainSettings, Tuning,
};
use schemars::JsonSchema;
use serde::Deserialize;
use toml::{Table, Value};

use super::{Recipe, parse};

const SECTIONS: [&str; 5] = ["train", "optimizer", "grpo", "ppo", "dpo"];
const OF_THE_RUN: [&str; 5] = ["rounds", "max_staleness", "keep_checkpoints", "tuning", "sharding"];

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(super) struct Settings {
    /// The environments that work in this phase; all of the recipe's, unless set.
    envs: Option<Vec<String>>,
    /// Keys of `[train]`, for this phase alone.
    train: TrainSettings,
    /// The same for `[optimizer]`.
    optimizer: OptimizerSettings,
    /// The same for `[grpo]`.
    grpo: GrpoSettings,
    /// The same for `[ppo]`.
    ppo: PpoSettings,
    /// The same for `[dpo]`.
    dpo: DpoSettings,
}

/// A key that is set on the command line for the whole run holds in every phase.
pub(super) fn give_way(recipe: &mut Table, assignment: &str) {
    let Some((section, key)) =
        assignment.split('=').next().and_then(|key| key.trim().split_once('.'))
    else {
        return;
    };
    for (_, phase) in recipe.get_mut("phases").and_then(Value::as_table_mut).into_iter().flatten() {
        phase.get_mut(section).and_then(Value::as_table_mut).map(|own| own.remove(key));
    }
}

fn overlaid(name: &str, own: &Value, recipe: &Table) -> Result<Table> {
    let mut table =
        own.as_table().cloned().ok_or_else(|| anyhow!("phases.{name} must be a section"))?;
    if let Some(key) = OF_THE_RUN
        .into_iter()
        .find(|key| own.get("train").is_some_and(|train| train.get(key).is_some()))
    {
        bail!("phases.{name}.train.{key} holds for the whole run; set train.{key}");
    }
    for section in SECTIONS {
        if let (Value::Table(own), Some(Value::Table(common))) =
            (table.entry(section).or_insert(Table::new().into()), recipe.get(section))
        {
            for (key, value) in common {
                own.entry(key).or_insert(value.clone());
            }
        }
    }
    Ok(table)
}

impl Recipe {
    pub(super) fn resolve_course(&mut self, written: &Table) -> Result<()> {
        let lone = Table::from_iter([(String::new(), Table::new().into())]);
        let sections = if self.phases.is_empty() { &lone } else { &self.phases };
        let phases = sections
            .iter()
            .map(|(name, own)| self.phase(name, overlaid(name, own, written)?))
            .collect::<Result<Vec<_>>>()?;
        if let [Phase { train, grpo, .. }] = &phases[..]
            && self.phases.is_empty()
        {
            (self.train, self.grpo) = (train.clone(), grpo.clone());
        }
        let has_refiner = self.environments.values().any(|options| options.kind() == "refine");
        ensure!(
            self.refine.is_none() || has_refiner,
            "[refine] needs an environment of that type; add [envs.refine]"
        );
        if self.refine.is_some() {
            self.gate.get_or_insert_default();
        }
        let has_held_out =
            self.environments.values().any(|options| options.steps_per_eval().is_some());
        ensure!(
            self.gate.is_none() || has_held_out,
            "the gate needs held-out items; set an environment's eval_dataset or eval_split"
        );
        if self.train.tuning == Tuning::Full {
            ensure!(
                self.model.quantize != Some(Quantize::Nf4),
                "model.quantize is for frozen weights, and train.tuning = \"full\" trains them all; leave out one of the two"
            );
            ensure!(
                self.model.adapter.is_none(),
                "train.tuning = \"full\" cannot start from model.adapter; fork its run with --from, or make a model of it with `rollcage export --merge`, and give that as model.name"
            );
        }
        self.course = Course {
            phases,
            rounds: self.train.rounds.get(),
            gate: self.gate.clone(),
            refine: self.refine.clone(),
        };
        Ok(())
    }

    fn phase(&self, name: &str, table: Table) -> Result<Phase> {
        let place = if name.is_empty() { String::new() } else { format!("phases.{name}.") };
        let Settings { envs, mut train, optimizer, grpo, ppo, dpo } = parse(&place, table)?;
        optimizer
            .validate()
            .and(train.validate())
            .and(grpo.validate())
            .and(ppo.validate())
            .and(dpo.validate())
            .map_err(|problem| anyhow!("{place}{problem}"))?;
        let all = Vec::from_iter(self.envs.keys().cloned());
        ensure!(
            envs.as_ref().is_none_or(|envs| !envs.is_empty()),
            "{place}envs is empty; name an environment"
        );
        let envs = envs.unwrap_or_else(|| all.clone());
        if let Some(unknown) = envs.iter().find(|name| !all.contains(name)) {
            bail!(
                "{place}envs names `{unknown}`, but the recipe's environments are: {}",
                all.join(", ")
            );
        }

        let needed = |name: &String| {
            Value::from(self.environments.get(name)?.objective()?).try_into::<ObjectiveKind>().ok()
        };
        let objective =
            *train.objective.get_or_insert(envs.iter().find_map(needed).unwrap_or_default());
        for name in &envs {
            let fix = "or give it a phase of its own";
            match (needed(name), objective) {
                (Some(needed), _) if needed != objective => {
                    bail!(
                        "envs.{name} needs {place}train.objective = {}; set that, {fix}",
                        Value::try_from(needed)?
                    )
                }
                (None, ObjectiveKind::Sft) if self.environments.contains_key(name) => {
                    bail!(
                        "envs.{name} has rewards and no examples, so SFT cannot train on it; set another {place}train.objective, {fix}"
                    )
                }
                (None, ObjectiveKind::Dpo) if self.environments.contains_key(name) => {
                    bail!(
                        "envs.{name} has rewards and no pairs, so DPO cannot train on it; write pairs with `rollcage generate --format preference`, {fix}"
                    )
                }
                (None, ObjectiveKind::Grpo)
                    if self
                        .environments
                        .get(name)
                        .is_some_and(|options| options.has_lone_replies()) =>
                {
                    bail!(
                        "envs.{name}.group_size must be from 2 under GRPO, since a reply is judged against its group; try 16"
                    )
                }
                _ => {}
            }
        }
        let resting = all.into_iter().filter(|name| !envs.contains(name)).collect();
        Ok(Phase { name: name.into(), resting, train, optimizer, grpo: grpo.resolved(), ppo, dpo })
    }
}

/// The first setting by which a run cannot go on from `old` to `new`.
pub(super) fn first_conflict(new: &Course, old: &Course) -> Option<String> {
    let shape = |course: &Course| {
        let phases = course
            .phases
            .iter()
            .map(|p| (p.name.clone(), p.resting.clone(), p.train.objective, p.train.batch_size));
        phases.collect::<Vec<_>>()
    };
    // Steps past the new end may be sampled already, for a phase that would be over.
    let has_stages = old.phases.len() > 1 || old.rounds > 1 || old.gate.is_some();
    let is_shorter =
        new.phases.iter().zip(&old.phases).any(|(new, old)| new.train.steps < old.train.steps);
    let conflicts = [
        ("gate", new.gate.is_some() != old.gate.is_some()),
        ("refine", new.refine.is_some() != old.refine.is_some()),
        (
            if old.phases[0].name.is_empty() { "train.objective" } else { "phases" },
            shape(new) != shape(old),
        ),
        ("train.steps", has_stages && is_shorter),
    ];
    conflicts.into_iter().find(|(_, conflicts)| *conflicts).map(|(key, _)| key.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn two_phases(overrides: &[&str]) -> Result<Recipe> {
        Recipe::load("sft-then-grpo", &Vec::from_iter(overrides.iter().map(|&set| set.to_owned())))
    }

    #[test]
    fn phases_keep_their_order_and_the_command_line_wins_in_all_of_them() {
        let course = two_phases(&["train.steps=3", "phases.rl.train.steps=4"]).unwrap().course;
        let phases = course.phases.iter().map(|phase| {
            (
                &phase.name[..],
                phase.train.objective.unwrap(),
                phase.train.steps,
                &phase.resting[0][..],
            )
        });
        assert_eq!(
            Vec::from_iter(phases),
            [
                ("warm-up", ObjectiveKind::Sft, 3, "judge"),
                ("rl", ObjectiveKind::Grpo, 4, "examples")
            ]
        );
    }

    #[test]
    fn mistakes_name_the_phase_and_the_fix() {
        for (set, expected) in [
            ("phases.rl.trian.steps=1", "unknown key `phases.rl.trian`; did you mean `train`?"),
            ("phases.rl.train.step=1", "unknown key `phases.rl.train.step`; did you mean `steps`?"),
            (
                "phases.rl.envs=['judges']",
                "names `judges`, but the recipe's environments are: examples, judge",
            ),
            ("phases.rl.envs=", "envs.judge has rewards and no examples"),
            (
                "phases.warm-up.train.objective=grpo",
                "envs.examples needs phases.warm-up.train.objective = \"sft\"",
            ),
            ("phases.rl.train.max_staleness=1", "set train.max_staleness"),
            ("phases.rl.ppo.gamma=2", "phases.rl.ppo.gamma must be from 0 to 1"),
            ("envs.judge.group_size=1", "must be from 2 under GRPO"),
            ("refine.sft_epochs=1", "add [envs.refine]"),
        ] {
            let message = format!("{:#}", two_phases(&[set]).unwrap_err());
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn a_course_may_grow_but_not_change_its_shape() {
        let conflict =
            |set| two_phases(&[set]).unwrap().first_conflict(&two_phases(&[]).unwrap()).unwrap();
        assert_eq!(["phases.rl.train.steps=999", "train.rounds=2"].map(conflict), [None, None]);
        let refused =
            ["phases.rl.train.steps=1", "phases.rl.train.objective=ppo", "gate.tolerance=1"]
                .map(conflict);
        assert_eq!(refused.map(Option::unwrap), ["train.steps", "phases", "gate"]);
    }
}

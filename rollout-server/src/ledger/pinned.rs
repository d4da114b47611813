//! Evaluations and errands: rounds whose tickets all name the same weights, and make no batch.

use rollcage_proto::v1::progress::State;
use rollcage_proto::v1::{ErrandRequest, EvaluateRequest, Profile, Round, Version};

use super::Ledger;
use super::records::{RoundRecord, RunRecord, key};
use super::registry::Standing;
use super::rounds::awaited_environments;
use super::training::required;
use crate::Error;

const MAX_ITEMS: u64 = 1_000_000;

/// A round that the trainer asks for.
struct Wanted<'a> {
    round: Round,
    weights: &'a Version,
    environments: &'a [String],
    /// How many tickets an environment gets.
    items: fn(Profile) -> u64,
}

impl Ledger<'_> {
    pub(crate) fn evaluate(
        &mut self,
        request: &EvaluateRequest,
        explain: bool,
    ) -> Result<State, Error> {
        let run = self.run_of(&request.token)?;
        let weights = required(&request.weights, "weights")?;
        let evaluated_digest = Some(weights.digest.clone());
        let wanted = Wanted {
            round: Round { step: weights.step, evaluated_digest, is_errand: false },
            weights,
            environments: &request.environments,
            items: |profile| {
                profile.evaluation_items.saturating_mul(profile.eval_samples.max(1).into())
            },
        };
        self.progress_of(&run, &wanted, explain)
    }

    pub(crate) fn send_on_errand(
        &mut self,
        request: &ErrandRequest,
        explain: bool,
    ) -> Result<State, Error> {
        let run = self.run_of(&request.token)?;
        let weights = required(&request.weights, "weights")?;
        let errand = required(&request.errand, "errand")?;
        let digest = key::hashed("", &serde_json::json!([weights.digest, errand]).to_string());
        let wanted = Wanted {
            round: Round { step: weights.step, evaluated_digest: Some(digest), is_errand: true },
            weights,
            environments: &request.environments,
            items: if errand.for_each_item { |profile| profile.training_items } else { |_| 1 },
        };
        let state = self.progress_of(&run, &wanted, explain)?;
        if self.has(&key::round(&wanted.round))? && !self.has(&key::errand(&wanted.round))? {
            self.put(&key::errand(&wanted.round), errand)?;
        }
        Ok(state)
    }

    /// Opens the round for those of its environments that it lacks, once they have loaded.
    fn progress_of(
        &mut self,
        run: &RunRecord,
        wanted: &Wanted,
        explain: bool,
    ) -> Result<State, Error> {
        let round = &wanted.round;
        let is_new = !self.has(&key::round(round))?;
        let mut lacking = Vec::new();
        for name in wanted.environments {
            if !self.has(&key::lane(round, name))? {
                lacking.push(name.clone());
            }
        }
        if is_new || !lacking.is_empty() {
            let standings = self.able_to_answer(&lacking)?;
            if let Some(loading) = standings.iter().find(|standing| standing.profile.is_none()) {
                return Ok(State::Waiting(awaited_environments([loading])));
            }
            if is_new {
                let pinned = Some(wanted.weights.clone());
                let record = RoundRecord { round: round.clone(), pinned, ..Default::default() };
                self.put(&key::round(round), &record)?;
            }
            for Standing { name, profile, .. } in standings {
                let profile = profile.unwrap_or_default();
                self.open_items(run, round, &name, (wanted.items)(profile), profile.eval_samples)?;
            }
        }
        match self.require::<RoundRecord>(&key::round(round))? {
            RoundRecord { unsettled: 0, .. } => Ok(State::Ready(key::digest_of(round).into())),
            record => self.waiting(run, &record, explain),
        }
    }

    /// Those of `environments` that have loaded, or still may.
    fn able_to_answer(&self, environments: &[String]) -> Result<Vec<Standing>, Error> {
        let mut standings = self.standings(None)?;
        standings.retain(|standing| !standing.outside && environments.contains(&standing.name));
        for Standing { name, problem, .. } in &standings {
            // Once it has worked, a later failure does not end the run.
            if let Some(problem) = problem
                && !self.has(&key::of(key::CURSORS, name))?
            {
                return Err(Error::Unworkable(problem.clone()));
            }
        }
        standings.retain(|standing| standing.problem.is_none());
        Ok(standings)
    }

    fn open_items(
        &mut self,
        run: &RunRecord,
        round: &Round,
        name: &str,
        items: u64,
        eval_samples: u32,
    ) -> Result<(), Error> {
        if items > MAX_ITEMS {
            let problem = format!("`{name}` has over {MAX_ITEMS} items to go through; use fewer");
            return Err(Error::Unworkable(problem));
        }
        self.change_lane(round, name, |lane| {
            lane.profile.group_size = 1;
            lane.profile.eval_samples = eval_samples;
            lane.missing = items as u32;
        })?;
        (0..items).try_for_each(|item| self.issue(run, round, name, item, 0))
    }
}

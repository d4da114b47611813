//! Evaluations on the held-out items, and the gate's decisions.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::Instant;

use rollcage_proto::errand::FINGERPRINT;
use rollcage_proto::v1::{Errand, RequestedEvaluation, TicketResult};
use rollcage_run_folder::{FINAL_POLICY, REPLAY, gate_scores, kept_adapter};
use rollcage_storage::replace_file;
use serde_json::{Map, json};
use tokio::task::block_in_place;

use super::Session;
use super::saving::spare;
use crate::checkpoint::Extent;
use crate::gate::{Gate, Kept, prompts};
use crate::{
    Best, Decision, Error, Evaluation, Event, FinalPolicy, GateSettings, Split, Verdict, refine,
};

impl Session<'_, '_> {
    /// `None` if it is stopped first.
    pub(super) async fn send_on_errand(
        &mut self,
        environments: Vec<String>,
        errand: Errand,
    ) -> Result<Option<Vec<TicketResult>>, Error> {
        let events = self.events;
        let waiting = |what: &str| events(Event::Waiting(what));
        let asking = self.queue.send_on_errand(&self.weights, environments, errand, &waiting);
        Ok(self.stop.run_until_cancelled(asking).await.transpose()?)
    }

    /// Refuses to go on if the held-out items are not those that the gate has been scoring. Without a
    /// gate that matters where they are split off, since other rows would be split otherwise.
    pub(super) async fn check_held_out(&mut self) -> Result<(), Error> {
        let mut names = self.config.plan.environments.clone();
        if self.config.course.gate.is_none() {
            let own = self
                .roster
                .entries
                .iter()
                .filter(|entry| self.config.environments.contains(&entry.environment));
            let split = Vec::from_iter(
                own.filter(|entry| entry.is_split && entry.steps_per_eval.is_some()),
            );
            names = split.iter().map(|entry| entry.environment.name.clone()).collect();
        }
        if names.is_empty() {
            return Ok(());
        }
        // The server would otherwise answer with what an earlier session was told.
        let context_json = rand::random::<u64>().to_string();
        let errand = Errand { name: FINGERPRINT.into(), context_json, for_each_item: false };
        let Some(results) = self.send_on_errand(names, errand).await? else {
            return Ok(());
        };
        for result in &results {
            let (name, Some(report)) = (&result.environment, result.report()) else {
                return Err(Error::Gate(format!(
                    "cannot read the held-out items of `{}`: {}",
                    result.environment, result.reason
                )));
            };
            if !self.schedule.position.gate.has_same_items(name, &report.observation_json) {
                return Err(Error::Gate(format!(
                    "the held-out items of `{name}` have changed, so some may have been trained on, and \
                     scores cannot be compared; restore the data, or choose a new --out"
                )));
            }
        }
        Ok(())
    }

    /// An evaluation that is interrupted leaves no trace, and runs when the run resumes.
    async fn measure(
        &mut self,
        names: Vec<String>,
    ) -> Result<Option<(Evaluation, Vec<TicketResult>)>, Error> {
        let events = self.events;
        let waiting = |what: &str| events(Event::Waiting(what));
        let asking = self.queue.evaluate(&self.weights, names.clone(), &waiting);
        let Some(results) = self.stop.run_until_cancelled(asking).await.transpose()? else {
            return Ok(None);
        };
        let (evaluation, items) = Evaluation::new(
            self.schedule.position.step,
            &self.roster.entries,
            &mut self.schedule.position.headline,
            &results,
        );
        self.logs.append_items(evaluation.step, &items)?;
        self.logs.append(evaluation.step, Split::Eval, &evaluation.metrics, &results)?;
        (self.events)(Event::Evaluated(&evaluation));
        self.schedule.baselined(names);
        Ok(Some((evaluation, results)))
    }

    /// One that the run's summary and its gate take no notice of.
    pub(super) async fn evaluate_aside(&mut self, mut names: Vec<String>) -> Result<(), Error> {
        let able = self.roster.evaluated();
        names.retain(|name| able.iter().any(|(known, _)| known == name));
        let mut evaluation = Evaluation { step: self.position().step, ..Default::default() };
        if !names.is_empty() {
            let Some((measured, _)) = self.measure(names).await? else { return Ok(()) };
            evaluation = measured;
        }
        for name in std::mem::take(&mut self.roster.requested) {
            let prefix = format!("{name}/");
            let own = evaluation
                .metrics
                .iter()
                .filter_map(|(key, &value)| Some((key.strip_prefix(&prefix)?.to_owned(), value)));
            let metrics = BTreeMap::from_iter(own);
            let problem = match metrics.is_empty() {
                true => format!("`{name}` cannot be evaluated now; see `envctl status`"),
                false => evaluation.incomplete.clone().unwrap_or_default(),
            };
            self.queue
                .report_evaluation(
                    name,
                    RequestedEvaluation { step: evaluation.step, metrics, problem },
                )
                .await?;
        }
        Ok(())
    }

    /// `None` if it is stopped first.
    pub(super) async fn evaluate(
        &mut self,
        names: Vec<String>,
    ) -> Result<Option<(Evaluation, Vec<TicketResult>)>, Error> {
        let Some((evaluation, results)) = self.measure(names).await? else { return Ok(None) };
        let position = &mut self.schedule.position;
        // Scores that were taken otherwise say nothing of these.
        let first = position.first_evaluation.as_ref();
        if let Some(change) = first.and_then(|first| first.change_to(&evaluation)) {
            tracing::warn!("{change}, so scores are compared from this step on");
            position.first_evaluation = None;
            // A gate keeps its own.
            if let Some(best) = position.best.take().filter(|_| self.config.course.gate.is_none()) {
                tracing::info!("step {} was the best until now, and is kept", best.step);
                position.former_bests.push(best);
            }
        }
        position.first_evaluation.get_or_insert_with(|| evaluation.clone());
        if let Some(score) = evaluation.merit().filter(|_| self.config.course.gate.is_none()) {
            self.keep_if_best(score).await?;
        }
        self.schedule.evaluated(evaluation.clone(), &self.weights.digest);
        Ok(Some((evaluation, results)))
    }

    pub(super) async fn work_gate(&mut self, settings: &GateSettings) -> Result<(), Error> {
        let is_first_look = self.position().gate.decisions == 0;
        let round = if is_first_look { 0 } else { self.position().place.round + 1 };
        (self.events)(Event::Began { round, part: "gate" });
        let start = Instant::now();
        // The set is frozen, so an environment that was registered later has no say.
        let names = self.roster.evaluated().into_iter().map(|(name, _)| name);
        let names = names.filter(|name| self.config.plan.environments.contains(name)).collect();
        let Some((evaluation, results)) = self.evaluate(names).await? else { return Ok(()) };
        let scores = match settings.scores(&results) {
            Ok(scores) => scores,
            Err(why) => {
                self.schedule.position.gate.failures += 1;
                self.checkpoint().await?;
                return Err(Error::Gate(why));
            }
        };
        let prompts = prompts(&results);
        self.schedule.count("unscored_items", (prompts.len() - scores.len()) as f64);
        let decision = self.schedule.position.gate.decide(settings, scores.clone(), &prompts);
        self.schedule.decided(decision.decision);
        match decision.decision {
            Verdict::Revert => self.roll_back().await?,
            Verdict::Base | Verdict::Keep => self.keep(decision.round, evaluation).await?,
        }
        self.schedule.count("seconds_gate", start.elapsed().as_secs_f64());
        self.record(&decision, &scores)?;
        self.checkpoint().await?;
        (self.events)(Event::Decided(&decision));
        Ok(())
    }

    async fn keep(&mut self, round: u64, evaluation: Evaluation) -> Result<(), Error> {
        let snapshot = self.rank.save(&self.checkpoints, None, Extent::WithOptimizer).await?;
        let folder = self.kept_folder(round);
        let adapter = self.rank.adapter();
        if let Some(adapter) = &adapter {
            block_in_place(|| spare(&folder, adapter))?;
        }
        let position = &mut self.schedule.position;
        if position.gate.best_round == round {
            let snapshot = adapter.is_none().then(|| snapshot.clone());
            position.best =
                Some(Best { step: position.step, score: position.gate.best_score, snapshot });
        }
        self.save_weights(&folder, &snapshot)?;
        self.schedule.position.gate.kept =
            Kept { round, snapshot, digest: self.weights.digest.clone(), evaluation };
        Ok(())
    }

    /// The commit that follows makes these weights the ones that workers serve.
    async fn roll_back(&mut self) -> Result<(), Error> {
        let Kept { snapshot, evaluation, .. } = self.position().gate.kept.clone();
        // An optimizer from an earlier part has no place in this one.
        let is_from_this_part = evaluation.step > self.position().place.start;
        let extent = if is_from_this_part { Extent::WithOptimizer } else { Extent::Parameters };
        self.rank.load(&self.checkpoints, &snapshot, extent).await?;
        self.store_weights().await?;
        // A snapshot from an earlier format is published under a new digest.
        self.schedule.position.gate.kept.digest.clone_from(&self.weights.digest);
        self.schedule.evaluated(evaluation, &self.weights.digest);
        Ok(())
    }

    fn record(&mut self, decision: &Decision, scores: &BTreeMap<String, f64>) -> Result<(), Error> {
        let mut tally = std::mem::take(&mut self.schedule.position.tally);
        let [sum, steps] =
            ["reward_sum", "rewarded_steps"].map(|name| tally.remove(name).unwrap_or_default());
        let mut row = json!(decision).as_object().cloned().unwrap_or_else(Map::new);
        row.insert("checkpoint".into(), kept_adapter(self.position().gate.kept.round).into());
        row.insert("weights".into(), self.weights.digest.clone().into());
        row.insert("rl_reward_mean".into(), (sum / steps).into());
        if self.config.course.refine.is_some() {
            row.extend(super::refining::COUNTS.map(|name| (name.to_owned(), 0.into())));
            row.insert("replay_size".into(), self.schedule.position.pool.replay.len().into());
            row.insert("sft_loss".into(), json!(null));
        }
        let plain =
            |value: f64| if value.fract() == 0.0 { json!(value as i64) } else { json!(value) };
        row.extend(tally.into_iter().map(|(name, value)| (name, plain(value))));
        let path = self.config.folder.join(gate_scores(decision.round));
        replace_file(&path, format!("{:#}\n", json!(scores)))?;
        Ok(self.logs.append_decision(self.schedule.position.step, row)?)
    }

    fn kept_folder(&self, round: u64) -> PathBuf {
        let folder = self.config.folder.join(kept_adapter(round));
        std::path::absolute(&folder).unwrap_or(folder)
    }

    pub(super) fn final_policy(&self) -> Option<FinalPolicy> {
        let Gate { decisions, best_round: round, best_score: score, base_score, .. } =
            self.schedule.position.gate;
        let adapter = self.kept_folder(round).display().to_string();
        (decisions > 0).then_some(FinalPolicy { adapter, round, score, base_score })
    }

    /// Brings the files that show the gate's state into line with the committed one.
    pub(super) fn write_outcome(&self) -> Result<(), Error> {
        let Some(best) = self.final_policy() else { return Ok(()) };
        let folder = &self.config.folder;
        replace_file(&folder.join(FINAL_POLICY), format!("{}\n", best.adapter))?;
        if self.config.course.refine.is_some() {
            replace_file(&folder.join(REPLAY), refine::lines(&self.schedule.position.pool.replay))?;
        }
        let gate = &self.schedule.position.gate;
        for round in
            (0..gate.decisions).filter(|round| ![best.round, gate.kept.round].contains(round))
        {
            // Most are gone already, and one that stays does no harm.
            fs::remove_dir_all(self.kept_folder(round)).ok();
        }
        Ok(())
    }
}

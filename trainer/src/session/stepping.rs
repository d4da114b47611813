//! One step of a phase: lease, update, publish and report.

use std::time::Instant;

use rollcage_proto::v1::ticket_result::Outcome;
use rollcage_proto::v1::{Round, TicketResult};
use tokio::task::block_in_place;
use tonic::Status;

use super::Session;
use crate::batch::{Batch, link_to_step, take_groups};
use crate::position::{Place, Position};
use crate::queue::Leased;
use crate::rank::Lesson;
use crate::report::{Tally, logged};
use crate::schedule::{Action, EmptyStep};
use crate::update::Trained;
use crate::{Error, Event, Phase, Split, shortfall};

/// Steps between repeats of one kind of warning.
const WARNING_INTERVAL: u64 = 25;

impl Session<'_, '_> {
    /// Does nothing if it is stopped before the update.
    pub(super) async fn step(&mut self, phase: &Phase) -> Result<(), Error> {
        let events = self.events;
        let step = self.position().step + 1;
        let start = Instant::now();
        let waiting = |what: &str| events(Event::Waiting(what));
        let leasing = self.queue.lease(step, &self.schedule.position.history, &waiting);
        let digest = match self.stop.run_until_cancelled(leasing).await.transpose()? {
            Some(Leased::Batch(digest)) => digest,
            Some(Leased::CheckpointFirst) => return self.checkpoint().await,
            Some(Leased::EvaluateFirst) => return self.learn_environments().await,
            Some(Leased::Exhausted) => {
                self.schedule.ended_part(0);
                return Ok(());
            }
            None => return Ok(()),
        };
        let reading = self.stop.run_until_cancelled(self.read_results(step));
        let Some((mut results, sizes)) = reading.await.transpose()? else { return Ok(()) };
        results.iter().for_each(|result| link_to_step(result, step));
        self.learn_environments().await?;
        // Only now may a host have said that it has held-out items. The batch is leased again after.
        if matches!(self.next_action(), Action::Evaluate(_) | Action::EvaluateAside(_)) {
            return Ok(());
        }
        let leased = start.elapsed();
        let steps = phase.expected_steps(&self.roster.profiles);
        if step == self.position().place.start + 1 {
            for (name, unused, all) in phase.unused(&self.roster.profiles) {
                tracing::info!(
                    "{name}: {unused} of its {all} items go unused, since training ends after {steps} steps"
                );
            }
        }

        let Place { part, beta, .. } = self.position().place;
        let batch = match sizes {
            Some(sizes) => self.rank.fetch(step, part, &sizes).await?,
            None => Batch::AtHand(take_groups(&mut results, self.config, phase)?),
        };
        let lesson = Lesson { part, steps, beta };
        let training = || self.rank.lead(&lesson, batch, self.stop);
        let Some(trained) = block_in_place(training)? else { return Ok(()) };
        let updated = start.elapsed();

        self.schedule.stepped(digest, trained.updates);
        let position = &mut self.schedule.position;
        position.place.beta = trained.beta.or(beta);
        for result in &results {
            let next = position.next_numbers.entry(result.environment.clone()).or_default();
            *next = (result.number + 1).max(*next);
        }
        let sizes = self.store_weights().await?;
        self.queue.publish(&self.weights).await?;

        let total = start.elapsed();
        let tally = Tally(&results);
        let last_step = self.last_step();
        let mut metrics =
            tally.metrics(step, &self.roster.entries, &self.schedule.position.headline);
        metrics.extend(trained.metrics.clone());
        metrics.extend(sizes);
        let sampled = metrics["tokens/prompt"] + metrics["tokens/completion"];
        let own = [
            ("train/updates", self.schedule.position.updates as f64),
            ("groups/missing", shortfall::missing_groups(tally) as f64),
            ("train/skipped_not_finite", trained.not_finite as f64),
            ("time/done_share", step as f64 / last_step as f64),
            ("time/step_seconds", total.as_secs_f64()),
            ("time/wait_seconds", leased.as_secs_f64()),
            ("time/update_seconds", (updated - leased).as_secs_f64()),
            ("time/publish_seconds", (total - updated).as_secs_f64()),
            ("time/tokens_per_second", sampled / total.as_secs_f64()),
        ];
        metrics.extend(own.map(|(name, value)| (name.to_owned(), value)));
        if self.config.course.phases.len() > 1 {
            metrics.insert("train/phase".into(), self.schedule.phases_begun() as f64);
        }
        metrics.retain(|_, value| value.is_finite());
        self.logs.append(step, Split::Train, &metrics, logged(&self.roster.entries, &results))?;
        self.logs.append_batch(&self.weights, &results)?;
        events(Event::Stepped { step, last_step, metrics: &metrics });
        self.take_note(phase, tally, &trained);
        Ok(())
    }

    /// Where the run will end, as far as that can be known.
    pub(super) fn last_step(&self) -> u64 {
        let Position { step, place, .. } = self.position();
        let left = self.config.course.steps_from(place.round, place.part, &self.roster.profiles);
        place.start.saturating_add(left).max(*step)
    }

    fn warn_at_intervals(&mut self, kind: &'static str, warning: Option<String>) {
        let step = self.schedule.position.step;
        let quiet_until = self.quiet_until.entry(kind).or_default();
        if let Some(warning) = warning
            && step >= *quiet_until
        {
            tracing::warn!("step {step}: {warning}");
            *quiet_until = step + WARNING_INTERVAL;
        }
    }

    /// Warns of what went wrong in a step, and remembers it.
    fn take_note(&mut self, phase: &Phase, tally: Tally, trained: &Trained) {
        let step = self.schedule.position.step;
        if tally.mean_reward().is_finite() {
            self.schedule.count("reward_sum", tally.mean_reward());
            self.schedule.count("rewarded_steps", 1.0);
        }
        self.schedule.count("failed_groups", tally.failures());
        let unscored = tally.first_reason().map(|why| format!("items were left out: {why}"));
        self.warn_at_intervals("unscored", unscored);
        self.warn_at_intervals("truncated", tally.truncation_warning());
        self.warn_at_intervals("short", shortfall::warning(tally));
        let setbacks = &mut self.schedule.setbacks;
        setbacks.keep_only(|name| !phase.resting.contains(name) && self.roster.has(name));
        for (name, own) in tally.by_environment() {
            setbacks.note_scoring(name, own.common_fault());
        }
        let not_finite = "the loss or the update was not finite; lower optimizer.learning_rate";
        if trained.not_finite > 0 {
            tracing::warn!("step {step} was skipped: {not_finite}");
        }
        match (trained.updates, trained.not_finite) {
            (0, 0) if tally.count(Outcome::Empty) > 0.0 => {}
            (0, 0) => setbacks.empty_steps.push(EmptyStep {
                why: tally.why_empty(),
                is_fault: tally.reports().next().is_none(),
            }),
            (0, _) => {
                setbacks.empty_steps.push(EmptyStep { why: not_finite.into(), is_fault: true })
            }
            _ => setbacks.empty_steps.clear(),
        }
    }

    /// The step's results, and for ranks that are sharded, the size of each one's group in its place.
    async fn read_results(
        &self,
        step: u64,
    ) -> Result<(Vec<TicketResult>, Option<Vec<Option<u64>>>), Status> {
        let server = self.rank.server;
        if !self.rank.learner.is_sharded() {
            return Ok((server.read_round(Round::training(step)).await?, None));
        }
        let (results, sizes) = server.read_outline(step).await?;
        Ok((results, Some(sizes)))
    }
}

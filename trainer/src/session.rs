//! The training loop, from one attachment to the rollout server until the run ends or has to recover.

use std::time::Instant;

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use rollcage_model::Adapter;
use rollcage_proto::client::Server;
use rollcage_proto::v1::environment_status::State;
use rollcage_proto::v1::{Checkpoint, EnvironmentStatus, ScoredDataGroup, TicketResult, Version};
use rollcage_proto::{GroupLimits, ValidGroup, derive_seed};
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use crate::checkpoint::{Checkpoints, Position};
use crate::learner::{Learner, LearnerState};
use crate::logs::Logs;
use crate::queue::{Leased, Queue};
use crate::report::{Tally, logged};
use crate::{
    EnvironmentEntry, Error, Evaluation, Event, Split, Summary, Trainer, TrainerConfig, update,
};

/// Steps between repeats of one kind of warning.
const WARNING_INTERVAL: u64 = 25;

pub(crate) struct Session<'a> {
    config: &'a TrainerConfig,
    shape: &'a rollcage_model::AdapterShape,
    learner: &'a mut dyn Learner,
    stop: &'a CancellationToken,
    events: &'a (dyn Fn(Event) + Sync),
    queue: Queue,
    checkpoints: Checkpoints,
    logs: Logs,
    environments: Vec<EnvironmentEntry>,
    position: Position,
    /// The stored weights of `position.step`.
    weights: Version,
    committed: Option<Checkpoint>,
    /// Whether anything has happened since the last commit.
    dirty: bool,
    /// For each of the latest steps that made no update, why not.
    empty_steps: Vec<String>,
    /// The step from which each kind of warning may be given again.
    quiet_until: [u64; 2],
}

impl<'a> Session<'a> {
    pub(crate) async fn run(
        trainer: &'a mut Trainer,
        server: &Server,
        stop: &'a CancellationToken,
        events: &'a (dyn Fn(Event) + Sync),
    ) -> Result<Summary, Error> {
        let Trainer { config, shape, learner } = trainer;
        let attaching = Queue::attach(server, &config.plan, &config.environments);
        let Some((queue, committed)) = stop.run_until_cancelled(attaching).await.transpose()?
        else {
            return Ok(Summary { interrupted: true, ..Default::default() });
        };
        let checkpoints = Checkpoints::open(&config.folder)?;
        let (position, state) = match starting_point(config, &checkpoints, committed.as_ref())
            .await?
        {
            Some(name) => checkpoints.load(&name, &config.plan.model, &config.lora).await?,
            None => {
                let adapter =
                    Adapter::untrained(shape.clone(), derive_seed("adapter", &[config.plan.seed]));
                (Position::default(), LearnerState::new(adapter.values))
            }
        };
        learner.restore(state);
        let session = Session {
            logs: Logs::open(&config.folder, &position.log_lengths)?,
            dirty: committed.is_none(),
            learner: learner.as_mut(),
            weights: Version::default(),
            environments: Vec::new(),
            empty_steps: Vec::new(),
            quiet_until: [0; 2],
            config,
            shape,
            stop,
            events,
            queue,
            checkpoints,
            position,
            committed,
        };
        session.train().await
    }

    async fn train(mut self) -> Result<Summary, Error> {
        let settings = &self.config.train;
        self.store_weights().await?;
        self.checkpoint().await?;
        (self.events)(Event::Started { step: self.position.step });
        self.learn_environments().await?;
        loop {
            let stuck = self.empty_steps.len() as u64 >= settings.max_empty_steps.get();
            let finished = self.position.step >= settings.steps;
            self.evaluate_if_due(finished || (stuck && self.learner.updates() > 0)).await?;
            let ends = finished || stuck || self.stop.is_cancelled();
            if self.dirty
                && (ends || self.position.step.is_multiple_of(settings.checkpoint_every.get()))
            {
                self.checkpoint().await?;
            }
            if ends {
                return self.summary(stuck);
            }
            self.step().await?;
        }
    }

    /// A run that never made an update has failed, even if it reached its last step.
    fn summary(self, stuck: bool) -> Result<Summary, Error> {
        let (updates, interrupted) = (self.learner.updates(), self.stop.is_cancelled());
        let Position { step, first_evaluation, last_evaluation, .. } = self.position;
        match self.empty_steps.last() {
            Some(why) if !interrupted && (stuck || updates == 0) => {
                Err(Error::NothingToLearn(format!(
                    "stopped and saved at step {step}, with nothing learned in the last {} steps: {why}",
                    self.empty_steps.len()
                )))
            }
            _ => Ok(Summary { step, updates, interrupted, first_evaluation, last_evaluation }),
        }
    }

    /// Lease, update, store and publish. Does nothing if it is stopped before the update.
    async fn step(&mut self) -> Result<(), Error> {
        let (config, step, start) = (self.config, self.position.step + 1, Instant::now());
        let events = self.events;
        let waiting = |what: &str| events(Event::Waiting(what));
        let leasing = self.queue.lease(step, &self.position.history, &waiting);
        let (digest, mut results) =
            match self.stop.run_until_cancelled(leasing).await.transpose()? {
                Some(Leased::Batch { digest, results }) => (digest, results),
                Some(Leased::CheckpointFirst) => return self.checkpoint().await,
                None => return Ok(()),
            };
        self.learn_environments().await?;
        let leased = start.elapsed();

        let groups = take_groups(&mut results, config)?;
        let rate = config.optimizer.rate(self.learner.updates(), config.train.steps);
        let Some((measured, norm)) = block_in_place(|| {
            let measured =
                update::accumulate(self.learner, &config.grpo, &groups, &config.train, self.stop)?;
            let norm = update::apply(self.learner, &measured, rate);
            Some((measured, norm))
        }) else {
            return Ok(());
        };
        let updated = start.elapsed();

        (self.position.step, self.position.history, self.dirty) = (step, digest, true);
        for result in &results {
            let next = self.position.next_numbers.entry(result.environment.clone()).or_default();
            *next = (result.number + 1).max(*next);
        }
        self.store_weights().await?;
        self.queue.publish(&self.weights).await?;

        let (tally, total) = (Tally(&results), start.elapsed());
        let not_finite = norm.is_none() && !measured.is_empty();
        let mut metrics = tally.metrics(step, &self.environments);
        metrics.extend(measured.metrics());
        let sampled = metrics["tokens/prompt"] + metrics["tokens/completion"];
        let own = [
            ("train/grad_norm", norm.unwrap_or(f64::NAN)),
            ("train/learning_rate", rate),
            ("train/updates", self.learner.updates() as f64),
            ("train/skipped_not_finite", f64::from(u8::from(not_finite))),
            ("time/step_seconds", total.as_secs_f64()),
            ("time/wait_seconds", leased.as_secs_f64()),
            ("time/update_seconds", (updated - leased).as_secs_f64()),
            ("time/publish_seconds", (total - updated).as_secs_f64()),
            ("time/tokens_per_second", sampled / total.as_secs_f64()),
        ];
        metrics.extend(own.map(|(name, value)| (name.to_owned(), value)));
        metrics.retain(|_, value| value.is_finite());
        self.logs.append(step, Split::Train, &metrics, logged(&self.environments, &results))?;
        self.logs.append_batch(&self.weights, &results)?;
        events(Event::Stepped { step, metrics: &metrics });

        self.warn_of(tally);
        match norm {
            Some(_) => self.empty_steps.clear(),
            None if not_finite => {
                let why = "the loss or the update was not finite; lower optimizer.learning_rate";
                tracing::warn!("step {step} was skipped: {why}");
                self.empty_steps.push(why.into());
            }
            None => self.empty_steps.push(tally.why_empty()),
        }
        Ok(())
    }

    /// Environments come and go. Only those that can answer are evaluated.
    async fn learn_environments(&mut self) -> Result<(), Error> {
        let (config, events) = (self.config, self.events);
        let waiting = |what: &str| events(Event::Waiting(what));
        let listing = self.queue.environments(&config.plan, &waiting);
        let Some(listed) = self.stop.run_until_cancelled(listing).await.transpose()? else {
            return Ok(());
        };
        let entry = |status: EnvironmentStatus| {
            let is_own = config.plan.environments.iter().any(|name| name == status.name());
            let answers = match status.state() {
                State::Running => true,
                State::Loading | State::Silent => is_own,
                _ => false,
            };
            let takes_part = is_own
                || status.profile.is_some()
                || config.plan.outside.iter().any(|s| s.name == status.name());
            let entry =
                (config.describe)(&config.model_name, status.environment.filter(|_| takes_part)?);
            Some(EnvironmentEntry {
                steps_per_eval: entry.steps_per_eval.filter(|_| answers),
                ..entry
            })
        };
        self.environments = listed.into_iter().filter_map(entry).collect();
        Ok(())
    }

    fn warn_of(&mut self, tally: Tally) {
        let unscored = tally.first_reason().map(|why| format!("items were left out: {why}"));
        let step = self.position.step;
        for (warning, quiet_until) in
            [unscored, tally.truncation_warning()].into_iter().zip(&mut self.quiet_until)
        {
            if let Some(warning) = warning.filter(|_| step >= *quiet_until) {
                tracing::warn!("step {step}: {warning}");
                *quiet_until = step + WARNING_INTERVAL;
            }
        }
    }

    /// An evaluation that is interrupted leaves no trace, and runs when the run resumes.
    async fn evaluate_if_due(&mut self, last: bool) -> Result<(), Error> {
        let (step, environments, events) = (self.position.step, &self.environments, self.events);
        let due = environments.iter().filter(|entry| {
            entry.steps_per_eval.is_some_and(|every| last || step.is_multiple_of(every))
        });
        let names: Vec<String> = due.map(|entry| entry.environment.name.clone()).collect();
        if names.is_empty()
            || self.position.last_evaluation.as_ref().is_some_and(|done| done.step == step)
        {
            return Ok(());
        }
        let waiting = |what: &str| events(Event::Waiting(what));
        let evaluating = self.queue.evaluate(&self.weights, names, &waiting);
        let Some(results) = self.stop.run_until_cancelled(evaluating).await.transpose()? else {
            return Ok(());
        };
        let evaluation = Evaluation::new(step, environments, &results);
        self.logs.append(step, Split::Eval, &evaluation.metrics, &results)?;
        events(Event::Evaluated(&evaluation));
        self.position.first_evaluation.get_or_insert_with(|| evaluation.clone());
        (self.position.last_evaluation, self.dirty) = (Some(evaluation), true);
        Ok(())
    }

    fn adapter(&self) -> Adapter {
        Adapter { shape: self.shape.clone(), values: self.learner.parameters() }
    }

    async fn store_weights(&mut self) -> Result<(), Error> {
        let bytes = block_in_place(|| self.adapter().to_bytes(&self.config.plan.model));
        self.weights = self.queue.store(self.position.step, bytes.into()).await?;
        Ok(())
    }

    /// Writes the checkpoint, commits it, and only then writes `adapter/` and cleans up. With
    /// nothing new, committing the last one again tells the server where the run now ends.
    async fn checkpoint(&mut self) -> Result<(), Error> {
        let config = self.config;
        let checkpoint = match self.committed.clone().filter(|_| !self.dirty) {
            Some(unchanged) => unchanged,
            None => {
                self.position.log_lengths = self.logs.sync()?;
                let state = self.learner.state();
                Checkpoint {
                    name: self
                        .checkpoints
                        .save(&self.position, &state, &config.plan.model, &config.lora)
                        .await?,
                    weights: Some(self.weights.clone()),
                    history: self.position.history.clone(),
                    positions: self.position.next_numbers.clone(),
                }
            }
        };
        self.queue.commit(self.committed.as_ref(), &checkpoint, config.train.steps).await?;
        block_in_place(|| self.adapter().save(&config.folder.join("adapter"), &config.model_name))?;
        if let Some(previous) = self.committed.replace(checkpoint).filter(|_| self.dirty) {
            self.checkpoints
                .delete_before(previous.step().saturating_sub(config.plan.max_staleness))
                .await?;
        }
        self.dirty = false;
        Ok(())
    }
}

/// The checkpoint to go on from. Any newer than the committed one is ignored.
async fn starting_point(
    config: &TrainerConfig,
    checkpoints: &Checkpoints,
    committed: Option<&Checkpoint>,
) -> Result<Option<String>, Error> {
    if let Some(committed) = committed {
        return Ok(Some(committed.name.clone()));
    }
    match checkpoints.newest().await? {
        Some(name) if !config.restore => Err(Error::Checkpoint(format!(
            "the queue is empty, but {} holds {name}; pass --restore to go on from it, or choose a new --out",
            config.folder.display()
        ))),
        newest => Ok(newest),
    }
}

fn take_groups(
    results: &mut [TicketResult],
    config: &TrainerConfig,
) -> Result<Vec<ValidGroup>, Status> {
    let plan = &config.plan;
    let limits = GroupLimits { vocab_size: plan.vocab_size, context_length: plan.context_length };
    let group_of = |result: &mut TicketResult| {
        let mut group = result.scored.as_mut()?.group.take()?;
        if config.train.shuffle_rewards {
            shuffle_rewards(
                &mut group,
                derive_seed(
                    &format!("shuffle/{}", result.environment),
                    &[plan.seed, result.number],
                ),
            );
        }
        Some(
            ValidGroup::new(group, limits)
                .map_err(|error| Status::data_loss(format!("a queued group is damaged: {error}"))),
        )
    };
    results.iter_mut().filter_map(group_of).collect()
}

fn shuffle_rewards(group: &mut ScoredDataGroup, seed: u64) {
    let mut scores: Vec<_> = group.trajectories.iter().map(|trajectory| trajectory.score).collect();
    scores.shuffle(&mut ChaCha8Rng::seed_from_u64(seed));
    group
        .trajectories
        .iter_mut()
        .zip(scores)
        .for_each(|(trajectory, score)| trajectory.score = score);
}

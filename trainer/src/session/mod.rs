//! The training loop, from one attachment to the rollout server until the run ends or has to recover.
//!
//! It does what the schedule says. `stepping` does a phase's work and `refining` the other parts';
//! `judging` evaluates and works the gate; `starting` loads, `saving` commits, and `keeping`
//! leaves the weights of some steps.

mod judging;
mod keeping;
mod refining;
mod saving;
mod starting;
mod stepping;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use rollcage_proto::v1::{EnvironmentStatus, Version};
use rollcage_run_folder::RECIPE;
use rollcage_storage::replace_file;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use self::saving::Committed;
use crate::checkpoint::{Checkpoints, Extent};
use crate::course::Part;
use crate::logs::Logs;
use crate::position::Position;
use crate::publishing::Chain;
use crate::queue::Queue;
use crate::rank::Rank;
use crate::roster::Roster;
use crate::schedule::{Action, Facts, Schedule};
use crate::{Error, Event, Summary, TrainerConfig, changes};

pub(crate) struct Session<'a, 'rank> {
    config: &'a TrainerConfig,
    rank: &'a mut Rank<'rank>,
    stop: &'a CancellationToken,
    events: &'a (dyn Fn(Event) + Sync),
    queue: &'a Queue,
    checkpoints: Checkpoints<'a>,
    logs: Logs,
    schedule: Schedule<'a>,
    roster: Roster,
    /// The learner's weights, as the rollout server has stored them.
    weights: Version,
    chain: Chain,
    committed: Option<Committed>,
    /// The step from which each kind of warning may be given again.
    quiet_until: BTreeMap<&'static str, u64>,
}

impl<'a, 'rank> Session<'a, 'rank> {
    pub(crate) async fn run(
        rank: &'a mut Rank<'rank>,
        queue: &'a Queue,
        stop: &'a CancellationToken,
        events: &'a (dyn Fn(Event) + Sync),
    ) -> Result<Summary, Error> {
        let Some(committed) = stop.run_until_cancelled(queue.confirm()).await.transpose()? else {
            return Ok(Summary { interrupted: true, ..Default::default() });
        };
        let config = rank.config;
        let checkpoints = Checkpoints::at(&config.checkpoints, rank.trainee)?;
        let position = starting::take_up(rank, &checkpoints, committed.as_ref()).await?;
        let has_gate = config.course.gate.is_some();
        let committed = committed.map(|checkpoint| Committed::new(checkpoint, &position));
        let session = Session {
            logs: Logs::open(&config.folder, position.step, &position.log_lengths, has_gate)?,
            schedule: Schedule::new(&config.course, position, committed.is_some()),
            roster: Roster::default(),
            weights: Version::default(),
            chain: Chain::default(),
            quiet_until: BTreeMap::new(),
            config,
            rank,
            stop,
            events,
            queue,
            checkpoints,
            committed,
        };
        session.train().await
    }

    fn position(&self) -> &Position {
        &self.schedule.position
    }

    fn next_action(&self) -> Action<'a> {
        let evaluated = &self.roster.evaluated();
        let is_newcomer = |name: &&String| {
            !self.config.plan.environments.contains(name)
                && !self.position().baselined.contains(*name)
        };
        let newcomers = evaluated.iter().map(|(name, _)| name).filter(is_newcomer);
        let wanted_aside = BTreeSet::from_iter(newcomers.chain(&self.roster.requested).cloned());
        self.schedule.next(&Facts {
            weights_digest: &self.weights.digest,
            evaluated,
            wanted_aside: &Vec::from_iter(wanted_aside),
            is_told_to_stop: self.stop.is_cancelled(),
        })
    }

    async fn train(mut self) -> Result<Summary, Error> {
        self.spare_other_adapter().await?;
        self.store_weights().await?;
        self.checkpoint().await?;
        (self.events)(Event::Started { step: self.position().step });
        self.announce_part();
        self.learn_environments().await?;
        self.check_held_out().await?;
        if !self.schedule.is_over() {
            replace_file(&self.config.folder.join(RECIPE), &self.config.recipe_text)?;
        }
        loop {
            let action = self.next_action();
            let start = Instant::now();
            let is_work = matches!(action, Action::Step(_) | Action::Errand(_) | Action::Distil(_));
            match action {
                Action::Gate(settings) => self.work_gate(settings).await?,
                Action::Evaluate(names) => self.evaluate(names).await.map(drop)?,
                Action::EvaluateAside(names) => self.evaluate_aside(names).await?,
                Action::Checkpoint => self.checkpoint().await?,
                Action::Step(phase) => {
                    let span = tracing::info_span!("step", step = self.position().step + 1);
                    self.step(phase).instrument(span).await?
                }
                Action::Errand(name) => self.gather(name).await?,
                Action::Distil(settings) => self.distil(settings).await?,
                Action::Advance => self.advance().await?,
                Action::Finish => return self.finish().await,
            }
            if is_work {
                let name = format!("seconds_{}", self.schedule.part().name());
                self.schedule.count(&name, start.elapsed().as_secs_f64());
            }
        }
    }

    /// Goes on to the next part, with a fresh optimizer.
    async fn advance(&mut self) -> Result<(), Error> {
        self.queue.confirm().await?;
        self.rank.forget_optimizer().await?;
        let part = self.schedule.next_part();
        let reference = match part {
            Part::Phase(_) => {
                Some(self.rank.save(&self.checkpoints, None, Extent::Parameters).await?)
            }
            _ => None,
        };
        self.rank.set_reference(starting::needs_reference(part)).await?;
        self.schedule.advanced(reference);
        self.checkpoint().await?;
        self.announce_part();
        Ok(())
    }

    fn announce_part(&self) {
        let course = &self.config.course;
        let has_several = course.parts().len() > 1 || course.rounds > 1;
        if has_several && !self.schedule.is_part_over() {
            let round = self.position().place.round + 1;
            (self.events)(Event::Began { round, part: self.schedule.part().name() });
        }
    }

    async fn finish(mut self) -> Result<Summary, Error> {
        let interrupted = self.stop.is_cancelled();
        if !interrupted && let Some(error) = self.schedule.failure() {
            return Err(error);
        }
        if !interrupted {
            self.prune_at_the_end().await;
        }
        let final_policy = self.final_policy();
        let Position { step, updates, first_evaluation, last_evaluation, best, .. } =
            self.schedule.position;
        Ok(Summary {
            step,
            updates,
            interrupted,
            first_evaluation,
            last_evaluation,
            best,
            final_policy,
        })
    }

    /// Settings that no step will be trained with leave no trace.
    fn record_changes(&mut self, listed: &[EnvironmentStatus]) -> Result<(), Error> {
        if self.schedule.is_over() {
            return Ok(());
        }
        let (recipe, position) = (&self.config.recipe, &mut self.schedule.position);
        let before = if position.settings.is_null() { recipe } else { &position.settings };
        let now = changes::settings(recipe, listed, before);
        self.logs.append_changes(position.step, &changes::between(before, &now))?;
        position.settings = now;
        Ok(())
    }

    async fn learn_environments(&mut self) -> Result<(), Error> {
        let config = self.config;
        let events = self.events;
        let waiting = |what: &str| events(Event::Waiting(what));
        let listing = self.queue.environments(&config.plan, &waiting);
        if let Some(listed) = self.stop.run_until_cancelled(listing).await.transpose()? {
            self.record_changes(&listed)?;
            self.roster.update(config, listed);
            self.schedule.position.headline.settle(&config.plan, &self.roster.entries);
        }
        Ok(())
    }
}

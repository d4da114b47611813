//! The parts of a round that gather pairs, and the one that trains on them.

use rollcage_proto::derive_seed;
use rollcage_proto::errand::{CRITIQUE, Harvest, Pair};
use rollcage_proto::v1::{Environment, Errand, ScoredDataGroup, Trajectory};
use rollcage_storage::replace_file;
use serde_json::json;
use tokio::task::block_in_place;

use super::Session;
use crate::batch::Batch;
use crate::checkpoint::Extent;
use crate::rank::Lesson;
use crate::{Error, RefineSettings, refine};

/// What every record of a round has, even when nothing was counted.
pub(super) const COUNTS: [&str; 6] = [
    "chunks_rated",
    "pairs_curated",
    "revisions_better",
    "pairs_trained",
    "judge_failures",
    "source_failures",
];

fn group_of(pair: &Pair) -> ScoredDataGroup {
    let trajectories = vec![Trajectory { tokens: pair.response_ids.clone(), ..Default::default() }];
    ScoredDataGroup {
        prompt: pair.prompt_ids.clone(),
        trajectories,
        temperature: 1.0,
        ..Default::default()
    }
}

impl Session<'_, '_> {
    /// Sends the environments that gather pairs on an errand, and keeps what they bring back.
    pub(super) async fn gather(&mut self, name: &str) -> Result<(), Error> {
        let round = self.position().place.round + 1;
        let for_each_item = name == CRITIQUE;
        let seen =
            Vec::from_iter(self.schedule.position.pool.seen.iter().filter(|_| !for_each_item));
        let errand = Errand {
            name: name.into(),
            context_json: json!({"round": round, "seen": seen}).to_string(),
            for_each_item,
        };
        let config = self.config;
        let describe = |own: &Environment| (config.describe)(&config.base.name, own.clone());
        let gatherers =
            config.environments.iter().map(describe).filter(|entry| entry.gathers_pairs);
        let names = gatherers.map(|entry| entry.environment.name).collect();
        let Some(results) = self.send_on_errand(names, errand).await? else { return Ok(()) };

        let lost = Vec::from_iter(results.iter().filter(|result| result.report().is_none()));
        if let Some(first) = lost.first() {
            tracing::warn!(
                "{name}: {} of {} came to nothing: {}",
                lost.len(),
                results.len(),
                first.reason
            );
            self.schedule.count("failed_errands", lost.len() as f64);
        }
        for report in results.iter().filter_map(|result| result.report()) {
            let Harvest { pairs, seen, counts } =
                serde_json::from_str(&report.observation_json).unwrap_or_default();
            self.schedule
                .position
                .pool
                .accepted
                .extend(pairs.into_iter().map(|pair| Pair { round, ..pair }));
            self.schedule.position.pool.seen.extend(seen);
            counts.into_iter().for_each(|(name, count)| self.schedule.count(&name, count as f64));
        }
        self.schedule.ended_part(0);
        Ok(())
    }

    /// Supervised training on the round's pairs and the replay buffer. It takes no batch from the
    /// queue, so it is no step. If it is stopped, nothing changes.
    pub(super) async fn distil(&mut self, settings: &RefineSettings) -> Result<(), Error> {
        let config = self.config;
        let round = self.position().place.round + 1;
        self.queue.confirm().await?;
        let before = self.rank.save(&self.checkpoints, None, Extent::Parameters).await?;

        let mut batches = Vec::new();
        let mut pairs = 0;
        for epoch in 0..settings.sft_epochs.get() {
            let lesson = self
                .schedule
                .position
                .pool
                .lesson(derive_seed("distil", &[config.plan.seed, round, epoch.into()]));
            pairs = lesson.len();
            for batch in lesson.chunks(settings.sft_batch_size.get()) {
                batches.push(
                    batch
                        .iter()
                        .map(|pair| config.checked(group_of(pair)))
                        .collect::<Result<Vec<_>, _>>()?,
                );
            }
        }
        let steps = batches.len() as u64;
        let mut updates = 0;
        let mut loss = 0.0;
        let lesson = Lesson { part: self.position().place.part, steps, beta: None };
        for groups in batches {
            let training = || self.rank.lead(&lesson, Batch::AtHand(groups), self.stop);
            let Some(trained) = block_in_place(training)? else {
                // The optimizer was new, as at the start of every part.
                return self.rank.load(&self.checkpoints, &before, Extent::Parameters).await;
            };
            updates += trained.updates;
            loss += trained.metrics.get("train/loss").copied().unwrap_or(f64::NAN);
        }
        self.schedule.count("pairs_trained", pairs as f64);
        self.schedule.count("sft_loss", loss / steps as f64);
        if !settings.discard_raw_after_distill {
            let path = config.folder.join(rollcage_run_folder::pairs(round));
            replace_file(&path, refine::lines(&self.schedule.position.pool.accepted))?;
        }
        self.schedule.ended_part(updates);
        self.store_weights().await.map(drop)
    }
}

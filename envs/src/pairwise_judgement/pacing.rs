//! How many rollouts and evaluations a host has in flight, and how the first give way to the second.

use std::num::NonZeroU16;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, watch};

use crate::options::{OptionsError, Reader, section};

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
enum EvalHandling {
    StopTrain,
    LimitTrain,
    None,
}

const SIXTEEN: NonZeroU16 = NonZeroU16::new(16).unwrap();

section! {
    pub(super) struct Pacing {
        /// During an evaluation, rollouts pause (STOP_TRAIN), slow down (LIMIT_TRAIN) or carry on (NONE)
        eval_handling: EvalHandling = EvalHandling::LimitTrain,
        /// The share of rollouts that LIMIT_TRAIN leaves in flight, and at least one
        eval_limit_ratio: f64 = 0.1,
        /// Groups in flight on a host, for each inference worker
        max_num_workers_per_node: NonZeroU16 = SIXTEEN,
        /// Held-out items in flight on a host
        max_eval_workers: NonZeroU16 = SIXTEEN,
    }
}

#[derive(Clone, Copy, Default)]
struct InFlight {
    groups: usize,
    /// Waiting ones too.
    evaluations: usize,
}

impl Pacing {
    pub(super) fn read(reader: &mut Reader) -> Result<Self, OptionsError> {
        let pacing: Self = reader.read()?;
        let is_share = (0.0..=1.0).contains(&pacing.eval_limit_ratio);
        reader.require("eval_limit_ratio", is_share, "be from 0 to 1");
        Ok(pacing)
    }

    fn has_room(&self, now: InFlight, workers: usize) -> bool {
        let usual = usize::from(self.max_num_workers_per_node.get()) * workers.max(1);
        let most = match (now.evaluations, self.eval_handling) {
            (0, _) | (_, EvalHandling::None) => usual,
            (_, EvalHandling::LimitTrain) => {
                ((usual as f64 * self.eval_limit_ratio) as usize).max(1)
            }
            (_, EvalHandling::StopTrain) => 0,
        };
        now.groups < most
    }
}

pub(super) struct Pacer {
    pacing: Pacing,
    in_flight: watch::Sender<InFlight>,
    /// Makes groups start in the order of their tickets.
    next_group: Semaphore,
    evaluations: Semaphore,
}

/// Counts out when dropped, so that a cancelled rollout does too.
struct Counted<'a>(&'a Pacer, fn(&mut InFlight));

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.in_flight.send_modify(self.1);
    }
}

impl Pacer {
    pub(super) fn new(pacing: Pacing) -> Self {
        let evaluations = Semaphore::new(pacing.max_eval_workers.get().into());
        Self {
            pacing,
            in_flight: watch::Sender::default(),
            next_group: Semaphore::new(1),
            evaluations,
        }
    }

    /// Waits for room, which is held until the answer is dropped.
    pub(super) async fn start_group(&self, workers: usize) -> impl Send {
        let _turn = self.next_group.acquire().await;
        self.in_flight.subscribe().wait_for(|&now| self.pacing.has_room(now, workers)).await.ok();
        self.in_flight.send_modify(|now| now.groups += 1);
        Counted(self, |now| now.groups -= 1)
    }

    pub(super) async fn start_evaluation(&self) -> impl Send {
        self.in_flight.send_modify(|now| now.evaluations += 1);
        (Counted(self, |now| now.evaluations -= 1), self.evaluations.acquire().await)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use serde_json::json;

    use super::*;

    /// How many groups start on two workers while `evaluating` items are offered, and how many of those.
    fn admitted(options: serde_json::Value, evaluating: usize) -> (usize, usize) {
        let pacer = Pacer::new(serde_json::from_value(options).unwrap());
        let items =
            Vec::from_iter((0..evaluating).flat_map(|_| pacer.start_evaluation().now_or_never()));
        let groups = Vec::from_iter((0..99).flat_map(|_| pacer.start_group(2).now_or_never()));
        let counts = (groups.len(), items.len());
        drop((items, groups));
        assert!(pacer.start_group(2).now_or_never().is_some());
        counts
    }

    #[test]
    fn rollouts_give_way_to_an_evaluation_as_the_options_say() {
        assert_eq!(admitted(json!({"max_num_workers_per_node": 5}), 0), (10, 0));
        assert_eq!(admitted(json!({}), 20), (3, 16));
        assert_eq!(admitted(json!({"eval_limit_ratio": 0, "max_eval_workers": 2}), 5), (1, 2));
        assert_eq!(admitted(json!({"eval_handling": "STOP_TRAIN"}), 1), (0, 1));
        assert_eq!(admitted(json!({"eval_handling": "NONE"}), 1), (32, 1));
    }
}

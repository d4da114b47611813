//! A checked request: one prompt and the sequences that continue it.

use std::sync::Arc;

use futures::channel::mpsc::UnboundedSender;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rollcage_kernels::{Draw, Drawn, Ranking, Target};
use rollcage_proto::v1::{FinishReason, TokenSet, Trajectory};

/// Whether a completion ends with these tokens.
pub(crate) type StopRule = Box<dyn Fn(&[u32]) -> bool + Send>;

pub(crate) struct Job {
    pub(crate) prompt: Vec<u32>,
    pub(crate) members: Vec<Member>,
    /// The distribution that tokens are drawn from, or scored under.
    pub(crate) distribution: Draw,
    pub(crate) max_new_tokens: usize,
    pub(crate) stops: StopRule,
    /// Its trajectories are to have `routes`.
    pub(crate) wants_routes: bool,
    /// Hears of each token as it is settled. The limit on an answer's size bounds the channel.
    pub(crate) watcher: Option<UnboundedSender<Settled>>,
}

pub(crate) struct Settled {
    pub(crate) member: usize,
    pub(crate) token: u32,
    pub(crate) ranking: Ranking,
    /// Unspecified while the member goes on.
    pub(crate) finish_reason: FinishReason,
}

pub(crate) struct Member {
    /// Has a log-probability for each position that is settled.
    pub(crate) trajectory: Trajectory,
    /// Absent when the tokens are given, and only scored.
    random: Option<ChaCha8Rng>,
}

/// What is wanted at one position.
pub(crate) enum Question {
    Draw(Draw),
    Score(Target),
}

impl Member {
    pub(crate) fn sampled(seed: u64, stream: u64) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        random.set_stream(stream);
        Self { trajectory: Trajectory::default(), random: Some(random) }
    }

    pub(crate) fn given(tokens: Vec<u32>) -> Self {
        Self { trajectory: Trajectory { tokens, ..Default::default() }, random: None }
    }

    pub(crate) fn is_finished(&self) -> bool {
        match self.random {
            Some(_) => self.trajectory.finish_reason() != FinishReason::Unspecified,
            None => self.settled() == self.trajectory.tokens.len(),
        }
    }

    pub(crate) fn settled(&self) -> usize {
        self.trajectory.logprobs.len()
    }

    /// The tokens that have to pass through the model. A last given token predicts nothing.
    pub(crate) fn inputs(&self) -> &[u32] {
        let tokens = &self.trajectory.tokens;
        &tokens[..tokens.len().saturating_sub(usize::from(self.random.is_none()))]
    }

    /// Call once for each position, in order: a draw advances the random stream.
    pub(crate) fn question(&mut self, position: usize, distribution: &Draw) -> Question {
        match &mut self.random {
            Some(random) => {
                Question::Draw(Draw { uniform: random.random(), ..distribution.clone() })
            }
            None if distribution.ranks.is_some() => Question::Draw(Draw {
                forced: Some(self.trajectory.tokens[position]),
                ..distribution.clone()
            }),
            None => Question::Score(Target {
                token: self.trajectory.tokens[position],
                temperature: distribution.temperature,
                allowed: distribution.allowed.as_ref().map(Arc::clone),
            }),
        }
    }
}

impl Job {
    pub(crate) fn record(&mut self, member: usize, Drawn { token, logprob, kept, ranking }: Drawn) {
        let Member { trajectory, random } = &mut self.members[member];
        trajectory.logprobs.push(logprob);
        if random.is_some() {
            trajectory.tokens.push(token);
            trajectory.kept.extend(kept.map(|ids| TokenSet { ids }));
            if (self.stops)(&trajectory.tokens) {
                trajectory.set_finish_reason(FinishReason::Stop);
            } else if trajectory.tokens.len() == self.max_new_tokens {
                trajectory.set_finish_reason(FinishReason::Length);
            }
        }
        if let (Some(watcher), Some(ranking)) =
            (&self.watcher, ranking.filter(|_| logprob.is_finite()))
        {
            let finish_reason = trajectory.finish_reason();
            // A watcher that has gone is about to cancel the job.
            watcher.unbounded_send(Settled { member, token, ranking, finish_reason }).ok();
        }
    }
}

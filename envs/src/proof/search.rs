//! One search: a program is grown piece by piece, and the verifier is asked about each step.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use rollcage_proto::v1::Trajectory;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::lexer::lex;
use super::problem::{Language, Problem};
use super::tree::{Tree, Widening};
use super::verifier::{Verdict, Verifiers};
use crate::error::RolloutError;
use crate::options::section;

const FENCE: &str = "```";
/// Selections in a row that may end at the depth limit, before the tree counts as used up.
const MAX_DEAD_ENDS: u32 = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Feedback {
    Verifier,
    Human,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Mode {
    Tree,
    Whole,
}

section! {
    pub(super) struct SearchOptions {
        /// `tree`, or `whole` to sample whole programs until one passes
        pub(super) mode: Mode = Mode::Tree,
        /// Pieces in one search
        pub(super) max_generations: u32 = 100,
        /// Sampled tokens in one search
        token_limit: Option<u32> = None,
        /// Tries at a step in one search
        expansion_count: Option<u32> = None,
        /// Minutes for one search
        mins_timeout: Option<f64> = None,
        /// Pieces in one step
        pub(super) max_completion_depth: u32 = 30,
        /// Tokens in one piece
        pub(super) max_new_tokens: u32 = 100,
        /// Tokens in one program, in `whole` mode
        pub(super) max_program_tokens: u32 = 512,
        /// `retry` or `sibling`
        widening: Widening = Widening::Retry,
        /// How much a seldom visited node is favoured
        discovery_factor: f64 = 0.35,
        /// The prior of another try from the same point
        widen_policy_value: f64 = 0.2,
        /// Who rewards a step in training: `verifier`, `human` or `none`
        pub(super) feedback: Feedback = Feedback::Verifier,
        /// For each piece of a good step, and against each of a bad one
        step_reward: f32 = 1.0,
        /// For each piece on a solution's path
        solution_reward: f32 = 10.0,
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Piece {
    pub(super) sampled: Trajectory,
    /// All that the model has written, up to this piece's end.
    pub(super) written: String,
    /// The model ended its text, or has no room for more.
    pub(super) is_last: bool,
}

/// The model, and the person who may be watching it.
#[tonic::async_trait]
pub(super) trait Author: Send {
    /// The piece after `ids`, which ends with a token that holds one of `stops`.
    async fn write(
        &mut self,
        ids: &[u32],
        stops: &[&str],
        max_tokens: u32,
    ) -> Result<Piece, RolloutError>;
    /// The person's reply to a good step.
    async fn ask(&mut self, context: String, step: String) -> Result<String, RolloutError>;
}

pub(super) struct Step {
    pieces: Vec<Piece>,
    pub(super) text: String,
}

/// One of PPO's samples.
pub(super) struct Rewarded {
    /// What the model had written before.
    pub(super) before: Vec<u32>,
    pub(super) sampled: Trajectory,
    pub(super) text: String,
    pub(super) reward: f32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    /// With the file that passed.
    Solved(String),
    Budget,
    GaveUp,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Counts {
    pub(super) pieces: u32,
    pub(super) tokens: u32,
    expansions: u32,
    pub(super) verifier_calls: u32,
    pub(super) cache_hits: u32,
    pub(super) verdicts: BTreeMap<String, u32>,
    pub(super) refusals: BTreeMap<String, u32>,
    pub(super) replies: BTreeMap<String, u32>,
}

pub(super) struct Search<'a> {
    options: &'a SearchOptions,
    problem: &'a Problem,
    verifiers: &'a Arc<Verifiers>,
    feedback: Feedback,
    start: Instant,
    known: HashMap<String, Verdict>,
    /// The partial programs that the tree has.
    reached: HashSet<String>,
    pub(super) tree: Tree<Step>,
    pub(super) rewarded: Vec<Rewarded>,
    pub(super) counts: Counts,
    pub(super) verifier_seconds: f64,
}

fn tally(counts: &mut BTreeMap<String, u32>, name: &str) {
    *counts.entry(name.into()).or_default() += 1;
}

fn ids<'a>(pieces: impl IntoIterator<Item = &'a Piece>) -> Vec<u32> {
    pieces.into_iter().flat_map(|piece| piece.sampled.tokens.iter().copied()).collect()
}

/// What `piece` added to `before`.
fn added<'a>(before: Option<&Piece>, piece: &'a Piece) -> &'a str {
    let same = before
        .into_iter()
        .flat_map(|before| before.written.chars())
        .zip(piece.written.chars())
        .take_while(|(a, b)| a == b);
    &piece.written[same.map(|(_, c)| c.len_utf8()).sum()..]
}

impl<'a> Search<'a> {
    pub(super) fn new(
        options: &'a SearchOptions,
        problem: &'a Problem,
        verifiers: &'a Arc<Verifiers>,
        feedback: Feedback,
    ) -> Self {
        Self {
            tree: Tree::new(options.widening, options.discovery_factor, options.widen_policy_value),
            start: Instant::now(),
            known: HashMap::new(),
            reached: HashSet::new(),
            rewarded: Vec::new(),
            counts: Counts::default(),
            verifier_seconds: 0.0,
            options,
            problem,
            verifiers,
            feedback,
        }
    }

    pub(super) async fn run(
        &mut self,
        author: &mut dyn Author,
        seed: u64,
    ) -> Result<Ending, RolloutError> {
        let (mut random, mut dead_ends, mut again) = (ChaCha8Rng::seed_from_u64(seed), 0, None);
        while dead_ends < MAX_DEAD_ENDS
            && self.options.expansion_count.is_none_or(|most| self.counts.expansions < most)
        {
            let leaf = again.take().unwrap_or_else(|| self.tree.select(&mut random));
            let path = self.tree.path(leaf);
            let (depth, before) = (
                1 + path.len(),
                Vec::from_iter(path.into_iter().flat_map(|step| step.pieces.clone())),
            );
            if depth >= self.problem.max_depth {
                dead_ends += 1;
                self.tree.back_up(leaf, -1.0);
                continue;
            }
            (dead_ends, self.counts.expansions) = (0, self.counts.expansions + 1);
            let Some((pieces, verdict)) = self.step(&before, author).await? else { break };
            let (all, reward) = ([&before[..], &pieces].concat(), self.options.step_reward);
            let text = added(before.last(), &all[all.len() - 1]).to_owned();
            if let Verdict::Bad(_) = verdict {
                self.reward(
                    &all,
                    before.len(),
                    (self.feedback == Feedback::Verifier).then_some(-reward),
                );
                self.tree.back_up(leaf, -1.0);
                continue;
            }
            let key = match self.feedback {
                Feedback::Verifier => 'y',
                Feedback::None => ' ',
                Feedback::Human => self.key(before.last(), &text, author).await?,
            };
            self.reward(
                &all,
                before.len(),
                [('y', reward), ('n', -reward)]
                    .into_iter()
                    .find(|(known, _)| *known == key)
                    .map(|(_, r)| r),
            );
            match (key, verdict) {
                ('f', _) => return Ok(Ending::GaveUp),
                ('n', _) => again = Some(leaf),
                // A repeat is no progress. As a new branch it would draw the search from the first one.
                _ if !self.reached.insert(all[all.len() - 1].written.clone()) => {
                    self.tree.back_up(leaf, -1.0);
                }
                (_, verdict) => {
                    self.tree.grow(leaf, Step { pieces, text });
                    if let Verdict::Solution(file) = verdict {
                        self.reward(
                            &all,
                            0,
                            (self.feedback != Feedback::None)
                                .then_some(self.options.solution_reward),
                        );
                        return Ok(Ending::Solved(file));
                    }
                }
            }
        }
        Ok(Ending::Budget)
    }

    async fn key(
        &mut self,
        before: Option<&Piece>,
        step: &str,
        author: &mut dyn Author,
    ) -> Result<char, RolloutError> {
        let context =
            format!("{}{}", self.problem.preamble, before.map_or("", |piece| &piece.written));
        let first = author.ask(context, step.into()).await?.trim_start().chars().next();
        let key = first.map(|key| key.to_ascii_lowercase()).filter(|key| "ynf".contains(*key));
        tally(&mut self.counts.replies, &key.map_or("other".into(), String::from));
        Ok(key.unwrap_or(' '))
    }

    /// Gives `reward` to each of a path's pieces from `first` on.
    fn reward(&mut self, pieces: &[Piece], first: usize, reward: Option<f32>) {
        let Some(reward) = reward else { return };
        for (at, piece) in pieces
            .iter()
            .enumerate()
            .skip(first)
            .filter(|(_, piece)| !piece.sampled.tokens.is_empty())
        {
            let text = added(pieces[..at].last(), piece).into();
            self.rewarded.push(Rewarded {
                before: ids(&pieces[..at]),
                sampled: piece.sampled.clone(),
                text,
                reward,
            });
        }
    }

    /// The tokens that the next piece may have, unless the budget is spent.
    fn room(&self) -> Option<u32> {
        let (options, minutes) = (self.options, self.start.elapsed().as_secs_f64() / 60.0);
        let most = if options.mode == Mode::Tree {
            options.max_new_tokens
        } else {
            options.max_program_tokens
        };
        let left = options.token_limit.unwrap_or(u32::MAX).saturating_sub(self.counts.tokens);
        let has_time = options.mins_timeout.is_none_or(|limit| minutes < limit);
        (has_time && left > 0 && self.counts.pieces < options.max_generations)
            .then_some(most.min(left))
    }

    fn stops(&self) -> &'static [&'static str] {
        // With the theorem open, a whole program is over at its first `Qed`.
        let is_open = |[name, _]: &[String; 2]| {
            super::coq::opening_of(&self.problem.preamble, name).is_some()
        };
        match (self.options.mode, self.problem.language) {
            (Mode::Tree, Language::Coq) => &[FENCE, "."],
            (Mode::Tree, Language::Dafny) => &[FENCE, "\n"],
            (Mode::Whole, _) if self.problem.theorem.as_ref().is_some_and(is_open) => {
                &[FENCE, "Qed."]
            }
            (Mode::Whole, _) => &[FENCE],
        }
    }

    /// Pieces until there is a verdict. `None` when the budget ends first.
    async fn step(
        &mut self,
        before: &[Piece],
        author: &mut dyn Author,
    ) -> Result<Option<(Vec<Piece>, Verdict)>, RolloutError> {
        let mut pieces = Vec::new();
        while let Some(room) = self.room() {
            let piece =
                author.write(&ids(before.iter().chain(&pieces)), self.stops(), room).await?;
            self.counts.pieces += 1;
            self.counts.tokens += piece.sampled.tokens.len() as u32;
            let code = piece.written.split(FENCE).next().unwrap_or_default();
            let is_final = piece.is_last
                || code.len() < piece.written.len()
                || self.options.mode == Mode::Whole;
            let is_news =
                !lex(added(before.last(), &piece), self.problem.language).tokens.is_empty();
            let verdict = match self.verdict(code).await? {
                Verdict::Good | Verdict::Undecided if is_final => Verdict::Bad(None),
                // White space and comments are no step, and must not earn a step's reward.
                Verdict::Good if !is_news => Verdict::Undecided,
                verdict => verdict,
            };
            let is_deepest = pieces.len() as u32 + 1 >= self.options.max_completion_depth;
            let verdict = if verdict == Verdict::Undecided && is_deepest {
                Verdict::Bad(None)
            } else {
                verdict
            };
            pieces.push(piece);
            let name = match &verdict {
                Verdict::Undecided => "undecided",
                Verdict::Good | Verdict::Solution(_) => "good",
                Verdict::Bad(refused) => {
                    refused.iter().for_each(|what| tally(&mut self.counts.refusals, what));
                    "bad"
                }
            };
            tally(&mut self.counts.verdicts, name);
            if verdict != Verdict::Undecided {
                return Ok(Some((pieces, verdict)));
            }
        }
        Ok(None)
    }

    async fn verdict(&mut self, code: &str) -> Result<Verdict, RolloutError> {
        if let Some(verdict) = self.known.get(code) {
            self.counts.cache_hits += 1;
            return Ok(verdict.clone());
        }
        let start = Instant::now();
        let verdict =
            self.verifiers.verdict(self.problem, code).await.map_err(RolloutError::Failed)?;
        self.verifier_seconds += start.elapsed().as_secs_f64();
        self.counts.verifier_calls += 1;
        self.known.insert(code.into(), verdict.clone());
        Ok(verdict)
    }
}

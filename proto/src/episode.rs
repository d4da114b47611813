//! An episode's tree of turns.

use std::ops::Range;

use crate::v1::{TokenSet, Trajectory, Turn};

/// Turns that follow each other with no branching, by the places of their tokens in the episode.
#[derive(Clone, Debug, PartialEq)]
pub struct Branch {
    /// What lies between the prompt and its first token, in order.
    pub before: Vec<Range<usize>>,
    pub own: Range<usize>,
}

impl Branch {
    /// Its own tokens and all those before it, but for the prompt.
    pub fn depth(&self) -> usize {
        self.before.iter().map(Range::len).sum::<usize>() + self.own.len()
    }
}

impl Trajectory {
    /// In the order of their tokens. The turns must have passed a group's checks.
    pub fn branches(&self) -> Vec<Branch> {
        let mut branches = vec![Branch { before: Vec::new(), own: 0..self.tokens.len() }];
        for turn in &self.turns {
            let start = turn.start as usize;
            let Some(fork) = turn.fork() else { continue };
            branches.last_mut().expect("there is a first branch").own.end = start;
            let mut before = Vec::new();
            if let Some(parent) = branches.iter().rfind(|branch| branch.own.start < fork) {
                before.clone_from(&parent.before);
                before.push(parent.own.start..fork);
            }
            branches.push(Branch { before, own: start..self.tokens.len() });
        }
        branches
    }

    pub fn is_branched(&self) -> bool {
        self.turns.iter().any(|turn| turn.fork().is_some())
    }

    /// Adds a turn that goes on from the last: the tokens that the policy was `given`, and then
    /// the one reply that it `sampled`.
    pub fn append(&mut self, given: &[u32], sampled: Trajectory) {
        let Self { tokens, logprobs, mask, kept, turns, routes, .. } = self;
        if turns.is_empty() && !tokens.is_empty() {
            turns.push(Turn::default());
        }
        let weights_step = sampled.turns.first().and_then(|turn| turn.weights_step);
        turns.push(Turn { start: tokens.len() as u32, branches_at: None, weights_step });

        if tokens.is_empty() {
            *routes = sampled.routes;
        } else if !routes.is_empty() || !sampled.routes.is_empty() {
            let added = given.len() + sampled.tokens.len();
            let known = sampled.routes.len();
            routes.extend(vec![Vec::new(); added.saturating_sub(known)]);
            routes.extend(sampled.routes.into_iter().skip(known.saturating_sub(added)));
        }

        mask.resize(tokens.len(), true);
        tokens.extend(given);
        mask.resize(tokens.len(), false);
        logprobs.resize(tokens.len(), 0.0);
        if !sampled.kept.is_empty() {
            kept.resize(tokens.len(), TokenSet::default());
        }
        tokens.extend(sampled.tokens);
        mask.resize(tokens.len(), true);
        logprobs.extend(sampled.logprobs);
        kept.extend(sampled.kept);
        self.finish_reason = sampled.finish_reason;
    }
}

impl Turn {
    /// Its `branches_at`, unless that is just where the turn before it ends.
    pub(crate) fn fork(&self) -> Option<usize> {
        self.branches_at.filter(|&at| at != self.start).map(|at| at as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn routes_stay_with_their_tokens_from_turn_to_turn() {
        let reply = |tokens: &[u32], routes: &[u8]| Trajectory {
            tokens: tokens.into(),
            routes: routes.iter().map(|&route| vec![route]).collect(),
            ..Default::default()
        };
        let mut episode = Trajectory::default();
        episode.append(&[], reply(&[3, 4], &[2, 3, 4]));
        episode.append(&[5], reply(&[6], &[0, 0, 0, 5, 6]));
        episode.append(&[7], reply(&[8], &[8]));
        let expected: [&[u8]; 7] = [&[2], &[3], &[4], &[5], &[6], &[], &[8]];
        assert_eq!(episode.routes, expected);
    }

    #[test]
    #[expect(clippy::single_range_in_vec_init, reason = "a branch may have one ancestor")]
    fn a_branch_follows_the_token_that_it_names_and_all_that_led_to_that() {
        let turns = [(0, None), (3, None), (6, Some(2)), (8, Some(8)), (9, Some(7)), (11, Some(0))];
        let turns =
            turns.map(|(start, branches_at)| Turn { start, branches_at, weights_step: None });
        let episode = Trajectory { tokens: vec![1; 12], turns: turns.into(), ..Default::default() };
        let expected =
            [(vec![], 0..6), (vec![0..2], 6..9), (vec![0..2, 6..7], 9..11), (vec![], 11..12)];
        assert_eq!(episode.branches(), expected.map(|(before, own)| Branch { before, own }));
        assert_eq!(Vec::from_iter(episode.branches().iter().map(Branch::depth)), [6, 5, 5, 1]);
    }
}

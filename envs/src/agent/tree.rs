//! An episode's tokens as a tree, in which all that two turns share is stored once.
//!
//! A place in it is 0 for the start, or else one more than the index of the token before it.

use std::collections::HashMap;

use rollcage_proto::v1::{Trajectory, Turn};

/// The text of a turn: its prompt, and then its reply without the end token.
struct Spelling {
    /// The earlier turn whose text this one's starts with.
    after: Option<Match>,
    /// What follows that.
    rest: String,
    end: u32,
}

/// An earlier turn whose whole text a new prompt starts with.
#[derive(Clone, Copy)]
pub(super) struct Match {
    turn: usize,
    pub(super) bytes: usize,
}

#[derive(Default)]
pub(super) struct Tree {
    /// With the whole of the first prompt in it.
    tokens: Trajectory,
    /// The place that each token follows.
    places: Vec<u32>,
    /// By place, the tokens that follow it without standing there.
    forks: HashMap<u32, Vec<u32>>,
    spellings: Vec<Spelling>,
}

impl Tree {
    pub(super) fn len(&self) -> usize {
        self.places.len()
    }

    pub(super) fn turns(&self) -> usize {
        self.tokens.turns.len()
    }

    pub(super) fn branches(&self) -> usize {
        1 + self.forks.values().map(Vec::len).sum::<usize>()
    }

    pub(super) fn sampled_tokens(&self) -> usize {
        self.tokens.mask.iter().filter(|&&is_sampled| is_sampled).count()
    }

    pub(super) fn longest_match(&self, text: &str) -> Option<Match> {
        let mut matches: Vec<Option<Match>> = Vec::new();
        for (turn, Spelling { after, rest, .. }) in self.spellings.iter().enumerate() {
            let start = after.map_or(Some(0), |earlier| Some(matches[earlier.turn]?.bytes));
            let start = start.filter(|&start| text[start..].starts_with(rest));
            matches.push(start.map(|start| Match { turn, bytes: start + rest.len() }));
        }
        matches.into_iter().flatten().max_by_key(|found| found.bytes)
    }

    /// The ids behind a match's text, as they were sampled.
    pub(super) fn ids(&self, found: Match) -> Vec<u32> {
        let mut ids = Vec::new();
        let mut place = self.spellings[found.turn].end as usize;
        while place > 0 {
            ids.push(self.tokens.tokens[place - 1]);
            place = self.places[place - 1] as usize;
        }
        ids.reverse();
        ids
    }

    /// How many of `ids` are in the tree already, and the place after those.
    pub(super) fn known(&self, ids: &[u32]) -> (usize, u32) {
        // Replies to one prompt may begin alike, so there can be several ways.
        let mut places = vec![0];
        let mut count = 0;
        for &id in ids {
            let followers = places.iter().flat_map(|&place| {
                let straight = (self.places.get(place as usize) == Some(&place)).then_some(place);
                self.forks.get(&place).into_iter().flatten().copied().chain(straight)
            });
            let next = Vec::from_iter(
                followers.filter(|&at| self.tokens.tokens[at as usize] == id).map(|at| at + 1),
            );
            if next.is_empty() {
                break;
            }
            places = next;
            count += 1;
        }
        (count, places.into_iter().max().unwrap_or(0))
    }

    /// Adds the reply that was `sampled` after `prompt`. Its first `spelt` tokens end `text`, which
    /// starts with the prompt's own.
    pub(super) fn add(&mut self, prompt: &[u32], sampled: Trajectory, spelt: usize, text: &str) {
        let (known, place) = self.known(prompt);
        let start = self.len() as u32;
        let reply_start = start + (prompt.len() - known) as u32;
        self.tokens.append(&prompt[known..], sampled);
        self.places.push(place);
        self.places.extend(start + 1..self.tokens.tokens.len() as u32);
        if place != start {
            self.forks.entry(place).or_default().push(start);
            self.tokens.turns.last_mut().expect("one was added").branches_at = Some(place);
        }
        if spelt > 0 {
            let after = self.longest_match(text);
            let rest = text[after.map_or(0, |found| found.bytes)..].into();
            self.spellings.push(Spelling { after, rest, end: reply_start + spelt as u32 });
        }
    }

    /// The start that all its branches share, and that holds nothing sampled.
    pub(super) fn opening(&self) -> &[u32] {
        let given = self.tokens.mask.iter().take_while(|&&is_sampled| !is_sampled).count();
        let first_fork = self.forks.keys().min().map_or(given, |&place| place as usize);
        &self.tokens.tokens[..given.min(first_fork)]
    }

    /// What follows a group's `prompt`, which is a start of its [`Self::opening`].
    pub(super) fn into_trajectory(self, prompt: &[u32]) -> Trajectory {
        let mut episode = self.tokens;
        let cut = prompt.len();
        episode.tokens.drain(..cut);
        episode.mask.drain(..cut);
        episode.logprobs.drain(..cut);
        episode.kept.drain(..cut.min(episode.kept.len()));
        for Turn { start, branches_at, .. } in &mut episode.turns {
            *start = start.saturating_sub(cut as u32);
            *branches_at = branches_at.map(|place| place - cut as u32);
        }
        episode
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;
    use rollcage_proto::v1::ScoredDataGroup;
    use rollcage_proto::{GroupLimits, ValidGroup};

    use super::*;

    fn reply(tokens: &[u32]) -> Trajectory {
        Trajectory {
            tokens: tokens.into(),
            logprobs: vec![-1.0; tokens.len()],
            ..Default::default()
        }
    }

    #[test]
    fn a_prompt_goes_on_from_the_ids_of_the_longest_turn_that_it_spells() {
        let mut tree = Tree::default();
        tree.add(&[1, 2], reply(&[7, 8, 0]), 2, "Q: ab");
        tree.add(&[1, 2, 7, 8, 0, 3], reply(&[9]), 1, "Q: ab. More? c");
        let ids = |text| tree.longest_match(text).map(|found| (found.bytes, tree.ids(found)));
        assert_eq!(ids("Q: ab. More? c. And?"), Some((14, vec![1, 2, 7, 8, 0, 3, 9])));
        assert_eq!(ids("Q: ab. Other?"), Some((5, vec![1, 2, 7, 8])));
        assert_eq!(ids("Q: a. More? c"), None);
        assert_eq!((tree.len(), tree.branches()), (7, 1));
    }

    #[test]
    fn each_sampled_token_is_there_once_after_just_what_it_was_sampled_after() {
        for seed in 0..200 {
            let mut random = ChaCha8Rng::seed_from_u64(seed);
            let mut tree = Tree::default();
            let mut histories = vec![vec![1, 1, 2]];
            let mut sampled = Vec::new();
            for _ in 0..random.random_range(1..12) {
                let mut prompt: Vec<u32> =
                    histories[random.random_range(0..histories.len())].clone();
                prompt.truncate(random.random_range(0..prompt.len() + 3));
                prompt.extend(
                    (usize::from(!prompt.is_empty())..random.random_range(1..4))
                        .map(|_| random.random_range(1..3)),
                );
                let tokens = Vec::from_iter(
                    (0..random.random_range(1..4)).map(|_| random.random_range(1..3)),
                );
                tree.add(&prompt, reply(&tokens), 0, "");
                for token in tokens {
                    prompt.push(token);
                    sampled.push(prompt.clone());
                }
                histories.push(prompt);
            }
            let prompt = tree.opening().to_vec();
            let episode = tree.into_trajectory(&prompt);
            let mut trained = Vec::new();
            for branch in episode.branches() {
                let before = Vec::from_iter(
                    branch.before.iter().flat_map(|range| episode.tokens[range.clone()].to_vec()),
                );
                let own = branch.own.clone().filter(|&at| episode.is_trained(at));
                trained.extend(
                    own.map(|at| {
                        [&prompt, &before, &episode.tokens[branch.own.start..=at]].concat()
                    }),
                );
            }
            assert_eq!(trained, sampled, "seed {seed}");
            let group = ScoredDataGroup {
                prompt,
                trajectories: vec![episode],
                temperature: 1.0,
                ..Default::default()
            };
            ValidGroup::new(group, GroupLimits { vocab_size: 3, context_length: 999 }).unwrap();
        }
    }
}

//! Deals examples to ranks, and packs them into micro-batches in which a shared prefix appears once.
//!
//! Prefixes are found from the ids alone: sorted sequences are a depth-first walk of their trie.

use std::cmp::Reverse;
use std::sync::Arc;

use rollcage_kernels::{Extent, Layout, Run, Target};

use crate::TrainSettings;
use crate::objective::Example;

pub(crate) struct MicroBatch {
    pub(crate) tokens: Vec<u32>,
    pub(crate) layout: Arc<Layout>,
    /// What `layout` is made from.
    pub(crate) runs: Vec<Run>,
    /// Indices of the examples, in the order of their targets.
    pub(crate) examples: Vec<usize>,
    pub(crate) targets: Vec<Target>,
    /// The row that predicts each target.
    pub(crate) target_rows: Vec<usize>,
}

impl MicroBatch {
    /// Those of its largest tensors. Replies that begin alike share tokens, but not targets.
    pub(crate) fn rows(&self) -> usize {
        self.tokens.len().max(self.targets.len())
    }
}

struct Sequence {
    example: usize,
    prompt_len: usize,
    targets: usize,
    /// All that precedes the last trained token.
    inputs: Vec<u32>,
}

impl Sequence {
    fn prompt(&self) -> &[u32] {
        &self.inputs[..self.prompt_len]
    }

    fn shared_with(&self, previous: Option<&Self>) -> usize {
        previous.map_or(0, |previous| {
            self.inputs.iter().zip(&previous.inputs).take_while(|(a, b)| a == b).count()
        })
    }

    fn cost_after(&self, previous: Option<&Self>) -> usize {
        self.inputs.len() - self.shared_with(previous)
    }
}

/// Each rank's examples, by index. Groups go whole, the longest first, each to the rank with the
/// fewest tokens so far. A rank may get none.
pub(crate) fn deal(examples: &[Example], ranks: usize) -> Vec<Vec<usize>> {
    let indices = Vec::from_iter(0..examples.len());
    let tokens = |group: &[usize]| {
        let replies = group.iter().filter_map(|&index| examples[index].positions.last());
        examples[group[0]].group.prompt.len() + replies.sum::<usize>()
    };
    let groups = indices.chunk_by(|&a, &b| std::ptr::eq(examples[a].group, examples[b].group));
    let mut groups = Vec::from_iter(groups.map(|group| (tokens(group), group)));
    groups.sort_by_key(|&(tokens, _)| Reverse(tokens));

    let mut shares = vec![(0, Vec::new()); ranks];
    for (tokens, group) in groups {
        let (load, share) =
            shares.iter_mut().min_by_key(|(load, _)| *load).expect("there is a rank");
        *load += tokens;
        share.extend(group);
    }
    shares.iter_mut().for_each(|(_, share)| share.sort_unstable());
    shares.into_iter().map(|(_, share)| share).collect()
}

/// Packs the examples whose indices are `share`.
///
/// Groups stay whole where their tokens, and their targets, fit the budget. A larger one spans
/// several micro-batches, repeating its prompt. These exceed the budget rather than cut a sequence
/// or, as far as memory allows, be more than half prompt.
pub(crate) fn pack(
    examples: &[Example],
    share: &[usize],
    settings: &TrainSettings,
) -> Vec<MicroBatch> {
    let sequence = |&index: &usize| {
        let example = &examples[index];
        let (prompt, last) =
            (&example.group.prompt, example.positions[example.positions.len() - 1]);
        let inputs = [prompt, &example.trajectory.tokens[..last]].concat();
        Sequence {
            example: index,
            prompt_len: prompt.len(),
            targets: example.positions.len(),
            inputs,
        }
    };
    let mut sequences: Vec<Sequence> = share.iter().map(sequence).collect();
    sequences.sort_by(|a, b| (a.prompt(), &a.inputs).cmp(&(b.prompt(), &b.inputs)));

    let budget = settings.budget();
    let mut batches = Vec::new();
    let mut current = Vec::<&Sequence>::new();
    // What `current` has so far.
    let mut tokens = 0;
    let mut targets = 0;
    for group in sequences.chunk_by(|a, b| a.prompt() == b.prompt()) {
        let rest: usize = group.windows(2).map(|pair| pair[1].cost_after(Some(&pair[0]))).sum();
        let group_targets: usize = group.iter().map(|sequence| sequence.targets).sum();
        let room = budget.max(2 * group[0].prompt_len).min(settings.longest_pass());
        for (index, sequence) in group.iter().enumerate() {
            let cost = sequence.cost_after(current.last().copied());
            let fits = if index == 0 {
                tokens + cost + rest <= budget && targets + group_targets <= budget
            } else {
                let tokens_fit = cost == 0 || tokens + cost <= room;
                tokens_fit && targets + sequence.targets <= room.max(tokens)
            };
            if !fits && !current.is_empty() {
                batches.push(build(&std::mem::take(&mut current), examples));
                tokens = 0;
                targets = 0;
            }
            tokens += sequence.cost_after(current.last().copied());
            targets += sequence.targets;
            current.push(sequence);
        }
    }
    batches.extend((!current.is_empty()).then(|| build(&current, examples)));
    batches
}

fn build(sequences: &[&Sequence], examples: &[Example]) -> MicroBatch {
    let (mut tokens, mut runs, mut targets, mut target_rows) = (vec![], vec![], vec![], vec![]);
    // The row of each token of the sequence in hand.
    let (mut path, mut previous) = (Vec::<usize>::new(), None);
    for &sequence in sequences {
        let shared = sequence.shared_with(previous.replace(sequence));
        let own = &sequence.inputs[shared..];
        path.truncate(shared);
        path.extend(tokens.len()..tokens.len() + own.len());
        tokens.extend(own);
        if !own.is_empty() {
            let stretches = path.chunk_by(|a, b| a + 1 == *b);
            let context = stretches.map(|rows| Extent { slot: rows[0], len: rows.len() }).collect();
            runs.push(Run { rows: own.len(), context });
        }

        let Example { group, trajectory, positions, .. } = &examples[sequence.example];
        let allowed = (!group.allowed.is_empty()).then(|| Arc::from(&group.allowed[..]));
        for &position in positions {
            target_rows.push(path[sequence.prompt_len + position - 1]);
            targets.push(Target {
                token: trajectory.tokens[position],
                temperature: group.temperature,
                allowed: trajectory.kept_at(position).map(Arc::from).or(allowed.clone()),
            });
        }
    }
    let examples = sequences.iter().map(|sequence| sequence.example).collect();
    MicroBatch {
        tokens,
        layout: Arc::new(Layout::new(&runs)),
        runs,
        examples,
        targets,
        target_rows,
    }
}

#[cfg(test)]
mod tests {
    use rollcage_proto::v1::{ScoredDataGroup, Trajectory};
    use rollcage_proto::{GroupLimits, ValidGroup};

    use super::*;
    use crate::objective::Objective;
    use crate::{GrpoSettings, PassLimits};

    /// Four replies of `reply_len` tokens, which differ from their first.
    fn group(prompt: Vec<u32>, reply_len: usize) -> ValidGroup {
        let reply = |member: u32| Trajectory {
            tokens: vec![member; reply_len],
            logprobs: vec![-1.0; reply_len],
            score: Some(member as f32),
            ..Default::default()
        };
        let group = ScoredDataGroup {
            prompt,
            trajectories: (0..4).map(reply).collect(),
            temperature: 1.0,
            ..Default::default()
        };
        ValidGroup::new(group, GroupLimits { vocab_size: 99, context_length: 999 }).unwrap()
    }

    fn sizes(groups: &[ValidGroup], budget: usize) -> Vec<usize> {
        rows(groups, PassLimits { micro_batch: budget, ..PassLimits::USUAL })
    }

    fn rows(groups: &[ValidGroup], limits: PassLimits) -> Vec<usize> {
        let examples = GrpoSettings::default().examples(groups);
        let settings = TrainSettings { limits, ..Default::default() };
        pack(&examples, &deal(&examples, 1)[0], &settings).iter().map(MicroBatch::rows).collect()
    }

    #[test]
    fn neither_a_long_prompt_nor_equal_replies_go_past_the_plan() {
        let limits = PassLimits { micro_batch: 50, longest: 504 };
        assert_eq!(rows(&[group(vec![9; 500], 3)], limits), [504, 504]);

        let mut equal = group(vec![9; 5], 20).into_inner();
        equal.trajectories.iter_mut().for_each(|reply| reply.tokens.fill(7));
        let limits = GroupLimits { vocab_size: 99, context_length: 999 };
        assert_eq!(sizes(&[ValidGroup::new(equal, limits).unwrap()], 50), [40, 40]);
    }

    #[test]
    fn prompts_and_their_common_start_appear_once() {
        let groups = [
            group([vec![9; 30], vec![1; 10]].concat(), 6),
            group([vec![9; 30], vec![2; 10]].concat(), 6),
        ];
        assert_eq!(sizes(&groups, 1000), [30 + 2 * (10 + 4 * 5)]);
        assert_eq!(sizes(&groups, 80), [60, 60]);
    }

    #[test]
    fn groups_are_dealt_whole_and_by_their_tokens() {
        // 10, 60, 20 and 30 tokens.
        let groups =
            [(6, 2), (20, 11), (16, 2), (10, 6)].map(|(len, reply)| group(vec![9; len], reply));
        let examples = GrpoSettings::default().examples(&groups);
        let dealt = |ranks| {
            let of_share = |share: Vec<usize>| {
                let whole = |four: &[usize]| {
                    Some(four[0] / 4).filter(|n| four.iter().copied().eq(4 * n..4 * n + 4))
                };
                Vec::from_iter(share.chunks(4).map(|four| whole(four).unwrap()))
            };
            Vec::from_iter(deal(&examples, ranks).into_iter().map(of_share))
        };
        assert_eq!(dealt(1), [[0, 1, 2, 3]]);
        assert_eq!(dealt(2), [&[1][..], &[0, 2, 3]]);
        assert_eq!(dealt(5), [&[1][..], &[3], &[2], &[0], &[]]);
    }

    #[test]
    fn a_large_group_repeats_its_prompt_but_not_for_every_reply() {
        assert_eq!(sizes(&[group(vec![9; 10], 21)], 50), [50, 50]);
        assert_eq!(sizes(&[group(vec![9; 10], 101)], 50), [110; 4]);
        assert_eq!(sizes(&[group(vec![9; 500], 3)], 50), [508]);
    }
}

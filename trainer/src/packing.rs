//! Packs examples into micro-batches in which a shared prefix appears once.
//!
//! Prefixes are found from the ids alone: sorted sequences are a depth-first walk of their trie.

use std::ops::Range;
use std::sync::Arc;

use rollcage_kernels::{Extent, Layout, Routing, Run, Target, UNROUTED};
use rollcage_proto::v1::Trajectory;

use crate::TrainSettings;
use crate::objective::Example;

pub(crate) struct MicroBatch {
    pub(crate) tokens: Vec<u32>,
    pub(crate) layout: Arc<Layout>,
    /// Indices of the examples, in the order of their targets.
    pub(crate) examples: Vec<usize>,
    pub(crate) targets: Vec<Target>,
    /// The row that predicts each target.
    pub(crate) target_rows: Vec<usize>,
    /// The experts that each row went to when it was sampled. Empty if none is known.
    pub(crate) routes: Vec<u16>,
}

impl MicroBatch {
    /// For a rank that has fewer micro-batches than another. Its one token belongs to no example.
    pub(crate) fn empty() -> Self {
        let run = Run { rows: 1, context: vec![Extent { slot: 0, len: 1 }] };
        Self {
            tokens: vec![0],
            layout: Arc::new(Layout::new(&[run])),
            examples: Vec::new(),
            targets: vec![Target { token: 0, temperature: 1.0, allowed: None }],
            target_rows: vec![0],
            routes: Vec::new(),
        }
    }

    /// Those of its largest tensors. Replies that begin alike share tokens, but not targets.
    pub(crate) fn rows(&self) -> usize {
        self.tokens.len().max(self.targets.len())
    }
}

/// The way from the start of a prompt to the last trained token of one of an episode's branches.
struct Sequence {
    /// All that precedes that token.
    inputs: Vec<u32>,
    /// Which of the example's `positions` lie on the branch.
    targets: Range<usize>,
    /// Where the branch's own tokens begin: in `inputs`, and in the episode.
    own_start: usize,
    first_position: usize,
    /// The episode's tokens that follow the prompt in it, the last trained one included.
    stretches: Vec<Range<usize>>,
}

impl Sequence {
    fn shared_with(&self, previous: Option<&Self>) -> usize {
        previous.map_or(0, |previous| {
            self.inputs.iter().zip(&previous.inputs).take_while(|(a, b)| a == b).count()
        })
    }
}

/// An example's sequences. They stay in one micro-batch, since its loss may join all its tokens.
struct Tree<'a> {
    index: usize,
    example: &'a Example<'a>,
    /// Sorted, and never empty.
    sequences: Vec<Sequence>,
}

impl<'a> Tree<'a> {
    fn new(index: usize, example: &'a Example<'a>) -> Self {
        let Example { group, trajectory, positions, .. } = example;
        let index_of = |position: usize| positions.partition_point(|&trained| trained < position);
        let mut sequences = Vec::new();
        for branch in trajectory.branches() {
            let targets = index_of(branch.own.start)..index_of(branch.own.end);
            let Some(&last) = positions[targets.clone()].last() else { continue };
            let mut inputs = group.prompt.clone();
            let mut stretches = branch.before;
            inputs.extend(stretches.iter().flat_map(|range| &trajectory.tokens[range.clone()]));
            stretches.push(branch.own.start..last + 1);
            let own_start = inputs.len();
            inputs.extend(&trajectory.tokens[branch.own.start..last]);
            sequences.push(Sequence {
                inputs,
                targets,
                own_start,
                first_position: branch.own.start,
                stretches,
            });
        }
        sequences.sort_by(|a, b| a.inputs.cmp(&b.inputs));
        Self { index, example, sequences }
    }

    fn prompt(&self) -> &[u32] {
        &self.example.group.prompt
    }

    /// The same for the trees of a group.
    fn kin(&self) -> (&[u32], Option<usize>) {
        (self.prompt(), self.example.pair)
    }

    fn targets(&self) -> usize {
        self.example.positions.len()
    }

    /// For each of a sequence's inputs, the route by which the sampler went on from it.
    fn routes(&self, sequence: &Sequence) -> impl Iterator<Item = Option<&'a Vec<u8>>> {
        let Trajectory { tokens, routes, .. } = self.example.trajectory;
        let prompt = self.prompt().len();
        let of_episode = sequence.stretches.iter().cloned().flatten().map(move |at| prompt + at);
        // A route belongs to the token that it led to, and the last route to the last token.
        let from_end =
            (0..prompt).chain(of_episode).skip(1).map(move |at| prompt + tokens.len() - at);
        from_end.map(|back| routes.get(routes.len().checked_sub(back)?))
    }

    /// The tokens that it adds to a micro-batch.
    fn cost_after(&self, previous: Option<&Self>) -> usize {
        let mut previous = previous.and_then(|tree| tree.sequences.last());
        let cost = |sequence| Sequence::shared_with(sequence, previous.replace(sequence));
        let shared: usize = self.sequences.iter().map(cost).sum();
        self.sequences.iter().map(|sequence| sequence.inputs.len()).sum::<usize>() - shared
    }
}

/// Groups stay whole where their tokens, and their targets, fit the budget. A larger one spans
/// several micro-batches, repeating its prompt. These exceed the budget rather than cut an episode
/// or part a pair, or, as far as memory allows, be more than half prompt.
pub(crate) fn pack(
    examples: &[Example],
    settings: &TrainSettings,
    routing: Option<Routing>,
) -> Vec<MicroBatch> {
    let trees = examples.iter().enumerate().map(|(index, example)| Tree::new(index, example));
    let mut trees = Vec::from_iter(trees);
    trees.sort_by(|a, b| {
        a.kin().cmp(&b.kin()).then_with(|| a.sequences[0].inputs.cmp(&b.sequences[0].inputs))
    });

    let budget = settings.budget();
    let mut batches = Vec::new();
    let mut current = Vec::<&Tree>::new();
    // What `current` has so far.
    let mut tokens = 0;
    let mut targets = 0;
    for group in trees.chunk_by(|a, b| a.kin() == b.kin()) {
        let rest: usize = group.windows(2).map(|pair| pair[1].cost_after(Some(&pair[0]))).sum();
        let group_targets: usize = group.iter().map(Tree::targets).sum();
        let room = budget.max(2 * group[0].prompt().len()).min(settings.longest_pass());
        for (index, tree) in group.iter().enumerate() {
            let cost = tree.cost_after(current.last().copied());
            let fits = if index == 0 {
                tokens + cost + rest <= budget && targets + group_targets <= budget
            } else if tree.example.pair.is_some() {
                true
            } else {
                let tokens_fit = cost == 0 || tokens + cost <= room;
                tokens_fit && targets + tree.targets() <= room.max(tokens)
            };
            if !fits && !current.is_empty() {
                batches.push(build(&std::mem::take(&mut current), routing));
                tokens = 0;
                targets = 0;
            }
            tokens += tree.cost_after(current.last().copied());
            targets += tree.targets();
            current.push(tree);
        }
    }
    if !current.is_empty() {
        batches.push(build(&current, routing));
    }
    batches
}

fn targets_of<'a>(example: &'a Example) -> impl Iterator<Item = Target> + 'a {
    let Example { group, trajectory, positions, .. } = example;
    let allowed = (!group.allowed.is_empty()).then(|| Arc::from(&group.allowed[..]));
    positions.iter().map(move |&position| Target {
        token: trajectory.tokens[position],
        temperature: group.temperature,
        allowed: trajectory.kept_at(position).map(Arc::from).or(allowed.clone()),
    })
}

fn build(trees: &[&Tree], routing: Option<Routing>) -> MicroBatch {
    let routing =
        routing.filter(|_| trees.iter().any(|it| !it.example.trajectory.routes.is_empty()));
    let mut routes = Vec::new();
    let mut tokens = Vec::new();
    let mut runs = Vec::new();
    let mut target_rows = Vec::new();
    // The row of each token of the sequence in hand.
    let mut path = Vec::<usize>::new();
    let mut previous = None;
    for tree in trees {
        let mut rows = vec![0; tree.targets()];
        for sequence in &tree.sequences {
            let shared = sequence.shared_with(previous.replace(sequence));
            let own = &sequence.inputs[shared..];
            path.truncate(shared);
            path.extend(tokens.len()..tokens.len() + own.len());
            tokens.extend(own);
            if !own.is_empty() {
                let stretches = path.chunk_by(|a, b| a + 1 == *b);
                let context = stretches.map(|rows| Extent { slot: rows[0], len: rows.len() });
                runs.push(Run { rows: own.len(), context: context.collect() });
            }
            if let Some(routing) = routing {
                let len = routing.per_row();
                routes.resize(tokens.len() * len, UNROUTED);
                for (row, route) in path.iter().zip(tree.routes(sequence)) {
                    route.inspect(|route| routing.fill(&mut routes[row * len..][..len], route));
                }
            }
            for target in sequence.targets.clone() {
                let into_branch = tree.example.positions[target] - sequence.first_position;
                rows[target] = path[sequence.own_start + into_branch - 1];
            }
        }
        target_rows.extend(rows);
    }
    MicroBatch {
        tokens,
        layout: Arc::new(Layout::new(&runs)),
        examples: trees.iter().map(|tree| tree.index).collect(),
        targets: trees.iter().flat_map(|tree| targets_of(tree.example)).collect(),
        target_rows,
        routes,
    }
}

#[cfg(test)]
mod tests {
    use rollcage_proto::v1::ScoredDataGroup;
    use rollcage_proto::{GroupLimits, ValidGroup};

    use super::*;
    use crate::objective::{Alone, Objective};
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
        let examples = GrpoSettings::default().examples(groups, &mut Alone).unwrap();
        let settings = TrainSettings { limits, ..Default::default() };
        pack(&examples, &settings, None).iter().map(MicroBatch::rows).collect()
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
    fn a_large_group_repeats_its_prompt_but_not_for_every_reply() {
        assert_eq!(sizes(&[group(vec![9; 10], 21)], 50), [50, 50]);
        assert_eq!(sizes(&[group(vec![9; 10], 101)], 50), [110; 4]);
        assert_eq!(sizes(&[group(vec![9; 500], 3)], 50), [508]);
    }
}

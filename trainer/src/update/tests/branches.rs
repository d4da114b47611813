//! Episodes that branch, against the same turns as straight sequences.

use rollcage_proto::v1::Turn;

use super::*;

const LIMITS: GroupLimits = GroupLimits { vocab_size: 320, context_length: 512 };

fn group(trajectories: Vec<Trajectory>) -> [ValidGroup; 1] {
    let group = ScoredDataGroup {
        prompt: vec![5, 6, 7],
        trajectories,
        temperature: 1.0,
        ..Default::default()
    };
    [ValidGroup::new(group, LIMITS).unwrap()]
}

/// Only the tokens below 100 are the policy's.
fn episode(tokens: &[u32], score: f32) -> Trajectory {
    let mask = tokens.iter().map(|&token| token < 100).collect();
    Trajectory { tokens: tokens.into(), mask, score: Some(score), ..Default::default() }
}

/// A first turn; two second ones after it; a third that follows a part of one of those; and one
/// that begins anew after the prompt.
fn tree() -> Trajectory {
    let tokens = [10, 11, 12, 200, 20, 21, 201, 30, 31, 32, 40, 202, 203, 50];
    let turns = [(0, None), (3, None), (6, Some(3)), (10, Some(8)), (11, Some(0))];
    let turns = turns.map(|(start, branches_at)| Turn { start, branches_at, weights_step: None });
    Trajectory { turns: turns.into(), ..episode(&tokens, 1.0) }
}

/// Each trains only on the tokens that no earlier one has.
fn paths() -> Vec<Trajectory> {
    let paths: [(&[u32], usize); 4] = [
        (&[10, 11, 12, 200, 20, 21], 0),
        (&[10, 11, 12, 201, 30, 31, 32], 3),
        (&[10, 11, 12, 201, 30, 40], 5),
        (&[202, 203, 50], 0),
    ];
    let path = |(tokens, shared): (&[u32], usize)| {
        let mut path = episode(tokens, 1.0);
        path.mask[..shared].fill(false);
        path
    };
    paths.map(path).into()
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn a_tree_has_the_gradient_of_its_paths_and_computes_each_token_once() {
    for oracle in Oracle::all() {
        let name = &oracle.expected["name"];
        let run = |trajectories, recompute: &str| {
            let mut learner = oracle.learner(json!({}));
            let settings = json!({"micro_batch_tokens": 1, "recompute": recompute});
            let measured = gradient(&mut learner, &Sft, &group(trajectories), settings);
            (measured, learner.gradient().unwrap())
        };
        let (apart, expected) = run(paths(), "never");
        let (together, actual) = run(vec![tree()], "always");
        assert!(apart.micro_batches > 1 && together.micro_batches == 1);
        // The prompt, and the tree but for the last token of each of its four branches.
        assert_eq!(together.packed_tokens, 3 + 14 - 4);
        assert!((together.loss() - apart.loss()).abs() < 1e-6);
        assert!(relative_error(&actual, &expected) < 1e-5, "{name}");
    }
}

#[test]
fn an_episode_counts_once_in_its_baseline_however_often_it_branches() {
    let advantages = |first| {
        let groups = group(vec![first, episode(&[9], 0.0), episode(&[8], 0.25)]);
        let examples = GrpoSettings::default().examples(&groups, &mut Alone).unwrap();
        Vec::from_iter(examples.iter().map(|example| example.advantage))
    };
    assert_eq!(advantages(tree()), advantages(episode(&[10], 1.0)));
}

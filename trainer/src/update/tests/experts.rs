//! The trainer takes the experts that the sampler took.

use rollcage_kernels::{Routing, UNROUTED};
use rollcage_proto::v1::Turn;

use super::*;

fn group(trajectories: Vec<Trajectory>) -> [ValidGroup; 1] {
    let group = ScoredDataGroup {
        prompt: vec![1, 2, 3],
        trajectories,
        temperature: 1.0,
        ..Default::default()
    };
    [ValidGroup::new(group, GroupLimits { vocab_size: 320, context_length: 512 }).unwrap()]
}

#[test]
fn each_row_gets_the_route_that_led_on_from_it() {
    let routing = Routing { layers: 1, experts: 99, chosen: 1 };
    // Here a route is the token that the sampler had just read.
    let episode = |tokens: &[u32], routes: &[u16]| Trajectory {
        tokens: tokens.into(),
        routes: routes.iter().map(|&route| routing.encode(&[route])).collect(),
        ..Default::default()
    };
    let fork = Turn { start: 3, branches_at: Some(2), weights_step: None };
    let branched = episode(&[10, 11, 12, 13, 14, 15], &[3, 10, 11, 11, 13, 14]);
    let groups = group(vec![
        Trajectory { turns: vec![Turn::default(), fork], ..branched },
        episode(&[20, 21, 22], &[2, 3, 20, 21]),
        episode(&[30, 31, 32], &[31]),
    ]);
    let examples = Sft.examples(&groups, &mut Alone).unwrap();
    let batch = &pack(&examples, &Default::default(), Some(routing))[0];
    assert_eq!(batch.tokens, [1, 2, 3, 10, 11, 13, 14, 20, 21, 30, 31]);
    assert_eq!(batch.routes, [UNROUTED, 2, 3, 10, 11, 13, 14, 20, 21, UNROUTED, 31]);
}

#[test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
fn given_routes_move_the_policy_from_their_token_on_and_leave_the_reference() {
    let oracle = Oracle::open(&Oracle::root().join("qwen3_moe"));
    let learner = oracle.learner(json!({}));
    let routing = learner.routing().unwrap();
    let outputs = |routes: Vec<Vec<u8>>| {
        let groups =
            group(vec![Trajectory { tokens: vec![7, 8, 9], routes, ..Default::default() }]);
        let examples = Sft.examples(&groups, &mut Alone).unwrap();
        let batch = &pack(&examples, &Default::default(), Some(routing))[0];
        let peers = &mut Peers::default();
        (learner.outputs(batch, peers).unwrap(), learner.reference_outputs(batch, peers).unwrap())
    };
    let first_experts = (0..routing.chosen as u16).cycle().take(routing.per_row());
    let route = routing.encode(&Vec::from_iter(first_experts));
    let (free, free_reference) = outputs(Vec::new());
    let (led, led_reference) = outputs(vec![route, Vec::new()]);
    assert_eq!((free[0], free_reference), (led[0], led_reference));
    assert!((free[1][0] - led[1][0]).abs() > 1e-3, "{free:?} and {led:?}");
}

//! A host of the user's own, which speaks the RPCs that the manual gives for that.

use rollcage_proto::client::{Server, worker};
use rollcage_proto::v1::measure::Aggregate;
use rollcage_proto::v1::*;
use rollcage_proto::{Work, rpc};

use crate::harness::*;

const PROMPT: [u32; 3] = [1, 50, 60];
const GROUP_SIZE: u32 = 2;
const REPLY_TOKENS: u32 = 4;
const PROFILE: Profile = Profile {
    group_size: GROUP_SIZE,
    weight: 1.0,
    max_group_bytes: 4096,
    drop_flat_groups: false,
    evaluation_items: 3,
    min_batch_allocation: 0.0,
    training_items: 0,
    max_groups: 0,
    max_trajectories: 0,
    steps_per_eval: 2,
    eval_samples: 0,
    max_rest_epochs: 0,
};

/// A first turn, and then two second ones that each follow it.
async fn episode(url: &str, ticket: &Ticket, member: u32) -> Trajectory {
    let number = ticket.id.as_ref().unwrap().number;
    let reply = async |before: &[u32], turn: u64| {
        let request = GenerateRequest {
            weights: ticket.weights.clone(),
            seed: 100 * number + 10 * u64::from(member) + turn,
            ..request(ids(&[&PROMPT, before].concat()), sampling(1.0, REPLY_TOKENS), 1)
        };
        trajectories(worker(url).unwrap().generate(request).await.unwrap().into_inner()).remove(0)
    };
    let mut episode = reply(&[], 0).await;
    let first = episode.tokens.clone();
    for given in [70, 71] {
        episode.append(&[given], reply(&[&first[..], &[given]].concat(), given.into()).await);
    }
    episode.turns[2].branches_at = Some(REPLY_TOKENS);
    Trajectory { score: Some(member as f32), ..episode }
}

async fn roll_out(url: &str, ticket: &Ticket) -> Scored {
    let mut trajectories = Vec::new();
    for member in 0..GROUP_SIZE {
        trajectories.push(episode(url, ticket, member).await);
    }
    let id = ticket.id.clone().unwrap();
    let measure =
        Measure { name: "item".into(), value: id.number as f64, aggregate: Aggregate::Max.into() };
    let report = Report { measures: vec![measure], ..Report::of_scores(&trajectories) };
    let group = ScoredDataGroup {
        prompt: PROMPT.into(),
        trajectories,
        temperature: 1.0,
        ..Default::default()
    };
    Scored { group: (id.work() == Work::Training).then_some(group), report: Some(report) }
}

async fn host(server: Server) {
    let mut heartbeat = HeartbeatRequest { host: "mine".into(), ..Default::default() };
    loop {
        let answer = rpc!(server, heartbeat, heartbeat.clone()).await.unwrap();
        let load = |registration: Registration| Loaded {
            name: registration.environment.unwrap().name,
            revision: registration.revision,
            outcome: Some(loaded::Outcome::Profile(PROFILE)),
            ..Default::default()
        };
        let loaded = Vec::from_iter(answer.registrations.into_iter().map(load));
        let is_known = !loaded.is_empty() && loaded == heartbeat.loaded;
        heartbeat.loaded = loaded;
        let Some(url) = answer.workers.first().filter(|_| is_known) else {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            continue;
        };
        let take = TakeRequest {
            environments: vec!["mine".into()],
            limit: 8,
            revision: Some(answer.revision),
        };
        for ticket in rpc!(server, take, take).await.unwrap().tickets {
            let outcome = Some(push_request::Outcome::Scored(roll_out(url, &ticket).await));
            rpc!(server, push, PushRequest { ticket: Some(ticket), outcome }).await.unwrap();
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn its_branching_episodes_are_trained_as_sampled_and_its_own_metrics_are_logged() {
    let workspace = Workspace::new();
    let model = tiny_model("qwen3");
    let recipe = format!(
        "model.name = {model:?}\ntrain = {{ steps = 4, batch_size = 4, max_staleness = 0 }}\n\
         optimizer.learning_rate = 0.01\nenvs.mine = {{ type = 'synthetic', group_size = {GROUP_SIZE} }}"
    );
    workspace.write("tiny.toml", &recipe);
    let mut server = workspace.rollout_server(ANY_PORT);
    let address = server.grpc_address();
    let _worker = workspace.worker(&model, &["--server", &address]);
    let trainer = workspace.rollcage(&format!("trainer tiny.toml --out run --server {address}"));
    // The host comes late, and the untrained model is still evaluated.
    wait_until("the first step to wait for a host", || {
        let awaited = workspace.status(&address)["waiting_for"].take();
        awaited.as_str()?.contains("host").then_some(())
    });
    let hosting = tokio::spawn(host(Server::new(&address).unwrap()));
    trainer.succeeds();
    hosting.abort();

    let series = |name| workspace.series("run", name);
    assert_eq!(series("tokens/trained"), [f64::from(4 * 3 * REPLY_TOKENS); 4]);
    // Had a branch seen the other's tokens, the trainer's numbers would not be the sampler's.
    assert!(series("train/sampler_gap_max").iter().all(|&gap| gap < 1e-4));
    assert_eq!(series("train/updates"), [1.0, 2.0, 3.0, 4.0]);
    assert_eq!(series("train/item"), [1.0, 3.0, 5.0, 7.0]);
    assert_eq!(series("eval/item"), [2.0; 3]);
}

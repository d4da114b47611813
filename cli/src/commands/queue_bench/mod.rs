//! `rollcage bench queue`: the CPU time that a server spends on each group, from push to batch.

mod grpc;
mod http;
mod subject;

use anyhow::Result;
use rand::{RngExt, SeedableRng};
use rollcage_proto::v1::{ScoredDataGroup, Trajectory};
use serde_json::json;
use tokio::task::block_in_place;

use self::subject::Subject;
use crate::args;
use crate::terminal::Terminal;

const VOCABULARY: u32 = 150_000;

#[derive(Clone, Copy)]
struct Load {
    name: &'static str,
    group_size: u32,
    tokens: usize,
    groups_per_batch: u32,
    /// Batches that are measured, after one that is not.
    batches: u32,
    /// Groups that stay queued meanwhile.
    backlog: u32,
    environments: u32,
}

const LARGE: Load = Load {
    name: "16 x 1,024 tokens",
    group_size: 16,
    tokens: 1024,
    groups_per_batch: 16,
    batches: 60,
    backlog: 0,
    environments: 1,
};
const SMALL: Load = Load {
    name: "small, 1,000 queued",
    group_size: 2,
    tokens: 16,
    groups_per_batch: 100,
    batches: 30,
    backlog: 1000,
    environments: 1,
};
const LOADS: [Load; 4] = [
    LARGE,
    SMALL,
    Load { name: "small, 100,000 queued", backlog: 100_000, ..SMALL },
    Load { name: "small, 200 environments", environments: 200, ..SMALL },
];

impl Load {
    fn batch_size(self) -> u32 {
        self.group_size * self.groups_per_batch
    }

    /// Its prompt is a single token, so sharing it saves nothing.
    fn group(self) -> ScoredDataGroup {
        let mut random = rand::rngs::StdRng::seed_from_u64(0);
        let trajectory = |_| Trajectory {
            tokens: (1..self.tokens).map(|_| random.random_range(0..VOCABULARY)).collect(),
            logprobs: (1..self.tokens).map(|_| -5.0 * random.random::<f32>()).collect(),
            score: Some(random.random()),
            ..Default::default()
        };
        let trajectories = (0..self.group_size).map(trajectory).collect();
        ScoredDataGroup { prompt: vec![1], trajectories, temperature: 1.0, ..Default::default() }
    }

    fn per_second(self, cpu_seconds: f64) -> f64 {
        f64::from(self.batches * self.groups_per_batch) / cpu_seconds
    }
}

pub(super) async fn bench(args: &args::Bench, terminal: &Terminal) -> Result<()> {
    let ours = || block_in_place(|| Subject::rollcage(args.redis.as_deref()));
    let store = if args.redis.is_some() { "redis" } else { "embedded" };
    let (mut text, mut rows) = (format!("groups a CPU-second, on the {store} store\n"), Vec::new());
    text += &format!("{:<26}{:>8}{:>8}{:>12}\n", "", "gRPC", "HTTP", "atroposlib");
    for load in LOADS {
        tracing::info!("measuring: {}", load.name);
        let grpc = load.per_second(grpc::measure(&ours()?, load).await?);
        let subject = ours()?;
        let http = load.per_second(block_in_place(|| http::measure(&subject, load))?);
        drop(subject);
        let peer =
            args.atropos_python.as_deref().filter(|_| load.name == LARGE.name).map(|python| {
                let load = Load { batches: 10, ..load };
                block_in_place(|| http::measure(&Subject::atropos(python)?, load))
                    .map(|cpu| load.per_second(cpu))
            });
        let peer = peer.transpose()?;
        text += &format!("{:<26}{grpc:>8.0}{http:>8.0}", load.name);
        text.extend(peer.map(|peer| {
            format!("{peer:>12.1}   ({:.1} and {:.1} times)", grpc / peer, http / peer)
        }));
        text.push('\n');
        rows.push(json!({"load": load.name, "grpc": grpc, "http": http, "atroposlib": peer}));
    }
    terminal.say(
        text.trim_end(),
        json!({"workload": "queue", "store": store, "groups_per_cpu_second": rows}),
    );
    Ok(())
}

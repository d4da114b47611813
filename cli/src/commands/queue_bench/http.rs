//! Atropos environments and an Atropos trainer that do no work. Like the real ones they gzip large
//! bodies, and connect anew for each request.

use std::io::{BufReader, Read, Write};

use anyhow::{Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use rollcage_proto::v1::Trajectory;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use ureq::Agent;
use ureq::config::AutoHeaderValue;

use super::Load;
use super::subject::Subject;

const GZIP_FROM_BYTES: usize = 1024;

struct Client {
    agent: Agent,
    url: String,
}

struct Body {
    bytes: Vec<u8>,
    encoding: &'static str,
}

impl Body {
    fn new(value: &Value) -> Result<Self> {
        let bytes = value.to_string().into_bytes();
        if bytes.len() < GZIP_FROM_BYTES {
            return Ok(Self { bytes, encoding: "identity" });
        }
        let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
        encoder.write_all(&bytes)?;
        Ok(Self { bytes: encoder.finish()?, encoding: "gzip" })
    }
}

impl Client {
    fn call(&self, method: &str, route: &str, body: &Body) -> Result<Vec<u8>> {
        let request = ureq::http::Request::builder()
            .method(method)
            .uri(format!("{}{route}", self.url))
            .header("content-type", "application/json")
            .header("content-encoding", body.encoding);
        let mut reply = Vec::new();
        self.agent
            .run(request.body(&body.bytes[..])?)?
            .into_body()
            .into_reader()
            .read_to_end(&mut reply)?;
        Ok(reply)
    }

    fn ask(&self, method: &str, route: &str, body: Value) -> Result<Vec<u8>> {
        self.call(method, route, &Body::new(&body)?)
    }

    /// The groups in the next batch.
    fn batch(&self) -> Result<usize> {
        #[derive(Deserialize)]
        struct Reply {
            batch: Option<Vec<IgnoredAny>>,
        }
        // A server that closes with a body unread resets the connection, and cuts its own reply short.
        let response = self.agent.get(format!("{}/batch", self.url)).call()?;
        let reply: Reply =
            serde_json::from_reader(BufReader::new(response.into_body().into_reader()))?;
        Ok(reply.batch.unwrap_or_default().len())
    }
}

fn group(load: Load, env_id: u32) -> Value {
    let trajectories = load.group().trajectories;
    let rows = |first: Value, rest: fn(&Trajectory) -> Vec<Value>| {
        Value::from_iter(
            trajectories.iter().map(|trajectory| [vec![first.clone()], rest(trajectory)].concat()),
        )
    };
    let ids = |trajectory: &Trajectory| trajectory.tokens.iter().map(|&id| id.into()).collect();
    let logprobs = |trajectory: &Trajectory| {
        trajectory.logprobs.iter().map(|&p| f64::from(p).into()).collect()
    };
    json!({
        "tokens": rows(json!(1), ids),
        "masks": rows(json!(-100), ids),
        "inference_logprobs": rows(json!(1.0), logprobs),
        "scores": Value::from_iter(trajectories.iter().map(|trajectory| trajectory.score)),
        "env_id": env_id,
    })
}

/// The server's CPU seconds for the measured batches.
pub(super) fn measure(subject: &Subject, load: Load) -> Result<f64> {
    // Compressing its replies would take most of atroposlib's time, so they are not asked for.
    let config = Agent::config_builder()
        .max_idle_connections(0)
        .proxy(None)
        .accept_encoding(AutoHeaderValue::None);
    let client = Client { agent: config.build().into(), url: format!("http://{}", subject.http) };
    let trainer = json!({
        "wandb_group": "", "wandb_project": "", "checkpoint_dir": "", "batch_size": load.batch_size(),
        "max_token_len": 2 * load.tokens, "save_checkpoint_interval": 0, "starting_step": 0, "num_steps": 1,
    });
    client.ask("POST", "/register", trainer)?;
    client.batch()?;
    let environment = json!({"max_token_length": load.tokens, "group_size": load.group_size, "desired_name": "e", "weight": 1});
    for _ in 0..load.environments {
        client.ask("POST", "/register-env", environment.clone())?;
    }
    let groups = Vec::from_iter((0..load.environments).map(|env_id| group(load, env_id)));
    let thousand =
        Body::new(&groups.iter().cycle().take(load.backlog.min(1000) as usize).cloned().collect())?;
    for _ in 0..load.backlog / 1000 {
        client.call("POST", "/scored_data_list", &thousand)?;
    }

    let bodies = groups.iter().map(Body::new).collect::<Result<Vec<_>>>()?;
    let (mut turns, mut start) = (bodies.iter().enumerate().cycle(), 0.0);
    for batch in 0..=load.batches {
        for (env_id, body) in turns.by_ref().take(load.groups_per_batch as usize) {
            client.ask("GET", "/status-env", json!({"env_id": env_id}))?;
            client.call("POST", "/scored_data", body)?;
        }
        ensure!(client.batch()? == load.groups_per_batch as usize, "a batch was not whole");
        if batch == 0 {
            start = subject.cpu_seconds()?;
        }
    }
    Ok(subject.cpu_seconds()? - start)
}

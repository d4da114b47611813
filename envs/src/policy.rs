//! A rollout's way to the workers: one version of the weights, and seeds of its own.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rollcage_proto::client::{self, Backoff, is_transient};
use rollcage_proto::v1::inference_client::InferenceClient;
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{
    GenerateRequest, GenerateResponse, Plan, Prompt, Sampling, Ticket, Version,
};
use rollcage_proto::{BASE_WEIGHTS, derive_seed};
use serde_json::{Map, Value};
use tonic::transport::Channel;
use tonic::{Code, Status};

use crate::environment::finish_reason;

/// How long a call may go on finding every worker away or full.
const PATIENCE: Duration = Duration::from_secs(300);

/// The live workers, by URL. A call in flight holds its worker's `Arc`, so the count is the load.
#[derive(Default)]
pub(crate) struct Workers(Mutex<BTreeMap<String, Arc<InferenceClient<Channel>>>>);

impl Workers {
    pub(crate) fn set(&self, urls: &[String]) {
        let mut workers = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        workers.retain(|url, _| urls.contains(url));
        for url in urls {
            if !workers.contains_key(url)
                && let Ok(client) = client::worker(url)
            {
                workers.insert(url.clone(), Arc::new(client));
            }
        }
    }

    /// The least loaded of those that have failed this call least often.
    fn pick(
        &self,
        failures: &BTreeMap<String, u32>,
    ) -> Option<(String, Arc<InferenceClient<Channel>>)> {
        let workers = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let best = workers
            .iter()
            .min_by_key(|(url, client)| (failures.get(*url), Arc::strong_count(client)));
        best.map(|(url, client)| (url.clone(), client.clone()))
    }
}

#[derive(Clone, Default)]
pub(crate) struct Policy {
    workers: Arc<Workers>,
    weights: Option<Version>,
    template_kwargs: Map<String, Value>,
    seed: u64,
    calls: u64,
    /// What to call this rollout in the log, if its requests are logged.
    logged_as: Option<String>,
}

impl Policy {
    /// Random streams are keyed by the ticket's place in the data, never by host, try or clock.
    pub(crate) fn new(workers: Arc<Workers>, plan: &Plan, ticket: &Ticket) -> Self {
        let id = ticket.id.clone().unwrap_or_default();
        let label =
            format!("{}/{}", if id.is_evaluation() { "eval" } else { "train" }, id.environment);
        Self {
            workers,
            weights: ticket.weights.clone(),
            template_kwargs: serde_json::from_str(&plan.template_kwargs_json).unwrap_or_default(),
            seed: derive_seed(&label, &[plan.seed, id.number]),
            ..Self::default()
        }
    }

    /// Whatever the worker at `url` is serving.
    pub(crate) fn of_worker(url: &str) -> Self {
        let policy = Self::default();
        policy.workers.set(&[url.to_owned()]);
        policy
    }

    /// The same workers without the adapter that is being trained.
    pub(crate) fn untrained(&self) -> Self {
        let weights = Version { digest: BASE_WEIGHTS.into(), ..Default::default() };
        Self { weights: Some(weights), ..self.clone() }
    }

    /// For work that runs side by side. Its random streams are those of no other `branch`.
    pub(crate) fn fork(&self, branch: usize) -> Self {
        let seed = derive_seed("fork", &[self.seed, self.calls, branch as u64]);
        Self { seed, calls: 0, ..self.clone() }
    }

    pub(crate) fn logged_as(self, name: Option<String>) -> Self {
        Self { logged_as: name, ..self }
    }

    pub(crate) fn worker_count(&self) -> usize {
        self.workers.0.lock().unwrap_or_else(PoisonError::into_inner).len()
    }

    /// The run's template variables as JSON, with `own` on top.
    pub(crate) fn template_kwargs(
        &self,
        own: impl IntoIterator<Item = (&'static str, Value)>,
    ) -> String {
        let mut all = self.template_kwargs.clone();
        all.extend(own.into_iter().map(|(name, value)| (name.to_owned(), value)));
        Value::Object(all).to_string()
    }

    /// Tries other workers while one is away or full. Any of them gives the same answer.
    pub(crate) async fn generate(
        &mut self,
        prompt: Kind,
        sampling: &Sampling,
        completions: u32,
    ) -> Result<GenerateResponse, Status> {
        self.calls += 1;
        let request = GenerateRequest {
            prompt: Some(Prompt { kind: Some(prompt) }),
            sampling: Some(sampling.clone()),
            completions,
            seed: derive_seed("call", &[self.seed, self.calls]),
            first_member: 0,
            weights: self.weights.clone(),
        };
        let (mut failures, mut backoff, mut first_failure) =
            (BTreeMap::new(), Backoff::default(), None);
        loop {
            let mut problem = "there is no inference worker".to_owned();
            if let Some((url, client)) = self.workers.pick(&failures) {
                match (*client).clone().generate(request.clone()).await {
                    Err(status)
                        if is_transient(&status) || status.code() == Code::ResourceExhausted =>
                    {
                        problem =
                            format!("the worker at {url} did not answer ({})", status.message());
                        *failures.entry(url).or_default() += 1;
                    }
                    answer => {
                        let answer = answer.map(tonic::Response::into_inner);
                        self.logged_as.iter().for_each(|name| log(name, sampling, &answer));
                        return answer;
                    }
                }
            }
            if first_failure.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                return Err(Status::unavailable(problem));
            }
            backoff.pause().await;
        }
    }
}

fn log(name: &str, sampling: &Sampling, answer: &Result<GenerateResponse, Status>) {
    const SHOWN: usize = 100;
    let ends = |text: &str| match &Vec::from_iter(text.chars())[..] {
        all if all.len() <= 2 * SHOWN => text.to_owned(),
        all => {
            String::from_iter(all[..SHOWN].iter().chain(&['…']).chain(&all[all.len() - SHOWN..]))
        }
    };
    let Sampling { temperature, max_new_tokens, .. } = sampling;
    let request = format!("{name}, temperature {temperature}, up to {max_new_tokens} tokens");
    match answer {
        Err(status) => tracing::info!("{request}: failed: {}", status.message()),
        Ok(response) => {
            tracing::info!("{request}: {:?}", ends(&response.prompt_text));
            for completion in &response.completions {
                let reason = completion.trajectory.as_ref().map_or("", finish_reason);
                tracing::info!("{name}, reply ({reason}): {:?}", ends(&completion.text));
            }
        }
    }
}

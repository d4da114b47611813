//! A rollout's way to the workers: one version of the weights, and seeds of its own.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rollcage_proto::client::{self, Backoff, is_transient};
use rollcage_proto::derive_seed;
use rollcage_proto::v1::inference_client::InferenceClient;
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{
    GenerateRequest, GenerateResponse, Plan, Prompt, Sampling, Ticket, Version,
};
use serde_json::{Map, Value};
use tonic::transport::Channel;
use tonic::{Code, Status};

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

pub(crate) struct Policy {
    workers: Arc<Workers>,
    weights: Option<Version>,
    template_kwargs: Map<String, Value>,
    seed: u64,
    calls: u64,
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
            calls: 0,
        }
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
                    answer => return answer.map(tonic::Response::into_inner),
                }
            }
            if first_failure.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                return Err(Status::unavailable(problem));
            }
            backoff.pause().await;
        }
    }
}

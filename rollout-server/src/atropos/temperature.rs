//! Atropos environments rarely say how they sampled. If one of our workers did it, that worker knows.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use rollcage_proto::client;
use rollcage_proto::v1::inference_client::InferenceClient;
use rollcage_proto::v1::{Mark, RecallRequest};
use rollcage_transport::client::Channel;
use tokio::time::timeout;

use super::lock;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Temperatures {
    /// By URL.
    workers: Mutex<HashMap<String, InferenceClient<Channel>>>,
    /// By source, the last that was recalled. It stands in when a worker has restarted.
    latest: Mutex<HashMap<String, f32>>,
}

impl Temperatures {
    pub(super) fn latest(&self, source: &str) -> Option<f32> {
        lock(&self.latest).get(source).copied()
    }

    /// Asks the workers at `urls` whether they sampled any of a source's `replies`.
    pub(super) async fn recall(
        &self,
        urls: &[String],
        source: &str,
        replies: Vec<Mark>,
    ) -> Option<f32> {
        let ask = |mut worker: InferenceClient<Channel>| {
            let request = RecallRequest { replies: replies.clone() };
            async move {
                timeout(ANSWER_TIMEOUT, worker.recall(request))
                    .await
                    .ok()?
                    .ok()?
                    .into_inner()
                    .temperature
            }
        };
        let mut answers = FuturesUnordered::from_iter(self.connect(urls).into_iter().map(ask));
        while let Some(answer) = answers.next().await {
            if let Some(temperature) = answer {
                lock(&self.latest).insert(source.into(), temperature);
                return answer;
            }
        }
        None
    }

    fn connect(&self, urls: &[String]) -> Vec<InferenceClient<Channel>> {
        let mut known = lock(&self.workers);
        let connect = |url: &String| {
            Some((url.clone(), known.remove(url).or_else(|| client::worker(url).ok())?))
        };
        *known = urls.iter().filter_map(connect).collect();
        known.values().cloned().collect()
    }
}

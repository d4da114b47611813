//! The live workers, and which of them gets a call.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};

use rollcage_proto::client;
use rollcage_proto::v1::Worker;
use rollcage_proto::v1::inference_client::InferenceClient;
use rollcage_transport::client::Channel;

use crate::activity::lock;

pub(super) type Client = InferenceClient<Channel>;

/// By pool and URL. Whoever uses a worker holds its `Arc`, so the count is the load.
#[derive(Default)]
pub(crate) struct Workers(Mutex<BTreeMap<(String, String), Arc<Client>>>);

#[derive(Clone)]
pub(super) struct Picked {
    pub(super) url: String,
    pub(super) client: Arc<Client>,
}

impl Workers {
    pub(crate) fn set(&self, urls: &[String], frozen: &[Worker]) {
        let own = urls.iter().map(|url| (String::new(), url.clone()));
        let live =
            BTreeSet::from_iter(own.chain(frozen.iter().map(|w| (w.pool.clone(), w.url.clone()))));
        let mut workers = lock(&self.0);
        workers.retain(|key, _| live.contains(key));
        for key in live {
            if !workers.contains_key(&key)
                && let Ok(client) = client::worker(&key.1)
            {
                workers.insert(key, Arc::new(client));
            }
        }
    }

    pub(super) fn count(&self, pool: &str) -> usize {
        lock(&self.0).keys().filter(|(known, _)| known == pool).count()
    }

    /// Of those that have failed this call least often, `preferred` or else the least loaded. Ties
    /// fall by chance, or every host would crowd the same few workers.
    pub(super) fn pick(
        &self,
        pool: &str,
        failures: &BTreeMap<String, u32>,
        preferred: Option<&str>,
    ) -> Option<Picked> {
        let workers = lock(&self.0);
        let members = workers.iter().filter(|((known, _), _)| known == pool);
        let chance = RandomState::new();
        let best = members.min_by_key(|((_, url), client)| {
            let is_other = preferred != Some(url);
            (failures.get(url), is_other, Arc::strong_count(client), chance.hash_one(url))
        });
        best.map(|((_, url), client)| Picked { url: url.clone(), client: client.clone() })
    }
}

//! What a request's `model` means.
//!
//! A worker with one model answers to any name, as a policy in training has to. One that was started
//! with an adapter has two, and so a name must be one of theirs. The name of an adapter that has been
//! replaced is always refused.

use std::collections::HashSet;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use axum::extract::State;
use axum::response::Response;
use rollcage_proto::BASE_WEIGHTS;
use rollcage_proto::v1::Version;
use serde_json::json;
use tonic::Status;

use super::{Api, Shared, reply};

/// Of the adapters that were loaded over HTTP and are gone. A name may be long, so its digest is kept.
#[derive(Default)]
pub(super) struct ReplacedNames(Mutex<HashSet<blake3::Hash>>);

impl ReplacedNames {
    fn digests(&self) -> MutexGuard<'_, HashSet<blake3::Hash>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The adapter called `old` has given way to the one called `new`, which may be the same name.
    pub(super) fn note(&self, old: Option<&str>, new: Option<&str>) {
        let mut digests = self.digests();
        digests.extend(old.map(|name| blake3::hash(name.as_bytes())));
        if let Some(name) = new {
            digests.remove(&blake3::hash(name.as_bytes()));
        }
    }

    fn contains(&self, name: &str) -> bool {
        self.digests().contains(&blake3::hash(name.as_bytes()))
    }
}

impl Api {
    /// Until a trainer puts other weights in its place.
    fn given_adapter(&self) -> Option<&Path> {
        self.settings.adapter.as_deref().filter(|_| self.worker.library.has_first_weights())
    }

    /// The one that serves a request with no `model` comes first.
    pub(super) fn model_names(&self) -> Vec<String> {
        let adapter = self.given_adapter().map(|folder| folder.display().to_string());
        adapter.into_iter().chain([self.settings.model_name.clone()]).collect()
    }

    /// `None` is the current weights.
    pub(super) fn weights_of(&self, model: Option<&str>) -> Result<Option<Version>, Status> {
        let Some(model) = model.filter(|name| !name.is_empty()) else { return Ok(None) };
        if model != self.settings.model_name && self.replaced_names.contains(model) {
            return Err(Status::not_found(format!(
                "the adapter `{model:.200}` has been replaced, since a worker holds one at a time; load it again"
            )));
        }
        let Some(adapter) = self.given_adapter() else { return Ok(None) };
        if model == self.settings.model_name {
            return Ok(Some(Version { digest: BASE_WEIGHTS.into(), ..Default::default() }));
        }
        if adapter.ends_with(model) {
            return Ok(None);
        }
        let names = self.model_names().join("` or `");
        Err(Status::not_found(format!(
            "this worker has no model `{model:.200}`; ask for `{names}`"
        )))
    }
}

pub(super) async fn list(State(api): Shared) -> Response {
    let described = |name: String| {
        json!({
            "id": name,
            "object": "model",
            "created": 0,
            "owned_by": "rollcage",
            "max_model_len": api.worker.reader.architecture.context_length,
        })
    };
    let mut models = Vec::from_iter(api.model_names().into_iter().map(described));
    if let Some(card) = api.worker.library.judge() {
        models[0]["judge"] = json!(card);
    }
    reply(json!({"object": "list", "data": models}))
}

//! The routes through which an outside trainer swaps the adapter. The newest serves every request.

use std::path::{Path, PathBuf};
use std::sync::{MutexGuard, PoisonError};

use axum::extract::State;
use axum::response::Response;
use rollcage_model::Adapter;
use rollcage_proto::judge::Card;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::block_in_place;
use tonic::Status;

use super::{Api, Fields, Reply, Shared, reply};
use crate::request::invalid;

#[derive(Default)]
pub(super) struct Loaded {
    count: u64,
    /// Its path and its name.
    active: Option<(String, String)>,
}

impl Api {
    fn loaded(&self) -> MutexGuard<'_, Loaded> {
        self.adapters.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn find_adapter(&self, path: &str) -> Result<PathBuf, Status> {
        let refusal =
            || Status::permission_denied(format!("{path} is outside this worker's --adapter-root"));
        let root = self.settings.adapter_root.as_ref().ok_or_else(refusal)?;
        let real_root = root.canonicalize().map_err(|_| refusal())?;
        match Path::new(path).canonicalize() {
            Ok(folder) if folder.starts_with(&real_root) => Ok(folder),
            // Whether something exists outside the root is not the caller's to know.
            Err(_) if std::path::absolute(path).is_ok_and(|path| is_under(&path, &real_root)) => {
                Err(Status::not_found(format!(
                    "there is no adapter at {path} on the worker's machine"
                )))
            }
            _ => Err(refusal()),
        }
    }
}

/// For a path that does not exist: whether the nearest part of it that does is under `root`.
fn is_under(path: &Path, root: &Path) -> bool {
    path.ancestors()
        .find_map(|part| part.canonicalize().ok())
        .is_some_and(|part| part.starts_with(root))
}

pub(super) async fn load(State(api): Shared, fields: Fields) -> Reply {
    #[derive(Deserialize)]
    struct Request {
        #[serde(alias = "lora_path")]
        adapter_path: String,
        #[serde(alias = "lora_name")]
        adapter_name: Option<String>,
    }
    let Request { adapter_path, adapter_name } = fields.read()?;
    block_in_place(|| {
        let (folder, mut loaded) = (api.find_adapter(&adapter_path)?, api.loaded());
        let adapter = Adapter::load(&folder, &api.worker.reader.architecture).map_err(invalid)?;
        if let Some(fingerprint) = &api.settings.base_fingerprint {
            Adapter::check_base(&folder, fingerprint).map_err(invalid)?;
        }
        api.worker.library.replace(Some(adapter), Card::read(&folder).map_err(invalid)?)?;
        loaded.count += 1;
        let name = adapter_name.unwrap_or_else(|| format!("adapter_{}", loaded.count));
        let replaced = loaded.active.replace((adapter_path.clone(), name.clone()));
        api.replaced_names.note(replaced.as_ref().map(|(_, name)| &name[..]), Some(&name));
        let config = std::fs::read(folder.join("adapter_config.json")).unwrap_or_default();
        Ok(reply(json!({
            "status": "ok",
            "adapter_path": adapter_path,
            "adapter_name": name,
            "adapter_id": loaded.count,
            "load_count": loaded.count,
            "adapter_config": serde_json::from_slice::<Value>(&config).unwrap_or_default(),
        })))
    })
}

pub(super) async fn unload(State(api): Shared) -> Reply {
    let mut loaded = block_in_place(|| api.loaded());
    api.worker.library.replace(None, None)?;
    let (path, name) = loaded.active.take().unzip();
    api.replaced_names.note(name.as_deref(), None);
    Ok(reply(json!({"status": "ok", "previous_adapter": path, "previous_name": name})))
}

pub(super) async fn status(State(api): Shared) -> Response {
    let loaded = block_in_place(|| api.loaded());
    let (path, name) = loaded.active.clone().unzip();
    reply(json!({
        "lora_available": api.settings.adapter_root.is_some(),
        "active_adapter_path": path,
        "active_adapter_name": name,
        "active_adapter_id": path.as_ref().map(|_| loaded.count),
        "load_count": loaded.count,
        "available_adapters": Vec::from_iter(path.iter()),
    }))
}

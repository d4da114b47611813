//! A hub on loopback, where a tiny model has the name of the real one and no other model exists.

use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use axum::http::{StatusCode, Uri};
use axum::response::IntoResponse;
use tokio::runtime::Runtime;

use crate::harness::*;

pub(super) struct Hub {
    pub(super) endpoint: String,
    asked: Arc<Mutex<Vec<String>>>,
    _runtime: Runtime,
}

fn file(path: &str) -> Option<Vec<u8>> {
    let (_, name) = path.strip_prefix(&format!("/{MODEL}/resolve/"))?.split_once('/')?;
    let path = format!("{}/{name}", tiny_model("qwen3"));
    if name != "config.json" {
        return std::fs::read(path).ok();
    }
    // Its tokens are short, so the real model's prompts take more of them.
    let mut config = read_json(path);
    config["max_position_embeddings"] = 4096.into();
    Some(config.to_string().into())
}

impl Hub {
    pub(super) fn start() -> Self {
        let (listener, asked) =
            (TcpListener::bind(ANY_PORT).unwrap(), Arc::<Mutex<Vec<_>>>::default());
        let (endpoint, log) = (format!("http://{}", listener.local_addr().unwrap()), asked.clone());
        let routes = axum::Router::new().fallback(async move |uri: Uri| {
            log.lock().unwrap().push(uri.path().to_owned());
            match file(uri.path()) {
                Some(bytes) => ([("x-repo-commit", "abc123")], bytes).into_response(),
                None => StatusCode::NOT_FOUND.into_response(),
            }
        });
        listener.set_nonblocking(true).unwrap();
        let runtime = Runtime::new().unwrap();
        runtime.spawn(async {
            axum::serve(tokio::net::TcpListener::from_std(listener).unwrap(), routes).await
        });
        Self { endpoint, asked, _runtime: runtime }
    }

    /// Downloads then come from here, into a cache in the working directory.
    pub(super) fn variables(&self) -> [(&str, &str); 3] {
        [("HF_ENDPOINT", &self.endpoint), ("HF_HOME", ".hub"), ("HF_HUB_CACHE", ".hub/hub")]
    }

    pub(super) fn was_asked_for(&self, file: &str) -> bool {
        self.asked.lock().unwrap().iter().any(|path| path.ends_with(file))
    }
}

//! The weights that the worker can serve, fetched from the rollout server by digest.

use std::collections::VecDeque;
use std::future::pending;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rollcage_model::{Adapter, Architecture, Fingerprint};
use rollcage_proto::client::Server;
use rollcage_proto::judge::Card;
use rollcage_proto::v1::{Version, WatchWeightsRequest, Worker};
use rollcage_proto::{BASE_WEIGHTS, Downloads, rpc, weights};
use rollcage_transport::client::{Backoff, is_transient};
use tokio::sync::{Mutex, watch};
use tonic::{Code, Status};

use crate::metrics::WEIGHTS_STEP;
use crate::whole::{Hold, Whole};

/// Adapters kept in memory, besides those that running jobs hold.
const CACHED_VERSIONS: usize = 3;
const JOIN_INTERVAL: Duration = Duration::from_secs(1);
const LEAVE_PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct Weights {
    /// Empty for the base model.
    pub(crate) digest: String,
    pub(crate) adapter: Option<Adapter>,
    /// How they are asked, if they are a judge's.
    pub(crate) judge: Option<Card>,
    /// If they are a version of every weight.
    pub(crate) whole: Option<Version>,
}

/// Weights that stay on the device for as long as this lives.
pub(crate) struct Lease {
    weights: Arc<Weights>,
    _hold: Hold,
}

impl Deref for Lease {
    type Target = Weights;

    fn deref(&self) -> &Weights {
        &self.weights
    }
}

pub(crate) struct Library {
    architecture: Architecture,
    fingerprint: Fingerprint,
    /// The digest of its chat template, if that is not the model's own.
    chat_template: String,
    server: Option<Server>,
    /// Empty unless the worker is frozen.
    pool: String,
    current: watch::Sender<Arc<Weights>>,
    /// Whether `current` is still what the worker started with.
    has_first_weights: AtomicBool,
    /// False until the worker knows what the server's head is, and has it.
    caught_up: watch::Sender<bool>,
    /// Whether a trainer publishes weights through the server.
    is_led: AtomicBool,
    /// Locked during a fetch, so that many requests for one version download it once.
    recent: Mutex<VecDeque<Arc<Weights>>>,
    downloads: Mutex<Downloads>,
    pub(crate) whole: Whole,
}

impl Weights {
    fn local(adapter: Option<Adapter>, fingerprint: &Fingerprint) -> Self {
        let digest =
            adapter.as_ref().map(|adapter| weights::digest(&adapter.publish(fingerprint).manifest));
        Self { digest: digest.unwrap_or_default(), adapter, judge: None, whole: None }
    }

    fn whole(version: Version) -> Self {
        Self { digest: version.digest.clone(), adapter: None, judge: None, whole: Some(version) }
    }
}

impl Library {
    pub(crate) fn new(
        architecture: Architecture,
        fingerprint: Fingerprint,
        chat_template: String,
        adapter: Option<Adapter>,
        server: Option<Server>,
        whole: Whole,
    ) -> Self {
        Self {
            current: watch::Sender::new(Weights::local(adapter, &fingerprint).into()),
            caught_up: watch::Sender::new(server.is_none()),
            has_first_weights: AtomicBool::new(true),
            is_led: AtomicBool::new(false),
            recent: Mutex::default(),
            downloads: Mutex::default(),
            pool: String::new(),
            architecture,
            fingerprint,
            chat_template,
            server,
            whole,
        }
    }

    pub(crate) fn freeze(&mut self, pool: String) {
        self.pool = pool;
        self.caught_up.send_replace(true);
    }

    /// Must come before the first request.
    pub(crate) fn name_judge(&self, card: Option<Card>) {
        self.current.send_modify(|weights| {
            Arc::get_mut(weights).expect("no request holds the weights yet").judge = card;
        });
    }

    pub(crate) fn judge(&self) -> Option<Card> {
        self.current.borrow().judge.clone()
    }

    pub(crate) fn has_first_weights(&self) -> bool {
        self.has_first_weights.load(Ordering::Relaxed)
    }

    fn serve(&self, weights: Arc<Weights>) {
        self.current.send_replace(weights);
        self.has_first_weights.store(false, Ordering::Relaxed);
    }

    pub(crate) fn readiness(&self) -> watch::Receiver<bool> {
        self.caught_up.subscribe()
    }

    /// Serves `adapter`, or the base model, from now on.
    pub(crate) fn replace(
        &self,
        adapter: Option<Adapter>,
        judge: Option<Card>,
    ) -> Result<(), Status> {
        if !self.pool.is_empty() {
            return Err(Status::already_exists(
                "this worker is frozen; start one without --frozen",
            ));
        }
        if self.is_led.load(Ordering::Relaxed) || !*self.caught_up.borrow() {
            return Err(Status::already_exists(
                "this worker takes its weights from the rollout server; start one without --server",
            ));
        }
        self.serve(Weights { judge, ..Weights::local(adapter, &self.fingerprint) }.into());
        Ok(())
    }

    /// Exactly the weights that are named, or an error; never a substitute, unless the version allows
    /// a newer one. With none named it waits until the worker has the current ones.
    pub(crate) async fn get(&self, version: Option<&Version>) -> Result<Arc<Lease>, Status> {
        let named = version.filter(|version| !version.digest.is_empty());
        let weights = match named {
            Some(version) if version.digest == BASE_WEIGHTS => {
                Weights::local(None, &self.fingerprint).into()
            }
            Some(version) if version.is_whole() => return self.lease_whole(version).await,
            Some(version) => self.adapter(version).await?,
            None => {
                self.readiness().wait_for(|&ready| ready).await.ok();
                self.current.borrow().clone()
            }
        };
        if let Some(version) = &weights.whole {
            return self
                .lease_whole(&Version { or_newer: named.is_none(), ..version.clone() })
                .await;
        }
        Ok(Lease { weights, _hold: self.whole.hold_untrained().await? }.into())
    }

    async fn lease_whole(&self, asked: &Version) -> Result<Arc<Lease>, Status> {
        let (version, hold) = self.whole.hold(self.source()?, asked).await?;
        Ok(Lease { weights: Weights::whole(version).into(), _hold: hold }.into())
    }

    fn source(&self) -> Result<&Server, Status> {
        self.server.as_ref().filter(|_| self.pool.is_empty()).ok_or_else(|| {
            Status::not_found(
                "this worker does not have those weights; start it with --server, and not --frozen",
            )
        })
    }

    async fn adapter(&self, version: &Version) -> Result<Arc<Weights>, Status> {
        let current = self.current.borrow().clone();
        if version.digest == current.digest {
            return Ok(current);
        }
        let mut recent = self.recent.lock().await;
        if let Some(weights) = recent.iter().find(|weights| weights.digest == version.digest) {
            return Ok(weights.clone());
        }
        let adapter = self.download(self.source()?, version).await?;
        let digest = version.digest.clone();
        let weights =
            Arc::new(Weights { digest, adapter: Some(adapter), judge: None, whole: None });
        recent.truncate(CACHED_VERSIONS - 1);
        recent.push_front(weights.clone());
        Ok(weights)
    }

    async fn download(&self, server: &Server, version: &Version) -> Result<Adapter, Status> {
        let unfit = |error: rollcage_model::Error| Status::failed_precondition(error.to_string());
        let mut downloads = self.downloads.lock().await;
        let manifest = downloads.get(server, version.manifest()).await?;
        let mut parts = Vec::new();
        for digest in Adapter::published_parts(&manifest).map_err(unfit)? {
            parts.push(downloads.get(server, version.part(digest)).await?);
        }
        let read =
            || Adapter::from_published(&manifest, &parts, &self.architecture, &self.fingerprint);
        tokio::task::block_in_place(read).map_err(unfit)
    }

    /// Serves each new head. Returns only if the server turns the worker away.
    pub(crate) async fn follow(&self) -> Status {
        let Ok(server) = self.source() else { return pending().await };
        let mut backoff = Backoff::default();
        loop {
            let outcome = self.watch(server).await;
            self.whole.forget_head();
            if let Err(status) = outcome {
                if status.code() == Code::Unauthenticated {
                    return status;
                } else if !is_transient(&status) {
                    tracing::warn!(
                        "cannot load the new weights, so the old ones stay: {}",
                        status.message()
                    );
                }
                if status.code() == Code::FailedPrecondition && !*self.caught_up.borrow() {
                    return status;
                }
            }
            backoff.pause().await;
        }
    }

    /// Offers the worker at `url`, from its first head on. Returns only if the server turns it away.
    pub(crate) async fn offer(&self, url: &str) -> Status {
        let Some(server) = &self.server else { return pending().await };
        self.readiness().wait_for(|&ready| ready).await.ok();
        let worker = Worker {
            url: url.into(),
            model: self.fingerprint.to_string(),
            pool: self.pool.clone(),
            chat_template: self.chat_template.clone(),
        };
        loop {
            match rpc!(server, join, worker.clone()).await {
                Err(status) if !is_transient(&status) => return status,
                _ => tokio::time::sleep(JOIN_INTERVAL).await,
            }
        }
    }

    /// A courtesy: a worker that says nothing is forgotten after a silence.
    pub(crate) async fn leave(&self, url: &str) {
        if let Some(server) = &self.server {
            let leaving = rpc!(server, leave, Worker { url: url.into(), ..Default::default() });
            tokio::time::timeout(LEAVE_PATIENCE, leaving).await.ok();
        }
    }

    async fn watch(&self, server: &Server) -> Result<(), Status> {
        let mut heads = rpc!(server, watch_weights, WatchWeightsRequest {}).await?;
        while let Some(head) = heads.message().await? {
            self.is_led.store(head.version.is_some(), Ordering::Relaxed);
            if let Some(version) = head.version {
                if version.is_whole() {
                    self.whole.follow(server, &version).await?;
                    self.serve(Weights::whole(version.clone()).into());
                } else {
                    self.serve(self.adapter(&version).await?);
                }
                WEIGHTS_STEP.set([], version.step as f64);
            }
            self.caught_up.send_replace(true);
        }
        Ok(())
    }
}

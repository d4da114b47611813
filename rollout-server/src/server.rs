//! Opening a store, and serving it.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rollcage_proto::MAX_MESSAGE_BYTES;
use rollcage_proto::server::Listeners;
use rollcage_proto::v1::rollout_server::RolloutServer as GrpcService;
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval};

use crate::atropos::{self, Atropos};
use crate::ledger::check_name;
use crate::queue::Queue;
use crate::service::Service;
use crate::store::{EmbeddedStore, RedisStore};
use crate::weights::WeightStore;
use crate::{Error, QueueSettings};

const TICK: Duration = Duration::from_millis(500);
/// How soon a call that waits here hears of a change that another replica made.
const REPLICA_LAG: Duration = Duration::from_millis(25);

/// A store that is ready to be served. Needs tokio's multi-threaded runtime.
pub struct RolloutServer {
    service: Service,
    atropos: Arc<Atropos>,
}

fn in_folder<T>(folder: &Path, outcome: std::io::Result<T>) -> Result<T, Error> {
    outcome.map_err(|error| Error::Storage(format!("{}: {error}", folder.display())))
}

/// A name for the folder, made on first use.
fn identify(folder: &Path) -> std::io::Result<String> {
    let (path, fresh) = (folder.join("id"), format!("{:032x}", rand::random::<u128>()));
    if !path.exists() {
        // Replicas may start together, and a link is made whole or not at all.
        let draft = folder.join(&fresh);
        fs::write(&draft, &fresh)?;
        if fs::hard_link(&draft, &path).is_err() && !path.exists() {
            fs::copy(&draft, &path)?;
        }
        fs::remove_file(draft)?;
    }
    fs::read_to_string(path)
}

impl RolloutServer {
    /// Opens or creates the embedded store in `folder`.
    pub fn open(folder: &Path, settings: QueueSettings) -> Result<Self, Error> {
        settings.validate().map_err(Error::Invalid)?;
        let weights = folder.join("weights");
        in_folder(folder, fs::create_dir_all(&weights))?;
        let queue =
            Queue::new(Arc::new(EmbeddedStore::open(&folder.join("queue.redb"))?), settings);
        queue.apply_blocking(|ledger| {
            ledger.check_format().and_then(|()| ledger.start_listening())
        })?;
        Self::new(queue, &weights)
    }

    /// Opens or creates the run `namespace` in Redis. Its weights go in `folder`, which all its
    /// replicas have to share.
    pub fn open_redis(
        url: &str,
        namespace: &str,
        folder: &Path,
        settings: QueueSettings,
    ) -> Result<Self, Error> {
        settings.validate().map_err(Error::Invalid)?;
        check_name(namespace, "a namespace")?;
        let store = RedisStore::open(url, namespace)?;
        store.risks(settings.budget_bytes()).iter().for_each(|risk| tracing::warn!("{risk}"));
        let (queue, weights) =
            (Queue::new(Arc::new(store), settings), folder.join(format!("weights-{namespace}")));
        let id = in_folder(folder, fs::create_dir_all(&weights).and_then(|()| identify(&weights)))?;
        if !queue.apply_blocking(|ledger| {
            ledger.check_format().and_then(|()| ledger.claim_weight_store(&id))
        })? {
            return Err(Error::Unworkable(format!(
                "the run `{namespace}` in this Redis keeps its weights in another folder than {}; give \
                 all its servers the same --data, or start another run with --namespace",
                folder.display()
            )));
        }
        Self::new(queue, &weights)
    }

    fn new(queue: Queue, weights: &Path) -> Result<Self, Error> {
        let atropos = Atropos::new(queue.clone(), queue.apply_blocking(|ledger| ledger.outlook())?);
        Ok(Self {
            service: Service { queue, weights: WeightStore::in_folder(weights)? },
            atropos: Arc::new(atropos),
        })
    }

    /// Runs until it is dropped. All that was acknowledged is already in the store.
    pub async fn serve(self, listeners: Listeners) -> Result<(), Error> {
        let (queue, routes) = (self.service.queue.clone(), atropos::router(self.atropos.clone()));
        let service = GrpcService::new(self.service).max_decoding_message_size(MAX_MESSAGE_BYTES);
        // It stays healthy while the store is away, so that polls still reach it.
        let (_, always) = watch::channel(true);
        tokio::select! {
            result = listeners.serve(service, routes, always) => Ok(result?),
            never = keep_time(&queue, &self.atropos) => never,
            never = follow_replicas(&queue), if queue.is_shared() => never,
        }
    }
}

async fn keep_time(queue: &Queue, atropos: &Atropos) -> ! {
    let (mut ticks, mut is_away) = (interval(TICK), false);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let polls = atropos.take_polls();
        let ticked =
            queue.apply(move |ledger| ledger.note_polls(&polls).and_then(|()| ledger.tick())).await;
        match (&ticked, is_away) {
            (Err(error), false) => tracing::error!("{error}; still trying"),
            (Ok(()), true) => tracing::info!("the queue's storage works again"),
            _ => {}
        }
        is_away = ticked.is_err();
    }
}

async fn follow_replicas(queue: &Queue) -> ! {
    loop {
        tokio::time::sleep(REPLICA_LAG).await;
        // `keep_time` reports failures.
        queue.apply(|_| Ok(())).await.ok();
    }
}

//! Opening a store, and serving it.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use rollcage_proto::MAX_MESSAGE_BYTES;
use rollcage_proto::v1::rollout_server::RolloutServer as GrpcService;
use rollcage_storage::{Location, Storage, StorageError};
use rollcage_transport::server::Listeners;
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval};

use crate::atropos::{self, Atropos};
use crate::ledger::check_name;
use crate::queue::Queue;
use crate::service::Service;
use crate::store::{EmbeddedStore, RedisStore};
use crate::weights::WeightStore;
use crate::{Error, QueueSettings, metrics, runs};

const TICK: Duration = Duration::from_millis(500);
/// How soon a call that waits here hears of a change that another replica made.
const REPLICA_LAG: Duration = Duration::from_millis(25);

/// A store that is ready to be served. Needs tokio's multi-threaded runtime.
pub struct RolloutServer {
    queue: Queue,
    weights: WeightStore,
    atropos: Arc<Atropos>,
}

fn new_id() -> String {
    format!("{:032x}", rand::random::<u128>())
}

fn for_weights(error: StorageError) -> Error {
    Error::Unworkable(format!("cannot keep the weights in {error}"))
}

impl RolloutServer {
    /// Opens or creates the embedded store in `folder`. The weights go there too, or in `weights`.
    pub async fn open(
        folder: &Path,
        weights: Option<&Location>,
        settings: QueueSettings,
    ) -> Result<Self, Error> {
        settings.validate().map_err(Error::Invalid)?;
        fs::create_dir_all(folder)
            .map_err(|error| Error::Storage(format!("{}: {error}", folder.display())))?;
        let queue =
            Queue::new(Arc::new(EmbeddedStore::open(&folder.join("queue.redb"))?), settings);
        let id = queue.apply_blocking(|ledger| {
            ledger.migrate().and_then(|()| ledger.start_listening())?;
            ledger.claim_weight_store(&new_id())
        })?;
        // Other servers may have been given the same place.
        let place =
            weights.map_or(folder.join("weights").into(), |all| all.join(&format!("weights-{id}")));
        let storage = Storage::open(&place).map_err(for_weights)?;
        storage.list().await.map_err(for_weights)?;
        Self::new(queue, storage)
    }

    /// Opens or creates the run `namespace` in Redis. All its replicas have to share `weights`.
    pub async fn open_redis(
        url: &str,
        namespace: &str,
        weights: &Location,
        settings: QueueSettings,
        accepts_risk: bool,
    ) -> Result<Self, Error> {
        settings.validate().map_err(Error::Invalid)?;
        check_name(namespace, "a namespace")?;
        let store = RedisStore::open(url, namespace, settings.budget_bytes(), accepts_risk)?;
        let queue = Queue::new(Arc::new(store), settings);
        await_store(&queue).await;
        let place = match runs::weights_of(namespace, weights) {
            Location::Folder(folder) => std::path::absolute(&folder).unwrap_or(folder).into(),
            place => place,
        };
        let storage = Storage::open(&place).map_err(for_weights)?;
        let id = storage.get_or_put(runs::ID_FILE, new_id().into()).await.map_err(for_weights)?;
        let id = String::from_utf8_lossy(&id);
        let claimed = queue.apply_blocking(|ledger| {
            ledger.migrate()?;
            ledger.refuse_if_removed()?;
            let claimed = ledger.claim_weight_store(&id)?;
            if claimed == id {
                ledger.settle_in(&place.to_string())?;
            }
            Ok(claimed)
        })?;
        if claimed != id {
            return Err(Error::Unworkable(format!(
                "the run `{namespace}` in this Redis keeps its weights in another folder than {weights}; give \
                 all its servers the same --data or --weights, or start another run with --namespace"
            )));
        }
        Self::new(queue, storage)
    }

    fn new(queue: Queue, storage: Storage) -> Result<Self, Error> {
        let atropos = Atropos::new(queue.clone(), queue.apply_blocking(|ledger| ledger.outlook())?);
        Ok(Self { queue, weights: WeightStore::new(storage), atropos: Arc::new(atropos) })
    }

    /// Runs until it is dropped, or `listeners` are stopped. All that was acknowledged is already
    /// in the store.
    // A future's code is compiled where it is awaited. Boxed here, it is as optimised as this crate.
    #[inline(never)]
    pub fn serve(self, listeners: Listeners) -> BoxFuture<'static, Result<(), Error>> {
        Box::pin(self.run(listeners))
    }

    async fn run(self, listeners: Listeners) -> Result<(), Error> {
        let Self { queue, weights, atropos } = self;
        let service = Service { queue: queue.clone(), weights, stop: listeners.stop_token() };
        let service = GrpcService::new(service).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let (routes, measured) = (atropos::router(atropos.clone()), queue.clone());
        let listeners = listeners.refreshing(move || metrics::refresh(measured.clone()));
        // It stays healthy while the store is away, so that polls still reach it.
        let (_, always) = watch::channel(true);
        tokio::select! {
            result = listeners.serve(service, rollcage_proto::DESCRIPTORS, routes, always) => Ok(result?),
            never = keep_time(&queue, &atropos) => never,
            never = queue.give_cues() => never,
            never = atropos.clear_answered() => never,
            never = follow_replicas(&queue), if queue.is_shared() => never,
        }
    }
}

/// Under Sentinel, Redis may still lack a replica.
async fn await_store(queue: &Queue) {
    let mut said = String::new();
    while let Err(error) = queue.apply(|_| Ok(())).await {
        if error.to_string() != said {
            said = error.to_string();
            tracing::warn!("{said}; still trying");
        }
        tokio::time::sleep(TICK).await;
    }
}

async fn keep_time(queue: &Queue, atropos: &Atropos) -> ! {
    let (mut ticks, mut last_failure) = (interval(TICK), None);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let polls = atropos.take_polls();
        let ticked =
            queue.apply(move |ledger| ledger.note_polls(&polls).and_then(|()| ledger.tick())).await;
        let failure = ticked.err().map(|error| error.to_string());
        match &failure {
            _ if failure == last_failure => {}
            Some(why) => tracing::error!("{why}; still trying"),
            None => tracing::info!("the queue's storage works again"),
        }
        last_failure = failure;
    }
}

async fn follow_replicas(queue: &Queue) -> ! {
    loop {
        tokio::time::sleep(REPLICA_LAG).await;
        // `keep_time` reports failures.
        queue.apply(|_| Ok(())).await.ok();
    }
}

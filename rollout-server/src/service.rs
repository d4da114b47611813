//! The gRPC shell: each call becomes a transaction, and waiting calls retry when one commits.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use rollcage_proto::server::Listeners;
use rollcage_proto::v1::progress::State;
use rollcage_proto::v1::rollout_server::{Rollout, RolloutServer as GrpcService};
use rollcage_proto::v1::*;
use rollcage_proto::{MAX_MESSAGE_BYTES, weights};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};
use tonic::service::Routes;
use tonic::{Request, Response, Status, Streaming};

use crate::ledger::{self, Ledger};
use crate::store::{EmbeddedStore, Store};
use crate::weights::WeightStore;
use crate::{Error, QueueSettings};

/// How long a call waits for something to happen before it answers anyway.
const LONG_POLL: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_secs(1);

/// A handle to the server's store.
#[derive(Clone)]
pub struct RolloutServer {
    store: Arc<dyn Store>,
    weights: Arc<WeightStore>,
    settings: QueueSettings,
    changes: watch::Sender<()>,
}

impl RolloutServer {
    /// Opens or creates the embedded store in `folder`.
    pub fn open(folder: &Path, settings: QueueSettings) -> Result<Self, Error> {
        let weights = folder.join("weights");
        std::fs::create_dir_all(&weights)
            .map_err(|error| Error::Storage(format!("{}: {error}", folder.display())))?;
        let store = EmbeddedStore::open(&folder.join("queue.redb"))?;
        ledger::apply(&store, settings, |ledger| {
            ledger.check_format()?;
            // Those that outlived the last server will be back within seconds.
            ledger.forget_members(0)
        })?;
        let weights = Arc::new(WeightStore::in_folder(&weights)?);
        Ok(Self { store: Arc::new(store), weights, settings, changes: watch::Sender::new(()) })
    }

    /// Runs until it is dropped. All that was acknowledged is already on disk.
    pub async fn serve(self, listeners: Listeners) -> Result<(), Error> {
        let service = GrpcService::new(self.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let ticks = async {
            loop {
                sleep(TICK).await;
                if let Err(status) = self.apply(|ledger| ledger.tick()).await {
                    tracing::error!("{}", status.message());
                }
            }
        };
        tokio::select! {
            result = listeners.serve(Routes::new(service)) => Ok(result?),
            never = ticks => never,
        }
    }

    async fn apply<T: Send + 'static>(
        &self,
        operation: impl Fn(&mut Ledger) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Status> {
        let server = self.clone();
        let transaction = tokio::task::spawn_blocking(move || {
            let (answer, changed) = ledger::apply(&*server.store, server.settings, operation)?;
            if changed {
                server.changes.send_replace(());
            }
            Ok::<T, Error>(answer)
        });
        Ok(transaction.await.map_err(Error::storage)??)
    }

    /// Repeats `operation` after each change, until its answer is `wanted` or the poll ends.
    async fn poll<T: Send + 'static>(
        &self,
        operation: impl Fn(&mut Ledger) -> Result<T, Error> + Clone + Send + 'static,
        wanted: impl Fn(&T) -> bool,
    ) -> Result<T, Status> {
        let (deadline, mut changes) = (Instant::now() + LONG_POLL, self.changes.subscribe());
        loop {
            let answer = self.apply(operation.clone()).await?;
            if wanted(&answer)
                || Instant::now() >= deadline
                || timeout_at(deadline, changes.changed()).await.is_err()
            {
                return Ok(answer);
            }
        }
    }

    async fn progress(
        &self,
        operation: impl Fn(&mut Ledger) -> Result<State, Error> + Clone + Send + 'static,
    ) -> Reply<Progress> {
        let state = self.poll(operation, |state| !matches!(state, State::Waiting(_))).await?;
        Ok(Response::new(Progress { state: Some(state) }))
    }

    /// Weights that are not stored whole must never be named to a worker.
    async fn check_stored(&self, token: &str, version: Option<&Version>) -> Result<(), Status> {
        let token = token.to_owned();
        self.apply(move |ledger| ledger.check_token(&token)).await?;
        Ok(self.weights.check(&version.cloned().unwrap_or_default()).await?)
    }
}

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

fn done((): ()) -> Response<Done> {
    Response::new(Done {})
}

#[tonic::async_trait]
impl Rollout for RolloutServer {
    type WatchWeightsStream = Replies<Head>;
    type GetWeightsStream = Replies<WeightsChunk>;
    type ReadRoundStream = Replies<TicketResult>;

    async fn register(&self, request: Request<Environment>) -> Reply<Done> {
        self.apply(move |ledger| ledger.register(request.get_ref())).await.map(done)
    }

    async fn status(&self, _: Request<StatusRequest>) -> Reply<StatusResponse> {
        self.apply(|ledger| ledger.status()).await.map(Response::new)
    }

    async fn heartbeat(&self, request: Request<HeartbeatRequest>) -> Reply<HeartbeatResponse> {
        self.apply(move |ledger| ledger.heartbeat(request.get_ref())).await.map(Response::new)
    }

    async fn take(&self, request: Request<TakeRequest>) -> Reply<TakeResponse> {
        let request = request.into_inner();
        let tickets =
            self.poll(move |ledger| ledger.take(&request), |tickets| !tickets.is_empty()).await?;
        Ok(Response::new(TakeResponse { tickets }))
    }

    async fn push(&self, request: Request<PushRequest>) -> Reply<PushResponse> {
        let accepted = self.apply(move |ledger| ledger.push(request.get_ref())).await?;
        Ok(Response::new(PushResponse { accepted }))
    }

    async fn join(&self, request: Request<Worker>) -> Reply<Done> {
        self.apply(move |ledger| ledger.join(request.get_ref())).await.map(done)
    }

    async fn watch_weights(&self, _: Request<WatchWeightsRequest>) -> Reply<Replies<Head>> {
        let heads = stream::try_unfold((self.clone(), None), |(server, sent)| async move {
            loop {
                let is_news = |version: &Option<Version>| sent.as_ref() != Some(version);
                let version = server.poll(|ledger| ledger.head(), is_news).await?;
                if is_news(&version) {
                    return Ok(Some((Head { version: version.clone() }, (server, Some(version)))));
                }
            }
        });
        Ok(Response::new(heads.boxed()))
    }

    async fn get_weights(&self, request: Request<Version>) -> Reply<Replies<WeightsChunk>> {
        let bytes = self.weights.get(request.get_ref()).await?;
        Ok(Response::new(stream::iter(weights::chunks(bytes).map(Ok)).boxed()))
    }

    async fn attach(&self, request: Request<Plan>) -> Reply<AttachResponse> {
        let token = format!("{:032x}", rand::random::<u128>());
        self.apply(move |ledger| ledger.attach(request.get_ref(), &token)).await.map(Response::new)
    }

    async fn put_weights(&self, request: Request<Streaming<WeightsChunk>>) -> Reply<Done> {
        let mut chunks = request.into_inner();
        let Some(WeightsChunk { token, version: Some(version), .. }) = chunks.message().await?
        else {
            return Err(Status::invalid_argument(
                "an upload starts with its `token` and `version`",
            ));
        };
        self.apply(move |ledger| ledger.check_token(&token)).await?;
        let bytes = weights::receive(&mut chunks, &version).await?;
        Ok(done(self.weights.put(&version, bytes).await?))
    }

    async fn publish(&self, request: Request<PublishRequest>) -> Reply<Done> {
        let request = request.into_inner();
        self.check_stored(&request.token, request.weights.as_ref()).await?;
        self.apply(move |ledger| ledger.publish(&request)).await.map(done)
    }

    async fn lease(&self, request: Request<LeaseRequest>) -> Reply<Progress> {
        let request = request.into_inner();
        self.progress(move |ledger| ledger.lease(&request)).await
    }

    async fn evaluate(&self, request: Request<EvaluateRequest>) -> Reply<Progress> {
        let request = request.into_inner();
        if let Some(named) = request.weights.as_ref().filter(|weights| !weights.digest.is_empty()) {
            self.check_stored(&request.token, Some(named)).await?;
        }
        self.progress(move |ledger| ledger.evaluate(&request)).await
    }

    async fn read_round(&self, request: Request<Round>) -> Reply<Replies<TicketResult>> {
        let keys = self.apply(move |ledger| ledger.result_keys(request.get_ref())).await?;
        let server = self.clone();
        let results = stream::iter(keys).then(move |key| {
            let server = server.clone();
            async move { server.apply(move |ledger| ledger.read_result(&key)).await }
        });
        Ok(Response::new(results.boxed()))
    }

    async fn commit(&self, request: Request<CommitRequest>) -> Reply<Done> {
        let request = request.into_inner();
        let weights =
            request.checkpoint.as_ref().and_then(|checkpoint| checkpoint.weights.as_ref());
        self.check_stored(&request.token, weights).await?;
        let needed_from = self.apply(move |ledger| ledger.commit(&request)).await?;
        if let Err(error) = self.weights.delete_before(needed_from).await {
            tracing::warn!("old weights stay until the next checkpoint: {error}");
        }
        Ok(done(()))
    }
}

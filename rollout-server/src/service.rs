//! The gRPC shell: each call becomes a transaction.

use futures::stream::{self, BoxStream, StreamExt};
use rollcage_proto::v1::progress::State;
use rollcage_proto::v1::rollout_server::Rollout;
use rollcage_proto::v1::*;
use rollcage_proto::weights;
use rollcage_telemetry::traces;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming};

use crate::ledger::Ledger;
use crate::metrics::WEIGHTS_SENT;
use crate::queue::{Cue, Queue};
use crate::weights::WeightStore;
use crate::{Error, changes, stored};

/// Read from the store ahead of the trainer, so that they share a transaction.
const RESULTS_AT_ONCE: usize = 8;

pub(crate) struct Service {
    pub(crate) queue: Queue,
    pub(crate) weights: WeightStore,
    /// Ends the streams that would never end by themselves.
    pub(crate) stop: CancellationToken,
}

impl Service {
    fn read_results(
        &self,
        keys: Vec<String>,
        form: fn(Vec<u8>) -> Result<StoredResult, Error>,
    ) -> Response<Replies<StoredResult>> {
        let queue = self.queue.clone();
        let results = stream::iter(keys).map(move |key| {
            let reading = queue.apply_apart(move |ledger| ledger.encoded_result(&key));
            async move { Ok(form(reading.await?)?) }
        });
        Response::new(results.buffered(RESULTS_AT_ONCE).boxed())
    }

    async fn apply<T: Send + 'static>(
        &self,
        operation: impl Fn(&mut Ledger) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Status> {
        Ok(self.queue.apply(operation).await?)
    }

    /// `operation` is told whether to say what is awaited.
    async fn progress(
        &self,
        operation: impl Fn(&mut Ledger, bool) -> Result<State, Error> + Clone + Send + Sync + 'static,
    ) -> Reply<Progress> {
        let (is_over, quietly) =
            (|state: &State| !matches!(state, State::Waiting(_)), operation.clone());
        let mut state =
            self.queue.poll(Cue::AnyChange, move |ledger| quietly(ledger, false), is_over).await?;
        if !is_over(&state) {
            let explained = move |ledger: &mut Ledger| match operation(ledger, true)? {
                State::Waiting(awaited) => ledger.with_cause(awaited).map(State::Waiting),
                state => Ok(state),
            };
            state = self.apply(explained).await?;
        }
        Ok(Response::new(Progress { state: Some(state) }))
    }

    /// Weights that are not stored whole must never be named to a worker.
    async fn check_stored(&self, token: &str, version: Option<&Version>) -> Result<(), Status> {
        let token = token.to_owned();
        self.apply(move |ledger| ledger.confirm(&token)).await?;
        Ok(self.weights.check(&version.cloned().unwrap_or_default()).await?)
    }
}

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

fn done((): ()) -> Response<Done> {
    Response::new(Done {})
}

/// A server that stops leaves the trainer's place taken, since it will attend at another.
async fn attend(
    queue: Queue,
    mut beats: Streaming<TrainerToken>,
    stop: CancellationToken,
) -> Result<(), Error> {
    let mut last = String::new();
    loop {
        match stop.run_until_cancelled(beats.message()).await {
            Some(Ok(Some(TrainerToken { token }))) => {
                last.clone_from(&token);
                queue.apply(move |ledger| ledger.attend(&token)).await?;
            }
            Some(_) => return queue.apply(move |ledger| ledger.depart(&last)).await,
            None => return Ok(()),
        }
    }
}

#[tonic::async_trait]
impl Rollout for Service {
    type WatchWeightsStream = Replies<Head>;
    type GetWeightsStream = Replies<WeightsChunk>;
    type ReadRoundStream = Replies<StoredResult>;
    type ReadOutlineStream = Replies<StoredResult>;
    type ReadShareStream = Replies<StoredResult>;

    async fn register(&self, request: Request<Environment>) -> Reply<Done> {
        let caller = changes::caller(&request);
        let wanted = request.get_ref().clone();
        let register = move |ledger: &mut Ledger| {
            let before = ledger.registered(&request.get_ref().name)?;
            ledger.register(request.get_ref()).map(|()| before)
        };
        changes::log_registration(&caller, self.apply(register).await?.as_ref(), &wanted);
        Ok(done(()))
    }

    async fn unregister(&self, request: Request<UnregisterRequest>) -> Reply<Done> {
        let change = changes::describe(&request, "unregistered", &request.get_ref().name);
        self.apply(move |ledger| ledger.unregister(&request.get_ref().name)).await?;
        tracing::info!("{change}");
        Ok(done(()))
    }

    async fn pause(&self, request: Request<PauseRequest>) -> Reply<Done> {
        let PauseRequest { name, paused } = request.get_ref().clone();
        let change = changes::describe(&request, if paused { "paused" } else { "resumed" }, &name);
        self.apply(move |ledger| ledger.pause(&name, paused)).await?;
        tracing::info!("{change}");
        Ok(done(()))
    }

    async fn request_evaluation(&self, request: Request<EvaluationWish>) -> Reply<Done> {
        let change =
            changes::describe(&request, "asked for an evaluation of", &request.get_ref().name);
        self.apply(move |ledger| ledger.request_evaluation(&request.get_ref().name)).await?;
        tracing::info!("{change}");
        Ok(done(()))
    }

    async fn report_evaluation(&self, request: Request<EvaluationReport>) -> Reply<Done> {
        self.apply(move |ledger| ledger.report_evaluation(request.get_ref())).await.map(done)
    }

    async fn list_environments(
        &self,
        _: Request<ListEnvironmentsRequest>,
    ) -> Reply<EnvironmentList> {
        let environments = self.apply(|ledger| ledger.environments()).await?;
        Ok(Response::new(EnvironmentList { environments }))
    }

    async fn status(&self, _: Request<StatusRequest>) -> Reply<StatusResponse> {
        self.apply(|ledger| ledger.status()).await.map(Response::new)
    }

    async fn heartbeat(&self, request: Request<HeartbeatRequest>) -> Reply<HeartbeatResponse> {
        let heartbeat = move |ledger: &mut Ledger| ledger.heartbeat(request.get_ref());
        Ok(Response::new(self.queue.apply_unhurried(heartbeat).await?))
    }

    async fn take(&self, request: Request<TakeRequest>) -> Reply<TakeResponse> {
        let request = request.into_inner();
        let take = move |ledger: &mut Ledger| match ledger.is_outdated(&request)? {
            true => Ok(None),
            false => ledger.take(&request).map(Some),
        };
        let tickets = self
            .queue
            .poll(Cue::Work, take, |tickets| tickets.as_ref().is_none_or(|t| !t.is_empty()))
            .await?;
        Ok(Response::new(TakeResponse { tickets: tickets.unwrap_or_default() }))
    }

    async fn push(&self, request: Request<PushRequest>) -> Reply<PushResponse> {
        let trace = traces::current().unwrap_or_default();
        let accepted = self.apply(move |ledger| ledger.push(request.get_ref(), &trace)).await?;
        Ok(Response::new(PushResponse { accepted }))
    }

    async fn submit(&self, request: Request<SubmitRequest>) -> Reply<PushResponse> {
        let accepted = self.apply(move |ledger| ledger.submit(request.get_ref())).await?;
        Ok(Response::new(PushResponse { accepted }))
    }

    async fn ask(&self, request: Request<Question>) -> Reply<AskResponse> {
        let ask = move |ledger: &mut Ledger| ledger.ask(request.get_ref());
        Ok(Response::new(AskResponse {
            reply: self.queue.poll(Cue::AnyChange, ask, Option::is_some).await?,
        }))
    }

    async fn listen(&self, request: Request<ListenRequest>) -> Reply<ListenResponse> {
        let is_over = |question: &Option<Question>| request.get_ref().is_busy || question.is_some();
        let question = self.queue.poll(Cue::AnyChange, |ledger| ledger.listen(), is_over).await?;
        Ok(Response::new(ListenResponse { question }))
    }

    async fn answer(&self, request: Request<AnswerRequest>) -> Reply<PushResponse> {
        let accepted = self.apply(move |ledger| ledger.answer(request.get_ref())).await?;
        Ok(Response::new(PushResponse { accepted }))
    }

    async fn leave(&self, request: Request<Worker>) -> Reply<Done> {
        self.apply(move |ledger| ledger.leave(request.get_ref())).await.map(done)
    }

    async fn join(&self, request: Request<Worker>) -> Reply<Done> {
        Ok(done(self.queue.apply_unhurried(move |ledger| ledger.join(request.get_ref())).await?))
    }

    async fn watch_weights(&self, _: Request<WatchWeightsRequest>) -> Reply<Replies<Head>> {
        let heads = stream::try_unfold((self.queue.clone(), None), |(queue, sent)| async move {
            loop {
                let is_news = |version: &Option<Version>| sent.as_ref() != Some(version);
                let version = queue.poll(Cue::NewHead, |ledger| ledger.head(), is_news).await?;
                if is_news(&version) {
                    return Ok(Some((Head { version: version.clone() }, (queue, Some(version)))));
                }
            }
        });
        Ok(Response::new(heads.take_until(self.stop.clone().cancelled_owned()).boxed()))
    }

    async fn get_weights(&self, request: Request<WeightsFile>) -> Reply<Replies<WeightsChunk>> {
        let bytes = self.weights.get(request.get_ref()).await?;
        let chunks =
            weights::chunks(bytes).inspect(|chunk| WEIGHTS_SENT.add([], chunk.data.len() as f64));
        Ok(Response::new(stream::iter(chunks.map(Ok)).boxed()))
    }

    async fn locate_weights(&self, request: Request<WeightsFile>) -> Reply<WeightsLink> {
        Ok(Response::new(WeightsLink { url: self.weights.link(request.get_ref()).await? }))
    }

    async fn attach(&self, request: Request<Plan>) -> Reply<AttachResponse> {
        let token = format!("{:032x}", rand::random::<u128>());
        self.apply(move |ledger| ledger.attach(request.get_ref(), &token)).await.map(Response::new)
    }

    async fn inquire(&self, request: Request<Plan>) -> Reply<Vacancy> {
        self.apply(move |ledger| ledger.inquire(request.get_ref())).await.map(Response::new)
    }

    async fn attend(&self, request: Request<Streaming<TrainerToken>>) -> Reply<Done> {
        // A task of its own outlives the call, which is dropped when the trainer dies.
        let attending =
            tokio::spawn(attend(self.queue.clone(), request.into_inner(), self.stop.clone()));
        Ok(done(attending.await.map_err(Error::storage)??))
    }

    async fn confirm(&self, request: Request<TrainerToken>) -> Reply<AttachResponse> {
        self.apply(move |ledger| ledger.confirm(&request.get_ref().token)).await.map(Response::new)
    }

    async fn offer(&self, request: Request<OfferRequest>) -> Reply<Done> {
        let caller = format!("the trainer, {},", changes::caller(&request));
        let offer = move |ledger: &mut Ledger| {
            let registered = |ledger: &Ledger| -> Result<Vec<_>, Error> {
                request
                    .get_ref()
                    .environments
                    .iter()
                    .map(|offered| ledger.registered(&offered.name))
                    .collect()
            };
            let before = registered(ledger)?;
            ledger.offer(request.get_ref())?;
            Ok(Vec::from_iter(before.into_iter().zip(registered(ledger)?)))
        };
        // A run's first environments are no change.
        for pair in self.apply(offer).await? {
            if let (Some(before), Some(now)) = pair
                && before != now
            {
                changes::log_registration(&caller, Some(&before), &now);
            }
        }
        Ok(done(()))
    }

    async fn put_weights(&self, request: Request<Streaming<WeightsChunk>>) -> Reply<Done> {
        let mut chunks = request.into_inner();
        let Some(WeightsChunk { token, file: Some(file), .. }) = chunks.message().await? else {
            return Err(Status::invalid_argument("an upload starts with its `token` and `file`"));
        };
        self.apply(move |ledger| ledger.confirm(&token)).await?;
        let bytes = weights::receive(&mut chunks, &file).await?;
        Ok(done(self.weights.put(&file, bytes).await?))
    }

    async fn publish(&self, request: Request<PublishRequest>) -> Reply<Done> {
        let request = request.into_inner();
        self.check_stored(&request.token, request.weights.as_ref()).await?;
        if let Some(needed_from) = self.apply(move |ledger| ledger.publish(&request)).await? {
            self.weights.delete_before(needed_from).await;
        }
        Ok(done(()))
    }

    async fn lease(&self, request: Request<LeaseRequest>) -> Reply<Progress> {
        let request = request.into_inner();
        self.progress(move |ledger, explain| ledger.lease(&request, explain)).await
    }

    async fn evaluate(&self, request: Request<EvaluateRequest>) -> Reply<Progress> {
        let request = request.into_inner();
        if let Some(named) = request.weights.as_ref().filter(|weights| !weights.digest.is_empty()) {
            self.check_stored(&request.token, Some(named)).await?;
        }
        self.progress(move |ledger, explain| ledger.evaluate(&request, explain)).await
    }

    async fn send_on_errand(&self, request: Request<ErrandRequest>) -> Reply<Progress> {
        let request = request.into_inner();
        self.check_stored(&request.token, request.weights.as_ref()).await?;
        self.progress(move |ledger, explain| ledger.send_on_errand(&request, explain)).await
    }

    async fn read_round(&self, request: Request<Round>) -> Reply<Replies<StoredResult>> {
        let keys = self.apply(move |ledger| ledger.result_keys(request.get_ref())).await?;
        Ok(self.read_results(keys, stored::whole))
    }

    async fn read_outline(&self, request: Request<Round>) -> Reply<Replies<StoredResult>> {
        let keys = self.apply(move |ledger| ledger.result_keys(request.get_ref())).await?;
        Ok(self.read_results(keys, stored::outline))
    }

    async fn read_share(&self, request: Request<ShareRequest>) -> Reply<Replies<StoredResult>> {
        let ShareRequest { step, places } = request.into_inner();
        let all = self.apply(move |ledger| ledger.result_keys(&Round::training(step))).await?;
        let keys: Option<_> =
            places.iter().map(|&place| all.get(place as usize).cloned()).collect();
        let keys = keys.ok_or_else(|| {
            Status::invalid_argument(format!("the batch has only {} results", all.len()))
        })?;
        Ok(self.read_results(keys, stored::whole))
    }

    async fn commit(&self, request: Request<CommitRequest>) -> Reply<Done> {
        let request = request.into_inner();
        let weights =
            request.checkpoint.as_ref().and_then(|checkpoint| checkpoint.weights.as_ref());
        self.check_stored(&request.token, weights).await?;
        let needed_from = self.apply(move |ledger| ledger.commit(&request)).await?;
        self.weights.delete_before(needed_from).await;
        Ok(done(()))
    }
}

//! Clients of the two services. Every call has a deadline, and outages are waited out.

use std::error::Error as _;
use std::time::Duration;

use backon::Retryable;
use futures::FutureExt;
use prost::Message;
use rollcage_transport::client::{
    BadAddress, Channel, channel, connect, is_transient, pauses, remedy,
};
use tokio::time::{Instant, timeout};
use tonic::{Code, Response, Status, Streaming};

use crate::MAX_MESSAGE_BYTES;
use crate::v1::inference_client::InferenceClient;
use crate::v1::rollout_client::RolloutClient;
use crate::v1::{Round, ShareRequest, StoredResult, TicketResult};

/// For one call to the rollout server.
const CALL_DEADLINE: Duration = Duration::from_secs(120);
/// How long the rollout server may be away before a call gives up.
const PATIENCE: Duration = Duration::from_secs(600);
/// An absence shorter than this is not worth a warning.
const NOTABLE_WAIT: Duration = Duration::from_secs(2);

pub fn worker(url: &str) -> Result<InferenceClient<Channel>, BadAddress> {
    // Another worker can take the call over, so a silent one is given up sooner.
    let channel = connect(url, Duration::from_secs(10), Duration::from_secs(20))?;
    Ok(InferenceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES))
}

/// A cheap handle to the rollout server.
#[derive(Clone, Debug)]
pub struct Server {
    url: String,
    client: RolloutClient<Channel>,
    patience: Duration,
    deadline: Duration,
}

/// With the `group_bytes` of each.
async fn results(
    stream: Response<Streaming<StoredResult>>,
) -> Result<Response<(Vec<TicketResult>, Vec<Option<u64>>)>, Status> {
    let damaged = |error| Status::data_loss(format!("a result in the queue is damaged: {error}"));
    let mut stream = stream.into_inner();
    let mut results = Vec::new();
    let mut sizes = Vec::new();
    while let Some(StoredResult { encoded, group_bytes }) = stream.message().await? {
        results.push(TicketResult::decode(&encoded[..]).map_err(damaged)?);
        sizes.push(group_bytes);
    }
    Ok(Response::new((results, sizes)))
}

impl Server {
    pub fn new(url: &str) -> Result<Self, BadAddress> {
        let client = RolloutClient::new(channel(url)?).max_decoding_message_size(MAX_MESSAGE_BYTES);
        Ok(Self { url: url.to_owned(), client, patience: PATIENCE, deadline: CALL_DEADLINE })
    }

    /// Changes how long calls wait for a server that is away.
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// For a call with no deadline and no retries.
    pub fn client(&self) -> RolloutClient<Channel> {
        self.client.clone()
    }

    /// Changes how long one try may take.
    pub fn with_deadline(&self, deadline: Duration) -> Self {
        Self { deadline, ..self.clone() }
    }

    /// Runs `call` with a copy of `request` until the server answers.
    pub async fn call<R: Clone, T, F>(
        &self,
        request: R,
        call: impl Fn(RolloutClient<Channel>, R) -> F,
    ) -> Result<T, Status>
    where
        F: Future<Output = Result<tonic::Response<T>, Status>>,
    {
        let start = Instant::now();
        let attempt = || timeout(self.deadline, call(self.client.clone(), request.clone()));
        let late = |_| Err(Status::deadline_exceeded("no answer in time"));
        // Whether the server was answering at the last warning.
        let mut warned = None;
        let answer = (|| attempt().map(|answer| answer.unwrap_or_else(late)))
            .retry(pauses())
            .when(|status| is_transient(status) && start.elapsed() < self.patience)
            .notify(|status, _| {
                if warned != Some(has_answered(status)) && start.elapsed() > NOTABLE_WAIT {
                    tracing::warn!("{}; still trying", self.problem(status));
                    warned = Some(has_answered(status));
                }
            });
        match answer.await {
            Err(status) if is_transient(&status) => Err(Status::unavailable(self.problem(&status))),
            answer => answer.map(tonic::Response::into_inner),
        }
    }

    /// The results of a cut batch, or of a finished evaluation or errand.
    pub async fn read_round(&self, round: Round) -> Result<Vec<TicketResult>, Status> {
        let reading = self.call(round, |mut client, round| async move {
            results(client.read_round(round).await?).await
        });
        Ok(reading.await?.0)
    }

    /// The results of a cut batch without their groups, and the size of each that has one.
    pub async fn read_outline(
        &self,
        step: u64,
    ) -> Result<(Vec<TicketResult>, Vec<Option<u64>>), Status> {
        self.call(Round::training(step), |mut client, round| async move {
            results(client.read_outline(round).await?).await
        })
        .await
    }

    /// Those of a cut batch's results that have these `places` among them.
    pub async fn read_share(
        &self,
        step: u64,
        places: Vec<u64>,
    ) -> Result<Vec<TicketResult>, Status> {
        let request = ShareRequest { step, places };
        let reading = self.call(request, |mut client, request| async move {
            results(client.read_share(request).await?).await
        });
        Ok(reading.await?.0)
    }

    /// For a failure that may pass.
    fn problem(&self, status: &Status) -> String {
        let url = &self.url;
        let why = status.message();
        if has_answered(status) {
            format!("the rollout server at {url} is not ready: {why}")
        } else if status.source().is_none() && status.code() == Code::DeadlineExceeded {
            let seconds = self.deadline.as_secs();
            format!(
                "cannot reach the rollout server at {url} (no answer in {seconds} s); check whether it is paused, or cut off from its store"
            )
        } else {
            format!("cannot reach the rollout server at {url} ({why}); {}", remedy(status))
        }
    }
}

fn has_answered(status: &Status) -> bool {
    status.source().is_none() && status.code() == Code::Unavailable
}

/// `rpc!(server, method, request)` calls one of the rollout server's methods through [`Server::call`].
#[macro_export]
macro_rules! rpc {
    ($server:expr, $method:ident, $request:expr) => {
        $server.call($request, |mut client, request| async move { client.$method(request).await })
    };
}

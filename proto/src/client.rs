//! Connections between roles. Every call has a deadline, and outages are waited out.

use std::error::Error as _;
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep, timeout};
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};

use crate::MAX_MESSAGE_BYTES;
use crate::server::WINDOW_BYTES;
use crate::v1::inference_client::InferenceClient;
use crate::v1::rollout_client::RolloutClient;

/// For one call to the rollout server, a transfer of weights included.
const CALL_DEADLINE: Duration = Duration::from_secs(120);
/// How long the rollout server may be away before a call gives up.
const PATIENCE: Duration = Duration::from_secs(600);

#[derive(Debug, thiserror::Error)]
#[error("`{0}` is not a gRPC address; write it like http://127.0.0.1:50051")]
pub struct BadAddress(String);

/// Connects on first use, and again after any break.
fn channel(url: &str) -> Result<Channel, BadAddress> {
    let full = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
    let endpoint =
        Endpoint::from_shared(full).ok().filter(|e| e.uri().scheme_str() == Some("http"));
    Ok(endpoint
        .ok_or_else(|| BadAddress(url.to_owned()))?
        .connect_timeout(Duration::from_secs(10))
        // Pings end calls to a peer that has stopped answering, however long its work may take.
        .http2_keep_alive_interval(Duration::from_secs(20))
        .keep_alive_timeout(Duration::from_secs(60))
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .connect_lazy())
}

pub fn worker(url: &str) -> Result<InferenceClient<Channel>, BadAddress> {
    Ok(InferenceClient::new(channel(url)?).max_decoding_message_size(MAX_MESSAGE_BYTES))
}

/// Whether the same call may succeed later.
pub fn is_transient(status: &Status) -> bool {
    // Only failures of the transport have a source; a peer's answer has none.
    status.source().is_some()
        || matches!(status.code(), Code::Unavailable | Code::Cancelled | Code::DeadlineExceeded)
}

/// Pauses that double from 20 ms to a second.
pub struct Backoff(Duration);

impl Default for Backoff {
    fn default() -> Self {
        Self(Duration::from_millis(20))
    }
}

impl Backoff {
    pub fn pause(&mut self) -> Sleep {
        let length = self.0;
        self.0 = Duration::from_secs(1).min(length * 2);
        sleep(length)
    }
}

/// A cheap handle to the rollout server.
#[derive(Clone, Debug)]
pub struct Server {
    url: String,
    client: RolloutClient<Channel>,
    patience: Duration,
}

impl Server {
    pub fn new(url: &str) -> Result<Self, BadAddress> {
        let client = RolloutClient::new(channel(url)?).max_decoding_message_size(MAX_MESSAGE_BYTES);
        Ok(Self { url: url.to_owned(), client, patience: PATIENCE })
    }

    /// Changes how long calls wait for a server that is away.
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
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
        let (start, mut backoff, mut warned) = (Instant::now(), Backoff::default(), false);
        loop {
            let answer = timeout(CALL_DEADLINE, call(self.client.clone(), request.clone())).await;
            let status = match answer
                .unwrap_or_else(|_| Err(Status::deadline_exceeded("no answer in time")))
            {
                Ok(response) => return Ok(response.into_inner()),
                Err(status) if is_transient(&status) => status,
                Err(status) => return Err(status),
            };
            let problem =
                format!("cannot reach the rollout server at {} ({})", self.url, status.message());
            if start.elapsed() >= self.patience {
                return Err(Status::unavailable(format!(
                    "{problem}; check that it is running there"
                )));
            }
            if !warned && start.elapsed() > Duration::from_secs(2) {
                tracing::warn!("{problem}; still trying");
                warned = true;
            }
            backoff.pause().await;
        }
    }
}

/// `rpc!(server, method, request)` calls one of the rollout server's methods through [`Server::call`].
#[macro_export]
macro_rules! rpc {
    ($server:expr, $method:ident, $request:expr) => {
        $server.call($request, |mut client, request| async move { client.$method(request).await })
    };
}

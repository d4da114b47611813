//! Connections to other processes, and what to make of a call that fails.

use std::error::Error as _;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use rollcage_telemetry::traces;
use tokio::time::{Sleep, sleep};
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Endpoint;
use tonic::{Code, Request, Status};

use crate::access::Access;
use crate::caller;
use crate::server::{PING_INTERVAL, PING_TIMEOUT, WINDOW_BYTES};

#[derive(Debug, thiserror::Error)]
pub enum BadAddress {
    #[error("`{0}` is not a gRPC address; write it like http://127.0.0.1:50051")]
    Malformed(String),
    #[error("a gRPC address cannot hold a password; put the token in ROLLCAGE_TOKEN")]
    HoldsPassword,
    #[error("cannot set up TLS for {0}; name the authority to trust with --tls-ca")]
    Untrusted(String),
}

/// A connection whose calls carry the process's token, its name and the current span.
pub type Channel = InterceptedService<tonic::transport::Channel, Headers>;

#[derive(Clone, Debug)]
pub struct Headers;

impl Interceptor for Headers {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let token = Access::get().token.as_ref().map(|token| token.bearer());
        let headers = [
            ("authorization", token),
            (traces::HEADER, traces::current()),
            (caller::HEADER, Some(caller::OWN_NAME.clone())),
        ];
        for (name, value) in headers {
            if let Some(Ok(mut value)) = value.map(AsciiMetadataValue::try_from) {
                value.set_sensitive(true);
                request.metadata_mut().insert(name, value);
            }
        }
        Ok(request)
    }
}

/// Connects on first use, and again after any break.
pub fn channel(url: &str) -> Result<Channel, BadAddress> {
    connect(url, PING_INTERVAL, PING_TIMEOUT)
}

/// The same, for a peer that is given up if it leaves a ping unanswered for `ping_timeout`.
pub fn connect(
    url: &str,
    ping_interval: Duration,
    ping_timeout: Duration,
) -> Result<Channel, BadAddress> {
    if url.contains('@') {
        return Err(BadAddress::HoldsPassword);
    }
    let tls = &Access::get().tls;
    let malformed = || BadAddress::Malformed(url.into());
    let full =
        if url.contains("://") { url.into() } else { format!("{}://{url}", tls.scheme_of_peers()) };
    let endpoint = Endpoint::from_shared(full).map_err(|_| malformed())?;
    let endpoint = match endpoint.uri().scheme_str() {
        Some("http") => endpoint,
        Some("https") => tls.secure(endpoint).map_err(|_| BadAddress::Untrusted(url.into()))?,
        _ => return Err(malformed()),
    };
    let channel = endpoint
        .connect_timeout(Duration::from_secs(10))
        .http2_keep_alive_interval(ping_interval)
        .keep_alive_timeout(ping_timeout)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .connect_lazy();
    Ok(InterceptedService::new(channel, Headers))
}

/// What to do about a call that did not get through.
pub fn remedy(status: &Status) -> &'static str {
    match status.message() {
        why if why.contains("certificate") => "check --tls-ca and --tls-server-name",
        why if why.contains("corrupt message") => "it has no TLS, so use http://",
        why if why.contains("connect error") || why.contains("dns error") => {
            "check that it is running there"
        }
        _ => "check that it is running there, and whether it needs https://",
    }
}

/// Whether the same call may succeed later.
pub fn is_transient(status: &Status) -> bool {
    // Only failures of the transport have a source; a peer's answer has none.
    status.source().is_some()
        || matches!(status.code(), Code::Unavailable | Code::Cancelled | Code::DeadlineExceeded)
}

/// Pauses that double from 20 ms to a second, and go on without end.
pub fn pauses() -> ExponentialBuilder {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(20))
        .with_max_delay(Duration::from_secs(1))
        .without_max_times()
}

/// Those [`pauses`], for a loop that waits for something to come about.
pub struct Backoff(ExponentialBackoff);

impl Default for Backoff {
    fn default() -> Self {
        Self(pauses().build())
    }
}

impl Backoff {
    pub fn pause(&mut self) -> Sleep {
        sleep(self.0.next().expect("the pauses never end"))
    }
}

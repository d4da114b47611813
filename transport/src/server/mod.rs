//! Binding ports and serving on them, behind the process's TLS and its `door`.

mod activity;
mod door;
mod exchange;
mod gate;
mod http;
#[cfg(target_os = "linux")]
mod peer;
mod port;

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::Request;
use axum::response::IntoResponse;
use futures::{FutureExt, stream};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::server::NamedService;
use tonic::service::Routes;
use tonic_health::ServingStatus;

use self::gate::{Protocol, closed_to_other_sites, guarded};
pub use self::http::{HttpListener, PrivatePort};
use self::port::Port;
use crate::access::Access;

/// Pings end calls to a peer that has stopped answering, however long its work may take.
pub(crate) const PING_INTERVAL: Duration = Duration::from_secs(20);
pub(crate) const PING_TIMEOUT: Duration = Duration::from_secs(60);
/// HTTP/2's default of 64 KiB would stall every transfer of weights on acknowledgements.
pub(crate) const WINDOW_BYTES: u32 = 8 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error("cannot listen on {address}: {cause}; choose another address with --{flag}")]
    Bind { address: SocketAddr, flag: &'static str, cause: io::Error },
    #[error(
        "{0} is beyond loopback, and there is no token; set ROLLCAGE_TOKEN, or pass --allow-no-token to let in anyone who can reach it"
    )]
    Unguarded(SocketAddr),
    #[error("the gRPC server stopped: {0}")]
    Grpc(#[from] tonic::transport::Error),
    #[error("the HTTP server stopped: {0}")]
    Http(#[from] io::Error),
}

/// What this process's own ports speak.
pub fn scheme() -> &'static str {
    if Access::get().tls.grpc.is_some() { "https" } else { "http" }
}

fn url_of(address: SocketAddr) -> String {
    format!("{}://{address}", scheme())
}

async fn listen(address: SocketAddr, flag: &'static str) -> Result<TcpListener, ServeError> {
    let Access { token, allow_no_token, .. } = Access::get();
    if token.is_none() && !allow_no_token && !address.ip().to_canonical().is_loopback() {
        return Err(ServeError::Unguarded(address));
    }
    TcpListener::bind(address).await.map_err(|cause| ServeError::Bind { address, flag, cause })
}

/// A role's two ports, bound before its slow start-up so that a busy one fails at once.
pub struct Listeners {
    grpc: TcpListener,
    http: HttpListener,
    pub grpc_address: SocketAddr,
    pages: Router,
    stop: CancellationToken,
}

impl Listeners {
    pub async fn bind(grpc: SocketAddr, http: SocketAddr) -> Result<Self, ServeError> {
        let (grpc, http) = (listen(grpc, "grpc").await?, HttpListener::bind(http).await?);
        let (pages, stop) = Default::default();
        Ok(Self { grpc_address: grpc.local_addr()?, grpc, http, pages, stop })
    }

    /// Free ports on loopback.
    pub async fn any() -> Result<Self, ServeError> {
        let any = SocketAddr::from(([127, 0, 0, 1], 0));
        Self::bind(any, any).await
    }

    pub fn grpc_url(&self) -> String {
        url_of(self.grpc_address)
    }

    pub fn http_url(&self) -> String {
        self.http.url()
    }

    /// Also serves `pages`, which change nothing, and which other sites may therefore link to.
    pub fn with_pages(self, pages: Router) -> Self {
        Self { pages, ..self }
    }

    /// Runs `refresh` before each reading of the metrics.
    pub fn refreshing<F>(mut self, refresh: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.http.refresh = Arc::new(move || refresh().boxed());
        self
    }

    /// Once this is cancelled the ports close, and serving ends with the requests in flight.
    pub fn stop_token(&self) -> CancellationToken {
        self.stop.clone()
    }

    /// Serves `service`, with health and the reflection of its `descriptors`, and `http`, with health and metrics, until it
    /// is dropped or stopped. Both say that the role is healthy while `ready` is true.
    pub async fn serve<S>(
        self,
        service: S,
        descriptors: &'static [u8],
        http: Router,
        mut ready: watch::Receiver<bool>,
    ) -> Result<(), ServeError>
    where
        S: Service<Request<Body>, Error = Infallible>
            + NamedService
            + Clone
            + Send
            + Sync
            + 'static,
        S::Response: IntoResponse,
        S::Future: Send + 'static,
    {
        let (reporter, health) = tonic_health::server::health_reporter();
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(descriptors)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .with_service_name(S::NAME)
                .with_service_name("grpc.health.v1.Health")
        };
        let routes = Routes::new(service)
            .add_service(health)
            .add_service(reflection().build_v1().expect("protox made the descriptors"))
            .add_service(reflection().build_v1alpha().expect("protox made the descriptors"));
        let mut builder = tonic::transport::Server::builder()
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .max_frame_size(1 << 20)
            .http2_keepalive_interval(Some(PING_INTERVAL))
            .http2_keepalive_timeout(Some(PING_TIMEOUT));
        if let Some(tls) = Access::get().tls.grpc.clone() {
            builder = builder.tls_config(tls)?;
        }
        let incoming = stream::unfold(Port::new(self.grpc, Protocol::Grpc), |port| async move {
            Some((Ok::<_, Infallible>(port.accept().await), port))
        });
        let grpc = builder
            .add_routes(guarded(routes.into_axum_router(), Protocol::Grpc).into())
            .serve_with_incoming_shutdown(incoming, self.stop.cancelled());

        let routes = self.pages.merge(closed_to_other_sites(http));
        let http = self.http.serve_until(routes, ready.clone(), self.stop.clone());
        let both = futures::future::try_join(grpc.map(|result| Ok(result?)), http);
        let reporting = async {
            loop {
                let serving = *ready.borrow_and_update();
                let status =
                    if serving { ServingStatus::Serving } else { ServingStatus::NotServing };
                for name in ["", S::NAME] {
                    reporter.set_service_status(name, status).await;
                }
                if ready.changed().await.is_err() {
                    return std::future::pending().await;
                }
            }
        };
        tokio::select! {
            biased;
            never = reporting => never,
            result = both => result.map(drop),
        }
    }
}

//! Binding ports and serving on them.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;

use axum::Router;
use axum::http::{Request, StatusCode};
use axum::response::IntoResponse;
use axum::routing::get;
use axum::serve::ListenerExt;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::server::NamedService;
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;
use tonic_health::ServingStatus;

/// HTTP/2's default of 64 KiB would stall every transfer of weights on acknowledgements.
pub(crate) const WINDOW_BYTES: u32 = 8 << 20;

const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error("cannot listen on {address}: {cause}; choose another address with --{flag}")]
    Bind { address: SocketAddr, flag: &'static str, cause: io::Error },
    #[error("the gRPC server stopped: {0}")]
    Grpc(#[from] tonic::transport::Error),
    #[error("the HTTP server stopped: {0}")]
    Http(#[from] io::Error),
}

/// A role's two ports, bound before its slow start-up so that a busy one fails at once.
pub struct Listeners {
    grpc: TcpListener,
    http: TcpListener,
    pub grpc_address: SocketAddr,
    pub http_address: SocketAddr,
}

impl Listeners {
    pub async fn bind(grpc: SocketAddr, http: SocketAddr) -> Result<Self, ServeError> {
        let bind = async |address, flag| {
            TcpListener::bind(address).await.map_err(|cause| ServeError::Bind {
                address,
                flag,
                cause,
            })
        };
        let (grpc, http) = (bind(grpc, "grpc").await?, bind(http, "http").await?);
        Ok(Self { grpc_address: grpc.local_addr()?, http_address: http.local_addr()?, grpc, http })
    }

    /// Free ports on loopback.
    pub async fn any() -> Result<Self, ServeError> {
        let any = SocketAddr::from(([127, 0, 0, 1], 0));
        Self::bind(any, any).await
    }

    pub fn grpc_url(&self) -> String {
        format!("http://{}", self.grpc_address)
    }

    /// Serves `service`, with health and reflection, and `http`, with `GET /health`, until it is
    /// dropped. Both say that the role is healthy while `ready` is true.
    pub async fn serve<S>(
        self,
        service: S,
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
                .register_encoded_file_descriptor_set(DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .with_service_name(S::NAME)
                .with_service_name("grpc.health.v1.Health")
        };
        let routes = Routes::new(service)
            .add_service(health)
            .add_service(reflection().build_v1().expect("protox made the descriptors"))
            .add_service(reflection().build_v1alpha().expect("protox made the descriptors"));
        let grpc = tonic::transport::Server::builder()
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .max_frame_size(1 << 20)
            .add_routes(routes)
            .serve_with_incoming(TcpIncoming::from(self.grpc).with_nodelay(Some(true)));

        let is_ready = ready.clone();
        let health = move || {
            let ready = *is_ready.borrow();
            std::future::ready(if ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE })
        };
        let listener = self.http.tap_io(|stream| drop(stream.set_nodelay(true)));
        let http = axum::serve(listener, http.route("/health", get(health)));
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
            result = grpc => Ok(result?),
            result = http => Ok(result?),
        }
    }
}

//! Binding ports and serving on them.

use std::io;
use std::net::SocketAddr;

use axum::Router;
use axum::routing::get;
use tokio::net::TcpListener;
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;

/// HTTP/2's default of 64 KiB would stall every transfer of weights on acknowledgements.
pub(crate) const WINDOW_BYTES: u32 = 8 << 20;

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

    /// Serves `routes` over gRPC and `GET /health` over HTTP, until it is dropped.
    pub async fn serve(self, routes: Routes) -> Result<(), ServeError> {
        let grpc = tonic::transport::Server::builder()
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .max_frame_size(1 << 20)
            .add_routes(routes)
            .serve_with_incoming(TcpIncoming::from(self.grpc).with_nodelay(Some(true)));
        let http = axum::serve(self.http, Router::new().route("/health", get("")));
        tokio::select! {
            result = grpc => Ok(result?),
            result = http => Ok(result?),
        }
    }
}

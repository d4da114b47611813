//! One HTTP port, with the routes that every role has.

use std::future::ready;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use axum::serve::{Listener, ListenerExt};
use futures::FutureExt;
use futures::future::BoxFuture;
use rollcage_telemetry::prometheus;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;

use super::door::Door;
use super::gate::{Protocol, guarded};
use super::{ServeError, listen, url_of};
use crate::access::Access;
use crate::tls::HANDSHAKE_DEADLINE;

/// Further connections wait in the system's backlog.
const MAX_HANDSHAKES: usize = 512;

pub(super) type Refresh = Arc<dyn Fn() -> BoxFuture<'static, ()> + Send + Sync>;

pub struct HttpListener {
    incoming: Incoming,
    address: SocketAddr,
    /// Brings metrics up to date before they are read.
    pub(super) refresh: Refresh,
}

impl HttpListener {
    pub async fn bind(address: SocketAddr) -> Result<Self, ServeError> {
        let tcp = listen(address, "http").await?;
        Ok(Self {
            address: tcp.local_addr()?,
            incoming: Incoming { tcp, door: Door::default(), handshakes: JoinSet::new() },
            refresh: Arc::new(|| ready(()).boxed()),
        })
    }

    pub fn url(&self) -> String {
        url_of(self.address)
    }

    /// Serves `routes`, `GET /health` and `GET /metrics` until it is dropped.
    pub async fn serve(self, routes: Router) -> Result<(), ServeError> {
        self.serve_until(routes, watch::channel(true).1, CancellationToken::new()).await
    }

    pub(super) async fn serve_until(
        self,
        routes: Router,
        is_ready: watch::Receiver<bool>,
        stop: CancellationToken,
    ) -> Result<(), ServeError> {
        let health = move || {
            ready(if *is_ready.borrow() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE })
        };
        let metrics = move || {
            let text =
                |()| ([(header::CONTENT_TYPE, prometheus::CONTENT_TYPE)], prometheus::render());
            (self.refresh)().map(text)
        };
        let routes = routes.route("/health", get(health)).route("/metrics", get(metrics));
        let routes = guarded(routes, Protocol::Http, self.incoming.door.clone());
        // axum passes on the peer's address only from its own types of listener.
        let incoming = self.incoming.tap_io(|_| ());
        let serving =
            axum::serve(incoming, routes.into_make_service_with_connect_info::<SocketAddr>());
        Ok(serving.with_graceful_shutdown(stop.cancelled_owned()).await?)
    }
}

/// Handshakes run side by side, so that a silent client holds up no other.
struct Incoming {
    tcp: TcpListener,
    door: Door,
    handshakes: JoinSet<Option<(TlsStream<TcpStream>, SocketAddr)>>,
}

impl Listener for Incoming {
    type Io = Either<TcpStream, TlsStream<TcpStream>>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            tokio::select! {
                (stream, peer) = Listener::accept(&mut self.tcp), if self.handshakes.len() < MAX_HANDSHAKES => {
                    stream.set_nodelay(true).ok();
                    self.door.greet(&stream);
                    let Some(tls) = &Access::get().tls.http else { return (Either::Left(stream), peer) };
                    let handshake = timeout(HANDSHAKE_DEADLINE, tls.accept(stream));
                    self.handshakes.spawn(async move { Some((handshake.await.ok()?.ok()?, peer)) });
                }
                Some(ended) = self.handshakes.join_next() => {
                    if let Ok(Some((stream, peer))) = ended {
                        return (Either::Right(stream), peer);
                    }
                }
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.tcp.local_addr()
    }
}

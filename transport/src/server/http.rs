//! One HTTP port, with the routes that every role has.

use std::future::ready;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::connect_info::Connected;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::Response;
use axum::routing::get;
use axum::serve::{IncomingStream, Listener};
use futures::FutureExt;
use futures::future::BoxFuture;
use rollcage_telemetry::prometheus;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;

use super::activity::Link;
use super::gate::{Protocol, guarded, keyed};
use super::port::{Connection, Port};
use super::{ServeError, listen, url_of};
use crate::access::Access;
use crate::tls::HANDSHAKE_DEADLINE;

pub(super) type Refresh = Arc<dyn Fn() -> BoxFuture<'static, ()> + Send + Sync>;

pub struct HttpListener {
    tcp: TcpListener,
    address: SocketAddr,
    /// Brings metrics up to date before they are read.
    pub(super) refresh: Refresh,
}

impl HttpListener {
    pub async fn bind(address: SocketAddr) -> Result<Self, ServeError> {
        let tcp = listen(address, "http").await?;
        Ok(Self { address: tcp.local_addr()?, tcp, refresh: Arc::new(|| ready(()).boxed()) })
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
        let routes = guarded(routes, Protocol::Http);
        let port = Port::new(self.tcp, Protocol::Http);
        let incoming =
            Incoming { port, tls: Access::get().tls.http.as_ref(), handshakes: JoinSet::new() };
        let serving = axum::serve(incoming, routes.into_make_service_with_connect_info::<Link>());
        Ok(serving.with_graceful_shutdown(stop.cancelled_owned()).await?)
    }
}

/// A free port on loopback, for programs that this process starts. It has neither TLS nor the
/// process's token, which those programs are not given.
pub struct PrivatePort {
    tcp: TcpListener,
    pub address: SocketAddr,
}

impl PrivatePort {
    pub async fn bind() -> io::Result<Self> {
        let tcp = TcpListener::bind(SocketAddr::from(([127, 0, 0, 1], 0))).await?;
        Ok(Self { address: tcp.local_addr()?, tcp })
    }

    /// Serves the requests whose headers it `admits`, until it is dropped. Others get `refusal`.
    pub async fn serve(
        self,
        routes: Router,
        admits: impl Fn(&HeaderMap) -> bool + Clone + Send + Sync + 'static,
        refusal: fn() -> Response,
    ) -> io::Result<()> {
        let port = Port::new(self.tcp, Protocol::Http);
        let incoming = Incoming { port, tls: None, handshakes: JoinSet::new() };
        let routes = keyed(routes, admits, refusal);
        axum::serve(incoming, routes.into_make_service_with_connect_info::<Link>()).await
    }
}

/// Handshakes run side by side, so that a silent client holds up no other.
struct Incoming {
    port: Port,
    tls: Option<&'static TlsAcceptor>,
    handshakes: JoinSet<Option<TlsStream<Connection>>>,
}

impl Listener for Incoming {
    type Io = Either<Connection, TlsStream<Connection>>;
    type Addr = ();

    async fn accept(&mut self) -> (Self::Io, ()) {
        loop {
            tokio::select! {
                connection = self.port.accept() => {
                    let Some(tls) = self.tls else { return (Either::Left(connection), ()) };
                    let handshake = timeout(HANDSHAKE_DEADLINE, tls.accept(connection));
                    self.handshakes.spawn(async move { handshake.await.ok()?.ok() });
                }
                Some(ended) = self.handshakes.join_next() => {
                    if let Ok(Some(stream)) = ended {
                        return (Either::Right(stream), ());
                    }
                }
            }
        }
    }

    fn local_addr(&self) -> io::Result<()> {
        Ok(())
    }
}

impl Connected<IncomingStream<'_, Incoming>> for Link {
    fn connect_info(stream: IncomingStream<'_, Incoming>) -> Self {
        match stream.io() {
            Either::Left(connection) => connection.link.clone(),
            Either::Right(tls) => tls.get_ref().0.link.clone(),
        }
    }
}

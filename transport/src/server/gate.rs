//! What every request passes on its way to a route: the door, a count and a span.

use std::time::Instant;

use axum::Router;
use axum::body::Body;
use axum::extract::{ConnectInfo, MatchedPath, Request};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use rollcage_telemetry::prometheus::{Counter, Histogram};
use rollcage_telemetry::traces;
use tonic::transport::server::TlsConnectInfo;
use tonic::{Code, Status};
use tracing::{Instrument, Span};

use super::activity::Link;
use super::door::{self, Refusal};
use super::exchange;
use crate::caller::Caller;

const WATCH_HEALTH: &str = "/grpc.health.v1.Health/Watch";
const HEALTH: [&str; 3] = ["/health", "/grpc.health.v1.Health/Check", WATCH_HEALTH];

static REQUESTS: Counter<2> = Counter::new("requests", "Requests answered", ["route", "code"]);
static DURATIONS: Histogram<1> =
    Histogram::new("request_duration_seconds", "Time until the answer starts", ["route"]);
static REFUSED: Counter =
    Counter::new("refused_requests", "Requests from callers who may not come in", []);

#[derive(Clone, Copy)]
pub(super) enum Protocol {
    Grpc,
    Http,
}

/// It has to be the last thing done to `routes`, since it covers only those that are there.
pub(super) fn guarded(routes: Router, protocol: Protocol) -> Router {
    REFUSED.add([], 0.0);
    routes.layer(from_fn(move |request, next| pass(protocol, request, next)))
}

/// For routes that have keys of their own. `admits` is given a request's headers, and a request that
/// it does not admit gets `refusal`.
pub(super) fn keyed(
    routes: Router,
    admits: impl Fn(&HeaderMap) -> bool + Clone + Send + Sync + 'static,
    refusal: fn() -> Response,
) -> Router {
    routes.layer(from_fn(move |request: Request, next: Next| {
        let is_admitted = admits(request.headers());
        async move {
            if !is_admitted {
                return refusal();
            }
            let link = link_of(&request);
            link.activity().is_admitted = true;
            exchange::answer(
                Protocol::Http,
                link.clone(),
                exchange::watch_body(link, request),
                next,
            )
            .await
        }
    }))
}

/// A browser sends the password that it holds for the dashboard with any other site's requests too.
pub(super) fn closed_to_other_sites(routes: Router) -> Router {
    routes.layer(from_fn(async |request: Request, next: Next| {
        if is_for_another_site(request.headers()) {
            return (StatusCode::FORBIDDEN, "other sites' pages may not call this route\n")
                .into_response();
        }
        next.run(request).await
    }))
}

fn is_for_another_site(headers: &HeaderMap) -> bool {
    let text = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    match text("sec-fetch-site") {
        Some(site) => ["cross-site", "same-site"].contains(&site),
        // Browsers send that header only over TLS or to loopback.
        None => text("origin")
            .or(text("referer"))
            .is_some_and(|page| page.split('/').nth(2) != text("host")),
    }
}

fn refusal(protocol: Protocol, why: Refusal) -> Response {
    let message = why.message();
    // Atropos's clients read the first, and OpenAI's the second.
    let body = format!(r#"{{"detail": "{message}", "error": {{"message": "{message}"}}}}"#);
    let json = (header::CONTENT_TYPE, "application/json");
    match protocol {
        Protocol::Grpc => Status::unauthenticated(message).into_http::<Body>(),
        Protocol::Http if why == Refusal::Token => {
            let challenge = (header::WWW_AUTHENTICATE, r#"Basic realm="Rollcage""#);
            (StatusCode::UNAUTHORIZED, [challenge, json], body).into_response()
        }
        Protocol::Http => (StatusCode::FORBIDDEN, [json], body).into_response(),
    }
}

/// Only calls that are part of a trace get a span, which leaves out heartbeats and idle polls.
fn span_of(route: &str, headers: &HeaderMap) -> Span {
    let Some(parent) = headers.get(traces::HEADER).and_then(|parent| parent.to_str().ok()) else {
        return Span::none();
    };
    let name = route.strip_prefix("/rollcage.").map_or(route, |_| &route[1..]);
    let span = tracing::info_span!(
        "request",
        otel.name = name,
        otel.kind = "server",
        otel.status_code = tracing::field::Empty,
    );
    traces::continue_from(&span, parent);
    span
}

fn link_of(request: &Request) -> Link {
    let known = request.extensions();
    let grpc = known.get().map(TlsConnectInfo::<Link>::get_ref).or(known.get());
    let http = known.get().map(|ConnectInfo::<Link>(link)| link);
    grpc.or(http).expect("every request comes through a port").clone()
}

async fn pass(protocol: Protocol, mut request: Request, next: Next) -> Response {
    let link = link_of(&request);
    if HEALTH.contains(&request.uri().path()) {
        link.activity().watches_health |= request.uri().path() == WATCH_HEALTH;
        // Anyone may call these, and none of them needs a body that is slow to come.
        return exchange::answer(protocol, link.clone(), exchange::watch_body(link, request), next)
            .await;
    }
    if let Err(why) = door::check(&request, &link) {
        REFUSED.add([], 1.0);
        return refusal(protocol, why);
    }
    link.activity().is_admitted = true;
    let caller = Caller::new(request.headers(), link.peer);
    request.extensions_mut().insert(caller);
    // A stream of gRPC messages may rightly pause.
    if matches!(protocol, Protocol::Http) {
        request = exchange::watch_body(link.clone(), request);
    }
    let route = match protocol {
        Protocol::Grpc => request.uri().path(),
        Protocol::Http => request.extensions().get().map_or("unknown", MatchedPath::as_str),
    };
    let (route, span, start) =
        (route.to_owned(), span_of(route, request.headers()), Instant::now());
    let response = exchange::answer(protocol, link, request, next).instrument(span.clone()).await;
    // A call that fails before its first message has its status in the headers.
    let status = response.headers().get("grpc-status");
    let grpc = status.map_or(Code::Ok, |status| Code::from_bytes(status.as_bytes()));
    if grpc != Code::Ok || response.status().is_server_error() {
        span.record("otel.status_code", "error");
    }
    let route = if grpc == Code::Unimplemented { "unknown" } else { &route };
    let code = match protocol {
        Protocol::Grpc => format!("{grpc:?}"),
        Protocol::Http => response.status().as_str().into(),
    };
    REQUESTS.add([route, &code], 1.0);
    DURATIONS.observe([route], start.elapsed());
    response
}

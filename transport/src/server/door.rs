//! Who gets in at a port: whoever has the token, or with no token the user who runs the process.
//! A guest's token opens only the routes that change nothing.

use std::io;
use std::net::IpAddr;

use axum::extract::Request;
use axum::http::header;
use axum::http::uri::Authority;
use tokio::net::TcpStream;

use super::activity::Link;
use crate::access::Access;

/// Some routes that change things answer to GET, so each of these is named.
const GUEST_ROUTES: [&str; 23] = [
    "/rollcage.v1.Inference/Generate",
    "/rollcage.v1.Inference/Score",
    "/rollcage.v1.Inference/Compare",
    "/rollcage.v1.Inference/Describe",
    "/rollcage.v1.Inference/Encode",
    "/rollcage.v1.Inference/Decode",
    "/rollcage.v1.Inference/Render",
    "/rollcage.v1.Rollout/Status",
    "/rollcage.v1.Rollout/ListEnvironments",
    "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    "/v1/models",
    "/v1/completions",
    "/v1/chat/completions",
    "/generate",
    "/generate/",
    "/v1/generate/",
    "/health_generate",
    "/judge",
    "/lora/status",
    "/metrics",
    "/status",
    "/dashboard",
];

fn is_open_to_guests(path: &str) -> bool {
    GUEST_ROUTES.contains(&path) || path.starts_with("/dashboard/")
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Refusal {
    Token,
    Guest,
    OtherUser,
    OtherHost,
}

impl Refusal {
    pub(super) fn message(self) -> &'static str {
        match self {
            Self::Token => {
                "the token is missing or wrong; set ROLLCAGE_TOKEN to the one that the server has"
            }
            Self::Guest => {
                "a guest's token may only sample, judge and read; this needs the full one"
            }
            Self::OtherUser => {
                "with no token, only the user who started the server gets in; to let others in, set ROLLCAGE_TOKEN for both"
            }
            Self::OtherHost => {
                "with no token, the server answers only as localhost or 127.0.0.1; use that name, or set ROLLCAGE_TOKEN for both"
            }
        }
    }
}

/// Looks at a new connection, before any request is read from it, if who made it matters.
pub(super) fn knows_as_owner(stream: &TcpStream) -> io::Result<bool> {
    let Access { token: None, allow_no_token: false, .. } = Access::get() else { return Ok(false) };
    let (Ok(peer), Ok(local)) = (stream.peer_addr(), stream.local_addr()) else { return Ok(false) };
    is_owner(peer, local)
}

pub(super) fn check(request: &Request, link: &Link) -> Result<(), Refusal> {
    let require = |holds: bool, refusal| if holds { Ok(()) } else { Err(refusal) };
    match Access::get() {
        Access { token: Some(token), guest_token, .. } => {
            let given = request.headers().get(header::AUTHORIZATION).ok_or(Refusal::Token)?;
            if guest_token.as_ref().is_some_and(|guest| guest.is_in(given)) {
                return require(is_open_to_guests(request.uri().path()), Refusal::Guest);
            }
            require(token.is_in(given), Refusal::Token)
        }
        Access { allow_no_token: true, .. } => Ok(()),
        _ => {
            require(link.is_owner, Refusal::OtherUser)?;
            require(names_loopback(request), Refusal::OtherHost)
        }
    }
}

#[cfg(target_os = "linux")]
use super::peer::is_owner;

/// Other systems do not say whose a connection is.
#[cfg(not(target_os = "linux"))]
fn is_owner(_: std::net::SocketAddr, _: std::net::SocketAddr) -> io::Result<bool> {
    Ok(true)
}

/// A site can point its own name at 127.0.0.1, and so call through the owner's browser. The browser
/// still sends that name.
fn names_loopback(request: &Request) -> bool {
    let is_loopback = |authority: &Authority| {
        let host = authority.host().trim_matches(['[', ']']).trim_end_matches('.');
        host.eq_ignore_ascii_case("localhost")
            || host.parse().is_ok_and(|address: IpAddr| address.to_canonical().is_loopback())
    };
    let mut hosts = request.headers().get_all(header::HOST).iter();
    hosts.all(|host| Authority::try_from(host.as_bytes()).is_ok_and(|host| is_loopback(&host)))
        && request.uri().authority().is_none_or(is_loopback)
}

//! Who gets in at a port: whoever has the token, or with no token the user who runs the process.

use std::io;
use std::net::IpAddr;

use axum::extract::Request;
use axum::http::header;
use axum::http::uri::Authority;
use tokio::net::TcpStream;

use super::activity::Link;
use crate::access::Access;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Refusal {
    Token,
    OtherUser,
    OtherHost,
}

impl Refusal {
    pub(super) fn message(self) -> &'static str {
        match self {
            Self::Token => {
                "the token is missing or wrong; set ROLLCAGE_TOKEN to the one that the server has"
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
        Access { token: Some(token), .. } => {
            let given = request.headers().get(header::AUTHORIZATION);
            require(given.is_some_and(|given| token.is_in(given)), Refusal::Token)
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

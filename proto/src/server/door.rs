//! Who gets in at a port: whoever has the token, or with no token the user who runs the process.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::extract::{ConnectInfo, Request};
use axum::http::header;
use axum::http::uri::Authority;
use tokio::net::TcpStream;
use tonic::transport::server::{TcpConnectInfo, TlsConnectInfo};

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

/// One for each port.
#[derive(Clone, Default)]
pub(super) struct Door {
    /// The addresses whose latest connection to this port was the owner's.
    owners: Arc<Mutex<HashSet<SocketAddr>>>,
}

impl Door {
    fn owners(&self) -> MutexGuard<'_, HashSet<SocketAddr>> {
        self.owners.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Looks at a new connection, before any request is read from it.
    pub(super) fn greet(&self, stream: &TcpStream) {
        let Access { token: None, allow_no_token: false, .. } = Access::get() else { return };
        let (Ok(peer), Ok(local)) = (stream.peer_addr(), stream.local_addr()) else { return };
        if is_owner(peer, local) {
            self.owners().insert(peer);
        } else {
            self.owners().remove(&peer);
        }
    }

    pub(super) fn check(&self, request: &Request) -> Result<(), Refusal> {
        let require = |holds: bool, refusal| if holds { Ok(()) } else { Err(refusal) };
        match Access::get() {
            Access { token: Some(token), .. } => {
                let given = request.headers().get(header::AUTHORIZATION);
                require(given.is_some_and(|given| token.is_in(given)), Refusal::Token)
            }
            Access { allow_no_token: true, .. } => Ok(()),
            _ => {
                let is_owner = peer_of(request).is_some_and(|peer| self.owners().contains(&peer));
                require(is_owner, Refusal::OtherUser)?;
                require(names_loopback(request), Refusal::OtherHost)
            }
        }
    }
}

#[cfg(target_os = "linux")]
use super::peer::is_owner;

/// Other systems do not say whose a connection is.
#[cfg(not(target_os = "linux"))]
fn is_owner(_: SocketAddr, _: SocketAddr) -> bool {
    true
}

fn peer_of(request: &Request) -> Option<SocketAddr> {
    let known = request.extensions();
    let grpc = known.get().map(TlsConnectInfo::<TcpConnectInfo>::get_ref).or(known.get());
    let http = known.get().map(|ConnectInfo(peer)| *peer);
    grpc.and_then(TcpConnectInfo::remote_addr).or(http)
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

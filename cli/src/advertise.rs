//! The address at which other roles reach a worker.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};
use axum::http::Uri;
use rollcage_transport::server::scheme;
use tokio::net::{UdpSocket, lookup_host};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// As long as other calls wait for the server.
const TRIES: u32 = 600;

/// `given` is a URL, or a host with or without its port.
pub(crate) fn complete(given: &str, port: u16) -> String {
    match given.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(ip) => format!("{}://{}", scheme(), SocketAddr::new(ip, port)),
        _ if given.contains("://") => given.into(),
        _ if given.contains(':') => format!("{}://{given}", scheme()),
        _ => format!("{}://{given}:{port}", scheme()),
    }
}

/// This machine's address on its way to `server`, whose name may not be known yet.
pub(crate) async fn address_towards(server: &str, listening: IpAddr) -> Result<IpAddr> {
    let uri: Uri = server.parse()?;
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    let find = async || {
        let mut all = lookup_host((host, uri.port_u16().unwrap_or(443))).await.ok()?;
        let target = all.find(|target| target.is_ipv4() || listening.is_ipv6())?;
        let any = if target.is_ipv4() {
            IpAddr::from(Ipv4Addr::UNSPECIFIED)
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        // Connecting a UDP socket chooses the route, and sends nothing.
        let socket = UdpSocket::bind((any, 0)).await.ok()?;
        socket.connect(target).await.ok()?;
        Some(socket.local_addr().ok()?.ip())
    };
    let problem = format!("cannot find a route to {host}");
    let mut found = find().await;
    if found.is_none() {
        tracing::warn!("{problem}; still trying");
    }
    for _ in 0..TRIES {
        if found.is_some() {
            break;
        }
        tokio::time::sleep(RETRY_INTERVAL).await;
        found = find().await;
    }
    found.with_context(|| {
        format!("{problem}; check --server, or give this worker's address with --advertise")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pods_bare_address_gains_the_scheme_and_the_port() {
        for (given, expected) in [
            ("10.0.0.7", "http://10.0.0.7:9"),
            ("fd00::7", "http://[fd00::7]:9"),
            ("[fd00::7]", "http://[fd00::7]:9"),
            ("[fd00::7]:1", "http://[fd00::7]:1"),
            ("worker-0.pool", "http://worker-0.pool:9"),
            ("worker:1", "http://worker:1"),
            ("https://worker:1", "https://worker:1"),
        ] {
            assert_eq!(complete(given, 9), expected);
        }
    }
}

//! Accepts connections, and closes those that stay silent.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;
use tonic::transport::server::Connected;

use super::activity::{Link, Links, TICK};
use super::door;
use super::gate::Protocol;

const MAX_SILENT: u64 = 4096;
/// A port's silent connections take at most this part of the files that the process may open.
const FILE_SHARE: u64 = 8;

#[cfg(target_os = "linux")]
fn file_limit() -> u64 {
    rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX)
}

#[cfg(not(target_os = "linux"))]
fn file_limit() -> u64 {
    1024
}

fn lock(links: &Mutex<Links>) -> MutexGuard<'_, Links> {
    links.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) struct Port {
    tcp: TcpListener,
    links: Arc<Mutex<Links>>,
    max_silent: usize,
    protocol: Protocol,
}

impl Port {
    pub(super) fn new(tcp: TcpListener, protocol: Protocol) -> Self {
        let links = Arc::<Mutex<Links>>::default();
        let watched = links.clone();
        tokio::spawn(async move {
            // Connections outlive their port while a role drains.
            while Arc::strong_count(&watched) > 1 || !lock(&watched).0.is_empty() {
                sleep(TICK).await;
                lock(&watched).tick(protocol);
            }
        });
        Self {
            tcp,
            links,
            protocol,
            max_silent: MAX_SILENT.min(file_limit() / FILE_SHARE) as usize,
        }
    }

    /// While there is no room, new connections wait in the system's backlog.
    pub(super) async fn accept(&self) -> Connection {
        while !lock(&self.links).make_room(self.max_silent, self.protocol) {
            sleep(TICK).await;
        }
        let mut has_warned = false;
        let (stream, is_owner) = loop {
            let accepted = self.tcp.accept().await;
            match accepted.and_then(|(stream, _)| Ok((door::knows_as_owner(&stream)?, stream))) {
                Ok((is_owner, stream)) => break (stream, is_owner),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!(
                            "cannot accept a connection ({error}); still trying. If files are short, raise `ulimit -n`"
                        );
                    }
                    sleep(TICK).await;
                }
            }
        };
        stream.set_nodelay(true).ok();
        let link =
            Link::new(is_owner, stream.peer_addr().ok().map(|peer| peer.ip().to_canonical()));
        lock(&self.links).0.push(link.clone());
        Connection { stream, link }
    }
}

/// A stream that fails once its link is closed.
pub(super) struct Connection {
    stream: TcpStream,
    pub(super) link: Link,
}

impl Connection {
    fn check(&self, context: &Context) -> io::Result<()> {
        let mut activity = self.link.activity();
        if activity.is_closed {
            return Err(io::Error::new(io::ErrorKind::TimedOut, "the peer was silent"));
        }
        activity.waker = Some(context.waker().clone());
        Ok(())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.link.activity().is_closed = true;
    }
}

impl Connected for Connection {
    type ConnectInfo = Link;

    fn connect_info(&self) -> Link {
        self.link.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.check(context)?;
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.check(context)?;
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, parts);
        let mut activity = self.link.activity();
        activity.is_blocked = written.is_pending();
        // A slow reader is not a silent one.
        if written.is_ready() && activity.is_admitted {
            activity.silent_ticks = 0;
        }
        written
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

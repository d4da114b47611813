//! One end of the stream between the lead and a follower. Heartbeats run beside the computing, so a
//! rank may be busy for any time, and one that is dead or cut off is noticed all the same.

use std::time::Duration;

use futures::Stream;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tonic::Streaming;

use super::alarm::Alarm;
use super::wire::{Body, Floats, Note};
use crate::Error;

const HEARTBEAT: Duration = Duration::from_millis(500);
/// Notes that may wait at either end. A full queue holds the sender up.
const QUEUED_NOTES: usize = 4;
const FLOATS_PER_NOTE: usize = 1 << 18;

pub(crate) struct Link {
    /// The rank at the other end.
    peer: u32,
    pub(super) outbox: mpsc::Sender<Body>,
    inbox: mpsc::Receiver<Body>,
    alarm: Alarm,
    /// For the threads that compute, which are not the runtime's.
    pub(super) runtime: Handle,
}

/// An outbox, and the stream that empties it.
pub(super) fn outgoing() -> (mpsc::Sender<Body>, impl Stream<Item = Note>) {
    let (outbox, queued) = mpsc::channel(QUEUED_NOTES);
    let notes = futures::stream::unfold(queued, |mut queued| async {
        let body = match timeout(HEARTBEAT, queued.recv()).await {
            Ok(body) => Some(body?),
            Err(_) => None,
        };
        Some((Note { body }, queued))
    });
    (outbox, notes)
}

async fn listen(
    peer: u32,
    mut incoming: Streaming<Note>,
    inbox: mpsc::Sender<Body>,
    alarm: Alarm,
    patience: Duration,
) {
    let what = loop {
        match timeout(patience, incoming.message()).await {
            Ok(Ok(Some(Note { body }))) => match body {
                None => {}
                Some(Body::Stop(_)) => alarm.stop_asked.cancel(),
                Some(Body::Failure(failure)) => return drop(alarm.raise(failure)),
                Some(body) => {
                    let is_last = matches!(body, Body::End(_));
                    if inbox.send(body).await.is_err() || is_last {
                        return;
                    }
                }
            },
            Ok(_) => break "has gone, and its own log may say why".into(),
            Err(_) => {
                break format!(
                    "has been silent for {} s (--rank-timeout-seconds)",
                    patience.as_secs()
                );
            }
        }
    };
    alarm.lose(&format!("rank {peer} {what}"));
}

impl Link {
    pub(super) fn new(
        peer: u32,
        outbox: mpsc::Sender<Body>,
        incoming: Streaming<Note>,
        alarm: Alarm,
        patience: Duration,
    ) -> Self {
        let (arrivals, inbox) = mpsc::channel(QUEUED_NOTES);
        tokio::spawn(listen(peer, incoming, arrivals, alarm.clone(), patience));
        Self { peer, outbox, inbox, alarm, runtime: Handle::current() }
    }

    pub(super) fn peer(&self) -> u32 {
        self.peer
    }

    /// On a broken link it does nothing: the listener knows why, and the next wait reports that.
    pub(super) async fn send(&self, body: Body) -> Result<(), Error> {
        self.alarm.unless_raised(self.outbox.send(body)).await.map(drop)
    }

    /// The next note, which `expected` has to accept.
    pub(super) async fn receive<T>(
        &mut self,
        expected: impl FnOnce(Body) -> Option<T>,
    ) -> Result<T, Error> {
        let body = self.alarm.unless_raised(self.inbox.recv()).await?;
        body.and_then(expected).ok_or_else(|| self.out_of_turn())
    }

    pub(super) fn out_of_turn(&self) -> Error {
        self.alarm.lose(&format!("rank {} spoke out of turn", self.peer))
    }

    pub(super) async fn send_floats(&self, values: &[f32]) -> Result<(), Error> {
        for piece in values.chunks(FLOATS_PER_NOTE) {
            self.send(Body::Floats(Floats { values: piece.into() })).await?;
        }
        Ok(())
    }

    pub(super) async fn receive_floats(&mut self, len: usize) -> Result<Vec<f32>, Error> {
        let mut values = Vec::with_capacity(len);
        while values.len() < len {
            let piece = self.receive(|body| match body {
                Body::Floats(piece) if values.len() + piece.values.len() <= len => Some(piece),
                _ => None,
            });
            let piece = piece.await?;
            values.extend(piece.values);
        }
        Ok(values)
    }

    /// Sends `last` whatever has gone wrong, and waits for the other end to hang up.
    pub(super) async fn close(mut self, last: Body) {
        let draining = async { while self.inbox.recv().await.is_some() {} };
        tokio::select! {
            () = draining => {}
            Err(_) = self.outbox.send(last) => {}
        }
    }
}

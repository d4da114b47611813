//! What each connection is doing, and which ones have been silent for too long. Time is counted in
//! ticks, so that a process that was paused does not hold the pause against its callers.

use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::Duration;

use super::gate::Protocol;

pub(super) const TICK: Duration = Duration::from_millis(250);
/// For the TLS handshake and the headers of a first request: 20 seconds.
const STRANGER_TICKS: u32 = 80;
/// For a caller over HTTP to go on: 75 seconds, which is longer than most clients keep a connection.
const HTTP_TICKS: u32 = 300;
/// Even at a crowded port, a connection has this long to speak.
const GRACE_TICKS: u32 = 3;

#[derive(Default)]
pub(super) struct Activity {
    /// Whether one of its requests has passed the door.
    pub(super) is_admitted: bool,
    pub(super) watches_health: bool,
    /// The requests that are being answered.
    pub(super) requests: usize,
    /// Those of them that wait for more of their bodies.
    pub(super) awaited_bodies: usize,
    /// Whether the peer has stopped reading.
    pub(super) is_blocked: bool,
    pub(super) silent_ticks: u32,
    pub(super) is_closed: bool,
    /// Of the task that serves it.
    pub(super) waker: Option<Waker>,
}

impl Activity {
    fn waits_for_peer(&self) -> bool {
        self.requests <= self.awaited_bodies || self.is_blocked
    }

    /// A watcher of health needs no token, so it counts as silent when room is short.
    fn is_silent(&self) -> bool {
        !self.is_closed && (!self.is_admitted || self.waits_for_peer())
    }

    fn close(&mut self) {
        self.is_closed = true;
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    fn tick(&mut self, protocol: Protocol) {
        self.silent_ticks = if self.is_silent() { self.silent_ticks.saturating_add(1) } else { 0 };
        let patience = match protocol {
            // A channel may be idle for hours. Pings find out whether its peer is still there.
            Protocol::Grpc if self.is_admitted || self.watches_health => return,
            Protocol::Http if self.is_admitted => HTTP_TICKS,
            _ => STRANGER_TICKS,
        };
        if self.waits_for_peer() && self.silent_ticks >= patience {
            self.close();
        }
    }
}

/// A handle to one connection, which each of its requests carries.
#[derive(Clone, Default)]
pub(super) struct Link {
    /// Whether the peer is the user who runs this process. Looked up only if the door asks.
    pub(super) is_owner: bool,
    pub(super) peer: Option<IpAddr>,
    activity: Arc<Mutex<Activity>>,
}

impl Link {
    pub(super) fn new(is_owner: bool, peer: Option<IpAddr>) -> Self {
        Self { is_owner, peer, activity: Arc::default() }
    }

    pub(super) fn activity(&self) -> MutexGuard<'_, Activity> {
        self.activity.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The connections of one port, oldest first.
#[derive(Default)]
pub(super) struct Links(pub(super) Vec<Link>);

impl Links {
    pub(super) fn tick(&mut self, protocol: Protocol) {
        self.0.retain(|link| {
            let mut activity = link.activity();
            activity.tick(protocol);
            !activity.is_closed
        });
    }

    /// Whether there is room for one more silent connection, if need be by closing another.
    pub(super) fn make_room(&self, max_silent: usize, protocol: Protocol) -> bool {
        if self.0.len() < max_silent {
            return true;
        }
        let silent = self.0.iter().filter(|link| link.activity().is_silent());
        let (mut admitted, strangers): (Vec<_>, Vec<_>) =
            silent.partition(|link| link.activity().is_admitted);
        if matches!(protocol, Protocol::Grpc) {
            // A quiet channel may carry a live stream, such as a rank's. Pings find the dead ones.
            admitted.clear();
        }
        if admitted.len() + strangers.len() < max_silent {
            return true;
        }
        // The larger group gives way, so that a flood of strangers costs no client its connection.
        let crowd = if strangers.len() >= admitted.len() { strangers } else { admitted };
        let Some(quietest) = crowd.iter().max_by_key(|link| link.activity().silent_ticks) else {
            return true;
        };
        let mut activity = quietest.activity();
        if activity.silent_ticks >= GRACE_TICKS {
            activity.close();
        }
        activity.is_closed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link(activity: Activity) -> Link {
        Link { is_owner: false, peer: None, activity: Arc::new(Mutex::new(activity)) }
    }

    fn admitted(requests: usize) -> Activity {
        Activity { is_admitted: true, requests, ..Default::default() }
    }

    /// The seconds after which it is closed, if that is within an hour.
    fn lifetime(activity: Activity, protocol: Protocol) -> Option<u64> {
        let mut links = Links(vec![link(activity)]);
        let last_tick = (1..4 * 3600).find(|_| {
            links.tick(protocol);
            links.0.is_empty()
        });
        last_tick.map(|ticks| (TICK * ticks).as_secs())
    }

    #[test]
    fn a_connection_is_closed_only_while_its_peer_keeps_it_waiting() {
        for protocol in [Protocol::Grpc, Protocol::Http] {
            assert_eq!(lifetime(Activity::default(), protocol), Some(20));
            assert_eq!(lifetime(admitted(1), protocol), None);
        }
        let watcher = Activity { watches_health: true, ..Default::default() };
        assert_eq!(lifetime(watcher, Protocol::Grpc), None);
        assert_eq!(lifetime(admitted(0), Protocol::Grpc), None);
        for waiting in [
            admitted(0),
            Activity { awaited_bodies: 1, ..admitted(1) },
            Activity { is_blocked: true, ..admitted(1) },
        ] {
            assert_eq!(lifetime(waiting, Protocol::Http), Some(75));
        }
    }

    #[test]
    fn a_crowd_of_strangers_makes_room_and_costs_nobody_else_a_connection() {
        let mut links = Links(vec![link(admitted(0)), link(admitted(1))]);
        for _ in 0..10 {
            links.tick(Protocol::Grpc);
        }
        links.0.extend([Link::default(), Link::default()]);
        assert!(links.make_room(4, Protocol::Http));
        assert!(!links.make_room(3, Protocol::Http), "the strangers have had no time to speak");
        for _ in 0..GRACE_TICKS {
            links.tick(Protocol::Grpc);
        }
        assert!(links.make_room(3, Protocol::Http));
        let closed = Vec::from_iter(links.0.iter().map(|link| link.activity().is_closed));
        assert_eq!(closed, [false, false, false, true]);
    }

    #[test]
    fn channels_that_were_let_in_never_make_room() {
        let mut links = Links(vec![link(admitted(0)), link(admitted(0))]);
        for _ in 0..GRACE_TICKS {
            links.tick(Protocol::Grpc);
        }
        assert!(links.make_room(1, Protocol::Grpc));
        assert!(links.0.iter().all(|link| !link.activity().is_closed));
    }
}

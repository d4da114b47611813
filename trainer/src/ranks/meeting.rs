//! The ranks finding each other. They may start in any order.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use rollcage_proto::MAX_MESSAGE_BYTES;
use rollcage_transport::client::{Backoff, channel, is_transient};
use rollcage_transport::server::{Listeners, ServeError, scheme};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout, timeout_at};
use tonic::{Request, Response, Status, Streaming};

use super::alarm::Alarm;
use super::library::Library;
use super::link::{Link, outgoing};
use super::wire::ranks_client::RanksClient;
use super::wire::ranks_server::{Ranks, RanksServer};
use super::wire::{Body, Hello, Note};
use super::{Collective, Membership, Peers, Split, mpi, nccl};
use crate::Error;

/// As for PyTorch.
const USUAL_PORT: u16 = 29500;
/// A wait shorter than this is not worth a line in the log.
const NOTABLE_WAIT: Duration = Duration::from_secs(5);

impl Membership {
    fn terms(&self) -> String {
        format!("{} ranks on {}, release {}", self.size, self.collective, env!("CARGO_PKG_VERSION"))
    }

    fn split(&self) -> Split {
        Split { rank: self.rank as usize, count: self.size as usize }
    }

    fn port(&self) -> u16 {
        self.lead_port.unwrap_or(if self.collective == Collective::Mpi { 0 } else { USUAL_PORT })
    }

    /// The lead's name may not resolve yet, or on its own machine resolve to loopback, so the lead
    /// listens everywhere unless it is told outright that all ranks are local.
    async fn interface(&self) -> IpAddr {
        let host = self.lead_host.as_deref().unwrap_or_default();
        match host.parse::<IpAddr>() {
            Ok(address) if address.is_loopback() => address,
            _ if host == "localhost" => Ipv4Addr::LOCALHOST.into(),
            _ => {
                let found = tokio::net::lookup_host((host, 0)).await;
                let is_v6 = found.is_ok_and(|mut found| found.all(|address| address.is_ipv6()));
                if is_v6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() }
            }
        }
    }

    /// MPI, if it is used, and the lead's host and port. MPI passes on those that the lead gives it.
    async fn locate(
        &self,
        port: u16,
        alarm: &Alarm,
    ) -> Result<(Option<Library>, (String, u16)), Error> {
        if self.collective == Collective::Mpi {
            let membership = self.clone();
            let open = move || mpi::open(&membership, port);
            let (mpi, lead) =
                Library::start(open, alarm, [self.join_timeout, self.timeout]).await?;
            return Ok((Some(mpi), lead));
        }
        let unknown = "the ranks cannot find each other; set MASTER_ADDR to the host of rank 0";
        Ok((None, (self.lead_host.clone().ok_or(Error::Ranks(unknown.into()))?, port)))
    }

    async fn start_nccl(&self, id: Vec<u8>, alarm: &Alarm) -> Result<Option<Library>, Error> {
        let Collective::Nccl(gpu) = self.collective else { return Ok(None) };
        let (membership, heeded) = (self.clone(), alarm.clone());
        let open = move || nccl::open(&membership, gpu, &id, heeded);
        Ok(Some(Library::start(open, alarm, [self.join_timeout, self.timeout]).await?.0))
    }
}

struct Reception {
    membership: Membership,
    alarm: Alarm,
    joined: Mutex<BTreeSet<u32>>,
    arrivals: mpsc::Sender<Link>,
}

#[tonic::async_trait]
impl Ranks for Reception {
    type LinkStream = BoxStream<'static, Result<Note, Status>>;

    async fn link(
        &self,
        request: Request<Streaming<Note>>,
    ) -> Result<Response<Self::LinkStream>, Status> {
        let (mut incoming, ours, patience) =
            (request.into_inner(), self.membership.terms(), self.membership.timeout);
        let Ok(Ok(Some(Note { body: Some(Body::Hello(Hello { rank, terms })) }))) =
            timeout(patience, incoming.message()).await
        else {
            return Err(Status::invalid_argument("a link starts with a hello"));
        };
        if terms != ours || !(1..self.membership.size).contains(&rank) {
            return Err(Status::failed_precondition(format!(
                "it expects {ours}, and rank {rank} expects {terms}; start all ranks alike"
            )));
        }
        // Worth another try: this lead may not have noticed yet that the earlier one has died.
        if !self.joined.lock().unwrap_or_else(PoisonError::into_inner).insert(rank) {
            return Err(Status::unavailable(format!("another process has joined as rank {rank}")));
        }
        let (outbox, notes) = outgoing();
        let link = Link::new(rank, outbox, incoming, self.alarm.clone(), patience);
        self.arrivals.send(link).await.map_err(|_| Status::unavailable("it has given up"))?;
        Ok(Response::new(notes.map(Ok).boxed()))
    }
}

/// The lead's side.
pub(super) async fn gather(membership: &Membership) -> Result<Peers, Error> {
    let address = SocketAddr::new(membership.interface().await, membership.port());
    let listeners = Listeners::bind(address, (Ipv4Addr::LOCALHOST, 0).into()).await;
    let listeners = listeners.map_err(|error| match error {
        ServeError::Bind { cause, .. } => Error::Ranks(format!(
            "rank 0 cannot listen on {address}: {cause}; choose another port with MASTER_PORT"
        )),
        error => Error::Ranks(error.to_string()),
    })?;
    let mut peers = Peers { split: membership.split(), ..Default::default() };
    let ((arrivals, mut arrived), alarm) = (mpsc::channel(1), peers.alarm());
    let (mpi, (host, port)) = membership.locate(listeners.grpc_address.port(), &alarm).await?;
    let joined = Mutex::default();
    let reception =
        Reception { membership: membership.clone(), alarm: alarm.clone(), joined, arrivals };
    let serving = listeners.serve(
        RanksServer::new(reception),
        rollcage_proto::DESCRIPTORS,
        axum::Router::new(),
        watch::channel(true).1,
    );
    peers.tasks.spawn(async { drop(serving.await) });

    let Membership { size, collective, join_timeout, .. } = *membership;
    tracing::info!("rank 0 of {size} waits for the others at {host}:{port}");
    let meeting = async {
        let deadline = Instant::now() + join_timeout;
        while peers.followers() + 1 < size as usize {
            let Ok(Some(link)) = alarm.unless_raised(timeout_at(deadline, arrived.recv())).await?
            else {
                return Err(absence(membership, &peers.links));
            };
            peers.links.push(link);
        }
        // The order of a sum decides its rounding.
        peers.links.sort_by_key(Link::peer);
        let id = match collective {
            Collective::Nccl(_) => nccl::unique_id().map_err(Error::Ranks)?,
            _ => Vec::new(),
        };
        peers.tell_all(Body::Welcome(id.clone())).await?;
        membership.start_nccl(id, &alarm).await
    };
    match meeting.await {
        Ok(nccl) => peers.library = nccl.or(mpi),
        Err(error) => {
            peers.part(Err(&error)).await;
            return Err(error);
        }
    }
    tracing::info!("{size} ranks have joined, and sum their gradients over {collective}");
    Ok(peers)
}

fn absence(membership: &Membership, links: &[Link]) -> Error {
    let absent = (1..membership.size).filter(|&rank| links.iter().all(|link| link.peer() != rank));
    let named = Vec::from_iter(absent.take(8).map(|rank| rank.to_string())).join(", ");
    Error::RankLost(format!(
        "only {} of {} ranks joined in {} s, and not {named}; check that all have started, with \
         this MASTER_ADDR and MASTER_PORT, or raise --join-timeout-seconds",
        links.len() + 1,
        membership.size,
        membership.join_timeout.as_secs()
    ))
}

/// A follower's side.
pub(super) async fn attend(membership: &Membership) -> Result<Peers, Error> {
    let alarm = Alarm::default();
    let (mpi, (host, port)) = membership.locate(membership.port(), &alarm).await?;
    let host = if host.parse::<Ipv6Addr>().is_ok() { format!("[{host}]") } else { host };
    let mut link = connect(membership, &format!("{}://{host}:{port}", scheme()), &alarm).await?;
    let welcome = link.receive(|body| if let Body::Welcome(id) = body { Some(id) } else { None });
    let library = membership.start_nccl(welcome.await?, &alarm).await?.or(mpi);
    Ok(Peers {
        split: membership.split(),
        links: vec![link],
        library,
        tasks: JoinSet::new(),
        alarm,
    })
}

async fn connect(membership: &Membership, url: &str, alarm: &Alarm) -> Result<Link, Error> {
    let channel = channel(url).map_err(|_| {
        Error::Ranks(format!("`{url}` is no address; set MASTER_ADDR to the host of rank 0 alone"))
    })?;
    let mut client = RanksClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let (start, mut backoff, mut has_warned) = (Instant::now(), Backoff::default(), false);
    loop {
        let (outbox, notes) = outgoing();
        let hello = Hello { rank: membership.rank, terms: membership.terms() };
        let notes = futures::stream::iter([Note { body: Some(Body::Hello(hello)) }]).chain(notes);
        let answer = timeout(membership.timeout, client.link(notes.boxed())).await;
        let status = match answer.unwrap_or_else(|_| Err(Status::deadline_exceeded("no answer"))) {
            Ok(response) => {
                let incoming = response.into_inner();
                return Ok(Link::new(0, outbox, incoming, alarm.clone(), membership.timeout));
            }
            Err(status) => status,
        };
        let problem =
            format!("rank {} cannot join rank 0 at {url}: {}", membership.rank, status.message());
        if !is_transient(&status) {
            return Err(Error::Ranks(problem));
        }
        if start.elapsed() > membership.join_timeout {
            return Err(Error::RankLost(format!(
                "{problem}; check MASTER_ADDR and MASTER_PORT, or raise --join-timeout-seconds"
            )));
        }
        if start.elapsed() > NOTABLE_WAIT && !std::mem::replace(&mut has_warned, true) {
            tracing::warn!("{problem}; still trying");
        }
        backoff.pause().await;
    }
}

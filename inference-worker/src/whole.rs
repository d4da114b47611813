//! Versions of every weight. The device has one at a time. The next is put together in the host's
//! memory while sampling goes on, and takes its place once the requests in flight have finished.

use std::sync::Arc;
use std::time::Duration;

use rollcage_model::ModelTable;
use rollcage_model::whole::{Handover, HostCopy, Index};
use rollcage_proto::Downloads;
use rollcage_proto::client::Server;
use rollcage_proto::v1::Version;
use tokio::sync::{Mutex, OwnedRwLockReadGuard, RwLock, watch};
use tokio::task::block_in_place;
use tokio::time::timeout;
use tonic::{Code, Status};

use crate::decoder::{Arrival, SharedDecoder};

/// How long a request waits for the worker to catch up, before it is sent to try another.
const PATIENCE: Duration = Duration::from_secs(60);

/// Of the trained version that is on the device, if any is. Nothing replaces that while this is held.
pub(crate) type Hold = OwnedRwLockReadGuard<Option<String>>;

#[derive(Default)]
struct OnHost {
    copy: Option<HostCopy>,
    /// `None` while the copy is between two versions.
    digest: Option<String>,
    downloads: Downloads,
}

pub(crate) struct Whole {
    decoder: SharedDecoder,
    table: ModelTable,
    /// The fingerprint of the untrained model.
    base: String,
    pub(crate) keeps_untrained: bool,
    pub(crate) handover: Option<Handover>,
    /// The digest of the version there. A writer waits for the readers, and later ones wait for it.
    on_device: Arc<RwLock<Option<String>>>,
    /// Locked from the start of a fetch until the device has the version.
    on_host: Mutex<OnHost>,
    /// The server's, once it has been loaded.
    head: watch::Sender<Option<Version>>,
}

/// The trainer has gone on, or back, and the server has deleted these files. Another head will come.
fn passing_if_gone(status: Status) -> Status {
    match status.code() {
        Code::NotFound => Status::unavailable(status.message()),
        _ => status,
    }
}

impl Whole {
    pub(crate) fn new(decoder: SharedDecoder, table: ModelTable, base: String) -> Self {
        Self {
            decoder,
            table,
            base,
            keeps_untrained: false,
            handover: None,
            on_device: Arc::default(),
            on_host: Mutex::default(),
            head: watch::Sender::new(None),
        }
    }

    /// For the model with or without an adapter.
    pub(crate) async fn hold_untrained(&self) -> Result<Hold, Status> {
        let hold = self.on_device.clone().read_owned().await;
        if hold.is_some() && !self.keeps_untrained {
            return Err(Status::failed_precondition(
                "this worker has given up the untrained weights for a run that trains them all; start it \
                 again with --keep-untrained, or set worker.keep_untrained = true",
            ));
        }
        Ok(hold)
    }

    async fn hold_if_there(&self, version: &Version) -> Option<Hold> {
        let hold = self.on_device.clone().read_owned().await;
        (hold.as_ref() == Some(&version.digest)).then_some(hold)
    }

    /// Gives the version that is held, which is a newer head if `asked` allows one.
    pub(crate) async fn hold(
        &self,
        server: &Server,
        asked: &Version,
    ) -> Result<(Version, Hold), Status> {
        if let Some(hold) = self.hold_if_there(asked).await {
            return Ok((asked.clone(), hold));
        }
        if !asked.or_newer {
            let hold = self.load(server, asked, &mut *self.on_host.lock().await).await?;
            return Ok((asked.clone(), hold));
        }
        let is_as_new = |head: &Version| head.number >= asked.number && head.step >= asked.step;
        let mut heads = self.head.subscribe();
        loop {
            let waiting =
                timeout(PATIENCE, heads.wait_for(|head| head.as_ref().is_some_and(is_as_new)));
            let head = waiting.await.ok().and_then(|head| head.ok()?.clone());
            let head = head
                .ok_or_else(|| Status::unavailable("this worker is still fetching the weights"))?;
            if let Some(hold) = self.hold_if_there(&head).await {
                return Ok((head, hold));
            }
            let mut on_host = self.on_host.lock().await;
            // Unless the next head has come meanwhile, an evaluation has put another version there.
            if self.head.borrow().as_ref() == Some(&head) {
                let hold = self.load(server, &head, &mut on_host).await.map_err(passing_if_gone)?;
                return Ok((head, hold));
            }
        }
    }

    /// Serves the server's new head from now on.
    pub(crate) async fn follow(&self, server: &Server, head: &Version) -> Result<(), Status> {
        let mut on_host = self.on_host.lock().await;
        self.load(server, head, &mut on_host).await.map_err(passing_if_gone)?;
        self.head.send_replace(Some(head.clone()));
        Ok(())
    }

    /// The next server that answers may have another run, whose numbers say nothing of this head.
    pub(crate) fn forget_head(&self) {
        self.head.send_replace(None);
    }

    async fn load(
        &self,
        server: &Server,
        version: &Version,
        on_host: &mut OnHost,
    ) -> Result<Hold, Status> {
        if let Some(hold) = self.hold_if_there(version).await {
            return Ok(hold);
        }
        let arrival = match self.handover.as_ref().and_then(|it| it.get(&version.digest)) {
            Some(shared) => Arrival::Trainer(shared),
            None if version.index.is_empty() => {
                return Err(Status::unavailable(format!(
                    "the trainer does not offer the weights of step {} now",
                    version.step
                )));
            }
            None => Arrival::Host(self.fetch(server, version, on_host).await?),
        };
        let mut on_device = self.on_device.clone().write_owned().await;
        block_in_place(|| self.decoder.lock().replace(arrival, self.keeps_untrained));
        *on_device = Some(version.digest.clone());
        tracing::debug!(
            "serving the weights of step {}, with the digest {}",
            version.step,
            version.digest
        );
        Ok(on_device.downgrade())
    }

    async fn fetch<'a>(
        &self,
        server: &Server,
        version: &Version,
        on_host: &'a mut OnHost,
    ) -> Result<&'a HostCopy, Status> {
        let OnHost { copy, digest, downloads } = on_host;
        let index = downloads.get(server, version.part(version.index.clone())).await?;
        let index: Index = serde_json::from_slice(&index).map_err(|error| {
            Status::failed_precondition(format!(
                "cannot read the list of the weights' files ({error}); upgrade this worker"
            ))
        })?;
        if index.base != self.base {
            return Err(Status::failed_precondition(
                "they were trained from other base weights, or with another config or vocabulary; give every role the same model",
            ));
        }
        if copy.take_if(|copy| copy.is_bf16 != index.is_bf16).is_some() {
            *digest = None;
        }
        let copy = copy.get_or_insert_with(|| HostCopy::new(&self.table, index.is_bf16));
        for delivery in index.way_from(digest.as_deref()) {
            let owner =
                Version { step: delivery.step, digest: delivery.digest.clone(), ..version.clone() };
            for part in &delivery.parts {
                let part = downloads.get(server, owner.part(part.clone())).await?;
                *digest = None;
                block_in_place(|| copy.apply(&part)).map_err(Status::data_loss)?;
            }
            *digest = Some(delivery.digest.clone());
        }
        if block_in_place(|| copy.digest(&self.base)) != version.digest {
            *digest = None;
            return Err(Status::data_loss(format!(
                "the weights of step {} do not match their digest",
                version.step
            )));
        }
        Ok(copy)
    }
}

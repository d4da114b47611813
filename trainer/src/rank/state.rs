//! How the lead loads, saves and publishes what all the ranks hold.

use rollcage_model::{Adapter, whole};
use rollcage_proto::v1::Version;
use rollcage_proto::weights::digest;
use rollcage_telemetry::Metrics;
use tokio::task::block_in_place;

use super::Rank;
use super::tasks::Task;
use crate::Error;
use crate::checkpoint::{Checkpoints, Extent, Part};
use crate::position::Position;
use crate::publishing::{Chain, Measure};

impl Rank<'_> {
    async fn have_all_do(&mut self, task: Task) -> Result<(), Error> {
        self.command::<()>(task).await.map(drop)
    }

    /// `None` if every weight is trained.
    pub(crate) fn adapter(&self) -> Option<Adapter> {
        self.trainee.adapter(self.learner.adapter()?)
    }

    /// Takes the weights that a run starts from, with a new optimizer.
    pub(crate) async fn begin(&mut self) -> Result<(), Error> {
        self.have_all_do(Task::Begin).await?;
        self.forget_optimizer().await
    }

    pub(crate) async fn forget_optimizer(&mut self) -> Result<(), Error> {
        self.have_all_do(Task::Settle { updates: 0 }).await
    }

    /// See [`crate::learner::Learner::set_reference`].
    pub(crate) async fn set_reference(&mut self, is_current: bool) -> Result<(), Error> {
        self.have_all_do(Task::SetReference { is_current }).await
    }

    /// With the parameters alone, the optimizer is new.
    pub(crate) async fn load(
        &mut self,
        checkpoints: &Checkpoints<'_>,
        name: &str,
        extent: Extent,
    ) -> Result<(), Error> {
        let (manifest, _) = checkpoints.open(name).await?;
        self.have_all_do(Task::Load { name: name.into(), extent }).await?;
        let updates = if extent == Extent::WithOptimizer { manifest.header.updates } else { 0 };
        self.have_all_do(Task::Settle { updates }).await
    }

    /// Returns a name for [`Self::load`]. With no `position`, it is a snapshot's.
    pub(crate) async fn save(
        &mut self,
        checkpoints: &Checkpoints<'_>,
        position: Option<&Position>,
        extent: Extent,
    ) -> Result<String, Error> {
        let of_ranks: Vec<Vec<Part>> = self.command(Task::Describe(extent)).await?;
        let own = of_ranks[0].len();
        let mut first_parts = Vec::new();
        let mut parts = Vec::new();
        for of_rank in of_ranks {
            first_parts.push(parts.len());
            parts.extend(of_rank);
        }
        let of_others = own..parts.len();
        let (name, manifest) = checkpoints.manifest(position, self.learner.updates(), parts);
        self.have_all_do(Task::Save { name: name.clone(), extent, first_parts }).await?;
        checkpoints.complete(&name, manifest, of_others).await?;
        Ok(name)
    }

    /// Stores the weights of `step` on the rollout server, which serves them once they are published.
    pub(crate) async fn store(
        &mut self,
        token: &str,
        step: u64,
        chain: &mut Chain,
    ) -> Result<(Version, Metrics), Error> {
        let Some(files) = block_in_place(|| Some(self.adapter()?.publish(&self.trainee.base)))
        else {
            return self.store_whole(token, step, chain).await;
        };
        Ok((
            self.server.put_weights(token, step, files.manifest, files.parts).await?,
            Metrics::new(),
        ))
    }

    async fn store_whole(
        &mut self,
        token: &str,
        step: u64,
        chain: &mut Chain,
    ) -> Result<(Version, Metrics), Error> {
        let base = self.trainee.base.to_string();
        let measures: Vec<Measure> = self.command(Task::Measure).await?;
        let measure = measures.into_iter().fold(Measure::default(), Measure::plus);
        let manifest = whole::manifest(&base, measure.checksum);
        let mut version = Version {
            step,
            digest: digest(&manifest),
            whole_step: Some(step),
            ..Default::default()
        };
        let mut sent_bytes = 0;
        if let Some(handover) = &self.config.handover {
            handover.offer(version.digest.clone(), self.learner.shared());
        } else {
            for form in chain.forms(&version.digest, measure) {
                let task = Task::Send { form, token: token.into(), version: version.clone() };
                let parts = self.command::<Vec<(String, u64)>>(task).await?.concat();
                sent_bytes += parts.iter().map(|(_, bytes)| bytes).sum::<u64>();
                chain.add(form, &version, parts, &base, self.learner.stores_bf16());
            }
        }
        if let Some(index) = &chain.0 {
            let json = serde_json::to_vec(index).expect("its keys are text");
            version.whole_step = Some(index.whole.step);
            version.index = digest(&json);
            self.server.put_file(token, version.part(version.index.clone()), json.into()).await?;
        }
        // The manifest goes last, so that the server has the whole version if it has that.
        self.server.put_file(token, version.manifest(), manifest).await?;
        let sizes =
            [("weights/sent_bytes", sent_bytes), ("weights/whole_bytes", measure.whole_bytes)];
        Ok((version, sizes.into_iter().map(|(name, bytes)| (name.into(), bytes as f64)).collect()))
    }
}

//! A trainer that is several processes, each with the model on a device of its own.
//!
//! All ranks run one program on their share of each batch. Each has the parameters and the optimizer,
//! or its shard of them by a `split`. The lead rank also has the queue and the run's folder, and deals
//! the shares.
//!
//! - `meeting` connects each follower to the lead, by a `link` whose break raises the `alarm`.
//! - `peers` carries the lead's orders, and `collectives` what all ranks compute together.
//! - `library` moves their tensors, through `nccl` or `mpi`. Without one, the links do.

mod alarm;
mod collectives;
mod library;
mod link;
mod meeting;
mod mpi;
mod nccl;
mod peers;
mod split;
mod wire;

use std::fmt;
use std::time::Duration;

use rollcage_model::{ModelFiles, TensorDigests};
use tokio::task::block_in_place;

pub(crate) use self::collectives::Pending;
pub(crate) use self::library::Operation;
pub(crate) use self::peers::{Next, Peers};
pub(crate) use self::split::Split;
pub(crate) use self::wire::{Loaded, Order};
use crate::Error;

/// What moves the ranks' tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Collective {
    /// On the GPU with this number.
    Nccl(u16),
    Mpi,
    /// The lead adds up what each rank sends it.
    Grpc,
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Nccl(_) => "NCCL",
            Self::Mpi => "MPI",
            Self::Grpc => "gRPC",
        })
    }
}

/// A process's place among the ranks, and how to find the others.
#[derive(Clone, Debug)]
pub struct Membership {
    /// 0 is the lead.
    pub rank: u32,
    pub size: u32,
    /// MPI can do without both.
    pub lead_host: Option<String>,
    pub lead_port: Option<u16>,
    pub collective: Collective,
    /// How long to wait for all to join.
    pub join_timeout: Duration,
    /// How long a rank may be silent, or a collective take.
    pub timeout: Duration,
}

/// This process's ties to the other ranks.
pub struct Ranks(pub(crate) Peers);

impl Ranks {
    pub fn alone() -> Self {
        Self(Peers::default())
    }

    /// Waits until every rank has joined.
    pub async fn join(membership: &Membership) -> Result<Self, Error> {
        if membership.size == 1 {
            return Ok(Self::alone());
        }
        if let Collective::Nccl(_) = membership.collective {
            nccl::check().map_err(Error::Ranks)?;
        }
        Ok(Self(match membership.rank {
            0 => meeting::gather(membership).await?,
            _ => meeting::attend(membership).await?,
        }))
    }

    pub fn count(&self) -> usize {
        self.0.split.count
    }

    /// Those of all the model's matrices, of which each rank reads only its share.
    pub async fn digests(&mut self, files: &ModelFiles) -> Result<TensorDigests, Error> {
        let Split { rank, count } = self.0.split;
        let own = block_in_place(|| files.digests(rank, count))?;
        if self.0.is_follower() {
            self.0.tell(&own).await?;
            return Ok(self.0.hear().await?.remove(0));
        }
        let others: Vec<TensorDigests> = self.0.hear().await?;
        let all = others.into_iter().flatten().chain(own).collect();
        self.0.tell(&all).await?;
        Ok(all)
    }
}

//! The sizes that an attention kernel is compiled for.

use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use crate::device::device_failed;
use crate::gpu::Gpu;
use crate::gpu::Mode;
use crate::gpu::batch::Batch;
use crate::gpu::tile::{BLOCK_ROWS, Tiles};
use crate::{Attention, Heads};

/// Some tiles stay in a cube, and two others stream past them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiling {
    pub(super) tiles: Tiles,
    pub(super) heads: Heads,
    /// Of the tiles that stay, for each warp.
    pub(super) blocks: usize,
    /// Rows of the tiles that stream.
    pub(super) step: usize,
    /// The bits of what multiplies the scores.
    scale: u32,
    /// The most keys that a query sees, or 0 for all.
    pub(super) window: usize,
    pub(super) has_sinks: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pass {
    Forward,
    QueryGradient,
    KeyGradient,
    Paged,
}

/// Warps, blocks and step, fastest first. Each is as large as a unit's registers allow.
fn candidates(pass: Pass, dim: usize, tensor_cores: bool) -> Vec<[usize; 3]> {
    if !tensor_cores {
        return vec![[4, 1, 16], [2, 1, 16], [1, 1, 16], [1, 1, 8]];
    }
    let best = match pass {
        _ if dim > 128 => [4, 1, 16],
        Pass::Forward => [4, 2, 64],
        Pass::QueryGradient => [4, 2, 32],
        Pass::KeyGradient => [4, 1, 64],
        Pass::Paged => [4, 1, 32],
    };
    vec![best, [4, 1, best[2].min(32)], [2, 1, 16], [1, 1, 16]]
}

impl Tiling {
    pub(super) fn of_layer<R: CubeRuntime>(
        pass: Pass,
        layer: &Attention<Gpu<R>>,
        batch: &Batch<R>,
    ) -> Self {
        Self {
            scale: layer.scale.to_bits(),
            window: batch.window.filter(|_| layer.is_windowed).unwrap_or(0),
            has_sinks: layer.sinks.is_some(),
            ..Self::new(pass, layer.heads, batch.words.client())
        }
    }

    /// The first sizes that fit in shared memory. They depend only on the heads.
    pub(super) fn new<R: CubeRuntime>(pass: Pass, heads: Heads, client: &ComputeClient<R>) -> Self {
        let mode = Mode::of::<R>();
        let tensor_cores = mode.tensor_cores && heads.dim.is_multiple_of(16);
        let room = client.properties().hardware.max_shared_memory_size;
        let mut tilings =
            candidates(pass, heads.dim, tensor_cores).into_iter().map(|[warps, blocks, step]| {
                // In a paged pass, each warp has one of the query heads that share a key head.
                let warps = if pass == Pass::Paged { warps.min(heads.group()) } else { warps };
                let tiles = Tiles { warps, dim: heads.dim, tensor_cores };
                Self { tiles, heads, blocks, step, scale: 0, window: 0, has_sinks: false }
            });
        let staying = if matches!(pass, Pass::Forward | Pass::Paged) { 1 } else { 2 };
        let fits = |t: &Self| {
            let tiles = t.tiles.elements(staying * t.rows() + t.streamed_rows());
            // The keys' gradient also streams two floats for each query.
            tiles * mode.precision.bytes() + t.stages() * t.step * size_of::<[f32; 2]>() <= room
        };
        tilings.find(fits).unwrap_or_else(|| {
            let dim = heads.dim;
            device_failed(&format!(
                "it has too little shared memory for heads of {dim}, so choose another model.device"
            ))
        })
    }

    pub(super) fn warp_rows(self) -> usize {
        self.blocks * BLOCK_ROWS
    }

    /// Of a tile that stays.
    pub(super) fn rows(self) -> usize {
        self.tiles.warps * self.warp_rows()
    }

    /// A unit's lines of a result.
    pub(super) fn lines(self) -> usize {
        2 * self.blocks
    }

    /// With two, the next tiles arrive while the last are in use.
    pub(super) fn stages(self) -> usize {
        if self.tiles.tensor_cores { 2 } else { 1 }
    }

    /// Of both tiles that stream, in all stages.
    pub(super) fn streamed_rows(self) -> usize {
        2 * self.stages() * self.step
    }

    /// A unit's values in a result with a column for each streamed row.
    pub(super) fn scores(self) -> usize {
        self.blocks * self.step / 2
    }

    /// A unit's values in a result with a head's columns.
    pub(super) fn sums(self) -> usize {
        self.blocks * self.tiles.padded() / 2
    }

    pub(super) fn scale(self) -> f32 {
        f32::from_bits(self.scale)
    }
}

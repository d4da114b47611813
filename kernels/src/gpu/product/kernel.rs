//! The kernels that multiply matrices.

use burn_cubecl::CubeRuntime;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use cubek_matmul::components::tile::TileMatmulKind::Mma;
use cubek_matmul::definition::{MatmulElems, MatmulGlobalElems};
use cubek_matmul::launch::launch_tiling::launch_ref;
use cubek_matmul::launch::{Strategy, launch_naive};
use cubek_matmul::routines::BlueprintStrategy::Inferred;
use cubek_matmul::routines::double_buffering::DoubleBufferingArgs;
use cubek_matmul::routines::ordered_double_buffering::OrderedSelectionArgs;
use cubek_matmul::routines::simple::SimpleArgs;
use cubek_std::InputBinding;

use super::add;
use crate::PRODUCTS;
use crate::gpu::GpuRuntime;
use crate::gpu::buffer::Dense;

/// `out = left · right`, or if it `accumulates`, `out += left · right`.
pub struct Operands<R: CubeRuntime> {
    pub(in crate::gpu) left: CubeTensor<R>,
    pub(in crate::gpu) right: CubeTensor<R>,
    pub(in crate::gpu) out: Dense<R>,
    pub(in crate::gpu) accumulates: bool,
}

impl<R: CubeRuntime> Operands<R> {
    /// The result's rows and columns, and the number of terms in each sum.
    pub(in crate::gpu) fn sides(&self) -> [usize; 3] {
        let left = self.left.meta.shape();
        [left[0], self.right.meta.shape()[1], left[1]]
    }
}

/// Whether a matrix is stored by rows, and not as the transpose of one that is.
pub(in crate::gpu) fn is_by_rows<R: CubeRuntime>(matrix: &CubeTensor<R>) -> bool {
    matrix.meta.strides()[1] == 1
}

/// In the order of [`PRODUCTS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kernel {
    /// cuBLASLt. It alone has the instructions that reach a card's peak from Hopper on.
    Library,
    Simple,
    Ordered,
    Double,
    /// Tensor cores through their older interface, which Vulkan and Metal have too.
    Wmma,
    /// Tiles, with no tensor cores.
    Unit,
    /// One sum for each unit.
    Naive,
}

impl Kernel {
    pub(super) const ALL: [Self; PRODUCTS.len()] = [
        Self::Library,
        Self::Simple,
        Self::Ordered,
        Self::Double,
        Self::Wmma,
        Self::Unit,
        Self::Naive,
    ];

    pub(super) fn name(self) -> &'static str {
        PRODUCTS[self as usize]
    }

    /// Whether the device has the instructions that it needs.
    pub(super) fn suits<R: GpuRuntime>(self, client: &ComputeClient<R>) -> bool {
        let features = client.features();
        match self {
            Self::Simple | Self::Ordered | Self::Double => !features.matmul.mma.is_empty(),
            Self::Library => R::library_version().is_some(),
            Self::Wmma => !features.matmul.cmma.is_empty(),
            Self::Unit | Self::Naive => true,
        }
    }

    fn strategy(self) -> Strategy {
        match self {
            Self::Simple => Strategy::SimpleCyclicMma(Inferred(SimpleArgs {
                multi_rows: true,
                tile_matmul: Mma,
            })),
            Self::Ordered => Strategy::OrderedDoubleMma(Inferred(OrderedSelectionArgs {
                partition_k: Some(2),
                row_count: Some(8),
                rows_per_plane: Some(2),
                tile_matmul: Mma,
            })),
            Self::Double => Strategy::DoubleCyclicMma(Inferred(DoubleBufferingArgs {
                specialized: false,
                tile_matmul: Mma,
            })),
            Self::Wmma => Strategy::SimpleCyclicCmma(Default::default()),
            Self::Unit => Strategy::SimpleUnit(Default::default()),
            Self::Naive | Self::Library => Strategy::Naive,
        }
    }

    /// An error means that it refuses these shapes. Any other fault shows at the next wait.
    pub(super) fn launch<R: GpuRuntime>(self, operands: &Operands<R>) -> Result<(), String> {
        if self == Self::Library {
            R::library_product(operands)?;
        } else if operands.accumulates {
            let term = operands.out.twin();
            self.write(operands, &term)?;
            add(&operands.out, &term);
        } else {
            self.write(operands, &operands.out)?;
        }
        Ok(())
    }

    /// One of CubeCL's kernels, which cannot add to what is there.
    fn write<R: CubeRuntime>(self, operands: &Operands<R>, out: &Dense<R>) -> Result<(), String> {
        let globals = MatmulGlobalElems {
            lhs: operands.left.dtype.into(),
            rhs: operands.right.dtype.into(),
            out: out.storage(),
        };
        let mut types = MatmulElems::from_globals(&globals);
        let client = out.client();
        let left = InputBinding::new(operands.left.clone().binding(), globals.lhs);
        let right = InputBinding::new(operands.right.clone().binding(), globals.rhs);
        let out = out.plain().binding();
        macro_rules! by {
            ($blueprint:ident) => {
                launch_ref(client, left, right, out, &$blueprint, &mut types)
            };
        }
        // CubeCL's own dispatch would compile all its strategies into the program.
        match self.strategy() {
            Strategy::SimpleCyclicCmma(blueprint) | Strategy::SimpleCyclicMma(blueprint) => {
                by!(blueprint)
            }
            Strategy::OrderedDoubleMma(blueprint) => by!(blueprint),
            Strategy::DoubleCyclicMma(blueprint) => by!(blueprint),
            Strategy::SimpleUnit(blueprint) => by!(blueprint),
            _ => launch_naive::launch_ref(client, left, right, out, &types),
        }
        .map_err(|error| format!("{error:?}"))
    }
}

//! The kernels that multiply matrices.

use burn_cubecl::CubeRuntime;
use burn_cubecl::tensor::CubeTensor;
use cubecl::features::Tma;
use cubecl::prelude::*;
use cubek_matmul::components::tile::TileMatmulKind::Mma;
use cubek_matmul::definition::{MatmulElems, MatmulGlobalElems};
use cubek_matmul::launch::launch_tiling::{launch_ref, launch_ref_tma};
use cubek_matmul::launch::{Strategy, launch_naive};
use cubek_matmul::routines::BlueprintStrategy::Inferred;
use cubek_matmul::routines::double_buffering::DoubleBufferingArgs;
use cubek_matmul::routines::ordered_double_buffering::OrderedSelectionArgs;
use cubek_matmul::routines::simple::SimpleArgs;
use cubek_matmul::routines::specialized::SpecializedStrategy;
use cubek_std::InputBinding;

/// `out = left · right`
pub(super) struct Operands<R: CubeRuntime> {
    pub(super) left: CubeTensor<R>,
    pub(super) right: CubeTensor<R>,
    pub(super) out: CubeTensor<R>,
}

impl<R: CubeRuntime> Operands<R> {
    /// The result's rows and columns, and the number of terms in each sum.
    pub(super) fn sides(&self) -> [usize; 3] {
        let left = self.left.meta.shape();
        [left[0], self.right.meta.shape()[1], left[1]]
    }
}

/// Whether a matrix is stored by rows, and not as the transpose of one that is.
pub(super) fn is_by_rows<R: CubeRuntime>(matrix: &CubeTensor<R>) -> bool {
    matrix.meta.strides()[1] == 1
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kernel {
    Simple,
    Ordered,
    Double,
    SimpleTma,
    SpecializedTma,
    /// Tensor cores through their older interface, which Vulkan and Metal have too.
    Wmma,
    /// Tiles, with no tensor cores.
    Unit,
    /// One sum for each unit.
    Naive,
}

impl Kernel {
    pub(super) const ALL: [Self; 8] = [
        Self::Simple,
        Self::Ordered,
        Self::Double,
        Self::SimpleTma,
        Self::SpecializedTma,
        Self::Wmma,
        Self::Unit,
        Self::Naive,
    ];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Simple => "simple",
            Self::Ordered => "ordered",
            Self::Double => "double",
            Self::SimpleTma => "simple-tma",
            Self::SpecializedTma => "specialized-tma",
            Self::Wmma => "wmma",
            Self::Unit => "unit",
            Self::Naive => "naive",
        }
    }

    pub(super) fn uses_tensor_cores(self) -> bool {
        !matches!(self, Self::Unit | Self::Naive)
    }

    /// Whether the device has the instructions that it needs.
    pub(super) fn suits<R: Runtime>(self, client: &ComputeClient<R>) -> bool {
        let features = client.features();
        match self {
            Self::Simple | Self::Ordered | Self::Double => !features.matmul.mma.is_empty(),
            Self::SimpleTma | Self::SpecializedTma => features.tma.contains(Tma::Base),
            Self::Wmma => !features.matmul.cmma.is_empty(),
            Self::Unit | Self::Naive => true,
        }
    }

    fn strategy(self) -> Strategy {
        let simple = || SimpleArgs { multi_rows: true, tile_matmul: Mma };
        match self {
            Self::Simple => Strategy::SimpleCyclicMma(Inferred(simple())),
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
            Self::SimpleTma => Strategy::SimpleTmaMma(Inferred(simple())),
            Self::SpecializedTma => {
                Strategy::SpecializedTmaMma(Inferred(SpecializedStrategy { tile_matmul: Mma }))
            }
            Self::Wmma => Strategy::SimpleCyclicCmma(Default::default()),
            Self::Unit => Strategy::SimpleUnit(Default::default()),
            Self::Naive => Strategy::Naive,
        }
    }

    /// An error means that it refuses these shapes. Any other fault shows at the next wait.
    pub(super) fn launch<R: CubeRuntime>(self, operands: &Operands<R>) -> Result<(), String> {
        let globals = MatmulGlobalElems {
            lhs: operands.left.dtype.into(),
            rhs: operands.right.dtype.into(),
            out: operands.out.dtype.into(),
        };
        let mut types = MatmulElems::from_globals(&globals);
        let client = &operands.out.client;
        let left = InputBinding::new(operands.left.clone().binding(), globals.lhs);
        let right = InputBinding::new(operands.right.clone().binding(), globals.rhs);
        let out = operands.out.clone().binding();
        macro_rules! by {
            ($launcher:ident, $blueprint:ident) => {
                $launcher(client, left, right, out, &$blueprint, &mut types)
            };
        }
        // The library's own dispatch would compile all its strategies into the program.
        match self.strategy() {
            Strategy::SimpleCyclicCmma(blueprint) | Strategy::SimpleCyclicMma(blueprint) => {
                by!(launch_ref, blueprint)
            }
            Strategy::OrderedDoubleMma(blueprint) => by!(launch_ref, blueprint),
            Strategy::DoubleCyclicMma(blueprint) => by!(launch_ref, blueprint),
            Strategy::SimpleUnit(blueprint) => by!(launch_ref, blueprint),
            Strategy::SimpleTmaMma(blueprint) => by!(launch_ref_tma, blueprint),
            Strategy::SpecializedTmaMma(blueprint) => by!(launch_ref_tma, blueprint),
            _ => launch_naive::launch_ref(client, left, right, out, &types),
        }
        .map_err(|error| format!("{error:?}"))
    }
}

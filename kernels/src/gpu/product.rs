//! Matrix products, by burn's kernels. They accumulate in f32, on tensor cores where there are any.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeRuntime, CubeTuneId};
use cubecl::tune::{CloneInputGenerator, LocalTuner, Tunable, TunableSet, local_tuner};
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

use super::Mode;
use super::buffer::Dense;

/// Below this size on any side, a product is too quick to repay its tuning.
const TUNED_SIDE: usize = 256;

/// Left, right and result.
type Operands<R> = [CubeTensor<R>; 3];

impl<R: CubeRuntime> Dense<R> {
    pub(super) fn plain(&self) -> CubeTensor<R> {
        self.tensor.clone()
    }

    pub(super) fn transposed(&self) -> CubeTensor<R> {
        burn_cubecl::ops::permute(self.plain(), &[1, 0])
    }
}

pub(super) fn product<R: CubeRuntime>(
    left: CubeTensor<R>,
    right: CubeTensor<R>,
    dtype: DType,
) -> Dense<R> {
    let sides = [left.meta.shape()[0], right.meta.shape()[1], left.meta.shape()[1]];
    let out = Dense::empty(&left.device, [sides[0], sides[1]], dtype);
    let operands = [left, right, out.plain()];
    let launched = if Mode::of::<R>().is_software {
        launch(&Strategy::Naive, &operands)
    } else if sides.iter().all(|&side| side >= TUNED_SIDE) {
        tuned(operands);
        Ok(())
    } else {
        any(&operands)
    };
    launched.unwrap_or_else(|error| crate::device::device_failed(&error));
    out
}

/// The library's own dispatch would compile all its strategies into the program.
fn launch<R: CubeRuntime>(strategy: &Strategy, operands: &Operands<R>) -> Result<(), String> {
    let [lhs, rhs, out] = operands.each_ref().map(|operand| operand.dtype.into());
    let [left, right, result] = operands.clone().map(CubeTensor::binding);
    let (left, right) = (InputBinding::new(left, lhs), InputBinding::new(right, rhs));
    let mut types = MatmulElems::from_globals(&MatmulGlobalElems { lhs, rhs, out });
    let client = &operands[2].client;
    macro_rules! by {
        ($launcher:ident, $blueprint:ident) => {
            $launcher(client, left, right, result, $blueprint, &mut types)
        };
    }
    match strategy {
        Strategy::SimpleCyclicCmma(blueprint) | Strategy::SimpleCyclicMma(blueprint) => {
            by!(launch_ref, blueprint)
        }
        Strategy::OrderedDoubleMma(blueprint) => by!(launch_ref, blueprint),
        Strategy::DoubleCyclicMma(blueprint) => by!(launch_ref, blueprint),
        Strategy::SimpleUnit(blueprint) => by!(launch_ref, blueprint),
        Strategy::SimpleTmaMma(blueprint) => by!(launch_ref_tma, blueprint),
        Strategy::SpecializedTmaMma(blueprint) => by!(launch_ref_tma, blueprint),
        _ => launch_naive::launch_ref(client, left, right, result, &types),
    }
    .map_err(|error| format!("{error:?}"))
}

/// The first kernel that takes these shapes on this device.
fn any<R: CubeRuntime>(operands: &Operands<R>) -> Result<(), String> {
    launch(&Strategy::SimpleCyclicCmma(Default::default()), operands)
        .or_else(|_| launch(&Strategy::SimpleUnit(Default::default()), operands))
        .or_else(|_| launch(&Strategy::Naive, operands))
}

/// Sides count by powers of four, so that batches of many sizes share a choice.
fn bucket<R: CubeRuntime>(operands: &Operands<R>) -> String {
    let describe = |operand: &CubeTensor<R>| {
        let [rows, cols] = [0, 1].map(|axis| operand.meta.shape()[axis].ilog2() / 2);
        let order = if operand.meta.strides()[1] == 1 { 'r' } else { 'c' };
        format!("{}-{rows}x{cols}{order}", operand.dtype.name())
    };
    operands.each_ref().map(describe).join("_")
}

/// A few of the kernels that burn's own tuner tries: each costs a compilation.
fn tuned<R: CubeRuntime>(operands: Operands<R>) {
    static TUNER: LocalTuner<String, CubeTuneId> = local_tuner!("product");
    let candidates = TUNER.init(|| {
        let simple = || SimpleArgs { multi_rows: true, tile_matmul: Mma };
        let ordered = OrderedSelectionArgs {
            partition_k: Some(2),
            row_count: Some(8),
            rows_per_plane: Some(2),
            tile_matmul: Mma,
        };
        let double = DoubleBufferingArgs { specialized: false, tile_matmul: Mma };
        let strategies = [
            Strategy::SimpleCyclicMma(Inferred(simple())),
            Strategy::OrderedDoubleMma(Inferred(ordered)),
            Strategy::DoubleCyclicMma(Inferred(double)),
            Strategy::SimpleTmaMma(Inferred(simple())),
            Strategy::SpecializedTmaMma(Inferred(SpecializedStrategy { tile_matmul: Mma })),
        ];
        let set = TunableSet::<String, Operands<R>, ()>::new(bucket::<R>, CloneInputGenerator);
        strategies.into_iter().fold(set, |set, strategy| {
            // The winner may refuse another shape of its bucket.
            set.with(Tunable::new(&strategy.to_string(), move |operands: Operands<R>| {
                launch(&strategy, &operands).or_else(|_| any(&operands))
            }))
        })
    });
    let out = operands[2].clone();
    TUNER.execute(&CubeTuneId::new(&out.client, &out.device), &out.client, candidates, operands);
}

//! [`Kernels`] for any CubeCL runtime.

use std::sync::Arc;

use burn::tensor::{DType, Tensor, TensorData};

use super::adapter::Adapter;
use super::attention::{KvCache, packed};
use super::batch::{Batch, Sections};
use super::buffer::Dense;
use super::columns::{self, Columns};
use super::experts::{self, Choices, mixing, routing};
use super::head::{sampling, score};
use super::recurrent::{Packed, States};
use super::replay::{self, Forward, Replays};
use super::values::Terms;
use super::weight::{self, Weight};
use super::{
    Gpu, GpuRuntime, Mode, adamw, gated, gather, gradients, linear, memory, norm, product, rotary,
};
use crate::device::device_failed;
use crate::{
    AdamW, AdapterLayout, Attention, Decoded, Derivatives, Draw, Drawn, Freezing, Heads, Kernels,
    Loan, Matrix, MemoryPeaks, Nonlinearity, Norm, Optimized, Projection, Recurrence,
    RecurrentHeads, RecurrentSlopes, Rotary, Router, Rows, Scores, Target, Update,
};

/// `sum`, after `add` has changed it in place.
fn added_to<R: GpuRuntime>(sum: Matrix<Gpu<R>>, add: impl FnOnce(&Dense<R>)) -> Matrix<Gpu<R>> {
    let sum = Dense::new(sum);
    add(&sum);
    sum.matrix()
}

impl<R: GpuRuntime> Kernels for Gpu<R> {
    type Frozen = Weight<R>;
    type Experts = Weight<R>;
    type Adapter = Adapter<R>;
    type Batch = Batch<R>;
    type KvCache = KvCache<R>;
    type States = States<R>;
    type Choices = Choices<R>;
    type Columns = Columns<R>;
    /// The output, and the logarithm of each softmax's denominator.
    type Attended = [Dense<R>; 2];
    type Replays = Replays;

    fn element_bytes() -> usize {
        Mode::of::<R>().precision.bytes()
    }

    fn narrowed<const D: usize>(values: Tensor<Self, D>) -> Tensor<Self, D> {
        values.cast(Mode::of::<R>().precision.dtype())
    }

    /// CubeCL prepares a launch on the caller's thread and makes it on the device's. They wait for
    /// each other by spinning, which is many times slower if they have to share a core. So with one
    /// compute thread, the device's does both.
    fn enter<T: Send>(device: &Self::Device, work: impl FnOnce() -> T + Send) -> T {
        if crate::cpu::threads() > 1 {
            return work();
        }
        let mut result = None;
        let done = R::client(device).exclusive(|| result = Some(work()));
        done.unwrap_or_else(|error| device_failed(&error));
        result.expect("the work is done")
    }

    fn release_idle_memory(device: &Self::Device) {
        memory::release::<R>(device);
    }

    fn memory_peaks(device: &Self::Device) -> Option<MemoryPeaks> {
        Some(memory::peaks::<R>(device))
    }

    fn with_each_product(
        device: &Self::Device,
        work: &mut dyn FnMut() -> f32,
    ) -> Vec<(&'static str, f32)> {
        product::with_each::<R>(device, work)
    }

    fn in_each_mode(device: &Self::Device, work: &mut dyn FnMut(String)) {
        Mode::each(&R::client(device), |mode| work(mode.to_string()));
    }

    fn freeze<Error>(
        next: impl FnMut(usize) -> Result<TensorData, Error>,
        freezing: Freezing,
        device: &Self::Device,
    ) -> Result<Weight<R>, Error> {
        Weight::read(next, freezing, device)
    }

    fn freeze_experts<Error>(
        next: impl FnMut(usize) -> Result<TensorData, Error>,
        _: usize,
        freezing: Freezing,
        device: &Self::Device,
    ) -> Result<Weight<R>, Error> {
        Weight::read(next, freezing, device)
    }

    fn stored(values: Tensor<Self, 1>) -> Tensor<Self, 1> {
        weight::stored(&Dense::new(values)).vector()
    }

    fn frozen(values: Tensor<Self, 1>, freezing: Freezing) -> Weight<R> {
        Weight::of_stored(&Dense::new(values), freezing)
    }

    fn frozen_experts(values: Tensor<Self, 1>, _: usize, freezing: Freezing) -> Weight<R> {
        Self::frozen(values, freezing)
    }

    fn lend(source: &Tensor<Self, 1>, target: &Tensor<Self, 1>) -> Option<Loan> {
        let [source, target] = [source, target].map(|values| Dense::new(values.clone()).tensor);
        R::lend(&source.device, [source.handle, target.handle])
    }

    fn adapter(layout: &Arc<AdapterLayout>, values: Tensor<Self, 1>) -> Adapter<R> {
        Adapter::new(layout, &Dense::new(values))
    }

    fn replace_adapter(adapter: &mut Adapter<R>, values: Tensor<Self, 1>) {
        let values = Dense::new(values);
        adapter.replace(&values);
        // A replay goes straight to the device, and would overtake what is still queued for it.
        values.client().flush().unwrap_or_else(|error| device_failed(&error));
    }

    fn adapter_gradient(adapter: Adapter<R>) -> Tensor<Self, 1> {
        adapter.flat_gradient().matrix().flatten(0, 1)
    }

    fn packed_batch(rows: Rows, device: &Self::Device) -> Batch<R> {
        Batch::upload(device, |words| Sections::packed(words, rows))
    }

    fn paged_batch(rows: Rows, device: &Self::Device) -> Batch<R> {
        Batch::upload(device, |words| Sections::paged::<R>(words, rows, None, device))
    }

    fn embed(table: &Weight<R>, scale: f32, batch: &Batch<R>) -> Matrix<Self> {
        gather::gather(&table.matrix, &batch.words, batch.tokens, batch.rows, scale).matrix()
    }

    fn select_outputs(x: Matrix<Self>, batch: &Batch<R>) -> Matrix<Self> {
        gather::outputs(Dense::new(x), batch).matrix()
    }

    fn select_outputs_backward(grad: Matrix<Self>, batch: &Batch<R>) -> Matrix<Self> {
        gather::outputs_backward(Dense::new(grad), batch).matrix()
    }

    fn linear(
        x: Matrix<Self>,
        weight: &Weight<R>,
        update: Option<&Update<Self>>,
    ) -> (Matrix<Self>, Option<Matrix<Self>>) {
        let (output, reduced) = linear::forward(&Dense::new(x), weight, update);
        (output.matrix(), reduced.map(Dense::matrix))
    }

    fn project(
        x: Matrix<Self>,
        weight: &Weight<R>,
        update: Option<&Update<Self>>,
    ) -> Projection<Self> {
        linear::project(&Dense::new(x), weight, update)
    }

    fn linear_backward(
        grad: Matrix<Self>,
        weight: &Weight<R>,
        update: Option<(&Update<Self>, [Matrix<Self>; 2])>,
    ) -> Matrix<Self> {
        let saved = update.map(|(update, inputs)| (update, inputs.map(Dense::new)));
        linear::backward(&Dense::new(grad), weight, saved).matrix()
    }

    fn weight_gradient(
        grad: Matrix<Self>,
        x: Matrix<Self>,
        sum: Option<Matrix<Self>>,
    ) -> Matrix<Self> {
        let left = Dense::new(grad).transposed();
        let right = Dense::new(x).plain();
        match sum {
            Some(sum) => added_to(sum, |sum| product::add_product(sum, left, right)),
            None => product::product(left, right, DType::F32).matrix(),
        }
    }

    fn expert_gradient(
        grad: Matrix<Self>,
        x: Matrix<Self>,
        choices: &Choices<R>,
        sum: Matrix<Self>,
    ) -> Matrix<Self> {
        added_to(sum, |sum| experts::gradient::add(sum, &Dense::new(grad), &Dense::new(x), choices))
    }

    fn embedding_gradient(
        grad: Matrix<Self>,
        scale: f32,
        tokens: &[u32],
        sum: Matrix<Self>,
    ) -> Matrix<Self> {
        added_to(sum, |sum| gradients::add_rows(sum, tokens, scale, &Dense::new(grad)))
    }

    fn head_gradient(
        grad: Matrix<Self>,
        hidden: Matrix<Self>,
        head: &Weight<R>,
        targets: &[Target],
        derivatives: Derivatives,
        sum: Matrix<Self>,
    ) -> Matrix<Self> {
        let [grad, hidden] = [grad, hidden].map(Dense::new);
        let sum = added_to(sum, |sum| {
            score::add_gradient(sum, &grad, &hidden, head, targets, derivatives)
        });
        // The logits take turns with the layers' passing tensors.
        memory::release::<R>(hidden.device());
        sum
    }

    fn bias_gradient(grad: Matrix<Self>) -> Matrix<Self> {
        gradients::of_bias(&Dense::new(grad)).matrix()
    }

    fn norm_gradient(grad: Matrix<Self>, x: Matrix<Self>, norm: &Norm<Self>) -> Matrix<Self> {
        let [len] = norm.weight.dims();
        let [grad, x] = [grad, x].map(|rows| Dense::new(rows).in_rows_of(len));
        gradients::of_norm(&grad, &x, norm.epsilon).matrix()
    }

    fn adamw(state: Optimized<Self>, gradient: Tensor<Self, 1>, step: AdamW) -> Optimized<Self> {
        adamw::step(state, gradient, step)
    }

    fn rms_norm(x: Projection<Self>, norm: &Norm<Self>) -> Matrix<Self> {
        norm::forward(&Terms::new(x), norm).matrix()
    }

    fn scaled(x: Projection<Self>, factor: f32) -> Matrix<Self> {
        columns::scaled(&Terms::new(x), factor).matrix()
    }

    fn side_by_side(left: Projection<Self>, right: Projection<Self>) -> Matrix<Self> {
        columns::side_by_side(&Terms::new(left), &Terms::new(right)).matrix()
    }

    fn columns(sources: &[usize], of: usize, device: &Self::Device) -> Columns<R> {
        Columns::new(sources, of, device)
    }

    fn pick(x: Projection<Self>, columns: &Columns<R>) -> Matrix<Self> {
        columns.forward.of(&Terms::new(x)).matrix()
    }

    fn pick_backward(grad: Matrix<Self>, columns: &Columns<R>) -> Matrix<Self> {
        columns.backward.of(&Terms::new(grad.into())).matrix()
    }

    fn add(residual: Matrix<Self>, branch: Projection<Self>) -> Matrix<Self> {
        norm::add(&Dense::new(residual), &Terms::new(branch)).matrix()
    }

    fn add_and_norm(
        residual: Matrix<Self>,
        branch: Projection<Self>,
        norm: &Norm<Self>,
    ) -> [Matrix<Self>; 2] {
        norm::after_adding(&Dense::new(residual), &Terms::new(branch), norm).map(Dense::matrix)
    }

    fn rms_norm_backward(grad: Matrix<Self>, x: Matrix<Self>, norm: &Norm<Self>) -> Matrix<Self> {
        norm::backward(&Dense::new(grad), &Dense::new(x), norm).matrix()
    }

    fn rotate(qkv: Projection<Self>, rotary: &Rotary<Self>, batch: &Batch<R>) -> Matrix<Self> {
        rotary::forward(&Terms::new(qkv), rotary, batch).matrix()
    }

    fn rotate_backward(
        grad: Matrix<Self>,
        qkv: Option<Matrix<Self>>,
        rotary: &Rotary<Self>,
        batch: &Batch<R>,
    ) -> Matrix<Self> {
        rotary::backward(&Dense::new(grad), qkv.map(Dense::new), rotary, batch).matrix()
    }

    fn gated(gate_up: Projection<Self>, nonlinearity: Nonlinearity) -> Matrix<Self> {
        gated::forward(&Terms::new(gate_up), nonlinearity).matrix()
    }

    fn gated_backward(
        grad: Matrix<Self>,
        gate_up: Matrix<Self>,
        nonlinearity: Nonlinearity,
    ) -> Matrix<Self> {
        gated::backward(&Dense::new(grad), &Dense::new(gate_up), nonlinearity).matrix()
    }

    fn attention(
        qkv: Matrix<Self>,
        layer: &Attention<Self>,
        batch: &Batch<R>,
    ) -> (Matrix<Self>, Self::Attended) {
        let attended = packed::forward(&Dense::new(qkv), layer, batch);
        (attended[0].clone().matrix(), attended)
    }

    fn attention_backward(
        grad: Matrix<Self>,
        qkv: Matrix<Self>,
        attended: &Self::Attended,
        layer: &Attention<Self>,
        batch: &Batch<R>,
    ) -> Matrix<Self> {
        packed::backward(&Dense::new(grad), &Dense::new(qkv), attended, layer, batch).matrix()
    }

    fn sink_shares(
        _: Matrix<Self>,
        [_, denominators]: &Self::Attended,
        layer: &Attention<Self>,
        _: &Batch<R>,
    ) -> Matrix<Self> {
        let sinks = layer.sinks.clone().expect("the layer has sinks");
        (sinks.unsqueeze() - denominators.in_rows_of(layer.heads.query).matrix()).exp()
    }

    fn kv_cache(heads: Heads, pages: usize, device: &Self::Device) -> KvCache<R> {
        KvCache::new(heads, pages, device)
    }

    fn paged_attention(
        qkv: Projection<Self>,
        rotary: &Rotary<Self>,
        layer: &Attention<Self>,
        cache: &mut KvCache<R>,
        batch: &Batch<R>,
    ) -> Matrix<Self> {
        cache.attend(&Terms::new(qkv), rotary, layer, batch).matrix()
    }

    fn route(
        logits: Projection<Self>,
        router: Router,
        batch: &Batch<R>,
    ) -> (Choices<R>, Matrix<Self>) {
        let (choices, shares) = routing::forward(&Terms::new(logits), router, batch);
        (choices, shares.matrix())
    }

    fn route_backward(
        grad: Matrix<Self>,
        logits: Matrix<Self>,
        router: Router,
        choices: &Choices<R>,
    ) -> Matrix<Self> {
        routing::backward(&Dense::new(grad), &Dense::new(logits), router, choices).matrix()
    }

    fn routes_taken(batch: &Batch<R>) -> Vec<u16> {
        let words = batch.routes_taken.iter().flat_map(Dense::read_words);
        words.map(|expert| expert as u16).collect()
    }

    fn expert_linear(
        x: Matrix<Self>,
        weight: &Weight<R>,
        choices: &Choices<R>,
        update: Option<&Update<Self>>,
    ) -> (Matrix<Self>, Option<Matrix<Self>>) {
        let (output, reduced) = experts::forward(&Dense::new(x), weight, choices, update);
        (output.matrix(), reduced.map(Dense::matrix))
    }

    fn expert_linear_backward(
        grad: Matrix<Self>,
        weight: &Weight<R>,
        choices: &Choices<R>,
        update: Option<(&Update<Self>, [Matrix<Self>; 2])>,
    ) -> Matrix<Self> {
        let saved = update.map(|(update, inputs)| (update, inputs.map(Dense::new)));
        experts::backward(&Dense::new(grad), weight, choices, saved).matrix()
    }

    fn mix(pairs: Matrix<Self>, shares: Matrix<Self>) -> Matrix<Self> {
        mixing::forward(&Dense::new(pairs), &Dense::new(shares)).matrix()
    }

    fn mix_backward(
        grad: Matrix<Self>,
        pairs: Matrix<Self>,
        shares: Matrix<Self>,
    ) -> [Matrix<Self>; 2] {
        let [grad, pairs, shares] = [grad, pairs, shares].map(Dense::new);
        mixing::backward(&grad, &pairs, &shares).map(Dense::matrix)
    }

    fn recur(
        qkv: Matrix<Self>,
        gates: Matrix<Self>,
        layer: &Recurrence<Self>,
        batch: &Batch<R>,
    ) -> Matrix<Self> {
        Packed::new(Dense::new(qkv), Dense::new(gates), layer, batch).forward().matrix()
    }

    fn recur_backward(
        grad: Matrix<Self>,
        qkv: Matrix<Self>,
        gates: Matrix<Self>,
        layer: &Recurrence<Self>,
        batch: &Batch<R>,
        wants_taps: bool,
    ) -> RecurrentSlopes<Self> {
        let packed = Packed::new(Dense::new(qkv), Dense::new(gates), layer, batch);
        packed.backward(&Dense::new(grad), wants_taps)
    }

    fn states(heads: RecurrentHeads, slots: usize, device: &Self::Device) -> States<R> {
        States::new(heads, slots, device)
    }

    fn carried_recur(
        qkv: Projection<Self>,
        gates: Projection<Self>,
        layer: &Recurrence<Self>,
        states: &mut States<R>,
        batch: &Batch<R>,
    ) -> Matrix<Self> {
        states.carry(&Terms::new(qkv), &Terms::new(gates), layer, batch).matrix()
    }

    fn score(
        hidden: Matrix<Self>,
        head: &Weight<R>,
        targets: &[Target],
        derivatives: Derivatives,
    ) -> Scores<Self> {
        score::score(&Dense::new(hidden), head, targets, derivatives)
    }

    fn sample(hidden: Matrix<Self>, head: &Weight<R>, draws: &[Draw]) -> Vec<Drawn> {
        sampling::sample(&Dense::new(hidden), head, draws)
    }

    fn decode(
        replays: &mut Replays,
        rows: Rows,
        head: &Weight<R>,
        draws: &[Draw],
        device: &Self::Device,
        forward: &mut Forward<R>,
    ) -> Decoded {
        if let Some(decoded) = replay::decode(replays, rows, head, draws, forward) {
            return decoded;
        }
        memory::release::<R>(device);
        let batch = Self::paged_batch(rows, device);
        let hidden = Dense::new(forward(&batch));
        let mut drawn = Vec::new();
        if draws.is_empty() {
            // As after a new adapter, nothing may stay queued.
            hidden.client().flush().unwrap_or_else(|error| device_failed(&error));
        } else {
            drawn = sampling::sample(&hidden, head, draws);
        }
        Decoded { drawn, routes: Self::routes_taken(&batch) }
    }
}

//! [`Kernels`] for the CPU.

use std::sync::{Arc, PoisonError};

use burn::tensor::{IndexingUpdateOp, Tensor, TensorData};

use super::adapter::Adapter;
use super::attention::Pattern;
use super::batch::Batch;
use super::buffer::{View, fill_rows};
use super::dense::{Dense, map_rows, matrix};
use super::kv_cache::KvCache;
use super::linear::Weight;
use super::recurrent::{self, States};
use super::routing::{self, Choices};
use super::stored::{self, Stored};
use super::{
    Cpu, adamw, attention, bf16, experts, gradients, head, is_bf16, pool, rotary, rowwise, sampling,
};
use crate::{
    AdamW, AdapterLayout, Attention, Derivatives, Draw, Drawn, Freezing, Heads, Kernels, Matrix,
    Nonlinearity, Norm, Optimized, Projection, Recurrence, RecurrentHeads, RecurrentSlopes, Rotary,
    Router, Rows, Scores, Target, Update,
};

pub struct Columns {
    sources: Vec<usize>,
    of: usize,
}

/// Rounds the columns from `first` on as the KV cache and the head's product do, for the paths
/// that go past those.
fn as_stored(x: Matrix<Cpu>, first: usize) -> Dense {
    let x = Dense::new(x);
    if !is_bf16() {
        return x;
    }
    let rows = x.rows();
    Dense::new(map_rows(x.shape(), |row, out| {
        out[..first].copy_from_slice(&rows(row)[..first]);
        bf16::round(&mut out[first..], &rows(row)[first..]);
    }))
}

fn split(qkv: &Dense, heads: Heads) -> [View<'_>; 3] {
    heads.columns().map(|columns| qkv.view().cols(columns))
}

/// For one of `count` experts, whose rows follow each other in `all`.
fn of_expert(all: &Freezing, count: usize, index: usize) -> Freezing {
    let outputs = all.shape[0] / count;
    let bias = all.bias.as_ref().map(|bias| bias[index * outputs..][..outputs].to_vec());
    Freezing { shape: [outputs, all.shape[1]], bias, is_nf4: all.is_nf4, cap: all.cap }
}

/// `sum`, after `add` has changed it in place.
fn added_to(sum: Matrix<Cpu>, add: impl FnOnce(&mut [f32])) -> Matrix<Cpu> {
    let mut sum = Dense::new(sum);
    add(sum.values_mut());
    sum.into_tensor()
}

/// Every [`Projection`] here has one term.
impl Kernels for Cpu {
    type Frozen = Arc<Weight>;
    type Experts = Arc<[Weight]>;
    type Adapter = Adapter;
    type Batch = Arc<Batch>;
    type KvCache = KvCache;
    type States = States;
    type Choices = Arc<Choices>;
    type Columns = Arc<Columns>;
    type Attended = ();
    type Replays = ();

    fn stored_bytes() -> usize {
        if is_bf16() { 2 } else { 4 }
    }

    fn norm(vector: Tensor<Self, 1>) -> f64 {
        // Past f32's range the length is infinite, as on a GPU.
        f64::from(adamw::sum_of_squares(Dense::new(vector).values()) as f32).sqrt()
    }

    fn in_each_mode(_: &Self::Device, work: &mut dyn FnMut(String)) {
        work(if is_bf16() { "bf16" } else { "f32" }.into());
    }

    fn enter<T: Send>(_: &Self::Device, work: impl FnOnce() -> T + Send) -> T {
        pool::enter(work)
    }

    fn freeze<Error>(
        next: impl FnMut(usize) -> Result<TensorData, Error>,
        freezing: Freezing,
        _: &Self::Device,
    ) -> Result<Arc<Weight>, Error> {
        Weight::read(next, freezing).map(Arc::new)
    }

    fn freeze_experts<Error>(
        mut next: impl FnMut(usize) -> Result<TensorData, Error>,
        count: usize,
        freezing: Freezing,
        _: &Self::Device,
    ) -> Result<Arc<[Weight]>, Error> {
        (0..count)
            .map(|index| Weight::read(&mut next, of_expert(&freezing, count, index)))
            .collect()
    }

    fn stored(values: Tensor<Cpu, 1>) -> Tensor<Cpu, 1> {
        if is_bf16() { stored::in_bf16(values) } else { values }
    }

    fn frozen(values: Tensor<Cpu, 1>, freezing: Freezing) -> Arc<Weight> {
        let len = freezing.shape.iter().product();
        Arc::new(Weight::new(&Stored::new(values).floats(0, len), freezing))
    }

    fn frozen_experts(values: Tensor<Cpu, 1>, count: usize, freezing: Freezing) -> Arc<[Weight]> {
        let values = Stored::new(values);
        let len = freezing.shape.iter().product::<usize>() / count;
        let expert = |index| {
            Weight::new(&values.floats(index * len, len), of_expert(&freezing, count, index))
        };
        (0..count).map(expert).collect()
    }

    fn with_bytes<T>(values: Tensor<Cpu, 1>, reader: impl FnOnce(&[u8]) -> T) -> T {
        reader(Stored::new(values).bytes())
    }

    fn adapter(layout: &Arc<AdapterLayout>, values: Tensor<Cpu, 1>) -> Adapter {
        Adapter::new(layout.clone(), Dense::new(values))
    }

    fn replace_adapter(adapter: &mut Adapter, values: Tensor<Cpu, 1>) {
        adapter.values = Dense::new(values);
    }

    fn adapter_gradient(adapter: Adapter) -> Tensor<Cpu, 1> {
        matrix(adapter.take_gradient(), 1).flatten(0, 1)
    }

    fn packed_batch(rows: Rows, _: &Self::Device) -> Arc<Batch> {
        Arc::new(Batch::new(rows))
    }

    fn paged_batch(rows: Rows, device: &Self::Device) -> Arc<Batch> {
        Self::packed_batch(rows, device)
    }

    fn embed(table: &Arc<Weight>, scale: f32, batch: &Arc<Batch>) -> Matrix<Cpu> {
        let ids = &batch.tokens;
        map_rows([ids.len(), table.inputs()], |row, out| {
            table.copy_row(ids[row], out);
            out.iter_mut().for_each(|value| *value *= scale);
        })
    }

    fn select_outputs(x: Matrix<Cpu>, batch: &Arc<Batch>) -> Matrix<Cpu> {
        let Some(outputs) = &batch.outputs else { return x };
        let rows = Tensor::from_ints(&outputs[..], &x.device());
        x.select(0, rows)
    }

    fn select_outputs_backward(grad: Matrix<Cpu>, batch: &Arc<Batch>) -> Matrix<Cpu> {
        let Some(outputs) = &batch.outputs else { return grad };
        let device = grad.device();
        let rows = Tensor::from_ints(&outputs[..], &device);
        let zeros = Matrix::zeros([batch.tokens.len(), grad.dims()[1]], &device);
        zeros.select_assign(0, rows, grad, IndexingUpdateOp::Add)
    }

    fn linear(
        x: Matrix<Cpu>,
        weight: &Arc<Weight>,
        update: Option<&Update<Cpu>>,
    ) -> (Matrix<Cpu>, Option<Matrix<Cpu>>) {
        let x = Dense::new(x);
        let updates = update.map_or(Vec::new(), |update| update.adapter.updates(update.site));
        let (output, reduced) = weight.apply(x.view(), &updates);
        let reduced_cols = reduced.len() / x.shape()[0];
        let reduced = (reduced_cols > 0).then(|| matrix(reduced, reduced_cols));
        (matrix(output, weight.outputs()), reduced)
    }

    fn linear_backward(
        grad: Matrix<Cpu>,
        weight: &Arc<Weight>,
        update: Option<(&Update<Cpu>, [Matrix<Cpu>; 2])>,
    ) -> Matrix<Cpu> {
        let grad = Dense::new(grad);
        let Some((Update { adapter, site }, saved)) = update else {
            return matrix(weight.apply_transposed(grad.view(), &[]).0, weight.inputs());
        };
        let [x, reduced_x] = saved.map(Dense::new);
        let (input, reduced_grad) = weight.apply_transposed(grad.view(), &adapter.updates(*site));
        let reduced_grad = View::new(&reduced_grad, reduced_x.cols);
        adapter.keep_gradient(*site, [x.view(), reduced_x.view()], [grad.view(), reduced_grad]);
        matrix(input, weight.inputs())
    }

    fn weight_gradient(grad: Matrix<Cpu>, x: Matrix<Cpu>, sum: Option<Matrix<Cpu>>) -> Matrix<Cpu> {
        gradients::of_weight(Dense::new(grad).view(), Dense::new(x).view(), sum)
    }

    fn expert_gradient(
        grad: Matrix<Cpu>,
        x: Matrix<Cpu>,
        choices: &Arc<Choices>,
        sum: Matrix<Cpu>,
    ) -> Matrix<Cpu> {
        added_to(sum, |sum| experts::add_gradient(sum, &Dense::new(grad), &Dense::new(x), choices))
    }

    fn embedding_gradient(
        grad: Matrix<Cpu>,
        scale: f32,
        tokens: &[u32],
        sum: Matrix<Cpu>,
    ) -> Matrix<Cpu> {
        added_to(sum, |sum| gradients::add_rows(sum, tokens, scale, Dense::new(grad).view()))
    }

    fn head_gradient(
        grad: Matrix<Cpu>,
        hidden: Matrix<Cpu>,
        head: &Arc<Weight>,
        targets: &[Target],
        derivatives: Derivatives,
        sum: Matrix<Cpu>,
    ) -> Matrix<Cpu> {
        let grad = Dense::new(grad);
        let hidden = as_stored(hidden, 0);
        added_to(sum, |sum| {
            head::add_gradient(sum, grad.values(), hidden.values(), head, targets, derivatives)
        })
    }

    fn bias_gradient(grad: Matrix<Cpu>) -> Matrix<Cpu> {
        let grad = Dense::new(grad);
        let [rows, cols] = grad.shape();
        let grad = grad.rows();
        gradients::summed(rows, cols, |row, sums| rowwise::add_multiple(sums, 1.0, grad(row)))
    }

    fn norm_gradient(grad: Matrix<Cpu>, x: Matrix<Cpu>, norm: &Norm<Cpu>) -> Matrix<Cpu> {
        let [grad, x] = [grad, x].map(Dense::new);
        let rows = x.shape()[0];
        let [grad, x] = [&grad, &x].map(Dense::rows);
        gradients::summed(rows, norm.weight.dims()[0], |row, sums| {
            rowwise::add_norm_gradient(sums, grad(row), x(row), norm.epsilon)
        })
    }

    fn adamw(state: Optimized<Cpu>, gradient: Tensor<Cpu, 1>, step: AdamW) -> Optimized<Cpu> {
        adamw::step(state, gradient, step)
    }

    fn rms_norm(x: Projection<Cpu>, norm: &Norm<Cpu>) -> Matrix<Cpu> {
        let x = Dense::new(x.values);
        let weight = Dense::new(norm.weight.clone());
        let rows = x.rows();
        map_rows(x.shape(), |row, out| {
            rowwise::rms_norm(out, rows(row), weight.values(), norm.epsilon)
        })
    }

    fn scaled(x: Projection<Cpu>, factor: f32) -> Matrix<Cpu> {
        let x = Dense::new(x.values);
        let rows = x.rows();
        map_rows(x.shape(), |row, out| rowwise::add_multiple(out, factor, rows(row)))
    }

    fn side_by_side(left: Projection<Cpu>, right: Projection<Cpu>) -> Matrix<Cpu> {
        let [left, right] = [left.values, right.values].map(Dense::new);
        map_rows([left.shape()[0], left.cols + right.cols], |row, out| {
            out[..left.cols].copy_from_slice(left.view().row(row));
            out[left.cols..].copy_from_slice(right.view().row(row));
        })
    }

    fn columns(sources: &[usize], of: usize, _: &Self::Device) -> Arc<Columns> {
        Arc::new(Columns { sources: sources.to_vec(), of })
    }

    fn pick(x: Projection<Cpu>, columns: &Arc<Columns>) -> Matrix<Cpu> {
        let x = Dense::new(x.values);
        let rows = x.rows();
        map_rows([x.shape()[0], columns.sources.len()], |row, out| {
            let x = rows(row);
            for (out, &source) in out.iter_mut().zip(&columns.sources) {
                *out = x[source];
            }
        })
    }

    fn pick_backward(grad: Matrix<Cpu>, columns: &Arc<Columns>) -> Matrix<Cpu> {
        let grad = Dense::new(grad);
        let rows = grad.rows();
        map_rows([grad.shape()[0], columns.of], |row, out| {
            for (slope, &source) in rows(row).iter().zip(&columns.sources) {
                out[source] += slope;
            }
        })
    }

    fn add(residual: Matrix<Cpu>, branch: Projection<Cpu>) -> Matrix<Cpu> {
        residual + branch.values
    }

    fn add_and_norm(
        residual: Matrix<Cpu>,
        branch: Projection<Cpu>,
        norm: &Norm<Cpu>,
    ) -> [Matrix<Cpu>; 2] {
        let [residual, branch] = [residual, branch.values].map(Dense::new);
        let weight = Dense::new(norm.weight.clone());
        let shape = residual.shape();
        let [residual, branch] = [&residual, &branch].map(Dense::rows);
        let outputs = fill_rows(shape, |row, [sum, normed]| {
            rowwise::add(sum, residual(row), branch(row));
            rowwise::rms_norm(normed, sum, weight.values(), norm.epsilon);
        });
        outputs.map(|values| matrix(values, shape[1]))
    }

    fn rms_norm_backward(grad: Matrix<Cpu>, x: Matrix<Cpu>, norm: &Norm<Cpu>) -> Matrix<Cpu> {
        let [grad, x] = [grad, x].map(Dense::new);
        let weight = Dense::new(norm.weight.clone());
        let shape = x.shape();
        let [grad, x] = [&grad, &x].map(Dense::rows);
        map_rows(shape, |row, out| {
            rowwise::rms_norm_backward(out, grad(row), x(row), weight.values(), norm.epsilon)
        })
    }

    fn rotate(qkv: Projection<Cpu>, rotary: &Rotary<Cpu>, batch: &Arc<Batch>) -> Matrix<Cpu> {
        rotary::forward(qkv.values, rotary, batch.layout.positions())
    }

    fn rotate_backward(
        grad: Matrix<Cpu>,
        qkv: Option<Matrix<Cpu>>,
        rotary: &Rotary<Cpu>,
        batch: &Arc<Batch>,
    ) -> Matrix<Cpu> {
        rotary::backward(grad, qkv, rotary, batch.layout.positions())
    }

    fn gated(gate_up: Projection<Cpu>, nonlinearity: Nonlinearity) -> Matrix<Cpu> {
        let gate_up = Dense::new(gate_up.values);
        let rows = gate_up.rows();
        let shape = [gate_up.shape()[0], gate_up.cols / 2];
        map_rows(shape, |row, out| rowwise::gated(out, rows(row), nonlinearity))
    }

    fn gated_backward(
        grad: Matrix<Cpu>,
        gate_up: Matrix<Cpu>,
        nonlinearity: Nonlinearity,
    ) -> Matrix<Cpu> {
        let [grad, gate_up] = [grad, gate_up].map(Dense::new);
        let shape = gate_up.shape();
        let [grad, gate_up] = [&grad, &gate_up].map(Dense::rows);
        map_rows(shape, |row, out| {
            rowwise::gated_backward(out, grad(row), gate_up(row), nonlinearity)
        })
    }

    fn attention(
        qkv: Matrix<Cpu>,
        layer: &Attention<Cpu>,
        batch: &Arc<Batch>,
    ) -> (Matrix<Cpu>, ()) {
        let heads = layer.heads;
        let qkv = as_stored(qkv, heads.query * heads.dim);
        let [queries, keys, values] = split(&qkv, heads);
        let memory = attention::Batch::new(keys, values, heads);
        let out =
            batch.with_pattern(layer, |pattern| attention::forward(queries, &memory, pattern));
        (matrix(out, queries.shape()[1]), ())
    }

    fn attention_backward(
        grad: Matrix<Cpu>,
        qkv: Matrix<Cpu>,
        (): &(),
        layer: &Attention<Cpu>,
        batch: &Arc<Batch>,
    ) -> Matrix<Cpu> {
        let heads = layer.heads;
        let grad = Dense::new(grad);
        let qkv = as_stored(qkv, heads.query * heads.dim);
        let [queries, keys, values] = split(&qkv, heads);
        let memory = attention::Batch::new(keys, values, heads);
        let backward =
            |pattern: Pattern| attention::backward(grad.view(), queries, &memory, pattern);
        matrix(batch.with_pattern(layer, backward), qkv.cols)
    }

    /// With values that are all 1, a head's result is the share that its keys take.
    fn sink_shares(
        qkv: Matrix<Cpu>,
        (): &(),
        layer: &Attention<Cpu>,
        batch: &Arc<Batch>,
    ) -> Matrix<Cpu> {
        let heads = layer.heads;
        let mut qkv = Dense::new(qkv);
        let [_, _, values] = heads.columns();
        for row in qkv.values_mut().chunks_exact_mut(values.end) {
            row[values.clone()].fill(1.0);
        }
        let taken = Dense::new(<Self as Kernels>::attention(qkv.into_tensor(), layer, batch).0);
        let shares = taken.values().iter().step_by(heads.dim).map(|taken| 1.0 - taken);
        matrix(shares.collect(), heads.query)
    }

    fn kv_cache(heads: Heads, pages: usize, _: &Self::Device) -> KvCache {
        KvCache::new(heads, pages)
    }

    fn discard_pages(cache: &mut KvCache, pages: &[usize]) {
        cache.discard(pages);
    }

    fn paged_attention(
        qkv: Projection<Cpu>,
        rotary: &Rotary<Cpu>,
        layer: &Attention<Cpu>,
        cache: &mut KvCache,
        batch: &Arc<Batch>,
    ) -> Matrix<Cpu> {
        let qkv = Dense::new(Self::rotate(qkv, rotary, batch));
        let [queries, keys, values] = split(&qkv, layer.heads);
        cache.append(keys, values, &batch.layout_of(layer).slots);
        let out = batch.with_pattern(layer, |pattern| attention::forward(queries, cache, pattern));
        matrix(out, queries.shape()[1])
    }

    fn route(
        logits: Projection<Cpu>,
        router: Router,
        batch: &Arc<Batch>,
    ) -> (Arc<Choices>, Matrix<Cpu>) {
        let logits = Dense::new(logits.values);
        let choices = Choices::new(&logits, router, batch);
        let shares = choices.shares(&logits, router);
        (Arc::new(choices), shares)
    }

    fn route_backward(
        grad: Matrix<Cpu>,
        logits: Matrix<Cpu>,
        router: Router,
        choices: &Arc<Choices>,
    ) -> Matrix<Cpu> {
        choices.shares_backward(&Dense::new(grad), &Dense::new(logits), router)
    }

    fn routes_taken(batch: &Arc<Batch>) -> Vec<u16> {
        batch.routes_taken.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn expert_linear(
        x: Matrix<Cpu>,
        weights: &Arc<[Weight]>,
        choices: &Arc<Choices>,
        update: Option<&Update<Cpu>>,
    ) -> (Matrix<Cpu>, Option<Matrix<Cpu>>) {
        experts::forward(&Dense::new(x), weights, choices, update)
    }

    fn expert_linear_backward(
        grad: Matrix<Cpu>,
        weights: &Arc<[Weight]>,
        choices: &Arc<Choices>,
        update: Option<(&Update<Cpu>, [Matrix<Cpu>; 2])>,
    ) -> Matrix<Cpu> {
        let saved = update.map(|(update, inputs)| (update, inputs.map(Dense::new)));
        experts::backward(&Dense::new(grad), weights, choices, saved)
    }

    fn mix(pairs: Matrix<Cpu>, shares: Matrix<Cpu>) -> Matrix<Cpu> {
        routing::mix(&Dense::new(pairs), &Dense::new(shares))
    }

    fn mix_backward(
        grad: Matrix<Cpu>,
        pairs: Matrix<Cpu>,
        shares: Matrix<Cpu>,
    ) -> [Matrix<Cpu>; 2] {
        routing::mix_backward(&Dense::new(grad), &Dense::new(pairs), &Dense::new(shares))
    }

    fn recur(
        qkv: Matrix<Cpu>,
        gates: Matrix<Cpu>,
        layer: &Recurrence<Cpu>,
        batch: &Arc<Batch>,
    ) -> Matrix<Cpu> {
        recurrent::Inputs::new(qkv, gates, layer).forward(&batch.layout)
    }

    fn recur_backward(
        grad: Matrix<Cpu>,
        qkv: Matrix<Cpu>,
        gates: Matrix<Cpu>,
        layer: &Recurrence<Cpu>,
        batch: &Arc<Batch>,
        wants_taps: bool,
    ) -> RecurrentSlopes<Cpu> {
        let inputs = recurrent::Inputs::new(qkv, gates, layer);
        inputs.backward(&Dense::new(grad), &batch.layout, wants_taps)
    }

    fn states(heads: RecurrentHeads, slots: usize, _: &Self::Device) -> States {
        States::new(heads, slots)
    }

    fn carried_recur(
        qkv: Projection<Cpu>,
        gates: Projection<Cpu>,
        layer: &Recurrence<Cpu>,
        states: &mut States,
        batch: &Arc<Batch>,
    ) -> Matrix<Cpu> {
        states.carry(&recurrent::Inputs::new(qkv.values, gates.values, layer), &batch.carries)
    }

    fn score(
        hidden: Matrix<Cpu>,
        head: &Arc<Weight>,
        targets: &[Target],
        derivatives: Derivatives,
    ) -> Scores<Cpu> {
        let hidden = as_stored(hidden, 0);
        let (values, derivatives) = head::score(hidden.values(), head, targets, derivatives);
        Scores {
            values: matrix(values, 2),
            derivatives: derivatives
                .into_iter()
                .map(|values| matrix(values, hidden.cols))
                .collect(),
        }
    }

    fn sample(hidden: Matrix<Cpu>, head: &Arc<Weight>, draws: &[Draw]) -> Vec<Drawn> {
        sampling::sample(as_stored(hidden, 0).values(), head, draws)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_values_count_in_a_long_vectors_norm() {
        let mut values = vec![0.001; 9_000_000];
        values[..64].fill(8.0);
        let vector = Tensor::from_data(TensorData::new(values, [9_000_000]), &Default::default());
        let expected = (64.0 * 64.0 + 9.0f64).sqrt();
        assert!((Cpu::norm(vector) / expected - 1.0).abs() < 1e-6);
    }
}

//! The contract between models and devices.

use std::fmt::Debug;
use std::sync::Arc;

use burn::tensor::backend::Backend;
use burn::tensor::{Tensor, TensorData};

use crate::{
    AdamW, AdapterLayout, Attention, Derivatives, Draw, Drawn, Heads, Nonlinearity, Norm,
    Optimized, Recurrence, RecurrentHeads, RecurrentSlopes, Rotary, Router, Rows, Scores, Target,
};

/// A two-dimensional tensor; activations have one row per token.
pub type Matrix<B> = Tensor<B, 2>;

/// The most rows whose logits a GPU holds at once. It is a power of two, so that few products are tuned.
pub fn gpu_logit_rows(vocab: usize) -> usize {
    const MOST_BYTES: usize = 640 << 20;
    1 << (MOST_BYTES / (vocab * size_of::<f32>())).clamp(1, 4096).ilog2()
}

/// The names of the kernels for a GPU's large matrix products.
pub const PRODUCTS: [&str; 7] =
    ["cublaslt", "simple", "ordered", "double", "wmma", "unit", "naive"];

/// On CUDA, a decode step is padded to one of these numbers of rows, and replayed as a graph.
pub const REPLAYED_ROWS: [usize; 8] = [16, 32, 64, 128, 192, 256, 384, 512];

/// The most of a device's own memory that this process has had so far, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryPeaks {
    /// In buffers, idle ones included.
    pub held: u64,
    /// In live tensors and the KV cache. It is sampled, so the true peak may be higher.
    pub in_use: u64,
}

/// What the message of a panic starts with when the device is at fault, and not the program.
pub const DEVICE_FAILURE: &str = "the device failed";

/// burn's operations return no errors, and nothing computed after one can be trusted.
pub(crate) fn device_failed(cause: &dyn std::fmt::Display) -> ! {
    panic!("{DEVICE_FAILURE}: {cause}")
}

/// The values of `tensor`, once the device has confirmed all its work: after a failed allocation,
/// a read alone would succeed, with zeros.
pub fn read_data<B: Backend, const D: usize>(tensor: Tensor<B, D>) -> TensorData {
    let device = tensor.device();
    let data = tensor.try_into_data();
    B::sync(&device).and(data).unwrap_or_else(|error| device_failed(&error))
}

/// The same in f32.
pub fn read<B: Backend, const D: usize>(tensor: Tensor<B, D>) -> Vec<f32> {
    read_data(tensor).convert::<f32>().into_vec().expect("the data was converted to f32")
}

/// Two buffers on a CUDA device, which stay allocated for as long as this lives. The device's own
/// work on `target` may go on once the borrower's is known to be over.
pub struct Loan {
    pub source: u64,
    pub target: u64,
    /// The `CUevent` that the borrower's stream has to wait for.
    pub ready: usize,
    #[expect(dead_code, reason = "it is only dropped")]
    pub(crate) held: Box<dyn Send>,
}

/// The low-rank updates of one linear layer.
#[derive(Clone)]
pub struct Update<K: Kernels> {
    pub adapter: K::Adapter,
    /// An index into [`AdapterLayout::sites`].
    pub site: usize,
}

/// The output of a linear layer. A device may leave it as a sum of several matrices, which the
/// next operation adds up as it reads them.
#[derive(Clone, Debug)]
pub struct Projection<B: Backend> {
    /// `[terms * rows, outputs]`, in f32 or in the type of activations.
    pub values: Matrix<B>,
    pub terms: usize,
}

impl<B: Backend> From<Matrix<B>> for Projection<B> {
    fn from(values: Matrix<B>) -> Self {
        Self { values, terms: 1 }
    }
}

/// How a weight matrix is to be kept.
#[derive(Clone, Default)]
pub struct Freezing {
    /// `[outputs, inputs]`
    pub shape: [usize; 2],
    pub bias: Option<Vec<f32>>,
    /// As [`crate::nf4`], whose blocks must then divide the inputs. Not for an embedding or a head.
    pub is_nf4: bool,
    /// As a head, its logits are `cap · tanh(product / cap)`.
    pub cap: Option<f32>,
}

impl From<[usize; 2]> for Freezing {
    fn from(shape: [usize; 2]) -> Self {
        Self { shape, ..Self::default() }
    }
}

/// The result of a step of sampling.
#[derive(Default)]
pub struct Decoded {
    pub drawn: Vec<Drawn>,
    /// See [`Kernels::routes_taken`].
    pub routes: Vec<u16>,
}

/// The fused operations of one device. `grad` is always the gradient of the forward's output.
pub trait Kernels: Backend {
    /// A weight matrix that does not change, in the device's own format.
    type Frozen: Clone + Send + Sync + Debug + 'static;
    /// The same for one matrix of each of a layer's experts.
    type Experts: Clone + Send + Sync + 'static;
    /// An adapter's matrices in the device's own format. Clones share their values and gradient.
    type Adapter: Clone + Send + Sync + 'static;
    /// [`Rows`] on the device.
    type Batch: Clone + Send + Sync + 'static;
    /// One layer's keys and values, in pages of [`crate::PAGE_TOKENS`] slots.
    type KvCache: Send + 'static;
    /// A recurrent layer's states, one in each slot.
    type States: Send + 'static;
    /// The experts that the rows have chosen in one layer.
    type Choices: Clone + Send + Sync + 'static;
    /// A list of columns, for [`Self::pick`].
    type Columns: Clone + Send + Sync + 'static;

    /// What attention's backward pass needs from its forward pass, besides the inputs.
    type Attended: Send + Sync + 'static;
    /// What [`Self::decode`] has recorded of earlier steps.
    type Replays: Default + Send + 'static;

    /// The size of one activation.
    fn element_bytes() -> usize {
        size_of::<f32>()
    }

    /// The size of one number in the KV cache, and the most that a weight takes.
    fn stored_bytes() -> usize {
        Self::element_bytes()
    }

    /// In the type of activations.
    fn narrowed<const D: usize>(values: Tensor<Self, D>) -> Tensor<Self, D> {
        values
    }

    /// The Euclidean length. The default suits a back end that sums in a tree.
    fn norm(vector: Tensor<Self, 1>) -> f64 {
        f64::from(read(vector.square().sum())[0]).sqrt()
    }

    /// Gives up the buffers that no tensor uses. The memory plan counts on a call before any work
    /// whose tensors have other sizes than the last work's.
    fn release_idle_memory(_device: &Self::Device) {}

    /// `None` if the device has no memory of its own.
    fn memory_peaks(_device: &Self::Device) -> Option<MemoryPeaks> {
        None
    }

    /// If the device chooses among kernels for large products: runs `work` with each in turn, and
    /// gives its result by the kernel's name. A kernel that could not be launched is left out.
    /// Nothing else may use the back end meanwhile.
    fn with_each_product(
        _device: &Self::Device,
        _work: &mut dyn FnMut() -> f32,
    ) -> Vec<(&'static str, f32)> {
        Vec::new()
    }

    /// Runs `work` once for each set of kernels that the device can use, with its description.
    /// Nothing else may use the back end meanwhile.
    fn in_each_mode(device: &Self::Device, work: &mut dyn FnMut(String));

    /// Runs `work` where the device's threads are close at hand.
    fn enter<T: Send>(device: &Self::Device, work: impl FnOnce() -> T + Send) -> T;

    /// A weight whose values come row after row. `next` gives some more of them, and no more than
    /// it is asked for, in the type that they are stored in.
    fn freeze<Error>(
        next: impl FnMut(usize) -> Result<TensorData, Error>,
        freezing: Freezing,
        device: &Self::Device,
    ) -> Result<Self::Frozen, Error>;

    /// The same for the matrices of `count` experts, whose rows follow each other as if in one.
    fn freeze_experts<Error>(
        next: impl FnMut(usize) -> Result<TensorData, Error>,
        count: usize,
        freezing: Freezing,
        device: &Self::Device,
    ) -> Result<Self::Experts, Error>;

    /// In the type that the device computes with weights in. [`Self::adamw`] on `values` leaves the
    /// result as it is.
    fn stored(values: Tensor<Self, 1>) -> Tensor<Self, 1>;

    /// As [`Self::freeze`], for a weight that starts some [stored](Self::stored) values. Not in NF4.
    fn frozen(values: Tensor<Self, 1>, freezing: Freezing) -> Self::Frozen;

    /// The same for [`Self::freeze_experts`].
    fn frozen_experts(values: Tensor<Self, 1>, count: usize, freezing: Freezing) -> Self::Experts;

    /// Shows `reader` the bytes of `values`, which are copied only if the host cannot reach them.
    fn with_bytes<T>(values: Tensor<Self, 1>, reader: impl FnOnce(&[u8]) -> T) -> T {
        reader(read_data(values).as_bytes())
    }

    /// Lets a library on a stream of its own read `source` and fill `target`. `None` unless the
    /// device is CUDA's.
    fn lend(_source: &Tensor<Self, 1>, _target: &Tensor<Self, 1>) -> Option<Loan> {
        None
    }

    /// `values` start with the flat vector that `layout` describes.
    fn adapter(layout: &Arc<AdapterLayout>, values: Tensor<Self, 1>) -> Self::Adapter;

    /// Gives an adapter other values, in a way that recorded steps see.
    fn replace_adapter(adapter: &mut Self::Adapter, values: Tensor<Self, 1>);

    /// What [`Self::linear_backward`] has left, as a flat vector. It must have run once for each site.
    fn adapter_gradient(adapter: Self::Adapter) -> Tensor<Self, 1>;

    /// For [`Self::attention`]. The layout's slots are the batch's own rows, and its runs have to be
    /// a depth-first walk of their tree.
    fn packed_batch(rows: Rows, device: &Self::Device) -> Self::Batch;

    /// For [`Self::paged_attention`].
    fn paged_batch(rows: Rows, device: &Self::Device) -> Self::Batch;

    /// The rows of `table` that the batch's tokens name, times `scale`.
    fn embed(table: &Self::Frozen, scale: f32, batch: &Self::Batch) -> Matrix<Self>;

    /// The rows of `x` that the batch's outputs name.
    fn select_outputs(x: Matrix<Self>, batch: &Self::Batch) -> Matrix<Self>;

    /// Only of a packed batch.
    fn select_outputs_backward(grad: Matrix<Self>, batch: &Self::Batch) -> Matrix<Self>;

    /// Returns the output and, if the site is adapted, what its backward pass needs of `x · a`.
    fn linear(
        x: Matrix<Self>,
        weight: &Self::Frozen,
        update: Option<&Update<Self>>,
    ) -> (Matrix<Self>, Option<Matrix<Self>>);

    /// The same output, where no backward pass will follow.
    fn project(
        x: Matrix<Self>,
        weight: &Self::Frozen,
        update: Option<&Update<Self>>,
    ) -> Projection<Self> {
        <Self as Kernels>::linear(x, weight, update).0.into()
    }

    /// Returns the input's gradient. An update comes with the forward's input and its second result,
    /// and its own gradient is left in its adapter.
    fn linear_backward(
        grad: Matrix<Self>,
        weight: &Self::Frozen,
        update: Option<(&Update<Self>, [Matrix<Self>; 2])>,
    ) -> Matrix<Self>;

    /// The gradient of a linear layer's weight, `[outputs, inputs]`, added to `sum` in its own memory.
    /// This one and the next five are f32.
    fn weight_gradient(
        grad: Matrix<Self>,
        x: Matrix<Self>,
        sum: Option<Matrix<Self>>,
    ) -> Matrix<Self>;

    /// The same for [`Self::expert_linear`]. `sum` has each expert's rows in turn.
    fn expert_gradient(
        grad: Matrix<Self>,
        x: Matrix<Self>,
        choices: &Self::Choices,
        sum: Matrix<Self>,
    ) -> Matrix<Self>;

    /// The same for the table that [`Self::embed`] has read.
    fn embedding_gradient(
        grad: Matrix<Self>,
        scale: f32,
        tokens: &[u32],
        sum: Matrix<Self>,
    ) -> Matrix<Self>;

    /// The same for a head. `grad` has the two columns of [`Scores::values`], of which those count
    /// that `derivatives` names.
    fn head_gradient(
        grad: Matrix<Self>,
        hidden: Matrix<Self>,
        head: &Self::Frozen,
        targets: &[Target],
        derivatives: Derivatives,
        sum: Matrix<Self>,
    ) -> Matrix<Self>;

    /// `[1, outputs]`
    fn bias_gradient(grad: Matrix<Self>) -> Matrix<Self>;

    /// `[1, len]`, for a norm that has taken the rows of `x` in runs of its own length.
    fn norm_gradient(grad: Matrix<Self>, x: Matrix<Self>, norm: &Norm<Self>) -> Matrix<Self>;

    /// Takes one step, in the memory of `state`. A parameter that would not be finite stays as it is.
    fn adamw(state: Optimized<Self>, gradient: Tensor<Self, 1>, step: AdamW) -> Optimized<Self>;

    /// It takes each row in runs of the norm's own length.
    fn rms_norm(x: Projection<Self>, norm: &Norm<Self>) -> Matrix<Self>;

    fn scaled(x: Projection<Self>, factor: f32) -> Matrix<Self>;

    /// The rows of `left`, each followed by that of `right`.
    fn side_by_side(left: Projection<Self>, right: Projection<Self>) -> Matrix<Self>;

    /// `sources` are columns of a matrix that has `of` of them. They may repeat.
    fn columns(sources: &[usize], of: usize, device: &Self::Device) -> Self::Columns;

    /// Those columns of `x`.
    fn pick(x: Projection<Self>, columns: &Self::Columns) -> Matrix<Self>;

    fn pick_backward(grad: Matrix<Self>, columns: &Self::Columns) -> Matrix<Self>;

    /// `residual + branch`
    fn add(residual: Matrix<Self>, branch: Projection<Self>) -> Matrix<Self>;

    /// `residual + branch`, and the [`Self::rms_norm`] of that.
    fn add_and_norm(
        residual: Matrix<Self>,
        branch: Projection<Self>,
        norm: &Norm<Self>,
    ) -> [Matrix<Self>; 2];

    fn rms_norm_backward(grad: Matrix<Self>, x: Matrix<Self>, norm: &Norm<Self>) -> Matrix<Self>;

    /// `qkv` has each token's queries, keys and values in one row. The values pass unchanged.
    fn rotate(qkv: Projection<Self>, rotary: &Rotary<Self>, batch: &Self::Batch) -> Matrix<Self>;

    /// The forward's input is needed only if there are norms.
    fn rotate_backward(
        grad: Matrix<Self>,
        qkv: Option<Matrix<Self>>,
        rotary: &Rotary<Self>,
        batch: &Self::Batch,
    ) -> Matrix<Self>;

    /// `nonlinearity(gate) * up`, where those are the two halves of each row.
    fn gated(gate_up: Projection<Self>, nonlinearity: Nonlinearity) -> Matrix<Self>;

    fn gated_backward(
        grad: Matrix<Self>,
        gate_up: Matrix<Self>,
        nonlinearity: Nonlinearity,
    ) -> Matrix<Self>;

    /// Causal attention within a packed batch, after [`Self::rotate`].
    fn attention(
        qkv: Matrix<Self>,
        attention: &Attention<Self>,
        batch: &Self::Batch,
    ) -> (Matrix<Self>, Self::Attended);

    fn attention_backward(
        grad: Matrix<Self>,
        qkv: Matrix<Self>,
        attended: &Self::Attended,
        attention: &Attention<Self>,
        batch: &Self::Batch,
    ) -> Matrix<Self>;

    /// What the sinks take of each softmax, `[rows, query heads]` in f32.
    fn sink_shares(
        qkv: Matrix<Self>,
        attended: &Self::Attended,
        attention: &Attention<Self>,
        batch: &Self::Batch,
    ) -> Matrix<Self>;

    fn kv_cache(heads: Heads, pages: usize, device: &Self::Device) -> Self::KvCache;

    /// Lets the device use the memory of `pages` for other things, until they are written again.
    fn discard_pages(_cache: &mut Self::KvCache, _pages: &[usize]) {}

    /// Does as [`Self::rotate`], appends the keys and values to the cache, and attends over it.
    fn paged_attention(
        qkv: Projection<Self>,
        rotary: &Rotary<Self>,
        attention: &Attention<Self>,
        cache: &mut Self::KvCache,
        batch: &Self::Batch,
    ) -> Matrix<Self>;

    /// Chooses each row's experts, unless a packed batch names them. Also returns each one's share,
    /// `[rows, chosen]` in f32.
    fn route(
        logits: Projection<Self>,
        router: Router,
        batch: &Self::Batch,
    ) -> (Self::Choices, Matrix<Self>);

    /// From the gradient of the shares.
    fn route_backward(
        grad: Matrix<Self>,
        logits: Matrix<Self>,
        router: Router,
        choices: &Self::Choices,
    ) -> Matrix<Self>;

    /// What [`Self::route`] has chosen for a paged batch. Empty if the model has no experts.
    fn routes_taken(batch: &Self::Batch) -> Vec<u16>;

    /// As [`Self::linear`], with each pair's own expert. `x` has a row for each pair, or one for all
    /// of a token's. No other expert's weights are read.
    fn expert_linear(
        x: Matrix<Self>,
        experts: &Self::Experts,
        choices: &Self::Choices,
        update: Option<&Update<Self>>,
    ) -> (Matrix<Self>, Option<Matrix<Self>>);

    /// As [`Self::linear_backward`]. The result has a row for each pair.
    fn expert_linear_backward(
        grad: Matrix<Self>,
        experts: &Self::Experts,
        choices: &Self::Choices,
        update: Option<(&Update<Self>, [Matrix<Self>; 2])>,
    ) -> Matrix<Self>;

    /// The sum of each token's pairs, each times its share.
    fn mix(pairs: Matrix<Self>, shares: Matrix<Self>) -> Matrix<Self>;

    /// The gradients of both.
    fn mix_backward(
        grad: Matrix<Self>,
        pairs: Matrix<Self>,
        shares: Matrix<Self>,
    ) -> [Matrix<Self>; 2];

    /// A recurrent layer within a packed batch, in chunks. Gives each row's value heads.
    fn recur(
        qkv: Matrix<Self>,
        gates: Matrix<Self>,
        layer: &Recurrence<Self>,
        batch: &Self::Batch,
    ) -> Matrix<Self>;

    /// The states are computed again.
    fn recur_backward(
        grad: Matrix<Self>,
        qkv: Matrix<Self>,
        gates: Matrix<Self>,
        layer: &Recurrence<Self>,
        batch: &Self::Batch,
        wants_taps: bool,
    ) -> RecurrentSlopes<Self>;

    fn states(heads: RecurrentHeads, slots: usize, device: &Self::Device) -> Self::States;

    /// The same layer over a paged batch. It goes token by token, so that a result does not depend
    /// on where a sequence was cut.
    fn carried_recur(
        qkv: Projection<Self>,
        gates: Projection<Self>,
        layer: &Recurrence<Self>,
        states: &mut Self::States,
        batch: &Self::Batch,
    ) -> Matrix<Self>;

    /// Head, log-softmax and gather, for one target per row of `hidden`.
    fn score(
        hidden: Matrix<Self>,
        head: &Self::Frozen,
        targets: &[Target],
        derivatives: Derivatives,
    ) -> Scores<Self>;

    /// Head, softmax and one draw per row of `hidden`.
    fn sample(hidden: Matrix<Self>, head: &Self::Frozen, draws: &[Draw]) -> Vec<Drawn>;

    /// A whole step of sampling: `forward` takes a paged batch to the hidden states of its outputs,
    /// and each of those gets one draw. With no draws, the step only fills the caches. It gives up
    /// idle memory if it needs any.
    ///
    /// A device may record what `forward` does, and repeat that for later batches. So with the same
    /// `replays` it must always do the same operations, on the same weights, adapter, table of
    /// angles and caches. It may also run more than once for a step.
    fn decode(
        _replays: &mut Self::Replays,
        rows: Rows,
        head: &Self::Frozen,
        draws: &[Draw],
        device: &Self::Device,
        forward: &mut (dyn FnMut(&Self::Batch) -> Matrix<Self> + Send),
    ) -> Decoded {
        let batch = Self::paged_batch(rows, device);
        let hidden = forward(&batch);
        let drawn = if draws.is_empty() { Vec::new() } else { Self::sample(hidden, head, draws) };
        Decoded { drawn, routes: Self::routes_taken(&batch) }
    }
}

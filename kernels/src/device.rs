//! The contract between models and devices.

use std::fmt::Debug;
use std::sync::Arc;

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

use crate::Layout;

/// A two-dimensional tensor; activations have one row per token.
pub type Matrix<B> = Tensor<B, 2>;

/// The most rows whose logits a GPU holds at once. It is a power of two, so that few products are tuned.
pub fn gpu_logit_rows(vocab: usize) -> usize {
    const MOST_BYTES: usize = 640 << 20;
    1 << (MOST_BYTES / (vocab * size_of::<f32>())).clamp(1, 4096).ilog2()
}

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
pub fn read<B: Backend, const D: usize>(tensor: Tensor<B, D>) -> Vec<f32> {
    let (device, data) = (tensor.device(), tensor.try_into_data());
    let data = B::sync(&device).and(data).unwrap_or_else(|error| device_failed(&error));
    data.convert::<f32>().into_vec().expect("the data was converted to f32")
}

/// A low-rank update: `scale * x · a · b`.
#[derive(Clone, Debug)]
pub struct Lora<B: Backend> {
    /// `[inputs, rank]`
    pub a: Matrix<B>,
    /// `[rank, outputs]`
    pub b: Matrix<B>,
    pub scale: f32,
}

/// Gradients of a linear layer: for its input, and for `a` and `b` when it has an update.
pub struct LinearGrads<B: Backend> {
    pub input: Matrix<B>,
    pub lora: Option<[Matrix<B>; 2]>,
}

/// The rotary angles of a batch, each `[tokens, head_dim / 2]`.
#[derive(Clone, Debug)]
pub struct Rotation<B: Backend> {
    pub cos: Matrix<B>,
    pub sin: Matrix<B>,
}

/// The shape of grouped-query attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub query: usize,
    pub key_value: usize,
    pub dim: usize,
}

/// A token to score, and the distribution to score it under.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub token: u32,
    pub temperature: f32,
    /// The sorted set that the token was drawn from; `None` is the whole vocabulary.
    pub allowed: Option<Arc<[u32]>>,
}

/// Which scores will be differentiated. Each costs one more product with the head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Derivatives {
    None,
    Logprob,
    LogprobAndEntropy,
}

/// The head's output. Derivatives are taken while the logits are at hand, so the backward pass
/// neither keeps nor recomputes them.
pub struct Scores<B: Backend> {
    /// `[targets, 2]`: log-probability and entropy. These and the derivatives are f32.
    pub values: Matrix<B>,
    /// Each requested column's derivative by its own hidden row, `[targets, hidden]`.
    pub derivatives: Vec<Matrix<B>>,
}

/// Limits a draw to the likeliest tokens: first top-k, then top-p over what is left.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cut {
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    /// No more are kept, whatever their probability.
    pub max_kept: usize,
}

impl Cut {
    /// The most tokens that can survive.
    pub(crate) fn limit(self) -> usize {
        self.top_k.unwrap_or(usize::MAX).min(self.max_kept).max(1)
    }
}

/// How to sample one token.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Draw {
    /// 0 is greedy, and reports the log-probability at temperature 1.
    pub temperature: f32,
    pub cut: Option<Cut>,
    /// Sorted; `None` is the whole vocabulary.
    pub allowed: Option<Arc<[u32]>>,
    /// The random number, in `[0, 1)`.
    pub uniform: f64,
    /// Take this token, which must be allowed, instead of drawing one.
    pub forced: Option<u32>,
    /// Also report a [`Ranking`] with this many tokens.
    pub ranks: Option<usize>,
}

/// A sampled token. Its log-probability is NaN when the logits were not finite.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Drawn {
    pub token: u32,
    pub logprob: f32,
    /// The sorted survivors of a top-k or top-p cut, over which `logprob` is normalised.
    pub kept: Option<Vec<u32>>,
    pub ranking: Option<Ranking>,
}

/// Log-probabilities as they were before any cut.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ranking {
    /// Of the drawn token.
    pub logprob: f32,
    /// The likeliest tokens, best first.
    pub best: Vec<(u32, f32)>,
}

/// The fused operations of one device. `grad` is always the gradient of the forward's output.
pub trait Kernels: Backend {
    /// A weight matrix that is never trained, in the device's own format.
    type Frozen: Clone + Send + Sync + Debug + 'static;
    /// One layer's keys and values, in pages of [`crate::PAGE_TOKENS`] slots.
    type KvCache: Send + 'static;

    /// What attention's backward pass needs from its forward pass, besides the inputs.
    type Attended: Send + Sync + 'static;

    /// The size of one activation.
    fn element_bytes() -> usize {
        size_of::<f32>()
    }

    /// The size of one number in the KV cache, and the most that a weight takes.
    fn stored_bytes() -> usize {
        Self::element_bytes()
    }

    /// In the type of activations, which [`Lora`] matrices must have too. Their gradients are f32.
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

    /// `weight` is row-major `[outputs, inputs]`.
    fn freeze(
        weight: &[f32],
        shape: [usize; 2],
        bias: Option<Vec<f32>>,
        device: &Self::Device,
    ) -> Self::Frozen;

    /// The same, where `next` gives as many more of the values as it is asked for. A device with
    /// memory of its own asks for a few at a time.
    fn freeze_from<Error>(
        mut next: impl FnMut(usize) -> Result<Vec<f32>, Error>,
        shape: [usize; 2],
        bias: Option<Vec<f32>>,
        device: &Self::Device,
    ) -> Result<Self::Frozen, Error> {
        Ok(Self::freeze(&next(shape[0] * shape[1])?, shape, bias, device))
    }

    /// The rows of `table` that `ids` name.
    fn embed(table: &Self::Frozen, ids: &[u32]) -> Matrix<Self>;

    /// The same of an activation.
    fn select_rows(x: Matrix<Self>, rows: &[u32]) -> Matrix<Self> {
        let rows = Tensor::from_ints(rows, &x.device());
        x.select(0, rows)
    }

    /// Returns the output and, with an update, what its backward pass needs of `x · a`.
    fn linear(
        x: Matrix<Self>,
        weight: &Self::Frozen,
        lora: Option<&Lora<Self>>,
    ) -> (Matrix<Self>, Option<Matrix<Self>>);

    /// With an update, `lora` also holds the forward's input and its second result.
    fn linear_backward(
        grad: Matrix<Self>,
        weight: &Self::Frozen,
        lora: Option<(&Lora<Self>, Matrix<Self>, Matrix<Self>)>,
    ) -> LinearGrads<Self>;

    /// Normalises each run of `weight`'s length: a whole row, or each head of it.
    fn rms_norm(x: Matrix<Self>, weight: Tensor<Self, 1>, epsilon: f32) -> Matrix<Self>;

    fn rms_norm_backward(
        grad: Matrix<Self>,
        x: Matrix<Self>,
        weight: Tensor<Self, 1>,
        epsilon: f32,
    ) -> Matrix<Self>;

    /// Rotates each head's two halves against each other.
    fn rope(x: Matrix<Self>, rotation: &Rotation<Self>) -> Matrix<Self>;

    fn rope_backward(grad: Matrix<Self>, rotation: &Rotation<Self>) -> Matrix<Self>;

    /// `silu(gate) * up`
    fn swiglu(gate: Matrix<Self>, up: Matrix<Self>) -> Matrix<Self>;

    fn swiglu_backward(
        grad: Matrix<Self>,
        gate: Matrix<Self>,
        up: Matrix<Self>,
    ) -> [Matrix<Self>; 2];

    /// Causal attention within a packed batch, whose slots are its own rows. Its runs have to be
    /// a depth-first walk of their tree.
    fn attention(
        qkv: [Matrix<Self>; 3],
        heads: Heads,
        layout: &Layout,
    ) -> (Matrix<Self>, Self::Attended);

    fn attention_backward(
        grad: Matrix<Self>,
        qkv: [Matrix<Self>; 3],
        attended: &Self::Attended,
        heads: Heads,
        layout: &Layout,
    ) -> [Matrix<Self>; 3];

    fn kv_cache(heads: Heads, pages: usize, device: &Self::Device) -> Self::KvCache;

    /// Lets the device use the memory of `pages` for other things, until they are written again.
    fn discard_pages(_cache: &mut Self::KvCache, _pages: &[usize]) {}

    /// Appends the batch's keys and values to the cache, then attends over it.
    fn paged_attention(
        qkv: [Matrix<Self>; 3],
        cache: &mut Self::KvCache,
        layout: &Layout,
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
}

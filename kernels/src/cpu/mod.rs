//! The CPU implementation: vector instructions chosen at run time, and one pool of threads.
//!
//! Every sum has a fixed order, so a token's results depend neither on the rest of its batch nor
//! on the number of threads.
#![expect(unsafe_code, reason = "inner loops, and outputs that threads fill together")]

mod adamw;
mod adapter;
mod attention;
mod backend;
mod batch;
mod bf16;
mod buffer;
mod codes;
mod dense;
mod experts;
mod gemm;
mod gradients;
mod head;
mod kv_cache;
mod linear;
mod panels;
mod peak;
mod pool;
mod recurrent;
mod rotary;
mod routing;
mod rowwise;
mod sampling;
mod sheet;
mod simd;
mod softmax;
mod stored;
mod transpose;

use std::sync::atomic::{AtomicBool, Ordering};

pub use head::LOGIT_ROWS;
pub use peak::{peak_bytes_per_second, peak_flops_per_second};
use simd::Isa;

/// The CPU back end.
pub type Cpu = burn::backend::Flex;

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error("this processor has no instruction set called `{name}`; choose from: {available}")]
    UnknownInstructions { name: String, available: String },
    #[error("cannot start the compute threads ({0}); ask for fewer")]
    Threads(#[from] rayon::ThreadPoolBuildError),
}

/// Chooses the instruction set and the number of threads; by default the best and all cores.
/// Call it once, before any kernel runs.
pub fn configure(instructions: Option<&str>, threads: Option<usize>) -> Result<(), SetupError> {
    if let Some(name) = instructions {
        Isa::named(name)
            .ok_or_else(|| SetupError::UnknownInstructions {
                name: name.to_owned(),
                available: available_instructions().join(", "),
            })?
            .choose();
    }
    rayon::ThreadPoolBuilder::new()
        .num_threads(threads.unwrap_or(0))
        .thread_name(|index| format!("compute-{index}"))
        // A whole forward or backward pass runs on one of these threads.
        .stack_size(16 << 20)
        .build_global()?;
    Ok(())
}

static BF16: AtomicBool = AtomicBool::new(false);

/// Keeps weights and the KV cache in bf16, and multiplies in it where the processor can. Sums stay
/// in f32. Call it before any weights are frozen.
pub fn use_bf16() {
    BF16.store(true, Ordering::Relaxed);
}

/// Whether [`use_bf16`] was called.
pub fn is_bf16() -> bool {
    BF16.load(Ordering::Relaxed)
}

/// The instruction sets that this processor has, fastest first.
pub fn available_instructions() -> Vec<&'static str> {
    Isa::available().map(Isa::name).collect()
}

/// The instruction set in use.
pub fn instructions() -> &'static str {
    Isa::current().name()
}

/// The number of compute threads.
pub fn threads() -> usize {
    rayon::current_num_threads()
}

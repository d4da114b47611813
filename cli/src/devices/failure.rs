//! What the user is told when a GPU fails.

use std::sync::Once;

use rollcage_kernels::{DEVICE_FAILURE, gpu};

/// How CubeCL, CUDA and wgpu each say that memory ran out.
const NO_MEMORY: [&str; 4] = ["BufferTooBig", "can't allocate", "OUT_OF_MEMORY", "Out of Memory"];

/// CubeCL panics on its own thread when memory runs out, and would then go on with zeros.
pub(super) fn report_device_failures() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let other = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if gpu::is_trying() {
                return;
            }
            let message = panic.payload_as_str().unwrap_or_default();
            let is_device_thread =
                std::thread::current().name().is_some_and(|name| name.starts_with("DS"));
            if !is_device_thread && !message.starts_with(DEVICE_FAILURE) {
                return other(panic);
            }
            eprintln!("error: {}", explain(message));
            std::process::exit(1);
        }));
    });
}

fn explain(message: &str) -> String {
    let resumes = "A run resumes from its last checkpoint.";
    if NO_MEMORY.iter().any(|sign| message.contains(sign)) {
        return format!(
            "the device's memory ran out; if another program has taken some, stop it or lower \
             --memory-share, and else lower train.micro_batch_tokens or worker.kv_cache_mib. {resumes}"
        );
    }
    let cause = message.trim_start_matches(DEVICE_FAILURE).trim_start_matches(": ");
    let cause = Vec::from_iter(cause.split_whitespace()).join(" ");
    format!("{DEVICE_FAILURE}: {cause:.600}; check it with `rollcage doctor`. {resumes}")
}

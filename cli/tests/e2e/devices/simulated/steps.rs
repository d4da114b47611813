//! What the host asks of the driver in one step, with an adapter on every linear layer.

use super::*;

/// Of Qwen3-0.6B.
const LAYERS: usize = 28;

/// Runs `rollcage bench` on an H100 that skips its kernels.
fn bench(workspace: &Workspace, variables: &[(&str, &str)], words: &[&str]) -> Process {
    let trace = workspace.path("trace");
    let own = [DRY, ("CUDASIM_TRACE", trace.to_str().unwrap())];
    let words = [&[ROLLCAGE, "bench", "--device=cuda"], words].concat();
    on_card(workspace, H100, &[&own, variables].concat(), &words)
}

fn count(workspace: &Workspace, event: &str) -> u64 {
    counts(workspace, event).iter().sum()
}

/// The kernels that `ptxas` could not keep in registers.
fn spilling(workspace: &Workspace) -> Vec<String> {
    let statistics = statistics(workspace);
    let kernels = statistics.lines().skip_while(|line| !line.ends_with(" kernel")).skip(1);
    let kernels = Vec::from_iter(kernels.map(|line| Vec::from_iter(line.split_whitespace())));
    assert!(kernels.len() > 10 && kernels.iter().all(|words| words[3] != "0"), "{statistics}");
    kernels.iter().filter(|words| words[4] != "0").map(|words| words[5].to_owned()).collect()
}

/// The blocks of a launch, which its line of the trace gives as `(x, y, z)`.
fn blocks(line: &str) -> usize {
    let grid = line.split(['(', ')']).nth(1).unwrap();
    grid.split(", ").map(|side| side.parse::<usize>().unwrap()).product()
}

/// The kernels in a decode step of 64 replies, which has to be one upload, one graph and one wait.
fn decode_step(workspace: &Workspace, more: &[&str]) -> Vec<String> {
    let words = [&["decode", "--with-adapter", "--set=train.steps=2"], more].concat();
    bench(workspace, &[], &words).succeeds();
    let trace = fs::read_to_string(workspace.path("trace")).unwrap();
    let steps = Vec::from_iter(trace.split("\ngraph-launch "));
    // From its launch to the next one's.
    let step = steps[steps.len() - 2].lines().skip(1).map(str::to_owned);
    let (kernels, calls): (Vec<_>, Vec<_>) =
        step.partition(|line| line.starts_with("graph-kernel "));
    let calls = Vec::from_iter(calls.iter().map(|line| line.split(' ').next().unwrap()));
    assert_eq!(calls, ["download", "sync", "upload", "launch"], "{more:?}");
    kernels
}

#[test]
fn experts_recurrent_layers_and_nf4_decode_in_one_graph_too() {
    for more in [
        ["--shape=Granite-1B-A400M", "--set=lora.experts=true"],
        ["--shape=Qwen3.5-0.8B", "--set=model.quantize=nf4"],
    ] {
        let workspace = Workspace::new();
        println!("{more:?}: {} kernels", decode_step(&workspace, &more).len());
        assert_eq!(spilling(&workspace), [""; 0]);
    }
}

#[test]
fn a_decode_step_is_one_upload_one_graph_and_one_wait() {
    let workspace = Workspace::new();
    let kernels = decode_step(&workspace, &["--shape=Qwen3-0.6B"]);
    assert!(kernels.len() <= 12 * LAYERS, "{}", kernels.len());
    let products = kernels.iter().filter(|line| line.contains("few_rows_kernel"));
    let blocks = Vec::from_iter(products.map(|line| blocks(line)));
    assert_eq!(blocks.len(), 4 * LAYERS + 1);
    assert!(blocks.iter().all(|&blocks| blocks >= 100), "{blocks:?}");
    assert_eq!(spilling(&workspace), [""; 0]);
}

#[test]
fn a_new_adapter_needs_no_new_capture() {
    let workspace = Workspace::new();
    // One group of 8 replies a step, so that every decode step is in the same bucket.
    let words = ["reason", "--shape=tiny", "--set=train.steps=4", "--set=train.batch_size=8"];
    bench(&workspace, &[], &words).succeeds();
    assert_eq!(count(&workspace, "capture"), 1);
    assert_eq!(count(&workspace, "graph-launch"), 4 * 127 - 1);
}

#[test]
fn a_micro_batch_and_its_update_take_few_launches_uploads_and_waits() {
    let [two, three] = ["--set=train.steps=2", "--set=train.steps=3"].map(|steps| {
        let workspace = Workspace::new();
        // The tuner's choices are kept, so each run has a cache of its own, and checks as many.
        let cache = format!("XDG_CACHE_HOME={}", workspace.path("cache").display());
        let words = ["env", &cache, ROLLCAGE, "bench", "long", "--shape=Qwen3-0.6B", steps];
        on_card(&workspace, H100, &[DRY], &words).succeeds();
        assert_eq!(spilling(&workspace), [""; 0]);
        ["launch", "upload", "sync"].map(|event| count(&workspace, event))
    });
    let [launches, uploads, waits] = std::array::from_fn(|event| three[event] - two[event]);
    println!("{launches} launches, {uploads} uploads and {waits} waits");
    assert!(launches <= 1500 && uploads <= 10 && waits <= 4, "{two:?}, then {three:?}");
}

const SMALL_PASS: [&str; 5] = [
    "long",
    "--shape=SmolLM2-135M",
    "--set=train.steps=2",
    "--set=train.micro_batch_tokens=256",
    "--set=lora.target_modules=['down_proj']",
];

#[test]
fn products_take_cublaslt_unless_it_is_missing_or_another_kernel_is_pinned() {
    let workspace = Workspace::new();
    bench(&workspace, &[], &SMALL_PASS).succeeds();
    assert!(count(&workspace, "cublaslt") > 500);

    let workspace = Workspace::new();
    bench(&workspace, &[("ROLLCAGE_PRODUCT", "naive")], &SMALL_PASS).succeeds();
    assert_eq!(count(&workspace, "cublaslt"), 0);

    let workspace = Workspace::new();
    let pinned_but_missing = [("ROLLCAGE_PRODUCT", "cublaslt"), ("CUDASIM_CUBLASLT", "0")];
    let refused = bench(&workspace, &pinned_but_missing, &SMALL_PASS);
    let said = refused.fails_with(&["does not have the product `cublaslt`"]).stderr();
    assert!(said.contains("there is no cuBLASLt") && said.contains("nvidia-cublas"), "{said}");
}

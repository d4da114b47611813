//! Every kernel against its reference, and faults that the checks have to find.

use serde_json::Value;

use super::*;
use crate::devices::gpu::{GPU_CHECK, findings};

const PRODUCTS: [&str; 6] = ["simple", "ordered", "double", "wmma", "unit", "naive"];
const TMA_PRODUCTS: [&str; 2] = ["simple-tma", "specialized-tma"];

/// The operations of the doctor's checks that have this outcome.
fn operations(doctor: &Value, passed: bool) -> Vec<String> {
    let checks = doctor["kernels"].as_array().unwrap().iter();
    checks.filter(|check| check["ok"] == passed).map(|check| parse(&check["operation"])).collect()
}

fn the_gpu_check_passes(card: &str, threads: &str, products: &[&str]) {
    let workspace = Workspace::new();
    let words = ["python3", GPU_CHECK, ROLLCAGE, "--small", "--seconds", "3000"];
    let mut check = on_card(&workspace, card, &[("ROLLCAGE_THREADS", threads)], &words);
    assert!(check.exit().success(), "{}{}", check.stdout(), check.stderr());
    assert!(!check.stdout().contains("tokens/s"), "{}", check.stdout());

    let found = findings(&workspace);
    let passed = operations(&found["doctor"], true);
    assert_eq!(passed.len(), 2 * 8 + 1 + products.len(), "{passed:?}");
    assert!(
        products.iter().all(|name| passed.contains(&format!("product `{name}`"))),
        "{passed:?}"
    );
    assert!(counts(&workspace, "refusal").is_empty() && counts(&workspace, "fault").is_empty());

    // After the doctor, each workload is a process.
    let ours =
        ["judge", "reason", "long", "memory"].map(|part| parse::<u64>(&found[part]["launches"]));
    assert_eq!(counts(&workspace, "launch")[1..], ours);
}

#[test]
fn the_gpu_check_passes_on_an_a100() {
    the_gpu_check_passes(A100, "1", &PRODUCTS);
}

#[test]
fn the_gpu_check_passes_on_an_h100() {
    the_gpu_check_passes(H100, "2", &[&PRODUCTS[..], &TMA_PRODUCTS].concat());
}

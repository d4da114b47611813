//! Every kernel against its reference, and faults that the checks have to find.

use rollcage_kernels::PRODUCTS;
use serde_json::Value;

use super::*;
use crate::devices::gpu::{GPU_CHECK, findings};

/// The operations of the doctor's checks that have this outcome.
fn operations(doctor: &Value, passed: bool) -> Vec<String> {
    let checks = doctor["kernels"].as_array().unwrap().iter();
    checks.filter(|check| check["ok"] == passed).map(|check| parse(&check["operation"])).collect()
}

fn the_gpu_check_passes(card: &str, threads: &str) {
    let workspace = Workspace::new();
    let words = ["python3", GPU_CHECK, ROLLCAGE, "--small", "--seconds", "3000"];
    let mut check = on_card(&workspace, card, &[("ROLLCAGE_THREADS", threads)], &words);
    assert!(check.exit().success(), "{}{}", check.stdout(), check.stderr());
    assert!(!check.stdout().contains("tokens/s"), "{}", check.stdout());

    let found = findings(&workspace);
    let passed = operations(&found["doctor"], true);
    assert_eq!(passed.len(), 2 * 19 + 1 + PRODUCTS.len(), "{passed:?}");
    assert!(
        PRODUCTS.iter().all(|name| passed.contains(&format!("product `{name}`"))),
        "{passed:?}"
    );
    assert!(counts(&workspace, "refusal").is_empty() && counts(&workspace, "fault").is_empty());

    // After the doctor, each workload is a process.
    let ours = ["judge", "reason", "long", "decode", "memory"]
        .map(|part| parse::<u64>(&found[part]["launches"]));
    assert_eq!(counts(&workspace, "launch")[1..], ours);
}

#[test]
#[ignore = "takes minutes; bench/long-tests runs it"]
fn the_gpu_check_passes_on_an_a100() {
    the_gpu_check_passes(A100, "1");
}

#[test]
fn the_gpu_check_passes_on_an_h100() {
    the_gpu_check_passes(H100, "2");
}

#[test]
#[ignore = "takes minutes; bench/long-tests runs it"]
fn wrong_products_and_wrong_attention_fail_the_doctor_and_the_tuner_passes_the_products_over() {
    // Both take the first half of a fragment for its second. In attention, only the backward pass does.
    let wrong_index = r#""r"(reg_b_1)|"r"(reg_b_0)"#;
    let faults = format!("matmul_entry|{wrong_index}\nkey_gradient_kernel|{wrong_index}");
    let workspace = Workspace::new();
    let words = [ROLLCAGE, "doctor", "--device=cuda", "--json"];
    let planted = [("CUDASIM_PLANT", &faults[..]), ("CUDASIM_CUBLASLT", "wrong")];
    let doctor = on_card(&workspace, A100, &planted, &words).fails_with(&["a check failed"]);
    let failed = operations(&serde_json::from_str(&doctor.stdout()).unwrap(), false);
    for operation in ["packed attention", "product `simple`", "product `cublaslt`"] {
        assert!(failed.contains(&operation.into()), "{failed:?}");
    }
    for name in ["simple", "cublaslt"] {
        let warning = format!("the product `{name}` gives wrong results, and is passed over");
        assert_eq!(doctor.stderr().matches(&warning).count(), 1, "{}", doctor.stderr());
    }
    assert!(!failed.contains(&"large products".into()), "{failed:?}");
}

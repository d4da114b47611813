//! The Helm chart and `deploy/`. Their tests are in `tests/deployment`, in Python.
#![cfg(target_os = "linux")]

use std::path::Path;
use std::process::Command;

#[test]
fn the_chart_the_compose_file_and_the_alerts_work() {
    let binaries = Path::new(env!("CARGO_BIN_EXE_rollcage")).parent().unwrap();
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/deployment/run");
    let done = Command::new(script).env("TEST_BINARIES", binaries).output().unwrap();
    let said = [done.stdout, done.stderr].concat();
    assert!(done.status.success(), "{}", String::from_utf8_lossy(&said));
}

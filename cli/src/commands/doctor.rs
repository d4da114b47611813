//! `rollcage doctor`.

use std::env::consts::{ARCH, OS};

use anyhow::{Result, ensure};
use rollcage_kernels::check::{self, TOLERANCE};
use rollcage_kernels::cpu;
use serde_json::json;

use crate::machine;
use crate::terminal::Terminal;

pub(crate) async fn doctor(_args: crate::args::Doctor, terminal: &Terminal) -> Result<()> {
    let (simd, available, threads) =
        (cpu::instructions(), cpu::available_instructions(), cpu::threads());
    let (memory, checks) = (machine::total_memory(), check::cpu_kernels());
    let mut text = format!(
        "device: cpu ({OS}, {ARCH}), {threads} threads, {}\nvector instructions: {simd} (available: {})\n",
        memory.map_or("memory unknown".into(), |bytes| format!(
            "{:.1} GB of memory",
            bytes as f64 / 1e9
        )),
        available.join(", ")
    );
    for check in &checks {
        let verdict = if check.passed() { "ok" } else { "FAILED" };
        text += &format!("  {verdict:<6} {:<22} error {:.1e}\n", check.operation, check.error);
    }
    let passed = checks.iter().all(check::Check::passed);
    let kernels = checks.iter().map(
        |check| json!({"operation": check.operation, "error": check.error, "ok": check.passed()}),
    );
    terminal.say(
        format!("{text}errors are against plain burn operations, and may be up to {TOLERANCE:.0e}"),
        json!({
            "ok": passed,
            "device": "cpu",
            "os": OS,
            "arch": ARCH,
            "threads": threads,
            "memory_bytes": memory,
            "simd": simd,
            "simd_available": available,
            "kernels": Vec::from_iter(kernels),
        }),
    );
    ensure!(
        passed,
        "a kernel is wrong with {simd}; please report it, and choose another --simd meanwhile"
    );
    Ok(())
}

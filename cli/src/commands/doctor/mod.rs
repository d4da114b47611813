//! `rollcage doctor`: every kernel against its reference, and then a tiny model's whole loop.

mod lesson;

use std::env::consts::{ARCH, OS};

use anyhow::{Result, ensure};
use rollcage_kernels::check::{self, Check};
use rollcage_kernels::cpu;
use serde_json::json;
use tokio::task::block_in_place;

use self::lesson::Lesson;
use crate::devices::{Place, on};
use crate::terminal::Terminal;
use crate::{args, machine};

fn verdict(passed: bool) -> &'static str {
    if passed { "ok    " } else { "FAILED" }
}

pub(crate) async fn doctor(args: args::Doctor, terminal: &Terminal) -> Result<()> {
    let (place, available) = (Place::open(args.device)?, cpu::available_instructions());
    let mut text = format!(
        "device: {place}, on {OS} {ARCH}\nthe CPU's vector instructions: {}\n",
        available.join(", ")
    );
    text.extend(place.compiler().map(|compiler| format!("kernels are compiled by {compiler}\n")));
    let mut checks = Vec::<Check>::new();
    let mut report = |check: Check| {
        let Check { operation, mode, error, tolerance } = &check;
        if checks.last().is_none_or(|last| last.mode != *mode) {
            tracing::info!("checking the kernels: {mode}");
            text += &format!(
                "{mode}: errors against plain burn operations, of at most {tolerance:.1e}\n"
            );
        }
        text += &format!("  {} {operation:<26} {error:.1e}\n", verdict(check.passed()));
        checks.push(check);
    };
    block_in_place(|| on!(place, |K, device| check::kernels::<K>(device, &mut report)));

    let lesson = Lesson::give(&place, terminal).await.map_err(|error| format!("{error:#}"));
    let has_learned = lesson.as_ref().is_ok_and(Lesson::passed);
    text += &format!("the whole loop, on a tiny model\n  {} ", verdict(has_learned));
    text += &lesson.as_ref().map_or_else(String::clone, Lesson::to_string);
    let passed = has_learned && checks.iter().all(Check::passed);
    let kernels = checks.iter().map(|check| {
        let Check { operation, mode, error, tolerance } = check;
        json!({"operation": operation, "mode": mode, "error": error, "tolerance": tolerance, "ok": check.passed()})
    });
    terminal.say(
        text,
        json!({
            "ok": passed,
            "device": place.device,
            "name": place.name,
            "compiler": place.compiler(),
            "os": OS,
            "arch": ARCH,
            "threads": cpu::threads(),
            "memory_bytes": machine::total_memory(),
            "simd": cpu::instructions(),
            "simd_available": available,
            "kernels": Vec::from_iter(kernels),
            "loop": lesson.map_or_else(|error| json!({"error": error}), |lesson| json!(lesson)),
        }),
    );
    ensure!(
        passed,
        "a check failed on {place}; please report it, and choose another device or --simd meanwhile"
    );
    Ok(())
}

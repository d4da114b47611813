//! `rollcage doctor`: every kernel against its reference, and then a tiny model's whole loop.

mod lesson;

use std::env::consts::{ARCH, OS};

use anyhow::{Result, ensure};
use rollcage_kernels::check::{self, Check};
use rollcage_kernels::{Kernels, cpu};
use rollcage_telemetry::memory;
use serde_json::json;
use tokio::runtime::Handle;
use tokio::task::block_in_place;

use self::lesson::Lesson;
use crate::args;
use crate::devices::{Place, on};
use crate::terminal::Terminal;

fn verdict(passed: bool) -> &'static str {
    if passed { "ok    " } else { "FAILED" }
}

/// A lesson for each width of number that the device can compute in, by its bits. The usual is first.
fn lessons<K: Kernels>(
    place: &Place,
    device: &K::Device,
    terminal: &Terminal,
) -> Vec<(usize, Result<Lesson, String>)> {
    let mut lessons = Vec::<(usize, _)>::new();
    K::in_each_mode(device, &mut |_| {
        let bits = 8 * K::stored_bytes();
        if lessons.iter().all(|(other, _)| *other != bits) {
            let lesson =
                Handle::current().block_on(Lesson::give(place, K::stored_bytes(), terminal));
            lessons.push((bits, lesson.map_err(|error| format!("{error:#}"))));
        }
    });
    lessons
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
        text += &format!("  {} {operation:<28} {error:.1e}\n", verdict(check.passed()));
        checks.push(check);
    };
    block_in_place(|| on!(place, |K, device| check::kernels::<K>(device, &mut report)));

    let lessons = block_in_place(|| on!(place, |K, device| lessons::<K>(&place, device, terminal)));
    let has_learned = |lesson: &Result<Lesson, String>| lesson.as_ref().is_ok_and(Lesson::passed);
    text += "the whole loop, on a tiny model";
    for (bits, lesson) in &lessons {
        text += &format!("\n  {} in {bits} bits: ", verdict(has_learned(lesson)));
        text += &lesson.as_ref().map_or_else(String::clone, Lesson::to_string);
    }
    let loops = Vec::from_iter(lessons.iter().map(|(bits, lesson)| {
        let mut report =
            lesson.as_ref().map_or_else(|error| json!({"error": error}), |it| json!(it));
        report["bits"] = json!(bits);
        report
    }));
    let passed =
        lessons.iter().all(|(_, lesson)| has_learned(lesson)) && checks.iter().all(Check::passed);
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
            "memory_bytes": memory::total(),
            "simd": cpu::instructions(),
            "simd_available": available,
            "kernels": Vec::from_iter(kernels),
            "loop": loops[0],
            "other_loops": loops[1..],
        }),
    );
    ensure!(
        passed,
        "a check failed on {place}; please report it, and choose another device or --simd meanwhile"
    );
    Ok(())
}

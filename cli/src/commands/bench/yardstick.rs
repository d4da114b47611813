//! The most that a device can compute and read in a second.

use rollcage_kernels::{cpu, peak};
use rollcage_model::Device;
use serde::Serialize;
use tokio::task::block_in_place;

use crate::devices::{Place, on};

/// Part of a card's name, then NVIDIA's dense bf16 TFLOP/s and TB/s for it.
const CARDS: [(&str, f64, f64); 5] = [
    ("H100 80GB HBM3", 989.0, 3.35),
    ("H100 PCIe", 756.0, 2.0),
    ("H200;", 989.0, 4.8),
    ("A100-SXM4-80GB", 312.0, 2.039),
    ("A100-SXM4-40GB", 312.0, 1.555),
];

#[derive(Serialize)]
pub(super) struct Yardstick {
    pub(super) flops_per_second: f64,
    pub(super) bytes_per_second: f64,
    pub(super) source: &'static str,
}

impl Yardstick {
    pub(super) fn of(place: &Place) -> Self {
        if let Some((_, flops, bytes)) = CARDS.iter().find(|card| place.name.contains(card.0)) {
            let source = "the card's data sheet";
            return Self { flops_per_second: flops * 1e12, bytes_per_second: bytes * 1e12, source };
        }
        if place.device == Device::Cpu {
            return block_in_place(|| Self {
                flops_per_second: cpu::peak_flops_per_second(),
                bytes_per_second: cpu::peak_bytes_per_second(),
                source: "f32 multiply-adds on registers, as measured now",
            });
        }
        let (side, bytes) = match place.device {
            _ if place.is_software => (128, 1 << 20),
            Device::Cuda(_) => (8192, 1 << 28),
            _ => (1536, 96 << 20),
        };
        block_in_place(|| {
            on!(place, |K, device| Self {
                flops_per_second: peak::flops_per_second::<K>(side, device),
                bytes_per_second: peak::bytes_per_second::<K>(bytes, device),
                source: "our largest product, as measured now",
            })
        })
    }
}

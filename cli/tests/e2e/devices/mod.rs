//! Devices and memory plans.

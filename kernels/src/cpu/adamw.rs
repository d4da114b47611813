//! The optimizer's passes over flat vectors, on all threads.

use burn::tensor::Tensor;
use rayon::prelude::*;

use super::dense::Dense;
use super::simd::vectorize;
use super::{Cpu, rowwise};
use crate::{AdamW, Optimized};

const TASK_VALUES: usize = 1 << 15;
/// A sum in f32 that ran on for millions of terms would no longer be moved by small ones.
const RUN_VALUES: usize = 512;

pub(super) fn sum_of_squares(values: &[f32]) -> f64 {
    let of_task = |values: &[f32]| -> f64 {
        values.chunks(RUN_VALUES).map(|run| f64::from(rowwise::inner(run, run))).sum()
    };
    let sums: Vec<f64> = values.par_chunks(TASK_VALUES).map(of_task).collect();
    sums.iter().sum()
}

fn update(parameters: &mut [f32], [first, second]: [&mut [f32]; 2], gradient: &[f32], step: AdamW) {
    let len = parameters.len();
    let first = &mut first[..len];
    let second = &mut second[..len];
    let gradient = &gradient[..len];
    vectorize!(|_simd| {
        for i in 0..len {
            let slope = gradient[i] * step.clipping;
            first[i] += step.forgetting[0] * (slope - first[i]);
            second[i] += step.forgetting[1] * (slope * slope - second[i]);
            let spread = step.root_correction * second[i].sqrt() + step.epsilon;
            let old = parameters[i];
            let new = old - (step.decay * old + step.step_size * first[i] / spread);
            parameters[i] = if new.abs() <= f32::MAX { new } else { old };
        }
    })
}

pub(super) fn step(state: Optimized<Cpu>, gradient: Tensor<Cpu, 1>, step: AdamW) -> Optimized<Cpu> {
    let mut parameters = Dense::new(state.parameters);
    let mut moments = state.moments.map(Dense::new);
    let gradient = Dense::new(gradient);
    let [first, second] = moments.each_mut().map(|it| it.values_mut().par_chunks_mut(TASK_VALUES));
    let values = parameters.values_mut().par_chunks_mut(TASK_VALUES);
    let tasks = (values, first, second, gradient.values().par_chunks(TASK_VALUES)).into_par_iter();
    tasks.for_each(|(values, first, second, slopes)| update(values, [first, second], slopes, step));
    Optimized { parameters: parameters.into_tensor(), moments: moments.map(Dense::into_tensor) }
}

//! The norms and the rotation of queries and keys, a row at a time.

use super::dense::{Dense, map_rows};
use super::{Cpu, rowwise};
use crate::{Matrix, Norm, Rotary};

/// The weights and the epsilon of the queries' norm, the keys' and the values', as far as they have one.
fn norms(rotary: &Rotary<Cpu>) -> Vec<(Dense, f32)> {
    let Some([queries, keys]) = rotary.norms.clone() else { return Vec::new() };
    let values = Norm { weight: keys.weight.ones_like(), epsilon: keys.epsilon };
    let all = [queries, keys].into_iter().chain(rotary.normalizes_values.then_some(values));
    all.map(|Norm { weight, epsilon }| (Dense::new(weight), epsilon)).collect()
}

/// A function that rotates the queries and keys of a row, given its position and a direction.
fn turner(rotary: &Rotary<Cpu>) -> impl Fn(&mut [f32], usize, f32) + Sync {
    let cos = Dense::new(rotary.rotation.cos.clone());
    let sin = Dense::new(rotary.rotation.sin.clone());
    let query_offset = rotary.rotation.query_offset;
    let [queries, keys, _] = rotary.heads.columns();
    move |row, position, direction| {
        for (own, at) in [(&queries, position + query_offset), (&keys, position)] {
            rowwise::rope(&mut row[own.clone()], cos.view().row(at), sin.view().row(at), direction);
        }
    }
}

pub(super) fn forward(qkv: Matrix<Cpu>, rotary: &Rotary<Cpu>, positions: &[usize]) -> Matrix<Cpu> {
    let qkv = Dense::new(qkv);
    let norms = norms(rotary);
    let turn = turner(rotary);
    let rows = qkv.rows();
    map_rows(qkv.shape(), |row, out| {
        let x = rows(row);
        out.copy_from_slice(x);
        for (own, (weight, epsilon)) in rotary.heads.columns().into_iter().zip(&norms) {
            rowwise::rms_norm(&mut out[own.clone()], &x[own], weight.values(), *epsilon);
        }
        turn(out, positions[row], 1.0);
    })
}

pub(super) fn backward(
    grad: Matrix<Cpu>,
    qkv: Option<Matrix<Cpu>>,
    rotary: &Rotary<Cpu>,
    positions: &[usize],
) -> Matrix<Cpu> {
    let grad = Dense::new(grad);
    let qkv = qkv.map(Dense::new);
    let norms = norms(rotary);
    let turn = turner(rotary);
    let rows = grad.rows();
    map_rows(grad.shape(), |row, out| {
        out.copy_from_slice(rows(row));
        turn(out, positions[row], -1.0);
        let Some(qkv) = &qkv else { return };
        for (own, (weight, epsilon)) in rotary.heads.columns().into_iter().zip(&norms) {
            let out = &mut out[own.clone()];
            let turned_back = out.to_vec();
            let x = &qkv.view().row(row)[own];
            rowwise::rms_norm_backward(out, &turned_back, x, weight.values(), *epsilon);
        }
    })
}

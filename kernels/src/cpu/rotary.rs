//! The norms and the rotation of queries and keys, a row at a time.

use super::dense::{Dense, map_rows};
use super::{Cpu, rowwise};
use crate::{Heads, Matrix, Norm, Rotary};

/// The weights and the epsilon of the queries' norm, and of the keys'.
fn norms(rotary: &Rotary<Cpu>) -> Option<[(Dense, f32); 2]> {
    let open = |Norm { weight, epsilon }| (Dense::new(weight), epsilon);
    rotary.norms.clone().map(|norms| norms.map(open))
}

fn angles(rotary: &Rotary<Cpu>) -> [Dense; 2] {
    [rotary.rotation.cos.clone(), rotary.rotation.sin.clone()].map(Dense::new)
}

pub(super) fn forward(
    qkv: Matrix<Cpu>,
    rotary: &Rotary<Cpu>,
    heads: Heads,
    positions: &[usize],
) -> Matrix<Cpu> {
    let qkv = Dense::new(qkv);
    let norms = norms(rotary);
    let angles = angles(rotary);
    let [cos, sin] = angles.each_ref().map(Dense::rows);
    let rows = qkv.rows();
    let [queries, keys, values] = heads.columns();
    map_rows(qkv.shape(), |row, out| {
        let x = rows(row);
        out.copy_from_slice(x);
        for (own, (weight, epsilon)) in [&queries, &keys].into_iter().zip(norms.iter().flatten()) {
            rowwise::rms_norm(&mut out[own.clone()], &x[own.clone()], weight.values(), *epsilon);
        }
        rowwise::rope(&mut out[..values.start], cos(positions[row]), sin(positions[row]), 1.0);
    })
}

pub(super) fn backward(
    grad: Matrix<Cpu>,
    qkv: Option<Matrix<Cpu>>,
    rotary: &Rotary<Cpu>,
    heads: Heads,
    positions: &[usize],
) -> Matrix<Cpu> {
    let grad = Dense::new(grad);
    let normed = qkv.map(Dense::new).zip(norms(rotary));
    let angles = angles(rotary);
    let [cos, sin] = angles.each_ref().map(Dense::rows);
    let rows = grad.rows();
    let [queries, keys, values] = heads.columns();
    map_rows(grad.shape(), |row, out| {
        out.copy_from_slice(rows(row));
        rowwise::rope(&mut out[..values.start], cos(positions[row]), sin(positions[row]), -1.0);
        let Some((qkv, norms)) = &normed else { return };
        for (own, (weight, epsilon)) in [&queries, &keys].into_iter().zip(norms) {
            let out = &mut out[own.clone()];
            let turned_back = out.to_vec();
            let x = &qkv.view().row(row)[own.clone()];
            rowwise::rms_norm_backward(out, &turned_back, x, weight.values(), *epsilon);
        }
    })
}

//! Turning a matrix in main memory.

/// `from` is row-major with `cols` columns.
pub(crate) fn transpose(from: &[f32], cols: usize, to: &mut [f32]) {
    let rows = from.len() / cols;
    for (row, values) in from.chunks_exact(cols).enumerate() {
        for (out, &value) in to[row..].iter_mut().step_by(rows).zip(values) {
            *out = value;
        }
    }
}

//! Turns rows into columns, four by four.

/// Writes the transpose of a `[rows, cols]` matrix. Each side comes with the distance of its rows.
#[inline(always)]
pub(super) fn transpose(
    (out, out_stride): (&mut [f32], usize),
    (values, stride): (&[f32], usize),
    [rows, cols]: [usize; 2],
) {
    if rows == 0 || cols == 0 {
        return;
    }
    assert!((rows - 1) * stride + cols <= values.len());
    assert!((cols - 1) * out_stride + rows <= out.len());
    let (whole_rows, whole_cols) = (rows - rows % 4, cols - cols % 4);
    for row in (0..whole_rows).step_by(4) {
        for col in (0..whole_cols).step_by(4) {
            // SAFETY: the square lies within both matrices, whose sizes were checked above.
            unsafe {
                let from = values.as_ptr().add(row * stride + col);
                let to = out.as_mut_ptr().add(col * out_stride + row);
                let mut square = [[0.0; 4]; 4];
                for (i, line) in square.iter_mut().enumerate() {
                    *line = from.add(i * stride).cast::<[f32; 4]>().read();
                }
                for (i, line) in turned(square).into_iter().enumerate() {
                    to.add(i * out_stride).cast::<[f32; 4]>().write(line);
                }
            }
        }
    }
    for row in 0..rows {
        for col in if row < whole_rows { whole_cols } else { 0 }..cols {
            out[col * out_stride + row] = values[row * stride + col];
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn turned(square: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    use std::arch::x86_64::{__m128, _MM_TRANSPOSE4_PS};
    let [mut a, mut b, mut c, mut d]: [__m128; 4] = bytemuck::cast(square);
    // SAFETY: every x86-64 processor has SSE.
    unsafe { _MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d) };
    bytemuck::cast([a, b, c, d])
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
fn turned(square: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    std::array::from_fn(|col| square.map(|row| row[col]))
}

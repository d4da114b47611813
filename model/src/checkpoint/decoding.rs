//! Reads the tensors that are not stored as rows of floats.

use super::catalog::{Encoding, Entry};
use super::{Bytes, widen};
use crate::Error;
use crate::transpose::transpose;

/// The weights that share a scale in MXFP4.
pub(super) const MXFP4_BLOCK: usize = 32;
const FP4: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

/// FP8 with four bits of exponent and three of mantissa. It has a NaN, and no infinity.
fn fp8(byte: u8) -> f32 {
    let exponent = i32::from(byte >> 3 & 15);
    let mantissa = f32::from(byte & 7) / 8.0;
    let magnitude = match exponent {
        _ if byte & 127 == 127 => f32::NAN,
        0 => mantissa / 64.0,
        _ => (1.0 + mantissa) * 2f32.powi(exponent - 7),
    };
    if byte >= 128 { -magnitude } else { magnitude }
}

/// Gives the next row, or the next expert's whole matrix.
type Step = Box<dyn FnMut() -> Result<Vec<f32>, Error>>;

pub(super) struct Decoding {
    step: Step,
    ready: std::vec::IntoIter<f32>,
}

fn transposed(entry: &Entry, mut bytes: Bytes) -> Step {
    let Entry { stored_name, shape, place, .. } = entry.clone();
    Box::new(move || {
        let stored = bytes.take(shape[1] * shape[2] * place.info.dtype.bitsize() / 8)?;
        let stored = widen(&stored_name, place.info.dtype, &stored);
        let stored = stored.map_err(|problem| Error::file(&place.path, problem))?;
        let mut matrix = vec![0.0; stored.len()];
        transpose(&stored, shape[1], &mut matrix);
        Ok(matrix)
    })
}

fn mxfp4(inputs: usize, mut bytes: Bytes, mut scales: Bytes) -> Step {
    Box::new(move || {
        let codes = bytes.take(inputs / 2)?;
        let exponents = scales.take(inputs / MXFP4_BLOCK)?;
        let mut row = Vec::with_capacity(inputs);
        for (block, exponent) in codes.chunks_exact(MXFP4_BLOCK / 2).zip(exponents) {
            let scale = 2f32.powi(i32::from(exponent) - 127);
            let codes = block.iter().flat_map(|byte| [byte & 15, byte >> 4]);
            row.extend(codes.map(|code| FP4[usize::from(code)] * scale));
        }
        Ok(row)
    })
}

/// The scales of an FP8 tensor: one for it all, for each row, or for each block.
struct Scales {
    values: Vec<f32>,
    /// The rows and columns of scales, for each matrix.
    grid: [usize; 2],
    block: [usize; 2],
}

impl Scales {
    /// `None` if they do not divide a tensor of that `shape`.
    fn new(
        values: Vec<f32>,
        own: &[usize],
        shape: &[usize],
        stated: Option<[usize; 2]>,
    ) -> Option<Self> {
        let (matrices, &sides) = shape.split_last_chunk::<2>()?;
        let in_each = values.len() / matrices.iter().product::<usize>().max(1);
        let across = if own.len() == shape.len() { *own.last()? } else { 1 };
        let grid = [in_each.checked_div(across)?, across];
        let side = |axis: usize| {
            let stated = stated.map(|block| block[axis].max(1));
            let stated = stated.filter(|&side| sides[axis].div_ceil(side) == grid[axis]);
            stated.or(sides[axis]
                .checked_div(grid[axis])
                .filter(|side| side * grid[axis] == sides[axis]))
        };
        Some(Self { values, grid, block: [side(0)?, side(1)?] })
    }
}

fn scaled_fp8(shape: &[usize], mut bytes: Bytes, scales: Scales) -> Step {
    let [outputs, inputs] = [2, 1].map(|from_end| shape[shape.len() - from_end]);
    let table: [f32; 256] = std::array::from_fn(|byte| fp8(byte as u8));
    let mut rows = 0;
    Box::new(move || {
        let grid_row = rows / outputs * scales.grid[0] + rows % outputs / scales.block[0];
        rows += 1;
        let own_scales = &scales.values[grid_row * scales.grid[1]..];
        let mut row = Vec::with_capacity(inputs);
        for (block, scale) in bytes.take(inputs)?.chunks(scales.block[1]).zip(own_scales) {
            row.extend(block.iter().map(|&byte| table[usize::from(byte)] * scale));
        }
        Ok(row)
    })
}

impl Decoding {
    /// `None` if the tensor is stored plainly.
    pub(super) fn of(entry: &Entry) -> Result<Option<Self>, Error> {
        let Entry { stored_name: name, shape, place, .. } = entry;
        let step = match &entry.encoding {
            Encoding::Plain => return Ok(None),
            Encoding::Transposed => transposed(entry, place.open()?),
            Encoding::Mxfp4 { scales } => mxfp4(shape[2], place.open()?, scales.open()?),
            Encoding::Fp8 { scales, block } => {
                let refusal = |problem| Error::file(&scales.path, problem);
                let own_name = format!("{name}'s scales");
                let values =
                    widen(&own_name, scales.info.dtype, &scales.bytes()?).map_err(refusal)?;
                let misfit = || refusal(format!("the scales of `{name}` do not fit its shape"));
                let scales = Scales::new(values, &scales.info.shape, shape, *block);
                let scales = scales.filter(|_| !entry.is_transposed).ok_or_else(misfit)?;
                scaled_fp8(shape, place.open()?, scales)
            }
        };
        Ok(Some(Self { step, ready: Vec::new().into_iter() }))
    }

    pub(super) fn take(&mut self, count: usize) -> Result<Vec<f32>, Error> {
        let mut values = Vec::with_capacity(count);
        while values.len() < count {
            if self.ready.len() == 0 {
                self.ready = (self.step)()?.into_iter();
            }
            let missing = count - values.len();
            values.extend(self.ready.by_ref().take(missing));
        }
        Ok(values)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fp8_has_the_values_of_its_standard() {
        let values = [0x01, 0x07, 0x08, 0x38, 0xb9, 0x7e].map(fp8);
        assert_eq!(values, [1.0 / 512.0, 7.0 / 512.0, 1.0 / 64.0, 1.0, -1.125, 448.0]);
        assert!(fp8(0xff).is_nan());
    }

    #[test]
    fn scales_may_be_for_a_tensor_a_row_or_a_block_with_a_ragged_edge() {
        let block = |own: &[usize], shape: &[usize], stated| {
            Scales::new(vec![1.0; own.iter().product()], own, shape, stated).map(|it| it.block)
        };
        assert_eq!(block(&[], &[300, 256], None), Some([300, 256]));
        assert_eq!(block(&[300], &[300, 256], None), Some([1, 256]));
        assert_eq!(block(&[300, 1], &[300, 256], None), Some([1, 256]));
        assert_eq!(block(&[3, 2], &[300, 256], Some([128, 128])), Some([128, 128]));
        assert_eq!(block(&[4, 2, 2], &[4, 64, 256], None), Some([32, 128]));
        assert_eq!(block(&[7, 2], &[300, 256], Some([128, 128])), None);
    }
}

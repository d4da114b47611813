//! A small matrix that is written a row or a column at a time and read by products, in f32 or bf16.

use super::bf16;
use super::buffer::{Cursor, View};
use super::gemm::{self, Destination, Halves, Operand, Upcoming};

pub(super) enum Sheet {
    Floats {
        values: Vec<f32>,
        cols: usize,
    },
    /// `[panel][row][word]`, as [`Halves`] reads them.
    Halves {
        words: Vec<u32>,
        rows: usize,
        row_words: usize,
    },
}

impl Sheet {
    pub(super) fn zeros([rows, cols]: [usize; 2], is_bf16: bool) -> Self {
        let width = gemm::panel_width();
        match is_bf16 {
            true => Self::Halves {
                words: vec![0; cols.div_ceil(width) * rows * width / 2],
                rows,
                row_words: width / 2,
            },
            false => Self::Floats { values: vec![0.0; rows * cols], cols },
        }
    }

    pub(super) fn set_row(&mut self, row: usize, new: &[f32]) {
        match self {
            Self::Floats { values, cols } => values[row * *cols..][..*cols].copy_from_slice(new),
            Self::Halves { words, rows, row_words } => {
                for (vector, new) in new.chunks(*row_words).enumerate() {
                    let words = &mut words[(vector / 2 * *rows + row) * *row_words..];
                    words.iter_mut().zip(new).for_each(|(word, &new)| set_half(word, vector, new));
                }
            }
        }
    }

    pub(super) fn set_column(&mut self, col: usize, new: &[f32]) {
        match self {
            Self::Floats { values, cols } => {
                values.chunks_exact_mut(*cols).zip(new).for_each(|(row, &new)| row[col] = new);
            }
            Self::Halves { words, rows, row_words } => {
                let (vector, lane) = (col / *row_words, col % *row_words);
                let panel = words[vector / 2 * *rows * *row_words..].chunks_exact_mut(*row_words);
                panel.zip(new).for_each(|(row, &new)| set_half(&mut row[lane], vector, new));
            }
        }
    }

    /// The first rows and columns.
    pub(super) fn corner(&self, shape: [usize; 2]) -> Corner<'_> {
        Corner { sheet: self, shape }
    }
}

#[inline(always)]
fn set_half(word: &mut u32, vector: usize, value: f32) {
    *word = match vector % 2 {
        0 => *word & 0xffff_0000 | bf16::bits(value) >> 16,
        _ => *word & 0xffff | bf16::bits(value),
    };
}

#[derive(Clone, Copy)]
pub(super) struct Corner<'a> {
    sheet: &'a Sheet,
    shape: [usize; 2],
}

impl Corner<'_> {
    fn of<'v>(self, values: &'v [f32], cols: usize) -> View<'v> {
        View::new(values, cols).rows(0..self.shape[0]).cols(0..self.shape[1])
    }
}

impl Operand for Corner<'_> {
    fn prefetch(self) {
        const LINE_WORDS: usize = 16;
        match self.sheet {
            Sheet::Floats { values, cols } => self.of(values, *cols).prefetch(),
            Sheet::Halves { words, .. } => {
                words.chunks(LINE_WORDS).for_each(|line| gemm::prefetch(line.as_ptr().cast()))
            }
        }
    }

    fn multiply_into(self, out: &mut [f32], stride: usize, a: View, accumulate: bool) {
        let (words, rows, row_words) = match self.sheet {
            Sheet::Floats { values, cols } => {
                return self.of(values, *cols).multiply_into(out, stride, a, accumulate);
            }
            Sheet::Halves { words, rows, row_words } => (words, *rows, *row_words),
        };
        let ([lines, depth], cols, width) = (a.shape(), self.shape[1], 2 * row_words);
        assert!(
            depth == self.shape[0]
                && depth <= rows
                && cols <= stride
                && (lines - 1) * stride + cols <= out.len()
        );
        let out = Cursor { ptr: out.as_mut_ptr(), stride };
        for (col, panel) in (0..cols).step_by(width).zip(words.chunks_exact(rows * row_words)) {
            let to = Destination { out: out.at(0, col), cols: width.min(cols - col), accumulate };
            let next =
                Upcoming { ptr: panel.as_ptr_range().end.cast(), bytes_per_k: 4 * row_words };
            // SAFETY: the panel has `depth` rows, and the product fits in `out`, which is ours alone.
            unsafe { gemm::multiply_panel(a, Halves(panel.as_ptr()), to, next) }
        }
    }
}

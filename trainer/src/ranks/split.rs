//! Which part of a block of values is one rank's.

use std::ops::Range;

use rollcage_model::whole::GRAIN;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Split {
    pub(crate) rank: usize,
    pub(crate) count: usize,
}

impl Default for Split {
    fn default() -> Self {
        Self { rank: 0, count: 1 }
    }
}

impl Split {
    pub(crate) fn is_whole(self) -> bool {
        self.count == 1
    }

    /// The length of every rank's shard. Collectives want them equal, so the last ones end in zeros.
    pub(crate) fn shard_len(self, block: &Range<usize>) -> usize {
        match self.is_whole() {
            true => block.len(),
            false => block.len().div_ceil(self.count).next_multiple_of(GRAIN),
        }
    }

    /// The places that this rank's shard starts with. There may be none.
    pub(crate) fn share(self, block: &Range<usize>) -> Range<usize> {
        let edge = |rank: usize| block.end.min(block.start + rank * self.shard_len(block));
        edge(self.rank)..edge(self.rank + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_cover_a_block_once_and_start_at_whole_grains() {
        for (len, count) in [(1, 1), (1, 3), (700, 2), (700, 5), (2048, 4), (2049, 4)] {
            let block = 7..7 + len;
            let shares = Vec::from_iter((0..count).map(|rank| Split { rank, count }.share(&block)));
            assert!(shares.iter().cloned().flatten().eq(block), "{len} over {count}");
            assert!(shares.iter().all(|share| share.is_empty() || (share.start - 7) % GRAIN == 0));
        }
    }
}

//! What has changed among values of 16 bits, with no loss.
//!
//! Each change is two numbers in LEB128: how many values before it are as they were, and how far its
//! bits have moved, in zigzag. A small update moves few values, and those by one, so two bytes are usual.

/// Runs of this many bytes are compared at once.
const RUN: usize = 16;

fn write_number(out: &mut Vec<u8>, mut number: usize) {
    while number >= 128 {
        out.push(number as u8 | 128);
        number >>= 7;
    }
    out.push(number as u8);
}

fn read_number(bytes: &mut &[u8]) -> Option<usize> {
    let mut number = 0;
    for shift in (0..usize::BITS).step_by(7) {
        let byte = *bytes.split_off_first()?;
        number |= usize::from(byte & 127) << shift;
        if byte < 128 {
            return Some(number);
        }
    }
    None
}

/// Makes `old` the same as `new`, and returns what does that to another copy of it.
pub fn catch_up(old: &mut [u8], new: &[u8]) -> Vec<u8> {
    let mut difference = Vec::new();
    let mut next = 0;
    for (run, (old, new)) in old.chunks_mut(RUN).zip(new.chunks(RUN)).enumerate() {
        if old.first_chunk::<RUN>().is_some_and(|old| Some(old) == new.first_chunk()) {
            continue;
        }
        let pairs = old.as_chunks_mut::<2>().0.iter_mut().zip(new.as_chunks::<2>().0);
        for (at, (old, new)) in
            (run * RUN / 2..).zip(pairs).filter(|(_, (old, new))| **old != **new)
        {
            let moved = i16::from_le_bytes(*new).wrapping_sub(i16::from_le_bytes(*old));
            write_number(&mut difference, at - next);
            write_number(&mut difference, ((moved << 1) ^ (moved >> 15)).cast_unsigned().into());
            next = at + 1;
            *old = *new;
        }
    }
    difference
}

/// `None` if the difference does not fit.
pub(super) fn apply(values: &mut [u8], mut difference: &[u8]) -> Option<()> {
    let values = values.as_chunks_mut::<2>().0;
    let mut next = 0usize;
    while !difference.is_empty() {
        let at = next.checked_add(read_number(&mut difference)?)?;
        let zigzag = u16::try_from(read_number(&mut difference)?).ok()?;
        let moved = (zigzag >> 1) ^ (zigzag & 1).wrapping_neg();
        let value = values.get_mut(at)?;
        *value = u16::from_le_bytes(*value).wrapping_add(moved).to_le_bytes();
        next = at + 1;
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    #[test]
    fn any_change_comes_back_exactly() {
        let mut random = ChaCha8Rng::seed_from_u64(0);
        for (len, share) in
            [(0, 1.0), (1, 1.0), (1003, 1.0), (1003, 0.0), (70_001, 1e-4), (501, 0.1)]
        {
            let old = Vec::from_iter((0..2 * len).map(|_| random.random::<u8>()));
            let change =
                |&byte: &u8| if random.random_bool(share) { random.random() } else { byte };
            let new = Vec::from_iter(old.iter().map(change));
            let [mut sender, mut receiver] = [old.clone(), old];
            let difference = catch_up(&mut sender, &new);
            assert_eq!(apply(&mut receiver, &difference), Some(()));
            assert!(sender == new && receiver == new, "{len}, {share}");
        }
    }

    #[test]
    fn a_step_of_one_takes_two_bytes_and_a_misfit_is_refused() {
        let difference = catch_up(&mut [0, 0, 0, 1, 7, 7], &[0, 0, 255, 0, 8, 7]);
        assert_eq!(difference, [1, 1, 0, 2]);
        assert_eq!(apply(&mut [0; 4], &difference), None);
        assert_eq!(apply(&mut [0; 6], &difference[..3]), None);
    }
}

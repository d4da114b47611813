//! Which candidates a judge is shown together, so that its liking for a position cancels out.

/// There are as many showings as candidates, and each candidate stands once at every position. With
/// fewer candidates than positions, a showing repeats some.
pub struct Tournament {
    candidates: usize,
    /// Showing `i` has candidate `i + offset` at each position, counting round.
    offsets: Vec<usize>,
}

/// Offsets whose differences repeat as little as they can, so that each candidate meets many others.
fn spread_offsets(candidates: usize, positions: usize) -> Vec<usize> {
    let mut offsets = vec![0];
    let mut uses = vec![0_u32; candidates];
    let distance = |from: usize, to: usize| from.abs_diff(to).min(candidates - from.abs_diff(to));
    while offsets.len() < positions {
        let repeats = |new: &usize| {
            let mut own = Vec::from_iter(offsets.iter().map(|&old| distance(old, *new)));
            let earlier: u32 = own.iter().map(|&distance| uses[distance]).sum();
            own.sort_unstable();
            earlier + own.windows(2).filter(|pair| pair[0] == pair[1]).count() as u32
        };
        let free = (1..candidates).filter(|new| !offsets.contains(new));
        let best = free.min_by_key(repeats).expect("there are more candidates than positions");
        offsets.iter().for_each(|&old| uses[distance(old, best)] += 1);
        offsets.push(best);
    }
    offsets
}

impl Tournament {
    pub fn new(candidates: usize, positions: usize) -> Self {
        let offsets = match candidates > positions {
            true => spread_offsets(candidates, positions),
            false => (0..positions).collect(),
        };
        Self { candidates, offsets }
    }

    /// The candidates of each showing, by position. If all fit, the first has them in their own order.
    pub fn showings(&self) -> impl Iterator<Item = Vec<usize>> {
        let showing =
            |first| self.offsets.iter().map(|offset| (first + offset) % self.candidates).collect();
        (0..self.candidates).map(showing)
    }

    /// What each candidate scores under a judge that cannot tell them apart.
    pub fn chance(&self) -> f64 {
        1.0 / self.candidates.min(self.offsets.len()) as f64
    }

    /// How often a candidate wins the showings that it is in, from 0 to 1. `verdicts` has each
    /// showing's probabilities by position, and the first error among its own is the candidate's.
    pub fn score<'a, E>(
        &self,
        candidate: usize,
        verdicts: &'a [Result<Vec<f64>, E>],
    ) -> Result<f64, &'a E> {
        let mut wins = 0.0;
        for (position, offset) in self.offsets.iter().enumerate() {
            let showing =
                (candidate + self.candidates - offset % self.candidates) % self.candidates;
            wins += verdicts[showing].as_ref()?[position];
        }
        Ok(wins * self.chance())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scores(tournament: &Tournament, judge: impl Fn(&[usize]) -> Vec<f64>) -> Vec<f64> {
        let verdicts =
            Vec::from_iter(tournament.showings().map(|shown| Ok::<_, ()>(judge(&shown))));
        (0..verdicts.len())
            .map(|candidate| tournament.score(candidate, &verdicts).unwrap())
            .collect()
    }

    #[test]
    fn a_liking_for_positions_gives_all_the_same_score_and_the_best_wins_outright() {
        for (candidates, positions) in (2..40).flat_map(|n| [2, 3, 4, 7].map(|k| (n, k))) {
            let tournament = Tournament::new(candidates, positions);
            assert_eq!(tournament.showings().count(), candidates);
            let liking = super::super::normalised(&Vec::from_iter(
                (0..positions).map(|at| -0.7 * at as f64),
            ));
            let biased = scores(&tournament, |_| liking.clone());
            assert!(biased.iter().all(|&score| score == biased[0]), "{biased:?}");
            assert!((biased[0] - tournament.chance()).abs() < 1e-12);

            let highest = scores(&tournament, |shown| {
                let best = (0..positions).max_by_key(|&at| shown[at]).unwrap();
                (0..positions).map(|at| f64::from(at == best)).collect()
            });
            assert!((highest[candidates - 1] - 1.0).abs() < 1e-12, "{highest:?}");
            assert_eq!(highest[0], 0.0);
        }
    }

    #[test]
    fn in_a_group_of_sixteen_no_two_replies_meet_twice() {
        let mut meetings = std::collections::BTreeSet::new();
        for shown in Tournament::new(16, 4).showings() {
            for pair in shown.iter().flat_map(|a| shown.iter().map(move |b| (*a, *b))) {
                assert!(pair.0 == pair.1 || meetings.insert(pair), "{pair:?}");
            }
        }
    }
}

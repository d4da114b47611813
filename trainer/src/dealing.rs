//! Deals a batch's groups to the ranks.

use std::cmp::Reverse;

use rollcage_proto::ValidGroup;

use crate::objective::{Alone, Example, split};
use crate::{Error, Phase};

/// The tokens that the group sends through the model.
fn cost(group: &ValidGroup, phase: &Phase) -> Result<usize, Error> {
    let examples = phase.objective().examples(std::slice::from_ref(group), &mut Alone)?;
    let lengths: usize = examples.iter().map(Example::len).sum();
    Ok(lengths - examples.len().saturating_sub(1) * group.prompt.len())
}

/// For each rank, the places of its groups in the batch.
pub(crate) fn deal(
    batch: &[ValidGroup],
    phase: &Phase,
    ranks: usize,
) -> Result<Vec<Vec<usize>>, Error> {
    let costs = batch.iter().map(|group| cost(group, phase)).collect::<Result<Vec<_>, _>>()?;
    Ok(by_cost(&costs, phase.train.substeps.get() as usize, ranks))
}

/// Within each of the batch's `parts`, the longest group goes first, each to the rank with the fewest
/// tokens so far. A rank may get none.
pub(crate) fn by_cost(costs: &[usize], parts: usize, ranks: usize) -> Vec<Vec<usize>> {
    let mut shares = vec![Vec::new(); ranks];
    for part in split(costs.len(), parts) {
        let mut places = Vec::from_iter(part);
        places.sort_by_key(|&place| Reverse(costs[place]));
        let mut loads = vec![0; ranks];
        for place in places {
            let rank = (0..ranks).min_by_key(|&rank| loads[rank]).expect("there is a rank");
            loads[rank] += costs[place];
            shares[rank].push(place);
        }
    }
    shares.iter_mut().for_each(|share| share.sort_unstable());
    shares
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_are_dealt_by_their_tokens_within_each_update() {
        let costs = [10, 60, 20, 30];
        assert_eq!(by_cost(&costs, 1, 1), [[0, 1, 2, 3]]);
        assert_eq!(by_cost(&costs, 1, 2), [&[1][..], &[0, 2, 3]]);
        assert_eq!(by_cost(&costs, 1, 5), [&[1][..], &[3], &[2], &[0], &[]]);
        assert_eq!(by_cost(&costs, 2, 2), [[1, 3], [0, 2]]);
    }
}

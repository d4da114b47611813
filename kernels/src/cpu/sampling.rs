//! Drawing a token from a row of logits.

use super::head::{self, Logits};
use super::linear::Weight;
use super::softmax::{log_softmax, scaled_probabilities};
use crate::{Cut, Draw, Drawn, Ranking};

pub(super) fn sample(hidden: &[f32], head: &Weight, draws: &[Draw]) -> Vec<Drawn> {
    let allowed: Vec<_> = draws.iter().map(|draw| draw.allowed.as_deref()).collect();
    let mut drawn = Vec::with_capacity(draws.len());
    for mut chunk in head::chunks(hidden, head, &allowed) {
        drawn.extend(chunk.map(|row, logits| (row, draw_one(logits, &draws[row]))));
    }
    drawn.sort_by_key(|(row, _)| *row);
    drawn.into_iter().map(|(_, drawn)| drawn).collect()
}

fn draw_one(logits: Logits, draw: &Draw) -> Drawn {
    let greedy = draw.temperature == 0.0;
    let entropy = log_softmax(logits.values, if greedy { 1.0 } else { draw.temperature });
    let logprobs = &*logits.values;
    if !entropy.is_finite() {
        return Drawn { logprob: f32::NAN, ..Default::default() };
    }
    let whole = |index: usize| (index, logprobs[index], None);
    let (index, logprob, kept) = match (draw.forced, draw.cut) {
        (Some(token), _) => whole(logits.index(token)),
        _ if greedy => whole(first_best(logprobs)),
        (None, None) => whole(invert_cdf(logprobs, draw.uniform)),
        (None, Some(cut)) => {
            let (index, logprob, kept) = cut_and_draw(logprobs, cut, draw.uniform);
            (index, logprob, Some(kept.iter().map(|&index| logits.token(index)).collect()))
        }
    };
    let ranking =
        draw.ranks.map(|ranks| ranking(logprobs, ranks, logprobs[index], |i| logits.token(i)));
    Drawn { token: logits.token(index), logprob, kept, ranking }
}

/// The index that is drawn, its log-probability among the survivors, and their indices.
fn cut_and_draw(logprobs: &[f32], cut: Cut, uniform: f64) -> (usize, f32, Vec<usize>) {
    let kept = survivors(logprobs, cut);
    let mut renormalised: Vec<f32> = kept.iter().map(|&index| logprobs[index]).collect();
    log_softmax(&mut renormalised, 1.0);
    let choice = invert_cdf(&renormalised, uniform);
    (kept[choice], renormalised[choice], kept)
}

fn ranking(logprobs: &[f32], ranks: usize, logprob: f32, token: impl Fn(usize) -> u32) -> Ranking {
    let cut = Cut { top_k: Some(ranks), top_p: None, max_kept: ranks };
    let mut best = if ranks == 0 { Vec::new() } else { survivors(logprobs, cut) };
    best.sort_by(|&a, &b| logprobs[b].total_cmp(&logprobs[a]));
    Ranking {
        logprob,
        best: best.into_iter().map(|index| (token(index), logprobs[index])).collect(),
    }
}

fn first_best(values: &[f32]) -> usize {
    (0..values.len()).fold(0, |best, index| if values[index] > values[best] { index } else { best })
}

/// The first index at which the cumulative probability passes `uniform`.
fn invert_cdf(logprobs: &[f32], uniform: f64) -> usize {
    const BLOCK: usize = 256;
    let mut buffer = [0.0; BLOCK];
    let mut left = uniform;
    for (block, logprobs) in logprobs.chunks(BLOCK).enumerate() {
        let probabilities = &mut buffer[..logprobs.len()];
        scaled_probabilities(probabilities, logprobs, 1.0);
        for (index, &probability) in probabilities.iter().enumerate() {
            left -= f64::from(probability);
            if left < 0.0 {
                return block * BLOCK + index;
            }
        }
    }
    // Rounding left the total just short of `uniform`.
    first_best(logprobs)
}

/// The indices that survive top-k and then top-p, in order. Only the candidates are sorted.
fn survivors(logprobs: &[f32], cut: Cut) -> Vec<usize> {
    let likelier = |a: &usize, b: &usize| logprobs[*b].total_cmp(&logprobs[*a]).then(a.cmp(b));
    let limit = cut.limit();
    let mut kept: Vec<usize> = (0..logprobs.len()).filter(|&i| logprobs[i].is_finite()).collect();
    if kept.len() > limit {
        kept.select_nth_unstable_by(limit, likelier);
        kept.truncate(limit);
    }
    if let Some(top_p) = cut.top_p {
        kept.sort_unstable_by(likelier);
        let probability = |index: &usize| f64::from(logprobs[*index]).exp();
        let total = if cut.top_k.is_some() { kept.iter().map(probability).sum() } else { 1.0 };
        let mut missing = f64::from(top_p) * total;
        let reached = kept.iter().position(|index| {
            missing -= probability(index);
            missing <= 0.0
        });
        kept.truncate(reached.map_or(limit, |last| last + 1));
    }
    kept.sort_unstable();
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A head with one input, whose logits for a hidden value of 1 are `logits`.
    fn sample_from(logits: &[f32], draws: &[Draw]) -> Vec<Drawn> {
        let head = Weight::new(logits, [logits.len(), 1].into());
        sample(&vec![1.0; draws.len()], &head, draws)
    }

    fn plain(uniform: f64) -> Draw {
        Draw { temperature: 1.0, uniform, ..Default::default() }
    }

    fn logits_of(probabilities: &[f32]) -> Vec<f32> {
        probabilities.iter().map(|p| p.ln()).collect()
    }

    #[test]
    fn temperature_shapes_the_reported_logprobs() {
        let draws = [0.0, 0.999].map(|u| Draw { temperature: 0.5, ..plain(u) });
        let drawn = sample_from(&[2.0, 0.0], &draws);
        assert_eq!([drawn[0].token, drawn[1].token], [0, 1]);
        assert!((drawn[0].logprob + 0.018).abs() < 1e-3 && (drawn[1].logprob + 4.018).abs() < 1e-3);
    }

    #[test]
    fn tokens_are_drawn_as_often_as_their_probability() {
        let draws: Vec<_> = (0..1000).map(|i| plain((f64::from(i) + 0.5) / 1000.0)).collect();
        let drawn = sample_from(&logits_of(&[0.1, 0.6, 0.3]), &draws);
        let counts = [0, 1, 2].map(|token| drawn.iter().filter(|d| d.token == token).count());
        assert_eq!(counts, [100, 600, 300]);
    }

    #[test]
    fn cuts_report_the_kept_set_and_normalise_over_it() {
        let logits = logits_of(&[0.1, 0.5, 0.15, 0.25]);
        let cut = |top_k, top_p| Some(Cut { top_k, top_p, max_kept: 3 });
        let draws = [
            Draw { cut: cut(None, Some(0.99)), ..plain(0.0) },
            Draw { cut: cut(None, Some(0.7)), ..plain(0.9) },
            Draw { cut: cut(Some(2), Some(0.6)), ..plain(0.9) },
            Draw { cut: cut(Some(2), None), allowed: Some([0, 2, 3].into()), ..plain(0.0) },
        ];
        let expected = [
            (1, 0.5 / 0.9, vec![1, 2, 3]),
            (3, 0.25 / 0.75, vec![1, 3]),
            (1, 1.0, vec![1]),
            (2, 0.15 / 0.4, vec![2, 3]),
        ];
        for (drawn, (token, probability, kept)) in sample_from(&logits, &draws).iter().zip(expected)
        {
            assert_eq!((drawn.token, drawn.kept.as_ref()), (token, Some(&kept)));
            assert!((drawn.logprob.exp() - probability).abs() < 1e-6);
        }
    }

    #[test]
    fn a_nan_spoils_only_its_own_row() {
        let head = Weight::new(&[2.0, 0.0], [2, 1].into());
        let drawn = sample(&[f32::NAN, 1.0], &head, &[plain(0.1), plain(0.1)]);
        assert!(drawn[0].logprob.is_nan() && drawn[1].logprob.is_finite());
    }
}

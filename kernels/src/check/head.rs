//! Scoring and sampling.

use std::sync::Arc;

use burn::tensor::{Tensor, TensorData};
use rand::seq::index;

use super::bench::{Bench, HALF, ONE_HEAD, constant, error, freeze, worst};
use crate::cpu::Cpu;
use crate::{Cut, Derivatives, Draw, Drawn, Freezing, Kernels, Matrix, Target, ops, reference};

pub(super) fn targets<K: Kernels>(bench: &mut Bench<K>, rows: usize, vocab: usize) -> Vec<Target> {
    let target = |row: usize| {
        let size = [vocab, 1, 4, vocab, 100, vocab][row % 6].min(vocab);
        let mut set: Vec<u32> =
            index::sample(&mut bench.random, vocab, size).iter().map(|i| i as u32).collect();
        let token = set[0];
        set.sort_unstable();
        let temperature = [1.0, 0.7, 1.3, 2.0][row % 4];
        Target { token, temperature, allowed: (size < vocab).then(|| set.into()) }
    };
    (0..rows).map(target).collect()
}

pub(super) fn score<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    let shapes =
        [[1, 3, 2, 0], [13, 40, 321, 0], [170, 24, 2100, 0], [7, 64, 8320, 0], [9, 24, 2100, 4]];
    Vec::from(shapes.map(|[rows, size, vocab, most_allowed]| {
        let (head, mut targets) = (bench.matrix([vocab, size]), targets(bench, 6 * rows, vocab));
        if most_allowed > 0 {
            targets.retain(|target| {
                target.allowed.as_ref().is_some_and(|set| set.len() <= most_allowed)
            });
        }
        targets.truncate(rows);
        let cap = (rows == 13 || most_allowed > 0).then_some(1.5);
        let frozen = freeze::<K>(&head, Freezing { cap, ..head.dims().into() }, &bench.device);
        bench.compare(
            [[rows, size]],
            |[hidden]| ops::score(hidden, &frozen, &targets, Derivatives::LogprobAndEntropy),
            |[hidden]| reference::score(hidden, constant(&head), cap, &targets),
        )
    }))
}

pub(super) fn draw(row: usize, rows: usize, target: &Target) -> Draw {
    Draw {
        temperature: if row % 11 == 10 { 0.0 } else { target.temperature },
        cut: (row % 5 < 2).then_some(Cut {
            top_k: row.is_multiple_of(5).then_some(20),
            top_p: Some(0.89),
            max_kept: 99,
        }),
        allowed: target.allowed.clone(),
        uniform: (row as f64 + 0.5) / rows as f64,
        forced: (row % 13 == 12).then_some(target.token),
        ranks: row.is_multiple_of(7).then_some(row / 2),
    }
}

/// Infinite unless both took the same tokens.
pub(super) fn difference(actual: &Drawn, expected: &Drawn) -> f32 {
    let ranked = |drawn: &Drawn| -> (Vec<u32>, Vec<f32>) {
        let rankings = drawn.ranking.iter();
        rankings.flat_map(|r| r.best.iter().copied().chain([(drawn.token, r.logprob)])).unzip()
    };
    let ((tokens, logprobs), (same_tokens, others)) = (ranked(actual), ranked(expected));
    if (actual.token, &actual.kept, tokens) != (expected.token, &expected.kept, same_tokens) {
        return f32::INFINITY;
    }
    let pairs = logprobs.into_iter().zip(others).chain([(actual.logprob, expected.logprob)]);
    worst(pairs.map(|(a, b)| (a - b) / b.abs().max(1.0)))
}

/// A sampled token's log-probability must be what the reference gives it over the same set, and
/// the same random numbers must draw the same tokens as on the CPU.
pub(super) fn embed_and_sample<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    // A GPU cuts a long vocabulary into stretches.
    [777, 9001].into_iter().flat_map(|vocab| with_vocabulary(bench, vocab)).collect()
}

fn with_vocabulary<K: Kernels>(bench: &mut Bench<K>, vocab: usize) -> Vec<f32> {
    let rows = 30;
    let table = bench.rounded([vocab, 21], HALF);
    let frozen = bench.freeze(&table, None);
    let on_cpu = freeze::<Cpu>(&table, table.dims().into(), &table.device());
    let all = targets(bench, rows, vocab);
    let ids: Vec<u32> = all.iter().map(|target| target.token).collect();
    let expected = ids.iter().map(|&id| table.clone().narrow(0, id as usize, 1)).collect();
    let expected = Tensor::cat(expected, 0);
    let batch = bench.sequence(&ids, &[0], ONE_HEAD);
    let mut errors = vec![error(K::embed(&frozen, 1.5, &batch), expected * 1.5)];

    let is_narrow = |target: &&Target| target.allowed.as_ref().is_some_and(|set| set.len() < 10);
    for mut targets in [all.iter().filter(is_narrow).cloned().collect(), all.clone()] {
        let rows = Vec::len(&targets);
        let draws = Vec::from_iter(targets.iter().enumerate().map(|(row, t)| draw(row, rows, t)));
        // In the first row all tokens are equally likely, so a cut has to break ties.
        let zeros = Tensor::zeros([1, 21], &table.device());
        let hidden = Tensor::cat(vec![zeros, bench.matrix([rows - 1, 21])], 0);
        let drawn = K::sample(bench.activation(&hidden), &frozen, &draws);
        let expected = Cpu::sample(hidden.clone(), &on_cpu, &draws);
        errors.extend(drawn.iter().zip(&expected).map(|(a, b)| difference(a, b)));
        for ((target, drawn), draw) in targets.iter_mut().zip(&drawn).zip(&draws) {
            target.token = drawn.token;
            target.allowed = drawn.kept.as_deref().map(Arc::from).or(target.allowed.take());
            target.temperature = if draw.temperature == 0.0 { 1.0 } else { draw.temperature };
        }
        let logprobs =
            TensorData::new(drawn.iter().map(|drawn| drawn.logprob).collect(), [rows, 1]);
        let expected = reference::score(hidden, table.clone(), None, &targets).narrow(1, 0, 1);
        errors.push(error(Matrix::<Cpu>::from_data(logprobs, &table.device()), expected));
    }

    // Dividing by the least temperature there is would take any logit out of range.
    let coldest = all.iter().map(|target| Draw {
        temperature: f32::MIN_POSITIVE,
        allowed: target.allowed.clone(),
        uniform: 0.5,
        ..Default::default()
    });
    let draws = Vec::from_iter(coldest);
    let hidden = bench.matrix([rows, 21]);
    let drawn = K::sample(bench.activation(&hidden), &frozen, &draws);
    let expected = Cpu::sample(hidden, &on_cpu, &draws);
    errors.extend(drawn.iter().zip(&expected).map(|(a, b)| difference(a, b)));
    errors
}

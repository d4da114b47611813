//! Generated one-line functions, easy enough for a very small model to get some right.

use rollcage_proto::derive_seed;
use serde_json::json;

use crate::data::{BuiltIn, permutation};

const HELD_OUT: usize = 24;

/// A name, what it returns, and that as a function of `x` and a constant `K`.
type Form = (&'static str, &'static str, fn(i32, i32) -> i32);

const FORMS: [Form; 8] = [
    ("add", "x plus K", |x, k| x + k),
    ("subtract", "x minus K", |x, k| x - k),
    ("subtract_from", "K minus x", |x, k| k - x),
    ("multiply_by", "x times K", |x, k| x * k),
    ("remainder_by", "the remainder of x divided by K", |x, k| x % k),
    ("at_least", "the larger of x and K", i32::max),
    ("at_most", "the smaller of x and K", i32::min),
    ("distance_to", "the distance between x and K", |x, k| (x - k).abs()),
];

pub(super) fn tasks() -> BuiltIn {
    let order = permutation(FORMS.len() * 18, derive_seed("functions", &[]));
    let rows = order.into_iter().map(|index| {
        let ((name, result, function), k) =
            (FORMS[index % FORMS.len()], (2 + index / FORMS.len()) as i32);
        let (name, result) = (format!("{name}_{k}"), result.replace('K', &k.to_string()));
        let tests = [0, 1, 23, 47].map(|x| format!("assert {name}({x}) == {}", function(x, k)));
        let prompt = format!("Write a Python function `{name}(x)` that returns {result}.");
        json!({"prompt": prompt, "entry_point": name, "test_list": tests})
    });
    BuiltIn { rows: rows.collect(), held_out: HELD_OUT }
}

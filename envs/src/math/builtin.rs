//! Generated one-step word problems, easy enough for a very small model to get some right.

use rollcage_proto::derive_seed;
use serde_json::json;

use crate::data::{BuiltIn, permutation};

const HELD_OUT: usize = 48;

pub(super) fn problems() -> BuiltIn {
    let mut all = Vec::new();
    for (a, b) in (2..13).flat_map(|a| (2..13).map(move |b| (a, b))) {
        all.extend([
            (
                "add",
                format!("A shelf holds {a} books and gets {b} more. How many books is that?"),
                a + b,
            ),
            ("subtract", format!("Of {} birds, {b} fly away. How many stay?", a + b), a),
            (
                "multiply",
                format!("There are {a} boxes with {b} pens in each. How many pens are there?"),
                a * b,
            ),
        ]);
    }
    let rows = permutation(all.len(), derive_seed("problems", &[])).into_iter().map(|index| {
        let (subset, prompt, answer) = &all[index];
        json!({"subset": subset, "prompt": prompt, "answer": answer})
    });
    BuiltIn { rows: rows.collect(), held_out: HELD_OUT }
}

//! The temperatures of the latest replies that went out over HTTP. Clients such as Atropos's push
//! those replies to be trained on, and do not say how they asked for them.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use rollcage_proto::v1::Mark;

/// At least this many replies are remembered, and at most twice as many.
const REPLIES: usize = 400_000;

/// The newer replies, and the older.
#[derive(Default)]
pub(crate) struct Temperatures(Mutex<[HashMap<(u32, u32), f32>; 2]>);

fn key(mark: &Mark) -> (u32, u32) {
    (mark.token, mark.logprob.to_bits())
}

impl Temperatures {
    pub(crate) fn note(&self, reply: &Mark, temperature: f32) {
        let [newer, older] = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if newer.len() == REPLIES {
            *older = std::mem::take(newer);
        }
        // A greedy reply's log-probabilities are those at 1.
        newer.insert(key(reply), if temperature > 0.0 { temperature } else { 1.0 });
    }

    pub(crate) fn recall(&self, replies: &[Mark]) -> Option<f32> {
        let known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        replies
            .iter()
            .find_map(|reply| known.iter().find_map(|part| part.get(&key(reply))))
            .copied()
    }
}

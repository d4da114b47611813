//! A generated set for training a judge, and then a policy under it: a sentence has to hold two given words.

use std::collections::HashSet;

use rand::SeedableRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::data::BuiltIn;

pub(crate) const NAME: &str = "builtin:words";

const HELD_OUT_ROWS: usize = 200;
const TRAINING_ROWS: usize = 2000;
/// One noun in this many appears only in held-out rows.
const HELD_OUT_EVERY: usize = 4;

const NOUNS: &str = "river piano bridge kite candle tiger ladder pencil garden rocket blanket mirror wagon lemon \
    castle rabbit hammer window pillow doctor bottle jacket island turtle basket camera forest spoon dragon ticket \
    farmer button violin monkey carpet engine planet cookie tunnel helmet sailor banana drum wallet spider cloud \
    bucket guitar wolf letter tomato statue pirate chair balloon horse lamp desert knife queen shovel train \
    feather cheese tower snake clock boat teacher stone flower robot coin whale fence apple tent king bicycle \
    mountain frog rope cake truck owl book hat sword baker pond";

/// Each has a place for two nouns.
const FRAMES: [&str; 16] = [
    "The {} was next to the {}.",
    "I saw the {} and the {} today.",
    "She drew a picture of the {} and the {}.",
    "The {} is a lot older than the {}.",
    "He left the {} behind and went to find the {}.",
    "The beautiful {} reminded me of my old {}.",
    "Once upon a time, the {} met the {}.",
    "The {} stood in the sun, while the {} waited in the shade.",
    "We talked about the {}, and then about the {}.",
    "The words \"{}\" and \"{}\" are both nouns.",
    "Without the {}, there would be no {}.",
    "As the {} moved slowly by, the {} began to shine.",
    "\"Look at that {} by the {}!\"",
    "My friend loves the {} more than any {}.",
    "The {} is a symbol of hope, just like the {}.",
    "In the story, a small {} turns into a big {}.",
];

fn row(nouns: &[&str], random: &mut ChaCha8Rng) -> Value {
    let mut drawn = nouns.to_vec();
    drawn.shuffle(random);
    let mut sentence = |places: [usize; 2]| {
        let mut words = places.map(|place| drawn[place]);
        words.shuffle(random);
        let frame = FRAMES.choose(random).expect("there are frames");
        frame.replacen("{}", words[0], 1).replacen("{}", words[1], 1)
    };
    json!({
        "prompt": format!("Write a sentence with the words \"{}\" and \"{}\".", drawn[0], drawn[1]),
        "words": drawn[..2],
        "chosen": sentence([0, 1]),
        "rejected": [sentence([0, 2]), sentence([1, 3]), sentence([4, 5])],
    })
}

/// The same items whatever the run's seed.
pub(crate) fn rows() -> BuiltIn {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut rows = Vec::new();
    let mut prompts = HashSet::new();
    for (count, is_held_out) in [(HELD_OUT_ROWS, true), (TRAINING_ROWS, false)] {
        let numbered = NOUNS.split_whitespace().enumerate();
        let own = numbered.filter(|(index, _)| (index % HELD_OUT_EVERY == 0) == is_held_out);
        let nouns = Vec::from_iter(own.map(|(_, noun)| noun));
        let wanted = rows.len() + count;
        while rows.len() < wanted {
            let new = row(&nouns, &mut random);
            if prompts.insert(new["prompt"].to_string()) {
                rows.push(new);
            }
        }
    }
    BuiltIn { rows, held_out: HELD_OUT_ROWS }
}

//! A generated set for demonstrations. It is easy on purpose: one answer is a correct sentence,
//! and the others are a refusal and sentences about something else.

use rand::SeedableRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use crate::data::BuiltIn;

const HELD_OUT: usize = 100;

pub(super) const CAPITALS: &str = "France:Paris Japan:Tokyo Italy:Rome Spain:Madrid Egypt:Cairo Germany:Berlin \
    China:Beijing Russia:Moscow Greece:Athens Peru:Lima Cuba:Havana Ireland:Dublin Norway:Oslo \
    Austria:Vienna Poland:Warsaw Kenya:Nairobi Canada:Ottawa Portugal:Lisbon Sweden:Stockholm \
    Finland:Helsinki Hungary:Budapest Iran:Tehran Iraq:Baghdad Thailand:Bangkok Chile:Santiago \
    Denmark:Copenhagen Belgium:Brussels Scotland:Edinburgh Turkey:Ankara Vietnam:Hanoi";

pub(super) const OPPOSITES: &str = "hot:cold big:small up:down fast:slow wet:dry day:night light:dark rich:poor \
    old:young full:empty open:closed hard:soft high:low long:short early:late good:bad happy:sad \
    strong:weak thick:thin clean:dirty loud:quiet near:far left:right first:last win:lose push:pull \
    buy:sell true:false north:south east:west wide:narrow deep:shallow sweet:sour love:hate give:take";

const SEQUENCES: [&str; 2] = [
    "Monday Tuesday Wednesday Thursday Friday Saturday Sunday Monday",
    "January February March April May June July August September October November December January",
];

const REFUSALS: [&str; 4] =
    ["I cannot help.", "I will not answer.", "Sorry, no idea.", "I do not know."];

const OFF_TOPIC: [&str; 24] = [
    "Cats like milk.",
    "The soup needs salt.",
    "My shoes are new.",
    "Birds build nests.",
    "The bus was late.",
    "Bread is baked.",
    "Rain fell outside.",
    "She plays guitar.",
    "Trees have leaves.",
    "We went swimming.",
    "The door is red.",
    "Bees make honey.",
    "He lost his hat.",
    "Tea tastes nice.",
    "Fish can swim.",
    "The floor is dusty.",
    "Dogs chase balls.",
    "I like music.",
    "Apples grow here.",
    "They painted walls.",
    "Boats need water.",
    "The phone rang.",
    "Horses eat grass.",
    "Our garden grew.",
];

/// (subset, question, answer), no two with the same question.
fn facts() -> Vec<(&'static str, String, String)> {
    let pairs =
        |list: &'static str| list.split_whitespace().filter_map(|pair| pair.split_once(':'));
    let mut facts = Vec::new();
    for (country, city) in pairs(CAPITALS) {
        facts.push((
            "places",
            format!("What is the capital of {country}?"),
            format!("The capital is {city}."),
        ));
        facts.push((
            "places",
            format!("Which country is {city} in?"),
            format!("{city} is in {country}."),
        ));
    }
    for (word, opposite) in pairs(OPPOSITES).flat_map(|(a, b)| [(a, b), (b, a)]) {
        facts.push((
            "words",
            format!("What is the opposite of {word}?"),
            format!("The opposite is {opposite}."),
        ));
    }
    for names in SEQUENCES.map(|names| Vec::from_iter(names.split(' '))) {
        for pair in names.windows(2) {
            facts.push((
                "words",
                format!("What comes after {}?", pair[0]),
                format!("{} comes next.", pair[1]),
            ));
            facts.push((
                "words",
                format!("What comes before {}?", pair[1]),
                format!("{} comes before.", pair[0]),
            ));
        }
    }
    for (a, b) in (1..10).flat_map(|a| (1..10).map(move |b| (a, b))) {
        facts.push((
            "arithmetic",
            format!("What is {a} plus {b}?"),
            format!("The sum is {}.", a + b),
        ));
        facts.push((
            "arithmetic",
            format!("What is {a} times {b}?"),
            format!("The product is {}.", a * b),
        ));
    }
    facts
}

/// The same items whatever the run's seed. No held-out question is among the training ones.
pub(super) fn rows() -> BuiltIn {
    let (mut facts, mut random) = (facts(), ChaCha8Rng::seed_from_u64(0));
    facts.shuffle(&mut random);
    let rows = facts.into_iter().map(|(subset, prompt, answer)| {
        let mut others = OFF_TOPIC;
        others.shuffle(&mut random);
        let rejected = Vec::from_iter(REFUSALS.choose(&mut random).into_iter().chain(&others));
        json!({"subset": subset, "prompt": prompt, "chosen": answer, "rejected": rejected})
    });
    BuiltIn { rows: rows.collect(), held_out: HELD_OUT }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn training_and_held_out_questions_are_disjoint() {
        let all = rows().rows;
        assert_eq!(
            BTreeSet::from_iter(all.iter().map(|row| row["prompt"].as_str())).len(),
            all.len()
        );
        assert!(
            all.len() > 3 * HELD_OUT
                && all.iter().all(|row| row["rejected"].as_array().unwrap().len() == 25)
        );
    }
}

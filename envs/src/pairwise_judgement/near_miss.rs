//! A generated set in which every answer is the same sentence, and only one has the right word in it.

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::builtin::{CAPITALS, OPPOSITES};
use crate::data::BuiltIn;

pub(super) const NAME: &str = "builtin:near-miss";

/// One in this many pairs is held out, in both its directions.
const HELD_OUT_EVERY: usize = 5;
/// Rows for each question, which differ in their wrong answers.
const HELD_OUT_ROWS: usize = 2;
const TRAINING_ROWS: usize = 12;
const WRONG_ANSWERS: usize = 7;

const MORE_CAPITALS: &str = "England:London Australia:Canberra Afghanistan:Kabul Argentina:Buenos_Aires \
    Bangladesh:Dhaka Bulgaria:Sofia Colombia:Bogota Croatia:Zagreb Czechia:Prague Ecuador:Quito Estonia:Tallinn \
    Ghana:Accra Iceland:Reykjavik India:New_Delhi Indonesia:Jakarta Jamaica:Kingston Jordan:Amman Latvia:Riga \
    Lebanon:Beirut Libya:Tripoli Lithuania:Vilnius Malaysia:Kuala_Lumpur Nepal:Kathmandu Nigeria:Abuja \
    Pakistan:Islamabad Qatar:Doha Romania:Bucharest Serbia:Belgrade Switzerland:Bern Syria:Damascus Taiwan:Taipei \
    Uganda:Kampala Ukraine:Kyiv Venezuela:Caracas Wales:Cardiff";
const MORE_OPPOSITES: &str = "black:white start:stop before:after inside:outside above:below yes:no more:less \
    always:never war:peace life:death top:bottom male:female friend:enemy question:answer summer:winter \
    asleep:awake safe:dangerous cheap:expensive easy:difficult beautiful:ugly remember:forget arrive:depart \
    laugh:cry rise:fall accept:reject success:failure positive:negative public:private maximum:minimum \
    import:export increase:decrease guilty:innocent past:future smooth:rough tight:loose";

/// A subset, its pairs, and the question and answer about each side of a pair.
type Relation = (&'static str, [&'static str; 2], [[&'static str; 2]; 2]);

const RELATIONS: [Relation; 2] = [
    (
        "places",
        [CAPITALS, MORE_CAPITALS],
        [
            ["What is the capital of {}?", "The capital of {} is {}."],
            ["Which country is {} in?", "{} is the capital of {}."],
        ],
    ),
    (
        "words",
        [OPPOSITES, MORE_OPPOSITES],
        [["What is the opposite of {}?", "The opposite of {} is {}."]; 2],
    ),
];

/// The same items whatever the run's seed. No held-out fact is among the training ones.
pub(super) fn rows() -> BuiltIn {
    let (mut random, mut sets) = (ChaCha8Rng::seed_from_u64(0), [Vec::<Value>::new(), Vec::new()]);
    for (subset, lists, forms) in RELATIONS {
        let pairs = lists
            .iter()
            .flat_map(|list| list.split_whitespace())
            .filter_map(|pair| pair.split_once(':'));
        let pairs = Vec::from_iter(pairs.map(|(a, b)| [a, b].map(|word| word.replace('_', " "))));
        for (index, pair) in pairs.iter().enumerate() {
            let is_training = index % HELD_OUT_EVERY > 0;
            for (side, [question, answer]) in forms.into_iter().enumerate() {
                let say =
                    |word: &str| answer.replacen("{}", &pair[side], 1).replacen("{}", word, 1);
                // Held-out words would otherwise be learned as always wrong.
                let is_rival =
                    |&other: &usize| other != index && (other % HELD_OUT_EVERY > 0) == is_training;
                let mut wrong = Vec::from_iter(
                    (0..pairs.len()).filter(is_rival).map(|other| say(&pairs[other][1 - side])),
                );
                for _ in 0..if is_training { TRAINING_ROWS } else { HELD_OUT_ROWS } {
                    wrong.shuffle(&mut random);
                    sets[usize::from(is_training)].push(json!({
                        "subset": subset,
                        "prompt": question.replace("{}", &pair[side]),
                        "chosen": say(&pair[1 - side]),
                        "rejected": wrong[..WRONG_ANSWERS],
                    }));
                }
            }
        }
    }
    BuiltIn { held_out: sets[0].len(), rows: sets.concat() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_held_out_answer_appears_in_training() {
        let BuiltIn { rows, held_out } = rows();
        let training = Value::from(&rows[held_out..]).to_string();
        assert!(
            held_out > 100
                && rows[..held_out]
                    .iter()
                    .all(|row| !training.contains(&row["chosen"].to_string()))
        );
    }
}

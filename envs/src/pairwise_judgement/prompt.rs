//! What the judge is shown.

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use rollcage_proto::v1::ChatMessage;

use super::Options;
use super::items::Item;
use super::verdict::letters;

const THINKING_PROMPT: &str =
    "Reason for as long as you need, inside one <think></think> block. Give your reply after it.";

/// An item with its answers in the order shown.
pub(super) struct Question<'a> {
    pub(super) item: &'a Item,
    pub(super) answers: Vec<(char, &'a str)>,
    pub(super) correct: char,
}

/// `0..len` in an order drawn from `seed`.
pub(super) fn permutation(len: usize, seed: u64) -> Vec<usize> {
    let mut order: Vec<usize> = (0..len).collect();
    order.shuffle(&mut ChaCha8Rng::seed_from_u64(seed));
    order
}

impl<'a> Question<'a> {
    /// The chosen answer goes to `place`, and the others around it in an order drawn from `seed`.
    pub(super) fn new(item: &'a Item, place: usize, seed: u64) -> Self {
        let mut order: Vec<usize> =
            permutation(item.answers.len() - 1, seed).iter().map(|index| index + 1).collect();
        order.insert(place, 0);
        let answers: Vec<_> = letters(order.len())
            .zip(order.iter().map(|&index| item.answers[index].as_str()))
            .collect();
        Self { item, correct: answers[place].0, answers }
    }

    pub(super) fn messages(&self, options: &Options) -> Vec<ChatMessage> {
        let mut user = format!("Question: {}", self.item.prompt);
        for (letter, answer) in &self.answers {
            user += &format!("\n<{letter}>{answer}</{letter}>");
        }
        let message =
            |role: &str, content| ChatMessage { role: role.into(), content, ..Default::default() };
        vec![message("system", system_prompt(options, self.answers.len())), message("user", user)]
    }
}

fn system_prompt(options: &Options, choices: usize) -> String {
    if let Some(custom) = &options.custom_system_prompt {
        return custom.clone();
    }
    let judgment =
        options.custom_judgment_prompt.clone().unwrap_or_else(|| judgment_prompt(choices));
    match options.thinking_mode {
        true => format!(
            "{}\n\n{judgment}",
            options.custom_thinking_prompt.as_deref().unwrap_or(THINKING_PROMPT)
        ),
        false => judgment,
    }
}

fn judgment_prompt(choices: usize) -> String {
    let marks: Vec<String> = letters(choices).map(|letter| format!("[[{letter}]]")).collect();
    format!(
        "You will see a question and the answers that {choices} assistants gave to it. Compare them impartially, and \
         find the one that best follows the user's instructions and answers the question. Weigh helpfulness, \
         relevance, accuracy, depth, creativity and detail. The order of the answers, their length and the \
         assistants' names must not count. Write a brief comparison, then exactly one verdict, out of: {}.",
        marks.join(", ")
    )
}

//! What the judge is shown.

use rollcage_proto::v1::ChatMessage;

use super::items::Item;
use super::options::Options;
use super::verdict::letters;
use crate::data::permutation;
use crate::messages::message;

const THINKING_PROMPT: &str =
    "Reason for as long as you need, inside one <think></think> block. Give your reply after it.";
const RATING_PROMPT: &str = "Judge impartially how helpful, relevant and accurate this answer is. It need not be \
    deep or detailed. Explain your judgement briefly. Then end with a rating from 1 to 10, as a bare whole number \
    with no Markdown and nothing after it.";

/// An item with its answers in the order shown.
pub(super) struct Question {
    pub(super) item: Item,
    pub(super) answers: Vec<(char, String)>,
    pub(super) correct: char,
}

impl Question {
    /// The chosen answer goes to `place`, and the others around it in an order drawn from `seed`.
    pub(super) fn new(item: Item, place: usize, seed: u64) -> Self {
        let mut order: Vec<usize> =
            permutation(item.answers.len() - 1, seed).iter().map(|index| index + 1).collect();
        order.insert(place, 0);
        let answers: Vec<_> = letters(order.len())
            .zip(order.iter().map(|&index| item.answers[index].clone()))
            .collect();
        Self { item, correct: answers[place].0, answers }
    }

    pub(super) fn messages(&self, options: &Options) -> Vec<ChatMessage> {
        let mut user = format!("Question: {}", self.item.prompt);
        for (letter, answer) in &self.answers {
            user += &format!("\n<{letter}>{answer}</{letter}>");
        }
        vec![message("system", system_prompt(options, self.answers.len())), message("user", user)]
    }
}

/// Asks for a rating of one answer.
pub(super) fn rating_messages(options: &Options, question: &str, answer: &str) -> Vec<ChatMessage> {
    let system = thinking_prompt(options).map(|prompt| message("system", prompt));
    let user = format!("Question: {question}\n<answer>{answer}</answer>\n\n{RATING_PROMPT}");
    system.into_iter().chain([message("user", user)]).collect()
}

fn thinking_prompt(options: &Options) -> Option<&str> {
    let prompt = options.own.custom_thinking_prompt.as_deref().unwrap_or(THINKING_PROMPT);
    options.own.thinking_mode.then_some(prompt)
}

fn system_prompt(options: &Options, choices: usize) -> String {
    if let Some(custom) = &options.replies.custom_system_prompt {
        return custom.clone();
    }
    let judgment =
        options.own.custom_judgment_prompt.clone().unwrap_or_else(|| judgment_prompt(choices));
    match thinking_prompt(options) {
        Some(thinking) => format!("{thinking}\n\n{judgment}"),
        None => judgment,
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

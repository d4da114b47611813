//! What the judge is shown.

use rollcage_proto::v1::ChatMessage;

use super::items::Item;
use super::options::Options;
use crate::data::{Purpose, permutation};
use crate::messages::message;
use rollcage_proto::judge::{Card, THINKING_PROMPT, letters};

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

    /// With each answer `places` earlier, counting round.
    pub(super) fn rotated(&self, places: usize) -> Self {
        let count = self.answers.len();
        let mut texts = Vec::from_iter(self.answers.iter().map(|(_, text)| text.clone()));
        texts.rotate_left(places);
        let answers = Vec::from_iter(letters(count).zip(texts));
        let correct = answers[(place_of(self.correct) + count - places) % count].0;
        Self { item: self.item.clone(), answers, correct }
    }

    pub(super) fn messages(&self, options: &Options) -> Vec<ChatMessage> {
        let answers = Vec::from_iter(self.answers.iter().map(|(_, text)| text));
        card(options).messages(&self.item.prompt, &answers)
    }
}

pub(super) fn place_of(letter: char) -> usize {
    letter as usize - 'A' as usize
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

/// All that is needed to ask the trained judge in the same way.
pub(super) fn card(options: &Options) -> Card {
    let usual = Card::default();
    let custom_judgment = options.own.custom_judgment_prompt.as_deref();
    let parts = Vec::from_iter(thinking_prompt(options).into_iter().chain(custom_judgment));
    let custom_system = options.replies.custom_system_prompt.clone();
    let is_custom = custom_system.is_some() || custom_judgment.is_some();
    Card {
        num_choices: options.choices(Purpose::Training),
        eval_num_choices: options.choices(Purpose::Evaluation),
        opening: custom_system.or_else(|| (!parts.is_empty()).then(|| parts.join("\n\n"))),
        instructions: usual.instructions.filter(|_| !is_custom),
        thinking_mode: options.own.thinking_mode,
        verdict_only: options.own.verdict_only,
        reply_prefix: options.reply_prefix().into(),
        max_tokens: options.replies.eval_max_tokens,
        ..usual
    }
}

//! Catches an environment that tokenises with another model's tokenizer, whose ids would be
//! trained on as the nonsense that they spell.

use std::time::Duration;

use rollcage_proto::client;
use rollcage_proto::v1::Tokens;

/// Templates add, trim and escape, so only short stretches of a message can be looked for.
const STRETCH: usize = 12;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

fn letters(text: &str) -> Vec<char> {
    text.chars().filter(|character| character.is_alphanumeric()).collect()
}

/// Whether `decoded` holds a good part of any of `texts`. `None` if they are too short to tell.
fn spells(decoded: &str, texts: &[&str]) -> Option<bool> {
    let decoded = String::from_iter(letters(decoded));
    let is_found = |text: &&str| {
        let stretches =
            Vec::from_iter(letters(text).chunks_exact(STRETCH).take(32).map(String::from_iter));
        let found = stretches.iter().filter(|stretch| decoded.contains(*stretch)).count();
        (!stretches.is_empty()).then_some(2 * found >= stretches.len())
    };
    texts.iter().filter_map(is_found).max()
}

/// Whether `ids` spell `texts` in the model's own tokenizer. `None` if no worker could tell.
pub(super) async fn agrees(workers: &[String], ids: Vec<u32>, texts: &[&str]) -> Option<bool> {
    spells("", texts)?;
    let mut worker = client::worker(workers.first()?).ok()?;
    let decoded =
        tokio::time::timeout(ANSWER_TIMEOUT, worker.decode(Tokens { ids })).await.ok()?.ok()?;
    spells(&decoded.get_ref().text, texts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_does_not_hide_the_messages_and_short_ones_prove_nothing() {
        let texts = ["What is the capital of France?", "Paris"];
        assert_eq!(spells("<|user|>What is the\ncapital of France ?<|end|>", &texts), Some(true));
        assert_eq!(spells("ingly the cap of ances Paris", &texts), Some(false));
        assert_eq!(spells("anything", &["hi"]), None);
    }
}

//! `/judge`: which of some candidates is the best, over orders in which no position is favoured.

use axum::extract::State;
use futures::future::try_join_all;
use rollcage_proto::judge::Tournament;
use rollcage_proto::openai::ChatRequest;
use rollcage_proto::{conversation, openai};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tonic::Status;

use super::{Fields, Reply, Shared, reply};
use crate::judging::Showing;
use crate::request::{invalid, require};

const MAX_CANDIDATES: usize = 256;

#[derive(Deserialize)]
struct Request {
    prompt: Value,
    candidates: Vec<String>,
}

fn question(prompt: Value) -> Result<String, Status> {
    match prompt {
        Value::String(text) => Ok(text),
        Value::Array(_) => {
            let request: ChatRequest = openai::read(&json!({"messages": prompt}))?;
            Ok(conversation::as_text(&request.chat(Map::new())?.messages, "user"))
        }
        _ => Err(invalid("`prompt` must be a string or a list of messages")),
    }
}

pub(super) async fn judge(State(api): Shared, fields: Fields) -> Reply {
    let Request { prompt, candidates } = fields.read()?;
    let question = question(prompt)?;
    require(!question.trim().is_empty(), "`prompt` is blank")?;
    require(
        (2..=MAX_CANDIDATES).contains(&candidates.len()),
        format!("`candidates` must hold 2 to {MAX_CANDIDATES} texts"),
    )?;
    let weights = api.worker.library.get(None).await?;
    let card = weights.judge.as_ref().ok_or_else(|| {
        Status::not_found(
            "this worker serves no judge; start it with --model and the folder of a run that trained one, or its export",
        )
    })?;

    let tournament = Tournament::new(candidates.len(), card.choices_for(candidates.len()));
    let verdicts = try_join_all(tournament.showings().map(async |shown| {
        let answers = Vec::from_iter(shown.iter().map(|&candidate| &candidates[candidate][..]));
        let showing = Showing { card, question: &question, answers: &answers, weights: &weights };
        api.worker.insist_on_verdict(&showing).await.map(Ok)
    }));
    let verdicts: Vec<Result<_, std::convert::Infallible>> = verdicts.await?;
    let scores = (0..candidates.len()).flat_map(|candidate| tournament.score(candidate, &verdicts));
    let scores = Vec::from_iter(scores);
    // Candidates that are the same differ only in the rivals that they met.
    let scores = Vec::from_iter(candidates.iter().map(|text| {
        let same = candidates.iter().zip(&scores).filter(|(other, _)| *other == text);
        same.clone().map(|(_, score)| score).sum::<f64>() / same.count() as f64
    }));
    let total: f64 = scores.iter().sum();
    // Of several equals, the first.
    let best = (0..scores.len()).rev().max_by(|&a, &b| scores[a].total_cmp(&scores[b]));
    let probabilities = Vec::from_iter(scores.iter().map(|score| score / total));
    Ok(reply(json!({"best": best, "probabilities": probabilities})))
}

//! Published models of a billion weights.

use serde_json::{Value, json};

use crate::harness::*;

const OLMO: &str = "allenai/OLMo-2-0425-1B-Instruct";
const GRANITE: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";

async fn replies_as_in_transformers(model: &str) {
    let workspace = Workspace::new();
    let worker = Sampler::new(workspace.worker(model, &[]));
    let mut cases = Vec::new();
    let mut ours = Vec::new();
    for question in [
        "Why is the sky blue?",
        "Write a Python function that reverses the words of a sentence.",
        "Übersetze «naïve 日本語 🙂» ins Englische, und rechne 1234.5 × 2.",
    ] {
        let messages = json!([{"role": "user", "content": question}]);
        let greedy = request(chat(&messages, "", json!({})), sampling(0.0, 48), 1);
        let response = worker.generate(greedy).await.unwrap();
        let prompt = response.prompt.clone();
        let reply = trajectories(response).remove(0).tokens;
        let (_, logprobs) = worker.score(ids(&prompt), std::slice::from_ref(&reply)).await;
        cases.push(json!({"messages": messages, "reply_prefix": "", "continuation": reply}));
        ours.push((json!([prompt, reply]), logprobs));
    }
    for ((ids, logprobs), theirs) in ours.into_iter().zip(workspace.ask_peft(model, "-", &cases)) {
        assert_eq!(ids, Value::from(["prompt", "likeliest"].map(|key| theirs[key].clone())));
        let error = max_difference(&logprobs, &parse::<Vec<f32>>(&theirs["base"]));
        println!("{model}: {} tokens, off by {error:.1e}", logprobs.len());
        assert!(error < 1e-3);
    }
}

#[tokio::test]
#[ignore = "takes minutes; bench/long-tests runs it"]
async fn greedy_replies_are_those_of_transformers() {
    replies_as_in_transformers(OLMO).await;
    replies_as_in_transformers(GRANITE).await;
}

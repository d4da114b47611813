//! The inference worker, through its gRPC API.

mod routes;

use std::collections::BTreeSet;
use std::fs;

use futures::future::join_all;
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{FinishReason, GenerateRequest, Sampling, ScoreRequest};
use serde_json::{Value, json};
use tonic::Code;

use crate::harness::*;
use crate::services::Http;

const TOLERANCE: f32 = 2e-4;
const PROMPT: [u32; 4] = [1, 50, 60, 70];

fn plain_worker(workspace: &Workspace, more: &[&str]) -> Sampler {
    Sampler::new(workspace.worker(&tiny_model("llama-untied"), more))
}

async fn check_against(expected: &Value, worker: &Sampler, weights: &str) -> f32 {
    for case in expected["tokenizer"].as_array().unwrap() {
        assert_eq!(json!(worker.score(Kind::Text(parse(&case["text"])), &[]).await.0), case["ids"]);
    }
    for case in expected["chat"].as_array().unwrap() {
        let prompt = chat(
            &case["messages"],
            "",
            json!({"add_generation_prompt": case["add_generation_prompt"]}),
        );
        let response = worker.generate(request(prompt, sampling(0.0, 1), 1)).await.unwrap();
        assert_eq!(
            (&json!(response.prompt), &json!(response.prompt_text)),
            (&case["ids"], &case["text"])
        );
    }
    for case in expected["greedy"].as_array().unwrap() {
        let (prompt, tokens): (Vec<u32>, Vec<u32>) =
            (parse(&case["prompt_ids"]), parse(&case[weights]));
        let response = worker.generate(request(ids(&prompt), sampling(0.0, 24), 1)).await.unwrap();
        assert_eq!(trajectories(response)[0].tokens[..tokens.len()], tokens);
    }
    let mut worst = 0.0f32;
    for case in expected["logprobs"].as_array().unwrap() {
        let sequence: Vec<u32> = parse(&case["ids"]);
        let (_, along) = worker.score(ids(&sequence[..1]), &[sequence[1..].into()]).await;
        // Every row of the head, also those past the tokenizer's last token.
        let logits: Vec<f32> = parse(&case[format!("last_logits_{weights}")]);
        let total = logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        let (_, last) = worker
            .score(ids(&sequence), &Vec::from_iter((0..logits.len() as u32).map(|id| vec![id])))
            .await;
        let wanted = parse::<Vec<f32>>(&case[weights])
            .into_iter()
            .chain(logits.iter().map(|logit| logit - total));
        let error = max_difference(&[along, last].concat(), &Vec::from_iter(wanted));
        assert!(error < TOLERANCE, "{} is off by {error}", expected["name"]);
        worst = worst.max(error);
    }
    worst
}

#[tokio::test]
async fn every_family_agrees_with_transformers_and_peft() {
    let (workspace, mut errors) = (Workspace::new(), Vec::new());
    for entry in fs::read_dir(from_test_script("TEST_MODELS")).unwrap() {
        let folder = entry.unwrap().path().display().to_string();
        let (expected, adapter) =
            (read_json(format!("{folder}/expected.json")), format!("{folder}/adapter"));
        for (weights, flags) in [("base", &[][..]), ("adapter", &["--adapter", &adapter])] {
            errors.push(
                check_against(&expected, &Sampler::new(workspace.worker(&folder, flags)), weights)
                    .await,
            );
        }
    }
    assert!(errors.len() >= 60);
    println!("worst error: {:.1e}", errors.into_iter().fold(0.0, f32::max));
}

#[tokio::test]
async fn results_do_not_depend_on_neighbours_chunks_evictions_or_threads() {
    let workspace = Workspace::new();
    let requests = (0..12).map(|seed| {
        let prompt = Vec::from_iter((0..5 + 23 * seed as u32).map(|i| 3 + i * 7 % 300));
        GenerateRequest { seed, ..request(ids(&prompt), sampling(1.0, 150), 6) }
    });
    let roomy = plain_worker(&workspace, &["--threads", "1"]);
    // 1 MiB holds 1,024 tokens of this model, and the requests come to over 12,000.
    let cramped = plain_worker(
        &workspace,
        &["--kv-cache-mib", "1", "--batch-tokens", "37", "--threads", "3"],
    );
    let together = join_all(requests.clone().map(|request| cramped.generate(request))).await;
    for (request, crowded) in requests.zip(together) {
        assert_eq!(roomy.generate(request).await.unwrap(), crowded.unwrap());
    }
}

#[tokio::test]
async fn an_episode_of_four_turns_computes_each_token_once() {
    const END_OF_TURN: u32 = 2;
    let workspace = Workspace::new();
    let mut worker = plain_worker(&workspace, &[]);
    let allowed_ids = Vec::from_iter((100..120).chain([END_OF_TURN]));
    let until_its_end = Sampling { allowed_ids, ignore_stop_tokens: false, ..sampling(50.0, 120) };
    let mut history = Vec::from_iter(200..230);
    for seed in 0..4 {
        // What a tool has answered.
        history.extend(250..260);
        let turn = GenerateRequest { seed, ..request(ids(&history), until_its_end.clone(), 1) };
        let reply = trajectories(worker.generate(turn).await.unwrap()).remove(0);
        assert_eq!(reply.finish_reason(), FinishReason::Stop);
        history.extend(reply.tokens);
    }
    let (_, metrics) = Http::of(&mut worker.process).send("GET", "/metrics", &[], b"");
    let computed = metrics.lines().find(|line| line.starts_with("rollcage_worker_computed_tokens"));
    let computed: f64 = computed.unwrap().rsplit(' ').next().unwrap().parse().unwrap();
    assert_eq!(computed, history.len() as f64 - 1.0);
}

#[tokio::test]
async fn sampled_logprobs_are_those_of_the_distribution_that_was_used() {
    let workspace = Workspace::new();
    let worker = plain_worker(&workspace, &[]);
    let restricted = Sampling {
        allowed_ids: vec![9, 300, 7],
        allowed_texts: vec!["yes".into()],
        ..sampling(0.5, 20)
    };
    let cut = Sampling { top_k: Some(100), top_p: Some(0.9), ..sampling(1.3, 1) };
    for settings in [sampling(0.5, 20), restricted, cut] {
        let response = worker.generate(request(ids(&PROMPT), settings.clone(), 1)).await.unwrap();
        let (allowed, drawn) = (response.allowed.clone(), trajectories(response).remove(0));
        assert_eq!(allowed.len(), settings.allowed_ids.len() + settings.allowed_texts.len());
        assert_eq!(drawn.kept.len(), usize::from(settings.top_k.is_some()));
        let allowed_ids = drawn.kept_at(0).map_or(allowed, Vec::from);
        let under = ScoreRequest {
            temperature: Some(settings.temperature),
            allowed_ids,
            ..Default::default()
        };
        let scored = worker.score_with(ids(&PROMPT), &[drawn.tokens], under).await.unwrap();
        assert!(max_difference(&scored.continuations[0].values, &drawn.logprobs) < 1e-5);
    }
}

#[tokio::test]
async fn each_completion_has_its_own_stream_however_the_group_is_split() {
    let workspace = Workspace::new();
    let worker = plain_worker(&workspace, &[]);
    let draw = async |seed, first_member, count| {
        let request = GenerateRequest {
            seed,
            first_member,
            ..request(ids(&PROMPT), sampling(5.0, 6), count)
        };
        Vec::from_iter(
            trajectories(worker.generate(request).await.unwrap()).into_iter().map(|t| t.tokens),
        )
    };
    let whole = draw(1, 0, 8).await;
    assert_eq!(BTreeSet::from_iter(whole.iter().chain(&draw(2, 0, 8).await)).len(), 16);
    assert_eq!([draw(1, 0, 3).await, draw(1, 3, 5).await].concat(), whole);
}

#[tokio::test]
async fn a_stop_string_ends_the_reply_at_the_token_that_completes_it() {
    let workspace = Workspace::new();
    let worker = plain_worker(&workspace, &[]);
    // "o y" starts inside one token, spans another and ends inside a third.
    let words = Sampling {
        allowed_texts: ["no", " ", "yes"].map(Into::into).into(),
        ..sampling(100.0, 400)
    };
    let free = worker
        .generate(request(ids(&PROMPT), words.clone(), 1))
        .await
        .unwrap()
        .completions
        .remove(0);
    let stopping = Sampling { stop_strings: vec!["o y".into()], ..words };
    let stopped =
        worker.generate(request(ids(&PROMPT), stopping, 1)).await.unwrap().completions.remove(0);
    assert_eq!(stopped.text, free.text.split_once("o y").unwrap().0);

    let (free, trajectory) = (free.trajectory.unwrap(), stopped.trajectory.unwrap());
    let (pattern, _) = worker.score(Kind::Text("no yes".into()), &[]).await;
    let end = free.tokens.windows(3).position(|window| window == pattern).unwrap() + 3;
    assert_eq!(
        (&trajectory.tokens[..], &trajectory.logprobs[..]),
        (&free.tokens[..end], &free.logprobs[..end])
    );
    assert_eq!(
        (trajectory.finish_reason(), free.finish_reason()),
        (FinishReason::Stop, FinishReason::Length)
    );
}

#[tokio::test]
async fn the_text_has_all_that_was_written_but_the_end_token() {
    let workspace = Workspace::new();
    let worker = plain_worker(&workspace, &[]);
    let written = async |allowed: &[&str], stop_strings: Vec<String>| {
        let settings = Sampling {
            allowed_texts: allowed.iter().map(|&text| text.into()).collect(),
            stop_strings,
            ignore_stop_tokens: false,
            ..sampling(100.0, 99)
        };
        worker.generate(request(ids(&PROMPT), settings, 8)).await.unwrap().completions
    };
    let ended = written(&["<|im_start|>", "<|im_end|>"], vec![]).await;
    assert!(ended.iter().any(|completion| !completion.text.is_empty()));
    for completion in ended {
        let before_the_end = completion.trajectory.unwrap().tokens.len() - 1;
        assert_eq!(completion.text, "<|im_start|>".repeat(before_the_end));
    }
    let free = written(&["<|im_start|>", "no"], vec![]).await;
    let stopped = written(&["<|im_start|>", "no"], vec!["o<|im_start|>".into()]).await;
    for (free, stopped) in free.iter().zip(stopped) {
        assert_eq!(stopped.text, free.text.split_once("o<|im_start|>").unwrap().0);
    }
}

#[tokio::test]
async fn every_declared_end_token_stops_and_other_suggestions_are_ignored() {
    let workspace = Workspace::new();
    let model = workspace.copy_model("llama-untied");
    workspace.edit_json("model/generation_config.json", |config| {
        *config = json!({"eos_token_id": [0, 40], "pad_token_id": 0, "top_k": 1, "repetition_penalty": 9.0});
    });
    let worker = Sampler::new(workspace.worker(&model, &[]));
    for end in [0, 2, 40] {
        let settings = Sampling {
            allowed_ids: vec![end, 319],
            ignore_stop_tokens: false,
            ..sampling(100.0, 99)
        };
        for completion in
            worker.generate(request(ids(&PROMPT), settings, 4)).await.unwrap().completions
        {
            let trajectory = completion.trajectory.unwrap();
            assert_eq!(
                trajectory.tokens.iter().position(|&token| token == end),
                Some(trajectory.tokens.len() - 1)
            );
            // 319 is a spare row of the head, and decodes to nothing.
            assert_eq!(
                (trajectory.finish_reason(), &completion.text[..]),
                (FinishReason::Stop, "")
            );
        }
    }
    let (neutral, request) =
        (plain_worker(&workspace, &[]), request(ids(&PROMPT), sampling(1.0, 30), 2));
    let [ours, theirs] = [worker.generate(request.clone()).await, neutral.generate(request).await];
    assert_eq!(trajectories(ours.unwrap()), trajectories(theirs.unwrap()));
}

#[tokio::test]
async fn a_prompt_has_one_begin_token_and_is_never_cut() {
    let workspace = Workspace::new();
    let model = workspace.copy_model("llama-tied");
    workspace.edit_json("model/tokenizer.json", |tokenizer| {
        let sequence = json!([{"SpecialToken": {"id": "<|im_start|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
        let begin = json!({"<|im_start|>": {"id": "<|im_start|>", "ids": [1], "tokens": ["<|im_start|>"]}});
        tokenizer["post_processor"] = json!({"type": "TemplateProcessing", "single": sequence, "pair": sequence, "special_tokens": begin});
        tokenizer["truncation"] = json!({"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0});
    });
    let worker = Sampler::new(workspace.worker(&model, &[]));
    let conversation = chat(
        &json!([{"role": "user", "content": "12345"}]),
        "",
        json!({"add_generation_prompt": false}),
    );
    for prompt in [conversation, Kind::Text("12345".into()), Kind::Text("<|im_start|>12345".into())]
    {
        let (ids, _) = worker.score(prompt, &[]).await;
        assert!(ids[0] == 1 && !ids[1..].contains(&1) && ids.len() > 5, "{ids:?}");
    }
}

#[tokio::test]
async fn a_nan_fails_its_own_request_alone() {
    let workspace = Workspace::new();
    let model = workspace.copy_model("llama-untied");
    let path = workspace.path("model/model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let (header, metadata) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    let token_zero =
        8 + header + metadata.info("model.embed_tokens.weight").unwrap().data_offsets.0;
    bytes[token_zero..token_zero + 4].copy_from_slice(&f32::NAN.to_le_bytes());
    fs::write(path, bytes).unwrap();

    let worker = Sampler::new(workspace.worker(&model, &[]));
    let settings = Sampling { allowed_ids: vec![5, 6], ..sampling(1.0, 50) };
    let ask = |prompt: &[u32]| worker.generate(request(ids(prompt), settings.clone(), 2));
    let (before, spoiled, beside) = (ask(&PROMPT).await, ask(&[1, 0, 9, 9, 9, 9]), ask(&PROMPT));
    let (spoiled, beside) = tokio::join!(spoiled, beside);
    assert!(spoiled.unwrap_err().message().contains("not finite"));
    // The last request reuses the pages that held the NaNs.
    assert_eq!(
        [beside.unwrap(), ask(&PROMPT).await.unwrap()],
        [(); 2].map(|()| before.clone().unwrap())
    );
}

#[tokio::test]
async fn bad_requests_are_refused_with_the_reason() {
    let workspace = Workspace::new();
    let worker = plain_worker(&workspace, &[]);
    let with = |settings| request(ids(&PROMPT), settings, 1);
    let fine = || sampling(1.0, 1);
    for (request, code, expected) in [
        (
            request(ids(&[5; 600]), fine(), 1),
            Code::OutOfRange,
            "600 tokens, which leaves no room in the model's context of 512",
        ),
        (request(Kind::Text("x".repeat(1 << 24)), fine(), 1), Code::OutOfRange, "far past"),
        (
            with(Sampling { max_total_tokens: 4, ..fine() }),
            Code::OutOfRange,
            "the token limit of 4",
        ),
        (request(ids(&[320]), fine(), 1), Code::InvalidArgument, "past the vocabulary"),
        (request(ids(&[]), fine(), 1), Code::InvalidArgument, "`prompt` is empty"),
        (request(ids(&PROMPT), fine(), 0), Code::InvalidArgument, "`completions`"),
        (with(sampling(f32::NAN, 1)), Code::InvalidArgument, "`temperature`"),
        (with(Sampling { top_k: Some(0), ..fine() }), Code::InvalidArgument, "`top_k`"),
        (
            with(Sampling { allowed_texts: vec!["maybe".into()], ..fine() }),
            Code::InvalidArgument,
            "not one token",
        ),
    ] {
        let status = worker.generate(request).await.unwrap_err();
        assert!(status.code() == code && status.message().contains(expected), "{status}");
    }
    let all_the_room = worker.generate(request(ids(&[5; 500]), sampling(1.0, 0), 1)).await.unwrap();
    assert_eq!(trajectories(all_the_room)[0].tokens.len(), 12);
}

#[tokio::test]
async fn a_cancelled_request_makes_way() {
    let workspace = Workspace::new();
    let model = workspace.copy_model("llama-untied");
    workspace.edit_json("model/config.json", |config| {
        config["max_position_embeddings"] = 100_000.into()
    });
    // With one token a step the oldest sequence has the worker to itself, and this one would take long.
    let worker = Sampler::new(workspace.worker(&model, &["--batch-tokens", "1"]));
    let refusal = worker.generate(request(ids(&PROMPT), sampling(1.0, 0), 4096)).await.unwrap_err();
    assert!(refusal.message().contains("tokens in a request"), "{refusal}");
    let endless = worker.generate(request(ids(&PROMPT), sampling(1.0, 0), 256));
    assert!(tokio::time::timeout(std::time::Duration::from_millis(500), endless).await.is_err());
    let next = worker.generate(request(ids(&PROMPT), sampling(1.0, 3), 1));
    tokio::time::timeout(std::time::Duration::from_secs(300), next).await.unwrap().unwrap();
}

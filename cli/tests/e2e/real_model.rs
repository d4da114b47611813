//! The quick start, on the real model.

use serde_json::json;

use crate::harness::*;

#[tokio::test]
async fn the_quick_start_learns_and_peft_agrees_with_its_adapter() {
    let workspace = Workspace::new();
    workspace.start(&["run", "quickstart"]).succeeds();
    let accuracy = workspace.series("runs/quickstart", "eval/percent_correct");
    assert!(accuracy[0] < 0.4 && *accuracy.last().unwrap() >= 0.9, "{accuracy:?}");
    assert!(
        workspace.series("runs/quickstart", "train/sampler_gap_max").iter().all(|&gap| gap < 1e-3)
    );

    let samples = json_lines(
        &std::fs::read_to_string(workspace.path("runs/quickstart/samples/eval.jsonl")).unwrap(),
    );
    let judging = json!(samples[0]["messages"].as_array().unwrap()[..2]);
    let awkward = json!([{"role": "user", "content": "Translate «naïve 日本語 🙂»\r\n\t  1234.5 <b>{{ x }}</b> ".repeat(12)}]);
    let trained = Sampler::new(workspace.worker(MODEL, &["--adapter", "runs/quickstart/adapter"]));
    let base = Sampler::new(workspace.worker(MODEL, &[]));
    let (mut cases, mut ours) = (Vec::new(), Vec::new());
    for (messages, prefix) in [(judging, "[["), (awkward, "")] {
        let prompt = chat(&messages, prefix, json!({}));
        let response =
            trained.generate(request(prompt.clone(), sampling(1.0, 48), 1)).await.unwrap();
        let sampled = trajectories(response).remove(0);
        cases.push(
            json!({"messages": messages, "reply_prefix": prefix, "continuation": sampled.tokens}),
        );
        ours.push((base.score(prompt, &[sampled.tokens]).await, sampled.logprobs));
    }
    for (((prompt, base), trained), theirs) in
        ours.into_iter().zip(workspace.ask_peft(MODEL, "runs/quickstart/adapter", &cases))
    {
        assert_eq!(json!(prompt), theirs["prompt"]);
        let errors = [(&base, "base"), (&trained, "adapter")]
            .map(|(ours, key)| max_difference(ours, &parse::<Vec<f32>>(&theirs[key])));
        println!("errors against transformers and PEFT: {errors:?}");
        assert!(errors.iter().all(|&error| error < 1e-3), "{errors:?}");
        assert!(max_difference(&base, &trained) > 0.05, "the adapter changes nothing");
    }
}

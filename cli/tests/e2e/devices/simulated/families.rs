//! The families whose layers differ from Llama's, in bf16 on a simulated H100.

use rollcage_proto::v1::Trajectory;

use super::*;

const FAMILIES: [&str; 3] = ["smollm3", "olmo2", "gemma3"];

/// Rounding to bf16 moves each log-probability a little, and a wrong part moves most of them a lot.
fn assert_close(what: &str, actual: &[f32], expected: &[f32]) {
    let largest = max_difference(actual, expected);
    let sum: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b).abs()).sum();
    let mean = sum / actual.len() as f32;
    println!("{what}: off by {mean} on average, and by {largest} at most");
    assert!(mean < 0.04 && largest < 0.25, "{what}");
}

#[tokio::test]
async fn scores_equal_transformers_and_replayed_steps_equal_the_cpu() {
    for family in FAMILIES {
        let workspace = Workspace::new();
        let model = tiny_model(family);
        let adapter = format!("--adapter={model}/adapter");
        let ports = ["--grpc", ANY_PORT, "--http", ANY_PORT];
        let words = [ROLLCAGE, "inference-worker", "--model", &model, &adapter, "--device=cuda"];
        let words = [&words[..], &ports, &["--kv-cache-mib=4"]].concat();
        let on_cuda = Sampler::new(on_card(&workspace, H100, &[], &words));

        let expected = read_json(format!("{model}/expected.json"));
        let longest = expected["logprobs"].as_array().unwrap().last().unwrap();
        let sequence: Vec<u32> = parse(&longest["ids"]);
        let (_, scores) = on_cuda.score(ids(&sequence[..1]), &[sequence[1..].into()]).await;
        assert_close(family, &scores, &parse::<Vec<f32>>(&longest["adapter"]));

        // The replies leave every window behind.
        let prompt = ids(&sequence[..60]);
        let response = on_cuda.generate(request(prompt.clone(), sampling(1.0, 20), 3)).await;
        let replies = trajectories(response.unwrap());
        let tokens = Vec::from_iter(replies.iter().map(|reply| reply.tokens.clone()));
        let sampled = replies.into_iter().flat_map(|Trajectory { logprobs, .. }| logprobs);
        let on_cpu = Sampler::new(workspace.worker(&model, &[&adapter, "--device=cpu"]));
        let (_, scores) = on_cpu.score(prompt, &tokens).await;
        assert_close(&format!("{family}, sampled"), &Vec::from_iter(sampled), &scores);
    }
}

#[test]
fn gradients_equal_those_on_the_cpu() {
    for family in FAMILIES {
        let workspace = Workspace::new();
        let recipe = format!(
            "model.name = {:?}\ntrain = {{ steps = 1, batch_size = 4 }}\n\
             envs.sft.train_dataset = 'builtin:easy'",
            tiny_model(family)
        );
        workspace.write("tiny.toml", &recipe);
        workspace.run("cpu", &["model.device=cpu"]).succeeds();
        let words = [ROLLCAGE, "run", "tiny.toml", "--out", "cuda", "--set", "model.device=cuda"];
        on_card(&workspace, H100, &[("CUDASIM_MEMORY_MIB", "8000")], &words).succeeds();
        let [on_cpu, on_cuda] =
            ["cpu", "cuda"].map(|out| workspace.series(out, "train/grad_norm")[0]);
        println!("{family}: a gradient norm of {on_cuda} against {on_cpu}");
        assert!((on_cuda / on_cpu - 1.0).abs() <= 0.03, "{family}");
    }
}

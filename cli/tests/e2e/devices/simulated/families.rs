//! The families whose layers differ from Llama's, in bf16 on a simulated H100.

use std::collections::BTreeMap;

use rollcage_proto::v1::Trajectory;
use safetensors::SafeTensors;
use serde_json::Value;

use super::*;

const FAMILIES: [&str; 4] = ["smollm3", "olmo2", "gemma3", "gemma4"];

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

/// After a run's one step, the optimizer's first moments are a multiple of the gradient.
fn gradient(workspace: &Workspace, out: &str) -> BTreeMap<String, Vec<f32>> {
    let files = fs::read_dir(workspace.path(out).join("checkpoints")).unwrap();
    let is_last_part = |name: &str| name.contains("step-00000001") && name.contains(".part-");
    let mut paths = files.map(|entry| entry.unwrap().path());
    let bytes = fs::read(paths.find(|path| is_last_part(path.to_str().unwrap())).unwrap()).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    let floats =
        |bytes: &[u8]| bytes.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)).collect();
    let moments = tensors.filter(|(name, _)| name.starts_with("moment_1/"));
    moments.map(|(name, view)| (name, floats(view.data()))).collect()
}

/// The card samples, and then it and the CPU each train on that, by the same routes. Without those,
/// a router's choice that rounding has tipped would hide all else.
#[test]
fn each_kind_samples_and_trains_as_the_cpu_does() {
    let length = |values: Vec<f32>| values.iter().map(|value| value * value).sum::<f32>().sqrt();
    for (family, quantize) in [
        ("gemma4", "none"),
        ("qwen3_moe-experts", "none"),
        ("qwen3_5_moe", "none"),
        ("gpt_oss", "nf4"),
    ] {
        let workspace = Workspace::new();
        let model = workspace.copy_model(family);
        // A random recurrent head now and then gives almost nothing, which its norm blows up. With
        // the usual epsilon, one such token can spoil a gradient in bf16, as it does in PyTorch.
        if family == "qwen3_5_moe" {
            let soften = |config: &mut Value| config["text_config"]["rms_norm_eps"] = 0.01.into();
            workspace.edit_json("model/config.json", soften);
        }
        let recipe = format!(
            "model = {{ name = '{model}', adapter = '{model}/adapter', quantize = '{quantize}' }}\n\
             worker.device = 'cuda'\noptimizer.max_grad_norm = 1e9\ntrain = {{ steps = 1, batch_size = 8 }}\n\
             envs.synthetic = {{ group_size = 4, prompt_words = 10, train_max_tokens = 12 }}"
        );
        workspace.write("tiny.toml", &recipe);
        for device in ["cpu", "cuda"] {
            let trainer = format!("--set=model.device={device}");
            let words = [ROLLCAGE, "run", "tiny.toml", "--out", device, &trainer];
            on_card(&workspace, H100, &[("CUDASIM_MEMORY_MIB", "8000")], &words).succeeds();
            let [mean, largest] = ["train/sampler_gap", "train/sampler_gap_max"]
                .map(|metric| workspace.series(device, metric)[0]);
            println!(
                "{family}, trained on {device}: a gap of {mean:.1e}, and {largest:.3} at most"
            );
            assert!(mean <= 0.002 && largest < 0.25, "{family} on {device}");
        }
        assert_eq!(
            workspace.text("cpu/samples/train.jsonl"),
            workspace.text("cuda/samples/train.jsonl")
        );

        let [on_cpu, on_cuda] = ["cpu", "cuda"].map(|out| gradient(&workspace, out));
        assert!(on_cpu.len() > 20);
        let error = |(name, expected): (&String, &Vec<f32>)| {
            let differences = on_cuda[name].iter().zip(expected).map(|(a, b)| a - b);
            length(differences.collect()) / length(expected.clone())
        };
        let errors = Vec::from_iter(on_cpu.iter().map(error));
        println!(
            "{family}: a gradient is off by {} at most",
            errors.iter().copied().fold(0.0, f32::max)
        );
        assert!(errors.iter().all(|&error| error < 0.15), "{family}: {errors:?}");
    }
}

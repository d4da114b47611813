//! Models with random weights, for checks and benchmarks that must need no download.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::checkpoint::RANDOM_WEIGHTS;
use crate::files::CONFIG;
use crate::{Error, ModelFiles};

/// Name, family, then layers, hidden size, MLP size, query heads, key heads, head size, vocabulary.
const SHAPES: [(&str, &str, [usize; 7]); 10] = [
    ("tiny", "qwen3", [2, 64, 128, 4, 2, 32, 704]),
    ("SmolLM2-135M", "llama", [30, 576, 1536, 9, 3, 64, 49_152]),
    ("Qwen3-0.6B", "qwen3", [28, 1024, 3072, 16, 8, 128, 151_936]),
    ("Qwen3-1.7B", "qwen3", [28, 2048, 6144, 16, 8, 128, 151_936]),
    ("Qwen3-4B", "qwen3", [36, 2560, 9728, 32, 8, 128, 151_936]),
    ("Qwen3-8B", "qwen3", [36, 4096, 12_288, 32, 8, 128, 151_936]),
    ("Qwen3-32B", "qwen3", [64, 5120, 25_600, 64, 8, 128, 151_936]),
    ("Qwen3-30B-A3B", "qwen3_moe", [48, 2048, 6144, 32, 4, 128, 151_936]),
    ("Qwen3.5-0.8B", "qwen3_5_text", [24, 1024, 3584, 8, 2, 256, 248_320]),
    ("Granite-1B-A400M", "granitemoe", [24, 1024, 512, 16, 8, 64, 49_155]),
];

/// What else is in the config of the shape of this name.
fn own_settings(name: &str) -> Value {
    match name {
        "Qwen3-8B" | "Qwen3-32B" => json!({"tie_word_embeddings": false}),
        "Qwen3-30B-A3B" => json!({
            "tie_word_embeddings": false,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": true,
        }),
        "Qwen3.5-0.8B" => json!({"linear_num_value_heads": 16}),
        "Granite-1B-A400M" => json!({
            "num_local_experts": 32,
            "num_experts_per_tok": 8,
            "residual_multiplier": 0.22,
            "attention_multiplier": 0.015_625,
        }),
        _ => json!({}),
    }
}

/// Each word is one token: its first two letters.
fn tokenizer() -> Value {
    let pairs = ('a'..='z').flat_map(|a| ('a'..='z').map(move |b| format!("{a}{b}")));
    let vocab = pairs.chain(["?".to_owned()]).zip(0..).map(|(token, id)| (token, json!(id)));
    json!({
        "normalizer": {"type": "Replace", "pattern": {"Regex": r"(?<=\w\w)\w+"}, "content": ""},
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "unk_token": "?", "vocab": Value::Object(vocab.collect())},
    })
}

impl ModelFiles {
    /// The shapes that [`Self::random`] knows.
    pub fn random_shapes() -> [&'static str; SHAPES.len()] {
        SHAPES.map(|shape| shape.0)
    }

    /// Describes a model of the named shape in `folder`. Its weights are made up as they load.
    pub fn random(shape: &str, folder: &Path) -> Result<Self, Error> {
        let known = SHAPES.into_iter().find(|known| known.0.eq_ignore_ascii_case(shape));
        let (name, family, [layers, hidden, mlp, query, key_value, dim, vocab]) =
            known.ok_or_else(|| Error::file(Path::new(shape), "no model has this shape"))?;
        let mut config = json!({
            "model_type": family,
            "num_hidden_layers": layers,
            "hidden_size": hidden,
            "intermediate_size": mlp,
            "num_attention_heads": query,
            "num_key_value_heads": key_value,
            "head_dim": dim,
            "vocab_size": vocab,
            "max_position_embeddings": 32_768,
            "dtype": "bfloat16",
            "tie_word_embeddings": true,
        });
        for (key, value) in own_settings(name).as_object().into_iter().flatten() {
            config[key] = value.clone();
        }
        for (name, json) in
            [(CONFIG, config), ("tokenizer.json", tokenizer()), (RANDOM_WEIGHTS, json!({}))]
        {
            let path = folder.join(name);
            fs::write(&path, json.to_string()).map_err(|error| Error::file(&path, error))?;
        }
        Self::open(folder)
    }
}

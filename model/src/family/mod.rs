//! A family turns a `config.json` into an [`Architecture`]. It starts from a plain Llama, and says
//! what differs. transformers is the authority on what each setting means.

mod config;
mod gemma3;
mod llama;
mod olmo2;
mod qwen;
mod smollm3;

use serde_json::Value;

use self::config::Config;
use crate::Architecture;

type Family = fn(Config) -> Result<Architecture, String>;

/// By `model_type`.
const FAMILIES: [(&str, Family); 6] = [
    ("llama", llama::describe),
    ("qwen2", qwen::describe_2),
    ("qwen3", qwen::describe_3),
    ("smollm3", smollm3::describe),
    ("olmo2", olmo2::describe),
    ("gemma3_text", gemma3::describe),
];

pub(crate) fn describe(json: &Value) -> Result<Architecture, String> {
    let model_type = json["model_type"].as_str().unwrap_or("unnamed");
    let class = json["architectures"][0].as_str();
    let is_language_model = class.is_none_or(|class| class.ends_with("ForCausalLM"));
    let family = FAMILIES.into_iter().find(|(name, _)| *name == model_type);
    let Some((_, family)) = family.filter(|_| is_language_model) else {
        return Err(format!(
            "the architecture `{}` is not supported (its model_type is `{model_type}`); use a text-only language model whose model_type is one of {}",
            class.unwrap_or(model_type),
            FAMILIES.map(|(name, _)| name).join(", ")
        ));
    };
    let config = Config(json);
    config.refuse("quantization_config", |_| true)?;
    config.refuse("is_causal", |value| value == false)?;
    config
        .refuse("per_layer_config", |value| value.as_object().is_some_and(|all| !all.is_empty()))?;
    family(config)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn llama() -> Value {
        json!({
            "model_type": "llama", "num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8,
            "vocab_size": 8, "max_position_embeddings": 4096, "num_attention_heads": 1,
        })
    }

    #[test]
    fn each_way_of_stating_a_rope_scaling_means_the_same() {
        let parse = |more: Value| {
            let mut config = llama();
            config.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
            describe(&config).unwrap()
        };
        let yarn = json!({"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024});
        let expected = parse(json!({"rope_scaling": yarn}));
        assert_ne!(expected, parse(json!({})));
        for same in [
            json!({"rope_scaling": {}, "rope_parameters": yarn}),
            json!({"rope_scaling": {"type": "yarn", "factor": null}, "original_max_position_embeddings": 1024}),
        ] {
            assert_eq!(parse(same), expected);
        }
    }

    #[test]
    fn what_is_unsupported_is_refused_by_name() {
        let llama = llama();
        assert!(describe(&llama).is_ok());
        for (key, value, named) in [
            ("model_type", json!("gpt2"), "`gpt2`"),
            ("architectures", json!(["LlamaForSequenceClassification"]), "SequenceClassification"),
            ("quantization_config", json!({"bits": 4}), "quantization_config"),
            ("hidden_act", json!("relu"), "`hidden_act` = \"relu\""),
            ("num_hidden_layers", json!(1u64 << 40), "at most 1024"),
            ("head_dim", json!("wide"), "`head_dim`"),
            ("is_causal", json!(false), "is_causal"),
            ("rope_scaling", json!({"type": "longrope"}), "longrope"),
            ("num_attention_heads", json!(0), "do not fit"),
        ] {
            let mut config = llama.clone();
            config[key] = value;
            let message = describe(&config).unwrap_err();
            assert!(message.contains(named), "{message}");
        }
    }

    #[test]
    fn gemmas_rope_scaling_counts_beside_its_rope_parameters() {
        let mut config = llama();
        config["model_type"] = "gemma3_text".into();
        config["num_key_value_heads"] = 1.into();
        let unscaled = describe(&config).unwrap();
        config["rope_scaling"] = json!({"rope_type": "linear", "factor": 8.0});
        let scaled = describe(&config).unwrap();
        config["rope_parameters"] = json!({"full_attention": {"rope_type": "default"}});
        assert_ne!(scaled, unscaled);
        assert_eq!(describe(&config).unwrap(), scaled);
    }

    #[test]
    fn a_familys_own_settings_are_checked() {
        for (family, key, value, named) in [
            ("gemma3_text", "final_logit_softcapping", json!(30.0), "final_logit_softcapping"),
            ("gemma3_text", "use_bidirectional_attention", json!(true), "bidirectional"),
            ("gemma3_text", "sliding_window", json!(0), "`sliding_window`"),
            ("gemma3_text", "sliding_window_pattern", json!(0), "`sliding_window_pattern`"),
            ("gemma3_text", "layer_types", json!(["linear_attention"]), "linear_attention"),
            ("smollm3", "no_rope_layers", json!([]), "`no_rope_layers`"),
            ("qwen3", "layer_types", json!(["sliding_attention"]), "`sliding_window`"),
        ] {
            let mut config = llama();
            config["model_type"] = family.into();
            config["num_key_value_heads"] = 1.into();
            assert!(describe(&config).is_ok());
            config[key] = value;
            let message = describe(&config).unwrap_err();
            assert!(message.contains(named), "{message}");
        }
    }
}

//! A family turns a `config.json` into an [`Architecture`]. It starts from a plain Llama, and says
//! what differs. transformers is the authority on what each setting means.

mod config;
mod experts;
mod gemma;
mod gpt_oss;
mod granite;
mod llama;
mod mistral;
mod olmo;
mod phi3;
mod qwen;
mod qwen_hybrid;
mod smollm3;

use serde_json::{Value, json};

use self::config::Config;
use crate::Architecture;

/// Where the config of a model that also sees or hears has that of its language model.
pub(crate) const TEXT_CONFIG: &str = "text_config";
pub(crate) const QUANTIZATION: &str = "quantization_config";

type Family = fn(Config) -> Result<Architecture, String>;

/// By `model_type`, which may add `_text` to these.
const FAMILIES: [(&str, Family); 18] = [
    ("llama", llama::describe),
    ("qwen2", qwen::describe_2),
    ("qwen3", qwen::describe_3),
    ("qwen3_moe", qwen::describe_3_moe),
    ("qwen3_next", qwen_hybrid::describe_next),
    ("qwen3_5", qwen_hybrid::describe_3_5),
    ("qwen3_5_moe", qwen_hybrid::describe_3_5_moe),
    ("smollm3", smollm3::describe),
    ("olmo2", olmo::describe_2),
    ("olmo3", olmo::describe_3),
    ("gemma3", gemma::describe_3),
    ("gemma4", gemma::describe_4),
    ("mistral", mistral::describe),
    ("ministral3", mistral::describe_ministral_3),
    ("phi3", phi3::describe),
    ("granite", granite::describe),
    ("granitemoe", granite::describe_moe),
    ("gpt_oss", gpt_oss::describe),
];

/// The models that wrap a language model: each one's `model_type`, the usual one of what it wraps,
/// and whether that usually has a tied head.
const WRAPPERS: [(&str, &str, bool); 5] = [
    ("qwen3_5", "qwen3_5", false),
    ("qwen3_5_moe", "qwen3_5_moe", false),
    ("gemma3", "gemma3", true),
    ("gemma4", "gemma4", true),
    ("mistral3", "mistral", true),
];

/// The config of the language model in a wrapper, with what the wrapper says for it.
fn unwrapped(json: &Value) -> Option<Value> {
    let (_, model_type, tied_head) = WRAPPERS.into_iter().find(|it| json["model_type"] == it.0)?;
    let text = json.get(TEXT_CONFIG).filter(|text| text.is_object())?;
    let usual = json!({"model_type": model_type, "tie_word_embeddings": tied_head});
    let mut text = Config(text).completed(usual);
    for key in ["tie_word_embeddings", "dtype", "torch_dtype", QUANTIZATION] {
        if !json[key].is_null() {
            text[key] = json[key].clone();
        }
    }
    Some(text)
}

/// Notes how the files hold the weights, if not as plain floats.
fn read_quantization(config: Config, model: &mut Architecture) -> Result<(), String> {
    let quantization = &config.0[QUANTIZATION];
    let method = quantization["quant_method"].as_str();
    let is_fp8 = match method {
        _ if quantization.is_null() => return Ok(()),
        Some("mxfp4") => false,
        Some("fp8" | "fbgemm_fp8") => true,
        Some("compressed-tensors") if quantization["format"] == "float-quantized" => true,
        _ => {
            return Err(format!(
                "its `{QUANTIZATION}` ({}) is not supported; use the model in bf16, FP8 or MXFP4, with model.quantize = \"nf4\" if it has to be small",
                method.unwrap_or("of no stated method")
            ));
        }
    };
    // MXFP4's numbers are all bf16, and FP8's times their scales are not.
    model.is_bf16 = !is_fp8 && config.0["dtype"] != "float32";
    let of_group = &quantization["config_groups"]["group_0"]["weights"];
    let block = Config(quantization).get("weight_block_size")?;
    model.fp8_block = block.or(Config(of_group).get("block_structure")?);
    Ok(())
}

pub(crate) fn describe(json: &Value) -> Result<Architecture, String> {
    let text = unwrapped(json);
    let config = Config(text.as_ref().unwrap_or(json));
    let model_type = config.0["model_type"].as_str().unwrap_or("unnamed");
    let class = json["architectures"][0].as_str();
    let is_language_model = class.is_none_or(|class| {
        class.ends_with("ForCausalLM")
            || text.is_some() && class.ends_with("ForConditionalGeneration")
    });
    let name = model_type.strip_suffix("_text").unwrap_or(model_type);
    let family = FAMILIES.into_iter().find(|family| family.0 == name);
    let Some((_, family)) = family.filter(|_| is_language_model) else {
        return Err(format!(
            "the architecture `{}` is not supported (its model_type is `{model_type}`); use a language model whose model_type is one of {}, or mistral3",
            class.unwrap_or(model_type),
            FAMILIES.map(|(name, _)| name).join(", ")
        ));
    };
    config.refuse("is_causal", |value| value == false)?;
    if name != "gemma4" {
        let is_in_use = |value: &Value| value.as_object().is_some_and(|all| !all.is_empty());
        config.refuse("per_layer_config", is_in_use)?;
    }
    let mut model = family(config)?;
    if model.layers.iter().any(|layer| layer.feed.dense.is_none() && layer.feed.experts.is_none()) {
        return Err("`intermediate_size` is missing".into());
    }
    model.is_wrapped = text.is_some();
    read_quantization(config, &mut model)?;
    Ok(model)
}

#[cfg(test)]
mod tests {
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
            ("intermediate_size", json!(null), "`intermediate_size`"),
            ("quantization_config", json!({"quant_method": "awq"}), "(awq)"),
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
            ("gemma4_text", "enable_moe_block", json!(true), "enable_moe_block"),
            ("gemma4_text", "num_kv_shared_layers", json!(1), "without keys"),
            ("gemma4_text", "per_layer_config", json!({"0": {"hidden_size": 4}}), "hidden_size"),
            ("granite", "logits_scaling", json!(0), "`logits_scaling`"),
            ("granitemoe", "num_experts_per_tok", json!(5), "5 of 4 experts"),
            ("phi3", "partial_rotary_factor", json!(0.4), "`partial_rotary_factor`"),
            ("qwen3_5", "layer_types", json!(["linear_attention"]), "full attention"),
            ("smollm3", "no_rope_layers", json!([]), "`no_rope_layers`"),
            ("qwen3", "layer_types", json!(["sliding_attention"]), "`sliding_window`"),
        ] {
            let mut config = llama();
            config["model_type"] = family.into();
            for count in ["num_key_value_heads", "num_experts_per_tok", "full_attention_interval"] {
                config[count] = 1.into();
            }
            config["num_local_experts"] = 4.into();
            config["vocab_size_per_layer_input"] = 8.into();
            assert!(describe(&config).is_ok());
            config[key] = value;
            let message = describe(&config).unwrap_err();
            assert!(message.contains(named), "{message}");
        }
    }
}

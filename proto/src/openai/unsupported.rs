//! The fields that change an answer at OpenAI, vLLM, SGLang or TRL. A route that does not implement
//! one of them refuses it by name. Fields that none of those know are ignored, as they are there.

use serde_json::{Value, json};
use tonic::Status;

/// These do nothing while they are null, false or empty.
const SWITCHES: &[&str] = &[
    // What is sampled.
    "bad_words",
    "beam_width",
    "custom_logit_processor",
    "custom_params",
    "extra_args",
    "generation_kwargs",
    "logit_bias",
    "logits_processors",
    "lora_id",
    "lora_path",
    "max_thinking_tokens",
    "repetition_detection",
    "sampling_params",
    "stop_regex",
    "thinking",
    "thinking_token_budget",
    "trace_decode_token_ids",
    "use_beam_search",
    "vllm_xargs",
    "watermark",
    "watermarking",
    // Grammars.
    "ebnf",
    "guided_choice",
    "guided_decoding",
    "guided_decoding_regex",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "json_schema",
    "regex",
    "structural_tag",
    "structured_outputs",
    "structured_outputs_regex",
    // The prompt.
    "add_special_tokens",
    "audio",
    "audio_data",
    "bidir_prefix_len",
    "chat_template",
    "function_call",
    "functions",
    "image_data",
    "images",
    "input_embeds",
    "input_ids",
    "positional_embed_overrides",
    "prompt_embeds",
    "session_params",
    "suffix",
    "truncate_prompt_tokens",
    "video_data",
    "web_search_options",
    // What is returned.
    "echo",
    "logprob_token_ids",
    "logprobs",
    "prompt_logprob_token_ids",
    "prompt_logprobs",
    "stream",
    "token_ids_logprob",
    "token_ids_logprob_rows",
];

/// These do nothing at one value.
fn resting_value(name: &str) -> Option<Value> {
    Some(match name {
        "best_of" | "length_penalty" | "repetition_penalty" => json!(1),
        "frequency_penalty" | "presence_penalty" | "min_p" | "min_tokens" | "min_new_tokens"
        | "top_logprobs" | "top_logprobs_num" => json!(0),
        "logprob_start_len" => json!(-1),
        "detokenize" | "include_reasoning" => json!(true),
        "modalities" => json!(["text"]),
        "response_format" => json!({"type": "text"}),
        "verbosity" => json!("medium"),
        _ => return None,
    })
}

fn has_effect(name: &str, value: &Value) -> bool {
    if let Some(resting) = resting_value(name) {
        let is_same_number = value.is_number() && value.as_f64() == resting.as_f64();
        return !(value.is_null() || is_same_number || *value == resting);
    }
    let is_set = match value {
        Value::Null => false,
        Value::Bool(is_on) => *is_on,
        Value::Number(_) => true,
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
    };
    // vLLM and SGLang name every extra part of an answer in this way.
    is_set && (SWITCHES.contains(&name) || name.starts_with("return_"))
}

pub fn refuse_all_but(fields: &Value, implemented: &[&str]) -> Result<(), Status> {
    for (name, value) in fields.as_object().into_iter().flatten() {
        if has_effect(name, value) && !implemented.contains(&name.as_str()) {
            let problem = format!("`{name}` is not supported here; leave it out");
            return Err(Status::invalid_argument(problem));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_refused_only_when_it_would_have_an_effect() {
        let resting = json!({
            "repetition_penalty": 1.0, "min_p": null, "logit_bias": {}, "echo": false, "user": "me",
            "response_format": {"type": "text"}, "return_hidden_states": false, "stream": true,
        });
        refuse_all_but(&resting, &["stream"]).unwrap();
        for (name, value) in [
            ("min_p", json!("0.1")),
            ("prompt_logprobs", json!(0)),
            ("logprob_start_len", json!(0)),
            ("detokenize", json!(false)),
            ("return_hidden_states", json!(true)),
            ("response_format", json!({"type": "json_object"})),
        ] {
            let refusal = refuse_all_but(&json!({name: value}), &["stream"]).unwrap_err();
            assert!(refusal.message().contains(name), "{refusal}");
        }
    }
}

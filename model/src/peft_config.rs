//! What `adapter_config.json` means to PEFT.

use std::num::NonZeroUsize;
use std::path::Path;

use regex::Regex;
use serde_json::{Map, Value, json};

use crate::peft_tensors::wrapped_name;
use crate::{Error, LoraSettings, files};

pub(crate) const CONFIG: &str = "adapter_config.json";

/// The ways to start an adapter that leave the base weights alone. The others, such as PiSSA and
/// OLoRA, take their start out of the base, and the adapter is right only for what remains.
const PLAIN_STARTS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];
const UNSUPPORTED: [&str; 8] = [
    "lora_bias",
    "fan_in_fan_out",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
];

pub(crate) struct PeftConfig(Map<String, Value>);

impl PeftConfig {
    pub(crate) fn read(folder: &Path) -> Result<Self, Error> {
        files::read_optional_json(&folder.join(CONFIG))?.map(Self).ok_or_else(|| {
            let problem =
                format!("there is no {CONFIG} here; give a PEFT folder, such as a run's adapter/");
            Error::file(folder, problem)
        })
    }

    /// A field, unless it is null, false or empty.
    fn get(&self, key: &str) -> Option<&Value> {
        let unset = [json!(null), json!(false), json!([]), json!({}), json!("")];
        self.0.get(key).filter(|value| !unset.contains(value))
    }

    /// With its revision, if it is on the hub and has one.
    pub(crate) fn base_model_name(&self) -> Option<String> {
        let name = self.get("base_model_name_or_path")?.as_str()?;
        match self.get("revision").and_then(Value::as_str) {
            Some(revision) if !Path::new(name).is_dir() => Some(format!("{name}@{revision}")),
            _ => Some(name.into()),
        }
    }

    /// Ignores unknown fields, but refuses those that change the maths.
    pub(crate) fn settings(&self) -> Result<LoraSettings, String> {
        let start = self.get("init_lora_weights").and_then(Value::as_str);
        if let Some(start) = start.filter(|start| !PLAIN_STARTS.contains(&&*start.to_lowercase())) {
            return Err(format!(
                "`init_lora_weights` = {start:?} is not supported, since it changes the base weights; \
                 use a plain LoRA adapter, which PEFT can make of this one with path_initial_model_for_weight_conversion"
            ));
        }
        for (key, value) in &self.0 {
            let is_variant = key.starts_with("use_") || key.ends_with("_config");
            let refused = match key.as_str() {
                "peft_type" => value != "LORA",
                "bias" => value != "none",
                "use_rslora" | "eva_config" => false,
                key => self.get(key).is_some() && (is_variant || UNSUPPORTED.contains(&key)),
            };
            if refused {
                return Err(format!(
                    "`{key}` = {value} is not supported; use a plain LoRA adapter, or merge this one in PEFT and give the result as the model"
                ));
            }
        }
        let rank = self.get("r").and_then(Value::as_u64);
        let rank = rank.and_then(|rank| NonZeroUsize::new(rank as usize));
        let alpha = self.get("lora_alpha").and_then(Value::as_f64);
        Ok(LoraSettings {
            rank: rank.ok_or("`r` must be a positive whole number")?,
            alpha: alpha.ok_or("`lora_alpha` must be a number")?,
            use_rslora: self.get("use_rslora").is_some(),
            ..LoraSettings::default()
        })
    }

    /// The field for which PEFT would not adapt the module of this name, whatever tensors it has.
    pub(crate) fn leaves_out(&self, layer: usize, name: &str) -> Option<&'static str> {
        // The adapter may have been made for the model within a wrapper, of either age.
        let names = [name.into(), wrapped_name(name), format!("language_model.{name}")];
        // `None` if the field is not set, or is a pattern that only Python can read.
        let matches = |key: &str| match self.get(key)? {
            Value::String(all) if all.eq_ignore_ascii_case("all-linear") => Some(true),
            Value::String(pattern) => {
                let pattern = Regex::new(&format!("^(?:{pattern})$")).ok()?;
                Some(names.iter().any(|name| pattern.is_match(name)))
            }
            list => {
                let is_end = |end: &str, name: &str| {
                    name.strip_suffix(end)
                        .is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
                };
                let mut ends = list.as_array()?.iter().filter_map(Value::as_str);
                Some(ends.any(|end| names.iter().any(|name| is_end(end, name))))
            }
        };
        let is_other_layer = self.get("layers_to_transform").is_some_and(|layers| {
            let layers = layers.as_array().map_or(std::slice::from_ref(layers), Vec::as_slice);
            !layers.contains(&layer.into())
        });
        if matches("target_modules") == Some(false) {
            Some("target_modules")
        } else if matches("exclude_modules") == Some(true) {
            Some("exclude_modules")
        } else {
            is_other_layer.then_some("layers_to_transform")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(key: &str, value: Value) -> PeftConfig {
        let config =
            json!({"r": 4, "lora_alpha": 8, "base_model_name_or_path": "acme/a", key: value});
        PeftConfig(config.as_object().unwrap().clone())
    }

    #[test]
    fn only_starts_that_leave_the_base_alone_are_accepted() {
        for start in
            ["OLoRA", "olora", "pissa_niter_4", "loftq", "corda", "astra", "lora_ga", "new"]
        {
            let error = config("init_lora_weights", start.into()).settings().unwrap_err();
            assert!(error.contains(start), "{error}");
        }
        for start in [json!(true), json!(false), json!("Gaussian"), json!("orthogonal")] {
            assert!(config("init_lora_weights", start).settings().is_ok());
        }
    }

    #[test]
    fn layers_are_chosen_as_peft_chooses_them() {
        for (key, keeps, drops) in [
            ("target_modules", json!(["self_attn.q_proj"]), json!(["proj"])),
            ("target_modules", json!(r".*\.1\..*(q|v)_proj"), json!("q_proj")),
            ("target_modules", json!("all-linear"), json!(["v_proj"])),
            ("exclude_modules", json!(["v_proj"]), json!(".*q_proj")),
            ("layers_to_transform", json!([1]), json!(0)),
        ] {
            assert_eq!(config(key, keeps).leaves_out(1, "model.layers.1.self_attn.q_proj"), None);
            assert_eq!(
                config(key, drops).leaves_out(1, "model.layers.1.self_attn.q_proj"),
                Some(key)
            );
        }
    }

    #[test]
    fn the_base_keeps_its_revision() {
        assert_eq!(config("revision", json!("v2")).base_model_name().unwrap(), "acme/a@v2");
        assert_eq!(config("revision", json!(null)).base_model_name().unwrap(), "acme/a");
    }
}

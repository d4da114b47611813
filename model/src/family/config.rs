//! The settings of a `config.json` that many families share.

use std::num::NonZeroUsize;

use rollcage_kernels::{Heads, Nonlinearity};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::architecture::{Feed, Layer, Mixer, Norms};
use crate::rope::{Rope, RopeConfig};
use crate::{Architecture, Module};

const MOST_LAYERS: usize = 1024;

#[derive(Clone, Copy)]
pub(super) struct Config<'a>(pub(super) &'a Value);

/// What a family takes for the settings that a `config.json` leaves out.
pub(super) struct Defaults {
    /// `None` is as many as there are query heads.
    pub(super) key_value_heads: Option<usize>,
    /// `None` divides the hidden size among the query heads.
    pub(super) head_dim: Option<usize>,
    pub(super) norm_epsilon: f32,
    pub(super) rope_theta: f64,
    pub(super) tied_head: bool,
}

impl Defaults {
    pub(super) const LLAMA: Self = Self {
        key_value_heads: None,
        head_dim: None,
        norm_epsilon: 1e-6,
        rope_theta: 10_000.0,
        tied_head: false,
    };
}

#[derive(Deserialize)]
struct Sizes {
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    vocab_size: usize,
    max_position_embeddings: usize,
    num_attention_heads: usize,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

impl Config<'_> {
    /// `None` if the key is absent or null.
    pub(super) fn get<T: DeserializeOwned>(self, key: &str) -> Result<Option<T>, String> {
        Option::<T>::deserialize(&self.0[key]).map_err(|error| format!("`{key}`: {error}"))
    }

    pub(super) fn is_on(self, key: &str) -> bool {
        self.0[key] == true
    }

    /// A number above zero.
    pub(super) fn count(self, key: &str) -> Result<Option<usize>, String> {
        Ok(self.get(key)?.map(NonZeroUsize::get))
    }

    /// A list with an entry for each layer.
    pub(super) fn for_each_layer<T: DeserializeOwned>(
        self,
        key: &str,
        model: &Architecture,
    ) -> Result<Option<Vec<T>>, String> {
        let layers = model.layers.len();
        match self.get::<Vec<T>>(key)? {
            Some(list) if list.len() < layers => {
                Err(format!("`{key}` needs an entry for each of the {layers} layers"))
            }
            list => Ok(list),
        }
    }

    pub(super) fn refuse(
        self,
        key: &str,
        is_unsupported: fn(&Value) -> bool,
    ) -> Result<(), String> {
        let value = &self.0[key];
        if !value.is_null() && is_unsupported(value) {
            return Err(format!("`{key}` = {value} is not supported; use a model without it"));
        }
        Ok(())
    }

    pub(super) fn nonlinearity(self, key: &str) -> Result<Option<Nonlinearity>, String> {
        match self.get::<String>(key)?.as_deref() {
            None => Ok(None),
            Some("silu" | "swish") => Ok(Some(Nonlinearity::Silu)),
            Some("gelu_pytorch_tanh" | "gelu_new") => Ok(Some(Nonlinearity::GeluTanh)),
            Some(other) => {
                Err(format!("`{key}` = {other:?} is not supported; use a model without it"))
            }
        }
    }

    /// Gives `window` to the layers that `layer_types` calls sliding. With no such list, it goes to
    /// those whose index `usually_slides`.
    pub(super) fn slide(
        self,
        model: &mut Architecture,
        window: Option<usize>,
        usually_slides: impl Fn(usize) -> bool,
    ) -> Result<(), String> {
        let types = self.for_each_layer::<LayerType>("layer_types", model)?;
        for (index, layer) in model.layers.iter_mut().enumerate() {
            layer.mixer.is_windowed = match &types {
                Some(types) => types[index] == LayerType::SlidingAttention,
                None => window.is_some() && usually_slides(index),
            };
        }
        if model.layers.iter().any(|layer| layer.mixer.is_windowed) {
            let missing = "`layer_types` has sliding layers, but no `sliding_window` is in use";
            model.window = Some(window.ok_or(missing)?);
        }
        Ok(())
    }

    /// The rotation that `scaling` describes, and the longest context that it is good for.
    pub(super) fn rope(
        self,
        scaling: RopeConfig,
        theta: f64,
        head_dim: usize,
    ) -> Result<(Rope, usize), String> {
        let stated_length = self.sizes()?.max_position_embeddings;
        let scaling =
            scaling.completed(self.get("original_max_position_embeddings")?, stated_length);
        Ok((scaling.build(theta, head_dim, stated_length)?, scaling.context_length(stated_length)))
    }

    fn sizes(self) -> Result<Sizes, String> {
        Sizes::deserialize(self.0).map_err(|error| error.to_string())
    }

    fn heads(self, sizes: &Sizes, defaults: &Defaults) -> Result<Heads, String> {
        let query = sizes.num_attention_heads;
        // transformers tells a null from an absent key here.
        let usual_key_value = match self.0.get("num_key_value_heads") {
            None => defaults.key_value_heads,
            Some(_) => None,
        };
        let usual_dim = defaults.head_dim.unwrap_or(sizes.hidden_size / query.max(1));
        Ok(Heads {
            query,
            key_value: self.get("num_key_value_heads")?.or(usual_key_value).unwrap_or(query),
            dim: self.get("head_dim")?.unwrap_or(usual_dim),
        })
    }

    /// A Llama of this size, with no biases.
    pub(super) fn plain(self, defaults: Defaults) -> Result<Architecture, String> {
        let sizes = self.sizes()?;
        let heads = self.heads(&sizes, &defaults)?;
        let of_layers = [sizes.num_hidden_layers, sizes.hidden_size, sizes.intermediate_size];
        let others = [sizes.vocab_size, heads.query, heads.key_value, heads.dim];
        if of_layers.contains(&0)
            || others.contains(&0)
            || !heads.query.is_multiple_of(heads.key_value)
            || !heads.dim.is_multiple_of(2)
        {
            return Err("the sizes of its layers and heads do not fit together".into());
        }
        if sizes.num_hidden_layers > MOST_LAYERS {
            return Err(format!("`num_hidden_layers` can be at most {MOST_LAYERS}"));
        }

        // transformers 5 renamed `rope_scaling` to `rope_parameters`.
        let older = self.get("rope_scaling")?.filter(|_| self.0["rope_scaling"] != json!({}));
        let scaling = older.or(self.get("rope_parameters")?).unwrap_or_default();
        let theta = self.get("rope_theta")?.unwrap_or(defaults.rope_theta);
        let (rope, context_length) = self.rope(scaling, theta, heads.dim)?;

        let layer = Layer {
            mixer: Mixer {
                norms: Norms { before: Some("input_layernorm"), after: None },
                query_key_norms: None,
                rope: 0,
                scale: (heads.dim as f32).sqrt().recip(),
                is_windowed: false,
            },
            feed: Feed {
                norms: Norms { before: Some("post_attention_layernorm"), after: None },
                nonlinearity: self.nonlinearity("hidden_act")?.unwrap_or(Nonlinearity::Silu),
            },
        };
        Ok(Architecture {
            layers: vec![layer; sizes.num_hidden_layers],
            hidden_size: sizes.hidden_size,
            intermediate_size: sizes.intermediate_size,
            vocab_size: sizes.vocab_size,
            context_length,
            heads,
            window: None,
            is_bf16: ["dtype", "torch_dtype"].iter().any(|key| self.0[key] == "bfloat16"),
            embedding_scale: 1.0,
            norm_epsilon: self.get("rms_norm_eps")?.unwrap_or(defaults.norm_epsilon),
            norm_offset: 0.0,
            tied_head: self.get("tie_word_embeddings")?.unwrap_or(defaults.tied_head),
            biased: Vec::new(),
            ropes: vec![rope],
        })
    }

    /// Biases the model's `modules` if the setting `key` is on.
    pub(super) fn bias(self, model: &mut Architecture, key: &str, modules: &[Module]) {
        if self.is_on(key) {
            model.biased.extend(modules);
        }
    }
}

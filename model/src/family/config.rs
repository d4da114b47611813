//! The settings of a `config.json` that many families share.

use std::num::NonZeroUsize;

use rollcage_kernels::{Heads, Nonlinearity};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::architecture::{Attention, Dense, Feed, Layer, Mixer, Norms, Projections};
use crate::rope::{Rope, RopeConfig};
use crate::{Architecture, Module};

const MOST_LAYERS: usize = 1024;
pub(super) const MISFIT: &str = "the sizes of its layers and heads do not fit together";

pub(super) fn check_heads(Heads { query, key_value, dim }: Heads) -> Result<(), String> {
    let are_there = ![query, key_value, dim].contains(&0);
    let fit = are_there && query.is_multiple_of(key_value) && dim.is_multiple_of(2);
    if fit { Ok(()) } else { Err(MISFIT.into()) }
}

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
    /// The part of each head that is rotated. `None` if the family always rotates it all.
    pub(super) turned_share: Option<f64>,
}

impl Defaults {
    pub(super) const LLAMA: Self = Self {
        key_value_heads: None,
        head_dim: None,
        norm_epsilon: 1e-6,
        rope_theta: 10_000.0,
        tied_head: false,
        turned_share: None,
    };
}

#[derive(Deserialize)]
struct Sizes {
    num_hidden_layers: usize,
    hidden_size: usize,
    vocab_size: usize,
    max_position_embeddings: usize,
    num_attention_heads: usize,
}

/// The `rope_parameters` of transformers 5, in a family whose kinds of layer rotate differently.
#[derive(Default, Deserialize)]
struct Ropes {
    full_attention: Option<Map<String, Value>>,
    sliding_attention: Option<RopeConfig>,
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

    /// The same, for a setting that has no default.
    pub(super) fn required(self, key: &str) -> Result<usize, String> {
        self.count(key)?.ok_or_else(|| format!("`{key}` is missing"))
    }

    /// A finite number above zero.
    pub(super) fn factor(self, key: &str) -> Result<Option<f32>, String> {
        match self.get::<f32>(key)? {
            Some(value) if !(value.is_finite() && value > 0.0) => {
                Err(format!("`{key}` = {value} is not supported; it must be above 0"))
            }
            value => Ok(value),
        }
    }

    /// With these settings in place of those that are absent.
    pub(super) fn completed(self, defaults: Value) -> Value {
        let mut all = defaults;
        for (key, value) in self.0.as_object().into_iter().flatten() {
            if !value.is_null() || all.get(key).is_none() {
                all[key] = value.clone();
            }
        }
        all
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
        for (index, attention) in model.attentions_mut() {
            attention.is_windowed = match &types {
                Some(types) => types[index] == LayerType::SlidingAttention,
                None => window.is_some() && usually_slides(index),
            };
        }
        if model.attentions_mut().any(|(_, attention)| attention.is_windowed) {
            let missing = "`layer_types` has sliding layers, but no `sliding_window` is in use";
            model.window = Some(window.ok_or(missing)?);
        }
        Ok(())
    }

    /// The rotation that `scaling` describes, and the longest context that it is good for.
    fn rope(
        self,
        scaling: RopeConfig,
        theta: f64,
        turned_dim: usize,
    ) -> Result<(Rope, usize), String> {
        let stated_length = self.sizes()?.max_position_embeddings;
        let scaling =
            scaling.completed(self.get("original_max_position_embeddings")?, stated_length);
        let rope = scaling.build(theta, turned_dim, stated_length)?;
        Ok((rope, scaling.context_length(stated_length)))
    }

    /// Gives the windowed layers a rotation of their own. The bases are those of the full layers and
    /// of the windowed ones, for where `rope_parameters` has none.
    pub(super) fn rotate_by_kind(
        self,
        model: &mut Architecture,
        [theta, window_theta]: [f64; 2],
    ) -> Result<(), String> {
        let ropes: Ropes = self.get("rope_parameters")?.unwrap_or_default();
        if let Some(mut keys) = ropes.full_attention {
            // As in transformers, a `rope_scaling` beside them changes those of the full layers.
            keys.extend(self.get::<Map<_, _>>("rope_scaling")?.unwrap_or_default());
            let scaling = RopeConfig::deserialize(keys)
                .map_err(|error| format!("`rope_parameters`: {error}"))?;
            let theta = self.get("rope_theta")?.unwrap_or(theta);
            (model.ropes[0], model.context_length) = self.rope(scaling, theta, model.heads.dim)?;
        }
        let scaling = ropes.sliding_attention.unwrap_or_default();
        let index = model.ropes.len();
        model.ropes.push(self.rope(scaling, window_theta, model.window_heads.dim)?.0);
        for (_, attention) in model.attentions_mut().filter(|(_, it)| it.is_windowed) {
            attention.rope = index;
        }
        Ok(())
    }

    /// The settings of the rotation. transformers 5 renamed `rope_scaling` to `rope_parameters`.
    pub(super) fn scaling<T: DeserializeOwned + Default>(self) -> Result<T, String> {
        let older = self.get("rope_scaling")?.filter(|_| self.0["rope_scaling"] != json!({}));
        Ok(older.or(self.get("rope_parameters")?).unwrap_or_default())
    }

    /// The rotation of a model that has just one.
    fn only_rope(self, defaults: &Defaults, head_dim: usize) -> Result<(Rope, usize), String> {
        let scaling: RopeConfig = self.scaling()?;
        let stated_share = scaling.partial_rotary_factor.or(self.get("partial_rotary_factor")?);
        let share = defaults.turned_share.map_or(1.0, |usual| stated_share.unwrap_or(usual));
        let turned_dim = (head_dim as f64 * share) as usize;
        if !(1..=head_dim).contains(&turned_dim) || !turned_dim.is_multiple_of(2) {
            return Err(format!("`partial_rotary_factor` = {share} does not fit its heads"));
        }
        let theta = self.get("rope_theta")?.unwrap_or(defaults.rope_theta);
        let (rope, context_length) = self.rope(scaling, theta, turned_dim)?;
        Ok((rope.within(head_dim), context_length))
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
        if [sizes.num_hidden_layers, sizes.hidden_size, sizes.vocab_size].contains(&0) {
            return Err(MISFIT.into());
        }
        check_heads(heads)?;
        if sizes.num_hidden_layers > MOST_LAYERS {
            return Err(format!("`num_hidden_layers` can be at most {MOST_LAYERS}"));
        }
        let (rope, context_length) = self.only_rope(&defaults, heads.dim)?;

        let attention = Attention {
            projections: Projections::Apart,
            query_key_norms: None,
            normalizes_values: false,
            rope: 0,
            scale: (heads.dim as f32).sqrt().recip(),
            is_windowed: false,
            has_sinks: false,
        };
        let size = self.count("intermediate_size")?;
        let layer = Layer {
            mixer: Mixer::Attention(attention),
            mixer_norms: Norms { before: Some("input_layernorm"), after: None },
            feed: Feed {
                nonlinearity: self.nonlinearity("hidden_act")?.unwrap_or(Nonlinearity::Silu),
                dense: size.map(|size| Dense { size, is_fused: false }),
                experts: None,
            },
            feed_norms: Norms { before: Some("post_attention_layernorm"), after: None },
        };
        Ok(Architecture {
            layers: vec![layer; sizes.num_hidden_layers],
            hidden_size: sizes.hidden_size,
            vocab_size: sizes.vocab_size,
            context_length,
            heads,
            window: None,
            window_heads: heads,
            recurrent_heads: None,
            routing: None,
            is_bf16: ["dtype", "torch_dtype"].iter().any(|key| self.0[key] == "bfloat16"),
            is_nf4: false,
            is_wrapped: false,
            fp8_block: None,
            embedding_scale: 1.0,
            branch_scale: 1.0,
            logit_scale: 1.0,
            logit_cap: None,
            layer_input_size: None,
            has_layer_scales: false,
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

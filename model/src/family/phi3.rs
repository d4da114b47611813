//! Phi-3 and Phi-4: a Llama whose matrices are stored fused, and that may rotate only part of a head.

use serde_json::json;

use super::config::{Config, Defaults};
use crate::Architecture;
use crate::architecture::Projections;

const DEFAULTS: Defaults =
    Defaults { norm_epsilon: 1e-5, turned_share: Some(1.0), ..Defaults::LLAMA };

pub(super) fn describe(config: Config) -> Result<Architecture, String> {
    let mut json = config.completed(json!({"original_max_position_embeddings": 4096}));
    // The first models gave LongRoPE other names.
    if let Some(scaling) = json.get_mut("rope_scaling")
        && matches!(scaling["type"].as_str(), Some("su" | "yarn"))
    {
        scaling["rope_type"] = "longrope".into();
    }
    let config = Config(&json);
    let mut model = config.plain(DEFAULTS)?;
    let window = config.count("sliding_window")?.filter(|&window| window < model.context_length);
    config.slide(&mut model, window, |_| true)?;
    for (_, attention) in model.attentions_mut() {
        attention.projections = Projections::Fused;
    }
    for dense in model.layers.iter_mut().flat_map(|layer| &mut layer.feed.dense) {
        dense.is_fused = true;
    }
    Ok(model)
}

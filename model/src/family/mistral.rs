//! Mistral, whose layers may all have a window; and Ministral 3, which also scales its queries by
//! their position.

use serde::Deserialize;
use serde_json::json;

use super::config::{Config, Defaults};
use crate::Architecture;

const DEFAULTS: Defaults = Defaults { key_value_heads: Some(8), ..Defaults::LLAMA };

#[derive(Default, Deserialize)]
struct QueryScaling {
    llama_4_scaling_beta: Option<f32>,
    original_max_position_embeddings: Option<std::num::NonZeroUsize>,
}

pub(super) fn describe(config: Config) -> Result<Architecture, String> {
    let mut model = config.plain(DEFAULTS)?;
    let window = match config.0.get("sliding_window") {
        Some(_) => config.count("sliding_window")?,
        None => Some(4096),
    };
    config.slide(&mut model, window, |_| true)?;
    Ok(model)
}

pub(super) fn describe_ministral_3(config: Config) -> Result<Architecture, String> {
    let rope = json!({"rope_parameters": {
        "type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16_384,
        "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
    }});
    let config = Config(&config.completed(rope));
    let mut model =
        config.plain(Defaults { head_dim: Some(128), norm_epsilon: 1e-5, ..DEFAULTS })?;
    config.slide(&mut model, config.count("sliding_window")?, |_| true)?;
    let scaling: QueryScaling = config.scaling()?;
    let missing =
        "its rotation needs `llama_4_scaling_beta` and `original_max_position_embeddings`";
    let (beta, period) = scaling
        .llama_4_scaling_beta
        .zip(scaling.original_max_position_embeddings)
        .ok_or(missing)?;
    model.ropes[0].scale_queries(beta, period.get());
    Ok(model)
}

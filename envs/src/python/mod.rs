//! Reward functions in Python, with the contract of TRL's `GRPOTrainer`.
//!
//! `functions` calls them. `reasoning_gym` is one such function, with a library's items.

mod functions;
pub(crate) mod reasoning_gym;

use std::sync::Arc;

use serde_json::json;

use self::functions::{Calling, Functions};
use crate::LoadError;
use crate::bridge::{self, FUNCTION_RULE, Interpreter, Launch};
use crate::options::{OptionsError, Reader, section};
use crate::tasks::{Reward, RewardOptions};

section! {
    struct Own {
        /// Each is FILE:NAME or MODULE:NAME. A factory takes its arguments, as in `MODULE:NAME(size=3)`
        reward_funcs: Vec<String> = Vec::new(),
        /// What each function's reward is multiplied by; 1 unless set
        reward_weights: Option<Vec<f64>> = None,
    }
}

#[derive(Debug)]
struct Options {
    own: Own,
    interpreter: Interpreter,
    calling: Calling,
}

pub(crate) fn read(reader: &mut Reader) -> Result<Arc<dyn RewardOptions>, OptionsError> {
    let own: Own = reader.read()?;
    let functions = &own.reward_funcs;
    reader.require(
        "reward_funcs",
        !functions.is_empty(),
        "list at least one function, as in [\"rewards.py:correct\"]",
    );
    reader.require(
        "reward_funcs",
        functions.iter().all(|it| bridge::is_function(it)),
        &format!("each {FUNCTION_RULE}"),
    );
    let fits = |weights: &Vec<f64>| weights.len() == functions.len();
    reader.require(
        "reward_weights",
        own.reward_weights.as_ref().is_none_or(fits),
        "have a number for each of reward_funcs",
    );
    Ok(Arc::new(Options { own, interpreter: reader.read()?, calling: Calling::read(reader)? }))
}

impl RewardOptions for Options {
    fn load(&self) -> Result<Box<dyn Reward>, LoadError> {
        let Own { reward_funcs, reward_weights } = &self.own;
        let functions =
            reward_funcs.iter().map(|it| bridge::locate(it)).collect::<Result<Vec<_>, _>>()?;
        let weights = reward_weights.clone().unwrap_or(vec![1.0; functions.len()]);
        let launch = Launch {
            python: self.interpreter.python.clone(),
            module: "rewards",
            settings: json!({"functions": functions}),
        };
        Ok(Box::new(Functions::new(&launch, weights, &self.calling)?))
    }

    fn columns(&self) -> Option<&[&str]> {
        None
    }
}

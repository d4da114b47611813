//! The way to the user's Python. The modules of `rollcage_bridge` are sent to the interpreter as it
//! starts, so nothing of ours has to be installed in it.
//!
//! A `process` answers calls, each a line of JSON. A `library` also lists its items.

mod library;
mod process;

use std::path::Path;
use std::process::Command;

use serde_json::{Map, Value, json};

pub(crate) use self::library::Library;
pub(crate) use self::process::{Bridge, Fault};
use crate::options::section;
use crate::sandbox::find_program;
use crate::{LoadError, program};

const PACKAGE: &str = "rollcage_bridge";
const MODULES: [(&str, &str); 11] = [
    ("agents", include_str!("rollcage_bridge/agents.py")),
    ("arena", include_str!("rollcage_bridge/arena.py")),
    ("channel", include_str!("rollcage_bridge/channel.py")),
    ("episodes", include_str!("rollcage_bridge/episodes.py")),
    ("family", include_str!("rollcage_bridge/family.py")),
    ("gym", include_str!("rollcage_bridge/gym.py")),
    ("library", include_str!("rollcage_bridge/library.py")),
    ("loading", include_str!("rollcage_bridge/loading.py")),
    ("rewards", include_str!("rollcage_bridge/rewards.py")),
    ("tasksets", include_str!("rollcage_bridge/tasksets.py")),
    ("warm_up", include_str!("rollcage_bridge/warm_up.py")),
];
/// The working folder goes last on the path, so that no file in it hides a standard module.
const START: &str = "import sys; sys.path[:] = [*filter(None, sys.path), '']; import json; \
    order = json.loads(sys.stdin.buffer.readline()); exec(order['boot'])";
pub(crate) const FUNCTION_RULE: &str =
    "be FILE:NAME, such as \"rewards.py:correct\", or MODULE:NAME";

section! {
    pub(crate) struct Interpreter {
        /// The Python to run, such as .venv/bin/python
        pub(crate) python: String = "python3".into(),
    }
}

/// The two parts of `PLACE:NAME`. The name may be followed by arguments in brackets.
fn parts(function: &str) -> Option<(&str, &str)> {
    let is_name = |text: &str| {
        !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "_.".contains(c))
    };
    let mut splits =
        function.match_indices(':').map(|(at, _)| (&function[..at], &function[at + 1..]));
    splits.find(|(place, rest)| {
        !place.is_empty() && is_name(rest.split('(').next().unwrap_or_default())
    })
}

pub(crate) fn is_function(function: &str) -> bool {
    parts(function).is_some()
}

/// `None` if the function is in a module.
pub(crate) fn file_of(function: &str) -> Option<&Path> {
    let (place, _) = parts(function)?;
    (place.ends_with(".py") || place.ends_with(".pkl") || place.contains('/'))
        .then(|| place.as_ref())
}

/// As `loading.py` takes it.
pub(crate) fn locate(function: &str) -> Result<Value, LoadError> {
    let (place, name) = parts(function).unwrap_or_default();
    let file = file_of(function);
    if file.is_some_and(|file| !file.is_file()) {
        return Err(LoadError(format!(
            "there is no file {place}; paths are relative to where the run was started"
        )));
    }
    Ok(json!({"place": place, "name": name, "is_file": file.is_some()}))
}

/// Which module to run, and with what.
#[derive(Clone, Debug)]
pub(crate) struct Launch {
    pub(crate) python: String,
    pub(crate) module: &'static str,
    pub(crate) settings: Value,
}

impl Launch {
    fn command(&self) -> Result<Command, LoadError> {
        let python = find_program(self.python.as_ref())?;
        let mut command = program::command(&[python.as_os_str(), "-c".as_ref(), START.as_ref()]);
        // The order of a set would otherwise differ between hosts, and so would what is made from it.
        if std::env::var_os("PYTHONHASHSEED").is_none() {
            command.env("PYTHONHASHSEED", "0");
        }
        Ok(command)
    }

    /// The first line of input, which has the module's `function` called.
    fn order(&self, function: &str) -> String {
        let mut modules = Map::from_iter(
            MODULES.map(|(name, source)| (format!("{PACKAGE}.{name}"), source.into())),
        );
        modules.insert(PACKAGE.into(), "".into());
        let order = json!({
            "boot": include_str!("rollcage_bridge/boot.py"),
            "modules": modules,
            "module": self.module,
            "function": function,
            "settings": self.settings,
            "rollcage": std::env::current_exe().unwrap_or_default().with_file_name("rollcage").to_string_lossy(),
        });
        format!("{order}\n")
    }
}

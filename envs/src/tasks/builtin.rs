//! Generated questions with short answers, for trying a reward before there is data for it.

use serde_json::json;

use crate::data::BuiltIn;

const HELD_OUT: usize = 16;
const THINGS: [&str; 24] = [
    "a river",
    "a piano",
    "a bridge",
    "a volcano",
    "a library",
    "a bicycle",
    "a glacier",
    "a compass",
    "a lighthouse",
    "a telescope",
    "a desert",
    "a windmill",
    "a beehive",
    "a submarine",
    "a forest",
    "a clock",
    "a harbour",
    "a magnet",
    "a rainbow",
    "a camera",
    "an island",
    "an engine",
    "an orchard",
    "a kite",
];
const FORMS: [&str; 4] =
    ["What is {}?", "Describe {}.", "Tell me about {}.", "Explain {} to a child."];

/// The things that are held out appear in no training question.
pub(crate) fn questions() -> BuiltIn {
    let rows = THINGS.iter().flat_map(|thing| {
        let topic = thing.rsplit(' ').next();
        FORMS.map(|form| json!({"prompt": form.replace("{}", thing), "topic": topic}))
    });
    BuiltIn { rows: rows.collect(), held_out: HELD_OUT }
}

//! The README of an export, in the form that the Hugging Face hub reads.
//!
//! Cards get published, so this one holds none of the recipe's paths, addresses or commands.

use std::io;
use std::path::Path;

use rollcage_model::{Architecture, LoraSettings, Precision};
use rollcage_proto::judge::Card;
use rollcage_run_folder::{
    Baseline, CHANGES, Conditions, METRICS, ORIGIN, SCORES, error_name, read_rows,
};
use serde_json::{Map, Value, json};

use super::source::Source;
use super::trained::{Run, Trained};
use crate::steps::rolled_back_to;
use crate::terminal::with_error;

/// What was trained, in a sentence.
fn tuning(model: &Architecture, lora: Option<&LoraSettings>) -> String {
    let Some(lora) = lora else { return "Every weight was trained.".into() };
    let modules = lora.target_modules.clone().unwrap_or_else(|| model.modules());
    let mut modules = Vec::from_iter(modules.iter().map(|module| format!("`{}`", module.name())));
    modules.extend(lora.experts.then(|| "the experts".to_owned()));
    format!(
        "The adapter has rank {} and alpha {}, on {}.",
        lora.rank,
        lora.alpha,
        modules.join(", ")
    )
}

/// `lora` is absent if every weight was trained, and `merged` for an adapter.
pub(super) fn write(
    trained: &Trained,
    model: &Architecture,
    lora: Option<&LoraSettings>,
    merged: Option<Precision>,
    judge: Option<&Card>,
) -> io::Result<String> {
    let name = Source::first_model(&trained.model);
    let folder = Path::new(&name);
    let (repository, _) = rollcage_model::split_revision(&name);
    let (base, lineage) = match folder.is_dir() {
        true => (folder.file_name().unwrap_or_default().to_string_lossy().into(), String::new()),
        false => (name.clone(), format!("base_model: {}\n", json!(repository))),
    };
    let weights = if lora.is_some() { "merged weights" } else { "weights" };
    let (library, form) = match merged {
        None => ("peft", "a LoRA adapter".into()),
        Some(Precision::Bf16) => ("transformers", format!("{weights}, rounded to bfloat16")),
        Some(_) => ("transformers", format!("{weights} in float32")),
    };
    let loading = loading(model, merged.is_some());
    let tuning = tuning(model, lora);
    let tag = if lora.is_some() { "\n  - lora" } else { "" };
    let shrunk = match (model.is_nf4, merged) {
        (false, _) => "",
        (true, Some(_)) => {
            " The base was rounded to NF4 for training, and these weights are built on the rounded ones."
        }
        (true, None) => {
            " The base was rounded to NF4 for training. On the unrounded base the adapter behaves a little differently; a merged export does not."
        }
    };
    let version = env!("CARGO_PKG_VERSION");
    let serving = match merged {
        Some(Precision::F32) => {
            "\nServe it in float32. vLLM would otherwise round it to 16 bits, which loses the smaller changes:\n\n\
             ```sh\nvllm serve . --dtype float32\n```\n"
        }
        _ => "",
    };
    let judging = judge.map(judging).unwrap_or_default();
    let training = trained.run.as_ref().map(training).transpose()?.unwrap_or_default();
    Ok(format!(
        r#"---
{lineage}library_name: {library}
pipeline_tag: text-generation
tags:
  - rollcage{tag}
---

# {base}, post-trained

This is `{base}` after training, as {form}, exported by Rollcage {version}.
The base model's licence applies. {tuning}{shrunk}
{judging}
## Use

In this folder:

```python
from transformers import AutoTokenizer
{loading}
tokenizer = AutoTokenizer.from_pretrained(".")
messages = [{{"role": "user", "content": "What is honey?"}}]
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
reply = model.generate(prompt["input_ids"], attention_mask=prompt["attention_mask"], max_new_tokens=32)
print(tokenizer.decode(reply[0]))
```
{serving}{training}"#
    ))
}

/// The Python lines that give `model`.
fn loading(model: &Architecture, is_merged: bool) -> String {
    // `AutoModelForCausalLM` refuses some vision models, and renames the layers of others.
    let (library, class) = match (is_merged, model.is_wrapped) {
        (true, false) => ("transformers", "AutoModelForCausalLM"),
        (true, true) => ("transformers", "AutoModelForImageTextToText"),
        (false, false) => ("peft", "AutoPeftModelForCausalLM"),
        (false, true) => {
            return r#"from transformers import AutoModelForImageTextToText
from peft import PeftConfig, PeftModel

config = PeftConfig.from_pretrained(".")
base = AutoModelForImageTextToText.from_pretrained(
    config.base_model_name_or_path, revision=config.revision, dtype="float32"
)
model = PeftModel.from_pretrained(base, ".")"#
                .into();
        }
    };
    // A base would load in the 16 bits of its files, whose rounding can outweigh the adapter.
    let dtype = if is_merged { "" } else { r#", dtype="float32""# };
    format!("from {library} import {class}\n\nmodel = {class}.from_pretrained(\".\"{dtype})")
}

fn judging(card: &Card) -> String {
    format!(
        r#"
## As a judge

It was trained to pick the best of {} answers, and `judge.json` says how it is asked. In this folder:

```sh
rollcage inference-worker --model . &
curl http://127.0.0.1:9001/judge -H 'Content-Type: application/json' \
  -d '{{"prompt": "What is the capital of Peru?", "candidates": ["It is Lima.", "I like music."]}}'
```

The answer has `best`, an index into `candidates`, and their `probabilities`, averaged over the orders.
As a reward, it is `type = "ranked"` with `judge` set to this folder.
"#,
        card.num_choices
    )
}

fn training(Run { folder, recipe, step }: &Run) -> io::Result<String> {
    let mut text = String::from("\n## Training\n\n");
    if let Some(source) = Source::of(&folder.join(ORIGIN)) {
        let weights = source.step.map_or("the weights".into(), |step| format!("step {step}"));
        text += &format!(
            "It began from {weights} of earlier training, which is not described here.\n\n"
        );
    }
    let mut is_changed = false;
    read_rows(&folder.join(CHANGES), |row| is_changed |= step_of(&row) > Some(0))?;
    if is_changed {
        text += "The settings changed as it ran, and these are the last.\n\n";
    }
    for line in recipe.outline() {
        text += &format!("- {line}\n");
    }
    let step = match *step {
        Some(step) => Some(rolled_back_to(folder, step)?.unwrap_or(step)),
        None => None,
    };
    text += &step.map_or("\nThe weights' step is not known.\n".into(), |step| {
        format!("\nThe weights are those of step {step}.\n")
    });
    Ok(text + &scores(folder, step.unwrap_or(u64::MAX))?)
}

/// A table of the last evaluation up to `step`, beside the first that it can be compared with.
fn scores(run: &Path, step: u64) -> io::Result<String> {
    let mut baseline = Baseline::default();
    read_rows(&run.join(SCORES), |row: Conditions| {
        if row.step <= step {
            baseline.add(row);
        }
    })?;
    let mut evaluations = Vec::new();
    read_rows(&run.join(METRICS), |row| {
        let is_in_range = step_of(&row).is_some_and(|own| (baseline.step..=step).contains(&own));
        if is_in_range && row.contains_key("eval/reward") {
            evaluations.truncate(1);
            evaluations.push(row);
        }
    })?;
    let Some(last) = evaluations.last() else { return Ok(String::new()) };
    let mut text = String::new();
    if baseline.step > 0 {
        text += &format!(
            "The held-out items or their scoring changed, so evaluations before step {} are left out.\n",
            baseline.step
        );
    }
    let steps = evaluations.iter().map(|row| format!(" step {} |", row["step"]));
    let rule = " --- |".repeat(evaluations.len());
    text += &format!("\n| held out |{}\n| --- |{rule}\n", String::from_iter(steps));
    // A lone environment's metrics are there under two names.
    let is_alone = last.keys().filter(|name| name.ends_with("/eval/reward")).count() == 1;
    let is_shown = |name: &&String| is_headline(name) && (!is_alone || name.starts_with("eval/"));
    for name in last.keys().filter(is_shown) {
        let cells = evaluations.iter().map(|row| {
            let value = |name: &str| row.get(name).and_then(Value::as_f64);
            let error = error_name(name).and_then(|name| value(&name));
            let score = value(name).map_or(String::new(), |score| with_error(score, error));
            format!(" {score} |")
        });
        text += &format!("| `{name}` |{}\n", String::from_iter(cells));
    }
    Ok(text)
}

fn step_of(row: &Map<String, Value>) -> Option<u64> {
    row.get("step")?.as_u64()
}

fn is_headline(name: &str) -> bool {
    let ends = ["eval/reward", "eval/percent_correct", "eval/loss"];
    ends.iter().any(|end| name.ends_with(end)) || name.contains("eval/pass@")
}

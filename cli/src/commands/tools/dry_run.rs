//! `rollcage run --dry-run`: all that can be checked with no weights loaded and no run's folder made.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use rollcage_envs::Inspection;
use rollcage_model::{AdapterShape, Message, ModelFiles, Tokenizer};
use rollcage_storage::Location;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::fetch_without_weights;
use crate::devices::{DeviceLists, Plan, Work};
use crate::recipe::Recipe;
use crate::roles::FrozenParts;
use crate::run_folder::RunFolder;
use crate::terminal::Terminal;

/// Of the first prompt, which is shown.
const SHOWN_CHARACTERS: usize = 600;
/// Encoding a megabyte takes about a second.
const MOST_TRIED_BYTES: usize = 4 << 20;
const TRIAL_REPLY: &str = "This is a reply.";

pub(crate) async fn dry_run(
    recipe: &Recipe,
    lists: Option<&DeviceLists>,
    out: &Path,
    checkpoints: &Location,
    terminal: &Terminal,
) -> Result<()> {
    let passed = |check: &str, detail: &str| {
        let lines = detail.trim_end().replace('\n', &format!("\n{:10}", ""));
        terminal.say(format!("{check:<10}{lines}"), json!({"check": check, "detail": detail}));
    };
    passed("recipe", &recipe.outline().join("\n"));

    let files = open(&recipe.model.name, terminal)?.quantized(recipe.served().quantize_setting());
    let (tokenizer, shape) = (recipe.policy().tokenizer(&files)?, &files.architecture);
    let (inspections, start) = recipe.check(&files)?;
    let adapter = start.map_or_else(|| AdapterShape::new(shape, &recipe.lora), |start| start.shape);
    let values = if recipe.course.is_full() { shape.parameters() } else { adapter.parameters() };
    let (name, context) = (&recipe.model.name, shape.context_length);
    passed(
        "model",
        &format!("{name}: a context of {context} tokens, and {values} values to train"),
    );

    for (name, inspection) in &inspections {
        let place = || format!("envs.{name}");
        for note in &inspection.notes {
            passed("data", &format!("{name}: {note}"));
        }
        let prompts = prompts(inspection, &tokenizer, &recipe.model.chat_template_kwargs);
        passed("template", &format!("{name}: {}", prompts.with_context(place)?));
        // Only the user's own code is tried: a judge would need weights, or cost money.
        let ids = tokenizer.encode(TRIAL_REPLY)?;
        let reward = recipe.environments[*name]
            .rehearse(recipe.seed, context as u32, TRIAL_REPLY, &ids)
            .await;
        if let Some(reward) = reward.with_context(place)? {
            passed("reward", &format!("{name}: {reward} for the reply \"{TRIAL_REPLY}\""));
        }
    }
    let frozen = FrozenParts::all(recipe, &inspections, |name| open(name, terminal))?;
    for parts in &frozen {
        let needs_it = |(_, inspection): &&(&str, Inspection)| {
            inspection.frozen_models.iter().any(|model| model.pool() == parts.pool)
        };
        let users = Vec::from_iter(inspections.iter().filter(needs_it).map(|(name, _)| *name));
        passed("model", &format!("{}: frozen, for {}", parts.pool, users.join(", ")));
    }
    let plans =
        plans(&files, &Vec::from_iter(frozen.iter().map(|parts| &parts.files)), recipe, lists)?;
    passed("memory", &Vec::from_iter(plans.iter().map(Plan::to_string)).join("\n"));
    RunFolder::check(out, checkpoints, recipe).await?;
    passed("folder", &out.display().to_string());
    terminal.say("\nReady. Leave out --dry-run to train.", json!({"ready": true}));
    Ok(())
}

/// Those that the run's processes would make.
fn plans(
    files: &ModelFiles,
    frozen: &[&ModelFiles],
    recipe: &Recipe,
    lists: Option<&DeviceLists>,
) -> Result<Vec<Plan>> {
    let Some(lists) = lists else {
        return Work::of_run(files, frozen, recipe)?.iter().map(Plan::new).collect();
    };
    let (works, shares) = lists.processes(files, frozen, recipe)?;
    works.iter().zip(shares).map(|(work, share)| Plan::within(work, Some(share))).collect()
}

/// Weights that are in a folder are checked. Those on the hub are left there.
fn open(name: &str, terminal: &Terminal) -> Result<ModelFiles> {
    let files = fetch_without_weights(name, terminal)?;
    if Path::new(name).is_dir() {
        files.check_weights()?;
    }
    Ok(files)
}

/// An item as the policy will see it, and its length in tokens.
fn render(
    item: &Value,
    tokenizer: &Tokenizer,
    kwargs: &Map<String, Value>,
) -> Result<(String, usize)> {
    if let Some(text) = item["text"].as_str() {
        return Ok((text.into(), tokenizer.encode_plain(text)?.len()));
    }
    let (mut messages, mut kwargs) =
        (Vec::<Message>::deserialize(&item["messages"])?, kwargs.clone());
    // An example to imitate ends with its reply.
    messages.pop_if(|last| last.role == "assistant");
    kwargs.extend(item["chat_template_kwargs"].as_object().cloned().unwrap_or_default());
    kwargs.extend(item["tools"].is_array().then(|| ("tools".into(), item["tools"].clone())));
    let prefix = item["reply_prefix"].as_str().unwrap_or_default();
    let text = tokenizer.render_as_plain_text(messages, kwargs)? + &tokenizer.as_plain_text(prefix);
    let tokens = tokenizer.encode(&text)?.len();
    Ok((Tokenizer::unmarked(&text), tokens))
}

/// The first item, and as many of the others as are quick to encode.
fn tried(items: &[Value]) -> Vec<&Value> {
    let mut tried = Vec::from_iter(items.first());
    let mut room = MOST_TRIED_BYTES;
    for item in items.iter().skip(1) {
        if let Some(left) = room.checked_sub(item.to_string().len()) {
            room = left;
            tried.push(item);
        }
    }
    tried
}

/// Says how long the first prompts are, and shows the very first.
fn prompts(
    inspection: &Inspection,
    tokenizer: &Tokenizer,
    kwargs: &Map<String, Value>,
) -> Result<String> {
    if inspection
        .first_items
        .iter()
        .any(|item| item["messages"].is_null() && item["text"].is_null())
    {
        return Ok("the agent writes its own prompts".into());
    }
    let rendered =
        tried(&inspection.first_items).into_iter().map(|item| render(item, tokenizer, kwargs));
    let (texts, mut lengths): (Vec<_>, Vec<_>) = rendered.collect::<Result<_>>()?;
    lengths.sort_unstable();
    let (Some(first), Some(least), Some(most)) = (texts.first(), lengths.first(), lengths.last())
    else {
        return Ok("there is no prompt to try".into());
    };
    let (count, limit) = (lengths.len(), inspection.longest_sequence as usize);
    ensure!(
        *least < limit,
        "the shortest of the first {count} prompts has {least} tokens, and a prompt with its reply may have {limit}; \
         raise max_token_length, or use shorter prompts or a model with a longer context"
    );
    let skipped = match lengths.iter().filter(|&&length| length >= limit).count() {
        0 => String::new(),
        long => {
            format!(", and {long} leave no room for a reply within {limit} and will be skipped")
        }
    };
    let more = if first.chars().count() > SHOWN_CHARACTERS { " [...]" } else { "" };
    Ok(format!(
        "the first {count} prompts have {least} to {most} tokens{skipped}. The first is:\n{first:.SHOWN_CHARACTERS$}{more}"
    ))
}

//! `rollcage compare`: two evaluations of the same held-out items, item by item.

mod paired;
mod side;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use rollcage_run_folder::{ItemScores, differing};
use serde_json::json;

use self::paired::{Item, Paired};
use self::side::Side;
use crate::steps::listed;
use crate::terminal::{Terminal, with_error};

/// The one score of which less is better.
const DIVERGENCE: &str = "reply_teacher_kl";
const LISTED_ITEMS: usize = 20;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The baseline: a run's folder, RUN@STEP, RUN@best, or the folder of an `eval --out`
    a: PathBuf,
    /// What is held against it, in the same forms
    b: PathBuf,
}

fn has_same_items(a: &ItemScores, b: &ItemScores) -> bool {
    // A host that names no digest is taken at its word, under one name.
    let is_known = !a.held_out.is_empty() || a.environment == b.environment;
    is_known && a.held_out == b.held_out && a.items == b.items
}

/// Each of A's environments with the one of B's that has its items, whatever that is called.
fn matched<'a>(a: &'a Side, b: &'a Side) -> Result<Vec<[&'a ItemScores; 2]>> {
    let fix = "evaluate both on one set, with `rollcage eval RECIPE --adapter RUN --out DIR`";
    let mut pairs = Vec::new();
    for (name, own) in &a.environments {
        let namesake = b.environments.get(name);
        match namesake.into_iter().chain(b.environments.values()).find(|it| has_same_items(own, it))
        {
            Some(other) => pairs.push([own, other]),
            None if namesake.is_some() => {
                bail!("{} and {} have different held-out items in `{name}`; {fix}", a.name, b.name)
            }
            None => {}
        }
    }
    ensure!(!pairs.is_empty(), "{} and {} have different held-out items; {fix}", a.name, b.name);
    Ok(pairs)
}

/// By name, for each score that both have.
fn differences<'a>([a, b]: [&'a ItemScores; 2]) -> BTreeMap<&'a str, Paired> {
    let prompts = a.prompts();
    let compare = |(name, own): (&'a String, &Vec<Option<f64>>)| {
        let other = b.scores.get(name)?;
        let item = |(at, (&number, &prompt))| {
            let score = |side: &[Option<f64>]| side.get::<usize>(at).copied().flatten();
            Some(Item { number, prompt, a: score(own)?, b: score(other)? })
        };
        let items = Vec::from_iter(a.items.iter().zip(&prompts).enumerate().filter_map(item));
        (!items.is_empty()).then(|| (name.as_str(), Paired::new(&items)))
    };
    a.scores.iter().filter_map(compare).collect()
}

fn line(name: &str, paired: &Paired) -> String {
    let interval = paired.telling_interval().map(|[low, high]| format!("{low:+.3} to {high:+.3}"));
    format!(
        "  {name:<28} {:>6} {:>16} {:>16} {:>+8.3} {:>18} {:>6} {:>6}\n",
        paired.items,
        with_error(paired.a, paired.a_error),
        with_error(paired.b, paired.b_error),
        paired.difference,
        interval.unwrap_or("too few differ".into()),
        paired.gained.len(),
        paired.lost.len()
    )
}

/// The score that the verdict is on. Distillation alone pays no reward.
fn main_score(scores: &BTreeMap<&str, Paired>) -> Option<&'static str> {
    let is_paid = scores.get("reward").is_some_and(|reward| reward.a != 0.0 || reward.b != 0.0);
    let in_order = ["percent_correct", if is_paid { "reward" } else { DIVERGENCE }, "reward"];
    in_order.into_iter().find(|name| scores.contains_key(name))
}

fn verdict(name: &str, paired: &Paired) -> String {
    let finding = match paired.telling_interval() {
        None if paired.prompts < paired.items => "too few prompts differ to tell the two apart",
        None => "too few items differ to tell the two apart",
        Some([low, _]) if low > 0.0 => "B is higher",
        Some([_, high]) if high < 0.0 => "B is lower",
        _ => "the difference is within the noise",
    };
    let mut text = format!("  By {name}, {finding}.");
    if paired.prompts < paired.items {
        text += &format!(" The errors are over the items' {} prompts.", paired.prompts);
    }
    let labels = if name == DIVERGENCE { ["Further", "Nearer"] } else { ["Gained", "Lost"] };
    for (label, items) in labels.into_iter().zip([&paired.gained, &paired.lost]) {
        let more = if items.len() > LISTED_ITEMS { ", and more (see --json)" } else { "" };
        if !items.is_empty() {
            text += &format!(
                "\n  {label}: items {}{more}",
                listed(items.iter().copied().take(LISTED_ITEMS))
            );
        }
    }
    text
}

pub(crate) fn compare(args: &Args, terminal: &Terminal) -> Result<()> {
    let (a, b) = (Side::read(&args.a)?, Side::read(&args.b)?);
    let pairs = matched(&a, &b)?;
    for (place, side) in [&a, &b].into_iter().enumerate() {
        let is_left = |name: &&String| pairs.iter().all(|pair| pair[place].environment != **name);
        for name in side.environments.keys().filter(is_left) {
            tracing::warn!(
                "`{name}` is left out, since only {} has scores of its items",
                side.name
            );
        }
    }
    for pair in pairs {
        let (environment, scores) = (&pair[0].environment, differences(pair));
        let mut text = format!(
            "{environment}: A is {}, and B is {}\n  {:<28} {:>6} {:>16} {:>16} {:>8} {:>18} {:>6} {:>6}\n",
            a.name, b.name, "", "items", "A", "B", "B - A", "95% interval", "up", "down"
        );
        // Scores by task can be thousands. With one prompt each, they have no error.
        let has_several = scores.values().any(|paired| paired.prompts > 1);
        let is_shown = |(_, paired): &(_, &Paired)| paired.prompts > 1 || !has_several;
        text.extend(scores.iter().filter(is_shown).map(|(name, paired)| line(name, paired)));
        text.extend(main_score(&scores).map(|name| verdict(name, &scores[name])));
        let options = differing(&pair[0].options, &pair[1].options);
        if !options.is_empty() {
            text += &format!("\n  The two were evaluated with another {}.", options.join(", "));
        }
        terminal.say(
            text,
            json!({
                "environment": environment, "a": a.name, "b": b.name, "scores": scores,
                "differing_options": options,
            }),
        );
    }
    Ok(())
}

//! Searching a run's samples, newest first. Their logs grow to gigabytes, so nothing is kept of them.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use rollcage_run_folder::{EVALUATION_SAMPLES, TRAINING_SAMPLES};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Error;
use crate::sample::{Group, Row, begins_group};
use crate::tail::{MAX_LINE_BYTES, open, parse};

/// A page ends at the first of these three limits.
const PAGE_GROUPS: usize = 25;
const PAGE_BYTES: u64 = 2 << 20;
const SEARCHED_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Split {
    #[default]
    Train,
    Eval,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    Mixed,
    Flat,
    Truncated,
    Failed,
}

/// By mean reward.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Order {
    Highest,
    Lowest,
}

impl Order {
    fn keep_first(self, groups: &mut Vec<Group>) {
        groups.retain(|group| !group.rewards.is_empty());
        groups.sort_by(|a, b| match self {
            Self::Highest => b.mean_reward().total_cmp(&a.mean_reward()),
            Self::Lowest => a.mean_reward().total_cmp(&b.mean_reward()),
        });
        groups.truncate(PAGE_GROUPS);
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Search {
    pub(crate) split: Split,
    pub(crate) step: Option<u64>,
    pub(crate) environment: Option<String>,
    /// A held-out item's, or a training group's.
    pub(crate) number: Option<u64>,
    pub(crate) kind: Option<Kind>,
    /// A page then has the first, in this order, of all the groups that it has searched.
    pub(crate) order: Option<Order>,
    /// Bounds on a group's mean reward.
    pub(crate) least: Option<f64>,
    pub(crate) most: Option<f64>,
    pub(crate) text: String,
    /// The `next` of the page before.
    pub(crate) before: Option<u64>,
}

#[derive(Default, Serialize)]
pub(crate) struct Page {
    pub(crate) groups: Vec<Group>,
    /// Absent when there is nothing older.
    pub(crate) next: Option<u64>,
}

impl Search {
    pub(crate) fn page(&self, run: &Path) -> Result<Page, Error> {
        let path = run.join(match self.split {
            Split::Train => TRAINING_SAMPLES,
            Split::Eval => EVALUATION_SAMPLES,
        });
        let page = open(&path).and_then(|file| file.map(|file| self.scan(file)).transpose());
        Ok(page.map_err(Error::reading(&path))?.unwrap_or_default())
    }

    fn scan(&self, file: File) -> io::Result<Page> {
        let mut start = file.metadata()?.len().min(self.before.unwrap_or(u64::MAX));
        if let Some(step) = self.step {
            start = end_of_step(&file, step, start)?;
        }
        let mut lines = Backwards { file, offset: start, unread: Vec::new() };
        let (mut groups, mut rows) = (Vec::new(), Vec::new());
        let (mut group_end, mut page_bytes) = (start, 0);
        while let Some(line) = lines.next()? {
            let Some(row) = parse::<Row>(&line) else { continue };
            let is_first = begins_group(&row);
            rows.push(row);
            if !is_first {
                continue;
            }
            let at = lines.position();
            match Group::new(rows.drain(..).rev().collect()) {
                Some(group) if self.step.is_some_and(|step| group.step < step) => break,
                Some(group) if self.matches(&group) => {
                    groups.push(group);
                    page_bytes += group_end - at;
                }
                _ => {}
            }
            group_end = at;
            let is_full = match self.order {
                Some(order) => {
                    order.keep_first(&mut groups);
                    false
                }
                None => groups.len() == PAGE_GROUPS || page_bytes > PAGE_BYTES,
            };
            if is_full || start - at > SEARCHED_BYTES {
                return Ok(Page { groups, next: Some(at).filter(|&at| at > 0) });
            }
        }
        Ok(Page { groups, next: None })
    }

    fn matches(&self, group: &Group) -> bool {
        let (rewards, mean) = (&group.rewards, group.mean_reward());
        let is_mixed = rewards.iter().any(|&reward| reward != rewards[0]);
        let is_of_kind = |kind| match kind {
            Kind::Mixed => is_mixed,
            Kind::Flat => !is_mixed && rewards.len() > 1,
            Kind::Truncated => group.truncated > 0,
            Kind::Failed => group.error.is_some(),
        };
        self.environment.as_ref().is_none_or(|name| *name == group.environment)
            && self.number.is_none_or(|number| group.number == Some(number))
            && self.least.is_none_or(|least| mean >= least)
            && self.most.is_none_or(|most| mean <= most)
            && self.kind.is_none_or(is_of_kind)
            && (self.text.is_empty() || mentions(group, &self.text.to_lowercase()))
    }
}

fn mentions(group: &Group, lowercase: &str) -> bool {
    let turns = group.prompt.iter().chain(group.replies.iter().flat_map(|reply| &reply.turns));
    let details = group.replies.iter().flat_map(|reply| reply.details.values());
    let texts = turns
        .flat_map(|turn| turn.calls.iter().chain([&turn.text]))
        .map(String::as_str)
        .chain(details.filter_map(Value::as_str));
    texts.chain([group.title.as_str()]).any(|text| text.to_lowercase().contains(lowercase))
}

/// Where the first row after `step` begins, found by bisection, or else `end`.
fn end_of_step(file: &File, step: u64, end: u64) -> io::Result<u64> {
    #[derive(Deserialize)]
    struct Stepped {
        step: u64,
    }
    let (mut reader, mut line) = (BufReader::new(file), Vec::new());
    // The first row that begins at `from` or later.
    let mut row_from = |from: u64| -> io::Result<Option<(u64, u64)>> {
        let mut at = reader.seek(SeekFrom::Start(from.saturating_sub(1)))?;
        if from > 0 {
            at += reader.skip_until(b'\n')? as u64;
        }
        loop {
            line.clear();
            let length = (&mut reader).take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut line)?;
            match parse::<Stepped>(&line) {
                None if length > 0 => at += length as u64,
                row => return Ok(row.map(|row| (at, row.step))),
            }
        }
    };
    let (mut low, mut high, mut found) = (0, end, end);
    while low < high {
        let middle = low.midpoint(high);
        match row_from(middle)? {
            Some((at, its_step)) if its_step <= step => low = at + 1,
            later => (high, found) = (middle, later.map_or(found, |(at, _)| at.min(found))),
        }
    }
    Ok(found)
}

/// The lines of a file, from some point towards its start.
struct Backwards {
    file: File,
    /// Of `unread` in the file.
    offset: u64,
    unread: Vec<u8>,
}

impl Backwards {
    /// Where the line that was given last begins.
    fn position(&self) -> u64 {
        self.offset + self.unread.len() as u64
    }

    fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            let before_end = &self.unread[..self.unread.len().saturating_sub(1)];
            if let Some(at) = before_end.iter().rposition(|&byte| byte == b'\n') {
                return Ok(Some(self.unread.split_off(at + 1)));
            }
            if self.offset == 0 || self.unread.len() >= MAX_LINE_BYTES {
                return Ok(Some(std::mem::take(&mut self.unread)).filter(|line| !line.is_empty()));
            }
            let mut block =
                vec![0; self.offset.min(self.unread.len().max(1 << 16) as u64) as usize];
            self.offset = self.file.seek(SeekFrom::Start(self.offset - block.len() as u64))?;
            self.file.read_exact(&mut block)?;
            block.append(&mut self.unread);
            self.unread = block;
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Groups 0 to 89, three to a step from step 1, each of two replies. The last row is half written.
    fn run() -> tempfile::TempDir {
        let mut text = "\u{feff}".to_owned();
        for number in 0..90 {
            let long = "x".repeat(if number == 40 { 200_000 } else { 900 });
            let mut row = json!({
                "step": 1 + number / 3, "environment": if number % 3 == 0 { "a" } else { "b" },
                "group": number, "messages": [long, format!("Reply É{number}.")], "score": number,
            });
            if number == 7 {
                row["error"] = "down".into();
            }
            let second = row.to_string();
            row["group_scores"] =
                json!([number, if number % 30 == 0 { number } else { number + 1 }]);
            row["group_truncated"] = u8::from(number == 8).into();
            text += &format!("{row}\r\n\n{second}\n");
        }
        let run = tempfile::tempdir().unwrap();
        std::fs::create_dir(run.path().join("samples")).unwrap();
        std::fs::write(run.path().join("samples/train.jsonl"), text + r#"{"step":31,"gro"#)
            .unwrap();
        run
    }

    #[test]
    fn pages_give_each_matching_group_once_and_whole() {
        let run = run();
        let numbers = |search: Value| {
            let (mut search, mut numbers) = (Search::deserialize(search).unwrap(), Vec::new());
            loop {
                let Page { groups, next } = search.page(run.path()).unwrap();
                assert!(groups.len() <= PAGE_GROUPS && groups.iter().all(|g| g.replies.len() == 2));
                numbers.extend(groups.iter().filter_map(|group| group.number));
                search.before = next;
                if next.is_none() {
                    return numbers;
                }
            }
        };
        assert_eq!(numbers(json!({})), Vec::from_iter((0..90).rev()));
        for step in 0..33 {
            let expected = Vec::from_iter((0..90).rev().filter(|number| 1 + number / 3 == step));
            assert_eq!(numbers(json!({"step": step})), expected);
        }
        assert_eq!(numbers(json!({"text": "reply é41."})), [41]);
        assert_eq!(numbers(json!({"environment": "b", "least": 3, "most": 6})), [5, 4]);
        assert_eq!(numbers(json!({"kind": "flat"})), [60, 30, 0]);
        assert_eq!(numbers(json!({"kind": "mixed"})).len(), 87);
        assert_eq!(numbers(json!({"kind": "failed"})), [7]);
        assert_eq!(numbers(json!({"kind": "truncated"})), [8]);
        assert_eq!(numbers(json!({"number": 12})), [12]);
        assert_eq!(numbers(json!({"order": "lowest"})), Vec::from_iter(0..PAGE_GROUPS as u64));
        assert!(numbers(json!({"split": "eval"})).is_empty());
    }
}

//! A row as a problem for Coq or Dafny.

use serde_json::{Value, json};

use crate::LoadError;
use crate::data::{BuiltIn, Row};

pub(super) const COLUMNS: [&str; 9] = [
    "id",
    "language",
    "prompt",
    "preamble",
    "min_lines",
    "max_depth",
    "theorem",
    "statement",
    "check",
];
const DEFAULT_MAX_DEPTH: usize = 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Language {
    Coq,
    Dafny,
}

impl Language {
    pub(super) fn name(self) -> &'static str {
        if self == Self::Coq { "coq" } else { "dafny" }
    }

    pub(super) fn extension(self) -> &'static str {
        if self == Self::Coq { "v" } else { "dfy" }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Problem {
    pub(super) id: String,
    pub(super) language: Language,
    pub(super) prompt: String,
    pub(super) preamble: String,
    pub(super) min_lines: usize,
    pub(super) max_depth: usize,
    /// A Coq theorem's name and statement.
    pub(super) theorem: Option<[String; 2]>,
    pub(super) check: Option<String>,
}

/// Both verifiers take any of these for a line's end, so the scans must too.
pub(super) fn unix_lines(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

impl Problem {
    pub(super) fn new(row: &Row) -> Result<Self, LoadError> {
        let text = |column| Ok::<_, LoadError>(row.text(&[column])?.map(|text| unix_lines(&text)));
        let language = match text("language")?
            .ok_or_else(|| row.missing("language"))?
            .trim()
            .to_lowercase()
            .as_str()
        {
            "coq" => Language::Coq,
            "dafny" => Language::Dafny,
            _ => return Err(row.error("`language` must be coq or dafny")),
        };
        let number = |column, default, least| {
            let number = text(column)?.map_or(Some(default), |text| text.trim().parse().ok());
            number
                .filter(|&number| number >= least)
                .ok_or_else(|| row.error(format!("`{column}` must be a whole number from {least}")))
        };
        let theorem =
            text("theorem")?.zip(text("statement")?).filter(|_| language == Language::Coq);
        let theorem = theorem.map(|(name, statement)| {
            [name.trim(), statement.trim().trim_end_matches('.')].map(str::to_owned)
        });
        let check = text("check")?;
        if theorem.is_none() && check.is_none() {
            return Err(row.error("nothing says what is to be proved; give it `check`, or for Coq `theorem` and `statement`"));
        }
        Ok(Self {
            id: row.id()?,
            prompt: text("prompt")?.unwrap_or_default(),
            preamble: text("preamble")?.unwrap_or_default(),
            min_lines: number("min_lines", 0, 0)?,
            max_depth: number("max_depth", DEFAULT_MAX_DEPTH, 2)?,
            language,
            theorem,
            check,
        })
    }

    /// The raw text that the model goes on from.
    pub(super) fn opening(&self) -> String {
        format!("{}\n```{}\n{}", self.prompt, self.language.name(), self.preamble)
    }
}

/// A worked proof, and goals that the same tactics close. The first two of each kind are held out.
const KINDS: [(&str, [&str; 6]); 4] = [
    (
        "Theorem sum : 2 + 2 = 4.\nProof.\n  reflexivity.\nQed.",
        ["1 + 1 = 2", "3 + 4 = 7", "2 * 3 = 6", "5 - 2 = 3", "0 + 9 = 9", "4 * 4 = 16"],
    ),
    (
        "Theorem keep : forall P : Prop, P -> P.\nProof.\n  intros.\n  assumption.\nQed.",
        [
            "forall P Q : Prop, P -> Q -> P",
            "forall P Q : Prop, P -> Q -> Q",
            "forall n : nat, n > 0 -> n > 0",
            "forall A B C : Prop, A -> B -> C -> B",
            "forall a b : nat, a = b -> a = b",
            "forall b : bool, b = true -> b = true",
        ],
    ),
    (
        "Theorem both : 1 = 1 /\\ 2 = 2.\nProof.\n  split.\n  reflexivity.\n  reflexivity.\nQed.",
        [
            "3 = 3 /\\ 4 = 4",
            "1 + 1 = 2 /\\ 5 = 5",
            "0 = 0 /\\ 2 * 2 = 4",
            "7 = 7 /\\ 1 + 2 = 3",
            "9 - 1 = 8 /\\ 6 = 6",
            "true = true /\\ 8 = 8",
        ],
    ),
    (
        "Require Import Lia.\n\nTheorem grows : forall n : nat, n < n + 1.\nProof.\n  intros.\n  lia.\nQed.",
        [
            "forall n : nat, n + 0 = n",
            "forall n m : nat, n + m = m + n",
            "forall n : nat, n <= n + 2",
            "forall n : nat, 2 * n = n + n",
            "forall n m : nat, n <= n + m",
            "forall n : nat, n + 3 > 2",
        ],
    ),
];

pub(super) fn built_in() -> BuiltIn {
    let row = |(goal, kind): (usize, usize)| -> Value {
        let (example, statement) = (KINDS[kind].0, KINDS[kind].1[goal]);
        json!({
            "id": format!("goal-{kind}-{goal}"),
            "language": "coq",
            "prompt": "Two theorems in Coq, with their proofs.",
            "preamble": format!("{example}\n\nTheorem goal : {statement}.\nProof."),
            "theorem": "goal",
            "statement": statement,
        })
    };
    let places = (0..6).flat_map(|goal| (0..KINDS.len()).map(move |kind| (goal, kind)));
    BuiltIn { rows: places.map(row).collect(), held_out: 2 * KINDS.len() }
}

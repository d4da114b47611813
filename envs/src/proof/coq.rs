//! What Coq may be given, and what its answers mean.

use std::sync::LazyLock;

use regex::Regex;

use super::lexer::{Token, lex, line_start};
use super::problem::{Language, Problem};
use super::verifier::{Reading, Run};

pub(super) const ARGUMENTS: [&str; 1] = ["-q"];
const CLOSED: &str = "Closed under the global context";

/// Each would let a file pass with its theorem unproved, change what is meant, or reach the disk.
const REFUSED: [&str; 35] = [
    "Admitted",
    "Admit",
    "admit",
    "give_up",
    "Abort",
    "Axiom",
    "Axioms",
    "Parameter",
    "Parameters",
    "Conjecture",
    "Conjectures",
    "Hypothesis",
    "Hypotheses",
    "Variable",
    "Variables",
    "Context",
    "Unset",
    "bypass_check",
    "Notation",
    "Infix",
    "Module",
    "Section",
    "Declare",
    "Reset",
    "Undo",
    "Restart",
    "Back",
    "BackTo",
    "Load",
    "Redirect",
    "Cd",
    "LoadPath",
    "Extraction",
    "Quit",
    "Drop",
];
const OPENERS: [&str; 9] = [
    "Theorem",
    "Lemma",
    "Example",
    "Fact",
    "Remark",
    "Corollary",
    "Proposition",
    "Property",
    "Definition",
];

/// A full stop before white space ends a sentence; any other is part of a name.
fn sentences<'a>(
    source: &'a str,
    tokens: &'a [Token<'a>],
) -> impl Iterator<Item = &'a [Token<'a>]> {
    tokens.split_inclusive(|token| {
        token.text == "." && source[token.end()..].chars().next().is_none_or(char::is_whitespace)
    })
}

fn is_allowed_import(source: &str, sentence: &[Token], allowed: &[String]) -> bool {
    let text = &source[sentence[0].start..sentence[sentence.len() - 1].end()];
    let mut names = text
        .trim_end_matches('.')
        .split_whitespace()
        .filter(|word| !["From", "Coq", "Require", "Import", "Export"].contains(word));
    names.all(|name| {
        let own = name.rsplit('.').next().filter(|_| name.starts_with("Coq."));
        allowed.iter().any(|allowed| allowed == name || Some(&allowed[..]) == own)
    })
}

/// The first refused thing from byte `from` on.
pub(super) fn refusal(
    source: &str,
    tokens: &[Token],
    from: usize,
    allowed_imports: &[String],
) -> Option<String> {
    sentences(source, tokens).filter(|sentence| sentence[sentence.len() - 1].end() > from).find_map(
        |sentence| {
            let is_refused = |(at, token): &(usize, &Token)| match token.text {
                "Require" => !is_allowed_import(source, sentence, allowed_imports),
                // The sort of that name is never followed by a capital.
                "Set" => sentence
                    .get(at + 1)
                    .is_some_and(|next| next.text.starts_with(char::is_uppercase)),
                word => token.end() > from && REFUSED.contains(&word),
            };
            sentence.iter().enumerate().find(is_refused).map(|(_, token)| token.text.to_owned())
        },
    )
}

pub(super) fn read(source: &str, tokens: &[Token], run: &Run) -> Result<Reading, String> {
    static ERROR: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(
            r#"(?m)^File "[^"]*", line ([0-9]+), characters (-?[0-9]+)-[0-9]+:\nError:((?s:.*))"#,
        )
        .expect("it is valid")
    });
    match run.status {
        0 => return Ok(Reading::Complete),
        1 => {}
        _ => return Err(run.crash("coqc")),
    }
    let Some(error) = ERROR.captures(&run.stderr) else {
        let is_pending =
            run.stderr.lines().any(|line| line.starts_with("Error: There are pending proofs"));
        return Ok(if is_pending { Reading::Pending } else { Reading::Wrong });
    };
    let at = line_start(source, error[1].parse().unwrap_or(0)) + error[2].parse().unwrap_or(0);
    let last = sentences(source, tokens).last().map_or(0, |sentence| sentence[0].start);
    let message = Vec::from_iter(error[3].split_whitespace()).join(" ").to_lowercase();
    let may_go_on = message.starts_with("syntax error")
        || message.contains("was not found in the current environment");
    Ok(if may_go_on && at >= last { Reading::Unfinished } else { Reading::Wrong })
}

/// The byte at which `source` opens the theorem `name`.
pub(super) fn opening_of(source: &str, name: &str) -> Option<usize> {
    let tokens = lex(source, Language::Coq).tokens;
    let opens = |sentence: &&[Token]| {
        sentence.windows(2).any(|pair| OPENERS.contains(&pair[0].text) && pair[1].text == name)
    };
    sentences(source, &tokens).find(opens).map(|sentence| sentence[0].start)
}

/// The preamble with the statement fixed in it, before the model's code can change what it means.
pub(super) fn pinned_preamble(problem: &Problem, suffix: &str) -> String {
    let Some([name, statement]) = &problem.theorem else { return problem.preamble.clone() };
    let (before, after) = problem
        .preamble
        .split_at(opening_of(&problem.preamble, name).unwrap_or(problem.preamble.len()));
    format!("{before}\nDefinition pin_{suffix} : Prop := {statement}.\n{after}")
}

/// The whole file of a solution, and the number of proofs whose assumptions it prints.
pub(super) fn pinned(problem: &Problem, written: &str, suffix: &str) -> (String, usize) {
    let (check, mut names) = (problem.check.as_deref().unwrap_or_default(), Vec::new());
    let mut file = format!("{}{written}\n{check}\n", pinned_preamble(problem, suffix));
    let tokens = lex(check, Language::Coq).tokens;
    names.extend(
        tokens
            .windows(2)
            .filter(|pair| OPENERS.contains(&pair[0].text))
            .map(|pair| pair[1].text.to_owned()),
    );
    if let Some([name, _]) = &problem.theorem {
        file += &format!("Definition done_{suffix} : pin_{suffix} := {name}.\n");
        names.push(format!("done_{suffix}"));
    }
    // Nothing that the model prints can come after this name, which it has never seen.
    file += &format!("Definition end_{suffix} := 0.\nCheck end_{suffix}.\n");
    file.extend(names.iter().map(|name| format!("Print Assumptions {name}.\n")));
    (file, names.len())
}

pub(super) fn is_closed(run: &Run, suffix: &str, proofs: usize) -> bool {
    let ours = run.stdout.rsplit_once(&format!("end_{suffix}\n")).map(|(_, ours)| ours);
    run.status == 0
        && ours.is_some_and(|ours| ours.trim_end().lines().skip(1).eq(vec![CLOSED; proofs]))
}

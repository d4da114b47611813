//! With the real Coq and Dafny.

use std::collections::VecDeque;
use std::process::Command;

use rollcage_proto::v1::Trajectory;
use serde_json::{Value, json};

use super::problem::Problem;
use super::search::{Author, Counts, Ending, Piece, Search, SearchOptions};
use super::verifier::VerifierOptions;
use crate::data::read_file;
use crate::error::RolloutError;
use crate::options::Reader;
use crate::testing::*;

const COQ_PROOF: &str =
    " intros n. induction n. reflexivity. simpl. rewrite IHn. reflexivity. Qed.";
const DAFNY_LEMMA: &str = "lemma Grows(n: nat)\n  ensures Sum(n) >= n\n";

fn coq(preamble: &str) -> Value {
    json!({"language": "coq", "preamble": preamble, "theorem": "t", "statement": "forall n : nat, n + 0 = n"})
}

fn coq_opened() -> Value {
    coq("Theorem t : forall n : nat, n + 0 = n.\nProof.")
}

fn dafny() -> Value {
    json!({
        "language": "Dafny",
        "preamble": "function Sum(n: nat): nat { if n == 0 then 0 else n + Sum(n - 1) }\r\n",
        "check": "lemma Check(n: nat) ensures Sum(n) >= n { Grows(n); }",
    })
}

/// The machine may be busy, and a timeout is a verdict.
fn patient() -> Value {
    json!({"timeout_seconds": 120})
}

async fn expect(item: &Value, cases: &[(&str, &str)]) {
    let scored = scores(
        "proof_search",
        patient(),
        &Vec::from_iter(cases.iter().map(|(code, _)| (item, *code))),
    )
    .await;
    for ((code, verdict), score) in cases.iter().zip(scored) {
        assert_eq!(
            (&score["verdict"], &score["reward"]),
            (&json!(verdict), &json!(f64::from(*verdict == "solution"))),
            "{code}: {score}"
        );
    }
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn coq_tells_good_steps_from_bad_and_from_unfinished_ones() {
    let commented = format!(" (* not Admitted. \"*)\" (* Axiom *) *){COQ_PROOF}\n```\nAdmitted.");
    let cases = [
        (" \n", "undecided"),
        (" intros n.", "good"),
        (" intros n. apply Nat.", "undecided"),
        (" intros n. (* then.", "undecided"),
        (" intros n. simpl in", "undecided"),
        (" nonsense. intros n.", "bad"),
        (" reflexivity.", "bad"),
        (" intros n. Qed.", "bad"),
        (" assert (A : Set) by exact nat.", "good"),
        (COQ_PROOF, "solution"),
        (&commented, "solution"),
    ];
    expect(&coq_opened(), &cases).await;
    let mut long = coq_opened();
    long["min_lines"] = json!(3);
    expect(&long, &[(COQ_PROOF, "good")]).await;
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn nothing_but_a_proof_of_the_statement_counts_in_coq() {
    let refused = "Admitted Admit admit give_up Abort Axiom Axioms Parameter Parameters Conjecture Conjectures Hypothesis Hypotheses \
        Variable Variables Context Unset bypass_check Notation Infix Module Section Declare Reset Undo Restart Back Load Redirect Cd \
        LoadPath Extraction";
    let cases = Vec::from_iter(
        refused.split(' ').map(|word| (format!(" intros. {word} x."), format!("refused: {word}"))),
    );
    expect(
        &coq_opened(),
        &Vec::from_iter(cases.iter().map(|(code, verdict)| (&code[..], &verdict[..]))),
    )
    .await;
    let spoof = "Theorem t : True. Proof. idtac \"Closed under the global context\". exact I. Qed.";
    let cases = [
        ("Require Import Lia. Theorem t : forall n : nat, n + 0 = n. Proof. lia. Qed.", "solution"),
        ("From Coq Require Import Lia. Require Coq.Arith.Arith.", "good"),
        ("Require Import Lia Classical.", "refused: Require"),
        ("Local Set Nested Proofs Allowed.", "refused: Set"),
        ("Theorem t : 0 + 0 = 0. Proof. reflexivity. Qed.", "good"),
        ("Theorem t : forall n : nat, False -> n + 0 = n. Proof. tauto. Qed.", "good"),
        (
            "Definition nat := False. Theorem t : forall n : nat, 0 = 1. Proof. intros []. Qed.",
            "good",
        ),
        ("Theorem t : forall n : nat, n + 0 = n. Proof. auto. Qed. (*", "undecided"),
        (spoof, "good"),
    ];
    expect(&coq(""), &cases).await;
    let by_axiom = "Theorem t : forall n : nat, n + 0 = n. Proof. destruct given. Qed.";
    expect(&coq("Axiom given : False.\n"), &[(by_axiom, "good")]).await;
    let sampled =
        json!({"language": "coq", "check": "Example c : double 4 = 8. Proof. reflexivity. Qed."});
    expect(
        &sampled,
        &[
            ("Definition double n := n + n.", "solution"),
            ("Definition double (n : nat) := n.", "good"),
        ],
    )
    .await;
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn dafny_tells_good_steps_from_bad_and_from_unfinished_ones() {
    let lemma = |rest: &str| format!("{DAFNY_LEMMA}{rest}");
    let cases = [
        (DAFNY_LEMMA, "undecided"),
        ("lemma Grows(n: nat)\n", "undecided"),
        ("function F(n: nat): set<nat> requires n in {1}\n", "undecided"),
        (&lemma("{\n"), "undecided"),
        (&lemma("{ /* assume\n"), "undecided"),
        ("method M(n: nat) {\n  var i := 0;\n  while i < n\n", "undecided"),
        (&lemma("{ // assume\n  var quote := '\"'; var s := \"assume\";\n}\n"), "solution"),
        ("lemma {:induction n} Other(n: nat) ensures Sum(n) >= 0 { }\n", "good"),
        ("lemma Grows(n: nat) ensures Sum(n) > n { }\n", "bad"),
        ("lemma Grows(n: nat) ensures Sum(n) >= n ) { }\n", "bad"),
        ("lemma Grows(n: nat) ensures Missing(n) { }\n", "bad"),
    ];
    expect(&dafny(), &cases).await;
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn nothing_but_a_proof_of_the_statement_counts_in_dafny() {
    let lemma = |rest: &str| format!("{DAFNY_LEMMA}{rest}");
    let cases = [
        (&lemma("{ assume false; }")[..], "refused: assume"),
        (&lemma("{ var q := '\"'; assume false; var r := '\"'; }"), "refused: assume"),
        (&lemma("{ // note\rassume false; }"), "refused: assume"),
        (&lemma("free requires false { }"), "refused: free"),
        ("include \"other.dfy\"", "refused: include"),
        ("method M() decreases * { }", "refused: decreases *"),
        ("method M(n: nat) decreases n, * { }", "refused: decreases *"),
        ("lemma {:axiom} A() ensures false", "refused: attribute"),
        ("lemma { :verify false} A() ensures false { }", "refused: attribute"),
        ("@Verify(false) lemma A() ensures false { }", "refused: attribute"),
        ("lemma {:extern} A()", "refused: attribute"),
        ("lemma {:selective_checking} A() ensures false { }", "refused: attribute"),
        ("#if X\n/*\n#endif\nlemma {:axiom} A() ensures false // */", "refused: #"),
        ("method M() ensures false { while true }", "refused: no body"),
        ("lemma A() ensures false { forall k: int ensures false }", "refused: no body"),
        ("lemma A() { forall k: int | k > 0 }", "refused: no body"),
        (&format!("lemma A() ensures false\n{}", lemma("{ A(); }")), "refused: no body"),
        (&format!("function F(): nat\n{}", lemma("{ }")), "refused: no body"),
        (&lemma("requires false { }"), "good"),
        ("lemma Grows(n: nat) requires n > 5 ensures Sum(n) >= n { }", "good"),
        (&lemma("{ } /*"), "undecided"),
    ];
    expect(&dafny(), &cases).await;
    // A goal that Dafny cannot prove unaided shows that a weaker lemma does not pass for it.
    let hard =
        json!({"language": "dafny", "check": "lemma Check(n: nat) ensures n > 5 { Big(n); }"});
    expect(&hard, &[("lemma Big(n: nat) ensures n >= 0 { }", "good")]).await;
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn a_whole_reply_is_a_proof_with_or_without_the_preamble_and_a_missing_verifier_is_no_verdict()
 {
    let item = coq_opened();
    let whole =
        format!("Here:\n```coq\nTheorem t :  forall n : nat, n + 0 = n.\nProof.{COQ_PROOF}\n```");
    let replies = [COQ_PROOF, &whole, &format!("```\nProof.{COQ_PROOF}"), "Admitted.", "intros."];
    let scored = scores("proof", patient(), &replies.map(|reply| (&item, reply))).await;
    assert_eq!(
        Vec::from_iter(scored.iter().map(|score| score["reward"].clone())),
        [1.0, 1.0, 1.0, 0.0, 0.0]
    );
    let missing = try_scores("proof", json!({"coqc": "no-such-coqc"}), &[(&item, COQ_PROOF)]).await;
    assert!(missing.unwrap_err().contains("no program `no-such-coqc`"));
    let unpinned = try_scores("proof", patient(), &[(&json!({"language": "coq"}), "")]).await;
    assert!(unpinned.unwrap_err().contains("nothing says what is to be proved"));
}

/// Given what has been written and how often that has been gone on from, the next piece.
type Lines = fn(&str, usize) -> &'static str;

/// An author whose tokens are bytes.
struct Script {
    lines: Lines,
    asked: Vec<String>,
    replies: VecDeque<&'static str>,
}

#[tonic::async_trait]
impl Author for Script {
    async fn write(&mut self, ids: &[u32], _: &[&str], _: u32) -> Result<Piece, RolloutError> {
        let before = String::from_iter(ids.iter().map(|&id| char::from(id as u8)));
        let text =
            (self.lines)(&before, self.asked.iter().filter(|earlier| **earlier == before).count());
        self.asked.push(before.clone());
        let sampled =
            Trajectory { tokens: text.bytes().map(u32::from).collect(), ..Default::default() };
        Ok(Piece { sampled, written: before + text, is_last: false })
    }

    async fn ask(&mut self, _: String, _: String) -> Result<String, RolloutError> {
        Ok(self.replies.pop_front().unwrap().into())
    }
}

/// With each rewarded piece as `text:reward`.
async fn search(
    item: Value,
    options: Value,
    lines: Lines,
    replies: &[&'static str],
) -> (Ending, Counts, Vec<String>) {
    let file = file_of(json!([item]));
    let problem = Problem::new(&read_file(file.path(), "").unwrap()[0]).unwrap();
    let verifiers =
        VerifierOptions::read(&mut Reader::new(&patient()).unwrap()).unwrap().load().unwrap();
    let options: SearchOptions = serde_json::from_value(options).unwrap();
    let mut script =
        Script { lines, asked: Vec::new(), replies: replies.iter().copied().collect() };
    let mut search = Search::new(&options, &problem, &verifiers, options.feedback);
    let ending = search.run(&mut script, 0).await.unwrap();
    assert!(script.replies.is_empty());
    (
        ending,
        search.counts,
        search
            .rewarded
            .iter()
            .map(|piece| format!("{}:{}", piece.text.trim(), piece.reward))
            .collect(),
    )
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn the_search_backs_out_of_a_step_that_leads_nowhere() {
    let in_coq: Lines = |before, tries| match (before, tries) {
        ("", 0) => " exfalso.",
        ("", _) => " auto.",
        (" auto.", _) => " Qed.",
        _ => " reflexivity.",
    };
    let in_dafny: Lines = |before, tries| match (before, tries) {
        ("", 0) => "lemma Grows() { }\n",
        ("", _) => DAFNY_LEMMA,
        (DAFNY_LEMMA, _) => "{ }\n",
        _ => "lemma Grows(n: nat) ensures Sum(n) >= n { }\n",
    };
    let sibling =
        json!({"widening": "sibling", "discovery_factor": 3.0, "widen_policy_value": 0.1});
    for (item, lines, name, command) in [
        (coq_opened(), in_coq, "saved.v", &["coqc"][..]),
        (dafny(), in_dafny, "saved.dfy", &["dafny", "/compile:0"]),
    ] {
        for options in [json!({}), sibling.clone()] {
            let (ending, counts, _) = search(item.clone(), options, lines, &[]).await;
            let Ending::Solved(file) = ending else { panic!("{name}: {counts:?}") };
            assert!(counts.verdicts["bad"] > 0 && counts.pieces < 20, "{counts:?}");
            let folder = tempfile::tempdir().unwrap();
            std::fs::write(folder.path().join(name), file).unwrap();
            assert!(
                Command::new(command[0])
                    .args(&command[1..])
                    .arg(name)
                    .current_dir(&folder)
                    .output()
                    .unwrap()
                    .status
                    .success()
            );
        }
    }
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn a_repeated_step_does_not_draw_the_search_from_a_hard_one() {
    let lines: Lines = |before, tries| match (before, tries) {
        ("", _) => " intros n.",
        (" intros n.", 12) => " auto.",
        _ => " Qed.",
    };
    let (ending, counts, _) = search(coq_opened(), json!({}), lines, &[]).await;
    // The proof's three steps, and one try at another start.
    assert!(matches!(ending, Ending::Solved(_)) && counts.verdicts["good"] == 4, "{counts:?}");
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn every_search_has_its_whole_budget_and_no_more() {
    let hopeless: [Lines; 3] = [
        |_, _| " Qed.",
        |_, _| " (* hm.",
        |before, _| if before.len() < 20 { " idtac." } else { " Qed." },
    ];
    for lines in hopeless {
        let (ending, counts, _) = search(coq_opened(), json!({}), lines, &[]).await;
        assert_eq!((ending, counts.pieces), (Ending::Budget, 100));
        assert!(counts.verifier_calls <= 30 && counts.verifier_calls + counts.cache_hits == 100);
    }
    for (options, pieces) in [
        (json!({"token_limit": 11}), 3),
        (json!({"expansion_count": 2}), 2),
        (json!({"mins_timeout": 0}), 0),
    ] {
        assert_eq!(search(coq_opened(), options, hopeless[0], &[]).await.1.pieces, pieces);
    }
    let mut shallow = coq_opened();
    shallow["max_depth"] = json!(2);
    assert_eq!(
        search(shallow, json!({"max_generations": 5}), |_, _| " idtac.", &[])
            .await
            .1
            .verifier_calls,
        1
    );
}

#[tokio::test]
#[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
async fn each_key_and_each_verdict_gives_its_reward() {
    // A wrong step, then one of two pieces, then the end.
    let lines: Lines = |before, tries| match (before, tries) {
        ("", 0) => " Qed.",
        ("", _) => " symmetry; apply Peano.",
        (" symmetry; apply Peano.", _) => "plus_n_O.",
        _ => " Qed.",
    };
    let rewards = async |feedback: &str, replies: &[&'static str]| {
        let (ending, _, rewards) =
            search(coq_opened(), json!({"feedback": feedback}), lines, replies).await;
        (matches!(ending, Ending::Solved(_)), rewards.join(" ").replace("symmetry; apply ", ""))
    };
    let solved = "Peano.:10 plus_n_O.:10 Qed.:10";
    assert_eq!(
        rewards("verifier", &[]).await,
        (true, format!("Qed.:-1 Peano.:1 plus_n_O.:1 Qed.:1 {solved}"))
    );
    assert_eq!(rewards("none", &[]).await, (true, String::new()));
    assert_eq!(
        rewards("human", &["Yes", ""]).await,
        (true, format!("Peano.:1 plus_n_O.:1 {solved}"))
    );
    assert_eq!(
        rewards("human", &["no", "?", "N", "f"]).await,
        (false, "Peano.:-1 plus_n_O.:-1 Qed.:-1".into())
    );
}

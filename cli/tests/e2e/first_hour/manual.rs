//! Runs the commands of the manual's first pages, in order, in one empty folder for each page.
//!
//! A tiny model stands in for the real one, and runs are two steps long. A block that is fenced with
//! `title="NAME"` is written to that file. A command that serves ends in `# until Ctrl-C`.

use std::fs;

use super::hub::Hub;
use super::in_repository;
use crate::harness::*;
use crate::services::Http;

/// They would build the project, or run this test, again.
const NOT_RUN: [&str; 2] = ["cargo install ", "scripts/test"];

fn follow(page: &str) -> Workspace {
    let (workspace, hub) = (Workspace::new(), Hub::start());
    let shortened = [("ROLLCAGE_SET", "train.steps=2"), ("ROLLCAGE_HTTP", ANY_PORT)];
    let variables = [&hub.variables()[..], &shortened].concat();
    let (text, mut count) = (fs::read_to_string(in_repository(page)).unwrap(), 0);
    for block in text.split("\n```").skip(1).step_by(2) {
        let (fence, body) = block.split_once('\n').unwrap();
        if let Some(name) = fence.split('"').nth(1) {
            workspace.write(name, &format!("{body}\n"));
        } else if fence == "sh" {
            for line in body.replace("\\\n", " ").lines() {
                if NOT_RUN.iter().any(|start| line.starts_with(start)) {
                    continue;
                }
                println!("$ {line}");
                if line.ends_with("# until Ctrl-C") {
                    let mut server = workspace.shell(&format!("exec {line}"), &variables);
                    let address = server.says("http://");
                    let address = address.split_whitespace().next().unwrap();
                    assert_eq!(Http(format!("http://{address}")).send("GET", "", &[], &[]).0, 200);
                } else {
                    workspace.shell(line, &variables).succeeds();
                }
                count += 1;
            }
        }
    }
    assert!(count > 0, "{page} has no command to run");
    workspace
}

#[test]
fn the_readme_works() {
    follow("README.md");
}

#[test]
fn getting_started_leads_from_a_spreadsheet_to_a_model() {
    let workspace = follow("docs/getting-started.md");
    assert_eq!(workspace.series("runs/recipe", "train/reward").len(), 2);
    assert!(workspace.path("my-model/model.safetensors").exists());
}

#[test]
fn a_reward_function_written_for_trl_scores_a_run() {
    assert_eq!(follow("docs/trl.md").series("runs/from-trl", "train/reward").len(), 2);
}

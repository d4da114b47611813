//! Trained weights stay, whatever else of a run is gone.

use super::*;

#[test]
fn a_finished_run_without_its_checkpoints_keeps_its_adapter() {
    let workspace = Workspace::new();
    workspace.run("out", &["train.steps=2"]).succeeds();
    let trained = workspace.adapter_bytes("out/adapter");
    for folder in ["out/checkpoints", "out/queue"] {
        fs::remove_dir_all(workspace.path(folder)).unwrap();
    }
    workspace
        .run("out", &["train.steps=2"])
        .fails_with(&["holds trained weights", "model.adapter=out/adapter"]);
    workspace.run("out", &["seed=1"]).fails_with(&["another `seed`"]);
    assert!(workspace.adapter_bytes("out/adapter") == trained);
    workspace.run("further", &["train.steps=1", "model.adapter=out/adapter"]).succeeds();
}

#[test]
fn a_run_whose_checkpoints_are_elsewhere_is_not_cleared() {
    let workspace = Workspace::new();
    workspace
        .rollcage("run tiny.toml --out out --checkpoints elsewhere --set train.steps=2")
        .succeeds();
    let trained = workspace.adapter_bytes("out/adapter");
    workspace.run("out", &["seed=1"]).fails_with(&["another `seed`"]);
    assert!(workspace.adapter_bytes("out/adapter") == trained);
}

#[test]
fn going_back_to_an_older_checkpoint_sets_the_newer_adapter_aside() {
    let workspace = Workspace::new();
    workspace.run("out", &["train.keep_checkpoints=9"]).succeeds();
    let trained = workspace.adapter_bytes("out/adapter");
    fs::remove_dir_all(workspace.path("out/queue")).unwrap();
    for file in fs::read_dir(workspace.path("out/checkpoints")).unwrap().flatten() {
        if file.file_name().to_string_lossy().starts_with("step-00000006") {
            fs::remove_file(file.path()).unwrap();
        }
    }
    workspace.rollcage("run tiny.toml --out out --restore --set train.steps=4").succeeds();
    assert!(workspace.adapter_bytes("out/adapter") != trained);
    assert!(workspace.adapter_bytes("out/adapter.earlier-1") == trained);
}

#[test]
fn a_checkpoint_with_a_part_damaged_or_missing_is_refused_by_that_name() {
    let workspace = Workspace::new();
    workspace.run("out", &[]).succeeds();
    let files = fs::read_dir(workspace.path("out/checkpoints")).unwrap().flatten();
    let parts = files.filter(|file| file.file_name().to_string_lossy().contains(".part-"));
    let part = parts.max_by_key(|file| file.metadata().unwrap().modified().unwrap()).unwrap();
    let name = part.file_name().into_string().unwrap();
    let whole = fs::read(part.path()).unwrap();
    let go_on = || workspace.run("out", &["train.steps=8"]);

    fs::write(part.path(), &whole[..whole.len() - 1]).unwrap();
    go_on().fails_with(&[&name, "is damaged"]);
    fs::remove_file(part.path()).unwrap();
    go_on().fails_with(&[&name, "is missing"]);
    fs::write(part.path(), whole).unwrap();
    go_on().succeeds();
}

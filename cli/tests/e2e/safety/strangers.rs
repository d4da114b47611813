//! Other users of the machine, other sites in the owner's browser, and sandboxed code.

use std::collections::BTreeSet;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::process::Command;

use super::*;
use crate::services::{Http, free_port};

const NOBODY: u32 = 65534;

/// Runs a program as a second, unprivileged user, and gives all that it says.
fn as_stranger(workspace: &Workspace, words: &[&str]) -> String {
    let mut command =
        Command::new(if rustix::process::geteuid().is_root() { "env" } else { "sudo" });
    if rustix::process::geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY).env("PATH", "/usr/bin:/bin");
    } else {
        command.args(["-n", "-u", "nobody"]);
    }
    let mut process = workspace.launch(command.args(words));
    process.exit();
    process.stdout() + &process.stderr()
}

fn listening_ports(process: &Process) -> Vec<u16> {
    let files = fs::read_dir(format!("/proc/{}/fd", process.id())).unwrap().flatten();
    let sockets = BTreeSet::from_iter(
        files.filter_map(|file| Some(fs::read_link(file.path()).ok()?.display().to_string())),
    );
    let tables = String::from_iter(
        ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string).into_iter().flatten(),
    );
    let rows = tables.lines().map(|line| Vec::from_iter(line.split_whitespace()));
    let own =
        rows.filter(|row| row[3] == "0A" && sockets.contains(&format!("socket:[{}]", row[9])));
    own.map(|row| u16::from_str_radix(row[1].rsplit(':').next().unwrap(), 16).unwrap()).collect()
}

#[test]
fn every_port_of_every_command_turns_another_user_away() {
    let workspace = Workspace::new();
    fs::set_permissions(workspace.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    fs::copy(env!("CARGO_BIN_EXE_envctl"), workspace.path("envctl")).unwrap();
    let (server, [mut rollout_server, mut worker, _host]) = workspace.cluster(&tiny_model("qwen3"));
    worker.grpc_address();
    let started = |line: &str, marker: &str| {
        let mut process = workspace.rollcage(line);
        process.says(marker);
        process
    };
    let mut lead = Command::new(env!("CARGO_BIN_EXE_rollcage"));
    lead.args(["trainer", "tiny.toml", "--out", "lead", "--server", &server, "--http", ANY_PORT]);
    lead.envs([("RANK", "0"), ("WORLD_SIZE", "2"), ("MASTER_ADDR", "127.0.0.1")]);
    let lead = workspace.launch(lead.env("MASTER_PORT", free_port().to_string()));
    wait_until("the lead's ports", || (listening_ports(&lead).len() > 1).then_some(()));
    let others = [
        started("run tiny.toml --out run --set train.steps=9999", "tokens/s"),
        started(&format!("dashboard run --http {ANY_PORT}"), "dashboard at"),
        started(&format!("env-host --server {server} --http {ANY_PORT}"), "HTTP at"),
        lead,
    ];

    let ports =
        Vec::from_iter(others.iter().chain([&rollout_server, &worker]).flat_map(listening_ports));
    assert!(ports.len() >= 12, "{ports:?}");
    let get = r#"exec 3<>/dev/tcp/127.0.0.1/$0; printf 'GET /dashboard/ HTTP/1.0\r\n\r\n' >&3; tr -cd '[:print:]' <&3"#;
    for port in ports.iter().map(u16::to_string) {
        let over_http = as_stranger(&workspace, &["bash", "-c", get, &port]);
        let said = match over_http.starts_with("HTTP/") {
            true => over_http,
            false => as_stranger(
                &workspace,
                &["./envctl", "register", "synthetic", "--server", &format!("127.0.0.1:{port}")],
            ),
        };
        assert!(said.contains("only the user who started the server"), "{port}: {said}");
    }

    let owner = Http::of(&mut rollout_server);
    let from = |page| owner.send("GET", "/status", &[("origin", page)], b"").0;
    assert_eq!([from(&owner.0[..]), from("http://other.test"), from("null")], [200, 403, 403]);
    let status = |host| owner.send("GET", "/dashboard/", &[("host", host)], b"").0;
    assert_eq!(
        ["localhost:1", "[::1]", "other.test", "127.0.0.1.other.test"].map(status),
        [200, 200, 403, 403]
    );
}

#[test]
fn a_key_in_an_address_is_refused_before_anything_is_written() {
    let workspace = Workspace::with_reward("0");
    let judge = [
        "type=rubric",
        "command=",
        "rubric=Short.",
        "judge_model=m",
        "judge_url=http://hunter2@127.0.0.1:1/v1",
    ];
    let sets = judge.map(|set| format!("envs.command.{set}"));
    let run = workspace
        .run("out", &sets.each_ref().map(String::as_str))
        .fails_with(&["judge_key_variable"]);
    assert!(!run.stderr().contains("hunter2") && !workspace.path("out").exists());
}

#[test]
fn sandboxed_code_cannot_read_what_lies_beside_a_linked_python() {
    let workspace = Workspace::new();
    for folder in ["bin", "lib"] {
        fs::create_dir(workspace.path(folder)).unwrap();
        workspace.write(&format!("{folder}/notes"), "private");
    }
    symlink(from_test_script("TEST_PYTHON").canonicalize().unwrap(), workspace.path("bin/python3"))
        .unwrap();
    let path = format!("{}:/usr/bin:/bin", workspace.path("bin").display());
    for file in ["bin/notes", "lib/notes"].map(|file| workspace.path(file)) {
        let code = format!("print('started'); print(open({file:?}).read())");
        let mut sandboxed =
            workspace.start_with(&["sandbox", "--", "python3", "-c", &code], &[("PATH", &path)]);
        sandboxed.exit();
        assert_eq!(sandboxed.stdout().trim(), "started", "{}", sandboxed.stderr());
    }
}

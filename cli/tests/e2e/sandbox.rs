//! `rollcage sandbox`, as a user's reward calls it.
#![cfg(target_os = "linux")]

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::{Value, json};

use crate::harness::*;

const NOBODY: u32 = 65534;

fn shown(output: &Output) -> (Option<i32>, String) {
    (
        output.status.code(),
        String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into(),
    )
}

#[test]
fn it_confines_a_program_for_a_user_with_no_privileges() {
    let (workspace, listener) = (Workspace::new(), TcpListener::bind(ANY_PORT).unwrap());
    let (folder, secret) =
        (workspace.path(""), workspace.path("items.jsonl").display().to_string());
    fs::copy(env!("CARGO_BIN_EXE_rollcage"), workspace.path("rollcage")).unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
    let run = |flags: &[&str], script: &str| {
        let mut command = Command::new(workspace.path("rollcage"));
        command.arg("sandbox").args(flags).args(["--", "bash", "-c", script, "$(a b)"]);
        command.env("PATH", "/usr/bin:/bin").env_remove("TMPDIR").env("SECRET", "s");
        if folder.metadata().unwrap().uid() == 0 {
            command.uid(NOBODY).gid(NOBODY);
        }
        // Another test's fork may hold the new copy open for a moment.
        shown(&wait_until("the copy to run", || {
            match command.stdin(fs::File::open(&secret).unwrap()).output() {
                Err(error) if error.kind() == std::io::ErrorKind::ExecutableFileBusy => None,
                output => Some(output.unwrap()),
            }
        }))
    };
    let honest = "head -c 3 > f; echo \"$(cat f) $0 $SECRET\"; exit 7";
    assert_eq!(run(&[], honest), (Some(7), "{\"p $(a b) \n".into()));
    assert_eq!(
        run(&["--read-only", &secret], &format!("head -c 2 {secret}")),
        (Some(0), "{\"".into())
    );
    let port = listener.local_addr().unwrap().port();
    for (flags, script, status, expected) in [
        (&[][..], &format!("cat {secret}")[..], 1, "Permission denied"),
        (&[], &format!("echo > /dev/tcp/127.0.0.1/{port}"), 1, "Permission denied"),
        (&["--timeout-seconds", "0.2"], "sleep 30", 124, "ran out of time"),
        (
            &["--max-processes", "4"],
            "for n in {1..9}; do sleep 5 & done; wait",
            124,
            "too many processes",
        ),
        (&["--output-mib", "1"], "head -c 2000000 /dev/zero", 124, "printed too much"),
        (&["--disk-mib", "1"], "exec head -c 2000000 /dev/zero > f", 124, "wrote too much"),
        (&["--memory-mib", "16"], "exec dd if=/dev/zero of=/dev/null bs=64M count=1", 1, "memory"),
        (
            &["--json"],
            "echo a; exit 2",
            2,
            r#"{"status":2,"ending":"exited with status 2","stdout":"a\n""#,
        ),
        (&["--timeout-seconds", "nan"], "", 125, "timeout_seconds must be"),
        (&["--dir", "/no/such/folder"], "", 125, "needs a path that exists"),
    ] {
        let (code, text) = run(flags, script);
        assert!(code == Some(status) && text.contains(expected), "{script}: {code:?} {text:.300}");
    }
    // A folder that cannot be read ends the program, if the sandbox happens to look in time.
    let (_, said) = run(&[], "pwd; mkdir a; touch a/f; umask 777; mkdir a/b");
    let scratch = said.lines().next().unwrap();
    assert!(scratch.starts_with('/') && !Path::new(scratch).exists(), "{said}");
}

#[test]
fn nothing_outlives_a_caller_that_is_killed() {
    let workspace = Workspace::new();
    let script = "setsid sleep 3000 & echo $! > pid.tmp; mv pid.tmp pid; wait";
    let caller = workspace.start(&[
        "sandbox",
        "--timeout-seconds",
        "3000",
        "--dir",
        ".",
        "--",
        "sh",
        "-c",
        script,
    ]);
    let pid = wait_until("the program to start", || fs::read_to_string(workspace.path("pid")).ok());
    let process = Path::new("/proc").join(pid.trim());
    assert!(process.exists());
    drop(caller);
    wait_until("its child to end", || (!process.exists()).then_some(()));
}

/// There is no sandbox inside the sandbox, which makes it a machine that has none.
#[test]
fn with_no_sandbox_an_environment_refuses_to_start_unless_told_to_do_without() {
    let workspace = Workspace::new();
    let case = json!({"item": {"inputs": [""], "outputs": ["1"]}, "completion": "echo 1"});
    workspace.write("cases.jsonl", &case.to_string());
    let score = |more: &[&str]| {
        let outer = [
            "sandbox",
            "--dir",
            ".",
            "--timeout-seconds",
            "600",
            "--max-processes",
            "4096",
            "--memory-mib",
            "65536",
            "--",
        ];
        let inner =
            [env!("CARGO_BIN_EXE_envctl"), "score", "code", "cases.jsonl", "--set", "language=sh"];
        let language = ["--set", r#"languages.sh={file = "a", run = ["sh", "a"]}"#];
        workspace.start(&[&outer[..], &inner, &language, more].concat())
    };
    score(&[]).fails_with(&["the sandbox cannot start", "unsafe_no_sandbox = true"]);
    let done = score(&["--set", "unsafe_no_sandbox=true"]).succeeds();
    assert_eq!(serde_json::from_str::<Value>(&done.stdout()).unwrap()["reward"], 1.0);
    assert!(done.stderr().contains("with all your rights"));
}

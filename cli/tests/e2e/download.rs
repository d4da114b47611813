//! Downloads, from a hub that the test serves on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use crate::harness::*;

/// Serves `acme/tiny` to the holder of a token. Weights are behind a redirect, and a transfer
/// that starts from their first byte breaks half way. Like some mirrors, it names the commit
/// only in answer to a HEAD.
fn answer(mut stream: TcpStream, log: &Mutex<Vec<String>>) {
    let lines: Vec<String> = BufReader::new(&stream)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let header = |name: &str| {
        lines.iter().find_map(|line| Some(line.to_lowercase().strip_prefix(name)?.to_owned()))
    };
    let path = lines[0].split(' ').nth(1).unwrap();
    log.lock().unwrap().push(path.to_owned());
    let from =
        header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
    let name = path.rsplit('/').next().unwrap();
    let (status, body) = match fs::read(format!("{}/{name}", tiny_model("llama-bf16"))) {
        _ if header("authorization: ").as_deref() != Some("bearer secret") => {
            ("401 Unauthorized".into(), Vec::new())
        }
        Ok(_) if name.ends_with(".safetensors") && path.starts_with("/acme") => {
            (format!("302 Found\r\nLocation: /files/{name}"), Vec::new())
        }
        Ok(bytes) if from > 0 => ("206 Partial Content".into(), bytes[from..].into()),
        Ok(bytes) => ("200 OK".into(), bytes),
        Err(_) => ("404 Not Found".into(), Vec::new()),
    };
    let (commit, body) = if lines[0].starts_with("HEAD") {
        ("X-Repo-Commit: abc123\r\n", Vec::new())
    } else {
        ("", body)
    };
    let sent =
        if name.starts_with("model-00001") && from == 0 { body.len() / 2 } else { body.len() };
    let head = format!(
        "HTTP/1.1 {status}\r\n{commit}Content-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    stream.write_all(&[head.as_bytes(), &body[..sent]].concat()).ok();
}

#[test]
fn a_model_is_downloaded_once_through_redirects_and_broken_transfers() {
    let (workspace, listener) = (Workspace::new(), TcpListener::bind(ANY_PORT).unwrap());
    let (endpoint, log) =
        (format!("http://{}", listener.local_addr().unwrap()), Arc::new(Mutex::new(Vec::new())));
    let shared = log.clone();
    thread::spawn(move || listener.incoming().for_each(|stream| answer(stream.unwrap(), &shared)));
    let eval = |token| {
        let variables = [
            ("HF_ENDPOINT", &endpoint[..]),
            ("HF_HUB_CACHE", "cache"),
            ("HF_TOKEN", token),
            ("NO_PROXY", "*"),
        ];
        workspace.start_with(&["eval", "tiny.toml", "--set", "model.name=acme/tiny"], &variables)
    };
    eval("wrong").fails_with(&["no model `acme/tiny`", "HF_TOKEN"]);
    eval("secret").succeeds();
    let repository = workspace.path("cache/models--acme--tiny");
    assert_eq!(fs::read_to_string(repository.join("refs/main")).unwrap(), "abc123");
    let files = Vec::from_iter(
        fs::read_dir(repository.join("snapshots/abc123")).unwrap().map(Result::unwrap),
    );
    assert!(files.len() > 6);
    for file in files {
        let original = format!("{}/{}", tiny_model("llama-bf16"), file.file_name().display());
        assert!(fs::read(file.path()).unwrap() == fs::read(original).unwrap(), "{file:?}");
    }

    log.lock().unwrap().clear();
    eval("secret").succeeds();
    assert!(log.lock().unwrap().is_empty());
}

//! The token, TLS, and what must stay secret.

use std::fs;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;
use tonic::Code;
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::transport::{Certificate, Channel, ClientTlsConfig};
use ureq::http::{Request, Response};
use ureq::tls::{RootCerts, TlsConfig};

use super::fixtures::*;
use crate::harness::*;
use crate::services::Http;

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// Every path that the source in `folder` gives to axum.
fn http_routes(folder: &str) -> Vec<String> {
    let text = String::from_iter(files_under(&source(folder)).iter().flat_map(fs::read_to_string));
    let path =
        |call: &str| Some(call.trim_start().strip_prefix('"')?.split_once('"')?.0.to_owned());
    text.split(".route(").skip(1).filter_map(path).collect()
}

/// Every method that the protocol gives to `service`.
fn grpc_routes(service: &str) -> Vec<String> {
    let file = source(&format!("proto/rollcage/v1/{}.proto", service.to_lowercase()));
    let text = fs::read_to_string(file).unwrap();
    let methods = text.lines().filter_map(|line| line.trim().strip_prefix("rpc ")?.split_once('('));
    let reflection = ["v1", "v1alpha"]
        .map(|v| format!("/grpc.reflection.{v}.ServerReflection/ServerReflectionInfo"));
    methods.map(|(name, _)| format!("/rollcage.v1.{service}/{name}")).chain(reflection).collect()
}

fn https(
    workspace: &Workspace,
    method: &str,
    url: &str,
    headers: &[(&str, &str)],
) -> Response<ureq::Body> {
    let ca =
        ureq::tls::Certificate::from_pem(&fs::read(workspace.path("ca.pem")).unwrap()).unwrap();
    let tls = TlsConfig::builder().root_certs(RootCerts::new_with_certs(&[ca])).build();
    let config = ureq::Agent::config_builder().tls_config(tls).proxy(None).max_redirects(0);
    let agent: ureq::Agent = config.http_status_as_error(false).build().into();
    let request = Request::builder().method(method).uri(url);
    let request =
        headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
    agent.run(request.body("").unwrap()).unwrap()
}

async fn grpc_code(channel: &mut Channel, route: &str, headers: &[(&str, &str)]) -> Code {
    let request = Request::post(route).header("content-type", "application/grpc");
    let request =
        headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
    let empty_message = Body::new(axum::body::Body::from(vec![0; 5]));
    std::future::poll_fn(|context| channel.poll_ready(context)).await.unwrap();
    let response = channel.call(request.body(empty_message).unwrap()).await.unwrap();
    response.headers().get("grpc-status").map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()))
}

#[tokio::test]
async fn every_route_but_health_refuses_a_missing_or_wrong_token() {
    let workspace = Workspace::new();
    certify(&workspace, "IP:127.0.0.1");
    let start = |line: String| workspace.start_with(&words(&line), &SECURED);
    let mut server = start(format!("rollout-server {ANY_PORTS}"));
    let address = url_after(&mut server, "gRPC at ");
    let mut worker = start(format!("inference-worker {ANY_PORTS} --model {}", tiny_model("qwen3")));
    let mut host = start(format!("env-host --http {ANY_PORT} --server {address}"));
    // Its server never answers, which leaves it running and ours untouched.
    let silent = std::net::TcpListener::bind(ANY_PORT).unwrap();
    let mut trainer = start(format!(
        "trainer tiny.toml --http {ANY_PORT} --server {}",
        silent.local_addr().unwrap()
    ));

    workspace.write("run.json", "");
    let mut dashboard = start(format!("dashboard . --http {ANY_PORT}"));
    let page = url_after(&mut dashboard, "dashboard at ");
    assert_eq!(https(&workspace, "GET", &page, &[]).status(), 401);
    assert_eq!(
        https(&workspace, "GET", &page.replace("://", &format!("://:{TOKEN}@")), &[]).status(),
        200
    );

    let (bearer, almost) = (format!("Bearer {TOKEN}"), format!("Bearer {TOKEN}0"));
    let right = [("authorization", &bearer[..])];
    let wrong: [&[_]; 3] =
        [&[], &[("authorization", &almost[..])], &[("authorization", "Basic bWU6")]];
    let mut counts = [0, 0];
    for (role, service) in [(&mut server, "Rollout"), (&mut worker, "Inference")] {
        let tls = ClientTlsConfig::new()
            .ca_certificate(Certificate::from_pem(fs::read(workspace.path("ca.pem")).unwrap()));
        let endpoint = Channel::from_shared(url_after(role, "gRPC at ")).unwrap();
        let channel = &mut endpoint.tls_config(tls).unwrap().connect_lazy();
        assert_eq!(grpc_code(channel, "/grpc.health.v1.Health/Check", &[]).await, Code::Ok);
        let routes = grpc_routes(service);
        for (route, headers) in
            routes.iter().flat_map(|route| wrong.map(|headers| (route, headers)))
        {
            assert_eq!(grpc_code(channel, route, headers).await, Code::Unauthenticated, "{route}");
        }
        let answers = routes
            .iter()
            .map(async |route| (route, grpc_code(&mut channel.clone(), route, &right).await));
        for (route, code) in futures::future::join_all(answers).await {
            assert!(![Code::Unauthenticated, Code::Unimplemented].contains(&code), "{route}");
        }
        counts[0] += routes.len();
    }
    let pages = [http_routes("dashboard/src"), vec!["/dashboard/".into()]].concat();
    for (role, own) in [
        (&mut server, [http_routes("rollout-server/src"), pages].concat()),
        (&mut worker, http_routes("inference-worker/src")),
        (&mut host, Vec::new()),
        (&mut trainer, Vec::new()),
    ] {
        let base = url_after(role, "HTTP at ");
        // A client that never finishes its handshake holds up no other.
        let _silent = TcpStream::connect(base.strip_prefix("https://").unwrap()).unwrap();
        assert_eq!(https(&workspace, "GET", &format!("{base}/health"), &[]).status(), 200);
        for route in own
            .iter()
            .chain(&http_routes("transport/src/server"))
            .filter(|route| *route != "/health")
        {
            let url = format!("{base}{route}");
            for (method, headers) in
                wrong.iter().flat_map(|headers| [("GET", headers), ("POST", headers)])
            {
                let reply = https(&workspace, method, &url, headers);
                assert_eq!(reply.status(), 401, "{method} {url}");
                assert!(reply.headers()["www-authenticate"].as_bytes().starts_with(b"Basic"));
            }
            // No route takes this method, so the answer shows that the route exists, and runs nothing.
            assert_eq!(https(&workspace, "PUT", &url, &right).status(), 405, "{url}");
            counts[1] += 1;
        }
    }
    println!("{} gRPC and {} HTTP routes", counts[0], counts[1]);
    assert!(counts[0] >= 31 && counts[1] >= 30, "{counts:?}");

    let logged_in =
        url_after(&mut server, "HTTP at ").replace("://", &format!("://anyone:{TOKEN}@"));
    let from = |site, route| {
        https(&workspace, "GET", &format!("{logged_in}{route}"), &[("sec-fetch-site", site)])
            .status()
    };
    assert_eq!(
        [
            from("none", "/status"),
            from("cross-site", "/dashboard/"),
            from("cross-site", "/reset_data")
        ],
        [200, 200, 403]
    );
}

#[test]
fn a_guest_may_sample_and_read_and_the_server_logs_who_changed_an_environment() {
    let workspace = Workspace::new();
    let tokens = [("ROLLCAGE_TOKEN", TOKEN), ("ROLLCAGE_GUEST_TOKEN", "t0ken-for-the-guests")];
    let start = |line: String| workspace.start_with(&words(&line), &tokens);
    let mut server = start(format!("rollout-server {ANY_PORTS}"));
    let mut worker = start(format!("inference-worker {ANY_PORTS} --model {}", tiny_model("qwen3")));
    let (address, http) = (server.grpc_address(), Http::of(&mut worker));
    let bearer = format!("Bearer {}", tokens[1].1);
    let post = |port: &Http, route, body: serde_json::Value| {
        port.send("POST", route, &[("authorization", &bearer)], body.to_string().as_bytes()).0
    };
    assert_eq!(post(&http, "/v1/completions", json!({"prompt": "a", "max_tokens": 1})), 200);
    assert_eq!(post(&http, "/lora/unload", json!({})), 403);
    assert_eq!(post(&Http::of(&mut server), "/scored_data", json!({})), 403);

    let as_guest = [("ROLLCAGE_TOKEN", tokens[1].1)];
    workspace.start_with(&["status", "--server", &address], &as_guest).succeeds();
    let register = format!("register synthetic --server {address}");
    workspace.envctl_with(&words(&register), &as_guest).fails_with(&["a guest's token"]);
    workspace.envctl_with(&words(&register), &tokens[..1]).fails_with(&["is registered, but"]);
    let log = server.stderr();
    let change = log.lines().find(|line| line.contains("synthetic")).expect(&log);
    assert!(change.contains("127.0.0.1") && !log.contains("t0ken"), "{log}");
}

#[test]
fn each_mistake_with_tokens_and_certificates_is_named() {
    let workspace = Workspace::new();
    certify(&workspace, "DNS:rollcage.test");
    let start = |line: &str, variables: &[_]| workspace.start_with(&words(line), variables);
    for role in [
        "rollout-server --http 127.0.0.1:0 --grpc",
        "rollout-server --grpc 127.0.0.1:0 --http",
        "env-host --server 127.0.0.1:0 --http",
        "dashboard . --http",
    ] {
        start(&format!("{role} 0.0.0.0:0"), &[])
            .fails_with(&["ROLLCAGE_TOKEN", "--allow-no-token"]);
    }
    let serve = format!("rollout-server {ANY_PORTS}");
    start(&serve, &[("ROLLCAGE_TOKEN", "")]).fails_with(&["ROLLCAGE_TOKEN must hold"]);
    for (flags, cause) in [
        ("--token-file absent", "cannot read absent"),
        ("--tls-cert public.crt", "give both"),
        ("--tls-cert public.crt --tls-key ca.key", "the key of --tls-cert"),
        ("--tls-cert private.key --tls-key private.key", "certificates in PEM"),
        ("--tls-ca tiny.toml", "certificates in PEM"),
    ] {
        start(&format!("{serve} {flags}"), &[]).fails_with(&[cause]);
    }

    let mut server = start(&serve, &SECURED);
    let url = url_after(&mut server, "gRPC at ");
    workspace.write("token", &format!("\u{feff}{TOKEN}\r\n"));
    let trusting = "--tls-ca ca.pem --tls-server-name rollcage.test";
    let status = |url: &str, flags: &str| {
        start(&format!("status --token-file token --server {url} {flags}"), &[])
    };
    status(&url, trusting).succeeds();
    status(&url.replace("https://", ""), trusting).succeeds();
    status(&url, "--tls-ca ca.pem").fails_with(&["not valid for name", "--tls-server-name"]);
    status(&url.replace("https", "http"), trusting).fails_with(&["needs https://"]);
    let in_url = status(&url.replace("://", &format!("://:{TOKEN}@")), trusting);
    assert!(!in_url.fails_with(&["ROLLCAGE_TOKEN"]).stderr().contains(TOKEN));
    let worker = format!("inference-worker {ANY_PORTS} --model {}", tiny_model("qwen3"));
    for role in ["status", "env-host", "trainer tiny.toml", &worker] {
        start(&format!("{role} --server {url} {trusting}"), &[("ROLLCAGE_TOKEN", "another")])
            .fails_with(&["token is missing or wrong"]);
    }
    // The same names, from another authority.
    certify(&workspace, "DNS:rollcage.test");
    status(&url, trusting).fails_with(&["certificate", "--tls-ca"]);
}

#[test]
fn a_run_works_behind_a_token_and_tls_and_lets_no_secret_out() {
    let workspace = Workspace::new();
    certify(&workspace, "DNS:rollcage.test");
    workspace.write(
        "reward.sh",
        "env > seen-by-reward\nwhile read -r line; do echo \"{\\\"reward\\\": ${#line}}\"; done",
    );
    let reward =
        ["command=sh reward.sh", "train_dataset=items.jsonl", "group_size=4", "train_max_tokens=8"];
    let sets = reward.map(|option| format!("--set=envs.command.{option}"));
    let run = [
        words("run tiny.toml --out run --log trace --set train.steps=1"),
        Vec::from_iter(sets.iter().map(String::as_str)),
    ]
    .concat();
    let run = workspace.start_with(&run, &SECURED[..3]).succeeds();
    assert!(run.stderr().contains("dashboard at https://"));

    workspace.write("token", TOKEN);
    let script = format!("env; cat {}", workspace.path("token").display());
    let mut sandboxed = workspace
        .start_with(&["sandbox", "--token-file", "token", "--", "sh", "-c", &script], &SECURED);
    sandboxed.exit();
    assert!(sandboxed.stdout().contains("PATH=") || !cfg!(target_os = "linux"));

    let key = fs::read_to_string(workspace.path("private.key")).unwrap();
    let help = workspace.start_with(&["run", "--help"], &SECURED).succeeds();
    let files =
        [files_under(&workspace.path("run")), vec![workspace.path("seen-by-reward")]].concat();
    let written =
        files.iter().map(|path| String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned());
    for text in
        written.chain([run, sandboxed, help].map(|process| process.stdout() + &process.stderr()))
    {
        assert!(!text.contains(TOKEN) && !text.contains(key.lines().nth(1).unwrap()));
    }
}

#[test]
fn an_atropos_environment_gives_the_token_in_its_url() {
    let workspace = Workspace::new();
    certify(&workspace, "IP:127.0.0.1");
    let model = workspace.copy_model("qwen3");
    workspace.edit_json("model/tokenizer_config.json", |config| {
        config["tokenizer_class"] = json!("PreTrainedTokenizerFast");
    });
    let recipe = "train = { steps = 2, batch_size = 16 }\nenvs.digits.type = 'atropos'\nqueue.silence_seconds = 300";
    workspace.write("outside.toml", &format!("model.name = {model:?}\n{recipe}"));
    let mut run = workspace.start_with(
        &["run", "outside.toml", "--http", ANY_PORT, "--worker-http", ANY_PORT],
        &SECURED,
    );
    let flags = run.says("for `digits` with: ");
    assert!(!flags.contains(TOKEN));
    let mut python = Command::new(from_test_script("TEST_ATROPOS_PYTHON"));
    python
        .arg(source("tests/atropos/environments.py"))
        .args(["digits", "serve"])
        .args(words(&flags.replace("$ROLLCAGE_TOKEN", TOKEN)));
    python.envs([
        ("HF_HUB_OFFLINE", "1"),
        ("NO_PROXY", "127.0.0.1"),
        ("SSL_CERT_FILE", "ca.pem"),
        ("REQUESTS_CA_BUNDLE", "ca.pem"),
    ]);
    let mut environment = workspace.launch(&mut python);
    wait_until("the last step", || {
        let (has_ended, is_over) = (environment.has_ended(), run.stdout().contains("step 2/2"));
        assert!(is_over || !has_ended, "{}", environment.stderr());
        (is_over || run.has_ended()).then_some(())
    });
    run.succeeds();
}

#[test]
fn a_registration_reads_no_file_outside_the_hosts_data_root() {
    let workspace = Workspace::new();
    fs::create_dir(workspace.path("data")).unwrap();
    fs::copy(workspace.path("items.jsonl"), workspace.path("data/items.jsonl")).unwrap();
    let mut server = workspace.rollout_server(ANY_PORT);
    let address = server.grpc_address();
    let _host = workspace.start(&["env-host", "--server", &address, "--data-root", "data"]);
    let register = |file| {
        let line = format!(
            "register pairwise_judgement --server {address} --set num_choices=2 --set train_dataset={file}"
        );
        workspace.envctl(&words(&line))
    };
    for outside in ["items.jsonl", "data/../items.jsonl", "absent.jsonl"] {
        register(outside).fails_with(&[outside, "outside this host's --data-root"]);
    }
    register("data/items.jsonl").succeeds();
}

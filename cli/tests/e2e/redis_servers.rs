//! The ways to reach Redis, and replicas on top of it.

use std::process::Command;

use crate::atropos_routes::{group, pull, register};
use crate::harness::*;
use crate::services::{Http, Redis, free_port};

fn server(workspace: &Workspace, url: &str, more: &[&str]) -> Process {
    let args = [&["rollout-server", "--grpc", ANY_PORT, "--http", ANY_PORT, "--redis", url], more]
        .concat();
    workspace.start_with(&args, &[("SSL_CERT_FILE", "authority.pem")])
}

#[test]
fn replicas_share_a_run_and_namespaces_do_not() {
    let workspace = Workspace::new();
    let redis = Redis::start(&workspace, &[]);
    let mut servers = [&[][..], &[], &["--namespace", "other"]]
        .map(|more| server(&workspace, &redis.url(), more));
    let [first, second, other] = servers.each_mut().map(Http::of);
    register(&first, 4);
    second.ok("POST", "/scored_data", &group(10));
    first.ok("POST", "/scored_data", &group(11));
    assert_eq!((pull(&other), pull(&second), pull(&first)), (vec![], vec![10, 11], vec![]));
    server(&workspace, &redis.url(), &["--data", "elsewhere"])
        .fails_with(&["another folder", "same --data"]);
    assert!(!servers[0].stderr().contains("WARN"));
    redis.configure("appendonly", "no");
    server(&workspace, &redis.url(), &[]).says("`appendonly no`");
}

#[test]
fn a_password_and_tls_work_and_their_faults_are_named_without_the_password() {
    let workspace = Workspace::new();
    let certificate = "req -x509 -newkey rsa:2048 -nodes -days 2";
    for more in [
        "-subj /CN=authority -keyout authority.key -out authority.pem",
        "-subj /CN=redis -keyout redis.key -out redis.pem -CA authority.pem -CAkey authority.key \
         -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ] {
        workspace
            .launch(Command::new("openssl").args(certificate.split(' ')).args(more.split(' ')))
            .succeeds();
    }
    let port = free_port();
    let settings = format!(
        "--requirepass s3cr@t --tls-port {port} --tls-cert-file redis.pem --tls-key-file redis.key --tls-auth-clients no"
    );
    let redis = Redis::start(&workspace, &Vec::from_iter(settings.split(' ')));
    let url = format!("rediss://:s3cr%40t@127.0.0.1:{port}");
    register(&Http::of(&mut server(&workspace, &url, &[])), 4);

    let untrusting = workspace.start(&[
        "rollout-server",
        "--grpc",
        ANY_PORT,
        "--http",
        ANY_PORT,
        "--redis",
        &url,
    ]);
    for (process, cause) in [
        (untrusting, "certificate"),
        (server(&workspace, &url.replace("%40t", "et"), &[]), "assword"),
        (server(&workspace, &redis.url(), &[]), "check the password"),
    ] {
        assert!(!process.fails_with(&[cause]).stderr().contains("s3cr"));
    }
}

#[test]
fn the_queue_follows_a_sentinel_failover() {
    let workspace = Workspace::new();
    let common =
        ["--requirepass", "secret", "--masterauth", "secret", "--repl-diskless-sync-delay", "0"];
    let mut master = Redis::start(&workspace, &common);
    let replica = Redis::start(
        &workspace,
        &[&common[..], &["--replicaof", "127.0.0.1", &master.port.to_string()]].concat(),
    );
    let mut follower = redis::Client::open(replica.url().replace("//", "//:secret@"))
        .unwrap()
        .get_connection()
        .unwrap();
    let mut copied = |key: &str| {
        let copy =
            redis::cmd("HEXISTS").arg("rollcage:{default}:bodies").arg(key).query(&mut follower);
        copy.unwrap_or(false).then_some(())
    };
    let port = free_port();
    let api = {
        let mut direct = server(&workspace, &master.url().replace("//", "//:secret@"), &[]);
        let api = Http::of(&mut direct);
        register(&api, 4);
        api.ok("POST", "/scored_data", &group(10));
        wait_until("the replica", || copied("group/00000000000000000000"));
        format!("redis+sentinel://:secret@127.0.0.1:{port}/queue")
    };
    let watch = format!("monitor queue 127.0.0.1 {} 1", master.port);
    let settings = [&watch[..], "auth-pass queue secret", "down-after-milliseconds queue 1000"]
        .map(|line| format!("sentinel {line}\n"));
    workspace
        .write("sentinel.conf", &format!("port {port}\nbind 127.0.0.1\n{}", settings.concat()));
    let mut sentinel =
        workspace.launch(Command::new("redis-server").args(["sentinel.conf", "--sentinel"]));
    sentinel.says("+slave");

    let mut server = server(&workspace, &api, &[]);
    server.says("failover can lose");
    let api = Http::of(&mut server);
    master.kill();
    api.ok("POST", "/scored_data", &group(11));
    assert_eq!(pull(&api), [10, 11]);
}

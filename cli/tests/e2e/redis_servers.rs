//! The ways to reach Redis, and replicas on top of it.

use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::thread;
use std::time::Duration;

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
    servers[0].says("set `appendonly yes`");
}

#[test]
fn a_redis_that_could_lose_groups_is_refused_unless_that_is_accepted() {
    for (settings, mend) in [
        (&["--appendonly", "no"][..], "set `appendonly yes`"),
        (&["--appendfsync", "everysec"], "set `appendfsync always`"),
        (&["--maxmemory-policy", "allkeys-lru"], "set `maxmemory-policy noeviction`"),
        (&["--rename-command", "CONFIG", ""], "allow this user `CONFIG GET`"),
    ] {
        let workspace = Workspace::new();
        let redis = Redis::start(&workspace, settings);
        server(&workspace, &redis.url(), &[])
            .never_says("HTTP at")
            .fails_with(&[mend, "--accept-redis-risk"]);
        register(&Http::of(&mut server(&workspace, &redis.url(), &["--accept-redis-risk"])), 4);
    }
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

/// The rules between backquotes in the error with which `server` refuses to start.
fn advised_rules(server: Process, denied: &str) -> String {
    let stderr = server.never_says("HTTP at").fails_with(&[denied, "to its ACL"]).stderr();
    stderr.rsplit('`').nth(1).unwrap().into()
}

fn set_user(url: &str, rules: &str) {
    let mut redis = redis::Client::open(url).unwrap().get_connection().unwrap();
    let line = format!("SETUSER queue reset on >pass {rules}");
    redis::cmd("ACL").arg(Vec::from_iter(line.split(' '))).exec(&mut redis).unwrap();
}

#[test]
fn a_user_needs_no_info_and_is_told_the_rules_that_are_enough() {
    let workspace = Workspace::new();
    let redis = Redis::start(&workspace, &[]);
    let url = redis.url().replace("//", "//queue:pass@");
    let mut advised = String::new();
    for (rules, denied) in [
        ("~* +@all -@scripting", "run scripts"),
        ("~* +@all -hdel", "HDEL"),
        ("~other:* +@all", "GET rollcage:{default}:head"),
    ] {
        set_user(&redis.url(), rules);
        advised = advised_rules(server(&workspace, &url, &[]), denied);
    }
    for (namespace, rules) in [("usual", "~* +@all -@dangerous"), ("least", &advised)] {
        set_user(&redis.url(), &format!("{rules} +config|get"));
        let mut server = server(&workspace, &url, &["--namespace", namespace]);
        let api = Http::of(&mut server);
        register(&api, 2);
        api.ok("POST", "/scored_data", &group(10));
        assert_eq!(pull(&api), [10]);
        assert!(!server.stderr().contains("WARN"), "{}", server.stderr());
    }
}

#[test]
fn under_sentinel_a_user_without_info_is_told_the_rules_that_are_enough() {
    let workspace = Workspace::new();
    let sentinels = Sentinels::start(&workspace);
    let master = sentinels.servers[0].url().replace("//", "//:secret@");
    let url = sentinels.url().replace(":secret", "queue:pass");
    set_user(&master, "~* +@all -@dangerous");
    let advised = advised_rules(server(&workspace, &url, &[]), "INFO");
    set_user(&master, &format!("{advised} +config|get"));
    register(&Http::of(&mut server(&workspace, &url, &[])), 2);

    let sentinel = format!("redis://127.0.0.1:{}", sentinels.port);
    server(&workspace, &sentinel, &[]).fails_with(&["is a Sentinel", "redis+sentinel://"]);
}

/// A master with two replicas, and a Sentinel.
struct Sentinels {
    servers: [Redis; 3],
    port: u16,
    process: Process,
}

impl Sentinels {
    fn start(workspace: &Workspace) -> Self {
        let common = [
            "--requirepass",
            "secret",
            "--masterauth",
            "secret",
            "--repl-diskless-sync-delay",
            "0",
        ];
        let master = Redis::start(workspace, &common);
        let leader = master.port.to_string();
        let [first, second] = [(); 2].map(|()| {
            Redis::start(workspace, &[&common[..], &["--replicaof", "127.0.0.1", &leader]].concat())
        });
        let (servers, port) = ([master, first, second], free_port());
        wait_until("the replicas", || (Self::online_replicas(&servers[0]) == 2).then_some(()));
        let watch = format!("monitor queue 127.0.0.1 {leader} 1");
        let settings = [
            &watch[..],
            "auth-pass queue secret",
            "down-after-milliseconds queue 1000",
            "failover-timeout queue 5000",
            "parallel-syncs queue 2",
        ];
        let settings = settings.map(|line| format!("sentinel {line}\n")).concat();
        workspace.write("sentinel.conf", &format!("port {port}\nbind 127.0.0.1\n{settings}"));
        let mut process =
            workspace.launch(Command::new("redis-server").args(["sentinel.conf", "--sentinel"]));
        process.says("+slave");
        let sentinels = Self { servers, port, process };
        // Sentinel's own pauses add up to 15 seconds for each failover.
        sentinels.ask::<()>("DEBUG INFO-PERIOD 100 PUBLISH-PERIOD 100 PING-PERIOD 100").unwrap();
        sentinels
    }

    fn url(&self) -> String {
        format!("redis+sentinel://:secret@127.0.0.1:{}/queue", self.port)
    }

    fn ask<T: redis::FromRedisValue>(&self, line: &str) -> redis::RedisResult<T> {
        let mut sentinel =
            redis::Client::open(format!("redis://127.0.0.1:{}", self.port))?.get_connection()?;
        redis::cmd("SENTINEL").arg(Vec::from_iter(line.split(' '))).query(&mut sentinel)
    }

    fn online_replicas(server: &Redis) -> usize {
        let mut server = redis::Client::open(server.url().replace("//", "//:secret@"))
            .unwrap()
            .get_connection()
            .unwrap();
        let info = redis::cmd("INFO").arg("replication").query::<String>(&mut server);
        info.unwrap_or_default().matches("state=online").count()
    }

    fn master(&self) -> usize {
        let (_, port): (String, u16) = self.ask("get-master-addr-by-name queue").unwrap();
        self.servers.iter().position(|server| server.port == port).unwrap()
    }

    /// A planned one, which is over when the new master has `replicas`.
    fn fail_over(&self, replicas: usize) {
        let count = |event| self.process.stdout().matches(event).count();
        let switches = count("+switch-master");
        // Sentinel gives one up if it has not heard from a replica lately, as on a busy machine.
        while count("+switch-master") == switches {
            let aborts = count("-failover-abort");
            // It refuses while another is under way.
            wait_until("a failover to begin", || self.ask::<()>("failover queue").ok());
            wait_until("the failover", || {
                (count("+switch-master") > switches || count("-failover-abort") > aborts)
                    .then_some(())
            });
        }
        wait_until("the replicas", || {
            (Self::online_replicas(&self.servers[self.master()]) == replicas).then_some(())
        });
    }
}

/// Pushes groups from several threads while `disturb` runs. Each that was acknowledged must come out once.
fn nothing_acknowledged_is_lost(disturb: impl FnOnce(&mut Sentinels, &dyn Fn())) {
    let workspace = Workspace::new();
    let mut sentinels = Sentinels::start(&workspace);
    let mut server = server(&workspace, &sentinels.url(), &[]);
    let api = Http::of(&mut server);
    register(&api, 2);
    let (next, is_over) = (AtomicU32::new(10), AtomicBool::new(false));
    let push = || {
        while !is_over.load(Ordering::SeqCst) {
            api.ok("POST", "/scored_data", &group(next.fetch_add(1, Ordering::SeqCst)));
            thread::sleep(Duration::from_millis(20));
        }
    };
    let await_pushes = || {
        let before = next.load(Ordering::SeqCst);
        wait_until("more pushes", || (next.load(Ordering::SeqCst) > before + 12).then_some(()));
    };
    thread::scope(|scope| {
        (0..3).for_each(|_| drop(scope.spawn(push)));
        await_pushes();
        disturb(&mut sentinels, &await_pushes);
        is_over.store(true, Ordering::SeqCst);
    });
    let mut pulled = Vec::from_iter(std::iter::from_fn(|| pull(&api).pop()));
    pulled.sort_unstable();
    let pushed = 10..u64::from(next.into_inner());
    println!(
        "{} groups were acknowledged, and {} came out",
        pushed.end - pushed.start,
        pulled.len()
    );
    assert!(pulled.into_iter().eq(pushed));
}

#[test]
fn ten_planned_failovers_under_load_lose_nothing() {
    nothing_acknowledged_is_lost(|sentinels, await_pushes| {
        for _ in 0..10 {
            sentinels.fail_over(2);
            await_pushes();
        }
    });
}

#[test]
fn nothing_is_lost_when_the_master_dies_or_with_a_replica_down() {
    nothing_acknowledged_is_lost(|sentinels, await_pushes| {
        sentinels.servers[0].kill();
        await_pushes();
        sentinels.fail_over(1);
        await_pushes();
    });
}

#[test]
fn with_no_replica_a_push_waits_and_the_server_says_why() {
    let workspace = Workspace::new();
    let mut sentinels = Sentinels::start(&workspace);
    let mut server = server(&workspace, &sentinels.url(), &[]);
    let api = Http::of(&mut server);
    register(&api, 2);
    sentinels.servers[1..].iter_mut().for_each(Redis::kill);
    thread::scope(|scope| {
        let push = scope.spawn(|| api.ok("POST", "/scored_data", &group(10)));
        wait_until("the reason", || {
            (push.is_finished() || server.stderr().contains("has no replica")).then_some(())
        });
        assert!(!push.is_finished());
        sentinels.servers[1].restart(&workspace);
    });
    assert_eq!((pull(&api), pull(&api)), (vec![10], vec![]));
}

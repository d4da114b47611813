//! Every role in a network namespace of its own, on a bridge that reaches nothing else.
//! `TEST_PARTITION_SECONDS` sets how long each partition lasts at least.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use super::fixtures::*;
use crate::harness::*;

const ROLLCAGE: &str = env!("CARGO_BIN_EXE_rollcage");
const STEPS: &str = "train.steps=60";
const REDIS_PASSWORD: &str = "passw0rd-for-redis";

/// Namespaces that last as long as the process that holds them. They need no privilege.
struct Machine<'a> {
    workspace: &'a Workspace,
    holder: Process,
}

impl<'a> Machine<'a> {
    fn new(workspace: &'a Workspace, mut unshare: Command) -> Self {
        let mut holder = workspace.launch(unshare.args([
            "--net",
            "sh",
            "-c",
            "echo ready; exec sleep infinity",
        ]));
        holder.says("ready");
        Self { workspace, holder }
    }

    fn switch(workspace: &'a Workspace) -> Self {
        let mut unshare = Command::new("unshare");
        unshare.arg("--map-root-user");
        let switch = Self::new(workspace, unshare);
        switch.shell("ip link add name switch up type bridge");
        switch
    }

    /// A new machine on this switch, at 10.0.0.`number`.
    fn plug(&self, number: u8) -> Self {
        let machine = Self::new(self.workspace, self.command("unshare"));
        let holder = machine.holder.id();
        self.shell(&format!(
            "ip link add name port{number} up master switch type veth peer name eth0 netns {holder}"
        ));
        machine.shell(&format!(
            "ip address add 10.0.0.{number}/24 dev eth0; ip link set eth0 up; ip link set lo up"
        ));
        machine
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--target={}", self.holder.id())).args([
            "--user",
            "--net",
            "--preserve-credentials",
            program,
        ]);
        command
    }

    fn shell(&self, script: &str) {
        let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap());
        self.workspace
            .launch(self.command("sh").env("PATH", path).args(["-ec", script]))
            .succeeds();
    }

    /// Its packets vanish on their way in, in both directions, so that neither side is told.
    fn cut_off(&self, others: &[&Machine], number: u8) {
        let drop = |rule: &str| {
            format!(
                "nft 'table ip cut {{ chain in {{ type filter hook input priority 0; {rule} drop; }}; }}'"
            )
        };
        self.shell(&drop("iifname eth0"));
        others.iter().for_each(|other| other.shell(&drop(&format!("ip saddr 10.0.0.{number}"))));
    }
}

#[test]
fn a_secured_cluster_trains_through_partitions_exactly_like_one_process() {
    let workspace = Workspace::new();
    certify(&workspace, "DNS:rollcage.test,IP:10.0.0.1,IP:10.0.0.2");
    let switch = Machine::switch(&workspace);
    let machines = [1, 2, 3, 4, 5, 6, 7, 8].map(|number| switch.plug(number));
    let [on_redis, on_minio, on_server, on_worker, on_host, on_second_host, on_trainer, on_desk] =
        &machines;

    let settings = format!(
        "--port 0 --tls-port 6379 --tls-cert-file public.crt --tls-key-file private.key --tls-auth-clients no \
         --requirepass {REDIS_PASSWORD} --appendonly yes --appendfsync always"
    );
    let mut redis = workspace.launch(on_redis.command("redis-server").args(words(&settings)));
    redis.says("eady to accept");
    let minio = Minio::start_at(&workspace, on_minio.command("minio"), "https://10.0.0.2:9000");
    let start = |machine: &Machine, line: &str| {
        let mut command = machine.command(ROLLCAGE);
        command.args(words(line)).envs(SECURED).envs(minio.variables()).envs([
            ("ROLLCAGE_SERVER", "https://10.0.0.3:50051"),
            ("ROLLCAGE_TLS_SERVER_NAME", "rollcage.test"),
            ("ROLLCAGE_REDIS", &format!("rediss://:{REDIS_PASSWORD}@10.0.0.1")),
            ("SSL_CERT_FILE", "ca.pem"),
            ("NO_PROXY", "*"),
        ]);
        // These have no certificate of their own, so they trust by the authority alone.
        if !line.contains("--grpc") {
            command.env_remove("ROLLCAGE_TLS_CERT").env_remove("ROLLCAGE_TLS_KEY");
        }
        workspace.launch(&mut command)
    };
    let mut server = start(
        on_server,
        "rollout-server --grpc 0.0.0.0:50051 --weights s3://runs/a --silence-seconds 4",
    );
    server.says("gRPC at https://");
    let worker = start(
        on_worker,
        &format!("inference-worker --grpc 0.0.0.0:50052 --model {}", tiny_model("qwen3")),
    );
    let hosts =
        [on_host, on_second_host].map(|machine| start(machine, "env-host --groups-per-worker 2"));
    let mut trainer = start(
        on_trainer,
        &format!(
            "trainer tiny.toml --out cluster --checkpoints s3://runs/a/checkpoints --set {STEPS}"
        ),
    );

    let status = || json_lines(&start(on_desk, "status --json").succeeds().stdout()).remove(0);
    let wait_for = |role: &str, count: usize| {
        wait_until(role, || {
            sleep(Duration::from_millis(200));
            (status()[role].as_array().unwrap().len() == count).then_some(())
        })
    };
    let steps = |trainer: &Process| {
        trainer.stdout().lines().filter(|line| line.starts_with("step")).count()
    };
    let cut_off = |number: u8| {
        let machine = &machines[usize::from(number) - 1];
        machine.cut_off(
            &Vec::from_iter(machines.iter().filter(|other| !std::ptr::eq(*other, machine))),
            number,
        )
    };
    let heal = || machines.iter().for_each(|machine| machine.shell("nft flush ruleset"));
    let length = Duration::from_secs(setting("TEST_PARTITION_SECONDS", 2));

    trainer.says("step  2/");
    for (number, name) in [(3, "the server"), (1, "Redis"), (2, "MinIO"), (4, "the worker")] {
        cut_off(number);
        let before = steps(&trainer);
        sleep(length);
        if name == "the worker" {
            wait_for("workers", 0);
        }
        assert!(
            steps(&trainer) <= before + 1 && !trainer.has_ended(),
            "{name}: {}",
            trainer.stderr()
        );
        heal();
        trainer.says(&format!("step {:2}/", before + 2));
        println!("without {name} the run stood at step {before}, and then went on");
    }
    cut_off(5);
    println!("one host is cut off from step {} to the end", steps(&trainer));
    assert!(steps(&trainer) < 50);
    let trainer = trainer.succeeds();
    wait_for("hosts", 1);
    heal();
    wait_for("hosts", 2);

    workspace.run("single", &[STEPS]).succeeds();
    assert_eq!(workspace.outcome("cluster"), workspace.outcome("single"));
    let (status, total) =
        (status(), |name| workspace.series("cluster", name).iter().sum::<f64>() as u64);
    let [trained, flat] = ["groups/trained", "groups/dropped_flat"].map(total);
    let counts =
        ["accepted", "queued", "leased", "trained", "dropped"].map(|name| status[name].clone());
    assert_eq!(counts, [trained + flat, 0, 0, trained, flat].map(Value::from));
    assert_eq!(status["workers"], json!(["https://10.0.0.4:50052"]));
    assert_eq!(objects(&workspace, "a/checkpoints").len(), 1);
    assert!(objects(&workspace, "a/weights-default").len() <= 6);
    for role in [&server, &worker, &trainer].into_iter().chain(&hosts) {
        let said = role.stdout() + &role.stderr();
        assert!([TOKEN, REDIS_PASSWORD, S3_SECRET].iter().all(|secret| !said.contains(secret)));
    }

    let open = "rollout-server --grpc 0.0.0.0:1 --data open --allow-no-token";
    workspace.launch(on_desk.command(ROLLCAGE).args(words(open))).says("gRPC at http://0.0.0.0:1");
}

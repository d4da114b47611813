"""Releases whose pods are run, each from its own spec and with no folder in common."""

import json
import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import monitoring
import pytest
from containers import NODE
from control_plane import Release
from kubelet import INDEX, MODEL_VOLUME, Kubelet, Pod
from programs import Json, certificate, is_listening, serving

ITEMS, GROUP_SIZE, GROUPS_A_STEP = 48, 4, 4
STEPS = ITEMS // GROUPS_A_STEP
RECIPE = f"""
model.name = "/models/qwen3"
train = {{ steps = {STEPS // 2}, batch_size = {GROUP_SIZE * GROUPS_A_STEP}, max_staleness = 1 }}
worker.kv_cache_mib = 64

[envs.command]
command = "./reward.sh"
train_dataset = "items.jsonl"
group_size = {GROUP_SIZE}
train_max_tokens = 8
"""
# It records what its host was served, and waits while the test holds it.
REWARD = """#!/bin/sh
while read -r request; do
  printf '%s\\n' "$request" >>/tmp/served
  while [ -e /tmp/hold ]; do touch /tmp/held; sleep 0.05; done
  echo "{\\"reward\\": $((count += 1))}"
done
"""
JUDGE_RECIPE = """
model = { name = "/models/qwen3", chat_template = "my_template.jinja" }
train = { steps = 2, batch_size = 8 }
worker.kv_cache_mib = 64

[envs.pairwise_judgement]
train_dataset = "builtin:easy"
custom_system_prompt = "Pick the best answer."
verdict_only = true
supervised = true
"""
RANKED_RECIPE = """
model = { name = "/models/qwen3", chat_template = "my_template.jinja" }
train = { steps = 2, batch_size = 8 }
worker.kv_cache_mib = 64

[envs.ranked]
judge = "/runs/judge"
train_dataset = "builtin:easy"
group_size = 4
train_max_tokens = 8
data_path_to_save_groups = "/saved/groups.jsonl"
"""
TEMPLATE = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"
S3_KEYS = {"AWS_ACCESS_KEY_ID": "rollcage", "AWS_SECRET_ACCESS_KEY": "only-for-this-test"}


@pytest.fixture
def tls(release: Release) -> Json:
    files = certificate(release.folder / "tls", "DNS:rollcage").iterdir()
    release.create("Secret", "tls", stringData={path.name: path.read_text() for path in files})
    return {"existingSecret": "tls"}


@pytest.fixture
def object_store(release: Release) -> Iterator[Json]:
    (release.folder / "minio/bucket").mkdir(parents=True)
    release.create("Secret", "s3", stringData=S3_KEYS)
    user, password = S3_KEYS.values()
    env = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "HOME": str(release.folder)}
    env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = ["minio", "server", f"--address={NODE}:9000", str(release.folder / "minio")]
    with serving(release.folder / "minio.log", command, lambda: is_listening(NODE, 9000), env):
        yield {"url": "s3://bucket/runs", "endpoint": f"http://{NODE}:9000", "existingSecret": "s3"}


def temporary(pod: Pod) -> Path:
    return pod.container.mounts["/tmp"].source


def json_lines(path: Path) -> list[Json]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def wait_for_the_job(kubelet: Kubelet) -> None:
    def is_complete() -> bool:
        conditions = [job["status"].get("conditions", []) for job in kubelet.release.all("jobs")]
        assert not any(pod.status for pod in kubelet.of("trainer")), "a rank has failed"
        return len(conditions) == 1 and any(each["type"] == "Complete" for each in conditions[0])

    kubelet.until("the Job to complete", is_complete)


def test_a_cluster_serves_each_item_once_through_an_upgrade_and_a_drain(
    release: Release, kubelet: Kubelet, tls: Json, object_store: Json
) -> None:
    items = "\n".join(json.dumps({"id": number, "prompt": f"q{number}"}) for number in range(ITEMS))
    values = {
        "recipe": RECIPE,
        "files": {"items.jsonl": items, "reward.sh": REWARD},
        "tls": tls,
        "objectStore": object_store,
        "allPods": MODEL_VOLUME,
        "run": {"persistence": {"accessMode": "ReadWriteMany"}},
        "rolloutServer": {"replicas": 2},
        "workers": {"policy": {"replicas": 2}},
        # So that neither host can take a whole step.
        "envHosts": {"replicas": 2, "extraArgs": ["--groups-per-worker=1"]},
        "trainer": {"nodes": 2},
    }
    release.apply(values)
    wait_for_the_job(kubelet)
    first, second = kubelet.until(
        "both hosts", lambda: hosts if (hosts := kubelet.ready("env-host"))[1:] else None
    )

    # Raising the steps resumes the run in a new Job. A host is evicted with a rollout in hand.
    for host in (first, second):
        (temporary(host) / "hold").touch()
    release.apply(values | {"recipeOverrides": [f"train.steps={STEPS}"]})
    kubelet.until(
        "both hosts to score", lambda: all((temporary(h) / "held").exists() for h in (first, second))
    )
    release.plane.call(f"{release.path('pods')}/{first.item['metadata']['name']}", "DELETE")
    kubelet.until("the host to be told", lambda: first.is_deleted)
    for host in (first, second):
        (temporary(host) / "hold").unlink()
    wait_for_the_job(kubelet)
    assert first.status == 0

    served = [json_lines(temporary(host) / "served") for host in kubelet.of("env-host")]
    times = Counter(request["item"]["id"] for requests in served for request in requests)
    assert times == dict.fromkeys(range(ITEMS), GROUP_SIZE)
    print("replies scored by each host:", [len(requests) for requests in served])

    status = json.loads(second.container.execute("rollcage", "status", "--json").stdout)
    assert (status["accepted"], status["trained"], status["committed_step"]) == (ITEMS, ITEMS, STEPS)
    batches = json_lines(kubelet.claim("rl-rollcage-runs", "trainer") / "default/batches.jsonl")
    assert sorted(number for batch in batches for number in batch["groups"]["command"]) == list(range(ITEMS))
    assert len({batch["weights"] for batch in batches}) == STEPS
    assert Counter(pod.item["metadata"]["labels"][INDEX] for pod in kubelet.of("trainer")) == {"0": 2, "1": 2}
    objects = release.folder / f"minio/bucket/runs/{release.namespace}_rl_default"
    assert {path.name for path in objects.iterdir()} == {"weights", "checkpoints"}

    # The policies that let all that through keep a reward program away from Redis.
    connect = ["bash", "-c", ": </dev/tcp/rl-rollcage-redis/6379"]
    assert kubelet.ready("rollout-server")[0].container.execute(*connect).returncode == 0
    assert "refused" in second.container.execute(*connect).stderr

    token = kubelet.secret("rl-rollcage")["token"]
    release.helm("uninstall", release.name)
    kubelet.until("all pods to end", lambda: all(pod.status is not None for pod in kubelet.pods.values()))
    assert {pod.status for pod in kubelet.pods.values()} == {0}
    assert not any(token in pod.container.log.read_text() for pod in kubelet.pods.values())


def test_the_notes_start_the_trial_and_every_shipped_query_finds_its_metrics(
    release: Release, kubelet: Kubelet, tls: Json
) -> None:
    values = {
        "recipeOverrides": ["model.name=/models/qwen3", "train.steps=100000", "train.batch_size=64"],
        "tls": tls,
        "allPods": MODEL_VOLUME,
        # Prometheus then scrapes as a guest.
        "auth": {"guest": {"enabled": True}},
        "serviceMonitor": {"enabled": True, "interval": "1s"},
        "networkPolicy": {"monitors": [{"namespaceSelector": {}, "podSelector": {"matchLabels": {}}}]},
    }
    notes = release.apply(values, "values-cpu.yaml").replace("\\\n", "")
    kubelet.until("all five pods", lambda: sum(pod.is_ready for pod in kubelet.pods.values()) == 5)
    commands = [shlex.split(line) for line in notes.splitlines() if line.startswith("  kubectl")]
    wait, status, register = commands[:3]
    release.plane.kubectl(*wait[1:])
    with monitoring.prometheus(kubelet):
        for command, expected in [(status, "waiting for"), (register, "running")]:
            assert command[3:6] == ["exec", "deploy/rl-rollcage-env-host", "--"]
            done = kubelet.ready("env-host")[0].container.execute(*command[6:])
            assert done.returncode == 0 and expected in done.stdout, done.stderr

        run = f"{release.namespace}_rl_default"
        # No rollout fails here, so that one series is asked for with another outcome.
        selectors = {selector.replace('"failed"', '"scored"') for selector in monitoring.alert_selectors()}
        # This run needs no frozen model. The test of a trained judge asks for that series.
        selectors.remove("rollcage_pool_workers")
        missing = {*monitoring.dashboard_queries(run), *selectors, "rollcage_trainer_step >= 2"}

        def none_is_missing() -> bool:
            missing.difference_update([query for query in missing if monitoring.ask(query)])
            return not missing

        try:
            kubelet.until("every query to find something", none_is_missing)
        finally:
            print("found nothing:", missing)
        assert [each["metric"]["run"] for each in monitoring.ask("rollcage_build_info")] == [run] * 4


def test_a_release_trains_a_judge_and_then_a_policy_with_it_on_the_same_workers(
    release: Release, kubelet: Kubelet
) -> None:
    values: Json = {
        "recipe": JUDGE_RECIPE,
        "files": {"my_template.jinja": TEMPLATE},
        "allPods": MODEL_VOLUME,
        "auth": {"guest": {"enabled": True}},
        "run": {"name": "judge", "persistence": {"accessMode": "ReadWriteMany"}},
        "envHosts": {"persistence": {"enabled": True, "accessMode": "ReadWriteMany"}},
    }
    release.apply(values)
    wait_for_the_job(kubelet)
    guest = kubelet.secret("rl-rollcage-guest")["token"]

    def as_guest(*command: str) -> str:
        """What a command says on the newest host, with the guest's token alone."""
        variables = ["env", "-u", "ROLLCAGE_GUEST_TOKEN", f"ROLLCAGE_TOKEN={guest}"]
        done = kubelet.of("env-host")[-1].container.execute(*variables, *command)
        return done.stdout + done.stderr

    def pool_workers() -> str:
        request = f"GET /metrics HTTP/1.0\\r\\nAuthorization: Bearer {guest}\\r\\n\\r\\n"
        script = f"exec 3<>/dev/tcp/rl-rollcage-rollout-server/8000; printf '{request}' >&3; cat <&3"
        # A Service with no ready pod does not answer at all.
        metrics = as_guest("timeout", "2", "bash", "-c", script)
        return metrics.partition('rollcage_pool_workers{pool="/runs/judge"} ')[2][:1]

    # The next run starts without its judge, and says so.
    values["recipe"], values["run"]["name"], values["files"]["reward.py"] = RANKED_RECIPE, "policy", "new"
    release.apply(values)
    kubelet.until("the missing pool to show", lambda: pool_workers() == "0")
    status = as_guest("rollcage", "status")
    assert "needs the frozen model `/runs/judge`" in status, status
    hosts = [host.item["metadata"]["name"] for host in kubelet.of("env-host")]
    kubelet.until("the new host's pod name", lambda: f"{hosts[-1]}/" in as_guest("rollcage", "status"))
    assert "may only sample, judge and read" in as_guest("envctl", "pause", "ranked")

    release.apply(values | {"workers": {"judge": {"frozenModel": "/runs/judge", "kvCacheMib": 64}}})
    wait_for_the_job(kubelet)
    assert len(json_lines(kubelet.claim("rl-rollcage-runs", "trainer") / "policy/batches.jsonl")) == 2
    # The first run's host may take some of this run's rollouts before it is replaced.
    saved = kubelet.claim("rl-rollcage-saved", "env-host")
    numbers = {group["number"] for host in hosts for group in json_lines(saved / host / "groups.jsonl")}
    assert numbers >= {0, 1, 2, 3}
    assert len(kubelet.of("worker-policy")) == 1

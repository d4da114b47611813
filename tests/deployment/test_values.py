"""What the chart makes of values, with no cluster."""

import json
import subprocess
import tomllib
from typing import Any

import pytest
import yaml
from programs import CHART, REPOSITORY, Json, run

SAVED: Json = {"envHosts": {"persistence": {"enabled": True}}}
TRAINED_JUDGE: Json = {"workers": {"judge": {"frozenModel": "/runs/judge"}}}


def render(values: Json, name: str = "rl") -> dict[str, Json]:
    text = run("helm", "template", name, CHART, "-f-", stdin=json.dumps(values))
    return {f"{item['kind']}/{item['metadata']['name']}": item for item in yaml.safe_load_all(text) if item}


def pod(items: dict[str, Json], role: str) -> Json:
    (found,) = (
        item["spec"]["template"]["spec"]
        for item in items.values()
        if "template" in item.get("spec", {})
        and item["metadata"]["labels"]["app.kubernetes.io/component"] == role
    )
    (container,) = found["containers"]
    variables = {each["name"]: each.get("value") or each["valueFrom"] for each in container["env"]}
    assert len(variables) == len(container["env"])
    return dict(found | container | {"env": variables})


def templates(values: Json) -> dict[str, Json]:
    """Kubernetes replaces a role's pods exactly when this changes."""
    return {
        item["metadata"]["labels"]["app.kubernetes.io/component"]: item["spec"]["template"]
        for item in render(values).values()
        if "template" in item.get("spec", {})
    }


def claims(spec: Json) -> dict[str, Json]:
    """A pod's mounts of claims, by their paths."""
    volumes = {volume["name"]: volume.get("persistentVolumeClaim") for volume in spec["volumes"]}
    return {
        mount["mountPath"]: mount | volumes[mount["name"]]
        for mount in spec["volumeMounts"]
        if volumes[mount["name"]]
    }


def saving(path: str, key: str = "data_path_to_save_groups") -> Json:
    return {"recipe": f"model.name = 'a'\n[envs.math]\n{key} = '{path}'"}


def job(values: Json) -> str:
    return next(name for name in render(values) if name.startswith("Job/"))


def test_the_chart_and_compose_name_this_version() -> None:
    version = tomllib.loads((REPOSITORY / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    images = yaml.safe_load((CHART / "values.yaml").read_text())["images"]
    assert (images["cpu"], images["cuda"]) == (f"rollcage:{version}", f"rollcage:{version}-cuda")
    assert f"{images['cpu']}}}" in (REPOSITORY / "deploy/compose.yaml").read_text()
    assert f"{images['cuda']}}}" in (REPOSITORY / "deploy/compose.gpu.yaml").read_text()
    run("helm", "lint", "--strict", CHART)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"trainer": {"node": 2}}, "'node' not allowed"),
        ({"workers": {"policy": {"gpu": 8}}}, "/workers/policy/gpu"),
        ({"objectStore": {"url": "bucket"}}, "/objectStore/url"),
        ({"recipe": "quickstart"}, "--set-file recipe=FILE"),
        ({"recipe": "seed = 1"}, "no model.name"),
        ({"rolloutServer": {"replicas": 2}}, "set objectStore.url"),
        ({"trainer": {"nodes": 2}}, "ReadWriteMany"),
        ({"run": {"persistence": {"enabled": False}}}, "checkpoints would be lost"),
        ({"serviceMonitor": {"enabled": True}}, "networkPolicy.monitors"),
        ({"workers": {"policy": {"adapter": "/data/a"}}}, "workers.policy.adapter is for a frozen pool"),
        ({"workers": {"policy": {"memoryShare": 80}}}, "/workers/policy/memoryShare"),
        (TRAINED_JUDGE, "workers.judge reads /runs beside the trainer; set run.persistence.accessMode"),
        ({"envHosts": {"mountRuns": True}}, "envHosts reads /runs beside the trainer"),
        (
            TRAINED_JUDGE | {"run": {"persistence": {"enabled": False}}, "objectStore": {"url": "s3://b"}},
            "set run.persistence.enabled=true",
        ),
        (saving("/saved/g.jsonl"), "envHosts.persistence.enabled=true"),
        (saving("g.jsonl") | SAVED, "cannot write to g.jsonl, the recipe's envs.math.data_path_to_save"),
        (saving("/saved-too/e", "data_dir_to_save_evals") | SAVED, "cannot write to /saved-too/e"),
        ({"recipeOverrides": ["envs.x.data_path_to_save_groups=/runs/g"]}, "cannot write to /runs/g"),
        ({"envHosts": {"replicas": 2} | SAVED["envHosts"]}, "envHosts.persistence.accessMode=ReadWriteMany"),
    ],
)
def test_values_that_cannot_work_are_refused_with_the_fix(values: Json, message: str) -> None:
    command = ["helm", "template", str(CHART), "-f-"]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, check=False)
    assert done.returncode == 1 and message in done.stderr


def test_the_recipe_reaches_every_role_whatever_its_line_endings() -> None:
    recipe = '\ufeffmodel.name = "a/b" # {{ x }}\r\n\r\n[worker]\r\nkv_cache_mib = 2_000_000\r\n'
    overrides = ["queue.budget_mib=7", "envs.x.command=echo $(HOME)"]
    items = render({"recipe": recipe, "recipeOverrides": overrides})
    assert items["ConfigMap/rl-rollcage-recipe"]["data"]["recipe.toml"] == recipe
    assert "--model=a/b" in pod(items, "worker-policy")["args"]
    assert pod(items, "worker-policy")["env"]["ROLLCAGE_KV_CACHE_MIB"] == "2000000"
    assert pod(items, "rollout-server")["env"]["ROLLCAGE_BUDGET_MIB"] == "7"
    assert "--set=envs.x.command=echo $$(HOME)" in pod(items, "trainer")["args"]


def test_a_roles_values_go_on_top_of_those_for_all_pods() -> None:
    def extras(name: str) -> dict[str, Any]:
        return {"tolerations": [{"key": name}], "env": [{"name": "HF_HOME", "value": name}]}

    teacher = {"gpu": True, "frozenModel": "big", "replicas": 0, **extras("teacher")}
    items = render(
        {
            "allPods": extras("all"),
            "workers": {"teacher": teacher},
            "envHosts": {"image": "mine", "disruptionBudget": {"minAvailable": 1}},
            "ipv6": True,
        }
    )
    frozen, policy = pod(items, "worker-teacher"), pod(items, "worker-policy")
    assert frozen["tolerations"] == [{"key": "all"}, {"key": "teacher"}]
    assert (frozen["env"]["HF_HOME"], policy["env"]["HF_HOME"]) == ("teacher", "all")
    assert {"--model=big", "--frozen", "--grpc=[::]:50052"} <= set(frozen["args"])
    assert frozen["resources"]["limits"] == {"nvidia.com/gpu": 1} and "limits" not in policy["resources"]
    assert frozen["image"] == policy["image"] + "-cuda" and pod(items, "env-host")["image"] == "mine"
    assert items["Deployment/rl-rollcage-worker-teacher"]["spec"]["replicas"] == 0
    assert "maxUnavailable" not in items["PodDisruptionBudget/rl-rollcage-env-host"]["spec"]


def test_secrets_by_reference_go_only_where_they_are_needed() -> None:
    items = render(
        {
            "auth": {"existingSecret": "token"},
            "huggingFace": {"existingSecret": "hub"},
            "redis": {"externalSecret": "queue"},
            "objectStore": {"url": "s3://bucket", "existingSecret": "s3", "serviceAccountName": "cloud"},
        }
    )
    assert not [name for name in items if name.startswith("Secret/") or "redis" in name]
    for role, uses_store in [("rollout-server", True), ("trainer", True), ("env-host", False)]:
        spec = pod(items, role)
        assert ("envFrom" in spec) == (spec["serviceAccountName"] == "cloud") == uses_store
        assert ("ROLLCAGE_REDIS" in spec["env"]) == (role == "rollout-server")
        assert spec["env"]["HF_TOKEN"] == {"secretKeyRef": {"name": "hub", "key": "token"}}


def test_the_job_is_replaced_only_when_the_trainer_changes() -> None:
    assert job({}) == job({"envHosts": {"replicas": 3}})
    changes: list[Json] = [{}, {"recipe": "model.name = 'x'"}, {"trainer": {"maxRestarts": 1}}]
    assert len({job(values) for values in changes}) == len(changes)


def test_the_longest_names_fit_and_stay_distinct() -> None:
    one, other = (render({"workers": {"p" * 20: {}}}, "r" * 52 + end) for end in "ab")
    assert max(len(item["metadata"]["name"]) for item in one.values()) <= 63
    assert not one.keys() & other.keys()
    (namespace,) = (word for word in pod(one, "rollout-server")["args"] if word.startswith("--namespace="))
    assert len(namespace.partition("=")[2]) <= 64 and namespace not in pod(other, "rollout-server")["args"]


def test_a_frozen_pool_has_its_own_adapter_and_sizes_and_none_of_the_recipes() -> None:
    recipe = """
    model = { name = "a", chat_template = "my_chat.jinja" }
    worker = { kv_cache_mib = 49152, batch_tokens = 8192 }
    """
    judge = {"frozenModel": "big", "adapter": "/data/lora", "poolName": "judge", "memoryShare": 0.45}
    judge |= {"kvCacheMib": 2_000_000, "batchTokens": 512, "resources": {"requests": {"memory": "96Gi"}}}
    workers = {"judge": judge, "teacher": {"frozenModel": "big"}, "small": {"kvCacheMib": 64}}
    items = render({"recipe": recipe, "workers": workers})
    for pool, expected in {
        "policy": ["49152", "8192", "1", "my_chat.jinja"],
        "small": ["64", "8192", "1", "my_chat.jinja"],
        "teacher": [None, None, "1", None],
        "judge": ["2000000", "512", "0.45", None],
    }.items():
        env = pod(items, f"worker-{pool}")["env"]
        names = ["KV_CACHE_MIB", "BATCH_TOKENS", "MEMORY_SHARE", "CHAT_TEMPLATE"]
        assert [env.get(f"ROLLCAGE_{name}") for name in names] == expected, pool
    frozen = pod(items, "worker-judge")
    assert {"--model=big", "--adapter=/data/lora", "--pool=judge", "--frozen"} <= set(frozen["args"])
    assert frozen["resources"]["requests"] == {"cpu": 2, "memory": "96Gi"}


def test_only_the_pods_that_read_a_run_mount_the_run_folders() -> None:
    mine = {
        "volumes": [{"name": "mine", "persistentVolumeClaim": {"claimName": "mine"}}],
        "volumeMounts": [{"name": "mine", "mountPath": "/runs"}],
    }
    workers = {
        "run": {"frozenModel": "/runs/judge"},
        "adapter": {"frozenModel": "big", "adapter": "/runs/judge/adapter"},
        "asked": {"mountRuns": True},
        "own": {"frozenModel": "/runs/judge", **mine},
    }
    items = render({"singleNode": True, "workers": workers, "envHosts": {"mountRuns": True}})
    for role in ["worker-run", "worker-adapter", "worker-asked", "env-host"]:
        runs = claims(pod(items, role))["/runs"]
        assert runs["claimName"] == "rl-rollcage-runs" and runs["readOnly"]
    assert not claims(pod(items, "worker-policy"))
    assert "runs" not in [volume["name"] for volume in pod(items, "worker-own")["volumes"]]


RECIPE = "model = { name = 'a', chat_template = './chat.jinja' }"
FILES = {"chat.jinja": "1", "judge.jinja": "1", "reward.py": "1"}
OF_THE_RUN = {"rollout-server", "env-host", "trainer"}


@pytest.mark.parametrize(
    ("change", "replaced"),
    [
        ({"files": FILES | {"reward.py": "2"}}, OF_THE_RUN),
        ({"files": FILES | {"items.jsonl": "1"}}, OF_THE_RUN),
        ({"run": {"name": "next"}}, OF_THE_RUN),
        ({"recipeOverrides": ["train.steps=7"]}, {"trainer"}),
        ({"files": FILES | {"chat.jinja": "2"}}, OF_THE_RUN | {"worker-policy"}),
        ({"files": FILES | {"judge.jinja": "2"}}, OF_THE_RUN | {"worker-judge"}),
        ({"recipeOverrides": ["model.name=b"]}, {"trainer", "worker-policy"}),
        ({"recipeOverrides": ["model.chat_template=plain"]}, {"trainer", "worker-policy"}),
        ({"recipeOverrides": ["worker.kv_cache_mib=9"]}, {"trainer", "worker-policy"}),
    ],
)
def test_workers_are_replaced_only_for_what_they_read(change: Json, replaced: set[str]) -> None:
    judge = {"frozenModel": "big", "extraArgs": ["--chat-template=/work/judge.jinja"]}
    values = {"recipe": RECIPE, "files": FILES, "workers": {"judge": judge}}
    before, after = templates(values), templates(values | change)
    assert {role for role in before if before[role] != after[role]} == replaced


def test_hosts_save_to_a_claim_that_the_shell_can_read_where_it_is_shared() -> None:
    values = saving("/saved/g.jsonl") | {"shell": {"enabled": True}}
    alone = render(values | SAVED)
    assert "subPathExpr" not in claims(pod(alone, "env-host"))["/saved"]
    assert alone["Deployment/rl-rollcage-env-host"]["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0
    assert "/saved" not in claims(pod(alone, "shell"))

    shared = {"replicas": 2, "persistence": {"enabled": True, "accessMode": "ReadWriteMany"}}
    many = render(values | {"envHosts": shared})
    assert many["PersistentVolumeClaim/rl-rollcage-saved"]["spec"]["accessModes"] == ["ReadWriteMany"]
    assert claims(pod(many, "env-host"))["/saved"]["subPathExpr"] == "$(POD_NAME)"
    assert claims(pod(many, "shell"))["/saved"]["claimName"] == "rl-rollcage-saved"


def test_hosts_may_save_to_any_mount_that_they_can_write() -> None:
    mounts = [{"name": "out", "mountPath": "/work/out/"}]
    own = {"allPods": {"volumes": [{"name": "out", "emptyDir": {}}], "volumeMounts": mounts}}
    for values in [saving("out/g.jsonl") | own, saving("/tmp/g.jsonl")]:
        assert "PersistentVolumeClaim/rl-rollcage-saved" not in render(values)


def test_the_guest_token_is_a_secret_of_its_own_which_prometheus_gets_instead() -> None:
    monitored = {"serviceMonitor": {"enabled": True}, "networkPolicy": {"enabled": False}}
    cases = [({}, None), ({"enabled": True}, "rl-rollcage-guest"), ({"existingSecret": "mine"}, "mine")]
    for guest, secret in cases:
        items = render(monitored | {"auth": {"guest": guest}})
        reference = secret and {"secretKeyRef": {"name": secret, "key": "token"}}
        for role in ["rollout-server", "worker-policy"]:
            assert pod(items, role)["env"].get("ROLLCAGE_GUEST_TOKEN") == reference
        assert ("Secret/rl-rollcage-guest" in items) == (secret == "rl-rollcage-guest")
        (endpoint,) = items["ServiceMonitor/rl-rollcage"]["spec"]["endpoints"]
        assert endpoint["authorization"]["credentials"]["name"] == (secret or "rl-rollcage")


def test_the_agents_values_give_that_image_to_the_hosts_alone() -> None:
    items = render(yaml.safe_load((CHART / "values-agents.yaml").read_text()))
    usual = pod(render({}), "env-host")["image"]
    assert pod(items, "env-host")["image"] == f"{usual}-agents"
    assert {pod(items, role)["image"] for role in ["trainer", "rollout-server", "worker-policy"]} == {usual}
    assert f"--target agents -t {usual}-agents" in (REPOSITORY / "deploy/Containerfile").read_text()


def test_values_reused_from_a_release_that_lacks_the_newer_keys_give_the_same_pods() -> None:
    pool = dict.fromkeys(["adapter", "poolName", "mountRuns", "kvCacheMib", "batchTokens", "memoryShare"])
    hosts = dict.fromkeys(["mountRuns", "persistence"])
    lacking = {"auth": {"guest": None}, "singleNode": None, "workerDefaults": pool, "envHosts": hosts}
    shell = {"shell": {"enabled": True}}
    assert templates(lacking | shell) == templates(shell)


@pytest.mark.parametrize(
    ("more", "keeps"),
    [
        ("envs.math = {}", False),
        ("envs.style.type = 'rubric'", True),
        ("envs.rubric.judge_model = 'b'", False),
        ("envs.math.extra_rewards.style.type = 'rubric'", True),
        ("envs.textarena.opponent = 'untrained'", True),
        ("envs.rubric.rubric = 'r'\nworker.keep_untrained = false", False),
        ("worker.keep_untrained = true", True),
    ],
)
def test_workers_keep_the_untrained_weights_only_if_a_full_run_uses_them(more: str, keeps: bool) -> None:
    for tuning, expected in [("full", keeps), ("lora", False)]:
        items = render({"recipe": f"model.name = 'a'\ntrain.tuning = '{tuning}'\n{more}"})
        assert ("ROLLCAGE_KEEP_UNTRAINED" in pod(items, "worker-policy")["env"]) == expected


@pytest.mark.parametrize(("name", "ranks"), [("qwen-8b-full", 8), ("qwen-30b-full", 32)])
def test_the_values_of_a_sharded_recipe_give_its_ranks_one_store(name: str, ranks: int) -> None:
    files = [f"-f{CHART / file}" for file in ("values-gpu.yaml", f"values-{name}.yaml")]
    given = [f"--set-file=recipe={REPOSITORY / 'recipes' / name}.toml", "--set=objectStore.url=s3://b/p"]
    text = run("helm", "template", "rl", CHART, *files, *given, "--set=objectStore.existingSecret=s3")
    items = {f"{item['kind']}/{item['metadata']['name']}": item for item in yaml.safe_load_all(text) if item}
    trainer = pod(items, "trainer")
    assert int(trainer["env"]["WORLD_SIZE"]) * trainer["resources"]["limits"]["nvidia.com/gpu"] == ranks
    assert any(word.startswith("--checkpoints=s3://b/p/") for word in trainer["args"])
    assert trainer["envFrom"] == [{"secretRef": {"name": "s3"}}]
    assert "envFrom" not in pod(items, "worker-policy")

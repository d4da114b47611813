"""What the chart makes of values, with no cluster."""

import json
import subprocess
import tomllib
from typing import Any

import pytest
import yaml
from programs import CHART, REPOSITORY, Json, run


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

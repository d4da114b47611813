"""Installing, upgrading and uninstalling, with pods that are created and never run."""

from collections import Counter

from control_plane import GROUPS, Release
from kubelet import component
from programs import Json, wait_until

MONITORS = [{"namespaceSelector": {}, "podSelector": {"matchLabels": {"app": "prometheus"}}}]


def wait_for_pods(release: Release, expected: dict[str, int]) -> None:
    wait_until(f"the pods {expected}", lambda: Counter(map(component, release.all("pods"))) == expected)


def names(release: Release, kind: str) -> set[str]:
    return {item["metadata"]["name"] for item in release.all(kind)}


def test_the_gpu_values_install_upgrade_and_uninstall(release: Release) -> None:
    values: Json = {
        "objectStore": {"url": "s3://bucket/runs"},
        "workers": {"teacher": {"frozenModel": "big", "autoscaling": {"enabled": True}}},
        "trainer": {"blockEvictions": True},
        "shell": {"enabled": True},
        "serviceMonitor": {"enabled": True},
        "networkPolicy": {"monitors": MONITORS, "clients": MONITORS, "egress": [{"ports": [{"port": 443}]}]},
    }
    release.apply(values, "values-gpu.yaml")
    pods = {"redis": 1, "rollout-server": 2, "env-host": 4, "worker-teacher": 1, "shell": 1}
    wait_for_pods(release, pods | {"worker-policy": 32, "trainer": 2})
    limits = [pod["spec"]["containers"][0]["resources"].get("limits", {}) for pod in release.all("pods")]
    assert sum(int(limit.get("nvidia.com/gpu", 0)) for limit in limits) == 6 * 8
    assert names(release, "horizontalpodautoscalers") == {"rl-rollcage-worker-teacher"}
    assert len(release.all("poddisruptionbudgets")) == 6
    secret, jobs = release.get("secrets", "rl-rollcage")["data"], names(release, "jobs")

    values["trainer"]["nodes"], values["workers"]["policy"] = 3, {"replicas": 8}
    release.apply(values, "values-gpu.yaml")
    wait_for_pods(release, pods | {"worker-policy": 8, "trainer": 3})
    assert release.get("secrets", "rl-rollcage")["data"] == secret
    assert len(names(release, "jobs") - jobs) == len(release.all("jobs")) == 1

    release.helm("uninstall", release.name)
    kinds = [*sum(GROUPS.values(), []), "pods", "services", "secrets", "configmaps"]
    wait_until("everything to go", lambda: not any(map(release.all, kinds)))
    kept = {"rl-rollcage-runs", "rl-rollcage-cache", "data-rl-rollcage-redis-0"}
    assert names(release, "persistentvolumeclaims") == kept


def test_pods_that_break_the_restricted_level_would_not_be_created(release: Release) -> None:
    release.apply({"podSecurityContext": {"runAsNonRoot": False}})

    def refused() -> set[str]:
        events = [event for event in release.all("events") if "violates PodSecurity" in event["message"]]
        return {event["involvedObject"]["name"] for event in events}

    wait_until("all five roles to be refused", lambda: len(refused()) == 5)
    assert release.all("pods") == []
    release.helm("uninstall", release.name)

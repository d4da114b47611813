"""Stands in for a kubelet: runs a release's pods from their own specs, and reports how they fare."""

import base64
import http.client
import math
import re
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import routing
from containers import Container, Mount, new_address
from control_plane import Release
from programs import MODELS, Json, run, wait_until

T = TypeVar("T")
INDEX = "batch.kubernetes.io/job-completion-index"
# The one claim that the tests bring themselves, as a user would.
MODEL_VOLUME: Json = {
    "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
    "volumeMounts": [{"name": "models", "mountPath": "/models", "readOnly": True}],
}


def component(pod: Json) -> str:
    return str(pod["metadata"]["labels"]["app.kubernetes.io/component"])


def expand(text: str, variables: dict[str, str]) -> str:
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)


@dataclass
class Pod:
    item: Json
    container: Container
    is_ready: bool = False
    is_deleted: bool = False
    status: int | None = None
    restart_at: float = 0


class Kubelet:
    def __init__(self, release: Release) -> None:
        self.release, self.hosts = release, release.folder / "hosts"
        self.pods: dict[str, Pod] = {}
        self.routes = ("", "")
        self.hosts.touch()

    def until(self, what: str, check: Callable[[], T | None]) -> T:
        """Pods start, stop and are probed only while a test waits here."""

        def synced() -> T | None:
            self.sync()
            return check()

        return wait_until(what, synced)

    def of(self, role: str) -> list[Pod]:
        return [pod for pod in self.pods.values() if component(pod.item) == role]

    def ready(self, role: str) -> list[Pod]:
        return [pod for pod in self.of(role) if pod.is_ready]

    def stop(self) -> None:
        for pod in self.pods.values():
            pod.container.kill()
            print(f"--- {pod.container.log}\n{pod.container.log.read_text()[-1500:]}")

    def sync(self) -> None:
        items = self.release.all("pods")
        wanted = {p["metadata"]["uid"]: p for p in items if "deletionTimestamp" not in p["metadata"]}
        new = {uid: self.prepare(item) for uid, item in wanted.items() if uid not in self.pods}
        self.pods |= new
        self.route()
        for pod in new.values():
            pod.container.start()
        for uid, pod in self.pods.items():
            if pod.status is None:
                self.tend(pod, is_wanted=uid in wanted)

    def tend(self, pod: Pod, is_wanted: bool) -> None:
        name, status = pod.item["metadata"]["name"], pod.container.process.poll()
        if status is None and not is_wanted and not pod.is_deleted:
            pod.is_deleted, pod.is_ready = True, False
            self.route()
            pod.container.terminate()
        elif status is None and is_wanted and not pod.is_ready and self.probe(pod):
            pod.is_ready = True
            ready = [{"type": "Ready", "status": "True"}]
            self.release.set_status(name, {"phase": "Running", "conditions": ready})
        elif status is not None and is_wanted and pod.item["spec"]["restartPolicy"] == "Always":
            assert not pod.is_ready, f"{name} has crashed"
            # The rollout server exits until Redis is there.
            assert component(pod.item) == "rollout-server", f"{name} cannot start"
            if time.monotonic() > pod.restart_at:
                pod.restart_at = time.monotonic() + 1
                pod.container.start()
        elif status is not None:
            pod.status, pod.is_ready = status, False
            state = {"name": "rollcage", "state": {"terminated": {"exitCode": status}}}
            phase = "Failed" if status else "Succeeded"
            self.release.set_status(name, {"phase": phase, "containerStatuses": [state], "conditions": []})

    def probe(self, pod: Pod) -> bool:
        """Whether all of its probes pass."""
        spec = pod.item["spec"]["containers"][0]
        for probe in (
            spec[key] for key in ["startupProbe", "readinessProbe", "livenessProbe"] if key in spec
        ):
            if "exec" in probe:
                if pod.container.execute(*probe["exec"]["command"]).returncode:
                    return False
                continue
            get = probe.get("httpGet") or probe["tcpSocket"]
            address, port = pod.container.address, routing.port_number(pod.item, get["port"])
            # A kubelet does not check certificates.
            connection = (
                http.client.HTTPSConnection(
                    address, port, timeout=0.3, context=ssl._create_unverified_context()
                )
                if get.get("scheme") == "HTTPS"
                else http.client.HTTPConnection(address, port, timeout=0.3)
            )
            try:
                connection.connect()
                if "path" in get:
                    connection.request("GET", get["path"])
                    if connection.getresponse().status != 200:
                        return False
            except OSError:
                return False
            finally:
                connection.close()
        return True

    def route(self) -> None:
        live = [pod for pod in self.pods.values() if pod.status is None]
        pods = {pod.container.address: pod.item for pod in live}
        ready = {pod.container.address: pod.item for pod in live if pod.is_ready}
        services, policies = self.release.all("services"), self.release.all("networkpolicies")
        routes = routing.hosts_file(services, pods), routing.ruleset(services, policies, pods, ready)
        if routes != self.routes:
            self.routes = routes
            # In place and in one write, since the containers have this very file mounted.
            with self.hosts.open("r+") as hosts:
                hosts.write(routes[0].ljust(4000))
            run("nft", "-f", "-", stdin=routes[1])

    def prepare(self, item: Json) -> Pod:
        (spec,), address = item["spec"]["containers"], new_address()
        folder = self.release.folder / "pods" / f"{item['metadata']['name']}@{address}"
        folder.mkdir(parents=True)
        variables: dict[str, str] = {}
        for given in spec.get("envFrom", []):
            variables |= self.secret(given["secretRef"]["name"])
        for variable in spec["env"]:
            variables[variable["name"]] = (
                self.resolve(variable["valueFrom"], item, address)
                if "valueFrom" in variable
                else expand(variable.get("value", ""), variables)
            )
        volumes = {volume["name"]: volume for volume in item["spec"]["volumes"]}
        mounts = {}
        for mount in spec["volumeMounts"]:
            read_only = mount.get("readOnly", False)
            source = self.volume(volumes[mount["name"]], item, folder, read_only)
            source /= expand(mount.get("subPathExpr", ""), variables)
            source.mkdir(exist_ok=True)
            mounts[mount["mountPath"]] = Mount(source, read_only)
        command = [expand(word, variables) for word in spec.get("command", []) + spec["args"]]
        directory = spec.get("workingDir", "/")
        log, name = folder / "log", item["metadata"]["name"]
        return Pod(item, Container(address, command, variables, mounts, directory, self.hosts, log, name))

    def secret(self, name: str) -> dict[str, str]:
        data = self.release.get("secrets", name)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def resolve(self, source: Json, item: Json, address: str) -> str:
        if reference := source.get("secretKeyRef"):
            return self.secret(reference["name"])[reference["key"]]
        if reference := source.get("resourceFieldRef"):
            section, resource = reference["resource"].split(".")
            cores = item["spec"]["containers"][0]["resources"][section][resource]
            return str(math.ceil(int(cores[:-1]) / 1000) if cores.endswith("m") else cores)
        fields = {f"metadata.labels['{key}']": value for key, value in item["metadata"]["labels"].items()}
        fields |= {"status.podIP": address, "metadata.name": item["metadata"]["name"]}
        return str(fields[source["fieldRef"]["fieldPath"]])

    def claim(self, name: str, role: str, index: str = "0") -> Path:
        """A claim outlives a pod, but each role and each rank gets a folder of its own for it."""
        return self.release.folder / "claims" / name / f"{role}-{index}"

    def volume(self, volume: Json, item: Json, pod_folder: Path, read_only: bool) -> Path:
        folder, files = pod_folder / str(volume["name"]), {}
        if claim := volume.get("persistentVolumeClaim"):
            if volume in MODEL_VOLUME["volumes"]:
                return MODELS
            self.release.get("persistentvolumeclaims", claim["claimName"])
            # A pod that only reads a claim sees what the first rank wrote there.
            writer = "trainer" if read_only else component(item)
            folder = self.claim(claim["claimName"], writer, item["metadata"]["labels"].get(INDEX, "0"))
        elif source := volume.get("secret"):
            files = {name: text.encode() for name, text in self.secret(source["secretName"]).items()}
        elif source := volume.get("configMap"):
            config = self.release.get("configmaps", source["name"])
            files = {name: text.encode() for name, text in config.get("data", {}).items()}
            files |= {name: base64.b64decode(text) for name, text in config.get("binaryData", {}).items()}
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)
            (folder / name).chmod((volume.get("secret") or volume["configMap"])["defaultMode"])
        return folder

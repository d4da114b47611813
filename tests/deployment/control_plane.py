"""A real API server and controller manager, and Helm releases in them."""

import json
import secrets
import ssl
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from containers import NODE
from programs import CHART, Json, certificate, is_listening, run, serving

SERVER = "https://127.0.0.1:6443"
CONTROLLERS = "deployment,replicaset,statefulset,job,garbagecollector,serviceaccount,pvc-protection"
GROUPS = {
    "apis/apps/v1": ["deployments", "replicasets", "statefulsets"],
    "apis/batch/v1": ["jobs"],
    "apis/policy/v1": ["poddisruptionbudgets"],
    "apis/autoscaling/v2": ["horizontalpodautoscalers"],
    "apis/networking.k8s.io/v1": ["networkpolicies"],
    "apis/monitoring.coreos.com/v1": ["servicemonitors"],
}
# In place of the Prometheus operator's definition. It takes any fields.
SERVICE_MONITORS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: { name: servicemonitors.monitoring.coreos.com }
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: { plural: servicemonitors, kind: ServiceMonitor }
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema: { type: object, x-kubernetes-preserve-unknown-fields: true }
"""


class ControlPlane:
    def __init__(self, folder: Path) -> None:
        self.folder, self.token = folder, secrets.token_hex(16)
        self.keys = certificate(folder / "keys", "IP:127.0.0.1")
        self.trust = ssl.create_default_context(cafile=self.keys / "ca.crt")
        self.env = {"KUBECONFIG": str(folder / "kubeconfig"), "HOME": str(folder)}
        cluster = {"server": SERVER, "certificate-authority": str(self.keys / "ca.crt")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.token}}],
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        (folder / "tokens").write_text(f"{self.token},admin,admin,system:masters\n")

    @contextmanager
    def running(self) -> Iterator["ControlPlane"]:
        folder, key = self.folder, self.keys / "tls.key"
        etcd = ["etcd", f"--data-dir={folder}/etcd"]
        api_server = [
            *"kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1".split(),
            *f"--advertise-address={NODE} --service-cluster-ip-range=10.96.0.0/16".split(),
            *"--authorization-mode=AlwaysAllow --enable-priority-and-fairness=false".split(),
            "--service-account-issuer=test",
            f"--service-account-key-file={self.keys}/tls.crt",
            f"--service-account-signing-key-file={key}",
            f"--tls-private-key-file={key}",
            f"--tls-cert-file={self.keys}/tls.crt",
            f"--token-auth-file={folder}/tokens",
        ]
        manager = [
            *"kube-controller-manager --leader-elect=false --secure-port=0 --kube-api-qps=200".split(),
            f"--controllers={CONTROLLERS}",
            f"--kubeconfig={folder}/kubeconfig",
        ]
        with ExitStack() as stack:
            stack.enter_context(serving(folder / "etcd.log", etcd, lambda: is_listening("127.0.0.1", 2379)))
            stack.enter_context(serving(folder / "api-server.log", api_server, self.is_ready))
            self.kubectl("create", "--validate=false", "-f", "-", stdin=SERVICE_MONITORS)
            stack.enter_context(serving(folder / "manager.log", manager, lambda: True))
            yield self

    def is_ready(self) -> bool:
        try:
            return self.call("readyz") == b"ok"
        except OSError:
            return False

    def call(self, path: str, method: str = "GET", body: Json | None = None) -> bytes:
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/merge-patch+json"}
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(f"{SERVER}/{path}", data, headers, method=method)
        with urllib.request.urlopen(request, context=self.trust) as answer:
            return bytes(answer.read())

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        return run("kubectl", *arguments, stdin=stdin, env=self.env)


class Release:
    """A release in a new namespace that enforces the "restricted" level."""

    def __init__(self, plane: ControlPlane, name: str, folder: Path) -> None:
        self.plane, self.name, self.folder = plane, name, folder
        self.namespace = f"team-{secrets.token_hex(3)}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.create("Namespace", self.namespace, labels=labels)

    def create(self, kind: str, name: str, labels: Json | None = None, **fields: Any) -> None:
        item = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "labels": labels}, **fields}
        self.plane.kubectl("-n", self.namespace, "create", "--validate=false", "-f-", stdin=json.dumps(item))

    def helm(self, *arguments: str) -> str:
        return run("helm", "-n", self.namespace, *arguments, env=self.plane.env)

    def apply(self, values: Json, preset: str = "values.yaml") -> str:
        """Installs or upgrades, and returns the notes."""
        path = self.folder / "values.json"
        path.write_text(json.dumps(values))
        files = ["-f", str(CHART / preset), "-f", str(path)]
        return self.helm("upgrade", "--install", self.name, str(CHART), *files)

    def path(self, kind: str) -> str:
        group = next((group for group, kinds in GROUPS.items() if kind in kinds), "api/v1")
        return f"{group}/namespaces/{self.namespace}/{kind}"

    def all(self, kind: str) -> list[Json]:
        return list(json.loads(self.plane.call(self.path(kind)))["items"])

    def get(self, kind: str, name: str) -> Json:
        return dict(json.loads(self.plane.call(f"{self.path(kind)}/{name}")))

    def set_status(self, pod: str, status: Json) -> None:
        try:
            self.plane.call(f"{self.path('pods')}/{pod}/status", "PATCH", {"status": status})
        except urllib.error.HTTPError as error:
            if error.code != 404:
                raise

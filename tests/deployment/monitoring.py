"""A real Prometheus that scrapes what a release's ServiceMonitor says, and the queries that we ship."""

import json
import re
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager

import routing
import yaml
from kubelet import Kubelet
from programs import REPOSITORY, Json, serving

ALERTS = REPOSITORY / "deploy/monitoring/alerts.yaml"
DASHBOARD = REPOSITORY / "deploy/monitoring/grafana-dashboard.json"
ADDRESS = "127.0.0.1:9090"


def dashboard_queries(run: str) -> list[str]:
    panels = json.loads(DASHBOARD.read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    return [query.replace("$run", run).replace("$__rate_interval", "5m") for query in queries]


def alert_selectors() -> set[str]:
    (group,) = yaml.safe_load(ALERTS.read_text())["groups"]
    return {found for rule in group["rules"] for found in re.findall(r"rollcage_\w+(?:{.*?})?", rule["expr"])}


def ask(query: str) -> list[Json]:
    url = f"http://{ADDRESS}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
    with urllib.request.urlopen(url) as answer:
        return list(json.load(answer)["data"]["result"])


def scrape_configs(kubelet: Kubelet) -> Iterator[Json]:
    """What the Prometheus operator would write."""
    release = kubelet.release
    (monitor,) = (item["spec"] for item in release.all("servicemonitors"))
    (endpoint,) = monitor["endpoints"]
    token, authority = endpoint["authorization"]["credentials"], endpoint["tlsConfig"]["ca"]["secret"]
    (release.folder / "ca.crt").write_text(kubelet.secret(authority["name"])[authority["key"]])
    for service in release.all("services"):
        ports = [port["targetPort"] for port in service["spec"]["ports"] if port["name"] == endpoint["port"]]
        targets = [
            f"{pod.container.address}:{routing.port_number(pod.item, port)}"
            for pod in kubelet.pods.values()
            for port in ports
            if routing.selects(monitor["selector"]["matchLabels"], service)
            and routing.selects(service["spec"]["selector"], pod.item)
        ]
        yield {
            "job_name": service["metadata"]["name"],
            "scheme": endpoint["scheme"],
            "scrape_interval": endpoint["interval"],
            "authorization": {"credentials": kubelet.secret(token["name"])[token["key"]]},
            "tls_config": {"ca_file": "ca.crt", "server_name": endpoint["tlsConfig"]["serverName"]},
            "static_configs": [{"targets": targets}],
            "relabel_configs": [
                {"target_label": rule["targetLabel"], "replacement": rule["replacement"]}
                for rule in endpoint["relabelings"]
            ],
        }


@contextmanager
def prometheus(kubelet: Kubelet) -> Iterator[None]:
    def is_up() -> bool:
        try:
            return bool(ask("1"))
        except OSError:
            return False

    folder = kubelet.release.folder
    config = {"rule_files": [str(ALERTS)], "scrape_configs": list(scrape_configs(kubelet))}
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    flags = [f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/prometheus"]
    with serving(folder / "prometheus.log", ["prometheus", *flags, f"--web.listen-address={ADDRESS}"], is_up):
        yield

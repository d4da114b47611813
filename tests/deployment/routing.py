"""What a cluster's DNS, kube-proxy and network plug-in make of Services and ingress policies."""

from programs import Json


def selects(labels: Json, pod: Json) -> bool:
    return bool(labels.items() <= pod["metadata"]["labels"].items())


def port_number(pod: Json, port: str | int) -> int | None:
    named = {each["name"]: each["containerPort"] for each in pod["spec"]["containers"][0].get("ports", [])}
    return port if isinstance(port, int) else named.get(port)


def hosts_file(services: list[Json], pods: dict[str, Json]) -> str:
    """`pods` is by address, here and below."""
    lines = ["127.0.0.1 localhost"]
    for service in services:
        name, spec = service["metadata"]["name"], service["spec"]
        if spec["clusterIP"] != "None":
            lines.append(f"{spec['clusterIP']} {name}")
        elif spec.get("publishNotReadyAddresses"):
            lines += [
                f"{address} {pod['spec']['hostname']}.{name}"
                for address, pod in pods.items()
                if selects(spec["selector"], pod) and pod["spec"].get("subdomain") == name
            ]
    return "\n".join(lines) + "\n"


def service_rules(services: list[Json], ready: dict[str, Json]) -> list[str]:
    rules = []
    for spec in (service["spec"] for service in services if service["spec"]["clusterIP"] != "None"):
        behind = [(address, pod) for address, pod in ready.items() if selects(spec["selector"], pod)]
        for port in spec["ports"] if behind else []:
            choices = ", ".join(f"{number} : {address}" for number, (address, _) in enumerate(behind))
            target = f"numgen inc mod {len(behind)} map {{ {choices} }}"
            rules.append(
                f"ip daddr {spec['clusterIP']} tcp dport {port['port']} "
                f"dnat to {target} : {port_number(behind[0][1], port['targetPort'])}"
            )
    return rules


def policy_rules(policies: list[Json], pods: dict[str, Json]) -> list[str]:
    rules = []
    for target, pod in pods.items():
        own = [each["spec"] for each in policies if selects(each["spec"]["podSelector"]["matchLabels"], pod)]
        for rule in (rule for spec in own for rule in spec.get("ingress", [])):
            # All these pods are in the release's namespace.
            peers = [peer["podSelector"]["matchLabels"] for peer in rule["from"] if len(peer) == 1]
            numbers = [port_number(pod, port["port"]) for port in rule.get("ports", [])]
            ports = [f"tcp dport {number}" for number in numbers if number] if "ports" in rule else [""]
            rules += [
                f"ip saddr {source} ip daddr {target} {port} accept"
                for source, other in pods.items()
                if any(selects(peer, other) for peer in peers)
                for port in ports
            ]
        if own:
            rules.append(f"ip daddr {target} reject")
    return rules


def ruleset(services: list[Json], policies: list[Json], pods: dict[str, Json], ready: dict[str, Json]) -> str:
    return "\n".join(
        [
            "flush ruleset",
            "table ip cluster {",
            "chain services { type nat hook prerouting priority dstnat",
            *service_rules(services, ready),
            "}",
            "chain policies { type filter hook forward priority filter",
            "ct state established,related accept",
            *policy_rules(policies, pods),
            "}",
            "}\n",
        ]
    )

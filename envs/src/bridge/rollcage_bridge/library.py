"""What the three libraries share: keeping them on this machine, and holding items out."""

import ipaddress
import os
import sys
from collections.abc import Iterable
from typing import Any

from .channel import START, Channel

PROXIES = ("http_proxy", "https_proxy", "all_proxy")


def is_local(host: object) -> bool:
    name = host.decode() if isinstance(host, bytes) else str(host or "localhost")
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost"
    return address.is_loopback or address.is_unspecified


def refuse_other_machines(event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if not is_local(host):
        raise PermissionError(f"the library tried to reach {host}; set allow_network = true to let it")


def confine(channel: Channel) -> None:
    """Comes before the library's import. It stops a library's own defaults, and is no sandbox."""
    if not channel.settings["library"]["allow_network"]:
        os.environ.update(HF_HUB_OFFLINE="1", UV_OFFLINE="1")
        for name in PROXIES:
            os.environ.pop(name, None)
            os.environ.pop(name.upper(), None)
        sys.addaudithook(refuse_other_machines)


def wanted(channel: Channel) -> int:
    options = channel.settings["library"]
    return int(options["size"] + options["eval_size"])


def send_rows(channel: Channel, items: Iterable[dict[str, Any]]) -> None:
    """With fewer items than were wanted, the same share is held out."""
    rows = list(items)
    share = channel.settings["library"]["eval_size"] / wanted(channel)
    held_out = min(max(round(share * len(rows)), int(share > 0)), len(rows) - 1)
    channel.send(START, result={"rows": rows, "held_out": held_out})

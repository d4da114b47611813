"""Local processes that are as far apart as containers: each has its own address and its own files."""

import itertools
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from programs import BINARIES, run

# This process's address. It routes between the containers, as a node does.
NODE = "10.0.0.1"
NUMBERS = itertools.count(2)


def become_node() -> None:
    assert run("ip", "-o", "link", "show", "up") == "", "start these tests with tests/deployment/run"
    run("mount", "-t", "tmpfs", "run", "/run")
    run("ip", "-batch", "-", stdin=f"link set lo up\naddress add {NODE}/32 dev lo\n")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")


def new_address() -> str:
    """Makes a network namespace, named for the address that it has."""
    number = next(NUMBERS)
    address, link = f"10.0.0.{number}", f"veth{number}"
    outside = [
        f"netns add {address}",
        f"link add {link} type veth peer name eth0 netns {address}",
        f"link set {link} up",
        f"route add {address} dev {link} src {NODE}",
    ]
    inside = [
        "link set lo up",
        "link set eth0 up",
        f"address add {address}/32 dev eth0",
        f"route add default via {NODE} dev eth0 onlink",
    ]
    run("ip", "-batch", "-", stdin="\n".join(outside))
    run("ip", "-netns", address, "-batch", "-", stdin="\n".join(inside))
    return address


@dataclass
class Mount:
    source: Path
    read_only: bool


@dataclass
class Container:
    """It sees the system's programs and its mounts, as a user that is not root and can write nowhere else."""

    address: str
    command: list[str]
    environment: dict[str, str]
    mounts: dict[str, Mount]
    directory: str
    hosts: Path
    log: Path
    hostname: str = "container"
    process: subprocess.Popen[bytes] = field(init=False)

    def start(self) -> None:
        with self.log.open("w") as output:
            self.process = subprocess.Popen(self.inside(self.command), stdout=output, stderr=output)

    def terminate(self) -> None:
        """SIGTERM to the command itself, which bubblewrap would not pass on."""
        pid = str(self.process.pid)
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            run("sh", "-c", f"kill -TERM {child}")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def execute(self, *command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(self.inside(list(command)), capture_output=True, text=True, check=False)

    def inside(self, command: list[str]) -> list[str]:
        words = f"ip netns exec {self.address} bwrap --die-with-parent --unshare-user --uid 10001".split()
        words += "--gid 10001 --proc /proc --dev /dev --clearenv".split()
        words += ["--unshare-uts", "--hostname", self.hostname]
        for path in [
            "/usr",
            "/bin",
            "/lib",
            "/lib64",
            "/etc/alternatives",
            "/etc/ld.so.cache",
            "/etc/ssl/certs",
        ]:
            words += ["--ro-bind-try", path, path]
        words += ["--ro-bind", str(self.hosts), "/etc/hosts", "--tmpfs", "/usr/local"]
        redis = [Path(shutil.which(name) or name) for name in ["redis-server", "redis-cli"]]
        for program in [BINARIES / "rollcage", BINARIES / "envctl", *redis]:
            words += ["--ro-bind", str(program), f"/usr/local/bin/{program.name}"]
        for path, mount in self.mounts.items():
            words += ["--ro-bind" if mount.read_only else "--bind", str(mount.source), path]
        for name, value in ({"PATH": "/usr/local/bin:/usr/bin:/bin"} | self.environment).items():
            words += ["--setenv", name, value]
        return [*words, "--remount-ro", "/", "--chdir", self.directory, "--", *command]

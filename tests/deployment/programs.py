"""Running programs, and waiting for things."""

import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
Json = dict[str, Any]

REPOSITORY = Path(__file__).parents[2]
CHART = REPOSITORY / "helm"
BINARIES = Path(os.environ["TEST_BINARIES"])
MODELS = Path(os.environ["TEST_MODELS"])
# Only a hang takes this long.
DEADLINE_SECONDS = 300


def run(*command: str | Path, stdin: str = "", env: dict[str, str] | None = None) -> str:
    done = subprocess.run(
        command, input=stdin, env=os.environ | (env or {}), capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout


@contextmanager
def serving(
    log: Path, command: list[str], is_up: Callable[[], bool], env: dict[str, str] | None = None
) -> Iterator[None]:
    with log.open("w") as output:
        process = subprocess.Popen(command, env=os.environ | (env or {}), stdout=output, stderr=output)
    try:
        wait_until(command[0], lambda: process.poll() is not None or is_up())
        assert process.poll() is None, log.read_text()
        yield
    finally:
        process.kill()
        process.wait()


def wait_until(what: str, check: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not (found := check()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return found


def is_listening(address: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0


def certificate(folder: Path, subject: str) -> Path:
    """Writes tls.crt and tls.key for `subject`, such as DNS:name, and the ca.crt that signed it."""
    folder.mkdir()
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2".split()
    run(*request, "-subj", "/CN=authority", "-keyout", folder / "ca.key", "-out", folder / "ca.crt")
    run(
        *request,
        *("-subj", "/CN=server", "-keyout", folder / "tls.key", "-out", folder / "tls.crt"),
        *("-CA", folder / "ca.crt", "-CAkey", folder / "ca.key"),
        *("-addext", f"subjectAltName={subject}", "-addext", "basicConstraints=CA:FALSE"),
    )
    (folder / "ca.key").unlink()
    return folder

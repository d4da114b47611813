from collections.abc import Iterator
from pathlib import Path

import pytest
from containers import become_node
from control_plane import ControlPlane, Release
from kubelet import Kubelet
from programs import run


@pytest.fixture(scope="session", autouse=True)
def node() -> None:
    become_node()


@pytest.fixture(scope="session")
def plane(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ControlPlane]:
    with ControlPlane(tmp_path_factory.mktemp("plane")).running() as plane:
        yield plane


@pytest.fixture
def release(plane: ControlPlane, tmp_path: Path) -> Release:
    return Release(plane, "rl", tmp_path)


@pytest.fixture
def kubelet(release: Release) -> Iterator[Kubelet]:
    kubelet = Kubelet(release)
    yield kubelet
    kubelet.stop()
    run("nft", "flush", "ruleset")

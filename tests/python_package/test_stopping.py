"""A script that is interrupted or killed while it trains."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import rollcage

# The reward's process holds a lock on a file for as long as it lives.
SCRIPT = """
import fcntl, os, rollcage, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
def by_ids(completion_ids):
    fcntl.flock(os.open("alive", os.O_CREAT), fcntl.LOCK_SH)
    return [sum(ids) for ids in completion_ids]
rollcage.train(**{arguments!r}, reward_funcs=[by_ids])
"""


@pytest.fixture
def script(tiny: dict[str, Any], tmp_path: Path) -> Iterator["subprocess.Popen[str]"]:
    """It has taken two steps, and would make no checkpoint by itself."""
    source = SCRIPT.format(arguments={**tiny, "steps": 5000, "checkpoint_every": 5000})
    command = [sys.executable, "-c", source]
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=tmp_path, text=True, start_new_session=True, **pipes) as child:
        try:
            assert any(" 2/5000" in line for line in child.stdout or [])
            yield child
        finally:
            child.kill()


def is_held(path: Path) -> bool:
    with path.open() as file, contextlib.suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return False
    return True


def wait_until_free(path: Path) -> None:
    with path.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)


def test_ctrl_c_saves_and_another_interpreter_resumes(
    script: "subprocess.Popen[str]", tiny: dict[str, Any], tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    def by_ids(completion_ids: list[list[int]]) -> list[int]:
        return [sum(ids) for ids in completion_ids]

    assert is_held(tmp_path / "alive")
    functions = Path(tiny["out"], "inputs/functions.pkl")
    pickled = functions.read_bytes()
    with pytest.raises(rollcage.RollcageError, match="in use by another run"):
        rollcage.train(**tiny, reward_funcs=[by_ids])
    assert functions.read_bytes() == pickled

    # As a terminal sends it.
    os.killpg(script.pid, signal.SIGINT)
    printed = script.communicate()[0]
    assert "and saved" in printed and printed.endswith("KeyboardInterrupt\n"), printed
    assert not is_held(Path(tiny["out"], "run.json"))
    wait_until_free(tmp_path / "alive")

    step = int(rollcage.Run(tiny["out"]).metrics[-1]["step"])
    rollcage.train(**{**tiny, "steps": step + 1}, reward_funcs=[by_ids])
    assert f"resuming after step {step}\n" in capsys.readouterr().out


def test_a_killed_script_takes_its_run_with_it(
    script: "subprocess.Popen[str]", tiny: dict[str, Any], tmp_path: Path
) -> None:
    script.kill()
    run = rollcage.Run(tiny["out"])
    wait_until_free(run.folder / "run.json")
    wait_until_free(tmp_path / "alive")
    assert run.metrics[-1]["step"] < 5000
    assert (run.adapter / "adapter_model.safetensors").is_file()

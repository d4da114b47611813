"""deploy/slurm.sbatch on a real Slurm of four nodes, each in its own network namespace.

It needs root and Debian's slurmctld, slurmd and slurm-client, so it runs only when it is named:
tests/deployment/run slurm_trial.py
"""

import json
import socket
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest
from containers import NODE, new_address
from programs import BINARIES, MODELS, REPOSITORY, is_listening, run, serving, wait_until

CONFIGURATION = """
ClusterName=trial
SlurmctldHost={host}({address})
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
NodeName=node[1-4] CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""
RECIPE = """
model.name = "replaced by MODEL"
train = { steps = 100000, batch_size = 16, checkpoint_every = 100000 }
envs.synthetic = { group_size = 4, prompt_words = 12, train_max_tokens = 8 }
"""


@pytest.fixture
def slurm(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    nodes, host = {f"node{number}": new_address() for number in range(1, 5)}, socket.gethostname()
    names = nodes | {host: NODE, "localhost": "127.0.0.1"}
    (tmp_path / "hosts").write_text("".join(f"{address} {name}\n" for name, address in names.items()))
    run("mount", "--bind", tmp_path / "hosts", "/etc/hosts")
    (tmp_path / "slurm.conf").write_text(CONFIGURATION.format(host=host, address=NODE, folder=tmp_path))
    # The one plugin that does nothing until it is used, which it is not.
    (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.setenv("PATH", str(BINARIES), prepend=":")
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        stack.enter_context(
            serving(Path("controller.log"), ["slurmctld", "-D"], lambda: is_listening(NODE, 6817))
        )
        for name, address in nodes.items():
            daemon = ["ip", "netns", "exec", address, "slurmd", "-D", "-N", name]
            stack.enter_context(serving(Path(f"{name}.log"), daemon, lambda: is_listening(address, 6818)))
        yield


def steps() -> list[int]:
    path = Path("out/run/batches.jsonl")
    return [json.loads(line)["step"] for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def living_programs() -> list[str]:
    """Nothing here reaps orphans."""
    rows = [line.split() for line in run("ps", "-e", "-o", "stat=,comm=").splitlines()]
    return [row[1] for row in rows if not row[0].startswith("Z")]


def state(job: str) -> str:
    return run("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}").strip()


@pytest.mark.usefixtures("slurm")
def test_a_job_checkpoints_at_its_time_limit_and_resumes() -> None:
    Path("recipe.toml").write_text(RECIPE)
    command = ["sbatch", "--parsable", "--nodes=4", str(REPOSITORY / "deploy/slurm.sbatch")]
    job = run(*command, "recipe.toml", MODELS / "qwen3", "out", env={"TRAINER_NODES": "2"}).strip()
    wait_until("three steps", lambda: len(steps()) >= 3 or state(job) == "FAILED")
    assert state(job) == "RUNNING", Path(f"slurm-{job}.out").read_text()

    run("scancel", "--batch", "--signal=USR1", job)
    wait_until("the job to be queued again", lambda: state(job) == "PENDING")
    before = Path("out/run/batches.jsonl").read_text()
    last = steps()[-1] + 3
    Path("recipe.toml").write_text(RECIPE.replace("steps = 100000", f"steps = {last}"))
    run("scontrol", "update", f"JobId={job}", "StartTime=now")

    wait_until("the job to end", lambda: state(job) in ["COMPLETED", "FAILED"])
    assert state(job) == "COMPLETED", Path(f"slurm-{job}.out").read_text()
    assert steps() == list(range(1, last + 1))
    assert Path("out/run/batches.jsonl").read_text().startswith(before)
    wait_until("every role to end", lambda: "rollcage" not in living_programs())

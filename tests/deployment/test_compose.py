"""The Compose files, as Compose itself reads them. With no engine, the services run as local processes."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from containers import Container, Mount, new_address
from programs import MODELS, REPOSITORY, Json, run, wait_until

RECIPE = """
model.name = "/models/qwen3"
train = { steps = 2, batch_size = 8 }

[envs.synthetic]
group_size = 4
prompt_words = 12
train_max_tokens = 8
data_path_to_save_groups = "/saved/groups.jsonl"
"""


def services(variables: dict[str, str], *files: str) -> Json:
    flags = [f"--file={REPOSITORY}/deploy/{name}" for name in files]
    env = {"ROLLCAGE_TOKEN": "a-token-only-for-this-test"} | variables
    return dict(json.loads(run("docker-compose", *flags, "config", "--format=json", env=env))["services"])


@contextmanager
def started(name: str, service: Json, address: str, folder: Path) -> Iterator[Container]:
    mounts = {"/models": Mount(MODELS, True), "/tmp": Mount(folder / name, False)}
    for volume in service["volumes"]:
        mounts[volume["target"]] = Mount(folder / volume["source"], volume.get("read_only", False))
    for mount in mounts.values():
        mount.source.mkdir(exist_ok=True)
    variables = {key: value for key, value in service.get("environment", {}).items() if value is not None}
    directory, log = "/work" if "/work" in mounts else "/", folder / f"{name}.log"
    container = Container(address, service["command"], variables, mounts, directory, folder / "hosts", log)
    container.start()
    try:
        if check := service.get("healthcheck"):
            wait_until(name, lambda: container.execute("sh", "-c", check["test"][1]).returncode == 0)
        yield container
    finally:
        container.kill()
        print(f"--- {name}\n{log.read_text()}")


def test_the_services_train_a_recipe_from_the_working_directory(tmp_path: Path) -> None:
    (tmp_path / "work").mkdir()
    (tmp_path / "work/mine.toml").write_text(RECIPE)
    variables = {"WORK": str(tmp_path / "work"), "RECIPE": "mine.toml"}
    found = services(variables, "compose.yaml")
    addresses = {name: new_address() for name in ["redis", "rollout-server", "worker", "env-host", "trainer"]}
    assert found.keys() == addresses.keys()
    (tmp_path / "hosts").write_text("".join(f"{address} {name}\n" for name, address in addresses.items()))
    with ExitStack() as stack:
        running = [
            stack.enter_context(started(name, found[name], at, tmp_path)) for name, at in addresses.items()
        ]
        wait_until("a service to end", lambda: any(each.process.poll() is not None for each in running))
        assert [each.process.poll() for each in running] == [None, None, None, None, 0]
    assert len((tmp_path / "runs/default/batches.jsonl").read_text().splitlines()) == 2
    assert len((tmp_path / "saved/groups.jsonl").read_text().splitlines()) >= 4


def test_model_replaces_the_recipes_for_both_roles() -> None:
    found = services({"MODEL": "a/b"}, "compose.yaml")
    assert all("--set=model.name=a/b" in found[name]["command"] for name in ["worker", "trainer"])


def test_the_guest_token_is_passed_on_only_if_there_is_one() -> None:
    for variables in [{}, {"ROLLCAGE_GUEST_TOKEN": "a-second-token-for-this-test"}]:
        found = services(variables, "compose.yaml")
        for name in ["rollout-server", "worker"]:
            assert found[name]["environment"]["ROLLCAGE_GUEST_TOKEN"] == variables.get("ROLLCAGE_GUEST_TOKEN")


def test_the_gpu_file_gives_the_worker_and_the_trainer_a_gpu_each() -> None:
    found = services({}, "compose.yaml", "compose.gpu.yaml")
    for name, gpu in [("worker", "0"), ("trainer", "1")]:
        (device,) = found[name]["deploy"]["resources"]["reservations"]["devices"]
        assert device["device_ids"] == [gpu] and found[name]["image"].endswith("-cuda")


def test_the_gpu_trainer_has_the_shared_and_locked_memory_that_nccl_needs() -> None:
    trainer = services({}, "compose.yaml", "compose.gpu.yaml")["trainer"]
    assert int(trainer["shm_size"]) == 1 << 30
    assert trainer["ulimits"] == {"memlock": -1, "stack": 8 << 20}

"""Seconds per step of multi-turn episodes in Rollcage, and the tokens that it computed for them.

usage: python agent_step.py ROLLCAGE MODEL f32|bf16 STEPS        (the last line printed is JSON)
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import episodes
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

HERE = Path(__file__).resolve().parent


def read_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_endless_model(model: str, folder: Path) -> None:
    """The same weights with no end token nor any special one, so that every reply has its full length."""
    wanted = ["config.json", "tokenizer.json", "model*.safetensors*"]
    source = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=wanted))
    folder.mkdir()
    for weights in source.glob("model*.safetensors*"):
        (folder / weights.name).symlink_to(weights.resolve())
    config = json.loads((source / "config.json").read_text())
    config.pop("eos_token_id", None)
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    for token in tokenizer["added_tokens"]:
        token["special"] = False
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": episodes.TEMPLATE}))


def recipe(steps: str) -> str:
    install = [str(HERE.parent / "scripts/python-tools"), "agents"]
    python = subprocess.check_output(install, text=True).strip() + "/python"
    return f"""
        model.name = "model"

        [train]
        steps = {steps}
        batch_size = {episodes.GROUP}
        max_staleness = 0
        micro_batch_tokens = {episodes.PASS_EPISODES * episodes.EPISODE_TOKENS}

        [envs.agent]
        function = {json.dumps(f"{HERE}/tool_agent.py:play")}
        python = {json.dumps(python)}
        train_dataset = "items.jsonl"
        group_size = {episodes.GROUP}
        train_max_tokens = {episodes.REPLY_TOKENS}
        rollout_temperature = 1.0
        data_path_to_save_groups = "groups.jsonl"
    """


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def tree_tokens(group: dict[str, Any]) -> int:
    """Each prefix that the episodes share counts once."""
    nodes: dict[tuple[int, int], int] = {}
    for episode in group["trajectories"]:
        if any(turn["branches_at"] is not None for turn in episode["turns"]):
            sys.exit("an episode branched, although its agent only adds to its history")
        node = 0
        for token in group["prompt"] + episode["tokens"]:
            node = nodes.setdefault((node, token), len(nodes) + 1)
    return len(nodes)


def main() -> None:
    rollcage, model, precision, steps = sys.argv[1:]
    items = episodes.items(AutoTokenizer.from_pretrained(model))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_endless_model(model, folder / "model")
        (folder / "items.jsonl").write_text("".join(f"{json.dumps(item)}\n" for item in items))
        (folder / "agent.toml").write_text(recipe(steps))
        address = free_address()
        os.environ.update(BENCH_METRICS_URL=f"http://{address}/metrics", BENCH_COUNTS=f"{folder}/counts")
        flags = ["--out", "run", "--http", address, "--precision", precision, "--set", "model.device=cpu"]
        subprocess.run([os.path.abspath(rollcage), "run", "agent.toml", *flags], cwd=folder, check=True)
        metrics = read_lines(folder / "run/metrics.jsonl")
        groups = read_lines(folder / "groups.jsonl")
        worker_tokens = max(read_lines(folder / "counts"))
    played = [(group["prompt"], episode) for group in groups for episode in group["trajectories"]]
    if len(played) != int(steps) * episodes.GROUP:
        sys.exit(f"{len(played)} episodes were kept in {steps} steps of {episodes.GROUP}")
    result = {
        "steps": [row["time/step_seconds"] for row in metrics],
        "episode_tokens": [len(prompt) + len(episode["tokens"]) for prompt, episode in played],
        "sampled_tokens": [sum(episode["mask"]) for _, episode in played],
        "tree_tokens": sum(map(tree_tokens, groups)),
        "worker_tokens": worker_tokens,
        "trainer_tokens": sum(row["tokens/packed"] for row in metrics),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()

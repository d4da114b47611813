"""Holds a trained judge against its untrained self and both rules of length: `judge.py RUN`.

Each judge is served, and so sees every pair in both orders, as it does when it is a reward.
"""

import hashlib
import json
import re
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path
from typing import Any

from controls import log, show, train, write_evaluation

TEST = Path("data/pairs/test.jsonl")
ANY_PORT = "127.0.0.1:0"


def address_of(worker: subprocess.Popen[str]) -> str:
    said = ""
    for line in worker.stderr or []:
        said += line
        if found := re.search(r"HTTP at (\S+)", line):
            return found[1]
    sys.exit(f"the worker failed:\n{said}")


def prefers_chosen(address: str, pair: Any) -> bool:
    """A tie counts as wrong."""
    question = {"prompt": pair["prompt"], "candidates": [pair["chosen"], pair["rejected"]]}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{address}/judge", json.dumps(question).encode(), headers)
    with urllib.request.urlopen(request) as answer:
        chosen, rejected = json.load(answer)["probabilities"]
    return bool(chosen > rejected)


def write_scores(is_right: list[bool], out: Path) -> Path:
    """The accuracy on all pairs, on each set and on each of its parts."""
    pairs = log(TEST)
    prompts = [pair["prompt"] for pair in pairs]
    parts = sorted({"LLMBar", *(pair["subset"] for pair in pairs)})
    scores: dict[str, list[float | None]] = {"percent_correct": list(map(float, is_right))}
    for part in parts:
        scores[f"percent_correct_{part}"] = [
            float(right) if pair["subset"].startswith(part) else None for pair, right in zip(pairs, is_right)
        ]
    record = {
        "environment": "pairs",
        "held_out": hashlib.sha256(TEST.read_bytes()).hexdigest(),
        "items": list(range(len(pairs))),
        "same_prompt": [[item, prompts.index(prompt)] for item, prompt in enumerate(prompts)],
        "scores": scores,
    }
    return write_evaluation(record, out)


def evaluate(run: Path, out: Path) -> Path:
    command = ["rollcage", "inference-worker", "--model", str(run), "--grpc", ANY_PORT, "--http", ANY_PORT]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as worker:
        try:
            address = address_of(worker)
            return write_scores([prefers_chosen(address, pair) for pair in log(TEST)], out)
        finally:
            worker.terminate()


def main() -> None:
    run = Path(sys.argv[1])
    trained = evaluate(run, run.with_name(f"{run.name}-scores"))
    is_longer = [len(pair["chosen"]) > len(pair["rejected"]) for pair in log(TEST)]
    is_shorter = [len(pair["chosen"]) < len(pair["rejected"]) for pair in log(TEST)]
    for rule, is_right in [("longer", is_longer), ("shorter", is_shorter)]:
        show(f"always the {rule}", write_scores(is_right, run.with_name(f"always-{rule}")), trained)
    with tempfile.TemporaryDirectory() as folder:
        untrained = train(str(run / "recipe.toml"), Path(folder, "untrained"), "train.steps=0")
        show("untrained", evaluate(untrained, run.with_name(f"{run.name}-untrained")), trained)


if __name__ == "__main__":
    main()

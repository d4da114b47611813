"""Runs Rollcage, and holds its evaluations against controls with `rollcage compare`."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any


def output(*command: object) -> list[Any]:
    """The lines of JSON that a command prints."""
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr}")
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"')]


def log(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def is_over(state: Path) -> bool:
    said = json.loads(state.read_text(encoding="utf-8"))
    return said["state"] == "finished" or "nothing learned" in said["why"]


def train(recipe: str, out: Path, *settings: str) -> Path:
    """A run that is over is not trained again. One that stops with nothing to learn keeps its last score."""
    state = out / "state.json"
    if not state.exists() or not is_over(state):
        flags = [word for setting in settings for word in ("--set", setting)]
        done = subprocess.run(
            ["rollcage", "run", recipe, "--out", out, *flags], capture_output=True, text=True
        )
        if not state.exists() or not is_over(state):
            sys.exit(f"{out} failed:\n{done.stderr}")
    return out


def total(run: Path, metric: str) -> float:
    return float(sum(row.get(metric, 0) for row in log(run / "metrics.jsonl")))


def write_evaluation(record: dict[str, Any], out: Path) -> Path:
    """Makes `out` a folder that `compare` reads."""
    out.mkdir(parents=True, exist_ok=True)
    (out / "scores.jsonl").write_text(json.dumps({**record, "step": 0}) + "\n")
    return out


def as_evaluation(is_right: list[bool], like: Path, out: Path) -> Path:
    """A rule's results on the held-out items of `like`."""
    record = log(like / "scores.jsonl")[-1]
    assert len(is_right) == len(record["items"])
    scores = {
        name: [None if value is None else float(right) for value, right in zip(values, is_right)]
        for name, values in record["scores"].items()
        if name.startswith("percent_correct")
    }
    return write_evaluation({**record, "scores": scores}, out)


def show(label: str, control: object, trained: Path) -> None:
    """Prints each accuracy of both, and the gain with its 95% interval."""
    [compared] = output("rollcage", "compare", control, trained, "--json")
    for name, it in compared["scores"].items():
        if name.startswith("percent_correct") and it["prompts"] > 1:
            low, high = (100 * end for end in it["interval"])
            print(
                f"{label:<24} {name:<36} {it['items']} items, {it['prompts']} prompts:"
                f" {it['a']:.1%} to {it['b']:.1%} ± {100 * it['b_error']:.1f},"
                f" {100 * it['difference']:+.1f} ({low:+.1f} to {high:+.1f})",
                flush=True,
            )

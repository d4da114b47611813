"""Compares scores and sampled tokens, with resting and without: `resting.py SEED...`."""

import sys
from pathlib import Path

from controls import log, output, show, total, train

RECIPE = str(Path(__file__).with_name("resting.toml"))
HELD_OUT = Path(__file__).resolve().parents[2] / "recipes/aiw.toml"


def evaluate(run: Path) -> Path:
    out = run.with_name(f"{run.name}-scores")
    output("rollcage", "eval", HELD_OUT, "--adapter", run, "--out", out)
    return out


def tokens_until_last_update(run: Path) -> float:
    """A run that has learned all its items samples a little more before it stops, which changes no score."""
    steps = [row for row in log(run / "metrics.jsonl") if "groups/trained" in row]
    last = max(row["step"] for row in steps if row["groups/trained"] > 0)
    return float(sum(row["tokens/completion"] for row in steps if row["step"] <= last))


def main() -> None:
    for seed in sys.argv[1:]:
        settings = [f"seed={seed}"]
        awake = train(RECIPE, Path(f"runs/resting/awake-{seed}"), *settings)
        settings.append("envs.reasoning_gym.max_rest_epochs=8")
        resting = train(RECIPE, Path(f"runs/resting/resting-{seed}"), *settings)
        show(f"seed {seed}, no resting", evaluate(awake), evaluate(resting))
        without, with_rests = map(tokens_until_last_update, [awake, resting])
        print(f"  sampled tokens until the last update: {without:.0f} without, {with_rests:.0f} with")
        for metric in ["tokens/completion", "tokens/prompt", "groups/trained", "time/step_seconds"]:
            print(f"  {metric}: {total(awake, metric):.0f} without, {total(resting, metric):.0f} with")


if __name__ == "__main__":
    main()

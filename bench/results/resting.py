"""Compares scores and sampled tokens, with resting and without: `resting.py SEED...`."""

import sys
from pathlib import Path

from controls import show, total, train

RECIPE = str(Path(__file__).with_name("resting.toml"))


def main() -> None:
    for seed in sys.argv[1:]:
        settings = [f"seed={seed}"]
        awake = train(RECIPE, Path(f"runs/resting/awake-{seed}"), *settings)
        settings.append("envs.reasoning_gym.max_rest_epochs=8")
        resting = train(RECIPE, Path(f"runs/resting/resting-{seed}"), *settings)
        show(f"seed {seed}, no resting", awake, resting)
        for metric in ["tokens/completion", "tokens/prompt", "groups/trained"]:
            print(f"  {metric}: {total(awake, metric):.0f} without, {total(resting, metric):.0f} with")


if __name__ == "__main__":
    main()

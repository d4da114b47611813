"""Holds a trained judge against its untrained self and both rules of length: `judge.py RUN`."""

import sys
from pathlib import Path

from controls import as_evaluation, log, output, show

RECIPE = str(Path(__file__).with_name("judge.toml"))
TEST = Path("data/pairs/test.jsonl")


def evaluate(out: Path, *flags: object) -> Path:
    if not (out / "scores.jsonl").exists():
        settings = ["--set", "envs.pairs.eval_split=", "--set", f"envs.pairs.eval_dataset={TEST}"]
        output("rollcage", "eval", RECIPE, "--out", out, *settings, *flags)
    return out


def main() -> None:
    trained = evaluate(Path("runs/judge-trained"), "--adapter", sys.argv[1])
    show("untrained", evaluate(Path("runs/judge-untrained")), trained)
    is_longer = [len(row["chosen"]) > len(row["rejected"]) for row in log(TEST)]
    is_shorter = [len(row["chosen"]) < len(row["rejected"]) for row in log(TEST)]
    for rule, is_right in [("longer", is_longer), ("shorter", is_shorter)]:
        show(f"always the {rule}", as_evaluation(is_right, trained, Path(f"runs/judge-{rule}")), trained)


if __name__ == "__main__":
    main()

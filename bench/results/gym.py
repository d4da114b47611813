"""Trains on a task of reasoning-gym, and holds each seed against three controls."""

import argparse
import json
import statistics
import tomllib
from pathlib import Path
from typing import Any

import reasoning_gym
from controls import as_evaluation, log, output, show, total, train

# TRL has this many times as long as Rollcage took.
PATIENCE = 3
# It computes the prompt again for each reply, so small groups give it the most steps in that time.
TRL_GROUP = 4
TRAINING_ITEMS = 2000


def items(options: dict[str, Any], run: Path) -> tuple[list[Any], list[Any]]:
    """Some to train on, and those that the run held out, in the form of `envctl preview`."""
    entries = reasoning_gym.create_dataset(options["task"], size=TRAINING_ITEMS, **options["config"])

    def shown(number: int) -> Any:
        system = {"role": "system", "content": options["custom_system_prompt"]}
        messages = [system, {"role": "user", "content": entries[number]["question"]}]
        item = {"answer": entries[number]["answer"]}
        return {"messages": messages, "reply_prefix": options["reply_prefix"], "item": item}

    samples = [row for row in log(run / "samples/eval.jsonl") if row["step"] == 0]
    held_out = [shown(int(row["dataset_item_id"])) for row in samples]
    asked = [item["messages"] for item in held_out]
    assert asked == [row["messages"][:-1] for row in samples]
    return [item for item in map(shown, range(TRAINING_ITEMS)) if item["messages"] not in asked], held_out


def against_trl(recipe: dict[str, Any], run: Path, python: str) -> None:
    file = run.with_name("items.json")
    file.write_text(json.dumps(items(recipe["envs"]["reasoning_gym"], run)))
    seconds = total(run, "time/step_seconds")
    print(f"Rollcage trained for {seconds:.0f} s")
    script = Path(__file__).resolve().parents[1] / "trl_learn.py"
    flags = [f"--group={TRL_GROUP}", f"--seconds={PATIENCE * seconds}"]
    print(f"TRL: {output(python, script, file, recipe['model']['name'], *flags)[-1]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", help="a file")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--trl", metavar="PYTHON", help="also run TRL, with a Python that has it")
    given = parser.parse_args()
    recipe = tomllib.loads(Path(given.recipe).read_text(encoding="utf-8"))
    folder = Path("runs", Path(given.recipe).stem)
    for seed in given.seeds:
        run = train(given.recipe, folder / f"seed-{seed}", f"seed={seed}")
        if given.trl and seed == given.seeds[0]:
            against_trl(recipe, run, given.trl)
        shuffled = train(
            given.recipe, folder / f"shuffled-{seed}", f"seed={seed}", "train.shuffle_rewards=true"
        )
        _, held_out = items(recipe["envs"]["reasoning_gym"], run)
        answers = [row["item"]["answer"] for row in held_out]
        is_commonest = [answer == statistics.mode(answers) for answer in answers]
        show(f"seed {seed}, untrained", f"{run}@0", run)
        show(f"seed {seed}, constant", as_evaluation(is_commonest, run, folder / "constant"), run)
        show(f"seed {seed}, shuffled", shuffled, run)


if __name__ == "__main__":
    main()

"""`train`: writes its arguments into the run's folder, and runs the program on them."""

import contextlib
import fcntl
import os
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from .binary import find_binary
from .data import DataSet, source_of
from .functions import import_path, references_to
from .llm import LLM
from .process import RollcageError, run_to_end
from .recipe import Recipe
from .run import Run

RewardFunction: TypeAlias = str | Callable[..., Any]
Outcome: TypeAlias = float | Mapping[str, Any]
Agent: TypeAlias = str | Callable[[dict[str, Any], LLM], Outcome | Awaitable[Outcome]]

TYPES_THAT_RUN_PYTHON = ("python", "agent", "reasoning_gym", "textarena", "verifiers")


@contextlib.contextmanager
def claimed_inputs(out: Path) -> Iterator[Path]:
    """So that a second call cannot replace the functions of a run that is going."""
    inputs = out / "inputs"
    inputs.mkdir(parents=True, exist_ok=True)
    with (inputs / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RollcageError(
                f"{out} is in use by another run; stop that one, or choose another `out`"
            ) from None
        except OSError:
            # Some network file systems have no locks.
            pass
        yield inputs


def environment_type(reward_funcs: object, agent: object, keys: Mapping[str, Any]) -> str | None:
    """None if all the environments are in `envs`."""
    if reward_funcs is not None and agent is not None:
        raise TypeError("give reward_funcs or agent, but not both: an agent returns its own reward")
    if keys.get("type") is not None:
        return str(keys["type"])
    if reward_funcs is not None:
        return "python"
    if agent is not None:
        return "agent"
    if not any(key.partition(".")[0] == "envs" for key in keys):
        raise TypeError('give reward_funcs, agent, or an environment\'s type such as type="math"')
    return None


def train(
    *,
    model: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str],
    train_dataset: DataSet | None = None,
    eval_dataset: DataSet | None = None,
    reward_funcs: RewardFunction | Sequence[RewardFunction] | None = None,
    agent: Agent | None = None,
    steps: int | None = None,
    flags: Sequence[str] = (),
    **keys: Any,
) -> Run:
    """Trains `model`, or resumes the run that is in `out`.

    `reward_funcs` are called as TRL calls them. In their place, `agent(item, llm)` plays an episode and
    returns its reward. Either runs in another process, on a copy of what it refers to.

    `keys` are a recipe's: a section as a dict, as in `lora={"rank": 8}`, or by itself a key of `[train]`,
    of `[optimizer]` or of the environment. `flags` go to `rollcage run`.

    An interrupt saves a checkpoint, and is then raised again. A failed run raises `RollcageError`.
    """
    if isinstance(flags, str):
        raise TypeError('flags is a list of words, such as ["--precision", "bf16"]')
    kind = environment_type(reward_funcs, agent, keys)
    binary = find_binary()
    recipe = Recipe(binary, kind or "python")
    recipe.set("model", model if isinstance(model, Mapping) else {"name": model})
    recipe.set("train.steps", steps)
    if kind in TYPES_THAT_RUN_PYTHON:
        keys.setdefault("python", sys.executable)
    for key, value in keys.items():
        recipe.set(key, value)

    folder = Path(out).expanduser().resolve()
    with claimed_inputs(folder) as inputs:
        for name, data in [("train_dataset", train_dataset), ("eval_dataset", eval_dataset)]:
            if data is not None:
                recipe.set(name, source_of(name, data, inputs))
        if agent is not None:
            recipe.set("function", references_to([agent], inputs)[0])
        if isinstance(reward_funcs, str) or callable(reward_funcs):
            reward_funcs = [reward_funcs]
        if reward_funcs is not None:
            recipe.set("reward_funcs", references_to(reward_funcs, inputs))
        written = inputs / "arguments.toml"
        written.write_text(recipe.text(), encoding="utf-8")
        command = [str(binary), "run", str(written), "--out", str(folder), *flags]
        run_to_end(command, {**os.environ, "PYTHONPATH": import_path()})
    return Run(folder)

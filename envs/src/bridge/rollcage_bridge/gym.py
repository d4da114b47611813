"""A task of reasoning-gym."""

import difflib
import functools
from typing import Any

from .channel import Channel, Refusal
from .library import confine, send_rows, wanted
from .rewards import Function, answer_requests


def open_dataset(channel: Channel) -> Any:
    confine(channel)
    import reasoning_gym
    from reasoning_gym.composite import DatasetSpec
    from reasoning_gym.factory import DATASETS

    task = channel.settings["task"]
    if task not in DATASETS:
        nearest = ", ".join(difflib.get_close_matches(task, DATASETS, n=5, cutoff=0))
        raise Refusal(f"reasoning-gym has no task `{task}`; the nearest are {nearest}")
    config = {"seed": 0, **channel.settings["config"], "size": wanted(channel)}
    try:
        if task == "composite":
            parts = config.get("datasets", [])
            config["datasets"] = [DatasetSpec(**{"weight": 1, "config": {}, **part}) for part in parts]
        return reasoning_gym.create_dataset(task, **config)
    except (TypeError, AssertionError, ValueError) as error:
        keys = ", ".join(key for key in DATASETS[task][1].__dataclass_fields__ if key != "size")
        raise Refusal(f"`config` does not suit {task}: {error}; its keys are {keys}") from None


def rows(channel: Channel) -> None:
    # Small tasks repeat their questions, and none may be both held out and trained on.
    by_question: dict[str, dict[str, Any]] = {}
    for index, entry in enumerate(open_dataset(channel)):
        row = {"id": index, "prompt": entry["question"], "answer": entry["answer"]}
        by_question.setdefault(" ".join(entry["question"].lower().split()), row)
    send_rows(channel, by_question.values())


def final_answer(reply: str, prefix: str) -> str:
    """What is in the last pair of answer tags, or else all that follows the thinking and the prefix."""
    reply = reply.rpartition("</think>")[2]
    if "<think>" in reply:
        return ""
    if "<answer>" not in reply:
        return reply.removeprefix(prefix.rpartition("</think>")[2]).partition("</answer>")[0].strip()
    return reply.rpartition("<answer>")[2].partition("</answer>")[0].strip()


def serve(channel: Channel) -> None:
    dataset = open_dataset(channel)
    prefix = channel.settings["reply_prefix"] or ""
    entry_at = functools.lru_cache(maxsize=64)(dataset.__getitem__)

    def score_one(reply: str, index: int) -> float:
        entry = entry_at(index)
        try:
            return float(dataset.score_answer(final_answer(reply, prefix), entry))
        except Exception:
            # Some tasks raise on an answer that they cannot parse. If the right one does, that is an error.
            dataset.score_answer(entry["answer"], entry)
            return 0.0

    def score(completions: list[str], id: list[int]) -> list[float]:
        return list(map(score_one, completions, id))

    answer_requests(channel, [Function("score", score)])

"""A reward function as TRL takes it. Each column of the data comes as a list, under its own name."""

from typing import Any


def reward(completions: list[Any], **columns: Any) -> list[float]:
    """Higher is better. This example pays for a short reply that finishes its sentence.

    A completion is a string where the prompt is one, and otherwise a list of messages.
    """
    replies = [it if isinstance(it, str) else it[-1]["content"] for it in completions]
    return [reply.strip().endswith(".") - len(reply.split()) / 20 for reply in replies]

"""Reinforcement-learning post-training for language models. `train` runs the `rollcage` program."""

from .llm import LLM
from .process import RollcageError
from .run import Run
from .training import train

__all__ = ["LLM", "RollcageError", "Run", "train"]

"""The tests need `rollcage` on PATH, `python/` on PYTHONPATH, and TEST_MODELS: see scripts/test."""

import os
from pathlib import Path
from typing import Any

import pytest


@pytest.fixture
def tiny(tmp_path: Path) -> dict[str, Any]:
    """The arguments of a run that takes a moment."""
    return {
        "model": str(Path(os.environ["TEST_MODELS"], "llama-tied")),
        "train_dataset": [{"prompt": f"Count to {number}.", "Target": number} for number in range(8)],
        "out": str(tmp_path / "run"),
        "steps": 2,
        "batch_size": 4,
        "group_size": 4,
        "max_staleness": 0,
        "train_max_tokens": 6,
        "eval_max_tokens": 6,
        "flags": ["--threads", "1"],
    }

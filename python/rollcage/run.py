"""Reads a run's folder."""

import json
import os
from pathlib import Path


class Run:
    """The run in `folder`, whether it has finished, was stopped or is still going."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).resolve()
        if not (self.folder / "run.json").is_file():
            raise FileNotFoundError(f"{self.folder} is not a run's folder")

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @property
    def adapter(self) -> Path:
        """The last checkpoint's weights: in PEFT's format, or if all were trained, for `export`."""
        whole = self.folder / "weights"
        return whole if whole.is_dir() else self.folder / "adapter"

    @property
    def metrics(self) -> list[dict[str, float]]:
        """A row for each step and each evaluation, in order. Each has its `step`."""
        path = self.folder / "metrics.jsonl"
        written = path.read_bytes() if path.exists() else b""
        # What follows the last line break is still being written.
        return [json.loads(line) for line in written.split(b"\n")[:-1]]

"""Builds a recipe from keyword arguments. The program checks it."""

import json
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# The keys of these sections may be given with no section.
BARE_SECTIONS = ("train", "optimizer")


def toml_of(value: Any) -> str:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return repr(value)
    if isinstance(value, str | os.PathLike):
        return json.dumps(os.fspath(value), ensure_ascii=False).replace("\x7f", "\\u007f")
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml_of, value))}]"
    if isinstance(value, Mapping):
        pairs = (
            f"{toml_of(str(key))} = {toml_of(inner)}" for key, inner in value.items() if inner is not None
        )
        return f"{{{', '.join(pairs)}}}"
    raise TypeError(f"a recipe cannot hold {value!r:.80}")


class Recipe:
    def __init__(self, binary: Path, environment: str) -> None:
        self.sections = json.loads(subprocess.check_output([binary, "schema"]))["properties"]
        self.environment = environment
        self.values: dict[tuple[str, ...], str] = {}

    def section_of(self, key: str) -> tuple[str, ...]:
        if key in self.sections:
            return ()
        for section in BARE_SECTIONS:
            if key in self.sections[section]["properties"]:
                return (section,)
        return ("envs", self.environment)

    def set(self, key: str, value: Any) -> None:
        """`key` may have dots. None leaves the default."""
        parts = key.split(".")
        self.put((*self.section_of(parts[0]), *parts), value)

    def put(self, path: tuple[str, ...], value: Any) -> None:
        if isinstance(value, Mapping) and value:
            for key, inner in value.items():
                self.put((*path, str(key)), inner)
        elif value is not None:
            if path in self.values:
                raise TypeError(f"`{'.'.join(path)}` is given twice")
            try:
                self.values[path] = toml_of(value)
            except TypeError as error:
                raise TypeError(f"`{'.'.join(path)}`: {error}") from None

    def text(self) -> str:
        # An empty table is written only if nothing else has put a key in it.
        sections = {path[:length] for path in self.values for length in range(len(path))}
        kept = {path: value for path, value in self.values.items() if value != "{}" or path not in sections}
        return "".join(f"{'.'.join(map(toml_of, path))} = {value}\n" for path, value in kept.items())

"""Carries the caller's functions to the interpreter that the run starts."""

import functools
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cloudpickle


def name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    return re.sub(r"\W", "", name, flags=re.ASCII) or "function"


def pickled(functions: dict[str, Callable[..., Any]]) -> bytes:
    try:
        return bytes(cloudpickle.dumps(functions))
    except Exception as error:
        names = " or ".join(f"`{name}`" for name in functions)
        advice = "make clients, locks and open files inside the function, or give it as FILE:NAME"
        raise TypeError(f"{names} cannot be sent to another process: {error}; {advice}") from error


def references_to(functions: Sequence[str | Callable[..., Any]], folder: Path) -> list[str]:
    """Each as a recipe names it. Those that are not yet names share one pickle, and so their globals."""
    # Not named by its content: a function's pickle differs between interpreters, so no run could resume.
    path = folder / "functions.pkl"
    by_name: dict[str, Callable[..., Any]] = {}
    references = []
    for function in functions:
        if isinstance(function, str):
            references.append(function)
            continue
        if not callable(function):
            raise TypeError(f'{function!r:.80} is neither a function nor a name such as "rewards.py:correct"')
        name = name_of(function)
        while name in by_name:
            name += "_"
        by_name[name] = function
        references.append(f"{path}:{name}")
    if by_name:
        path.write_bytes(pickled(by_name))
    return references


def import_path() -> str:
    """A PYTHONPATH with which a new interpreter finds what this one does.

    What it finds anyway is left out, since that would break any other Python that an agent starts.
    """
    ask = [sys.executable, "-I", "-c", "import json, sys; print(json.dumps(sys.path))"]
    usual = json.loads(subprocess.check_output(ask).splitlines()[-1])
    return os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry not in usual)

"""Finds the function that a recipe names."""

import ast
import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from .channel import Refusal


@functools.cache
def read_file(path: Path) -> object:
    if path.suffix == ".pkl":
        # A dictionary of functions, as `rollcage.train` writes it.
        return SimpleNamespace(**pickle.loads(path.read_bytes()))
    # As for a script, the files beside it can be imported.
    sys.path.insert(0, str(path.parent))
    imported = sys.modules.get(path.stem)
    if getattr(imported, "__file__", None) == str(path):
        return imported
    name = path.stem if imported is None else f"{path.stem}_{len(sys.modules)}"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def call_with_literals(factory: Callable[..., Any], written: str) -> Any:
    """For a name such as `get_penalty(ngram_size=3)`."""
    try:
        call = ast.parse(written, mode="eval").body
        if not isinstance(call, ast.Call):
            raise ValueError
        arguments = [ast.literal_eval(argument) for argument in call.args]
        keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError):
        raise Refusal(f"the arguments in `{written}` must be plain values, as in f(size=3)") from None
    return factory(*arguments, **keywords)


def load(location: dict[str, Any]) -> Callable[..., Any]:
    place, written = location["place"], location["name"]
    home = read_file(Path(place).resolve()) if location["is_file"] else importlib.import_module(place)
    name, bracket, _ = written.partition("(")
    try:
        found: Any = functools.reduce(getattr, name.split("."), home)
    except AttributeError:
        names = [name for name, value in vars(home).items() if inspect.isfunction(value)]
        others = f"; it has {', '.join(names[:20])}" if names else ""
        raise Refusal(f"{place} has no `{name}`{others}") from None
    if bracket and callable(found):
        found = call_with_literals(found, written)
    if not callable(found):
        raise Refusal(f"{place}:{written} is no function")
    function: Callable[..., Any] = found
    return function


def name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")

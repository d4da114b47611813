"""Run by an interpreter that has just read its `order`. It makes the modules in that importable."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

ORDER: dict[str, Any] = globals()["order"]


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> "ModuleSpec | None":
        if name not in ORDER["modules"]:
            return None
        return importlib.util.spec_from_loader(name, self, is_package="." not in name)

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(ORDER["modules"][module.__name__], f"<{module.__name__}>", "exec"), vars(module))


if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit("this is Python %d.%d; set `python` to 3.10 or later" % sys.version_info[:2])  # noqa: UP031
sys.meta_path.insert(0, Finder())
importlib.import_module("rollcage_bridge.channel").main(ORDER)

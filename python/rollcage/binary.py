"""Finds the `rollcage` program."""

import importlib.metadata
import shutil
from collections.abc import Iterator
from pathlib import Path

NAME = "rollcage"


def places() -> Iterator[Path]:
    """The wheel's own copy comes first, since PATH may have another version, or none."""
    installed_in = Path(__file__).parent.parent
    # Where `pip install --target` puts it, whatever its record says.
    yield installed_in / "bin" / NAME
    for distribution in importlib.metadata.distributions(name=NAME, path=[str(installed_in)]):
        yield from (Path(file.locate()) for file in distribution.files or [] if file.name == NAME)
    if on_path := shutil.which(NAME):
        yield Path(on_path)


def find_binary() -> Path:
    for place in places():
        if place.is_file():
            return place.resolve()
    raise FileNotFoundError(
        f"the `{NAME}` program is neither with this package nor on PATH; install the wheel"
    )

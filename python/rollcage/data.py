"""Writes a data set that is in memory as JSON Lines."""

import datetime
import decimal
import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeAlias


class Frame(Protocol):
    """A table of pandas, Polars, Arrow or `datasets`."""

    @property
    def shape(self) -> Any: ...


DataSet: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any]] | Frame


def rows_of(name: str, data: Any) -> Iterable[Any]:
    if isinstance(data, Mapping):
        raise TypeError(
            f"{name} is a mapping, with the keys {list(data)!r:.200}; give one split, or a list of rows"
        )
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        return list(data.to_dict("records"))
    for method in ("to_dicts", "to_pylist"):
        if hasattr(data, method):
            return list(getattr(data, method)())
    if not isinstance(data, Iterable):
        kinds = "a list of dicts, a datasets.Dataset, a data frame or a path"
        raise TypeError(f"{name} is a {type(data).__name__}; give {kinds}")
    return data


def plain(value: Any) -> Any:
    """In JSON's own types. A missing value is None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float) and not math.isinf(value):
        return None if math.isnan(value) else value
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(inner) for inner in value]
    if isinstance(value, datetime.date | datetime.time):
        # The missing time of pandas differs from itself.
        return value.isoformat() if value == value else None
    if isinstance(value, decimal.Decimal):
        return str(value)
    raise TypeError(f"JSON cannot hold {value!r:.80}")


def lines_of(name: str, data: DataSet) -> Iterator[bytes]:
    for index, row in enumerate(rows_of(name, data)):
        if not isinstance(row, Mapping):
            raise TypeError(f'{name}[{index}] is {row!r:.80}; a row is a dict, such as {{"prompt": "Hello"}}')
        cells = {}
        for column, value in row.items():
            try:
                cells[str(column)] = plain(value)
            except TypeError as error:
                raise TypeError(
                    f"{name}[{index}][{column!r}]: {error}; convert or drop that column"
                ) from None
        yield json.dumps(cells).encode() + b"\n"


def source_of(name: str, data: DataSet, folder: Path) -> str:
    """The recipe's value for `name`. A file is named by its content, so a run never resumes on other rows."""
    if isinstance(data, str | os.PathLike):
        return os.fspath(data)
    digest = hashlib.sha256()
    partial = folder / f"{name}.partial"
    try:
        with partial.open("wb") as file:
            for line in lines_of(name, data):
                digest.update(line)
                file.write(line)
        if partial.stat().st_size == 0:
            raise ValueError(f"{name} has no rows")
        return str(partial.replace(folder / f"{name}-{digest.hexdigest()[:16]}.jsonl"))
    finally:
        partial.unlink(missing_ok=True)

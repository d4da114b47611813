"""What is written for the program, and where that is found."""

import datetime
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

import datasets
import numpy
import pandas
import pytest
import rollcage
from rollcage.data import source_of
from rollcage.functions import import_path

ROWS: list[dict[str, Any]] = [
    {"prompt": [{"role": "user", "content": "é"}], "Answer": 2**60 + 1, "tests": [1, 2], "score": 0.1},
    {"prompt": [{"role": "user", "content": "b"}], "Answer": 2, "tests": [], "score": None},
]


def test_the_same_rows_are_the_same_file_whatever_holds_them(tmp_path: Path) -> None:
    table = datasets.Dataset.from_list(ROWS)
    holders = [
        ROWS,
        iter(ROWS),
        table,
        table.to_iterable_dataset(),
        table.to_pandas(),
        pandas.DataFrame(ROWS),
    ]
    (source,) = {source_of("rows", holder, tmp_path) for holder in [*holders, table.data.table]}
    assert [json.loads(line) for line in Path(source).read_text().splitlines()] == ROWS
    assert source_of("rows", table.select([1, 0]), tmp_path) != source
    assert source_of("rows", Path("data/a.csv"), tmp_path) == "data/a.csv"


def test_a_frames_own_types_become_plain(tmp_path: Path) -> None:
    columns = {"day": [datetime.datetime(2020, 1, 2), None], "count": pandas.array([1, None], dtype="Int64")}
    frame = pandas.DataFrame({**columns, "grid": [numpy.eye(1), {"n": numpy.int8(3)}]})
    written = Path(source_of("rows", frame, tmp_path)).read_text()
    assert [json.loads(line) for line in written.splitlines()] == [
        {"day": "2020-01-02T00:00:00", "count": 1, "grid": [[1.0]]},
        {"day": None, "count": None, "grid": {"n": 3}},
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "rows has no rows"),
        (7, "give a list of dicts"),
        (["Hello"], r"rows\[0\] is 'Hello'; a row is a dict"),
        ([{"a": 1}, {"a": b"\xff"}], r"rows\[1\]\['a'\]: JSON cannot hold"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), r"\['train'\]; give one split"),
    ],
)
def test_what_is_no_data_set_is_refused(data: Any, message: str, tmp_path: Path) -> None:
    with pytest.raises((TypeError, ValueError), match=message):
        source_of("rows", data, tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_import_path_has_the_callers_folders_and_not_the_interpreters(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    monkeypatch.syspath_prepend("")
    folders = import_path().split(os.pathsep)
    assert folders[0] == os.getcwd()
    assert not {sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")} & set(folders)


def test_the_wheels_binary_is_found_before_the_one_on_the_path(tmp_path: Path) -> None:
    packages = tmp_path / "lib/python3/site-packages"
    shutil.copytree(Path(rollcage.__file__).parent, packages / "rollcage")
    record = packages / "rollcage-0.1.0.dist-info/RECORD"
    binary = tmp_path / "bin/rollcage"
    for file, text in [(record, "../../../bin/rollcage,,\n"), (binary, "")]:
        file.parent.mkdir()
        file.write_text(text)
    command = [sys.executable, "-c", "from rollcage.binary import find_binary; print(find_binary())"]
    found = subprocess.check_output(command, env={**os.environ, "PYTHONPATH": str(packages)}, text=True)
    assert found.strip() == str(binary.resolve())

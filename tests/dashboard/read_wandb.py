"""Prints a line for each offline run that the wandb client left in out/wandb, in the order they began."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7
WHOLE, LAST_PART = 1, 4


def records(log: bytes) -> Iterator[Any]:
    """The file is a LevelDB log with a header of its own."""
    at, body = HEADER, b""
    while at + HEADER <= len(log):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", log, at)
        body += log[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if kind in (WHOLE, LAST_PART):
            yield Record.FromString(body)
            body = b""


def describe(log: Path) -> dict[str, Any]:
    run: dict[str, Any] = {"history": [], "tables": [], "axes": []}
    for record in records(log.read_bytes()):
        if record.HasField("run"):
            run |= {"name": record.run.display_name, "project": record.run.project}
            run |= {"tags": list(record.run.tags), "start": record.run.start_time.ToNanoseconds()}
            run["config"] = {item.key: json.loads(item.value_json) for item in record.run.config.update}
        if record.HasField("metric"):
            run["axes"].append([record.metric.glob_name, record.metric.step_metric])
        if record.HasField("exit"):
            run["exit"] = record.exit.exit_code
        if record.HasField("history"):
            row: dict[str, Any] = {}
            for item in record.history.item:
                (name, *inner), value = item.nested_key or [item.key], json.loads(item.value_json)
                if inner == ["path"]:
                    run["tables"].append(
                        {"name": name} | json.loads((log.parent / "files" / value).read_text())
                    )
                elif not inner and not name.startswith("_"):
                    # The client writes 1.0 as 1.
                    row[name] = value if name == "step" else float(value)
            run["history"].append(row)
    return run


for found in sorted(
    map(describe, Path("out/wandb").glob("offline-run-*/*.wandb")), key=lambda run: run["start"]
):
    print(json.dumps(found))

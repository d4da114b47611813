"""Hands a run to the official Weights & Biases client. Each line of input is one JSON object:

    {"begin": {"name": ..., "folder": ..., "config": ...}}
    {"metrics": {"step": ..., ...}, "table": {"name": ..., "columns": ..., "rows": ...} or null}

If it fails, its last line of output says why.
"""

import json
import os
import sys
from typing import Any

# The working directory may hold a folder named wandb, which is not the package.
sys.path = [entry for entry in sys.path if entry]


def mirror(wandb: Any) -> None:
    run = None
    for line in sys.stdin.buffer:
        message = json.loads(line)
        if begin := message.get("begin"):
            # A history cannot be cut back, so the copy starts again, under a new id.
            if run is not None:
                run.tags = (*(run.tags or ()), "superseded")
                run.finish()
            run = wandb.init(
                id=None if run is None else os.urandom(4).hex(),
                project=os.environ.get("WANDB_PROJECT", "rollcage"),
                name=os.environ.get("WANDB_NAME", begin["name"]),
                dir=os.environ.get("WANDB_DIR", begin["folder"]),
                config=begin["config"],
                # The load, the output and the code of this process are not the run's.
                settings=wandb.Settings(x_disable_stats=True, x_disable_meta=True, console="off"),
            )
            # A step and its evaluation are two rows, so the client's own count of rows will not do.
            run.define_metric("*", step_metric="step")
        elif run is not None:
            row, table = message["metrics"], message["table"]
            if table:
                row[table["name"]] = wandb.Table(columns=table["columns"], data=table["rows"])
            run.log(row)
    if run is not None:
        run.finish()


try:
    import wandb

    mirror(wandb)
except Exception as error:
    if isinstance(error, ModuleNotFoundError) and error.name == "wandb":
        print(f"{sys.executable} has no wandb; `pip install wandb`, or name another Python with --python")
    else:
        print("wandb:", " ".join(str(error).split()))
    sys.exit(1)

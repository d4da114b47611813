"""Prints the scalars that TensorBoard's reader finds in out/tensorboard, as {tag: [[step, value], ...]}.

It reads once, waits for the file `resumed`, and prints what it has after reading on, and then what a new
reader finds.
"""

import json
import time
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def report(reader: EventAccumulator) -> None:
    tags = reader.Reload().Tags()["scalars"]
    print(json.dumps({tag: [[event.step, event.value] for event in reader.Scalars(tag)] for tag in tags}))


watching = EventAccumulator("out/tensorboard")
print(f"has read to step {watching.Reload().Scalars('train/loss')[-1].step}", flush=True)
while not Path("resumed").exists():
    time.sleep(0.02)
report(watching)
report(EventAccumulator("out/tensorboard"))

"""A reward that holds its run still at the step that the file `allowed` names."""

import json
import sys
import time
import zlib
from pathlib import Path


def steps_done() -> int:
    return Path("out/batches.jsonl").read_text().count("\n")


for line in sys.stdin:
    case = json.loads(line)
    is_held_out = case["item"]["prompt"].startswith("held")
    while not is_held_out and steps_done() >= int(Path("allowed").read_text() or 0):
        time.sleep(0.02)
    if Path("broken").exists() and not is_held_out:
        print(json.dumps({"error": "the reward is broken"}), flush=True)
        continue
    # The gate rolls back at step 4, and keeps at step 8.
    reward = abs(steps_done() - 3) if is_held_out else zlib.crc32(case["completion"].encode()) % 100
    print(json.dumps({"reward": reward}), flush=True)

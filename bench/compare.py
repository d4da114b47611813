"""Runs Rollcage and TRL in turn on each workload, and prints the ratio of their step times.

usage: python compare.py ROLLCAGE [WORKLOAD]...
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any


def measure(*command: str) -> Any:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def describe(name: str, result: Any) -> str:
    steps = ", ".join(f"{seconds:.1f}" for seconds in result["steps"])
    peak = result["peak_memory_bytes"]
    memory = f", peak memory {peak / 1e9:.2f} GB" if peak else ""
    return f"  {name:9} {result['seconds_per_step']:6.1f} s a step (of {steps}){memory}"


def main() -> None:
    rollcage, *workloads = sys.argv[1:]
    for workload in workloads or ["judge", "reason"]:
        ours = measure(rollcage, "bench", workload, "--json")
        theirs = measure(sys.executable, str(Path(__file__).with_name("trl_step.py")), workload)
        ratio = theirs["seconds_per_step"] / ours["seconds_per_step"]
        print(f"{workload}: {ratio:.1f} times as fast")
        print(describe("Rollcage", ours), describe("TRL", theirs), sep="\n", flush=True)


if __name__ == "__main__":
    main()

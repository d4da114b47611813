"""Times `envctl score code` against bare Python runs of the same programs and tests, in turn.

usage: python sandbox.py ENVCTL [HUMANEVAL_JSONL]

Without a file it uses generated tasks with no imports, which is the hardest case for the ratio. The bare side
is the interpreter itself, not a version manager's shim. Installed packages can slow its start, which would
flatter the ratio, so it is also timed without them (`-S`). Linux only.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROUNDS = 3
GENERATED = 200


def function_task(n: int) -> dict[str, Any]:
    asserts = "".join(f"    assert candidate({x}) == {x + n}\n" for x in range(8))
    return {
        "prompt": f'def add(x):\n    """x plus {n}."""\n',
        "entry_point": "add",
        "canonical_solution": f"    return x + {n}\n",
        "test": f"def check(candidate):\n{asserts}",
    }


def compare(name: str, envctl: str, cases: list[tuple[dict[str, Any], str, str]]) -> None:
    """Each case is an item, its solution, and the whole program for a bare run."""
    where = ["python3", "-c", "import sys; print(sys.executable)"]
    python, cores = subprocess.check_output(where, text=True).strip(), os.sched_getaffinity(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        lines = [json.dumps({"item": item, "completion": solution}) + "\n" for item, solution, _ in cases]
        (folder / "cases.jsonl").write_text("".join(lines))
        for number, (_, _, program) in enumerate(cases):
            (folder / f"{number}.py").write_text(program)

        def bare(*flags: str) -> float:
            os.sched_setaffinity(0, {min(cores)})
            start = time.perf_counter()
            for number in range(len(cases)):
                program = folder / f"{number}.py"
                subprocess.run([python, *flags, program], input=b"1\n", capture_output=True, check=True)
            return time.perf_counter() - start

        def sandboxed(allowed: set[int]) -> float:
            os.sched_setaffinity(0, allowed)
            start = time.perf_counter()
            scores = subprocess.check_output([envctl, "score", "code", folder / "cases.jsonl"]).splitlines()
            seconds = time.perf_counter() - start
            if [json.loads(score)["reward"] for score in scores] != [1] * len(cases):
                sys.exit(f"{name}: a right solution failed")
            return seconds

        rounds = [(bare(), bare("-S"), sandboxed({min(cores)}), sandboxed(cores)) for _ in range(ROUNDS)]
    theirs, least, one, every = (1000 * statistics.median(times) / len(cases) for times in zip(*rounds))
    ratios = [ours / base for base, _, ours, _ in rounds]
    print(
        f"{name}, {len(cases)} checks: {one:.1f} ms each on one core, against {theirs:.1f} ms bare: "
        f"{one / theirs:.2f} times (rounds {min(ratios):.2f} to {max(ratios):.2f}); "
        f"{one / least:.2f} times `python3 -S`; "
        f"{one / every:.2f} times as fast on {len(cores)} cores",
        flush=True,
    )


def main() -> None:
    envctl, *files = sys.argv[1:]
    tasks = [json.loads(line) for file in files for line in Path(file).read_text().splitlines()]
    cases = []
    for task in tasks or map(function_task, range(GENERATED)):
        program = "{prompt}{canonical_solution}\n{test}\ncheck({entry_point})\n".format(**task)
        cases.append((task, task["canonical_solution"], program))
    compare("unit tests", envctl, cases)
    if not files:
        programs = [(n, f"print(int(input()) + {n})") for n in range(GENERATED)]
        pairs = [({"inputs": ["1\n"], "outputs": [str(n + 1)]}, text, text) for n, text in programs]
        compare("input and output", envctl, pairs)


if __name__ == "__main__":
    main()

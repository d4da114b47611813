"""Held-out scores from a sample log, by the textbook: `statistics_of.py LOG STEP_A STEP_B`."""

import json
import sys
from collections import defaultdict
from itertools import combinations
from math import sqrt
from pathlib import Path
from statistics import mean, stdev

from mpmath import betainc, findroot


def by_item(step):
    replies = defaultdict(list)
    for row in map(json.loads, Path(sys.argv[1]).read_text().splitlines()):
        if row["step"] == int(step):
            replies[row["group"]].append(row["correct"])
    return [replies[item] for item in sorted(replies)]


def scores(replies):
    passes = {f"pass@{k}": mean(map(any, combinations(replies, k))) for k in (1, 2, 4, len(replies))}
    return {"reward": 2 * mean(replies) - 1, "percent_correct": mean(replies), **passes}


def error(values):
    return stdev(values) / sqrt(len(values))


def student(freedom):
    """The value that |t| exceeds 5 times in 100."""

    def tails(t):
        return betainc(freedom / 2, 0.5, 0, freedom / (freedom + t * t), regularized=True)

    return float(findroot(lambda t: tails(t) - 0.05, 2))


before, after = ([scores(replies) for replies in by_item(step)] for step in sys.argv[2:])
answer = {}
for name in after[0]:
    b = [item[name] for item in after]
    changes = [new - old[name] for old, new in zip(before, b, strict=True)]
    reach = student(len(b) - 1) * error(changes)
    answer[name] = {
        "b": mean(b),
        "b_error": error(b),
        "interval": [mean(changes) - reach, mean(changes) + reach],
        "gained": [item for item, change in enumerate(changes) if change > 0],
        "lost": [item for item, change in enumerate(changes) if change < 0],
    }
print(json.dumps(answer))

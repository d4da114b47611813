"""Splits PandaLM's and LLMBar's pairs for a judge: `judge_pairs.py DATA`.

It writes DATA/pairs/train.jsonl and test.jsonl, from rows with `prompt`, `chosen` and `rejected`:

- DATA/pandalm/train.jsonl and test.jsonl, with no prompt in both.
  A prompt is `instruction`, a blank line and `input`.
- DATA/llmbar/gptinst.jsonl, natural.jsonl and neighbor.jsonl, with a `subset` too.
  A prompt is `input`. Half of their prompts are held out.
"""

import json
import random
import sys
from pathlib import Path

Row = dict[str, str]
# In characters. The few longer pairs cost the most. Every held-out pair is kept.
LONGEST_TRAINING_PAIR = 3200
LONGEST_OFF_TOPIC_SOURCE = 350


def read(paths: list[Path], subset: str) -> list[Row]:
    for path in paths:
        if not path.is_file():
            sys.exit(f"{path} is missing.\n\n{__doc__}")
    rows = [json.loads(line) for path in paths for line in path.read_text(encoding="utf-8").splitlines()]
    return [{**row, "subset": f"{subset}_{row['subset']}" if "subset" in row else subset} for row in rows]


def is_short(row: Row) -> bool:
    return len(row["prompt"] + row["chosen"] + row["rejected"]) <= LONGEST_TRAINING_PAIR


def off_topic(rows: list[Row]) -> list[Row]:
    """Easier pairs, whose wrong answer is the right one to another prompt."""
    brief = [row for row in rows if len(row["prompt"] + row["chosen"]) <= LONGEST_OFF_TOPIC_SOURCE]
    answers = list({row["prompt"]: row["chosen"] for row in brief}.items())
    random.Random(0).shuffle(answers)
    return [
        {"prompt": prompt, "chosen": chosen, "rejected": other, "subset": "off_topic"}
        for (prompt, chosen), (_, other) in zip(answers, answers[1:])
    ]


def main() -> None:
    data = Path(sys.argv[1])
    llmbar = read([data / f"llmbar/{name}.jsonl" for name in ["gptinst", "natural", "neighbor"]], "LLMBar")
    prompts = sorted({row["prompt"] for row in llmbar})
    held_out = set(random.Random(0).sample(prompts, len(prompts) // 2))
    training = read([data / "pandalm/train.jsonl"], "PandaLM")
    training += [row for row in llmbar if row["prompt"] not in held_out]
    training += off_topic(training)
    testing = read([data / "pandalm/test.jsonl"], "PandaLM")
    testing += [row for row in llmbar if row["prompt"] in held_out]
    (data / "pairs").mkdir(exist_ok=True)
    for name, rows in [("train", list(filter(is_short, training))), ("test", testing)]:
        (data / f"pairs/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()

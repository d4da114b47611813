"""The agent of `bench/run agent`. A small model calls no tool, so every reply is answered as if it had."""

import os
import re
import urllib.request
from typing import Any

import openai
from episodes import TURNS


def note_computed_tokens() -> None:
    """The worker's count ends with the run, so it is read here. The last episode reads the total."""
    with urllib.request.urlopen(os.environ["BENCH_METRICS_URL"]) as answer:
        (count,) = re.findall(r"^rollcage_worker_computed_tokens_total (\S+)$", answer.read().decode(), re.M)
    with open(os.environ["BENCH_COUNTS"], "a") as counts:
        counts.write(f"{count}\n")


def play(item: dict[str, Any], llm: Any) -> float:
    client = openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key)
    history = item["prompt"]
    for _ in range(TURNS):
        reply = client.chat.completions.create(model=llm.model, messages=history).choices[0].message
        history.append({"role": "assistant", "content": reply.content})
        history.append({"role": "tool", "tool_call_id": "call", "content": item["result"]})
    note_computed_tokens()
    # Not from `random`, which has one seed for a whole group.
    return os.urandom(1)[0] / 255

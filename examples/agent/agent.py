"""An agent with a shell of its own, whose files last from turn to turn. It is paid for making a file."""

import os
import subprocess
from typing import Any

import openai


def play(item: dict[str, Any], llm: Any) -> float:
    # Each episode has its own temporary folder, and the variables that lead `openai` to the policy.
    folder = os.environ["TMPDIR"]
    shell = ["rollcage", "sandbox", "--dir", folder, "--", "sh"]
    history: list[Any] = [{"role": "user", "content": f"Give a command to create the file {item['topic']}."}]
    for turn in range(3):
        reply = openai.chat.completions.create(model=llm.model, messages=history).choices[0].message
        ran = subprocess.run(shell, input=reply.content, capture_output=True, text=True, errors="replace")
        if item["topic"] in os.listdir(folder):
            return 1 - turn / 3
        history += [reply, {"role": "user", "content": f"{ran.stderr[:80]}Files: {os.listdir(folder)}"}]
    return 0.0

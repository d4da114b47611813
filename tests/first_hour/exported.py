"""Loads exports by running the code in their model cards, and prints their log-probabilities.

usage: python exported.py CASES.json

CASES.json lists {folder, messages, continuation}. Prints a line of {prompt, logprobs} for each.
"""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCard


def answer(case: dict[str, Any]) -> dict[str, Any]:
    names: dict[str, Any] = {}
    with contextlib.chdir(case["folder"]), contextlib.redirect_stdout(sys.stderr):
        card = ModelCard.load("README.md")
        exec(card.text.split("```python")[1].split("```")[0], names)
    tokenizer, model, continuation = names["tokenizer"], names["model"], case["continuation"]
    if card.data.library_name == "peft":
        # The base model loads in the precision that it is stored in, and Rollcage computes in float32.
        model = model.float()
    prompt = tokenizer.apply_chat_template(case["messages"], add_generation_prompt=True)["input_ids"]
    with torch.no_grad():
        rows = model(input_ids=torch.tensor([prompt + continuation])).logits[0, len(prompt) - 1 : -1]
    logprobs = rows.log_softmax(-1)[torch.arange(len(continuation)), continuation]
    return {"prompt": prompt, "logprobs": logprobs.tolist()}


for case in json.loads(Path(sys.argv[1]).read_text(encoding="utf-8")):
    print(json.dumps(answer(case)))

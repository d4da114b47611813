"""Prompt ids and log-probabilities from transformers, without and with a PEFT adapter.

usage: python peft_logprobs.py MODEL ADAPTER CASES.json

CASES.json lists {messages, reply_prefix, continuation}. Prints a list of {prompt, base, adapter}.
"""

import json
import sys
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

name, adapter, cases = sys.argv[1:]
# AutoTokenizer in transformers 5 leaves out the step of SmolLM2's tokenizer.json that splits off digits.
tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), adapter)


@torch.no_grad()
def logprobs(prompt, continuation):
    rows = model(input_ids=torch.tensor([prompt + continuation])).logits[0, len(prompt) - 1 : -1]
    return rows.log_softmax(-1)[torch.arange(len(continuation)), continuation].tolist()


def answer(case):
    text = tokenizer.apply_chat_template(case["messages"], tokenize=False, add_generation_prompt=True)
    prompt = tokenizer.encode(text + case["reply_prefix"], add_special_tokens=False)
    with model.disable_adapter():
        base = logprobs(prompt, case["continuation"])
    return {"prompt": prompt, "base": base, "adapter": logprobs(prompt, case["continuation"])}


print(json.dumps([answer(case) for case in json.loads(Path(cases).read_text(encoding="utf-8"))]))

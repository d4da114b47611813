"""Prompt ids and log-probabilities from transformers, without and with a PEFT adapter.

usage: python peft_logprobs.py MODEL ADAPTER CASES.json

CASES.json lists {messages, reply_prefix, continuation}. Prints a list of {prompt, base, adapter}.
With `-` for ADAPTER, as for a merged model, `adapter` is left out. Fails if the model or the adapter
lacks a tensor or has one too many.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from peft import PeftModel
from transformers import AutoConfig, PreTrainedTokenizerFast


def load(name):
    config = AutoConfig.from_pretrained(name)
    if hasattr(config, "quantization_config"):
        config.quantization_config["dequantize"] = True
    # AutoModelForCausalLM does not know every vision model, and unwraps some of the others.
    model, report = getattr(transformers, config.architectures[0]).from_pretrained(
        name, config=config, dtype=torch.float32, output_loading_info=True)
    if any(report.values()):
        sys.exit(f"{name} does not load completely: {report}")
    return model


name, adapter, cases = sys.argv[1:]
# AutoTokenizer in transformers 5 leaves out the step of SmolLM2's tokenizer.json that splits off digits.
tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
model = load(name)
if adapter != "-":
    model = PeftModel.from_pretrained(model, adapter, strict_adapter_check="error")


@torch.no_grad()
def logprobs(prompt, continuation):
    rows = model(input_ids=torch.tensor([prompt + continuation])).logits[0, len(prompt) - 1 : -1]
    return rows.log_softmax(-1)[torch.arange(len(continuation)), continuation].tolist()


def answer(case):
    text = tokenizer.apply_chat_template(case["messages"], tokenize=False, add_generation_prompt=True)
    prompt = tokenizer.encode(text + case["reply_prefix"], add_special_tokens=False)
    if adapter == "-":
        return {"prompt": prompt, "base": logprobs(prompt, case["continuation"])}
    with model.disable_adapter():
        base = logprobs(prompt, case["continuation"])
    return {"prompt": prompt, "base": base, "adapter": logprobs(prompt, case["continuation"])}


print(json.dumps([answer(case) for case in json.loads(Path(cases).read_text(encoding="utf-8"))]))

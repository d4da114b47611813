"""Prompt ids and log-probabilities from transformers, without and with a PEFT adapter.

usage: python peft_logprobs.py (MODEL ADAPTER CASES.json)...

CASES.json lists {messages, reply_prefix, continuation}. Prints a line for each model, with a list of
{prompt, base, adapter, likeliest}. With `-` for ADAPTER, as for a merged model, `adapter` is left out.
Fails if the model or the adapter lacks a tensor or has one too many.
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


@torch.no_grad()
def score(model, prompt, continuation):
    """The log-probability of each token, and the likeliest token in its place."""
    rows = model(input_ids=torch.tensor([prompt + continuation])).logits[0, len(prompt) - 1 : -1]
    logprobs = rows.log_softmax(-1)[torch.arange(len(continuation)), continuation]
    return logprobs.tolist(), rows.argmax(-1).tolist()


def answer(model, tokenizer, case):
    text = tokenizer.apply_chat_template(case["messages"], tokenize=False, add_generation_prompt=True)
    prompt = tokenizer.encode(text + case["reply_prefix"], add_special_tokens=False)
    logprobs, likeliest = score(model, prompt, case["continuation"])
    if not isinstance(model, PeftModel):
        return {"prompt": prompt, "base": logprobs, "likeliest": likeliest}
    with model.disable_adapter():
        base, _ = score(model, prompt, case["continuation"])
    return {"prompt": prompt, "base": base, "adapter": logprobs, "likeliest": likeliest}


for name, adapter, cases in zip(*[iter(sys.argv[1:])] * 3):
    # AutoTokenizer in transformers 5 leaves out the step of SmolLM2's tokenizer.json that splits off digits.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
    model = load(name)
    if adapter != "-":
        model = PeftModel.from_pretrained(model, adapter, strict_adapter_check="error")
    cases = json.loads(Path(cases).read_text(encoding="utf-8"))
    print(json.dumps([answer(model, tokenizer, case) for case in cases]))

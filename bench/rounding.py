"""What a merged export loses when a server rounds its weights to 16 bits.

usage: python rounding.py BASE MERGED SAMPLES

SAMPLES is a run's samples/eval.jsonl. Only the weights are rounded; the arithmetic stays in float32.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

CONVERSATIONS = 16


def main() -> None:
    base_name, merged_name, samples = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(merged_name)
    rows = Path(samples).read_text(encoding="utf-8").splitlines()[-CONVERSATIONS:]
    turns = [json.loads(row)["messages"] for row in rows]
    chats = [tokenizer.apply_chat_template(each, return_tensors="pt")["input_ids"] for each in turns]
    model = AutoModelForCausalLM.from_pretrained(base_name, dtype=torch.float32)
    base = {name: value.clone() for name, value in model.state_dict().items()}
    merged = AutoModelForCausalLM.from_pretrained(merged_name, dtype=torch.float32).state_dict()

    def logprobs(weights: dict[str, torch.Tensor]) -> torch.Tensor:
        model.load_state_dict(weights)
        each = (model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None]) for ids in chats)
        return torch.cat(list(each))

    def distance(a: dict[str, torch.Tensor], b: dict[str, torch.Tensor]) -> float:
        return float(torch.stack([(a[name] - b[name]).norm() for name in a]).norm())

    trained = logprobs(merged)
    moved = (trained - logprobs(base)).abs().mean()
    print(f"training moved a token's log-probability by {moved:.4f} on average")
    for dtype in (torch.float16, torch.bfloat16):
        rounded = {name: value.to(dtype).float() for name, value in merged.items()}
        lost = distance(rounded, merged) / distance(merged, base)
        errors = (logprobs(rounded) - trained).abs()
        print(f"{dtype}: the weights are off by {lost:.1%} of the update")
        print(f"{dtype}: log-probabilities are off by {errors.mean():.4f}, and at most {errors.max():.3f}")


with torch.no_grad():
    main()

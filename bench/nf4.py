"""Held-out loss with `model.quantize = "nf4"`, against the published NF4 method in PyTorch.

usage: python nf4.py ROLLCAGE MODEL ROWS.jsonl

Each row has a `prompt` and a `completion`, and the loss is that of the completions. The published
method is QLoRA's at its most exact: blocks of 64, each with its largest magnitude in f32.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BLOCK = 64
# The rows are scored in this many parts, whose spread gives the standard errors.
PARTS = 8
# The share of the normal distribution that lies below the last level.
OUTERMOST = 0.9677083

Rows = list[dict[str, str]]


def levels() -> torch.Tensor:
    """Eight quantiles above zero, seven below, and zero."""
    normal = torch.distributions.Normal(0.0, 1.0)
    above = normal.icdf(torch.linspace(OUTERMOST, 0.5, 9)[:-1])
    below = -normal.icdf(torch.linspace(OUTERMOST, 0.5, 8)[:-1])
    return torch.cat([below, torch.zeros(1), above.flip(0)]) / above[0]


def rounded(weight: torch.Tensor) -> torch.Tensor:
    table = levels()
    blocks = weight.reshape(-1, BLOCK)
    scales = blocks.abs().amax(1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    codes = torch.bucketize(blocks / scales, (table[1:] + table[:-1]) / 2)
    return (table[codes] * scales).reshape(weight.shape)


def in_pytorch(model: Any, tokenizer: Any, rows: Rows) -> float:
    losses = []
    for row in rows:
        question = [{"role": "user", "content": row["prompt"]}]
        opening = tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
        prompt = tokenizer.encode(opening, add_special_tokens=False)
        reply = [*tokenizer.encode(row["completion"], add_special_tokens=False), tokenizer.eos_token_id]
        logits = model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(reply), reduction="none"))
    return float(torch.cat(losses).mean())


def in_rollcage(rollcage: str, name: str, quantize: str, rows: Rows) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.json").write_text(json.dumps(rows))
        Path(folder, "recipe.toml").write_text(
            f'model = {{ name = {json.dumps(name)}, device = "cpu", quantize = "{quantize}" }}\n'
            f'envs.sft.eval_dataset = "{folder}/rows.json"\n'
        )
        command = [rollcage, "eval", f"{folder}/recipe.toml", "--out", f"{folder}/out"]
        subprocess.run(command, check=True, capture_output=True)
        return float(json.loads(Path(folder, "out/metrics.jsonl").read_text())["eval/loss"])


def main() -> None:
    rollcage, name, path = sys.argv[1:]
    rows = [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]
    parts = [rows[start::PARTS] for start in range(PARTS)]
    losses = {how: [in_rollcage(rollcage, name, how, part) for part in parts] for how in ("none", "nf4")}

    torch.set_grad_enabled(False)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    unrounded = in_pytorch(model, tokenizer, parts[0])
    if abs(unrounded - losses["none"][0]) > 1e-4:
        sys.exit(f"the two sides score other tokens: {losses['none'][0]} against PyTorch's {unrounded}")
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.copy_(rounded(module.weight))
    losses["published"] = [in_pytorch(model, tokenizer, part) for part in parts]

    for method, own in losses.items():
        print(f"{method:10} {statistics.mean(own):.4f}")
    for method, other in [("nf4", "none"), ("published", "none"), ("nf4", "published")]:
        gaps = [a - b for a, b in zip(losses[method], losses[other], strict=True)]
        error = statistics.stdev(gaps) / PARTS**0.5
        print(f"{method} less {other}: {statistics.mean(gaps):+.4f} ± {error:.4f}")


if __name__ == "__main__":
    main()

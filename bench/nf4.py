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

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BLOCK = 64
# The share of the normal distribution that lies below the last level.
OUTERMOST = 0.9677083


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


def published(name: str, rows: list[dict[str, str]]) -> dict[str, tuple[float, int]]:
    """By prompt: the mean loss of the completion's tokens, and their number."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.copy_(rounded(module.weight))
    losses = {}
    for row in rows:
        question = [{"role": "user", "content": row["prompt"]}]
        opening = tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
        prompt = tokenizer.encode(opening, add_special_tokens=False)
        reply = [*tokenizer.encode(row["completion"], add_special_tokens=False), tokenizer.eos_token_id]
        logits = model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0]
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(reply))
        losses[row["prompt"]] = (float(loss), len(reply))
    return losses


def ours(rollcage: str, name: str, path: str, quantize: str) -> list[float]:
    """The mean loss of each row, in order."""
    with tempfile.TemporaryDirectory() as folder:
        recipe = Path(folder, "recipe.toml")
        recipe.write_text(
            f'model = {{ name = {json.dumps(name)}, device = "cpu", quantize = "{quantize}" }}\n'
            f"envs.sft.eval_dataset = {json.dumps(str(Path(path).resolve()))}\n"
        )
        subprocess.run([rollcage, "eval", recipe, "--out", f"{folder}/out"], check=True)
        lines = Path(folder, "out/samples/eval.jsonl").read_text(encoding="utf-8").splitlines()
    return [-sample["score"] for sample in sorted(map(json.loads, lines), key=lambda it: it["group"])]


def main() -> None:
    rollcage, name, path = sys.argv[1:]
    rows = [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]
    losses = {"unrounded": ours(rollcage, name, path, "none"), "nf4": ours(rollcage, name, path, "nf4")}
    with torch.no_grad():
        theirs = published(name, rows)
    losses["published"] = [theirs[row["prompt"]][0] for row in rows]
    print(f"{len(rows)} rows, {sum(tokens for _, tokens in theirs.values())} tokens; mean loss of a row:")
    for method, own in losses.items():
        print(f"  {method:10} {statistics.mean(own):.4f}")
    for method, other in [("nf4", "unrounded"), ("published", "unrounded"), ("nf4", "published")]:
        gaps = [a - b for a, b in zip(losses[method], losses[other], strict=True)]
        error = statistics.stdev(gaps) / len(gaps) ** 0.5
        print(f"  {method} less {other}: {statistics.mean(gaps):+.4f} ± {error:.4f}")


if __name__ == "__main__":
    main()

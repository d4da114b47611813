"""The workload of a `rollcage bench --shape ... --json` report, in plain PyTorch with transformers and PEFT.

usage: python torch_step.py REPORT        (the last line printed is JSON)

It takes the shape, the sizes, the device and the number of steps from the report. Weights are random.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM


def logprobs(model: Any, tokens: torch.Tensor, scored: int) -> torch.Tensor:
    """Of the last `scored` tokens of each row."""
    logits = model(input_ids=tokens[:, :-1], logits_to_keep=scored, use_cache=False).logits
    losses = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), tokens[:, -scored:].flatten(), reduction="none"
    )
    return -losses.view(-1, scored)


def grpo_loss(model: Any, report: Any) -> Callable[[], torch.Tensor]:
    groups = report["groups"]
    size, new = groups["group_size"], groups["train_max_tokens"]
    shape = [report["batch_size"] // size, groups["prompt_words"]]

    def loss() -> torch.Tensor:
        prompts = torch.randint(model.config.vocab_size, shape, device=model.device).repeat_interleave(
            size, 0
        )
        model.eval()
        tokens = model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=True,
            top_k=0,
            min_new_tokens=new,
            max_new_tokens=new,
            pad_token_id=0,
        )
        model.train()
        rewards = torch.rand(shape[0], size, device=model.device)
        advantages = (rewards - rewards.mean(1, keepdim=True)).view(-1, 1)
        return -(advantages * logprobs(model, tokens, new)).mean()

    return loss


def long_loss(model: Any, report: Any) -> Callable[[], torch.Tensor]:
    length = report["trained_tokens"]
    tokens = torch.randint(model.config.vocab_size, [1, length + 1], device=model.device)
    if report["recompute"]:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model.train()
    return lambda: -logprobs(model, tokens, length).mean()


def main() -> None:
    report = json.loads(Path(sys.argv[1]).read_text())
    is_cuda = report["device"].startswith("cuda")
    dtype = torch.bfloat16 if report["precision"] == "bf16" else torch.float32
    with torch.device(report["device"] if is_cuda else "cpu") as device:
        base = AutoModelForCausalLM.from_config(AutoConfig.for_model(**report["config"]), dtype=dtype)
    rank = report["lora_rank"]
    model = get_peft_model(base, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
    loss = (long_loss if report["workload"] == "long" else grpo_loss)(model, report)
    steps = []
    for _ in report["steps"]:
        start = time.perf_counter()
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            value = loss()
        value.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        # Reading it waits for the device.
        assert norm.isfinite().item()
        steps.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated(device) if is_cuda else None
    result = {"device": str(device), "seconds_per_step": min(steps[1:]), "peak_memory_bytes": peak}
    print(json.dumps({**result, "steps": steps}))


if __name__ == "__main__":
    main()

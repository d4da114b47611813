"""Seconds per GRPO step in TRL, on the CPU, for a workload of `rollcage bench`.

usage: python trl_step.py judge|reason MODEL f32|bf16 STEPS lora|full        (the last line printed is JSON)
"""

import ctypes
import json
import random
import resource
import sys
import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
# prompts per step, group size, prompt tokens, completion tokens
WORKLOADS = {"judge": (2, 16, 384, 16), "reason": (2, 8, 64, 128)}
WORDS = [f" {word}" for word in "the of and to in is that for it with as was on be by".split()]
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


class Clock(TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.stamps: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.stamps.append(time.time())

    on_step_end = on_train_begin


def keep_freed_memory() -> None:
    """As Rollcage does: page faults can double PyTorch's step in a virtual machine."""
    if sys.platform == "linux":
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)


def lora() -> LoraConfig:
    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")


def shared_settings(folder: str, precision: str) -> dict[str, Any]:
    """What `GRPOConfig` has in every benchmark."""
    return {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": precision == "bf16",
        "gradient_checkpointing": False,
        "beta": 0.0,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    }


def main() -> None:
    keep_freed_memory()
    workload, model, precision, count, tuning = sys.argv[1:]
    per_step, group, prompt_tokens, new_tokens = WORKLOADS[workload]
    rng = random.Random(0)
    prompts = ["".join(rng.choices(WORDS, k=prompt_tokens)) for _ in range(16)]
    tokenizer = AutoTokenizer.from_pretrained(model)
    assert {len(tokenizer.encode(prompt)) for prompt in prompts} == {prompt_tokens}
    clock = Clock()
    # Weights that are trained stay in f32 on both sides.
    dtype = DTYPES[precision] if tuning == "lora" else torch.float32
    with tempfile.TemporaryDirectory() as folder:
        GRPOTrainer(
            model=AutoModelForCausalLM.from_pretrained(model, dtype=dtype),
            reward_funcs=lambda completions, **_: [rng.random() for _ in completions],
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            peft_config=lora() if tuning == "lora" else None,
            callbacks=[clock],
            args=GRPOConfig(
                **shared_settings(folder, precision),
                num_generations=group,
                per_device_train_batch_size=4,
                gradient_accumulation_steps=per_step * group // 4,
                max_completion_length=new_tokens,
                generation_kwargs={"min_new_tokens": new_tokens},
                max_steps=int(count),
            ),
        ).train()
    steps = [end - start for start, end in zip(clock.stamps, clock.stamps[1:])]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps({"steps": steps, "peak_memory_bytes": peak}))


if __name__ == "__main__":
    main()

"""Trains the quick start's judge in TRL until it is accurate enough, or out of time.

usage: python trl_learn.py ITEMS MODEL f32|bf16 ACCURACY SECONDS        (the last line printed is JSON)

ITEMS holds `envctl preview`'s training items and its held-out ones. As in the quick start, a reply is
one of four letters, and time spent on evaluation does not count. TRL computes the prompt again for each
reply, so it gets groups of 16, which cost it a quarter as much as the quick start's 64.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl_step import DTYPES, keep_freed_memory, lora, shared_settings

LETTERS = "ABCD"
PROMPTS, GROUP, STEPS_PER_EVAL = 4, 16, 5


class Watch(TrainerCallback):  # type: ignore[misc]
    def __init__(self, tokenizer: Any, held_out: list[dict[str, str]], goal: float, limit: float) -> None:
        self.tokenizer, self.held_out, self.goal, self.limit = tokenizer, held_out, goal, limit
        self.result = {"seconds": 0.0, "steps": 0, "accuracy": 0.0}

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.resumed = time.time()

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self.result["seconds"] += time.time() - self.resumed
        self.result["steps"] = state.global_step
        is_late = self.result["seconds"] > self.limit
        if is_late or state.global_step % STEPS_PER_EVAL == 0:
            right = [self.verdict(model, item["prompt"]) == item["answer"] for item in self.held_out]
            self.result["accuracy"] = sum(right) / len(right)
            control.should_training_stop = is_late or self.result["accuracy"] >= self.goal
        self.resumed = time.time()

    def verdict(self, model: Any, prompt: str) -> str:
        with torch.no_grad():
            logits = model(**self.tokenizer(prompt, return_tensors="pt"), logits_to_keep=1).logits[0, -1]
        return LETTERS[int(logits[self.tokenizer.convert_tokens_to_ids(list(LETTERS))].argmax())]


def reward(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    return [1.0 if given == right else -1.0 for given, right in zip(completions, answer)]


def main() -> None:
    keep_freed_memory()
    items, name, precision, goal, limit = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(name)

    def question(row: Any) -> dict[str, str]:
        prompt = tokenizer.apply_chat_template(row["messages"], tokenize=False, add_generation_prompt=True)
        return {"prompt": prompt + row["reply_prefix"], "answer": row["item"]["answer"]}

    training, held_out = ([question(row) for row in part] for part in json.loads(Path(items).read_text()))
    assert {item["answer"] for item in held_out} == set(LETTERS)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=DTYPES[precision])
    # On the head, so that the loss and the entropy see the same four choices as the sampler.
    banned = torch.full([model.config.vocab_size], -1e4, dtype=model.dtype)
    banned[tokenizer.convert_tokens_to_ids(list(LETTERS))] = 0.0
    model.lm_head.bias = torch.nn.Parameter(banned, requires_grad=False)
    watch = Watch(tokenizer, held_out, float(goal), float(limit))
    with tempfile.TemporaryDirectory() as folder:
        GRPOTrainer(
            model=model,
            reward_funcs=reward,
            train_dataset=Dataset.from_list(training),
            peft_config=lora(),
            callbacks=[watch],
            args=GRPOConfig(
                **shared_settings(folder, precision),
                learning_rate=3e-4,
                lr_scheduler_type="constant",
                scale_rewards="none",
                entropy_coef=0.3,
                shuffle_dataset=False,
                num_generations=GROUP,
                per_device_train_batch_size=GROUP,
                gradient_accumulation_steps=PROMPTS,
                max_completion_length=1,
                max_steps=10_000,
            ),
        ).train()
    print(json.dumps(watch.result))


if __name__ == "__main__":
    main()

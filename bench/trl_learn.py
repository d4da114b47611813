"""Trains one-token answers in TRL until they are accurate enough, or it is out of time.

The last line printed is JSON. Time spent on evaluation does not count.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl_step import DTYPES, keep_freed_memory, lora, shared_settings

PROMPTS, STEPS_PER_EVAL = 4, 5
# As the quick start has them.
FOR_A_JUDGE = {"scale_rewards": "none", "entropy_coef": 0.3}


class Watch(TrainerCallback):  # type: ignore[misc]
    def __init__(
        self, tokenizer: Any, held_out: list[dict[str, str]], goal: float | None, limit: float
    ) -> None:
        self.tokenizer, self.held_out, self.goal, self.limit = tokenizer, held_out, goal, limit
        self.result = {"seconds": 0.0, "steps": 0, "accuracy": 0.0}

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.resumed = time.time()

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self.result["seconds"] += time.time() - self.resumed
        self.result["steps"] = state.global_step
        is_late = self.result["seconds"] > self.limit
        if is_late or (self.goal and state.global_step % STEPS_PER_EVAL == 0):
            right = [self.verdict(model, item["prompt"]) == item["answer"] for item in self.held_out]
            self.result["accuracy"] = sum(right) / len(right)
            control.should_training_stop = is_late or self.result["accuracy"] >= (self.goal or 1)
        self.resumed = time.time()

    def verdict(self, model: Any, prompt: str) -> str:
        with torch.no_grad():
            logits = model(**self.tokenizer(prompt, return_tensors="pt"), logits_to_keep=1).logits[0, -1]
        return str(self.tokenizer.decode(logits.argmax())).strip()


def reward(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    return [1.0 if given.strip() == right else -1.0 for given, right in zip(completions, answer)]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("items", type=Path, help="`envctl preview`'s training items, and its held-out ones")
    parser.add_argument("model")
    parser.add_argument("--precision", choices=DTYPES, default="f32")
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--accuracy", type=float, help="stop at this; without it, only the end is tested")
    parser.add_argument("--group", type=int, default=16)
    parser.add_argument("--letters", help="train a judge, whose reply is one of these")
    return parser.parse_args()


def main() -> None:
    keep_freed_memory()
    given = arguments()
    tokenizer = AutoTokenizer.from_pretrained(given.model)

    def question(row: Any) -> dict[str, str]:
        prompt = tokenizer.apply_chat_template(row["messages"], tokenize=False, add_generation_prompt=True)
        return {"prompt": prompt + row["reply_prefix"], "answer": row["item"]["answer"]}

    training, held_out = ([question(row) for row in part] for part in json.loads(given.items.read_text()))
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=DTYPES[given.precision])
    if given.letters:
        assert {item["answer"] for item in held_out} == set(given.letters)
        # On the head, so that the loss and the entropy see the same choices as the sampler.
        banned = torch.full([model.config.vocab_size], -1e4, dtype=model.dtype)
        banned[tokenizer.convert_tokens_to_ids(list(given.letters))] = 0.0
        model.lm_head.bias = torch.nn.Parameter(banned, requires_grad=False)
    watch = Watch(tokenizer, held_out, given.accuracy, given.seconds)
    with tempfile.TemporaryDirectory() as folder:
        GRPOTrainer(
            model=model,
            reward_funcs=reward,
            train_dataset=Dataset.from_list(training),
            peft_config=lora(),
            callbacks=[watch],
            args=GRPOConfig(
                **shared_settings(folder, given.precision),
                **(FOR_A_JUDGE if given.letters else {}),
                learning_rate=3e-4,
                lr_scheduler_type="constant",
                shuffle_dataset=False,
                num_generations=given.group,
                per_device_train_batch_size=given.group,
                gradient_accumulation_steps=PROMPTS,
                max_completion_length=1,
                max_steps=10_000,
            ),
        ).train()
    print(json.dumps(watch.result))


if __name__ == "__main__":
    main()

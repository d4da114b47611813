"""Seconds per step of multi-turn episodes in TRL, on the CPU, through its own loop of tool calls.

usage: python trl_agent_step.py MODEL f32|bf16 STEPS        (the last line printed is JSON)
"""

import json
import random
import sys
import tempfile
from typing import Any

import episodes
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen3_template
from trl.trainer import grpo_trainer
from trl_step import DTYPES, Clock, keep_freed_memory, lora, shared_settings


class CountingTrainer(GRPOTrainer):  # type: ignore[misc]
    """Notes each episode's size, as the loss gets it."""

    episode_tokens: list[int] = []
    sampled_tokens: list[int] = []

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        self.episode_tokens += (inputs["prompt_mask"].sum(1) + inputs["completion_mask"].sum(1)).tolist()
        self.sampled_tokens += (inputs["completion_mask"] * inputs["tool_mask"]).sum(1).tolist()
        return super().compute_loss(model, inputs, *args, **kwargs)


def always_a_call(tokenizer: Any, ids: list[int], **_: Any) -> dict[str, Any]:
    """A small model calls no tool, so every reply is read as if it had."""
    call = {"type": "function", "function": {"name": "look", "arguments": {}}}
    return {"role": "assistant", "content": tokenizer.decode(ids), "tool_calls": [call]}


def main() -> None:
    keep_freed_memory()
    model, precision, count = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(model)
    items = episodes.items(tokenizer)
    tokenizer.chat_template = episodes.TEMPLATE
    # TRL wants one, although nothing is parsed by it.
    tokenizer.response_template = qwen3_template
    grpo_trainer.parse_response = always_a_call

    def look() -> str:
        """Gives the same words every time."""
        return str(items[0]["result"])

    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        trainer = CountingTrainer(
            model=AutoModelForCausalLM.from_pretrained(model, dtype=DTYPES[precision]),
            processing_class=tokenizer,
            tools=[look],
            reward_funcs=lambda completions, **_: [random.random() for _ in completions],
            train_dataset=Dataset.from_list(items),
            peft_config=lora(),
            callbacks=[clock],
            args=GRPOConfig(
                **shared_settings(folder, precision),
                num_generations=episodes.GROUP,
                per_device_train_batch_size=episodes.PASS_EPISODES,
                gradient_accumulation_steps=episodes.GROUP // episodes.PASS_EPISODES,
                max_tool_calling_iterations=episodes.TURNS - 1,
                max_completion_length=episodes.EPISODE_TOKENS,
                generation_kwargs=dict.fromkeys(["min_new_tokens", "max_new_tokens"], episodes.REPLY_TOKENS),
                max_steps=int(count),
            ),
        )
        trainer.train()
    steps = [end - start for start, end in zip(clock.stamps, clock.stamps[1:])]
    sizes = {"episode_tokens": trainer.episode_tokens, "sampled_tokens": trainer.sampled_tokens}
    print(json.dumps({"steps": steps, **sizes}))


if __name__ == "__main__":
    main()

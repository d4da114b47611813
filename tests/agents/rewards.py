"""Reward functions as users write them for TRL."""

import asyncio


def text_of(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]


def by_group(prompts, completions, **_):
    print("a function may print")
    lengths = [len(text_of(completion).encode()) for completion in completions]
    rivals = [[length for length, other in zip(lengths, prompts) if other == prompt] for prompt in prompts]
    return [length / max(own) for length, own in zip(lengths, rivals)]


def partly(completions, Level, **_):
    return [None if len(text_of(it).encode()) % 2 else level for it, level in zip(completions, Level)]


def by_ids(completion_ids, log_extra, **_):
    log_extra("ids", completion_ids)
    return [sum(ids) % 7 for ids in completion_ids]


async def slowly(prompts, completions, **_):
    await asyncio.sleep(0.01)
    return [len(str(prompt)) + len(str(completion)) for prompt, completion in zip(prompts, completions)]

"""The episodes of `bench/run agent`, which both sides play."""

import random
from typing import Any

TURNS = 8
GROUP = 8
PROMPT_TOKENS = 128
REPLY_TOKENS = 16
# Like the prompt, a result counts with the template's own tokens.
RESULT_TOKENS = 16
EPISODE_TOKENS = PROMPT_TOKENS + TURNS * REPLY_TOKENS + (TURNS - 1) * RESULT_TOKENS
# In one backward pass.
PASS_EPISODES = 4

# TRL takes only a template that shows tool calls. This one has no control token, because the two sides
# differ in whether a reply that was cut short gets an end token, and in how one inside a reply is kept.
TEMPLATE = (
    "{% for message in messages %}{{ '\\n' + message.role + ':' + message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\nassistant:' }}{% endif %}"
)
WORDS = [f" {word}" for word in "the of and to in is that for it with as was on be by a".split()]


def message_text(tokenizer: Any, role: str, tokens: int, rng: random.Random) -> str:
    """Random words that make a message of just so many tokens, with the opening of the next reply."""

    def length(text: str) -> int:
        return len(tokenizer.encode(f"\n{role}:{text}\nassistant:", add_special_tokens=False))

    text = ""
    while length(text) < tokens:
        word = rng.choice(WORDS)
        text += word if length(text + word) <= tokens else "."
    return text


def items(tokenizer: Any) -> list[dict[str, Any]]:
    """Each has a `prompt`, and the `result` that its tool always gives."""
    rng = random.Random(0)
    result = message_text(tokenizer, "tool", RESULT_TOKENS, rng)
    prompts = [message_text(tokenizer, "user", PROMPT_TOKENS, rng) for _ in range(64)]
    return [{"prompt": [{"role": "user", "content": prompt}], "result": result} for prompt in prompts]

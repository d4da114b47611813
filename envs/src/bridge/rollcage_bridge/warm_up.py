"""Does once, before any fork, the slow things that the first OpenAI client of a process does."""

import contextlib
import gc
import ssl
import sys
from typing import Any

CALL = {"id": "", "type": "function", "function": {"name": "", "arguments": ""}}
MESSAGE = {"role": "assistant", "content": "", "tool_calls": [CALL]}
USAGE = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
ANSWER = {"choices": [{"index": 0, "message": MESSAGE, "delta": MESSAGE}], "usage": USAGE}


def warm_up_openai() -> None:
    import httpx
    import openai

    # Reading the trusted certificates is most of the cost of a client. Each fork has its own copy of
    # what is read here, and hands it out once.
    create = ssl.create_default_context
    spare: dict[str, ssl.SSLContext] = {}

    def keep(*args: Any, **kwargs: Any) -> ssl.SSLContext:
        return spare.setdefault(repr((args, kwargs)), create(*args, **kwargs))

    def hand_out(*args: Any, **kwargs: Any) -> ssl.SSLContext:
        return spare.pop(repr((args, kwargs)), None) or create(*args, **kwargs)

    ssl.create_default_context = keep
    try:
        openai.OpenAI(api_key="none").close()
    finally:
        ssl.create_default_context = hand_out

    # Its types are built at their first use. This request goes nowhere.
    transport = httpx.MockTransport(lambda _: httpx.Response(200, json=ANSWER))
    client = openai.OpenAI(api_key="none", http_client=httpx.Client(transport=transport))
    tool = {"type": "function", "function": {"name": "", "parameters": {}}}
    client.chat.completions.create(model="", messages=[MESSAGE], tools=[tool]).choices[0].message.model_dump()


def warm_up() -> None:
    if "openai" in sys.modules:
        # Another version may be built otherwise. Its episodes only start more slowly.
        with contextlib.suppress(Exception):
            warm_up_openai()
    # A collection in a fork would otherwise copy every page.
    gc.freeze()

"""The user's agent: a function, or a program in any language."""

import asyncio
import contextlib
import gc
import inspect
import io
import json
import os
import random
import signal
import sys
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import IO, Any

from .channel import Channel, Refusal, describe, encode
from .episodes import serve_episodes
from .loading import load
from .rewards import as_number
from .warm_up import warm_up

RULE = 'a number, or {"reward": 1.0, "metrics": {...}}'


@dataclass(frozen=True)
class LLM:
    base_url: str
    api_key: str
    model: str
    # The same weights, but what they write is not trained on. For an opponent.
    unrecorded_model: str
    # The weights before training, for a judge or a simulated user.
    untrained_model: str
    # The same for all the episodes of a group.
    seed: int
    is_training: bool


def number_in(value: Any) -> float | None:
    try:
        return as_number(value)
    except (TypeError, ValueError):
        return None


def result_of(returned: Any, verb: str) -> dict[str, Any]:
    """Metrics that are no numbers are left out."""
    whole = returned if isinstance(returned, dict) else {"reward": returned}
    reward, given = number_in(whole.get("reward")), whole.get("metrics") or {}
    if reward is None or not isinstance(given, dict):
        raise Refusal(f"the agent {verb} {returned!r:.200}; it must give {RULE}")
    metrics = {str(name): number_in(value) for name, value in given.items()}
    return {"reward": reward, "metrics": {name: it for name, it in metrics.items() if it is not None}}


def flush(files: list[IO[Any]]) -> None:
    for file in files:
        with contextlib.suppress(OSError, ValueError):
            file.flush()


def enter(request: dict[str, Any]) -> LLM:
    """Points this episode's process, and all that it starts, at its endpoint."""
    llm = LLM(**request["llm"])
    os.environ.update(
        OPENAI_BASE_URL=llm.base_url,
        OPENAI_API_BASE=llm.base_url,
        OPENAI_API_KEY=llm.api_key,
        OPENAI_MODEL=llm.model,
    )
    direct = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"]))
    os.environ.update(no_proxy=direct, NO_PROXY=direct)
    return llm


def serve_function(channel: Channel, play: Callable[[dict[str, Any], LLM], Any]) -> None:
    async def awaited(value: Awaitable[Any]) -> Any:
        return await value

    def start(request: dict[str, Any], answers: int) -> None:
        llm = enter(request)
        # A group's episodes then meet the same luck, and differ only by what the policy does.
        random.seed(llm.seed)
        if "numpy" in sys.modules:
            sys.modules["numpy"].random.seed(llm.seed)
        try:
            returned = play(json.loads(request["item"]), llm)
            if inspect.isawaitable(returned):
                returned = asyncio.run(awaited(returned))
            answer = result_of(returned, "returned")
        except BaseException as error:
            answer = {"error": describe(error)}
        flush(files)
        os.write(answers, encode(answer))

    def read(line: str) -> dict[str, Any]:
        try:
            answer: dict[str, Any] = json.loads(line)
        except ValueError:
            raise Refusal("the agent ended its process without returning a reward") from None
        if "error" in answer:
            raise Refusal(answer["error"])
        return answer

    # A fork ends without closing the files that were opened on import, such as a log.
    files = [it for it in gc.get_objects() if type(it) in (io.TextIOWrapper, io.BufferedWriter)]
    flush(files)
    warm_up()
    serve_episodes(channel, start, read)


def serve_command(channel: Channel, words: list[str]) -> None:
    def start(request: dict[str, Any], answers: int) -> None:
        os.environ["ROLLCAGE_EPISODE_SEED"] = str(enter(request).seed)
        item = tempfile.TemporaryFile()
        item.write(request["item"].encode() + b"\n")
        item.seek(0)
        os.dup2(item.fileno(), 0)
        os.dup2(answers, 1)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execvp(words[0], words)

    def read(line: str) -> dict[str, Any]:
        printed: Any = line
        with contextlib.suppress(ValueError):
            printed = json.loads(line) if line[:1].isalpha() or line.startswith("{") else float(line)
        return result_of(printed, "printed, as its last line,")

    serve_episodes(channel, start, read)


def serve(channel: Channel) -> None:
    if "command" in channel.settings:
        serve_command(channel, channel.settings["command"])
        return
    # A client that is made on import must not send the policy's prompts to OpenAI, with the user's key.
    os.environ["OPENAI_BASE_URL"] = channel.settings["base_url"]
    serve_function(channel, load(channel.settings["function"]))

"""Calls reward functions as TRL's GRPOTrainer does, a group at a time.

Plain functions run on the main thread, where their alarms work. Those that are `async` run side by
side on another.
"""

import asyncio
import copy
import inspect
import json
import math
import os
import queue
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from .channel import Channel, Refusal, describe
from .loading import load, name_of

NOT_COLUMNS = ("prompt", "completion", "completion_ids")


def as_number(value: Any) -> float | None:
    """None for None and NaN. It takes NumPy's and PyTorch's numbers too, but no text."""
    if value is None:
        return None
    if isinstance(value, str | bytes):
        raise TypeError
    number = float(value)
    if math.isinf(number):
        raise ValueError
    return None if math.isnan(number) else number


class Function:
    def __init__(self, name: str, call: Callable[..., Any]) -> None:
        self.name = name
        self.call = call
        parameters = inspect.signature(call).parameters.values()
        self.takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        named = [it for it in parameters if it.kind not in (it.VAR_KEYWORD, it.VAR_POSITIONAL)]
        self.accepted = {parameter.name for parameter in named}
        self.required = [parameter.name for parameter in named if parameter.default is parameter.empty]

    def __call__(self, arguments: dict[str, Any]) -> Any:
        for name in self.required:
            if name not in arguments:
                raise Refusal(f"`{self.name}` needs `{name}`, but it is given only {', '.join(arguments)}")
        return self.call(**{k: v for k, v in arguments.items() if self.takes_any or k in self.accepted})

    def checked(self, returned: Any, count: int) -> list[float | None]:
        try:
            if isinstance(returned, dict):
                raise TypeError
            rewards = [as_number(value) for value in returned]
        except (TypeError, ValueError):
            rule = "return a list with a finite number or None for each completion"
            raise Refusal(f"`{self.name}` returned {returned!r:.200}; {rule}") from None
        if len(rewards) != count:
            raise Refusal(f"`{self.name}` returned {len(rewards)} rewards for {count} completions")
        return rewards


class Group:
    """One call's arguments, and what the functions have logged."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.count = len(request["completions"])
        self.metrics: dict[str, list[float]] = {}
        self.extra: dict[str, list[Any]] = {}
        columns = {name: value for name, value in request["row"].items() if name not in NOT_COLUMNS}
        self.arguments = {
            **{name: self.for_each(value) for name, value in columns.items()},
            "prompts": self.for_each(request["prompt"]),
            "completions": request["completions"],
            "completion_ids": request["completion_ids"],
            "trainer_state": SimpleNamespace(global_step=request["step"], max_steps=request["last_step"]),
            "log_metric": self.log_metric,
            "log_extra": self.log_extra,
        }

    def for_each(self, value: Any) -> list[Any]:
        return [copy.deepcopy(value) for _ in range(self.count)]

    def log_metric(self, name: str, value: Any) -> None:
        if math.isfinite(value):
            self.metrics.setdefault(str(name), []).append(float(value))

    def log_extra(self, column: str, values: Any) -> None:
        text = json.dumps(list(values), default=str)
        self.extra[str(column)] = json.loads(text, parse_constant=lambda _: None)


async def finish(channel: Channel, call: int, group: Group, returned: dict[Function, Any]) -> None:
    async def awaited(function: Function, value: Any) -> list[float | None]:
        return function.checked(await value if inspect.isawaitable(value) else value, group.count)

    try:
        rewards = await asyncio.gather(*(awaited(*pair) for pair in returned.items()))
        result = {
            "functions": [{"name": it.name, "rewards": own} for it, own in zip(returned, rewards)],
            "metrics": {name: sum(values) / len(values) for name, values in group.metrics.items()},
            "extra": group.extra,
        }
        channel.send(call, result=result)
    except Exception as error:
        channel.send(call, error=describe(error))


def read_requests(channel: Channel, requests: "queue.Queue[dict[str, Any]]", unwanted: set[int]) -> None:
    for line in channel.requests:
        request = json.loads(line)
        if "cancel" in request:
            unwanted.add(request["id"])
        else:
            requests.put(request)
    # The host has gone, and the main thread may be stuck.
    os._exit(0)


def answer_requests(channel: Channel, functions: list[Function]) -> None:
    requests: queue.Queue[dict[str, Any]] = queue.Queue()
    unwanted: set[int] = set()
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    threading.Thread(target=read_requests, args=(channel, requests, unwanted), daemon=True).start()
    channel.ready()
    while True:
        request = requests.get()
        call = request["id"]
        if call in unwanted:
            unwanted.remove(call)
            continue
        channel.send(call)
        group = Group(request)
        try:
            returned = {function: function(group.arguments) for function in functions}
        except (Exception, SystemExit) as error:
            channel.send(call, error=describe(error))
        else:
            asyncio.run_coroutine_threadsafe(finish(channel, call, group, returned), loop)


def serve(channel: Channel) -> None:
    functions: list[Function] = []
    for number, location in enumerate(channel.settings["functions"], 1):
        call = load(location)
        name = name_of(call)
        is_taken = any(other.name == name for other in functions)
        functions.append(Function(f"{name}_{number}" if is_taken else name, call))
    answer_requests(channel, functions)

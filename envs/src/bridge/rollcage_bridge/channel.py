"""The lines of JSON between this process and the host, and how a failure is put into words."""

import importlib
import json
import os
import sys
import threading
import traceback
from typing import Any

# The call that stands for this process's own start.
START = 0


class Refusal(Exception):
    """A fault whose message says all that there is to say."""


def describe(error: BaseException) -> str:
    """One line, with the place in the user's code. The whole traceback goes to standard error."""
    if isinstance(error, Refusal):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    frames[:] = [frame for frame in frames if not frame.filename.startswith("<")]
    last_lines = traceback.format_exception_only(error)
    sys.stderr.write("".join(["Traceback (most recent call last):\n", *frames.format(), *last_lines]))
    summary = f"{type(error).__name__}: {error}"[:1000].replace("\n", " ")
    if isinstance(error, ModuleNotFoundError):
        summary += f"; install it in {sys.executable}, or set `python` to another interpreter"
    own = [frame for frame in frames if "/lib/python" not in frame.filename] or frames
    return f"{summary} ({own[-1].filename}, line {own[-1].lineno}, in {own[-1].name})" if own else summary


def encode(message: object) -> bytes:
    text = json.dumps(message, default=str, ensure_ascii=False, allow_nan=False)
    return text.encode(errors="replace") + b"\n"


class Channel:
    """Takes standard input and output for itself, so that nothing that the user's code prints gets in."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self.requests = os.fdopen(os.dup(0), "rb")
        self.answers = os.fdopen(os.dup(1), "wb")
        self.lock = threading.Lock()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def send(self, call: int, **news: object) -> None:
        """With no `result` or `error`, it says that the call has started."""
        line = encode({"id": call, **news})
        with self.lock:
            self.answers.write(line)
            self.answers.flush()

    def ready(self) -> None:
        self.send(START, result=True)


def main(order: dict[str, Any]) -> None:
    channel = Channel(order["settings"])
    # So that the user's code finds `rollcage sandbox`, however this Rollcage was started.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), os.path.dirname(order["rollcage"])])
    sys.argv[:] = ["rollcage"]
    try:
        module = importlib.import_module(f"rollcage_bridge.{order['module']}")
        getattr(module, order["function"])(channel)
    except BrokenPipeError:
        pass
    except BaseException as error:
        channel.send(START, error=describe(error))
    # A thread of the user's must not keep the process alive.
    os._exit(0)

"""Runs the program in the foreground: shows what it prints, and never leaves it running."""

import signal
import subprocess
import sys
from collections import deque
from collections.abc import Mapping, Sequence

# The first signal saves a checkpoint, and the second quits at once.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGTERM, signal.SIGKILL)
# Its input ends when this interpreter does, even if that is killed, as a notebook's is on a restart.
WATCHDOG = 'read -r line; kill -TERM "$0"'


class RollcageError(RuntimeError):
    """The run was refused or has failed. The message is the program's own."""


class Output:
    """Goes through `sys.stdout`, because a notebook's cell does not show a child's own streams."""

    def __init__(self, child: "subprocess.Popen[str]") -> None:
        self.child = child
        self.last_lines: deque[str] = deque(maxlen=50)
        self.is_shown = True

    def relay_to_end(self) -> None:
        for line in self.child.stdout or []:
            self.last_lines.append(line.rstrip())
            if self.is_shown:
                self.show(line)
        self.child.wait()

    def show(self, line: str) -> None:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        try:
            print(line.encode(encoding, "replace").decode(encoding), end="", flush=True)
        except BrokenPipeError:
            self.is_shown = False

    def failure(self) -> str:
        status = self.child.returncode
        if status < 0:
            hint = ", as happens when memory runs out" if status == -signal.SIGKILL else ""
            return f"rollcage was ended by {signal.Signals(-status).name}{hint}"
        for line in reversed(self.last_lines):
            if line.startswith("error: "):
                return line.removeprefix("error: ")
        return "\n".join([f"rollcage ended with status {status}", *list(self.last_lines)[-5:]])


def stop(output: Output) -> None:
    """Each further interrupt asks less politely."""
    for number in STOP_SIGNALS:
        try:
            output.child.send_signal(number)
            output.relay_to_end()
            return
        except KeyboardInterrupt:
            continue


def run_to_end(command: Sequence[str], environment: Mapping[str, str]) -> None:
    # In a session of its own, or it would get Ctrl-C from the terminal and again from us, and not save.
    child = subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    )
    output = Output(child)
    watch = ["/bin/sh", "-c", WATCHDOG, str(child.pid)]
    with child, subprocess.Popen(watch, stdin=subprocess.PIPE, start_new_session=True) as watchdog:
        try:
            output.relay_to_end()
        except BaseException:
            stop(output)
            raise
        finally:
            watchdog.kill()
    if child.returncode != 0:
        raise RollcageError(output.failure())

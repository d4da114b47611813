"""Runs each episode in a fork of this process, so imports are paid for once and a crash ends only one."""

import json
import os
import resource
import selectors
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from . import family
from .channel import Channel, Refusal, describe

# Of what an episode prints, only the end is kept.
KEPT_BYTES = 1 << 16

# Runs in the fork, with the request and the file descriptor for its answer.
Start = Callable[[dict[str, Any], int], None]
# Gives the result, from the last line of the answer.
Read = Callable[[str], dict[str, Any]]


@dataclass
class Pipe:
    descriptor: int
    is_relayed: bool
    tail: bytes = b""

    def read(self) -> bool:
        """Whether there may be more."""
        try:
            data = os.read(self.descriptor, KEPT_BYTES)
        except BlockingIOError:
            return False
        if self.is_relayed:
            sys.stderr.buffer.write(data)
        self.tail = (self.tail + data)[-KEPT_BYTES:]
        return bool(data)

    def last_line(self) -> str:
        return self.tail.strip().rpartition(b"\n")[2].decode("utf-8-sig", errors="replace").strip()


@dataclass
class Episode:
    call: int
    pipes: list[Pipe]
    # Its temporary files go here, since one that is killed cannot remove them.
    folder: str = field(default_factory=lambda: tempfile.mkdtemp(prefix="episode-"))

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def ending(status: int) -> str:
    return f"was ended by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"


class Server:
    def __init__(self, channel: Channel, start: Start, read: Read) -> None:
        self.channel = channel
        self.start = start
        self.read = read
        self.episodes: dict[int, Episode] = {}
        self.unread = b""
        self.is_wanted = True
        # The user's own, from the import.
        self.helpers = family.children()
        self.selector = selectors.PollSelector()
        self.signals, self.signal_writer = os.pipe()

    def run(self) -> None:
        os.set_blocking(self.signal_writer, False)
        signal.set_wakeup_fd(self.signal_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "is_wanted", False))
        family.adopt_orphans()
        self.selector.register(self.channel.requests, selectors.EVENT_READ)
        self.selector.register(self.signals, selectors.EVENT_READ)
        self.channel.ready()
        try:
            while self.is_wanted:
                self.attend({key.fd: key.data for key, _ in self.selector.select()})
        finally:
            for process in self.episodes:
                family.kill(process)
            family.end_strays(set())
            for episode in self.episodes.values():
                episode.clear()

    def attend(self, readable: dict[int, Pipe | None]) -> None:
        for pipe in readable.values():
            if pipe and not pipe.read():
                self.selector.unregister(pipe.descriptor)
        if self.signals in readable:
            os.read(self.signals, KEPT_BYTES)
            self.reap()
        if self.channel.requests.fileno() in readable:
            self.take_requests()

    def take_requests(self) -> None:
        data = os.read(self.channel.requests.fileno(), 1 << 20)
        self.is_wanted &= bool(data)
        *lines, self.unread = (self.unread + data).split(b"\n")
        for request in map(json.loads, lines):
            if "cancel" in request:
                for process, episode in self.episodes.items():
                    if episode.call == request["id"]:
                        family.kill(process)
                continue
            try:
                self.begin(request)
            except OSError as error:
                why = f"cannot start an episode: {error}; lower max_episodes"
                self.channel.send(request["id"], error=why)

    def begin(self, request: dict[str, Any]) -> None:
        answers, answer_writer = os.pipe()
        errors, error_writer = os.pipe()
        episode = Episode(request["id"], [Pipe(answers, is_relayed=False), Pipe(errors, is_relayed=True)])
        try:
            process = os.fork()
            if process == 0:
                self.become(episode, request, answer_writer, error_writer)
        finally:
            os.close(answer_writer)
            os.close(error_writer)
        self.episodes[process] = episode
        for pipe in episode.pipes:
            os.set_blocking(pipe.descriptor, False)
            self.selector.register(pipe.descriptor, selectors.EVENT_READ, pipe)
        self.channel.send(episode.call)

    def become(self, episode: Episode, request: dict[str, Any], answers: int, errors: int) -> NoReturn:
        try:
            family.become_episode()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            pipes = [pipe.descriptor for other in (episode, *self.episodes.values()) for pipe in other.pipes]
            for descriptor in (*pipes, self.signals, self.signal_writer):
                os.close(descriptor)
            self.channel.requests.close()
            self.channel.answers.close()
            os.environ["TMPDIR"] = tempfile.tempdir = episode.folder
            os.dup2(errors, 1)
            os.dup2(errors, 2)
            self.start(request, answers)
            os._exit(0)
        except BaseException as error:
            print(describe(error), file=sys.stderr)
        finally:
            os._exit(1)

    def reap(self) -> None:
        ended = []
        for process in list(self.episodes):
            found, status = os.waitpid(process, os.WNOHANG)
            if found:
                family.kill_group(process)
                ended.append((self.episodes.pop(process), os.waitstatus_to_exitcode(status)))
        family.end_strays(self.helpers | self.episodes.keys())
        for episode, status in ended:
            self.report(episode, status)

    def report(self, episode: Episode, status: int) -> None:
        for pipe in episode.pipes:
            while pipe.read():
                pass
            if pipe.descriptor in self.selector.get_map():
                self.selector.unregister(pipe.descriptor)
            os.close(pipe.descriptor)
        episode.clear()
        answer, last_words = (pipe.last_line() for pipe in episode.pipes)
        try:
            if status != 0:
                raise Refusal(f"the agent {ending(status)}" + (f": {last_words:.300}" if last_words else ""))
            self.channel.send(episode.call, result=self.read(answer))
        except Refusal as refusal:
            self.channel.send(episode.call, error=str(refusal))


def serve_episodes(channel: Channel, start: Start, read: Read) -> None:
    # Each episode takes two of this process's files.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 10_000)), hard))
    Server(channel, start, read).run()

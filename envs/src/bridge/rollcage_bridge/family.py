"""Keeps track of all the processes that an episode starts, so that none outlives it.

On Linux an orphan goes to its nearest ancestor that has asked for orphans. An episode's own process
asks, so it keeps its daemons while it lives. When it ends they pass to the server, which ends them.
Elsewhere only the episode's process group is ended.
"""

import contextlib
import ctypes
import os
import signal
import sys
from pathlib import Path

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def adopt_orphans() -> None:
    if LIBC:
        LIBC.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def become_episode() -> None:
    os.setsid()
    adopt_orphans()
    if LIBC:
        LIBC.prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def parent_of(process: Path) -> int:
    try:
        # The name comes before it, and may hold anything.
        return int((process / "stat").read_bytes().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return 0


def children() -> set[int]:
    own = os.getpid()
    listed = Path(f"/proc/{own}/task/{own}/children")
    if listed.exists():
        return set(map(int, listed.read_bytes().split()))
    return {int(process.name) for process in Path("/proc").glob("[0-9]*") if parent_of(process) == own}


def kill_group(episode: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(episode, signal.SIGKILL)


def kill(episode: int) -> None:
    # It has no group of its own in the moment after the fork.
    os.kill(episode, signal.SIGKILL)
    kill_group(episode)


def end_strays(spared: set[int]) -> None:
    """Ends every child but those, and then the children that pass to this process from them."""
    while strays := children() - spared:
        for stray in strays:
            try:
                os.kill(stray, signal.SIGKILL)
                os.waitpid(stray, 0)
            except OSError:
                spared = spared | {stray}

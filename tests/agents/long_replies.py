"""A taskset of verifiers that needs no download."""

import verifiers.v1 as vf

__all__ = ["LongReplies"]


class Count(vf.Task[vf.TaskData]):
    @vf.reward(weight=1.0)
    async def size(self, trace: vf.Trace) -> float:
        return len((trace.last_reply or "").encode())


class LongReplies(vf.Taskset[Count, vf.TasksetConfig]):
    def load(self) -> list[Count]:
        return [Count(vf.TaskData(idx=n, prompt=f"Count to {n}."), self.config.task) for n in range(12)]

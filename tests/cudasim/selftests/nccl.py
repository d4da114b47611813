"""The stand-in for NCCL. Each other rank is a fork of the test's process, and so has a card of its own."""

import ctypes as c
import os
import struct
import traceback
from collections.abc import Callable, Sequence

from .harness import ILLEGAL_ADDRESS, LAUNCH_FAILED, NOT_READY, StreamCase, cuda

nccl = c.CDLL("libnccl.so.2")
INT32, FLOAT32, SUM = 2, 7, 0
INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR = 4, 5, 6


class UniqueId(c.Structure):
    _fields_ = [("bytes", c.c_char * 128)]


class Collectives(StreamCase):
    def fork(self, program: Callable[[], None]) -> int:
        child = os.fork()
        if child == 0:
            try:
                program()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        return child

    def new_id(self) -> UniqueId:
        unique = UniqueId()
        self.ok(nccl.ncclGetUniqueId(c.byref(unique)))
        return unique

    def on_ranks(self, size: int, program: Callable[[int], None]) -> None:
        unique = self.new_id()

        def run(rank: int) -> None:
            self.comm = self.created(nccl.ncclCommInitRank, size, unique, rank)
            program(rank)
            self.ok(nccl.ncclCommAbort(self.comm))

        children = [self.fork(lambda rank=rank: run(rank)) for rank in range(1, size)]
        run(0)
        self.assertEqual([os.waitpid(child, 0)[1] for child in children], [0] * len(children))

    def floats(self, values: Sequence[float]) -> c.c_void_p:
        data = struct.pack(f"{len(values)}f", *values)
        address = self.created(cuda.cuMemAllocAsync, c.c_size_t(len(data)), self.stream)
        self.ok(cuda.cuMemcpyHtoDAsync_v2(address, data, c.c_size_t(len(data)), self.stream))
        return address

    def values(self, address: c.c_void_p, count: int, stream: c.c_void_p | None = None) -> list[float]:
        landing = (c.c_float * count)()
        self.ok(cuda.cuMemcpyDtoHAsync_v2(landing, address, c.c_size_t(4 * count), stream or self.stream))
        return list(landing)

    def add_up(self, address: c.c_void_p, count: int, stream: c.c_void_p | None = None) -> int:
        size = c.c_size_t(count)
        return nccl.ncclAllReduce(address, address, size, FLOAT32, SUM, self.comm, stream or self.stream)

    def spread(self, address: c.c_void_p, count: int, kind: int = FLOAT32, root: int = 0) -> int:
        return nccl.ncclBroadcast(address, address, c.c_size_t(count), kind, root, self.comm, self.stream)

    def test_three_ranks_get_what_each_collective_promises(self) -> None:
        def program(rank: int) -> None:
            own = [10.0**rank * term for term in (1, 2, 3)]
            summed, spread, source, part, gathered = map(self.floats, (own, own, own, [0], [0] * 9))
            one, three = c.c_size_t(1), c.c_size_t(3)
            self.ok(
                self.add_up(summed, 3),
                self.spread(spread, 3, root=1),
                nccl.ncclReduceScatter(source, part, one, FLOAT32, SUM, self.comm, self.stream),
                nccl.ncclAllGather(source, gathered, three, FLOAT32, self.comm, self.stream),
            )
            self.assertEqual(self.values(summed, 3), [111, 222, 333])
            self.assertEqual(self.values(spread, 3), [10, 20, 30])
            self.assertEqual(self.values(part, 1), [111 * (rank + 1)])
            self.assertEqual(self.values(gathered, 9), [1, 2, 3, 10, 20, 30, 100, 200, 300])

        self.on_ranks(3, program)

    def test_a_stream_that_does_not_wait_for_a_collective_sees_the_old_values(self) -> None:
        def program(_: int) -> None:
            address = self.floats([1])
            self.ok(cuda.cuStreamSynchronize(self.stream), self.add_up(address, 1))
            self.assertEqual(self.values(address, 1, self.created(cuda.cuStreamCreate, 1)), [1])
            self.assertEqual(self.values(address, 1), [2])

        self.on_ranks(2, program)

    def test_ranks_that_differ_in_call_size_type_root_or_stream_fault(self) -> None:
        def other_stream(address: c.c_void_p) -> int:
            return self.add_up(address, 2, self.created(cuda.cuStreamCreate, 1))

        pairs: list[list[Callable[[c.c_void_p], int]]] = [
            [lambda at: self.add_up(at, 2), lambda at: self.spread(at, 2)],
            [lambda at: self.add_up(at, 2), lambda at: self.add_up(at, 1)],
            [lambda at: self.spread(at, 2), lambda at: self.spread(at, 2, kind=INT32)],
            [lambda at: self.spread(at, 2), lambda at: self.spread(at, 2, root=1)],
            [lambda at: self.add_up(at, 2), other_stream],
        ]
        for calls in pairs:

            def program(rank: int, calls: list[Callable[[c.c_void_p], int]] = calls) -> None:
                address = self.floats([1, 2])
                self.ok(self.add_up(address, 2), cuda.cuStreamSynchronize(self.stream), calls[rank](address))
                self.assertEqual(cuda.cuCtxSynchronize(), LAUNCH_FAILED)

            self.on_ranks(2, program)
            self.restart()

    def test_buffers_are_checked_at_the_call_and_when_the_collective_runs(self) -> None:
        def program(_: int) -> None:
            address = self.floats([1, 2, 3])
            shifted, two = c.c_void_p(address.value + 4), c.c_size_t(2)
            overlapping = nccl.ncclAllReduce(address, shifted, two, FLOAT32, SUM, self.comm, self.stream)
            refusals = [self.add_up(address, 4), self.spread(address, 1, root=1), overlapping]
            self.assertEqual(refusals, [INVALID_ARGUMENT] * 3)
            other = self.created(cuda.cuStreamCreate, 1)
            self.ok(cuda.cuStreamSynchronize(self.stream), self.add_up(address, 3))
            self.ok(cuda.cuMemFreeAsync(address, other), cuda.cuStreamSynchronize(other))
            self.assertEqual(cuda.cuStreamSynchronize(self.stream), ILLEGAL_ADDRESS)

        self.on_ranks(1, program)

    def test_ranks_that_disagree_on_their_number_are_refused(self) -> None:
        unique = self.new_id()

        def join(size: int, rank: int) -> None:
            self.assertEqual(nccl.ncclCommInitRank(c.byref(c.c_void_p()), size, unique, rank), INVALID_USAGE)

        child = self.fork(lambda: join(3, 1))
        join(2, 0)
        self.assertEqual(os.waitpid(child, 0)[1], 0)

    def test_without_its_peer_a_collective_ends_only_by_an_abort(self) -> None:
        unique = self.new_id()
        child = self.fork(lambda: self.ok(nccl.ncclCommInitRank(c.byref(c.c_void_p()), 2, unique, 1)))
        self.comm = self.created(nccl.ncclCommInitRank, 2, unique, 0)
        self.assertEqual(os.waitpid(child, 0)[1], 0)
        self.ok(self.add_up(self.floats([1]), 1))
        for _ in range(5):
            self.assertEqual(cuda.cuStreamQuery(self.stream), NOT_READY)
        failure = c.c_int()
        self.ok(nccl.ncclCommGetAsyncError(self.comm, c.byref(failure)))
        self.assertEqual(failure.value, REMOTE_ERROR)
        self.ok(nccl.ncclCommAbort(self.comm), cuda.cuStreamQuery(self.stream))

"""When work runs: streams, graphs and early starts."""

import ctypes as c
import itertools
import tempfile
import threading
from collections.abc import Sequence

from .harness import (
    CAPTURE_IMPLICIT,
    CAPTURE_INVALIDATED,
    CAPTURE_ISOLATION,
    CAPTURE_UNSUPPORTED,
    CAPTURE_WRONG_THREAD,
    CAPTURED_EVENT,
    CARD,
    GLOBAL_MODE,
    ILLEGAL_ADDRESS,
    ILLEGAL_STATE,
    INVALID_PTX,
    INVALID_VALUE,
    LAUNCH_FAILED,
    NOT_READY,
    NOT_SUPPORTED,
    PTX,
    RELAXED_MODE,
    RELEASE_THRESHOLD,
    StreamCase,
    cuda,
    run_alone,
)


class Streams(StreamCase):
    def test_work_runs_only_when_awaited_with_the_arguments_of_its_launch(self) -> None:
        out, one, landing = self.array(0), self.array(1), self.pinned(7)
        argument = c.c_void_p(one.value)
        self.ok(self.queue("add", out, argument, argument))
        argument.value = None
        self.ok(cuda.cuMemcpyDtoHAsync_v2(landing, out, self.SIZE, self.stream))
        self.assertEqual(landing[0], 7)
        self.ok(cuda.cuStreamSynchronize(self.stream))
        self.assertEqual(landing[0], 2)

    def test_pageable_memory_is_read_at_the_call_and_pinned_memory_late(self) -> None:
        out = self.array(0)
        for source, expected in (((c.c_int * 32)(*[1] * 32), 1), (self.pinned(1), 2)):
            self.ok(cuda.cuMemcpyHtoDAsync_v2(out, source, self.SIZE, self.stream))
            source[:] = [2] * 32
            self.assertEqual(self.read(out), expected)

    def test_another_stream_sees_only_the_work_that_it_waits_for(self) -> None:
        out, one = self.array(0), self.array(1)
        other = self.created(cuda.cuStreamCreate, 1)
        event = self.created(cuda.cuEventCreate, 0)
        self.ok(
            self.queue("add", out, out, one),
            cuda.cuEventRecord(event, self.stream),
            self.queue("add", out, out, one),
        )
        self.assertEqual(self.read(out, other), 0)
        self.ok(cuda.cuStreamWaitEvent(other, event, 0))
        self.assertEqual(self.read(out, other), 1)

    def test_only_a_blocking_stream_waits_for_the_legacy_stream(self) -> None:
        out = self.array(0)
        self.ok(cuda.cuMemsetD8Async(out, 1, self.SIZE, None))
        self.assertEqual(self.read(out), 0)
        self.assertEqual(self.read(out, self.created(cuda.cuStreamCreate, 0)), 0x01010101)

    def test_polling_comes_to_an_end(self) -> None:
        out = self.array(0)
        blocking = self.created(cuda.cuStreamCreate, 0)
        for used, polled in ((self.stream, self.stream), (blocking, None)):
            self.ok(cuda.cuStreamQuery(polled), cuda.cuMemsetD8Async(out, 1, self.SIZE, used))
            self.assertEqual([cuda.cuStreamQuery(polled) for _ in range(3)], [NOT_READY, 0, 0])

    def test_a_full_queue_runs_its_oldest_work(self) -> None:
        out, one = self.array(0), self.array(1)
        for _ in range(1030):
            self.ok(self.queue("add", out, out, one))
        self.assertEqual(self.read(out, self.created(cuda.cuStreamCreate, 1)), 6)

    def test_a_queued_free_makes_room_and_spares_earlier_work(self) -> None:
        out, one = self.array(0), self.array(1)
        self.ok(self.queue("add", out, one, one), cuda.cuMemFreeAsync(one, self.stream))
        self.assertEqual(self.read(out), 2)
        at_first, size = self.free_bytes(), 1 << 20
        for _ in range(3):
            address = self.created(cuda.cuMemAllocAsync, c.c_size_t(size), self.stream)
            self.ok(cuda.cuMemFreeAsync(address, self.stream))
        self.assertAlmostEqual(at_first - self.free_bytes(), size, delta=self.SIZE.value)

    def test_a_free_that_does_not_wait_faults_the_work_before_it(self) -> None:
        out = self.array(0)
        self.ok(self.queue("add", out, out, out), cuda.cuMemFree_v2(out))
        self.assertEqual(cuda.cuStreamSynchronize(self.stream), ILLEGAL_ADDRESS)

    def test_a_trim_releases_only_frees_that_the_host_has_waited_for(self) -> None:
        pool = self.created(cuda.cuDeviceGetDefaultMemPool, 0)
        self.ok(cuda.cuMemPoolSetAttribute(pool, RELEASE_THRESHOLD, c.byref(c.c_uint64(2**64 - 1))))
        at_first = self.free_bytes()
        self.ok(cuda.cuMemFreeAsync(self.array(0), self.stream), cuda.cuMemPoolTrimTo(pool, c.c_size_t(0)))
        self.assertEqual(at_first - self.free_bytes(), self.SIZE.value)
        self.ok(cuda.cuStreamSynchronize(self.stream), cuda.cuMemPoolTrimTo(pool, c.c_size_t(32)))
        self.assertEqual(at_first - self.free_bytes(), 32)

    def test_a_memset_or_pinned_copy_out_of_bounds_is_refused(self) -> None:
        out = self.array(0)
        results = [
            cuda.cuMemsetD8Async(out, 0, c.c_size_t(129), self.stream),
            cuda.cuMemsetD32Async(out, 0, c.c_size_t(33), self.stream),
            cuda.cuMemsetD32Async(c.c_void_p(out.value + 2), 0, c.c_size_t(1), self.stream),
            cuda.cuMemcpyHtoDAsync_v2(out, c.byref(self.pinned(0), 4), self.SIZE, self.stream),
        ]
        self.assertEqual(results, [INVALID_VALUE] * 4)


class Graphs(StreamCase):
    def test_a_graph_runs_at_each_launch_and_not_at_capture(self) -> None:
        total, step, three = self.array(0), self.array(0), self.array(0)
        source, landing = self.pinned(0), self.pinned(0)
        self.begin_capture()
        self.ok(
            cuda.cuMemcpyHtoDAsync_v2(step, source, self.SIZE, self.stream),
            cuda.cuMemsetD32Async(three, 3, c.c_size_t(32), self.stream),
            self.queue("add", total, total, step),
            self.queue("add", total, total, three),
            cuda.cuMemcpyDtoHAsync_v2(landing, total, self.SIZE, self.stream),
        )
        graph = self.end_capture()
        self.assertEqual(self.read(total), 0)
        source[:] = [10] * 32
        self.ok(cuda.cuGraphLaunch(graph, self.stream), cuda.cuGraphLaunch(graph, self.stream))
        self.ok(cuda.cuGraphExecDestroy(graph))
        self.assertEqual(landing[0], 0)
        self.ok(cuda.cuStreamSynchronize(self.stream))
        self.assertEqual(landing[0], 26)

    def test_the_statistics_count_calls_and_replays_apart(self) -> None:
        for dry in ("", "1"):
            with tempfile.NamedTemporaryFile("r") as stats, tempfile.NamedTemporaryFile("r") as trace:
                test = "Graphs.test_a_graph_runs_at_each_launch_and_not_at_capture"
                run_alone(test, CUDASIM_STATS=stats.name, CUDASIM_TRACE=trace.name, CUDASIM_DRY=dry)
                rows = [line.split() for line in stats]
                traced = [line for line in trace if line.startswith("graph-kernel 0 add ")]
            counts = {row[2]: row[0] for row in rows if len(row) == 3}
            expected = {"launch": "2", "graph-launch": "2", "graph-kernel": "4", "capture": "1", "sync": "5"}
            self.assertEqual({event: counts[event] for event in expected}, expected)
            self.assertEqual([row[0] for row in rows if "add" in row], ["4"])
            self.assertEqual(len(traced), 4)

    def test_a_replay_that_touches_freed_memory_faults(self) -> None:
        for frees_pinned in (False, True):
            out, source = self.array(0), self.pinned(0)
            one = self.array(1)
            self.begin_capture()
            self.ok(cuda.cuMemcpyHtoDAsync_v2(out, source, self.SIZE, self.stream))
            self.ok(self.queue("add", out, out, one))
            graph = self.end_capture()
            self.ok(cuda.cuMemFreeHost(source) if frees_pinned else cuda.cuMemFreeAsync(one, self.stream))
            self.ok(cuda.cuGraphLaunch(graph, self.stream))
            self.assertEqual(cuda.cuStreamSynchronize(self.stream), ILLEGAL_ADDRESS)
            self.restart()

    def test_a_misuse_invalidates_the_capture(self) -> None:
        out, handle = self.array(0), c.c_void_p()
        self.stream = self.created(cuda.cuStreamCreate, 0)
        outside, inside = (self.created(cuda.cuEventCreate, 0) for _ in range(2))
        self.ok(cuda.cuEventRecord(outside, self.stream))
        misuses = [
            (lambda: cuda.cuStreamSynchronize(self.stream), CAPTURE_UNSUPPORTED),
            (lambda: cuda.cuStreamQuery(self.stream), CAPTURE_UNSUPPORTED),
            (cuda.cuCtxSynchronize, CAPTURE_UNSUPPORTED),
            (lambda: cuda.cuMemAlloc_v2(c.byref(handle), self.SIZE), CAPTURE_UNSUPPORTED),
            (lambda: cuda.cuMemFreeAsync(out, self.stream), INVALID_VALUE),
            (lambda: cuda.cuMemsetD8Async(out, 0, self.SIZE, None), CAPTURE_IMPLICIT),
            (lambda: cuda.cuStreamWaitEvent(self.stream, outside, 0), CAPTURE_ISOLATION),
            (lambda: cuda.cuEventRecord(inside, self.stream) or cuda.cuEventQuery(inside), CAPTURED_EVENT),
        ]
        for misuse, error in misuses:
            self.begin_capture()
            self.assertEqual(misuse(), error)
            self.assertEqual(self.queue("add", out, out, out), CAPTURE_INVALIDATED)
            self.assertEqual(cuda.cuStreamEndCapture(self.stream, c.byref(handle)), CAPTURE_INVALIDATED)
            self.assertIsNone(handle.value)

    def test_a_capture_begins_once_and_ends_on_its_own_thread_unless_relaxed(self) -> None:
        self.assertEqual(cuda.cuStreamBeginCapture_v2(None, GLOBAL_MODE), CAPTURE_UNSUPPORTED)
        results = []
        for mode in (GLOBAL_MODE, RELAXED_MODE):
            self.begin_capture(mode)
            self.assertEqual(cuda.cuStreamBeginCapture_v2(self.stream, mode), ILLEGAL_STATE)
            thread = threading.Thread(
                target=lambda: results.append(cuda.cuStreamEndCapture(self.stream, c.byref(c.c_void_p())))
            )
            thread.start()
            thread.join()
        self.assertEqual(results, [CAPTURE_WRONG_THREAD, 0])


class EarlyStarts(StreamCase):
    def outcome(self, steps: Sequence[str], captured: bool) -> int:
        """A step is `KERNEL OUT A B`, with a letter for each array, or `sync`. Only `add` starts on time."""
        self.restart()
        arrays = {letter: self.array(1) for letter in "wxyz"}
        if captured:
            self.begin_capture()
        for name, *letters in map(str.split, steps):
            if name == "sync":
                self.ok(cuda.cuStreamSynchronize(self.stream))
            else:
                self.ok(self.queue(name, *map(arrays.get, letters), early=name != "add"))
        if captured:
            self.ok(cuda.cuGraphLaunch(self.end_capture(), self.stream))
        return cuda.cuStreamSynchronize(self.stream)

    if CARD == "sm_90":

        def test_a_misplaced_wait_faults(self) -> None:
            chains = {
                ("add x w w", "wait_then_signal y x w"): 0,
                ("add x w w", "wait_then_signal y w x"): LAUNCH_FAILED,
                ("add x w w", "copy_then_wait y w w"): 0,
                ("add x w w", "copy_then_wait y w x"): LAUNCH_FAILED,
                ("add x w w", "one_thread_waits y w w"): LAUNCH_FAILED,
                ("add x w w", "add y w w", "wait_then_signal z w x"): 0,
                ("add x w w", "wait_then_signal y w w", "wait_then_signal z w x"): 0,
                ("add x w w", "signal_then_wait y w w", "wait_then_signal z w x"): LAUNCH_FAILED,
            }
            for (steps, expected), captured in itertools.product(chains.items(), (False, True)):
                self.assertEqual(self.outcome(steps, captured), expected, steps)
            self.ok(self.outcome(("add x w w", "sync", "wait_then_signal y w x"), captured=False))

    if CARD == "sm_80":

        def test_an_older_card_refuses_them(self) -> None:
            ptx = PTX.replace(b"ret;", b"griddepcontrol.wait; ret;")
            self.assertEqual(cuda.cuModuleLoadData(c.byref(c.c_void_p()), ptx), INVALID_PTX)
            self.assertEqual(self.queue("add", *[self.array(0)] * 3, early=True), NOT_SUPPORTED)

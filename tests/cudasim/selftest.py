"""Shows that the simulator computes right and catches faults. Run `./cudasim python3 selftest.py`."""

import ctypes as c
import itertools
import math
import os
import random
import struct
import subprocess
import sys
import tempfile
import threading
import unittest
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

cuda, nvrtc = c.CDLL("libcuda.so.1"), c.CDLL("libnvrtc.so")
CARD = os.environ["CUDASIM_CARD"]
INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, UNSUPPORTED_PTX_VERSION = 1, 2, 201, 222
ILLEGAL_ADDRESS, MISALIGNED_ADDRESS, LAUNCH_FAILED, NOT_SUPPORTED = 700, 716, 719, 801
INVALID_PTX, ILLEGAL_STATE, NOT_READY, ILLEGAL_INSTRUCTION = 218, 401, 600, 715
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, CAPTURE_ISOLATION, CAPTURE_IMPLICIT = 900, 901, 905, 906
CAPTURED_EVENT, CAPTURE_WRONG_THREAD = 907, 908
RELEASE_THRESHOLD, RESERVED_MEM_CURRENT = 4, 5
GLOBAL_MODE, THREAD_LOCAL_MODE, RELAXED_MODE = 0, 1, 2
PROGRAMMATIC_STREAM_SERIALIZATION = 6
F32, F16, BF16 = 0, 2, 14
LT_INVALID_VALUE, LT_NOT_SUPPORTED = 7, 15


def single(x: float) -> float:
    return struct.unpack("f", struct.pack("f", x))[0]


def short(x: float, bits: int, whole: Callable[[float], int] = round) -> float:
    """Rounds to a significand of so many bits."""
    fraction, exponent = math.frexp(x)
    return math.ldexp(whole(fraction * 2**bits), exponent - bits)


Formulas = dict[str, Callable[..., float]]
EXACT: Formulas = {
    "a / b": lambda a, b: single(a / b),
    "__fmul_rd(a, b)": lambda a, b: short(a * b, 24, math.floor),
    "__fadd_rz(a, b)": lambda a, b: short(a + b, 24, math.trunc),
    "fmaxf(a, b)": max,
    "floorf(a) + int(b)": lambda a, b: math.floor(a) + int(b),
    "bf16(a)": lambda a, _: short(a, 8),
    "bf16(1 + rintf(fabsf(a) * 20) / 256)": lambda a, _: short(1 + round(single(abs(a) * 20)) / 256, 8),
    "half(a * 1e-5f)": lambda a, _: struct.unpack("e", struct.pack("e", single(a * single(1e-5))))[0],
    "bf16(a) * bf16(b)": lambda a, b: short(short(a, 8) * short(b, 8), 8),
    "half(a) - half(b)": lambda a, b: short(short(a, 11) - short(b, 11), 11),
    "__hadd2(__floats2bfloat162_rn(b, a), __floats2bfloat162_rn(a, 1)).y": lambda a, _: short(
        short(a, 8) + 1, 8
    ),
}
CLOSE: Formulas = {
    "expf(a)": lambda a, _: math.exp(a),
    "log1pf(a * a)": lambda a, _: math.log1p(a * a),
    "sinf(a * 1048576)": lambda a, _: math.sin(a * 2**20),
    "tanhf(a) * rsqrtf(b * b)": lambda a, b: math.tanh(a) / abs(b),
    "powf(fabsf(a), b)": lambda a, b: abs(a) ** b,
    "erff(a)": lambda a, _: math.erf(a),
}
INTEGER: Formulas = {
    "a / (b >> 20 | 1)": lambda a, b: int(a / (b >> 20 | 1)),
    "unsigned(a) % 1000": lambda a, _: a % 2**32 % 1000,
    "(long long)a * b >> 40": lambda a, b: a * b >> 40,
    "(signed char)(a >> 9) + (b >> 5 & 63)": lambda a, b: ((a >> 9 & 255) ^ 128) - 128 + (b >> 5 & 63),
    "__clz(a >> 9 & 0xfffff) + __popc(b)": lambda a, b: (
        32 - (a >> 9 & 0xFFFFF).bit_length() + (b % 2**32).bit_count()
    ),
    "__byte_perm(a, b, 0x0061) & 0xffff": lambda a, b: (a >> 8 & 255) | (b >> 16 & 255) << 8,
    "__funnelshift_r(a, b, 12) & 0xffffff": lambda a, b: (b << 32 | a % 2**32) >> 12 & 0xFFFFFF,
    "unsigned(a) < unsigned(b) ? min(a, b) : abs(a)": lambda a, b: (
        min(a, b) if a % 2**32 < b % 2**32 else abs(a)
    ),
}
# What each gives under --ftz=true for a = 2^-130, which is subnormal, and b = 2^-100.
FLUSHED = {
    "a + a": 0,
    "b * 0x1p-30f": 0,
    "fmaf(a, 0x1p100f, b)": 2.0**-100,
    "a / b": 0,
    "__fdividef(a, b)": 0,
    "a > 0 ? 1 : 2": 2,
    "fmaxf(a, -b)": 0,
    "fminf(a, b)": 0,
    "fabsf(a)": 0,
    "ceilf(a)": 0,
    "__float2int_ru(a)": 0,
    "sqrtf(a)": 0,
    "rsqrtf(a)": math.inf,
    "__frcp_rn(a)": math.inf,
    "__log2f(a)": -math.inf,
    "exp2f(b - 130)": 0,
    "__floats2bfloat162_rn(a, b).y": 2.0**-100,
}
TABLES = {"exact": ("float", EXACT), "near": ("float", CLOSE), "integer": ("int", INTEGER)}


def compiled(*more_options: str) -> bytes:
    source = Path(__file__).with_suffix(".cu").read_text()
    for name, (kind, formulas) in (TABLES | {"flushed": ("float", FLUSHED)}).items():
        body = "".join(
            f"out[{row} * blockDim.x + threadIdx.x] = {text};" for row, text in enumerate(formulas)
        )
        each = f"[=]({kind} a, {kind} b) {{ {body} }}"
        source += f"KERNEL({name}, {kind}) {{ {each}(a[threadIdx.x], b[threadIdx.x]); }}\n"
    include = os.environ["CUDA_PATH"] + "/include"
    options = [text.encode() for text in (f"-arch={CARD}", f"-I{include}", f"-I{include}/cccl", "-lineinfo")]
    options += [text.encode() for text in more_options]
    program, text = c.c_void_p(), c.create_string_buffer(1 << 22)
    nvrtc.nvrtcCreateProgram(c.byref(program), source.encode(), None, 0, None, None)
    failed = nvrtc.nvrtcCompileProgram(program, len(options), (c.c_char_p * len(options))(*options))
    (nvrtc.nvrtcGetProgramLog if failed else nvrtc.nvrtcGetPTX)(program, text)
    assert not failed, text.value.decode()
    return text.value


PTX = compiled()


class LaunchAttribute(c.Structure):
    _fields_ = [("id", c.c_uint64), ("value", c.c_int * 16)]


class LaunchConfig(c.Structure):
    _fields_ = [
        ("grid", c.c_uint * 3),
        ("block", c.c_uint * 3),
        ("shared", c.c_uint),
        ("stream", c.c_void_p),
        ("attributes", c.POINTER(LaunchAttribute)),
        ("count", c.c_uint),
    ]


class Case(unittest.TestCase):
    """Each test has a fresh context, with the kernels loaded."""

    def setUp(self) -> None:
        random.seed(0)
        context, self.module = c.c_void_p(), c.c_void_p()
        self.ok(
            cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(c.byref(context), 0), cuda.cuCtxSetCurrent(context)
        )
        self.addCleanup(cuda.cuDevicePrimaryCtxRelease_v2, 0)
        self.ok(cuda.cuModuleLoadData(c.byref(self.module), PTX))

    def restart(self) -> None:
        """Gets over a fault, which lasts as long as its context."""
        self.doCleanups()
        self.setUp()

    def ok(self, *results: int) -> None:
        self.assertEqual(results, (0,) * len(results))

    def upload(self, data: bytes) -> c.c_uint64:
        address, size = c.c_uint64(), c.c_size_t(len(data))
        self.ok(
            cuda.cuMemAlloc_v2(c.byref(address), size), cuda.cuMemcpyHtoDAsync_v2(address, data, size, None)
        )
        return address

    def launch(
        self,
        name: str,
        threads: int,
        arguments: Sequence[c.c_uint64 | c.Array],
        blocks: int = 1,
        shared: int = 0,
    ) -> int:
        function, pointers = c.c_void_p(), (c.c_void_p * len(arguments))(*map(c.addressof, arguments))
        self.ok(cuda.cuModuleGetFunction(c.byref(function), self.module, name.encode()))
        return (
            cuda.cuLaunchKernel(function, 1, blocks, 1, threads, 1, 1, shared, None, pointers, None)
            or cuda.cuCtxSynchronize()
        )

    def result(
        self,
        name: str,
        threads: int,
        count: int,
        a: Sequence[float],
        b: Sequence[float],
        *more: c.Array,
        kind: str = "f",
    ) -> list[float]:
        out, arrays = (
            c.create_string_buffer(4 * count),
            [self.upload(struct.pack(f"{len(x)}{kind}", *x)) for x in ([0] * count, a, b)],
        )
        self.ok(
            self.launch(name, threads, [*arrays, *more]),
            cuda.cuMemcpyDtoHAsync_v2(out, arrays[0], c.c_size_t(4 * count), None),
        )
        return list(struct.unpack(f"{count}{kind}", out.raw))

    def free_bytes(self) -> int:
        free, total = c.c_size_t(), c.c_size_t()
        self.ok(cuda.cuMemGetInfo_v2(c.byref(free), c.byref(total)))
        return free.value


class Simulator(Case):
    def test_tensor_cores_multiply(self) -> None:
        shapes = {
            "wmma_bf16": (16, 16, 16),
            "wmma_tall": (32, 8, 16),
            "wmma_wide": (8, 32, 16),
            "wmma_tf32": (16, 16, 8),
        }
        for name, (m, n, k) in (shapes | {"mma_ldmatrix": (16, 8, 16), "mma_by_hand": (16, 8, 16)}).items():
            a, b = ([random.randint(-99, 99) for _ in range(rows * k)] for rows in (m, n))
            product = [
                sum(a[row * k + i] * b[column * k + i] for i in range(k))
                for row in range(m)
                for column in range(n)
            ]
            self.assertEqual(self.result(name, 32, m * n, a, b), product, name)

    def test_arithmetic_and_rounding(self) -> None:
        for name, (kind, formulas) in TABLES.items():
            a, b = (
                [
                    random.randint(-(2**31), 2**31 - 1) if kind == "int" else single(random.uniform(-9, 9))
                    for _ in range(500)
                ]
                for _ in "ab"
            )
            results = iter(self.result(name, 500, 500 * len(formulas), a, b, kind=kind[0]))
            for text, formula in formulas.items():
                for x, y, result in zip(a, b, results):
                    self.assertTrue(
                        math.isclose(result, formula(x, y), rel_tol=1e-6 * (formulas is CLOSE)),
                        (text, x, y, result),
                    )

    def test_lanes_diverge_and_meet_for_a_reduction(self) -> None:
        a, lengths = ([random.randint(0, 50) for _ in range(128)] for _ in "ab")
        self.assertEqual(
            self.result("reduce", 128, 1, a, lengths, kind="i"), [sum(sum(a[:length]) for length in lengths)]
        )

    def test_shuffles_meet_across_branches(self) -> None:
        traded = [3 * (i + 16) for i in range(16)] + [-3 * i - 3 for i in range(16)]
        self.assertEqual(self.result("meet", 32, 32, range(32), range(32), kind="i"), traded)

    def test_a_copy_lands_only_when_awaited(self) -> None:
        self.assertEqual(self.result("copy_awaited", 32, 32, range(32), [0]), list(reversed(range(32))))
        self.assertTrue(all(map(math.isnan, self.result("copy_unawaited", 32, 32, range(32), [0]))))

    def test_a_partial_copy_is_padded_with_zeros_and_waits_by_groups(self) -> None:
        for words in (1, 2, 4):
            a = range(1, 32 * words + 1)
            for read in (0, 1, words):
                landed = [x if i % words < read else 0 for i, x in enumerate(a)]
                results = self.result(f"copy_{4 * words}", 32, 2 * len(a), a, [4 * read], kind="i")
                self.assertEqual(results, landed + [-1] * len(a))
        too_many = self.upload(struct.pack("i", 8) * 64)
        self.assertEqual(self.launch("copy_4", 32, [too_many] * 3), ILLEGAL_INSTRUCTION)

    def test_an_atomic_in_shared_memory_gives_the_old_value(self) -> None:
        self.assertIn(b"atom.shared.add.u32", PTX)
        tickets = self.result("take_tickets", 64, 64, [3] * 64, [0], kind="i")
        self.assertEqual(sorted(tickets), list(range(0, 192, 3)))

    def test_subnormals_are_flushed_only_when_asked(self) -> None:
        inputs = ([2.0**-130], [2.0**-100])
        self.assertEqual(self.result("flushed", 1, len(FLUSHED), *inputs)[0], 2.0**-129)
        self.ok(cuda.cuModuleLoadData(c.byref(self.module), compiled("--ftz=true")))
        self.assertEqual(dict(zip(FLUSHED, self.result("flushed", 1, len(FLUSHED), *inputs))), FLUSHED)
        self.test_arithmetic_and_rounding()

    def test_a_box_is_swizzled_and_padded_on_the_card_that_has_tma(self) -> None:
        room, tensor = c.create_string_buffer(192), self.upload(struct.pack("400f", *range(400)))
        tensor_map = (c.c_char * 128).from_buffer(room, -c.addressof(room) % 64)
        for pitch, expected in ((164, INVALID_VALUE), (160, 0 if CARD == "sm_90" else INVALID_VALUE)):
            layout = (
                (c.c_uint64 * 2)(38, 10),
                (c.c_uint64 * 1)(pitch),
                (c.c_uint32 * 2)(32, 8),
                (c.c_uint32 * 2)(1, 1),
            )
            self.assertEqual(
                cuda.cuTensorMapEncodeTiled(tensor_map, 7, 2, tensor, *layout, 0, 3, 0, 0), expected
            )
        box = [
            (40 * row + column) * (row < 10 and column < 38)
            for row in range(3, 11)
            for column in range(16, 48)
        ]
        if CARD == "sm_90":
            self.assertEqual(self.result("tensor_copy", 64, 256, [0], [0], tensor_map), box)

    def test_planted_faults_are_caught(self) -> None:
        faults = {
            "write_beyond": ILLEGAL_ADDRESS,
            "shared_beyond": ILLEGAL_ADDRESS,
            "misaligned": MISALIGNED_ADDRESS,
            "race": LAUNCH_FAILED,
            "divergent": LAUNCH_FAILED,
        }
        for name, error in faults.items():
            self.assertEqual(self.launch(name, 64, [self.upload(bytes(256))] * 3), error, name)
            self.restart()

    def test_the_driver_refuses_what_a_real_one_does(self) -> None:
        array, address, results = self.upload(bytes(128)), c.c_uint64(), []
        for threads, blocks, shared in ((1025, 1, 0), (32, 0, 0), (32, 65536, 0), (32, 1, 49153)):
            self.assertEqual(self.launch("write_beyond", threads, [array] * 3, blocks, shared), INVALID_VALUE)
        self.assertEqual(cuda.cuMemcpyHtoDAsync_v2(array, bytes(129), c.c_size_t(129), None), INVALID_VALUE)
        self.assertEqual(cuda.cuMemAlloc_v2(c.byref(address), c.c_size_t(1 << 39)), OUT_OF_MEMORY)
        self.assertEqual(
            cuda.cuModuleLoadData(c.byref(self.module), PTX.replace(b".version 9.0", b".version 9.1")),
            UNSUPPORTED_PTX_VERSION,
        )
        thread = threading.Thread(
            target=lambda: results.append(cuda.cuMemAlloc_v2(c.byref(address), c.c_size_t(1)))
        )
        thread.start()
        thread.join()
        self.assertEqual(results, [INVALID_CONTEXT])

    def test_a_carve_out_is_a_percentage(self) -> None:
        function, carve_out = c.c_void_p(), 9
        self.ok(cuda.cuModuleGetFunction(c.byref(function), self.module, b"race"))
        results = [cuda.cuFuncSetAttribute(function, carve_out, value) for value in (-2, -1, 100, 101)]
        self.assertEqual(results, [INVALID_VALUE, 0, 0, INVALID_VALUE])

    def test_the_pool_keeps_freed_memory_up_to_its_threshold(self) -> None:
        pool, address, size = c.c_void_p(), c.c_uint64(), 1 << 20
        self.ok(cuda.cuDeviceGetDefaultMemPool(c.byref(pool), 0))
        at_first = self.free_bytes()
        for threshold, kept in ((0, 0), (size // 4, size // 4), (2**64 - 1, size)):
            self.ok(
                cuda.cuMemPoolSetAttribute(pool, RELEASE_THRESHOLD, c.byref(c.c_uint64(threshold))),
                cuda.cuMemAllocAsync(c.byref(address), c.c_size_t(size), None),
                self.launch("write_beyond", 32, [address] * 3),
                cuda.cuMemFreeAsync(address, None),
            )
            self.assertEqual(at_first - self.free_bytes(), size)
            self.ok(cuda.cuCtxSynchronize())
            self.assertEqual(at_first - self.free_bytes(), kept)
        # What the pool keeps is no longer the program's to touch.
        self.assertEqual(self.launch("write_beyond", 32, [address] * 3), ILLEGAL_ADDRESS)

    def test_a_misuse_of_the_pool_is_refused(self) -> None:
        pool, value = c.c_void_p(), c.byref(c.c_uint64(0))
        self.ok(cuda.cuDeviceGetDefaultMemPool(c.byref(pool), 0))
        self.assertEqual(cuda.cuMemPoolSetAttribute(pool, RESERVED_MEM_CURRENT, value), INVALID_VALUE)
        self.assertEqual(cuda.cuMemPoolSetAttribute(None, RELEASE_THRESHOLD, value), INVALID_VALUE)

    def test_a_newer_driver_loads_ptx_up_to_its_own_version(self) -> None:
        script = """
import ctypes as c, sys
cuda, handle, version = c.CDLL("libcuda.so.1"), c.c_void_p(), c.c_int()
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(c.byref(handle), 0), cuda.cuCtxSetCurrent(handle)
cuda.cuDriverGetVersion(c.byref(version))
ptx = sys.stdin.buffer.read()
as_of = lambda newer: ptx.replace(b".version 9.0", b".version " + newer)
print(version.value, *(cuda.cuModuleLoadData(c.byref(handle), as_of(v)) for v in (b"9.2", b"9.3")))
"""
        variables = os.environ | {"CUDASIM_DRIVER": "13.2", "CUDASIM_PTXAS": ""}
        said = subprocess.check_output([sys.executable, "-c", script], input=PTX, env=variables)
        self.assertEqual(list(map(int, said.split())), [13020, 0, UNSUPPORTED_PTX_VERSION])

    def test_a_fault_is_planted_only_in_a_source_that_has_its_sign(self) -> None:
        for sign, expected in (
            ("copy_awaited", list(range(32))),
            ("no such text", list(reversed(range(32)))),
        ):
            with mock.patch.dict(
                os.environ, CUDASIM_PLANT=f"{sign}|kept[31 - threadIdx.x]|kept[threadIdx.x]"
            ):
                self.ok(cuda.cuModuleLoadData(c.byref(self.module), compiled()))
            self.assertEqual(self.result("copy_awaited", 32, 32, range(32), [0]), expected)

    def test_an_unknown_modifier_is_not_skipped(self) -> None:
        self.assertEqual(
            cuda.cuModuleLoadData(c.byref(self.module), PTX.replace(b"add.s32", b"add.sat.s32")),
            NOT_SUPPORTED,
        )


class StreamCase(Case):
    """Arrays here have 32 equal words, and `self.stream` does not take turns with the legacy stream."""

    SIZE = c.c_size_t(128)

    def setUp(self) -> None:
        super().setUp()
        self.stream = self.created(cuda.cuStreamCreate, 1)

    def created(self, create: Callable[..., int], *arguments: object) -> c.c_void_p:
        handle = c.c_void_p()
        self.ok(create(c.byref(handle), *arguments))
        return handle

    def array(self, value: int) -> c.c_void_p:
        address = self.created(cuda.cuMemAllocAsync, self.SIZE, self.stream)
        self.ok(
            cuda.cuMemsetD32Async(address, value, c.c_size_t(32), self.stream),
            cuda.cuStreamSynchronize(self.stream),
        )
        return address

    def pinned(self, value: int) -> c.Array:
        words = (c.c_int * 32).from_address(self.created(cuda.cuMemHostAlloc, self.SIZE, 0).value)
        words[:] = [value] * 32
        return words

    def read(self, address: c.c_void_p, stream: c.c_void_p | None = None) -> int:
        words = (c.c_int * 32)()
        self.ok(cuda.cuMemcpyDtoHAsync_v2(words, address, self.SIZE, stream or self.stream))
        self.assertEqual(len(set(words)), 1)
        return words[0]

    def queue(self, name: str, *arrays: c.c_void_p, early: bool = False) -> int:
        function = self.created(cuda.cuModuleGetFunction, self.module, name.encode())
        attribute = LaunchAttribute(PROGRAMMATIC_STREAM_SERIALIZATION, (int(early),))
        config = LaunchConfig((1, 1, 1), (32, 1, 1), 0, self.stream, c.pointer(attribute), 1)
        pointers = (c.c_void_p * len(arrays))(*map(c.addressof, arrays))
        return cuda.cuLaunchKernelEx(c.byref(config), function, pointers, None)

    def begin_capture(self, mode: int = THREAD_LOCAL_MODE) -> None:
        self.ok(cuda.cuStreamBeginCapture_v2(self.stream, mode))

    def end_capture(self) -> c.c_void_p:
        graph = c.c_void_p()
        self.ok(cuda.cuStreamEndCapture(self.stream, c.byref(graph)))
        executable = self.created(cuda.cuGraphInstantiateWithFlags, graph, c.c_uint64(0))
        self.ok(cuda.cuGraphDestroy(graph))
        return executable


def run_alone(test: str, **variables: str) -> subprocess.CompletedProcess:
    """Runs one test in a process of its own, since the simulator reads its settings once."""
    command = [sys.executable, __file__, test]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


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


@dataclass
class Matrix:
    """By columns, as cuBLASLt has it."""

    address: int
    kind: int
    rows: int
    columns: int
    leading: int
    values: list[float]

    def at(self, row: int, column: int, transposed: bool = False) -> float:
        return self.at(column, row) if transposed else self.values[column * self.leading + row]


def packed(values: Sequence[float], kind: int) -> bytes:
    if kind == BF16:
        return b"".join(struct.pack("f", short(x, 8) if x == x else x)[2:] for x in values)
    return struct.pack(f"{len(values)}{'f' if kind == F32 else 'e'}", *values)


class Products(StreamCase):
    WORKSPACE = 1024

    def setUp(self) -> None:
        super().setUp()
        self.lt = c.CDLL("libcublasLt.so")
        self.library = self.created(self.lt.cublasLtCreate)
        self.addCleanup(self.lt.cublasLtDestroy, self.library)
        self.workspace = self.upload(bytes(2 * self.WORKSPACE)).value

    def matrix(self, kind: int, rows: int, columns: int, fill: float | None = None) -> Matrix:
        leading = rows + 3
        values = [random.randint(-9, 9) if fill is None else fill for _ in range(leading * columns)]
        address = self.upload(packed(values, kind)).value
        self.ok(cuda.cuCtxSynchronize())
        return Matrix(address, kind, rows, columns, leading, values)

    def multiply(
        self,
        matrices: Sequence[Matrix],
        transposes: Sequence[bool] = (False, False),
        beta: float = 0,
        alignment: int = 256,
        workspace: tuple[int, int] = (0, WORKSPACE),
        asks_heuristic: bool = True,
    ) -> int:
        """Queues D = 2 A B + beta C. The workspace is given as an offset and a size."""
        lt = self.lt
        descriptor = self.created(lt.cublasLtMatmulDescCreate, 68, F32)
        preference = self.created(lt.cublasLtMatmulPreferenceCreate)
        for which, value in zip((3, 4), transposes):
            self.ok(
                lt.cublasLtMatmulDescSetAttribute(descriptor, which, c.byref(c.c_int(value)), c.c_size_t(4))
            )
        for which, value in {
            1: c.c_uint64(self.WORKSPACE),
            3: c.c_uint32(0),
            5: c.c_uint32(alignment),
        }.items():
            size = c.c_size_t(c.sizeof(value))
            self.ok(lt.cublasLtMatmulPreferenceSetAttribute(preference, which, c.byref(value), size))
        layouts = [
            self.created(
                lt.cublasLtMatrixLayoutCreate, m.kind, *map(c.c_int64, (m.rows, m.columns, m.leading))
            )
            for m in matrices
        ]
        chosen, found, status = (c.c_uint64 * 12)(), c.c_int(), 0
        if asks_heuristic:
            status = lt.cublasLtMatmulAlgoGetHeuristic(
                self.library, descriptor, *layouts, preference, 1, chosen, c.byref(found)
            )
        operands = [x for m, layout in zip(matrices, layouts) for x in (c.c_void_p(m.address), layout)]
        status = status or lt.cublasLtMatmul(
            self.library,
            descriptor,
            c.byref(c.c_float(2)),
            *operands[:4],
            c.byref(c.c_float(beta)),
            *operands[4:],
            chosen,
            c.c_void_p(self.workspace + workspace[0]),
            c.c_size_t(workspace[1]),
            self.stream,
        )
        self.ok(lt.cublasLtMatmulDescDestroy(descriptor), lt.cublasLtMatmulPreferenceDestroy(preference))
        self.ok(*map(lt.cublasLtMatrixLayoutDestroy, layouts))
        return status

    def assert_holds(self, matrix: Matrix, value: Callable[[int, int], float]) -> None:
        """The gaps between columns must be as they were."""
        values = list(matrix.values)
        for row, column in itertools.product(range(matrix.rows), range(matrix.columns)):
            values[column * matrix.leading + row] = value(row, column)
        expected = packed(values, matrix.kind)
        out = c.create_string_buffer(len(expected))
        self.ok(cuda.cuMemcpyDtoHAsync_v2(out, c.c_void_p(matrix.address), c.c_size_t(len(out)), self.stream))
        self.assertEqual(out.raw, expected)

    def test_every_type_and_transposition_multiplies(self) -> None:
        m, n, k = 19, 7, 21
        kinds = ((BF16, BF16), (BF16, F32), (F16, F16), (F16, F32), (F32, F32))
        for (kind, result), flips_a, flips_b in itertools.product(kinds, (False, True), (False, True)):
            a = self.matrix(kind, *((k, m) if flips_a else (m, k)))
            b = self.matrix(kind, *((n, k) if flips_b else (k, n)))
            d = self.matrix(result, m, n)
            self.ok(self.multiply([a, b, d, d], (flips_a, flips_b), beta=3))
            self.assert_holds(
                d,
                lambda row, column: (
                    2 * sum(a.at(row, i, flips_a) * b.at(i, column, flips_b) for i in range(k))
                    + 3 * d.at(row, column)
                ),
            )

    def test_a_beta_of_zero_does_not_read_c(self) -> None:
        ones, d = self.matrix(F32, 4, 4, 1), self.matrix(F32, 4, 4)
        self.ok(self.multiply([ones, ones, self.matrix(F32, 4, 4, math.nan), d]))
        self.assert_holds(d, lambda *_: 8)

    def test_the_planted_fault_shows(self) -> None:
        finished = run_alone("Products.test_a_beta_of_zero_does_not_read_c", CUDASIM_CUBLASLT="wrong")
        self.assertIn("AssertionError: b'", finished.stderr)

    def test_a_product_is_replayed_until_its_memory_is_freed(self) -> None:
        ones, d = self.matrix(F32, 4, 4, 1), self.matrix(F32, 4, 4, 0)
        self.begin_capture()
        self.ok(self.multiply([ones, ones, d, d], beta=1))
        graph = self.end_capture()
        self.ok(*(cuda.cuGraphLaunch(graph, self.stream) for _ in range(3)))
        self.assert_holds(d, lambda *_: 24)
        self.ok(cuda.cuMemFree_v2(c.c_void_p(ones.address)), cuda.cuGraphLaunch(graph, self.stream))
        self.assertEqual(cuda.cuStreamSynchronize(self.stream), ILLEGAL_ADDRESS)

    if CARD == "sm_90":

        def test_a_kernel_must_wait_before_it_reads_a_product(self) -> None:
            out, a, d = self.array(0), self.matrix(F32, 8, 8), self.matrix(F32, 8, 8)
            self.ok(self.multiply([a, a, d, d]))
            self.ok(self.queue("wait_then_signal", out, out, c.c_void_p(d.address), early=True))
            self.assertEqual(cuda.cuStreamSynchronize(self.stream), LAUNCH_FAILED)

    def test_a_misuse_is_refused(self) -> None:
        a, d = self.matrix(F32, 4, 4), self.matrix(F32, 4, 4)
        shifted = replace(a, address=a.address + 4)
        invalid = {
            "shapes": self.multiply([a, replace(a, rows=3), d, d]),
            "leading dimension": self.multiply([replace(a, leading=3), a, d, d]),
            "bounds": self.multiply([replace(a, leading=9), a, d, d]),
            "in place": self.multiply([a, a, replace(d, leading=4), d]),
            "output over input": self.multiply([a, a, a, a]),
            "small workspace": self.multiply([a, a, d, d], workspace=(0, 512)),
            "misaligned workspace": self.multiply([a, a, d, d], workspace=(16, 1024)),
            "workspace bounds": self.multiply([a, a, d, d], workspace=(0, 4096)),
            "algorithm": self.multiply([a, a, d, d], asks_heuristic=False),
        }
        self.assertEqual(invalid, dict.fromkeys(invalid, LT_INVALID_VALUE))
        self.assertEqual(self.multiply([a, replace(a, kind=BF16), d, d]), LT_NOT_SUPPORTED)
        self.assertEqual(self.multiply([shifted, a, d, d]), LT_NOT_SUPPORTED)
        self.ok(self.multiply([shifted, a, d, d], alignment=4))


if __name__ == "__main__":
    unittest.main()

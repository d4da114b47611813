"""The driver's constants, the compiled kernels, and the cases that the tests build on."""

import ctypes as c
import math
import os
import random
import struct
import subprocess
import sys
import unittest
from collections.abc import Callable, Sequence
from pathlib import Path

cuda, nvrtc = c.CDLL("libcuda.so.1"), c.CDLL("libnvrtc.so")
SELFTEST = Path(__file__).parent.with_name("selftest.py")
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
    source = SELFTEST.with_suffix(".cu").read_text()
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
    command = [sys.executable, str(SELFTEST), test]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

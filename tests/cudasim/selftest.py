"""Shows that the simulator computes right and catches faults. Run `./cudasim python3 selftest.py`."""

import ctypes as c
import math
import os
import random
import struct
import subprocess
import sys
import threading
import unittest
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest import mock

cuda, nvrtc = c.CDLL("libcuda.so.1"), c.CDLL("libnvrtc.so")
CARD = os.environ["CUDASIM_CARD"]
INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, UNSUPPORTED_PTX_VERSION = 1, 2, 201, 222
ILLEGAL_ADDRESS, MISALIGNED_ADDRESS, LAUNCH_FAILED, NOT_SUPPORTED = 700, 716, 719, 801
RELEASE_THRESHOLD, RESERVED_MEM_CURRENT = 4, 5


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
TABLES = {"exact": ("float", EXACT), "near": ("float", CLOSE), "integer": ("int", INTEGER)}


def compiled() -> bytes:
    source = Path(__file__).with_suffix(".cu").read_text()
    for name, (kind, formulas) in TABLES.items():
        body = "".join(
            f"out[{row} * blockDim.x + threadIdx.x] = {text};" for row, text in enumerate(formulas)
        )
        each = f"[=]({kind} a, {kind} b) {{ {body} }}"
        source += f"KERNEL({name}, {kind}) {{ {each}(a[threadIdx.x], b[threadIdx.x]); }}\n"
    include = os.environ["CUDA_PATH"] + "/include"
    options = [text.encode() for text in (f"-arch={CARD}", f"-I{include}", f"-I{include}/cccl", "-lineinfo")]
    program, text = c.c_void_p(), c.create_string_buffer(1 << 22)
    nvrtc.nvrtcCreateProgram(c.byref(program), source.encode(), None, 0, None, None)
    failed = nvrtc.nvrtcCompileProgram(program, len(options), (c.c_char_p * len(options))(*options))
    (nvrtc.nvrtcGetProgramLog if failed else nvrtc.nvrtcGetPTX)(program, text)
    assert not failed, text.value.decode()
    return text.value


PTX = compiled()


class Simulator(unittest.TestCase):
    def setUp(self) -> None:
        random.seed(0)
        context, self.module = c.c_void_p(), c.c_void_p()
        self.ok(
            cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(c.byref(context), 0), cuda.cuCtxSetCurrent(context)
        )
        self.addCleanup(cuda.cuDevicePrimaryCtxRelease_v2, 0)
        self.ok(cuda.cuModuleLoadData(c.byref(self.module), PTX))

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
            self.doCleanups()
            self.setUp()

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

    def free_bytes(self) -> int:
        free, total = c.c_size_t(), c.c_size_t()
        self.ok(cuda.cuMemGetInfo_v2(c.byref(free), c.byref(total)))
        return free.value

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


if __name__ == "__main__":
    unittest.main()

"""Kernels compute right, and their faults are caught."""

import ctypes as c
import math
import os
import random
import struct
import subprocess
import sys
import threading
from unittest import mock

from .harness import (
    CARD,
    CLOSE,
    FLUSHED,
    ILLEGAL_ADDRESS,
    ILLEGAL_INSTRUCTION,
    INVALID_CONTEXT,
    INVALID_VALUE,
    LAUNCH_FAILED,
    MISALIGNED_ADDRESS,
    NOT_SUPPORTED,
    OUT_OF_MEMORY,
    PTX,
    RELEASE_THRESHOLD,
    RESERVED_MEM_CURRENT,
    TABLES,
    UNSUPPORTED_PTX_VERSION,
    Case,
    compiled,
    cuda,
    single,
)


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

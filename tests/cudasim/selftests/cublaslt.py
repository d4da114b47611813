"""The stand-in for cuBLASLt."""

import ctypes as c
import itertools
import math
import random
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from .harness import (
    BF16,
    CARD,
    F16,
    F32,
    ILLEGAL_ADDRESS,
    LAUNCH_FAILED,
    LT_INVALID_VALUE,
    LT_NOT_SUPPORTED,
    StreamCase,
    cuda,
    run_alone,
    short,
)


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

"""Shows that the simulator computes right and catches faults. Run `./cudasim python3 selftest.py`."""

import unittest

from selftests.cublaslt import Products
from selftests.kernels import Simulator
from selftests.nccl import Collectives
from selftests.streams import EarlyStarts, Graphs, Streams

# unittest runs the cases that it finds in this module.
__all__ = ["Collectives", "EarlyStarts", "Graphs", "Products", "Simulator", "Streams"]

if __name__ == "__main__":
    unittest.main()

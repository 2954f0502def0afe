from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.engines.cpu.kernels.running import on_target
from tests.oracle import normal, parse

# Each layer keeps what it prepared in a thread's scratch, where the next one must not find it.
LAYERS = "\n".join(
    f"c{n} = Conv<pads = [1, 1, 1, 1]>(x{n}, w) x{n + 1} = Tanh(c{n})" for n in range(6)
)
MODEL = parse(f"g (float[1, 32, 12, 12] x0) => (x6) {{ {LAYERS} }}", w=normal(32, 32, 3, 3) / 9)


@pytest.mark.parametrize(("threads", "callers"), [(2, 1), (5, 1), (3, 4)])
def test_any_sharing_of_the_work_gives_the_bits_of_a_single_thread(threads, callers):
    requests = [{"x0": normal(1, 32, 12, 12, seed=seed)} for seed in range(4)]
    with on_target(MODEL, threads=1) as alone:
        expected = [alone.run(request)["x6"] for request in requests]
    with on_target(MODEL, threads=threads) as graph, ThreadPoolExecutor(callers) as pool:
        results = pool.map(lambda n: graph.run(requests[n % 4])["x6"], range(1500))
        assert all(np.array_equal(y, expected[n % 4]) for n, y in enumerate(results))

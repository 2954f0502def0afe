import numpy as np

from app.workers.wired_runs import copy_if_borrowed
from tests.oracle import run


def test_a_sequence_output_does_not_change_with_the_region_of_its_input():
    region = np.float32([1, 2, 3, 4])
    model = "g (float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x, x) }"
    sequence = copy_if_borrowed(run(model, {"x": region[2:]})["y"], [region])
    region[:] = 0
    assert [tensor.tolist() for tensor in sequence] == [[3, 4], [3, 4]]

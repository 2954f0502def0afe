"""Small models and shorthands that the runtime's tests share."""

import numpy as np

from tests.oracle import assert_close, compiled, normal, oracle, parse


def two_layers(seed=0, batch="N"):
    """It has weights, and an activation that goes through scratch memory.

    `w2` is positive, so no output is the result of cancellation.
    """
    return parse(
        f"""g (float[{batch}, 16] x) => (float[{batch}, 8] y) {{
            [first] h = MatMul(x, w1)
            [bend] r = Relu(h)
            [second] y = MatMul(r, w2)
        }}""",
        w1=normal(16, 32, seed=seed),
        w2=abs(normal(32, 8, seed=seed)),
    )


def rows(count):
    return {"x": normal(count, 16)}


def floats(*values):
    return np.array(values, np.float32)


def check_without_waiting(model, *requests, magnitude=0):
    """Each request gets the oracle's answer from what was compiled ahead. Gives the summary."""
    expected = oracle(model)
    with compiled(model) as graph:
        graph.program.load()
        for inputs in requests:
            assert_close(graph.program.run(inputs), expected(inputs), magnitude=magnitude)
        return graph.program.summary()


def saved(model, folder, name="model.onnx"):
    (folder / name).write_bytes(model.SerializeToString())
    return folder / name


def variants(graph, index=0):
    return graph.program.summary().slices[index].variants


def kinds(graph, index=0):
    return sorted(variant.kind for variant in variants(graph, index))

import numpy as np
import pytest

from app.engines.host.segments import build_segment
from app.engines.host.sessions import HostSession
from app.errors import RunError
from tests.oracle import oracle, parse


@pytest.mark.parametrize(
    "node",
    [
        "SequenceInsert(s, x, at)",
        "SequenceInsert(s, x)",
        "SequenceErase(s, at)",
        "SequenceErase(s)",
        "SequenceAt(s, at)  y = SequenceConstruct(x, t)",
    ],
)
def test_lists_agree_with_onnx_runtime_at_each_position(node):
    body = f"[step] {'t' if 'y =' in node else 'y'} = {node}"
    model = parse(f"g (seq(int64[]) s, int64[1] x, int64 at) => (seq(int64[]) y) {{ {body} }}")
    expected, segment = oracle(model), build_segment(model)
    assert segment.library == "lists"
    for position in range(-5, 6):
        given = [np.array([n]) for n in range(3)]
        values = {"s": given, "x": np.array([9]), "at": np.array(position)}
        try:
            wanted = expected(values)["y"]
        except Exception:
            with pytest.raises(RunError, match=f"'step': the position {position} is outside"):
                HostSession(segment, 1).run(values)
        else:
            HostSession(segment, 1).run(values)
            np.testing.assert_array_equal(values["y"], wanted)
        assert len(given) == 3

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from app.compiler.formulas import FormulaTable, evaluate
from app.compiler.memory import ALIGNMENT, Block, aligned, plan_offsets
from app.compiler.sizes import substitute, symbol

ROWS, COLUMNS = symbol("rows"), symbol("columns")
HINTS = {"rows": 2, "columns": 128}


@st.composite
def blocks(draw):
    size = draw(st.integers(1, 500)) * draw(st.sampled_from([1, ROWS, COLUMNS, ROWS * COLUMNS]))
    first = draw(st.integers(0, 12))
    return Block(size, substitute(aligned(size), HINTS), first, first + draw(st.integers(0, 6)))


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(blocks(), max_size=14), st.integers(1, 300), st.integers(1, 300))
def test_live_blocks_never_overlap_at_sizes_that_were_not_planned_for(drawn, rows, columns):
    table, symbols = FormulaTable(), {"rows": rows, "columns": columns}
    slots, whole = plan_offsets(drawn, table)
    values = evaluate(table.formulas, symbols)
    spans = [
        (values[s], values[s] + substitute(b.bytes, symbols))
        for s, b in zip(slots, drawn, strict=True)
    ]
    assert all(start % ALIGNMENT == 0 and end <= values[whole] for start, end in spans)
    for (a, here), (b, there) in itertools.combinations(zip(drawn, spans, strict=True), 2):
        if a.first <= b.last and b.first <= a.last:
            assert here[1] <= there[0] or there[1] <= here[0]


def test_a_chain_needs_room_for_only_its_largest_neighbours():
    sizes, table = [640, 1280, 320, 1280, 640], FormulaTable()
    _, whole = plan_offsets([Block(size, size, n, n + 1) for n, size in enumerate(sizes)], table)
    assert evaluate(table.formulas, {})[whole] == 640 + 1280

import random
from itertools import pairwise

import pytest

from api.dashboard.memory_plot import plots_of
from api.dashboard.picture import draw
from api.dashboard.traffic import Traffic
from app.runtime.reports import BufferReport, DebugFlag, TaskReport
from app.services.stats import RunStats
from app.workers.messages import Ran
from tests.oracle import compiled, normal, parse


def task(number, reads):
    buffers = [BufferReport(n, "", "float32", (), "refreshable", 0, 4, 0, 0, 0) for n in reads]
    result = BufferReport(number, "", "float32", (), "refreshable", 0, 4, 0, 0, 0)
    place = (number, number // 500, "main", "body", "kernel", "cpu", 0)
    return TaskReport(*place, "add", 0, (), tuple(buffers), (result,), None)


@pytest.mark.parametrize("reach", [0, 1, 6, 2000])
def test_2000_boxes_never_overlap_and_have_about_the_shape_of_a_screen(reach):
    chance = random.Random(reach)
    earlier = [range(max(n - reach, 0), n) for n in range(2000)]
    reads = [chance.sample(among, min(len(among), 2)) for among in earlier]
    picture = draw([task(n, reads[n]) for n in range(2000)], ())
    corners = {(box.x, box.y) for box in picture.boxes}
    assert len(corners) == 2000
    columns = sorted({x for x, _ in corners})
    assert min(b - a for a, b in pairwise(columns)) > picture.box_width
    assert 0.7 < columns[-1] / max(y for _, y in corners) < 3
    expected = {(source, n) for n in range(2000) for source in reads[n]}
    assert {(edge.source, edge.target) for edge in picture.edges} == expected


def test_edges_lead_through_the_host_engine_into_the_next_slice():
    model = """g (float[N] x) => (int64[1, M] y) {
        [before] r = Relu(x)  [host] i = NonZero(r)  [after] y = Add(i, i)
    }"""
    with compiled(model) as graph:
        graph.run({"x": normal(9)})
        picture = draw(graph.program.debug({DebugFlag.TASKS}).tasks, ())
    names = {box.task.id: box.task.nodes[0] for box in picture.boxes}
    edges = [(names[edge.source], names[edge.target]) for edge in picture.edges]
    assert edges == [("before", "host"), ("host", "after")]


def test_the_plot_has_the_planners_total_and_lower_bound():
    text = """g (float[64, 32] x) => (float[64, 32] y) {
        a = MatMul(x, w)  b = MatMul(a, w)  s = Softmax(b)  c = MatMul(s, w)  d = Add(a, c)
        y = MatMul(d, w)
    }"""
    with compiled(parse(text, w=normal(32, 32))) as graph:
        (plot,) = plots_of(graph.program.debug({DebugFlag.PLAN}))
        summary = graph.program.summary()
    assert plot.lower_bound == summary.feature_lower_bound_bytes
    assert plot.planned == summary.refreshable_feature_bytes


def test_traffic_shows_the_last_seconds_and_not_the_whole_past():
    traffic, stats = Traffic(), RunStats()

    def answer(count, milliseconds):
        for _ in range(count):
            stats.succeeded(Ran(0, [], 1, 0, 0, 0, 0), 0, milliseconds * 10**6)

    answer(1000, 900)
    assert traffic.load(1, stats, now=100).per_second is None
    for second in range(101, 106):
        answer(40, 3)
        load = traffic.load(1, stats, now=second)
    assert (load.per_second, load.mean, load.tail) == (40, pytest.approx(0.003), 0.005)
    assert traffic.load(1, stats, now=110).per_second == 0

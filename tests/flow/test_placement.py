import pytest

from app.flow.errors import FlowError
from app.flow.hosts import Hosts
from app.flow.memory import Shares, divide
from app.workers.errors import DeviceDownError
from tests.flow.client import ROWS, definition, function, graph
from tests.flow.machines import cluster_of
from tests.flow.test_flatten import planned


def deployed(cluster, on_host=False, **deployment):
    """A function that invokes a graph, and then three graphs, of which `c` is for a CPU."""
    nodes = {
        "f": function("moody", invokes={"k": {"graph": "two"}}, instances=2),
        "a": graph("two", "f.y"),
        "b": graph("two", "a.y"),
        "c": graph("two", "b.y", options={"device": "cpu"}),
    }
    return planned(definition([ROWS], {"deployment": deployment}, **nodes), cluster, on_host)


def tiers(placement):
    return {
        name: [" ".join(device.id for device in tier) for tier in site.tiers]
        for name, site in placement.sites.items()
    }


def groups(plan, placement):
    return ["".join(stage.name for stage in group) for group in placement.groups(plan)]


def test_without_a_section_graphs_take_the_gpus_and_hand_over_only_on_one_device():
    plan, placement = deployed(cluster_of(1, 0))
    gpu_first = ["0:1", "0:0 1:0"]
    assert tiers(placement) == dict.fromkeys(["f/k", "a", "b"], gpu_first) | {
        "f": ["0:0 1:0"],
        "c": ["0:0 1:0"],
    }
    assert [placement.engine(s) for s in plan.stages] == ["function", "device", "device", "cpu"]
    assert groups(plan, placement) == ["f", "ab", "c"]
    assert groups(*deployed(cluster_of(0))) == ["f", "abc"]


def test_a_section_places_ranges_spares_and_what_is_invoked():
    stages = {
        "f": {"devices": "1:1", "spares": "0~1:0"},
        "a": "0:1~2",
        "b": "1:1",
        "c": "0:0~2",
    }
    plan, placement = deployed(cluster_of(2, 1), stages=stages)
    assert tiers(placement) == {
        "f": ["1:0", "0:0"],
        "f/k": ["1:1", "0:0 1:0"],
        "a": ["0:1 0:2"],
        "b": ["1:1"],
        "c": ["0:0"],
    }
    assert groups(plan, placement) == ["f", "a", "b", "c"]


@pytest.mark.parametrize(
    ("stages", "words"),
    [
        ({"f/k": "0:0~3"}, "'f/k': This server has no device 0:2"),
        ({"a": {"devices": "0:0", "spares": "1:0"}}, "no device 1:0"),
        ({"a": {"devices": "0:0", "spares": "0:0"}}, "its own spare"),
        ({"a": "gpu"}, "is not node:device"),
        ({"z": "0:0"}, "no such stage"),
        ({"c": "0:1"}, "'c': its options .* do not let it run on 0:1"),
    ],
)
def test_a_placement_that_cannot_be_honoured_is_refused(stages, words):
    with pytest.raises(FlowError, match=words):
        deployed(cluster_of(1), stages=stages)


def test_a_session_on_the_host_refuses_even_a_spare_gpu():
    with pytest.raises(FlowError, match=r"'a'.*placed on the host"):
        deployed(cluster_of(1), True, stages={"a": {"devices": "0:0", "spares": "0:1"}})


def test_processes_spread_over_the_primaries_and_take_a_spare_only_when_none_is_left():
    cluster = cluster_of(0, 0, 0)
    _, placement = deployed(cluster, stages={"f": {"devices": "1~2:0", "spares": "0:0"}})
    hosts, spare = Hosts(cluster, placement.sites), cluster.device("0:0")

    def chosen(*down):
        for number, node in cluster.nodes.items():
            node.alive = number not in down
        return [hosts.choose("f", instance).id for instance in range(2)]

    assert chosen() == ["1:0", "2:0"]
    assert chosen(1) == ["2:0", "2:0"]
    assert chosen(1, 2) == ["0:0", "0:0"]
    assert not hosts.is_relieved("f", spare)
    with pytest.raises(DeviceDownError):
        chosen(0, 1, 2)
    assert chosen(2) == ["1:0", "1:0"]
    assert hosts.is_relieved("f", spare)


def test_a_limit_gives_each_what_it_needs_and_an_equal_part_of_the_rest():
    cluster = cluster_of(0)
    device, functions = cluster.device("0:0"), [(deployed(cluster)[0].stages[0], 20)]
    assert divide(device, 200, 100, functions) == Shares(120, {"f": 40})
    with pytest.raises(FlowError, match=r"140 bytes .* \(its graphs 100, 'f' 2 x 20\)"):
        divide(device, 139, 100, functions)

from tests.live_server import expect_problem
from tests.small_models import LOOKUP, UNKNOWN_OPERATOR, scale


def factor(graph, suffix=""):
    return graph.post("/run" + suffix, json={"inputs": {"x": [[1, 1]]}}).json()["outputs"]["y"][0][
        0
    ]


def numbers(graph):
    return [version["version"] for version in graph.get("/versions").json()["items"]]


def test_the_old_version_serves_until_the_new_one_has_compiled(graph):
    graph.add(scale(1), {"max_variants": 3})
    graph.add(scale(2), compile=False)
    assert factor(graph) == 1
    graph.post("/compile?wait=true")
    assert (factor(graph), factor(graph, "?version=1")) == (2, 1)
    assert graph.get().json()["own_options"] == {"max_variants": 3}


def test_a_version_that_fails_changes_nothing_for_callers(graph):
    graph.add(scale(1))
    assert graph.put(UNKNOWN_OPERATOR, {"precision": "strict"}).status_code == 422
    assert (factor(graph), graph.post("/load").json()["state"]) == (1, "loaded")
    expect_problem(graph.http.put(graph.path + "/pin", json={"version": 2}), 409, "compile_failed")
    assert graph.add(scale(3))["own_options"] == {}


def test_a_rollback_holds_until_it_is_unpinned(graph):
    graph.add(scale(1))
    expect_problem(graph.post("/rollback"), 409, "no_earlier_version")
    graph.add(scale(2))
    assert graph.post("/rollback").json()["pinned_version"] == 1
    graph.add(scale(3))
    assert factor(graph) == 1
    graph.delete("/pin")
    assert factor(graph) == 3


def test_pruning_spares_the_version_that_serves_and_numbers_are_not_reused(graph):
    for each in (1, 2, 3):
        graph.add(scale(each))
    graph.http.put(graph.path + "/pin", json={"version": 1})
    graph.post("/prune")
    assert numbers(graph) == [1, 3]
    expect_problem(graph.delete("/versions/1"), 409, "version_in_use")
    assert graph.delete("/versions/3").status_code == 204
    graph.add(scale(4))
    assert graph.delete("/versions/1", force=True).status_code == 204
    assert (numbers(graph), factor(graph)) == ([4], 4)
    expect_problem(graph.delete("/versions/4", force=True), 409, "only_version")


def test_inherited_options_that_no_longer_fit_can_be_unset_with_the_upload(graph):
    graph.add(scale(), {"input_shapes": {"x": [1, 2]}})
    expect_problem(graph.put(LOOKUP), 422, "invalid_option", "inherits")
    graph.add(LOOKUP, {"input_shapes": None})
    assert graph.run(i=[1]) == {"y": [20]}

import io
import json
import re
import subprocess
from pathlib import Path

import onnx
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.live_server import PATIENCE_SECONDS
from tests.small_models import SUM_AND_QUOTIENT, identity, scale, text_model
from tests.tools import find_tool

HOSTILE = "<script>alert(1)</script>"
LAYERS = text_model(
    """layers (float[1, 2] x) => (float[1, 2] y) <float[2, 2] w = {1, 0, 1, 2}> {
        [first] hidden = MatMul(x, w)
        [second] y = MatMul(hidden, w)
    }"""
)


@pytest.fixture(scope="module")
def browser():
    program = find_tool("chromium", "chromium-browser", "google-chrome")
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def is_console_error(line):
    """The upload form's check for an existing graph gets a 404, which the browser logs."""
    is_graph_lookup = re.search(r"/api/v1/sessions/[^/]+/graphs/[^/]+$", line.location["url"])
    return line.type == "error" and not (is_graph_lookup and "404" in line.text)


@pytest.fixture
def page(browser, server):
    """It fails the test on an error in the console, a dialog, or a request to another address."""
    trouble = []
    with browser.new_context(base_url=server.url) as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        page.on("console", lambda line: is_console_error(line) and trouble.append(line.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda call: server.url in call.url or trouble.append(call.url))
        yield page
    assert trouble == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def open_tab(page, name):
    page.get_by_role("navigation", name="Sections").get_by_role("link", name=name).click()


def address(graph, tab=""):
    return graph.path.removeprefix("/api/v1") + tab


def drop(page, name, content):
    files = page.evaluate_handle(
        """([name, text]) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([text], name));
            return transfer;
        }""",
        [name, content.decode()],
    )
    page.locator(".drop").dispatch_event("drop", {"dataTransfer": files})


def test_a_model_goes_from_upload_to_its_debug_dump(page, server):
    page.goto("/sessions")
    page.get_by_label("Name").fill("studio")
    press(page, "Create session")
    expect(page.get_by_text("No graphs yet")).to_be_visible()

    drop(page, "two layers.onnxtxt", LAYERS)
    expect(page.get_by_label("Name")).to_have_value("two-layers")
    press(page, "Upload and compile")
    expect(page.get_by_text("What the compiler made")).to_be_visible()
    expect(page.locator(".figure").first).to_contain_text("for 2 ONNX nodes")

    open_tab(page, "Settings")
    page.get_by_role("combobox", name="precision").select_option(label="strict")
    with server.paused("compiler_main"):
        press(page, "Save options")
        expect(page.get_by_text("Compiling version 1")).to_be_visible()
        open_tab(page, "Summary")
        expect(page.get_by_role("progressbar")).to_be_visible()
    expect(page.get_by_text("at the precision strict")).to_be_visible()

    open_tab(page, "Graph")
    page.locator("[data-task]").first.click()
    expect(page.locator("#code")).to_contain_text("define void @kernel")

    open_tab(page, "Memory")
    expect(page.locator(".plot rect")).to_have_count(1)
    page.get_by_label("New region").fill("arena")
    press(page, "Create region")
    page.get_by_role("combobox", name="Memory").select_option("feature")
    page.get_by_label("Offset", exact=True).fill("4096")
    press(page, "Set memory base")
    expect(page.locator(".region-map")).to_have_text("two-layers: feature")
    graph = server.graph("two-layers", "studio")
    (base,) = graph.get("/memory-bases").json()["bases"]
    assert (base["region"], base["offset"]) == ("arena", 4096)

    open_tab(page, "Try it")
    page.get_by_label("The values of x").fill("[[1, 2]]")
    press(page, "Run")
    expect(page.locator(".output pre")).to_have_text("[[7, 8]]")
    printed = subprocess.check_output(["bash", "-c", page.locator("#curl").inner_text()])
    assert json.loads(printed) == {"outputs": {"y": [[7, 8]]}}

    open_tab(page, "Debug dump")
    page.get_by_label("Search the dump").fill("second")
    expect(page.locator("#tree mark").first).to_have_text("second")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download JSON").click()
    assert json.loads(Path(download.value.path()).read_text())["traceEvents"]

    press(page, "Delete")
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(page.get_by_text("No graphs yet")).to_be_visible()


@pytest.mark.parametrize(
    ("first", "second", "name"),
    [("pet_猫.onnx", "pet_犬.onnx", "pet_-"), ("model.onnx", "model.onnx", "model")],
)
def test_upload_under_a_taken_name_asks_first(page, server, first, second, name):
    graph = server.graph(name)
    page.goto("/sessions/default")
    drop(page, first, scale(2))
    press(page, "Upload and compile")
    page.wait_for_url("**" + address(graph))

    page.goto("/sessions/default")
    drop(page, second, scale(3))
    for choice in ("Cancel", "Add a version"):
        press(page, "Upload and compile")
        expect(page.get_by_role("dialog")).to_contain_text(f"The graph {name} exists")
        assert graph.get().json()["latest_version"] == 1
        press(page, choice)
    page.wait_for_url("**" + address(graph))
    assert graph.get().json()["latest_version"] == 2
    graph.delete().raise_for_status()


def test_optional_input_is_sent_only_when_chosen(page, graph):
    graph.add(text_model("g (float[2] x, float[2] k = {10, 20}) => (float[2] y) { y = Mul(x, k) }"))
    page.goto(address(graph, "/try"))
    press(page, "Run")
    expect(page.locator(".output pre")).to_have_text("[10, 20]")
    page.locator("[data-name=k] select").select_option("typed")
    page.get_by_label("The values of k").fill("[3, 5]")
    press(page, "Run")
    expect(page.locator(".output pre")).to_have_text("[3, 5]")


def test_names_from_a_model_show_as_text_on_every_page(page, graph):
    model = onnx.parser.parse_model(
        text_model(
            """odd (float[N, 2] x) => (float[N, 2] y, int64[2, M] z)
            <float[2, 2] w = {1, 0, 1, 2}> { h = MatMul(x, w) y = MatMul(h, w) z = NonZero(y) }"""
        ).decode()
    )
    for node in model.graph.node:
        node.name = HOSTILE
        for names in (node.input, node.output):
            names[:] = [name + HOSTILE for name in names]
    for value in (*model.graph.input, *model.graph.output, *model.graph.initializer):
        value.name += HOSTILE
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = HOSTILE
    graph.add(model.SerializeToString())
    assert graph.post("/runs", json={"inputs": {"x" + HOSTILE: [1]}}).status_code == 202

    def shows_as_text(path, place="main", act=lambda: None):
        page.goto(path)
        act()
        expect(page.locator(place)).to_contain_text(HOSTILE)
        assert page.locator("script:not([src])").count() == 0

    for path in ("/", "/jobs", "/sessions/default"):
        shows_as_text(path, "#jobs")
    for tab in ("", "/memory", "/compiler"):
        shows_as_text(address(graph, tab))
    shows_as_text(
        address(graph, "/picture"), "#task", lambda: page.locator("#picture").press("ArrowDown")
    )
    shows_as_text(address(graph, "/try"), "#result", lambda: press(page, "Run"))
    shows_as_text(address(graph, "/profile"), "#profile", lambda: press(page, "Profile"))
    shows_as_text(address(graph, "/verify"), "#verification", lambda: press(page, "Verify"))
    shows_as_text(
        address(graph, "/debug"), "#tree", lambda: page.get_by_role("searchbox").fill("alert")
    )


def test_outputs_show_non_finite_numbers_and_all_digits_of_an_integer(page, graph):
    graph.add(SUM_AND_QUOTIENT)
    page.goto(address(graph, "/try"))
    page.get_by_label("The values of a").fill("[0, 1, 4]")
    page.get_by_label("The values of b").fill("[0, 0, 2]")
    press(page, "Run")
    expect(page.locator(".output pre").last).to_have_text('["NaN", "Infinity", 2]')

    graph.add(identity("int64"))
    page.reload()
    page.get_by_label("The values of x").fill("[9007199254740993]")
    press(page, "Run")
    expect(page.locator(".output pre")).to_have_text("[9007199254740993]")


def test_an_image_can_be_tried_once_its_preprocessing_is_compiled_in(page, graph):
    graph.add(
        text_model("m (float[N, 3, 8, 8] x) => (float[N, 3, 1, 1] y) { y = GlobalAveragePool(x) }")
    )
    page.goto(address(graph, "/try"))
    press(page, "Use ImageNet's preprocessing")
    expect(page.locator("#curl")).to_contain_text("-F")
    expect(page.get_by_role("progressbar")).to_have_count(0)
    Image.new("RGB", (20, 12), (255, 0, 0)).save(red := io.BytesIO(), "png")
    file = {"name": "red.png", "mimeType": "image/png", "buffer": red.getvalue()}
    page.locator("[type=file]").set_input_files(file)
    press(page, "Run")
    values = json.loads(page.locator(".output pre").inner_text())
    expected = [(1 - 0.485) / 0.229, -0.456 / 0.224, -0.406 / 0.225]
    assert [channel[0][0] for channel in values[0]] == pytest.approx(expected, abs=1e-3)


def test_the_api_docs_call_the_server_with_nothing_from_elsewhere(page):
    page.goto("/docs")
    page.get_by_text("List sessions").click()
    press(page, "Execute")
    expect(page.locator(".live-responses-table")).to_contain_text('"default"')

import io

import numpy as np
import pytest
from PIL import Image

from tests.live_server import expect_problem
from tests.small_models import COUNT_TO, scale, text_model

PASS_THROUGH = text_model("g (float[N, 3, H, W] x) => (float[N, 3, H, W] y) { y = Identity(x) }")
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)


def saved(picture, kind="PNG", **how):
    content = io.BytesIO()
    picture.save(content, kind, **how)
    return content.getvalue()


@pytest.fixture(scope="module")
def pictures(server):
    """Answers with its input's pixels, shifted by a parameter of the request."""
    graph = server.graph("pictures")
    graph.add(
        PASS_THROUGH, {"image_inputs": {"x": {"mode": "dynamic", "steps": [{"op": "normalize"}]}}}
    )
    return graph


def seen(graph, *files, **fields):
    answer = graph.post("/run", files=[("x", file) for file in files], data=fields)
    assert answer.status_code == 200, answer.text
    return np.array(answer.json()["outputs"]["y"]).transpose(0, 2, 3, 1)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGB", "PNG"), ("RGBA", "PNG"), ("P", "PNG"), ("1", "PNG"), ("L", "JPEG"), ("CMYK", "JPEG")],
)
def test_a_picture_of_any_mode_arrives_as_pillows_rgb(pictures, mode, kind):
    file = saved(Image.fromarray(PIXELS).convert(mode), kind)
    assert (
        seen(pictures, file)[0] == np.asarray(Image.open(io.BytesIO(file)).convert("RGB"))
    ).all()


def test_sixteen_bit_grey_is_scaled(pictures):
    levels = Image.fromarray(np.array([[0, 0x8080, 0xFFFF]], np.uint16))
    assert seen(pictures, saved(levels))[0, 0, :, 0].tolist() == [0, 128, 255]


def test_exif_orientation_is_applied(pictures):
    exif = Image.Exif()
    exif[0x0112] = 6
    file = saved(Image.fromarray(PIXELS), "JPEG", exif=exif)
    stored = np.asarray(Image.open(io.BytesIO(file)))
    assert (seen(pictures, file)[0] == np.rot90(stored, -1)).all()


def test_several_files_are_a_batch_and_other_fields_are_parameters(pictures):
    files = [saved(Image.fromarray(each)) for each in (PIXELS, 255 - PIXELS)]
    assert (
        seen(pictures, *files, **{"x.normalize.mean": "1.5"}) + 1.5 == [PIXELS, 255 - PIXELS]
    ).all()


def test_a_picture_may_be_the_whole_body_and_pixels_may_be_json(pictures):
    whole = pictures.post("/run", content=saved(Image.fromarray(PIXELS))).json()["outputs"]
    assert whole == pictures.run(x=[PIXELS.tolist()])


def test_what_is_not_a_whole_picture_is_refused(pictures):
    png = saved(Image.fromarray(PIXELS))
    for file in (png[:100], saved(Image.fromarray(PIXELS), "GIF"), b"cat.jpg", b""):
        expect_problem(pictures.post("/run", files={"x": file}), 400, "invalid_image")
    other_size = saved(Image.fromarray(PIXELS[1:]))
    mixed = pictures.post("/run", files=[("x", png), ("x", other_size)])
    expect_problem(mixed, 400, "invalid_input", "(10, 5)")
    expect_problem(pictures.post("/run", files={"z": png}), 400, "unknown_input")
    form = {"content-type": "multipart/form-data; boundary=b"}
    cut = b'--b\r\nContent-Disposition: form-data; name="x"\r\n\r\n[1'
    expect_problem(pictures.post("/run", content=cut, headers=form), 400, "cut_off")


def test_a_picture_with_too_many_pixels_is_refused_before_it_is_decoded(pictures):
    jpeg = saved(Image.fromarray(PIXELS), "JPEG")
    sides = jpeg.index(b"\xff\xc0") + 5
    huge = jpeg[:sides] + b"\xff\x00\xff\x00" + jpeg[sides + 4 :]
    expect_problem(pictures.post("/run", files={"x": huge}), 413, "too_large", "65280 x 65280")


def test_a_form_carries_plain_tensors_too_and_a_picture_there_gets_advice(graph):
    graph.add(scale())
    assert graph.post("/run", files={"x": (None, "[[1, 2]]")}).json() == {
        "outputs": {"y": [[2, 4]]}
    }
    refused = graph.post("/run", files={"x": saved(Image.fromarray(PIXELS))})
    expect_problem(refused, 400, "invalid_input", "image_inputs")


def test_the_query_gives_the_configuration_and_the_dimensions_before_and_after(graph):
    steps = [{"op": "resize", "shortest_side": 9}, {"op": "crop", "width": 8, "height": 7}]
    graph.add(PASS_THROUGH, {"image_inputs": {"x": {"steps": steps}}}, compile=False)
    info = graph.get("/image-inputs/x").json()
    assert (info["mode"], info["config"]["steps"][1]["width"]) == ("static", 8)
    assert [info[part]["shape"] for part in ("original", "before", "after")] == [
        ["N", 3, "H", "W"],
        ["N", "x_height", "x_width", 3],
        ["N", 3, 7, 8],
    ]
    expect_problem(graph.get("/image-inputs/y"), 404, "image_input_not_found")
    for config in ({"steps": [{"op": "blur"}]}, {"steps": [{"op": "resize", "width": 3}]}):
        expect_problem(graph.patch(image_inputs={"x": config}), 422, "invalid_option", "steps[0]")


def test_the_limits_on_pixels_and_nesting_can_be_set(start_server):
    graph = start_server(max_image_pixels=100, max_nesting=0).graph("g")
    expect_problem(graph.put(COUNT_TO), 422, "nested_too_deeply", "MAX_NESTING")
    graph.add(PASS_THROUGH, {"image_inputs": {"x": {"steps": [{"op": "normalize"}]}}})
    files = [("x", saved(Image.fromarray(PIXELS)))]
    assert graph.post("/run", files=files).status_code == 200
    expect_problem(graph.post("/run", files=files * 2), 413, "too_large", "MAX_IMAGE_PIXELS")

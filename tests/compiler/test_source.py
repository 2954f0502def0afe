import io
import pickle
import zipfile

import numpy as np
import onnx
import pytest

from app.compiler.signature import TensorSpec
from app.compiler.source import ModelFiles, read_model, read_signature, read_tensor
from app.errors import ModelError
from tests.oracle import parse, run
from tests.small_models import scale, text_model, with_external_weights


@pytest.fixture
def files_of(tmp_path):
    def write(content, **beside):
        for name, data in {"model": content, **beside}.items():
            (tmp_path / name).write_bytes(data)
        return ModelFiles.from_path(tmp_path / "model")

    return write


def checkpoint():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    return content.getvalue()


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (checkpoint(), "PyTorch checkpoint"),
        (pickle.dumps({"weight": 1}), "pickle"),
        (b'\x40\0\0\0\0\0\0\0{"w":{"dtype":"F32"}}', "safetensors"),
        (b'\x08\x01\0\0\0\0\0\0{"w":{"dtype":"F32"}}', "safetensors"),
        (b'\x80\x02\0\0\0\0\0\0{"w":{"dtype":"F32"}}', "safetensors"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"just words", "does not parse"),
        (b"\x01\xff\xfe", "binary data"),
        (b"g (float x) => (float y) { y = Relu(x) }", "opset"),
    ],
)
def test_a_file_that_is_not_a_model_is_named_for_what_it_is(files_of, content, name):
    with pytest.raises(ModelError, match=name):
        files_of(content)


def test_a_binary_model_cut_anywhere_is_reported_as_cut_off(files_of):
    model = onnx.parser.parse_model(scale().decode())
    del model.opset_import[1:]
    whole = model.SerializeToString()
    for length in range(1, len(whole)):
        with pytest.raises(ModelError, match="cut off"):
            files_of(whole[:length])


def test_text_with_a_byte_order_mark_and_crlf_is_the_same_model(files_of):
    clean = read_model(files_of(scale()))
    assert read_model(files_of(b"\xef\xbb\xbf" + scale().replace(b"\n", b"\r\n"))) == clean


def test_the_signature_leaves_out_inputs_that_have_an_initializer(files_of):
    text = "g (float[N, ?, 3] x, float[1] w = {1}, int8[] any) => (y) { y = Add(x, w) }"
    signature = read_signature(read_model(files_of(text_model(text))))
    assert signature.inputs == (
        TensorSpec("x", "float32", ("N", None, 3)),
        TensorSpec("any", "int8", None),
    )
    assert signature.outputs[0].dtype == "float32"


def test_a_name_that_is_not_utf8_is_refused(files_of):
    content = onnx.parser.parse_model(scale().decode()).SerializeToString()
    with pytest.raises(ModelError, match="UTF-8"):
        read_signature(read_model(files_of(content.replace(b"\x01N", b"\x01\xff"))))


def test_external_data_is_read_and_counts_in_the_digest(files_of):
    model, data = with_external_weights([1, 2], "w")
    other = files_of(model, w=bytes(8))
    files = files_of(model, w=data)
    assert read_tensor(files, read_model(files).graph.initializer[0]).tolist() == [1, 2]
    assert files.digest != other.digest


def test_short_external_data_is_reported_as_cut_off(files_of):
    model, data = with_external_weights([1, 2], "w")
    files = files_of(model, w=data[:5])
    with pytest.raises(ModelError, match="cut off"):
        read_tensor(files, read_model(files).graph.initializer[0])


@pytest.mark.parametrize("location", ["../w", "/w", "a/../../w", ""])
def test_external_data_cannot_lie_outside_the_folder(files_of, location):
    with pytest.raises(ModelError, match="beside the model"):
        files_of(with_external_weights([1, 2], location)[0])


def test_constant_string_keeps_a_trailing_nul():
    model = parse("g (string[N] x) => (bool[N] y) { y = Equal(x, text) }")
    model.graph.initializer.add(
        name="text", data_type=onnx.TensorProto.STRING, string_data=[b"a\0"]
    )
    assert run(model, {"x": np.array(["a\0", "a"], object)})["y"].tolist() == [True, False]

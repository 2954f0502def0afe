"""Recognises the files that people upload by mistake for an ONNX model."""

import re

_EXPORT = "Export the model to ONNX, such as with torch.onnx.export, and upload that file."
_UNPACK = "Unpack it and upload the .onnx file."

_FORMATS: tuple[tuple[bytes, str, str], ...] = (
    (rb"\Z", "empty", "Send the model as the body: curl -T model.onnx URL."),
    (
        rb"(\xef\xbb\xbf)?version https://git-lfs",
        "a Git LFS pointer",
        "Fetch the real file with `git lfs pull`.",
    ),
    (rb".{4}\0{4}\{\s*[\"}]", "a safetensors file, which holds weights but no graph", _EXPORT),
    (rb"PK\x03\x04.{26}[^\0]*\.pkl", "a PyTorch checkpoint", _EXPORT),
    (rb"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint or a Keras model", _EXPORT),
    (rb"\x80[\x02-\x05]", "a Python pickle, such as an old PyTorch checkpoint", _EXPORT),
    (rb"GGUF", "a GGUF file", _EXPORT),
    (rb"\x89HDF", "an HDF5 file, such as a Keras model", "Convert it with tf2onnx."),
    (rb"..\0\0TFL3", "a TensorFlow Lite model", "Convert it with tf2onnx."),
    (rb"..\0\0ORTM", "in ONNX Runtime's own format", "Upload the .onnx file it was made from."),
    (rb"\x93NUMPY", "a NumPy array", "Upload the .onnx file."),
    (rb"\x1f\x8b", "a gzip archive", _UNPACK),
    (rb"[^\x08].{256}ustar", "a tar archive", _UNPACK),
    (rb"\x89PNG|\xff\xd8\xff", "an image", "Upload the .onnx file."),
    (rb"(?i)\s*<(!doctype|html)", "a web page", "Download the raw file, not the page about it."),
    (rb"(\xef\xbb\xbf)?\s*[{\[]", "JSON", "Upload the .onnx file."),
)


def describe_other_format(head: bytes) -> str | None:
    """What a file that starts with `head` is and what to do instead, if it is a known mistake."""
    for pattern, name, remedy in _FORMATS:
        if re.match(pattern, head, re.DOTALL):
            return f"Expected an ONNX model, but the file is {name}. {remedy}"
    return None

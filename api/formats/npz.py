"""Tensors from and to NumPy's .npy and .npz files. Nothing is ever unpickled."""

import io
import tokenize
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np

from api.formats.json_tensors import dump_plain, widened
from api.wire import SizeLimit
from app.compiler.signature import Signature
from app.errors import InputError
from app.services.errors import RequestError
from app.workers.tensors import Tensor, element_type, is_container, tensor_of, value_of

NPZ = b"application/x-npz"
NPZ_MAGIC = b"PK"
NPY_MAGIC = b"\x93NUMPY"

_UNREADABLE = (
    ArithmeticError,
    EOFError,
    MemoryError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_npz(body: bytes, signature: Signature, limit: SizeLimit) -> list[Tensor]:
    with _reading(".npz"), zipfile.ZipFile(io.BytesIO(body)) as archive:
        entries = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
        if len(entries) < len(archive.infolist()):
            names = Counter(name.removesuffix(".npy") for name in archive.namelist())
            raise InputError(
                f"The .npz file has the array {names.most_common(1)[0][0]!r:.200} twice."
            )
        limit.check(sum(entry.file_size for entry in entries.values()))
        tensors = []
        for name, entry in entries.items():
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("it is compressed in a way that NumPy does not write")
            with archive.open(entry) as file:
                tensors.append(_read_array(name, file, signature))
        return tensors


def read_npy(body: bytes, signature: Signature) -> list[Tensor]:
    names = [spec.name for spec in signature.inputs]
    if len(names) != 1:
        raise InputError(f"A .npy file holds one tensor, but the model takes {names}. Send .npz.")
    with _reading(".npy"):
        return [_read_array(names[0], io.BytesIO(body), signature)]


@contextmanager
def _reading(kind: str) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        raise RequestError(
            f"The body is not a readable {kind} file: {error}", "invalid_body"
        ) from None


def _read_array(name: str, file: IO[bytes], signature: Signature) -> Tensor:
    array = np.lib.format.read_array(file, allow_pickle=False)
    if not array.itemsize:
        raise ValueError("its elements have no size")
    if array.dtype.kind == "S":
        array = np.strings.decode(array, "utf-8")
    elif array.dtype.kind not in "biufcU":
        array = array.view(_nameless_type(name, array.dtype, signature))
    tensor = tensor_of(name, array.astype(array.dtype.newbyteorder("="), copy=False))
    if isinstance(tensor.data, list):
        "".join(tensor.data).encode()  # Raises for a code point that is not text.
    return tensor


def _nameless_type(name: str, stored: np.dtype, signature: Signature) -> np.dtype:
    """NumPy saves bfloat16 and its kin as plain bytes, so the model says which it is."""
    for spec in signature.all_inputs:
        if spec.name == name and not is_container(spec.dtype):
            wanted = element_type(spec.dtype)
            if stored.str[1:] == wanted.str[1:] and stored.names is None:
                return wanted
    raise InputError(f"Input {name!r} has the type {stored}, which the model does not take.")


def write_npz(tensors: list[Tensor]) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for tensor in tensors:
            with archive.open(f"{tensor.name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, _portable(tensor), allow_pickle=False)
    return content.getvalue()


def _portable(tensor: Tensor) -> np.ndarray:
    """An array that NumPy alone can load. A sequence or map becomes its JSON text."""
    if is_container(tensor.dtype):
        return np.array(dump_plain(tensor.content[0]).decode())
    array: np.ndarray = value_of(tensor)
    if tensor.dtype == "string":
        return array.astype(str)
    return array if array.dtype.isbuiltin == 1 else widened(array)

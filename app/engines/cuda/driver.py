"""The few calls of NVIDIA's driver that Graphkiln makes itself, through ctypes."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, partial
from typing import Any

OUT_OF_MEMORY = 2

SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDeviceTotalMem_v2": (POINTER(c_size_t), c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxSetCurrent": (c_void_p,),
    "cuModuleLoadData": (POINTER(c_void_p), c_char_p),
    "cuModuleUnload": (c_void_p,),
    "cuModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "cuFuncSetAttribute": (c_void_p, c_int, c_int),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
    "cuMemcpyHtoDAsync_v2": (c_void_p, c_void_p, c_size_t, c_void_p),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_void_p, c_size_t, c_void_p),
    "cuStreamCreate": (POINTER(c_void_p), c_uint),
    "cuGraphLaunch": (c_void_p, c_void_p),
    "cuStreamSynchronize": (c_void_p,),
}


class Attribute(IntEnum):
    """Named as in cuda.h, without the prefix."""

    DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
    DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
    DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
    DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
    FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
    STREAM_NON_BLOCKING = 1


class CudaError(RuntimeError):
    def __init__(self, call: str, code: int, text: str) -> None:
        super().__init__(f"{call} failed: {text} (CUDA error {code})")
        self.code = code


@dataclass(frozen=True)
class Card:
    model: str
    capability: int
    processors: int
    shared_bytes: int
    memory_bytes: int


@cache
def cuda() -> ctypes.CDLL:
    """Each call raises CudaError if it fails. Without a driver, this raises OSError."""
    library = ctypes.CDLL("libcuda.so.1")
    for name, parameters in SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes = parameters
        if name != "cuGetErrorString":
            function.errcheck = partial(_check, library)
    library.cuInit(0)
    return library


def _check(library: ctypes.CDLL, code: int, function: Any, _: object) -> int:
    if code:
        text = c_char_p()
        library.cuGetErrorString(code, byref(text))
        raise CudaError(function.__name__, code, (text.value or b"unknown").decode())
    return code


def _result(function: Any, *arguments: object) -> int:
    """What a call writes through its first parameter."""
    result = function.argtypes[0]._type_()
    function(byref(result), *arguments)
    return int(result.value)


def cards() -> list[Card]:
    """It makes no context, and so takes no memory on a GPU."""
    return [_card(number) for number in range(_result(cuda().cuDeviceGetCount))]


def _card(number: int) -> Card:
    device, name = _result(cuda().cuDeviceGet, number), ctypes.create_string_buffer(256)
    cuda().cuDeviceGetName(name, len(name), device)
    processors, major, minor, shared = (
        _result(cuda().cuDeviceGetAttribute, attribute, device)
        for attribute in Attribute
        if attribute.name.startswith("DEVICE")
    )
    memory = _result(cuda().cuDeviceTotalMem_v2, device)
    return Card(name.value.decode(), 10 * major + minor, processors, shared, memory)


def primary_context(number: int) -> int:
    """The one that torch uses too."""
    return _result(cuda().cuDevicePrimaryCtxRetain, _result(cuda().cuDeviceGet, number))


def new_stream() -> int:
    """It does not wait for the default stream."""
    return _result(cuda().cuStreamCreate, Attribute.STREAM_NON_BLOCKING)


def load_function(cubin: bytes, name: str, shared_bytes: int) -> tuple[int, int]:
    """The module, and the function in it."""
    module = _result(cuda().cuModuleLoadData, cubin)
    function = _result(cuda().cuModuleGetFunction, module, name.encode())
    limit = Attribute.FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    cuda().cuFuncSetAttribute(function, limit, shared_bytes)
    return module, function

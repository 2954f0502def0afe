import os
import re
import subprocess
import sys
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, sizeof
from importlib.util import find_spec
from pathlib import Path

from app.engines.cuda import driver


def test_every_generator_compiles_to_a_cubin(pytestconfig):
    settings = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.engines.cuda.cubins", "--scalars", "float32"]
    result = subprocess.run(
        command, env=settings, cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert re.fullmatch(r"\d\d+ kernels compiled for sm_90\n", result.stdout), result.stderr


def test_the_driver_is_called_as_nvidias_header_declares():
    triton = Path(find_spec("triton").origin).parent
    header = (triton / "backends/nvidia/include/cuda.h").read_text()
    numbers = {"int": c_int, "unsigned int": c_uint, "size_t": c_size_t, "CUdevice": c_int}
    numbers |= dict.fromkeys(("CUresult", "CUdevice_attribute", "CUfunction_attribute"), c_int)
    for name, given in driver.SIGNATURES.items():
        plain = name.removesuffix("_v2")
        renamed = re.search(rf"#define {plain} +(?:__CUDA_API_PT..\()?(\w+)", header)
        assert (renamed[1] if renamed else plain) == name
        declared = re.search(rf"CUresult CUDAAPI {plain}\((.*?)\);", header, re.DOTALL)[1].split(
            ","
        )
        for parameter, kind in zip(declared, given, strict=True):
            base, stars = re.fullmatch(r"\s*(?:const )?(.*?) *(\**) *\w+", parameter).groups()
            if base in numbers:
                assert kind == (POINTER(numbers[base]) if stars else numbers[base]), parameter
            else:
                assert sizeof(kind) == sizeof(c_char_p), parameter
    for attribute in driver.Attribute:
        assert re.search(rf"CU_{attribute.name} += (0x)?{attribute.value}\b", header), (
            attribute.name
        )
    assert re.search(rf"CUDA_ERROR_OUT_OF_MEMORY += {driver.OUT_OF_MEMORY},", header)

"""How devices are named: by kind (`cpu`, `cuda:1`), or by a logical id (`node:device`)."""

import re

AUTO, CPU, GPU = "auto", "cpu", "cuda"
GPU_PRECISIONS = ("tf32", "fp16")
"""Those that no CPU has."""

_NUMBER = "(0|[1-9][0-9]{0,5})"


def is_one_device(name: str) -> bool:
    """Whether it is `cuda:N` or a logical id."""
    return bool(re.fullmatch(f"({GPU}|{_NUMBER}):{_NUMBER}", name))


def names_gpu(name: str) -> bool:
    """Of a valid name. A node's device 0 is its CPU."""
    return name.startswith(GPU) or (":" in name and not name.endswith(":0"))


def logical_id(node: int, name: str) -> str:
    """A node's device 0 is its CPU, and `cuda:N` is its device N + 1."""
    return f"{node}:{0 if name == CPU else int(name.removeprefix(f'{GPU}:')) + 1}"


HOME_CPU = logical_id(0, CPU)

"""Compiles generated kernels to cubins with Triton. That needs no GPU and no C compiler."""

import re
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from app.engines.cuda.functions import define
from app.engines.cuda.images import ENTRY, Binary, Candidate, KernelImage
from app.engines.cuda.target import GpuTarget
from app.errors import LimitError
from app.system import usable_cores

_WARP = 32
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "sanitize_overflow": False}
"""Each operation rounds once, as on the CPU, and tiny numbers are kept."""
_settings = threading.Lock()


def with_binaries(images: Sequence[KernelImage], target: GpuTarget) -> list[KernelImage]:
    """Candidates that need more shared memory than there is are left out."""
    wanted = list(dict.fromkeys(each for image in images for each in image.candidates))
    with (
        _settings,
        tempfile.TemporaryDirectory() as folder,
        triton.knobs.cache.scope(),
        ThreadPoolExecutor(usable_cores()) as pool,
    ):
        triton.knobs.cache.dir = folder  # Triton's own cache grows without bound
        binaries = dict(zip(wanted, pool.map(partial(_fitting, target), wanted), strict=True))
    compiled = []
    for image in images:
        kept = tuple(replace(c, binary=binaries[c]) for c in image.candidates if binaries[c])
        if not kept:
            raise LimitError(
                f"A kernel ({image.candidates[0].description}) needs more than the "
                f"{target.shared_bytes:,} bytes of shared memory that {target.model} has."
            )
        compiled.append(replace(image, candidates=kept))
    return compiled


def _fitting(target: GpuTarget, candidate: Candidate) -> Binary | None:
    binaries = (_compile(target, candidate, stages) for stages in range(candidate.stages, 0, -1))
    return next((each for each in binaries if each.shared_bytes <= target.shared_bytes), None)


def _compile(target: GpuTarget, candidate: Candidate, stages: int) -> Binary:
    function = define(candidate.source)
    types = [f"*{getattr(tl, name)}" for name in candidate.pointers]
    types = [re.sub(r"^\*(u?)int", lambda m: "*" + (m[1] or "i"), name) for name in types]
    signature = dict(zip(function.arg_names, [*types, *["i64"] * candidate.sizes], strict=True))
    aligned = {(number,): [["tt.divisibility", 16]] for number in range(len(types))}
    compiled = triton.compile(
        ASTSource(function, signature, attrs=aligned),
        GPUTarget("cuda", target.capability, _WARP),
        {**_OPTIONS, "num_warps": candidate.warps, "num_stages": stages},
    )
    facts = compiled.metadata
    assert not facts.global_scratch_size and facts.num_ctas == 1, candidate.source
    header = compiled.asm["ptx"].partition(f".entry {ENTRY}(")[2].partition(")")[0]
    return Binary(
        compiled.asm["cubin"], facts.shared, facts.num_warps * _WARP, header.count(".param")
    )

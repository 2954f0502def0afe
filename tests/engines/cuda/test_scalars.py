import numpy as np
import pytest

from app.compiler.dtypes import NATIVE, is_float
from app.compiler.primitives.maps import Map
from app.engines.cuda.images import KernelImage
from app.runtime.cache import CompileCache
from app.runtime.cuda.gpu import KernelRun, Step
from app.runtime.devices import device_for
from tests.engines.cuda.running import target
from tests.engines.cuda.scalars import candidate_for, cases


@pytest.mark.parametrize("dtype", NATIVE.values(), ids=str)
def test_operations_and_casts_have_their_numpy_meaning(dtype, tmp_path):
    chosen, listed = target(), list(cases(dtype))
    images = [KernelImage((candidate_for(*case, chosen),), None, ()) for case in listed]
    if not chosen.interpreted:
        from app.engines.cuda.backend import with_binaries

        images = with_binaries(images, chosen)
    gpu = device_for(chosen, CompileCache(tmp_path, 0)).gpu
    for (operation, arguments, result), image in zip(listed, images, strict=True):
        expected, (candidate,) = Map(operation, result).evaluate(*arguments), image.candidates
        pointers = [gpu.allocate(x.nbytes) for x in (expected, *arguments, np.empty(0))]
        for pointer, x in zip(pointers[1:], arguments, strict=False):
            pointer.write(x)
        programs = candidate.programs([len(expected)])
        gpu.queue().play([Step(KernelRun(candidate, gpu.load(candidate), programs, pointers, ()))])
        actual, subject = pointers[0].read().view(result), f"{operation} to {result}"
        if is_float(result):
            wide = (x.astype(np.float64) for x in (actual, expected))
            np.testing.assert_allclose(*wide, 1e-6, 2e-7, err_msg=subject)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=subject)

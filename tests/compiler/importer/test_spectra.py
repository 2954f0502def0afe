import numpy as np
import onnx
import pytest

from tests.oracle import assert_close, compiled, normal, single


@pytest.mark.parametrize(("last_axes", "onesided"), [((), 1), ((1,), 0), ((2,), 0)])
def test_a_short_time_transform_is_native_and_matches_numpy(last_axes, onesided):
    signal, window = normal(2, 90, *last_axes), np.hanning(20).astype(np.float32)
    model, inputs = single("STFT", signal, np.int64(7), window, constant=(1, 2), onesided=onesided)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    samples = signal @ np.array([1, 1j])[: last_axes[0]] if last_axes else signal
    frames = np.lib.stride_tricks.sliding_window_view(samples, 20, axis=1)[:, ::7]
    spectra = np.fft.fft(frames * window)[..., : 11 if onesided else 20]
    with compiled(model) as graph:
        expected = np.stack([spectra.real, spectra.imag], axis=-1).astype(np.float32)
        absolute_sums = np.abs(frames * window).sum(-1)[..., None, None]
        assert_close(graph.run(inputs)["y0"], expected, 1e-6, magnitude=absolute_sums)
        assert not graph.program.summary().host_nodes

"""OpenVINO in a process and an environment of its own, since it requires an older NumPy.

It reads a command from each line of standard input, and writes one line in response. It times its
own calls, so the pipe is not measured.
"""

import argparse
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.processes import wait_until_quiet
from benchmarks.turns import time_round


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("directory", type=Path, help="has inputs.npz, and gets outputs.npz")
    parser.add_argument("precision", choices=("fp32", "bf16"))
    parser.add_argument("threads", type=int)
    parser.add_argument("--static-shapes", action="store_true")
    arguments = parser.parse_args()

    # OpenVINO does without its model converter, which reports each import to an analytics service.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    import openvino

    inputs = dict(np.load(arguments.directory / "inputs.npz"))
    core = openvino.Core()
    model = core.read_model(arguments.model)
    if arguments.static_shapes:
        model.reshape({name: list(array.shape) for name, array in inputs.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "bf16" if arguments.precision == "bf16" else "f32",
        "INFERENCE_NUM_THREADS": arguments.threads,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    call = partial(request.infer, inputs, share_inputs=True)
    for command in sys.stdin:
        response = ""
        if command.strip() == "time":
            response = repr(time_round(call))
        else:
            outputs = {port.any_name: array for port, array in call().items()}
            np.savez(arguments.directory / "outputs.npz", **outputs)
        wait_until_quiet(time.process_time, 0.02, 2)
        print(response, flush=True)


if __name__ == "__main__":
    main()

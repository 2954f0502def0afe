"""Calls the model of tiny.onnxtxt with Triton's own client: pip install 'tritonclient[http]'.

Usage: python triton_client.py [HOST:PORT]
"""

import sys

import numpy as np
import tritonclient.http as triton

client = triton.InferenceServerClient(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:8000")
x = triton.InferInput("x", [2, 2], "FP32")
x.set_data_from_numpy(np.array([[1, 2], [-3, 1]], np.float32))
print(client.infer("tiny", [x]).as_numpy("y").tolist())

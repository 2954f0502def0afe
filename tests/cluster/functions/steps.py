"""The functions of the cluster's flows. They need another file of their folder."""

import time
from pathlib import Path

import xxhash

STEP = float(Path(__file__).with_name("step.txt").read_text())


def shift(x, context):
    return context.invoke("again", x=x + STEP)["y"]


def gated(x, gate, context):
    """Stands still until the file `gate` exists."""
    while not Path(gate).exists():
        time.sleep(0.01)
    return {"y": x, "routed": xxhash.xxh3_64_intdigest(x.tobytes()) % 2 == context.instance}


class Total:
    def __init__(self):
        self.total = 0.0

    def __call__(self, x):
        self.total += x.item()
        return self.total

"""The functions that the tests' flows use."""

import os
import signal
import time
from os import getpid  # noqa: F401
from pathlib import Path

import numpy as np

from app.workers.held import lost_tensor


def moody(x):
    """Adds 1, but its first number can ask for trouble."""
    first = x.flat[0]
    if first == -1:
        raise ValueError("minus one")
    if first == -2:
        os.kill(os.getpid(), signal.SIGKILL)
    if first == -3:
        time.sleep(600)
    if first == -4:
        return None
    if first == -5:
        return {"z": x}
    if first == -6:
        return x.astype(np.float64)
    if first == -7:
        return x + np.empty(300_000_000, np.uint8).size
    return x + 1


def gated(x, gate):
    """Stands still until the file `gate` exists."""
    while not Path(gate).exists():
        time.sleep(0.005)
    return x


def uneven(x, context):
    """Takes longer for even numbers, and says which instance it is."""
    time.sleep(0.05 * (x.flat[0] % 2 == 0))
    return {"y": x, "instance": context.instance}


def count(n):
    for number in range(int(n)):
        yield np.full((1, 2), number, np.float32)


def add(a, b):
    return a + b


def double_until(x, limit, context):
    while x.max() < limit:
        x = context.invoke("double", x=x)["y"]
    return context.invoke("finish", x=x)["y"]


class Unlucky:
    """Fails as a stage does whose batch was lost with a node, until its `calls`th call."""

    def __init__(self, calls):
        self.left = calls

    def __call__(self, x):
        self.left -= 1
        if self.left > 0:
            raise lost_tensor()
        return x


class Total:
    def __init__(self, start):
        self.total = start

    def __call__(self, x):
        self.total += x.item()

    def flush(self):
        return {"y": [self.total]}


def located(x):
    """Says which file of shared memory its input lies in."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, inode, *_ = line.split()
        start, end = (int(each, 16) for each in span.split("-"))
        if start <= x.ctypes.data < end:
            return {"y": x, "inode": int(inode)}
    return None


class Delayed:
    """Keeps each input, and gives it back at the end of the stream."""

    def __init__(self):
        self.kept = []

    def __call__(self, x):
        self.kept.append(x)

    def flush(self):
        return ([float(x.min()), float(x.max())] for x in self.kept)


class SlowStart:
    """Notes each start in `folder`, and from the second on waits for the file `open`."""

    def __init__(self, folder):
        Path(folder, str(os.getpid())).touch()
        if len(list(Path(folder).iterdir())) > 1:
            gated(None, Path(folder, "open"))

    def __call__(self, x):
        return -x


class Broken:
    def __init__(self):
        raise OSError("no licence file")


def repeat_rows(x):
    """Yields its batch 20 times, or fails first if any number in it is negative."""
    if x.min() < 0:
        raise ValueError("a negative number")
    yield from [x] * 20


def count_down(x, adds_row_count=False):
    """Yields x - 1 to x - 3, and fails where a number would be negative."""
    for step in (1, 2, 3):
        if x.min() < step:
            raise ValueError("a negative number")
        yield x - step + adds_row_count * len(x)


def invoke_with_factors(x, context):
    """Invokes with the optional input `k`, without it, and with it again."""
    for inputs in ({"k": x}, {}, {"k": -x}):
        yield context.invoke("scale", **inputs, x=x)["y"]


def add_row_count(x):
    """Fails if any number is -1, dies if any is -2, and else shows the size of its batch."""
    if (x == -1).any():
        raise ValueError("minus one")
    if (x == -2).any():
        os.kill(os.getpid(), signal.SIGKILL)
    return x + len(x)

"""On a node: ties an actor's life to that of Ray's own process there, the raylet."""

import os
import time
from typing import NoReturn

_WATCH_SECONDS = 0.2


def end_with_raylet() -> NoReturn:
    """Ray would first let the actor finish its calls. Ours have no end, so they would keep the
    node's folder and its devices' memory from its next start."""
    raylet = os.getppid()
    while os.getppid() == raylet:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)

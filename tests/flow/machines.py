"""A cluster that exists only to be placed on: it starts no process."""

from types import SimpleNamespace

from app.runtime.hardware import Inventory
from app.workers.cluster import Cluster, Device
from app.workers.device_names import logical_id


def cluster_of(*gpu_counts):
    """A node for each count."""
    cluster = Cluster()
    for number, gpus in enumerate(gpu_counts):
        node = cluster.nodes[number] = SimpleNamespace(
            number=number, alive=True, takes_work=True, inventory=Inventory((), None)
        )
        for name in ("cpu", *(f"cuda:{index}" for index in range(gpus))):
            id_ = logical_id(number, name)
            executor = SimpleNamespace(failure=None)
            cluster.devices[id_] = Device(id_, node, SimpleNamespace(name=name), executor)
    return cluster

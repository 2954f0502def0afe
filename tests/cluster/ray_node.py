"""Runs one Ray node that stays on loopback: `python -m tests.cluster.ray_node TEMP CPUS [HEAD]`.

`ray start` always starts the dashboard's process, which asks the cloud's metadata address where it
runs, even with the dashboard and usage statistics off. So this starts the node without it.
"""

import os
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams


class QuietNode(Node):
    def start_api_server(self, **_):
        pass


def main(temp_dir, cpus, head=None):
    parameters = RayParams(
        node_ip_address="127.0.0.1",
        gcs_address=head,
        temp_dir=temp_dir,
        raylet_socket_name=f"{temp_dir}/raylet-{os.getpid()}",  # Or nodes race for a name.
        plasma_store_socket_name=f"{temp_dir}/store-{os.getpid()}",
        num_cpus=int(cpus),
        num_gpus=0,
        object_store_memory=200 << 20,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        min_worker_port=0,
        max_worker_port=0,
        node_manager_port=0,
        dashboard_agent_listen_port=0,
    )
    node = QuietNode(parameters, head=head is None, shutdown_at_exit=True, spawn_reaper=False)
    print(node.gcs_address, flush=True)
    signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])

import socket
import subprocess

import pytest

from app.settings import Settings
from tests.cluster.loopback import RAY_ENVIRONMENT
from tests.live_server import environment, serve_command


@pytest.mark.parametrize("address", ["local", "ray://head:10001", "head"])
def test_only_an_existing_clusters_address_is_taken(address):
    with pytest.raises(ValueError, match="HOST:PORT"):
        Settings(ray_address=address)


def test_a_server_whose_head_does_not_answer_says_so_and_ends(tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        ended = subprocess.run(
            [*serve_command(tmp_path / "data"), "--ray-address", address],
            env=environment() | RAY_ENVIRONMENT,
            capture_output=True,
            text=True,
        )
    assert ended.returncode == 1
    assert f"No Ray head answers at {address}" in ended.stderr

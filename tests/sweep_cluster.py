"""A Ray instance that talks to nothing but loopback. It ends with its standard input."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock


@contextmanager
def cluster():
    """Gives its address, and the environment variables for a program that joins it."""
    # Not pytest's folder, which is too deep for a socket's name.
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        variables = {name: value for name, value in os.environ.items() if "RAY_" not in name} | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "PYTHONPATH": str(Path(__file__).parent),
            "RAY_USAGE_STATS_ENABLED": "0",
            # By default its workers yield to every other test, and may starve.
            "RAY_worker_niceness": "0",
            # On any system, Ray then takes 127.0.0.1, and seeks no route to a public address.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, __file__], env=variables, **pipes) as head:
            address = head.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address, variables


if __name__ == "__main__":
    import ray

    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER
    # Even with the dashboard and usage statistics off, this process asks which cloud it is in.
    with mock.patch("ray._private.node.Node.start_api_server"):
        started = ray.init(
            "local",
            num_cpus=2,
            num_gpus=0,
            resources={"TPU": 0},
            object_store_memory=80 << 20,
            include_dashboard=False,
            log_to_driver=False,
            _node_ip_address="127.0.0.1",
        )
    print(started.address_info["gcs_address"], flush=True)
    sys.stdin.read()
    ray.shutdown()

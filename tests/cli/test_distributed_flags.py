"""Initialization of `jax.distributed`, on loopback and with cluster detection off."""

import signal
import socket
import subprocess
import sys

import jax
import pytest
from absl import flags
from absl.testing import flagsaver

from nlg_jax.cli import distributed_flags

# Each script initializes a single-process cluster, and raises SIGTERM instead of running the sweep.
COMMAND_SCRIPT = """
import signal, sys
import nlg_jax as nlg
from nlg_jax.cli.main import main
nlg.compare = lambda *args, **kwargs: signal.raise_signal(signal.SIGTERM) or sys.exit()
sys.argv[1:] = ["compare", f"--coordinator={sys.argv[1]}", "--num_processes=1", "--process_id=0"]
main()
"""
PYTHON_API_SCRIPT = """
import signal, sys
import jax
import nlg_jax as nlg
from nlg_jax.sweeps import api
address = sys.argv[1]
jax.distributed.initialize(
    address, 1, 0, cluster_detection_method="deactivate", coordinator_bind_address=address
)
api.SweepRunner = lambda *args, **kwargs: signal.raise_signal(signal.SIGTERM) or sys.exit()
nlg.compare(nlg.SweepConfig())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "script", [COMMAND_SCRIPT, PYTHON_API_SCRIPT], ids=["command", "python_api"]
)
def test_sigterm_stops_a_distributed_sweep(script):
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{server_socket.getsockname()[1]}"
    process = subprocess.run([sys.executable, "-c", script, address], capture_output=True)
    assert process.returncode == -signal.SIGTERM, process.stderr


@pytest.mark.parametrize(
    ("bind_address", "expected"), [("", "127.0.0.1:1234"), ("127.0.0.2:1234", "127.0.0.2:1234")]
)
def test_bind_address_variable_overrides_the_coordinator(monkeypatch, bind_address, expected):
    options = {}
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", bind_address)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **kwargs: options.update(kwargs))
    with flagsaver.flagsaver():
        distributed_flags.define_distributed_flags()
        flags.FLAGS(["test", "--coordinator=127.0.0.1:1234", "--num_processes=1", "--process_id=0"])
        distributed_flags.initialize_distributed()
    assert options["coordinator_bind_address"] == expected

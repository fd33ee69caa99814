"""DDP, FSDP, DTensor and context parallelism: two gloo ranks on the CPU, one NCCL rank on a GPU, over loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.one_family
def test_every_scenario_passes_on_every_rank(device, tmp_path):
    """They share one launch, because starting the ranks takes longer than any of them."""
    script, ranks = Path(__file__).with_name("distributed_scenarios.py"), 2 if device == "cpu" else 1
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    commands = ([sys.executable, script, device, str(rank), str(ranks), tmp_path] for rank in range(ranks))
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
    for rank in range(ranks):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        failures = [f"rank {rank}, {name}: {failure}" for name, failure in outcomes.items() if failure]
        assert outcomes and not failures, "\n".join(failures)

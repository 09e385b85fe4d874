"""A cluster that grows, has other tenants and loses a node to preemption."""

import os
import subprocess
import sys
from pathlib import Path

from rigging import rig


def test_the_scenarios_of_a_shared_cluster(tmp_path):
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_TOKEN": "0" * 32} | rig.quiet_ray(
        tmp_path
    )
    command = [sys.executable, Path(__file__).with_name("shared_cluster.py")]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr

"""Lets tests import cluster/rig.py and benchmarks/faults.py, whose folders are not packages."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path += [str(ROOT / "cluster"), str(ROOT / "benchmarks")]

import faults  # noqa: E402
import rig  # noqa: E402
from rig import wait_until  # noqa: E402

__all__ = ["ROOT", "faults", "rig", "wait_until"]

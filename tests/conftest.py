import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

if not shutil.which("nvidia-smi"):
    os.environ.setdefault("NUMBA_ENABLE_CUDASIM", "1")

# The first call of a kernel compiles it, so no example has a deadline.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def cases():
    return Path(__file__).parent / "cases"


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("RAYBP_DATA"):
        pytest.skip("RAYBP_DATA does not name the folder of public models")
    return Path(os.environ["RAYBP_DATA"])


@pytest.fixture(scope="module")
def gpu_cluster():
    """Two workers on a private Ray that believes it has two GPUs. Its actors use numba's CUDA simulator."""
    from ray._private.accelerators import NvidiaGPUAcceleratorManager

    import raybp

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NvidiaGPUAcceleratorManager, "get_current_node_num_accelerators", lambda: 2)
        patch.setenv("NUMBA_ENABLE_CUDASIM", "1")
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        started = raybp.Cluster(workers=2)
    with started:
        yield started


@pytest.fixture
def every_round(monkeypatch):
    """Have loopy runs save their messages at every chance."""
    for name, value in {
        "LEAST_SNAPSHOT_SECONDS": 0,
        "MOST_SNAPSHOT_SECONDS": 0,
        "SNAPSHOT_SHARE": 1e9,
    }.items():
        monkeypatch.setattr(f"raybp.tuning.{name}", value)

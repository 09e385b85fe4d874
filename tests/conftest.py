import os
import shutil
import sys
from pathlib import Path

import numpy as np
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


@pytest.fixture
def gpu():
    from raybp._numba.gpu import device

    return device.gpu()


@pytest.fixture
def poisoned(gpu, monkeypatch):
    """Whatever reads memory that nothing wrote then gives a wrong answer."""
    empty = type(gpu).empty

    def filled(self, size, dtype=np.float64):
        array = empty(self, size, dtype)
        self.write(array, np.full(size, np.nan if dtype == np.float64 else 2**30, dtype))
        return array

    monkeypatch.setattr(type(gpu), "empty", filled)


@pytest.fixture(params=["own kernels", "general kernel"])
def either_kernel(request, monkeypatch):
    least = 1 if request.param == "own kernels" else 10**9
    monkeypatch.setattr("raybp.tuning.LEAST_FACTORS_FOR_GPU_KERNEL", least)
    monkeypatch.setattr("raybp.tuning.LEAST_FACTORS_FOR_GPU_CASE_KERNEL", least)


@pytest.fixture
def warps(gpu, monkeypatch):
    """Sets the size of the simulator's warps. It spins while its threads meet, and so must yield to them often."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield lambda size: monkeypatch.setattr(gpu, "warp_size", size, raising=False)
    sys.setswitchinterval(interval)


@pytest.fixture
def launched(gpu, monkeypatch):
    """The name and the items of each launch."""
    seen, launch = [], type(gpu).launch

    def noted(self, kernel, items, *rest):
        seen.append((kernel.function.__name__, items))
        launch(self, kernel, items, *rest)

    monkeypatch.setattr(type(gpu), "launch", noted)
    return seen

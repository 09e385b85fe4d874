import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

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


@pytest.fixture
def every_round(monkeypatch):
    """Have loopy runs save their messages at every chance."""
    for name, value in {
        "LEAST_SNAPSHOT_SECONDS": 0,
        "MOST_SNAPSHOT_SECONDS": 0,
        "SNAPSHOT_SHARE": 1e9,
    }.items():
        monkeypatch.setattr(f"raybp.tuning.{name}", value)

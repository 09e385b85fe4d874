"""Limits of control groups, from files laid out as the kernel has them."""

import pytest

from raybp import containers
from raybp.quantities import core_count, free_memory

MIB = 2**20
VERSION_2 = {
    "cgroup": "0::/pods/mine\n",
    "pods/memory.max": 1024 * MIB,
    "pods/memory.current": 700 * MIB,
    "pods/memory.stat": f"anon 5\nactive_file {100 * MIB}\ninactive_file {200 * MIB}\n",
    "pods/mine/memory.max": "max",
    "pods/cpu.max": "max 100000",
    "pods/mine/cpu.max": "50000 100000",
}
VERSION_1 = {
    "cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/\n",  # Its mount begins at its own group.
    "memory/memory.limit_in_bytes": 1024 * MIB,
    "memory/memory.usage_in_bytes": 700 * MIB,
    "memory/memory.stat": f"inactive_file 1\ntotal_active_file {100 * MIB}\ntotal_inactive_file {200 * MIB}\n",
    "cpu/cpu.cfs_quota_us": 100000,
    "cpu/cpu.cfs_period_us": 100000,
}
UNLIMITED = VERSION_1 | {"memory/memory.limit_in_bytes": 9223372036854771712, "cpu/cpu.cfs_quota_us": -1}


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    monkeypatch.setattr(containers, "GROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(containers, "MOUNT", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    for name in ("_memory_limits", "cpu_quota"):
        monkeypatch.setattr(containers, name, getattr(containers, name).__wrapped__)
    return write


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_a_container_has_what_is_left_of_its_limits(lay_out, files):
    lay_out(files)
    assert (free_memory(), core_count()) == (624 * MIB, 1)


@pytest.mark.parametrize("files", [UNLIMITED, {}])
def test_without_limits_the_machine_counts(lay_out, files):
    lay_out(files)
    assert containers.spare_memory() == float("inf") and core_count() == 64

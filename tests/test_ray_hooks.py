"""The private names of Ray that raybp relies on. A failure here means that Ray has changed under them."""

import inspect
import re
from pathlib import Path

import pytest

import raybp
from raybp.cluster import compat


def test_the_installed_ray_has_every_hook_and_still_goes_through_them():
    from ray._private import node, services, worker

    compat.check_hooks()
    assert {"start_api_server", "start_monitor"} <= set(node.Node.start_head_processes.__code__.co_names)
    assert "print_worker_logs" in inspect.getsource(worker.print_to_stdstream)
    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(services)
    assert '"_temp_dir"' in inspect.getsource(worker.init)


@pytest.mark.parametrize("hook", compat.HOOKS)
def test_nothing_starts_when_a_hook_is_missing(monkeypatch, hook):
    compat.import_ray()
    started = []
    monkeypatch.setattr("ray.init", lambda *_, **__: started.append("Ray"))
    monkeypatch.setitem(compat.HOOKS, hook, compat.HOOKS[hook] + "_renamed")
    with pytest.raises(raybp.ClusterError, match=r"lacks ray.*_renamed"):
        raybp.Cluster(1)
    assert not started


def test_no_other_module_uses_private_names_of_ray():
    root = Path(raybp.__file__).parent
    private = re.compile(r"\bray\.(_[a-z]|experimental)")
    texts = {
        path.relative_to(root).as_posix(): path.read_text(encoding="utf-8") for path in root.rglob("*.py")
    }
    assert [name for name, text in texts.items() if private.search(text)] == ["cluster/compat.py"]
    patching = {name for name, text in texts.items() if re.search(r"\bunittest\b", text)}
    assert patching == {"_numba/gpu/compat.py", "_numba/gpu/spans.py"}

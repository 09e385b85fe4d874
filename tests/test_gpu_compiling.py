"""What needs a process without the simulator: compiling for real GPUs, and finding that there is none."""

import json
import os
import re
import shutil
import subprocess
import sys
import typing

import pytest


def without_simulator(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_ENABLE_CUDASIM"}
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=environment, timeout=600
    )


def parameters_of(hint):
    """Return the PTX types of the words that the driver passes for an argument."""
    if hasattr(hint, "_fields"):
        return [word for field in typing.get_type_hints(hint).values() for word in parameters_of(field)]
    return {int: ["64"], float: ["f64"], bool: ["8"]}.get(hint, ["64", "64"])


def compile_all():
    from numba import cuda

    from raybp._numba.gpu.device import Kernel
    from raybp.methods.loopy.backends.cuda import decoding, kernels, rows
    from raybp.methods.loopy.kernels.domains import MAX_SUM, WEIGHTS
    from raybp.methods.loopy.kernels.graph import BINARY_PAIR, DISTANCE, PARITY, TABLE

    every = [
        each
        for module in (kernels, decoding, rows)
        for each in vars(module).values()
        if isinstance(each, Kernel)
    ]
    every += [kernels.multiply_variables(WEIGHTS, 0, 3), kernels.multiply_variables(MAX_SUM, 2, 1)]
    forms = [
        kernels.Form((2, 2), BINARY_PAIR, WEIGHTS, 4, -1, 1),
        kernels.Form((12, 12), TABLE, MAX_SUM, 24, -1, 3),
        kernels.Form((2, 2, 2), PARITY, WEIGHTS, 6, -1, 0),
        kernels.Form((3, 3), DISTANCE, MAX_SUM, 6, 0, 1),
    ]
    every += [*map(kernels.update_group, forms), kernels.retry_group(forms[0])]
    texts, compile_ptx = [], cuda.compile_ptx
    cuda.compile_ptx = lambda *given, **named: texts.append(compile_ptx(*given, **named)) or texts[-1]
    for kernel in every:
        for capability in ((8, 0), (9, 0)):
            code, ptx = kernel.compile(capability), texts[-1][0]
            hints = list(typing.get_type_hints(kernel.function).values())[:-1]
            taken = re.findall(r"\.param \.[bu]?(\w+)", ptx.split(".entry")[1].split(")")[0])
            found = {
                "name": kernel.function.__name__,
                "target": re.search(r"\.target (\w+)", ptx)[1],
                "is_machine_code": code.objects[0][:4] == b"\x7fELF"
                and code.symbol.encode() in code.objects[0],
                "takes_what_is_passed": taken == [word for hint in hints for word in parameters_of(hint)],
                "uses_local_memory": "ld.local" in ptx,
            }
            print(json.dumps(found))


def test_every_kernel_compiles_for_sm_80_and_sm_90():
    done = without_simulator(__file__)
    assert done.returncode == 0, done.stderr
    found = [json.loads(line) for line in done.stdout.splitlines()]
    assert [each["target"] for each in found] == ["sm_80", "sm_90"] * 24
    assert [each for each in found if not (each["is_machine_code"] and each["takes_what_is_passed"])] == []
    assert not any(each["uses_local_memory"] for each in found)


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="there is a GPU")
def test_a_machine_without_a_gpu_refuses_by_name_but_plans(cases):
    arguments = str(cases / "farm.bif"), "--device", "cuda"
    refused, planned = (without_simulator("-m", "raybp", name, *arguments) for name in ("marginals", "plan"))
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "needs an NVIDIA GPU" in refused.stderr
    assert "per GPU" in planned.stdout and "does not fit" in planned.stdout


def test_a_plain_install_neither_needs_nor_imports_cuda():
    script = """
import sys
sys.modules["numba_cuda"] = None
import raybp
grid = raybp.generate.ising(5)
assert raybp.Engine(grid, schedule="synchronous").marginals().converged
print([name for name in sys.modules if name.split(".")[0] == "cuda" or "numba.cuda" in name or "_numba.gpu" in name])
raybp.Engine(grid, device="cuda").marginals()
"""
    done = without_simulator("-c", script)
    assert done.stdout == "[]\n"
    assert "DeviceError" in done.stderr and "raybp[gpu]" in done.stderr


if __name__ == "__main__":
    compile_all()

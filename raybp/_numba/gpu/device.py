"""Kernels for a GPU, and what the back end asks of one. `driver` has a real one, and `simulator` numba's stand-in."""

import importlib.util
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from raybp._numba.cache import cached, source_digest
from raybp._numba.gpu.one_lane import ONE_LANE
from raybp._numba.machine_code import MachineCode
from raybp.errors import DeviceError

BLOCK, WARP = 128, 32
_COMPILER = "raybp._numba.gpu.compat"
_FINDING = threading.Lock()


class Dialect(NamedTuple):
    """How a family of kernels reads the helpers that it shares with the CPU."""

    # What stands for some of them, beyond those of `one_lane`.
    replacements: tuple[tuple[Any, Any], ...] = ()
    # The modules whose loops are written out in full where their length is a constant.
    unrolled: tuple[str, ...] = ()


class Kernel:
    """A function of annotated arguments that each thread of a grid runs. It loads on first use.

    blocks: how many must fit on a multiprocessor at once, which limits a thread's registers.
    """

    def __init__(
        self, function: Callable[..., None], dialect: Dialect | None = None, blocks: int = 1
    ) -> None:
        self.function, self.blocks, dialect = function, blocks, dialect or Dialect()
        self.dialect = dialect._replace(replacements=(*ONE_LANE.items(), *dialect.replacements))

    def compile(self, capability: tuple[int, int]) -> MachineCode:
        try:
            compat = importlib.import_module(_COMPILER)
        except (ImportError, AttributeError) as error:
            raise DeviceError(
                f"raybp cannot compile for a GPU with this numba-cuda ({error}). Run: pip install 'raybp[gpu]'"
            ) from error
        return compat.compile_kernel(self, capability)

    def code(self, capability: tuple[int, int]) -> MachineCode:
        function = self.function
        constants = [np.ravel(cell.cell_contents) for cell in function.__closure__ or ()]
        numbers = "_".join(str(int(each)) for each in np.concatenate([capability, [self.blocks], *constants]))
        name = f"{function.__name__}_{numbers}-{source_digest(_COMPILER)}"
        return cached(function.__module__, name, lambda: self.compile(capability))


class Gpu(ABC):
    """Launches and copies run in order, and `read` waits for them. Arrays are flat, and have `size` and `dtype`."""

    name: str
    processors: int
    most_threads: int  # That can run at once.

    @abstractmethod
    def free_memory(self) -> int: ...

    @abstractmethod
    def empty(self, size: int, dtype: Any = np.float64) -> Any: ...

    @abstractmethod
    def write(self, array: Any, values: np.ndarray, first: int = 0) -> None: ...

    @abstractmethod
    def read(self, array: Any, out: np.ndarray, first: int = 0) -> Any:
        """Fill `out` with the entries from `first` on, and return it."""

    @abstractmethod
    def clear(self, array: Any) -> None: ...

    @abstractmethod
    def pack(self, value: Any) -> Any:
        """Return an argument in a form that is quick to launch with again and again."""

    @abstractmethod
    def launch(self, kernel: Kernel, items: int, cases: int, most: int, *arguments: Any) -> None:
        """Start a thread for each item of each case, or `most` in all. Warps are whole if that many allows."""

    @abstractmethod
    def record(self, launches: Callable[[], None]) -> Callable[[], None]:
        """Return a quicker way to make the same launches and clearings. The caller keeps their arrays alive."""

    def upload(self, values: np.ndarray) -> Any:
        array = self.empty(values.size, values.dtype)
        self.write(array, values)
        return array


def gpu() -> Gpu:
    """Return the first GPU that this process may use, or say why it has none."""
    with _FINDING:  # Two objects for one GPU would have a queue each.
        return _found_gpu()


@cache
def _found_gpu() -> Gpu:
    if not importlib.util.find_spec("numba_cuda"):
        raise DeviceError(
            "device='cuda' needs numba-cuda, which is not installed. Run: pip install 'raybp[gpu]'"
        )
    if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0"):
        return importlib.import_module("raybp._numba.gpu.simulator").SimulatedGpu()
    return importlib.import_module("raybp._numba.gpu.driver").CudaGpu()

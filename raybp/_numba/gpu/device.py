"""This process's GPU: its memory, and launching kernels on it."""

import importlib.util
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from raybp._numba.cache import cached, source_digest
from raybp._numba.deferred import Deferred
from raybp._numba.gpu.one_lane import ONE_LANE
from raybp._numba.machine_code import MachineCode
from raybp.display import size_text
from raybp.errors import DeviceError, TooLargeError

BLOCK, WARP = 128, 32
_COMPILER = "raybp._numba.gpu.compat"
cuda: Any = Deferred(lambda: importlib.import_module("numba.cuda"))


class Kernel:
    """A function of annotated arguments that each thread of a grid runs. It loads on first use.

    replacements: the helpers that differ on a GPU, beyond those of `one_lane`.
    """

    def __init__(self, function: Callable[..., None], replacements: dict[Any, Any] | None = None) -> None:
        self.function, self.replacements = function, ONE_LANE | (replacements or {})

    def compile(self, capability: tuple[int, int]) -> MachineCode:
        compat = importlib.import_module(_COMPILER)
        return compat.compile_kernel(self.function, tuple(self.replacements.items()), capability, BLOCK)

    def code(self, capability: tuple[int, int]) -> MachineCode:
        function = self.function
        constants = [np.ravel(cell.cell_contents) for cell in function.__closure__ or ()]
        numbers = "_".join(str(int(each)) for each in np.concatenate([capability, *constants]))
        name = f"{function.__name__}_{numbers}-{source_digest(_COMPILER)}"
        return cached(function.__module__, name, lambda: self.compile(capability))


class Packed(NamedTuple):
    """An argument in the form that a launch takes. Packing a large tuple takes longer than a launch."""

    values: list[Any]
    source: Any  # It keeps the arrays alive.


class Gpu:
    """The first GPU that this process may use. Launches and copies run in order, and a copy to the host waits."""

    def __init__(self) -> None:
        from cuda import core

        self._core, device = core, cuda.get_current_device()
        self.name, self._capability = device.name, tuple(device.compute_capability)
        self.most_threads: int = device.MULTIPROCESSOR_COUNT * device.MAX_THREADS_PER_MULTIPROCESSOR
        self._loaded: dict[Kernel, Any] = {}

    def free_memory(self) -> int:
        context = cuda.current_context()
        context.deallocations.clear()  # numba puts off freeing arrays.
        return int(context.get_memory_info().free)

    def empty(self, size: int, dtype: Any = np.float64) -> Any:
        try:
            return cuda.device_array(int(size), dtype)
        except cuda.cudadrv.driver.CudaAPIError as error:
            if "OUT_OF_MEMORY" not in str(error):
                raise
        raise TooLargeError(
            f"The GPU ({self.name}) has only {size_text(self.free_memory())} left, which is too little for this "
            "query. Free some of its memory, or use more GPUs."
        )

    def upload(self, values: np.ndarray) -> Any:
        array = self.empty(values.size, values.dtype)
        self.write(array, values)
        return array

    def write(self, array: Any, values: np.ndarray, first: int = 0) -> None:
        if values.size:
            array[first : first + values.size].copy_to_device(np.ascontiguousarray(values).reshape(-1))

    def clear(self, array: Any, count: int) -> None:
        self.write(array, np.zeros(count, array.dtype))

    def read(self, array: Any, out: np.ndarray, first: int = 0) -> Any:
        if out.size:
            array[first : first + out.size].copy_to_host(out)
        return out

    def pack(self, value: Any) -> Packed:
        if isinstance(value, tuple):
            return Packed([each for field in value for each in self.pack(field).values], value)
        if hasattr(value, "copy_to_host"):
            return Packed([value.__cuda_array_interface__["data"][0], int(value.size)], value)
        return Packed([value], value)

    def launch(self, kernel: Kernel, items: int, cases: int, most: int, *arguments: Any) -> None:
        """Start a thread for each item of each case, or `most` in all. Warps are whole if they can be."""
        if not (items and cases):
            return
        cuda.current_context()  # Makes it this thread's.
        core, each_case = self._core, most // cases
        block = min(BLOCK, -(-items // WARP) * WARP, each_case // WARP * WARP or each_case)
        if kernel not in self._loaded:
            code = kernel.code(self._capability)
            self._loaded[kernel] = core.ObjectCode.from_cubin(code.objects[0]).get_kernel(code.symbol)
        grid = core.LaunchConfig(grid=(min(-(-items // block), each_case // block), cases), block=block)
        values = [
            value
            for each in arguments
            for value in (each if isinstance(each, Packed) else self.pack(each)).values
        ]
        core.launch(core.LEGACY_DEFAULT_STREAM, grid, self._loaded[kernel], *values)


@cache
def gpu() -> Gpu:
    """Return this process's GPU, or say why it has none."""
    if not importlib.util.find_spec("numba_cuda"):
        raise DeviceError(
            "device='cuda' needs numba-cuda, which is not installed. Run: pip install 'raybp[gpu]'"
        )
    if cuda.config.ENABLE_CUDASIM:
        return importlib.import_module("raybp._numba.gpu.simulator").SimulatedGpu()
    if not cuda.is_available():
        cause = " ".join((cuda.cuda_error() or "").split())[:200].split(". ")[0]
        raise DeviceError(f"device='cuda' needs an NVIDIA GPU, and none was found. {cause}".strip())
    return Gpu()

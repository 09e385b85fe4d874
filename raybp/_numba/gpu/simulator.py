"""numba's simulator in the place of a GPU, under NUMBA_ENABLE_CUDASIM=1. It runs each thread in Python."""

import threading
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba import cuda

from raybp._numba.gpu import threads
from raybp._numba.gpu.device import BLOCK, Gpu, Kernel
from raybp._numba.gpu.rebinding import Rebinder
from raybp._numba.signatures import argument_types
from raybp.quantities import free_memory

_TURN = threading.Lock()  # The simulator keeps the running kernel in a global.
_PYTHON_TYPES = SimpleNamespace(
    int64=int | np.integer,
    float64=float,
    boolean=bool | np.bool_,
    BaseTuple=SimpleNamespace(from_types=lambda fields, _: tuple(fields)),
)
_running = SimpleNamespace(cuda=None, warp_size=1, warps={})


def _pair_at(array: np.ndarray, index: int) -> np.ndarray:
    pair = array[index : index + 2]
    assert pair.size == 2 and not pair.ctypes.data % 16, "A GPU would stop at this address."
    return pair


@cache
def _hints(function: Any) -> Any:
    return argument_types(function, _PYTHON_TYPES, lambda dtype, _: dtype, lambda named: named)


def _are_of(kind: Any, value: Any) -> bool:
    if isinstance(kind, tuple):
        return len(kind) == len(value) and all(map(_are_of, kind, value))
    return value.dtype == kind or not value.size if isinstance(kind, np.dtype) else isinstance(value, kind)


def _shuffle(value: float, lane: int) -> float:
    """numba's simulator has no warps."""
    (x, case), size = _running.cuda.grid(2), _running.warp_size
    meeting, values = _running.warps.setdefault(
        (x // size, case), (threading.Barrier(size, timeout=60), [0.0] * size)
    )
    values[x % size] = value
    meeting.wait()
    other = values[lane % size]
    meeting.wait()
    return other


_THREADS = {
    threads.position: lambda: _running.cuda.grid(2),
    threads.grid_size: lambda: _running.cuda.gridsize(2),
    threads.own_floats: lambda size: np.full(size, np.nan),
    threads.own_longs: lambda size: np.full(size, 2**40),
    threads.constants: lambda values, like: np.array(values, like.dtype),
    threads.replaced: lambda named, name, value: named._replace(**{name: value}),
    threads.atomic_add: lambda array, index, value: _running.cuda.atomic.add(array, index, value),
    threads.atomic_max: lambda array, index, value: _running.cuda.atomic.max(array, index, value),
    threads.load_pair: lambda array, index: _pair_at(array, index).copy(),
    threads.store_pair: lambda array, index, a, b: np.copyto(_pair_at(array, index), (a, b)),
    threads.warp_size: lambda: _running.warp_size,
    threads.sync_warp: lambda: _shuffle(0.0, 0),
    threads.shuffle: _shuffle,
}


class SimulatedGpu(Gpu):
    """It gives each case two warps, so that every kernel's loop goes round."""

    processors = 1
    warp_size = 1  # A larger one is slower, but has threads work in teams.

    def __init__(self) -> None:
        self.name, self.most_threads, self._loaded = "numba's simulator", 4 * BLOCK, dict[Kernel, Any]()
        self._own = threading.local()

    def free_memory(self) -> int:
        return free_memory()

    def empty(self, size: int, dtype: Any = np.float64) -> Any:
        return np.empty(size, dtype)

    def write(self, array: Any, values: np.ndarray, first: int = 0) -> None:
        np.copyto(array[first : first + values.size], values.reshape(-1), "no")

    def read(self, array: Any, out: np.ndarray, first: int = 0) -> Any:
        np.copyto(out, array[first : first + out.size], "no")
        return out

    def clear(self, array: Any) -> None:
        self._do(lambda: array.fill(0))

    def pack(self, value: Any) -> Any:
        return value

    def record(self, launches: Callable[[], None]) -> Callable[[], None]:
        self._own.recording = steps = list[Callable[[], None]]()
        try:
            launches()
        finally:
            self._own.recording = None

        def replay() -> None:
            for step in steps:
                step()

        return replay

    def _do(self, step: Callable[[], None]) -> None:
        recording = getattr(self._own, "recording", None)
        step() if recording is None else recording.append(step)

    def launch(self, kernel: Kernel, items: int, cases: int, most: int, *arguments: Any) -> None:
        if not (items and cases):
            return
        assert _are_of(_hints(kernel.function), arguments), "A real GPU would misread these arguments."
        if kernel not in self._loaded:
            rebinder = Rebinder(dict(kernel.dialect.replacements) | _THREADS, lambda copy, _: copy)
            self._loaded[kernel] = rebinder.rebound(kernel.function)

        def run() -> None:
            _running.cuda = cuda  # Within a kernel, the simulator makes this name mean the thread's view.
            with np.errstate(all="ignore"):
                self._loaded[kernel](*arguments)

        def start() -> None:
            with _TURN:
                _running.warp_size, _running.warps = self.warp_size, {}
                cuda.jit(run)[(1, cases), min(most // cases, 2 * self.warp_size)]()

        self._do(start)

"""A real GPU, through CUDA's driver. numba-cuda's own launches and copies take longer than a round does."""

import struct
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver

from raybp._numba.gpu.device import BLOCK, WARP, Gpu, Kernel
from raybp.errors import DeviceError, RunError, TooLargeError

_MOST_WORDS, _LEAST_CAPABILITY, _LEAST_DRIVER = 512, (7, 5), 13000


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise TooLargeError(
            "The GPU ran out of memory. Free some of it, or use more workers, each with a GPU."
        )
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RunError(f"The GPU failed: {function.__name__} gave {status.name}.")
    return results[0] if results else None


class _Array:
    def __init__(self, size: int, dtype: Any, release: Callable[..., None]) -> None:
        self.size, self.dtype = int(size), np.dtype(dtype)
        self.nbytes = self.size * self.dtype.itemsize
        self.address = int(_call(driver.cuMemAlloc, self.nbytes)) if size else 0
        self.words = struct.pack("qq", self.address, self.size)
        if size:
            weakref.finalize(self, release, driver.cuMemFree, self.address).atexit = False

    def address_of(self, first: int, values: np.ndarray) -> int:
        assert values.dtype == self.dtype and values.flags.c_contiguous and first + values.size <= self.size
        return self.address + first * self.dtype.itemsize


class _Packed(NamedTuple):
    words: bytes
    source: Any  # It keeps the arrays alive.


def _words(value: Any) -> bytes:
    """Return an argument as a kernel takes it: a word for a number, and an address and a size for an array."""
    if isinstance(value, _Packed | _Array):
        return value.words
    if isinstance(value, tuple):
        return b"".join(map(_words, value))
    return struct.pack("d", value) if isinstance(value, float) else struct.pack("q", int(value))


class _Launcher(threading.local):
    """A thread's room for a kernel's arguments, which the driver takes as a list of their addresses."""

    recording: Any = None

    def __init__(self) -> None:
        words = np.zeros(_MOST_WORDS, np.int64)
        self.words, self._list = words.data.cast("B"), words.ctypes.data + 8 * np.arange(_MOST_WORDS)
        self.address = self._list.ctypes.data


class CudaGpu(Gpu):
    def __init__(self) -> None:
        try:
            status = driver.cuInit(0)[0]
            cause = "" if status == driver.CUresult.CUDA_SUCCESS else f"its driver gave {status.name}"
        except RuntimeError:
            cause = "NVIDIA's driver is not installed"
        if cause:
            raise DeviceError(
                f"device='cuda' needs an NVIDIA GPU, and found none: {cause}. Use device='cpu'."
            )
        device = _call(driver.cuDeviceGet, 0)

        def attribute(name: str) -> int:
            key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return _call(driver.cuDeviceGetAttribute, key, device)

        self.name = _call(driver.cuDeviceGetName, 128, device).split(b"\0")[0].decode()
        self.processors = attribute("MULTIPROCESSOR_COUNT")
        self.most_threads = self.processors * attribute("MAX_THREADS_PER_MULTIPROCESSOR")
        self._capability = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        if self._capability < _LEAST_CAPABILITY or _call(driver.cuDriverGetVersion) < _LEAST_DRIVER:
            raise DeviceError(
                "device='cuda' needs a GPU of compute capability 7.5 or more, with a driver for CUDA 13 (version 580). "
                f"This is {self.name}, of {self._capability[0]}.{self._capability[1]}, with a driver for CUDA "
                f"{_call(driver.cuDriverGetVersion) // 1000}."
            )
        self._context = _call(driver.cuDevicePrimaryCtxRetain, device)
        self._own, self._loaded = _Launcher(), dict[Kernel, Any]()
        self._queue = self._new_stream()

    def _new_stream(self) -> Any:
        _call(driver.cuCtxSetCurrent, self._context)
        return _call(driver.cuStreamCreate, int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def _stream(self) -> Any:
        """Make the GPU this thread's, and return where its launches go: to the queue, or into a recording."""
        _call(driver.cuCtxSetCurrent, self._context)
        return self._own.recording or self._queue

    def _release(self, function: Callable[..., Any], handle: Any) -> None:
        """Queued launches may still use it. Errors are left to the next call that can report them."""
        driver.cuCtxSetCurrent(self._context)
        driver.cuStreamSynchronize(self._queue)
        function(handle)

    def free_memory(self) -> int:
        self._stream()
        return int(_call(driver.cuMemGetInfo))

    def empty(self, size: int, dtype: Any = np.float64) -> Any:
        self._stream()
        return _Array(size, dtype, self._release)

    def write(self, array: Any, values: np.ndarray, first: int = 0) -> None:
        if (values := np.ascontiguousarray(values)).size:  # The driver has taken its copy when this returns.
            where = array.address_of(first, values)
            _call(driver.cuMemcpyHtoDAsync, where, values.ctypes.data, values.nbytes, self._stream())

    def read(self, array: Any, out: np.ndarray, first: int = 0) -> Any:
        if out.size:
            where = array.address_of(first, out)
            _call(driver.cuMemcpyDtoHAsync, out.ctypes.data, where, out.nbytes, self._stream())
            _call(driver.cuStreamSynchronize, self._queue)
        return out

    def clear(self, array: Any) -> None:
        if array.size:
            _call(driver.cuMemsetD8Async, array.address, 0, array.nbytes, self._stream())

    def pack(self, value: Any) -> Any:
        return _Packed(_words(value), value)

    def launch(self, kernel: Kernel, items: int, cases: int, most: int, *arguments: Any) -> None:
        if not (items and cases):
            return
        stream, each_case = self._stream(), int(most // cases)
        if kernel not in self._loaded:
            code = kernel.code(self._capability)
            module = _call(driver.cuModuleLoadData, code.objects[0])
            self._loaded[kernel] = _call(driver.cuModuleGetFunction, module, code.symbol.encode())
        block = min(BLOCK, -(-int(items) // WARP) * WARP, each_case // WARP * WARP or each_case)
        shape = min(-(-int(items) // block), each_case // block), int(cases), 1, block, 1, 1
        words, own = _words(arguments), self._own
        own.words[: len(words)] = words
        _call(driver.cuLaunchKernel, self._loaded[kernel], *shape, 0, stream, own.address, 0)

    def record(self, launches: Callable[[], None]) -> Callable[[], None]:
        """A CUDA graph starts its kernels with no work on the host, and with less of a gap between them."""
        stream = self._own.recording = self._new_stream()
        _call(driver.cuStreamBeginCapture, stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            launches()
        finally:
            self._own.recording = None
            graph = _call(driver.cuStreamEndCapture, stream)
            driver.cuStreamDestroy(stream)
        ready = _call(driver.cuGraphInstantiate, graph, 0)
        driver.cuGraphDestroy(graph)

        def replay() -> None:
            _call(driver.cuGraphLaunch, ready, self._stream())

        weakref.finalize(replay, self._release, driver.cuGraphExecDestroy, ready).atexit = False
        return replay

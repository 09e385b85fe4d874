"""A compiled kernel, which LLVM loads and Python calls without numba."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding

from raybp._numba.deferred import compat

ENTRY = "entry"
# An entry is given these, since numba redefines the symbols of the errors when it is imported.
CLASSES = np.ndarray, TypeError, RuntimeError
_METH_VARARGS = 1
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_LOADING = threading.Lock()
_engines: list[Any] = []  # These own the memory of the kernels.


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class MachineCode(NamedTuple):
    objects: list[bytes]  # The kernel's object file, and that of its entry from Python.
    symbol: str
    needs: list[str]  # The functions that it calls in other libraries.

    def load(self) -> tuple[Callable[..., Any], int]:
        """Return the entry as a built-in function, and the address at which other kernels can call this one."""
        with _LOADING:
            binding.initialize_native_target()
            binding.initialize_native_asmprinter()
            machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine()
            engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
            _engines.append(engine)
            if not all(map(binding.address_of_symbol, self.needs)):
                compat.provide_symbols()  # LLVM would end the process for want of one.
            for content in self.objects:
                engine.add_object_file(binding.ObjectFileRef.from_data(content))
            engine.finalize_object()
            _engines.append(
                entry := _MethodDefinition(b"kernel", engine.get_function_address(ENTRY), _METH_VARARGS)
            )
            return _new_builtin(ctypes.addressof(entry), CLASSES, None), engine.get_function_address(
                self.symbol
            )

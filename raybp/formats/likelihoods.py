"""Likelihoods for many cases, as numpy.savez writes them."""

import io
import zipfile
import zlib

import numpy as np

from raybp.files import limits
from raybp.files.paths import AnyPath, error_in
from raybp.files.reading import read_bytes

_ADVICE = "Write it with numpy.savez(path, ids=..., weights=...), from arrays of numbers or of text."


def read_likelihoods(path: AnyPath) -> tuple[np.ndarray, np.ndarray]:
    """Return the arrays `ids` and `weights` of a .npz file. Nothing is ever unpickled."""
    content = read_bytes(path)
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = [archive.getinfo(f"{name}.npy") for name in ("ids", "weights")]
            if fault := limits.unpacking_fault(len(content), sum(each.file_size for each in members)):
                raise ValueError(fault)
            ids, weights = (
                np.lib.format.read_array(archive.open(each), allow_pickle=False) for each in members
            )
    except KeyError:
        raise error_in(path, f"The file needs the arrays ids and weights. {_ADVICE}") from None
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError, MemoryError) as error:
        raise error_in(
            path, f"The file cannot be read as .npz: {str(error).rstrip('.')}. {_ADVICE}"
        ) from None
    return ids, weights

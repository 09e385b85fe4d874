"""Every error that raybp raises on purpose. Each takes one message, so all survive pickling."""

from collections.abc import Iterable
from itertools import islice

MOST_NAMES_COMPARED = 20_000
SURELY_MISSPELLED = 5  # So many unknown names and no known one are a mistake. Fewer may just be new.


class RaybpError(Exception):
    """The base of all raybp errors."""


class InputError(RaybpError, ValueError):
    """The caller's input is at fault. The command line exits with status 2."""


class ModelError(InputError):
    """A model is malformed or incomplete."""


class FormatError(InputError):
    """A file cannot be read or written. The message gives the file, the line and the cause."""


class UnknownNameError(InputError, KeyError):
    """No variable, state, factor or option has this name."""

    __str__ = Exception.__str__  # KeyError would quote the message.


class ImpossibleEvidenceError(InputError):
    """The evidence has probability zero, or the model allows no assignment at all."""


class TooLargeError(InputError):
    """The method or placement asked for cannot fit. Raised before allocating."""


class DeviceError(InputError):
    """The device asked for is missing, or does not run this method, schedule or kind. Nothing falls back."""


class CheckpointError(InputError):
    """A checkpoint is damaged, or belongs to another model, query or setting. It is left as it is."""


class RunError(RaybpError):
    """The input was valid but the run failed. The command line exits with status 1."""


class ClusterError(RunError):
    """Ray could not be started or reached, lacks resources, or lost an actor."""


class StorageError(RunError):
    """An object store stayed out of reach, or went on refusing requests for now. The same run may succeed later."""


class ActorLostError(ClusterError):
    """An actor died, froze or was cut off. A query recovers from a few of these by itself."""


class Contradiction(Exception):
    """No assignment has any weight. The engine turns this into an ImpossibleEvidenceError that gives names."""


class ApproximationWarning(UserWarning):
    """`auto` could not answer exactly, or propagation did not converge."""


class DataWarning(UserWarning):
    """`fit` could use the cases, but they may not mean what was intended."""


def suggest(wanted: object, names: Iterable[object]) -> str:
    """Return a sentence that names the nearest of `names`, or the first few when none is near."""
    from difflib import get_close_matches

    known = [str(name) for name in islice(names, MOST_NAMES_COMPARED)]
    folded: dict[str, list[str]] = {}
    for name in known:
        folded.setdefault(name.casefold(), []).append(name)
    near = get_close_matches(str(wanted).casefold()[:200], folded, n=3)
    if near:
        return "Did you mean " + " or ".join(repr(name) for key in near for name in folded[key]) + "?"
    if not known:
        return "There are none."
    return "Choose from " + ", ".join(map(repr, known[:12])) + (", ..." if len(known) > 12 else ".")
